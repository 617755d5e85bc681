"""A driver with no GPU behind it, which notes what it is asked to start, and a site on top of it."""

import contextlib
import ctypes
import functools
import gc
import itertools
import struct
from typing import NamedTuple

import pytest

from numgemm.gpu.cuda import sites, tables
from numgemm.gpu.cuda.toolchain import driver
from tests.gpu.devices import H100, choosing_again
from tests.gpu.recording import RecordingSite

ILLEGAL_VALUE = 1
OWN_MEMORY = 1 << 60


class Started(NamedTuple):
    kernel: object
    groups: int
    threads: int
    shared_bytes: int
    cluster: int
    is_early: bool
    block: bytes


def _word(address):
    return ctypes.c_uint64.from_address(address)


class StandInDriver:
    """The bindings' types are real. A method whose name starts with `_cu` is called by its address."""

    def __init__(self):
        self.cuda = pytest.importorskip("cuda.bindings.driver")
        self.started, self.streams, self.calls, self.failing = [], [], [], None
        self.captured, self.contexts, self.graphs = set(), [], {}
        self._handles, self._objects, self._callbacks = itertools.count(1000), {}, []

    def __getattr__(self, name):
        return (lambda *_: (0, 0)) if name.startswith("cu") else getattr(self.cuda, name)

    def new(self, thing):
        self._objects[handle := next(self._handles)] = thing
        return handle

    def cuGetProcAddress(self, name, version, flags):
        method = getattr(self, f"_{name.decode()}")

        def noting(*words):
            self.calls.append(name.decode())
            return ILLEGAL_VALUE if name.decode() == self.failing else method(*words) or 0

        arguments = [ctypes.c_uint64] * (method.__code__.co_argcount - 1)
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(noting))
        return 0, ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def cuDeviceGetName(self, length, device):
        return 0, b"NVIDIA H100".ljust(length, b"\0")

    def cuGetErrorString(self, status):
        return 0, b"invalid argument"

    def cuCtxPushCurrent(self, context):
        return (self._cuCtxPushCurrent(context),)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuOccupancyMaxActiveClusters(self, function, configuration):
        return 0, H100.units // 2

    def cuStreamIsCapturing(self, stream):
        return 0, stream in self.captured

    def cuStreamGetCaptureInfo(self, stream):
        return 0, self.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE, stream, stream

    def cuMemAlloc(self, size):
        return 0, OWN_MEMORY

    def cuGraphCreate(self, flags):
        self.graphs[handle := self.new(None)] = []
        return 0, handle

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]
        return (0,)

    def cuGraphAddKernelNode(self, graph, earlier, count, parameters):
        node = self.new(self._node(parameters, 1, False))
        self.graphs[graph].append(node)
        return 0, node

    def cuGraphInstantiate(self, graph, flags):
        return 0, graph

    def _cuGraphKernelNodeSetAttribute(self, node, which, value):
        assert which == self.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster = ctypes.c_uint.from_address(value).value
        self._objects[node] = self._objects[node]._replace(cluster=cluster)

    def _cuGraphAddDependencies(self, graph, earlier, later, edge, count):
        ends = [_word(earlier).value, _word(later).value]
        is_early = bool(self.CUgraphEdgeData(_ptr=edge).type)
        self._objects[ends[1]] = self._objects[ends[1]]._replace(is_early=is_early)
        return ends != self.graphs[graph][-2:]

    def _cuGraphExecKernelNodeSetParams(self, graph, node, parameters):
        old = self._objects[node]
        self._objects[node] = self._node(
            self.CUDA_KERNEL_NODE_PARAMS(_ptr=parameters), old.cluster, old.is_early
        )

    def _cuGraphLaunch(self, graph, stream):
        self.started += [self._objects[node] for node in self.graphs[graph]]
        self.streams.append(stream)

    def _cuLaunchKernelEx(self, configuration, function, parameters, extra):
        launch, known = self.CUlaunchConfig(_ptr=configuration), self.CUlaunchAttributeID
        first = _word(launch.hStream.getPtr() + 8).value  # The bindings cannot list another's attributes.
        listed = [self.CUlaunchAttribute(_ptr=first + 72 * i) for i in range(launch.numAttrs)]
        values = {x.id: x.value for x in listed}
        cluster = values.get(known.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        is_early = known.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION in values
        self.started.append(
            self._start(function, launch, parameters, cluster.clusterDim.x if cluster else 1, is_early)
        )
        self.streams.append(int(launch.hStream))
        return self.contexts[-1:] != [CONTEXT]

    def _node(self, parameters, *attributes):
        return self._start(int(parameters.func), parameters, parameters.kernelParams, *attributes)

    def _start(self, function, sizes, parameters, *attributes):
        kernel = self._objects[function]
        block = ctypes.string_at(_word(parameters).value, kernel.needs.parameter_bytes)
        return Started(kernel, sizes.gridDimX, sizes.blockDimX, sizes.sharedMemBytes, *attributes, block)

    def _cuTensorMapEncodeTiled(self, target, kind, rank, address, sizes, strides, box, steps, a, b, c, d):
        described = ctypes.string_at(sizes, 24) + ctypes.string_at(strides, 16) + ctypes.string_at(box, 12)
        ctypes.memmove(target, (struct.pack("=Q", address) + described).ljust(128, b"\0"), 128)
        return bool(target % 64 or address % 16 or ctypes.string_at(steps, 12) != struct.pack("=3I", 1, 1, 1))

    def _cuStreamIsCapturing(self, stream, answer):
        ctypes.c_int.from_address(answer).value = stream in self.captured

    def _cuCtxGetCurrent(self, answer):
        _word(answer).value = self.contexts[-1] if self.contexts else 0

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self, answer):
        self.contexts.pop()

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        pass


CONTEXT = 77


class StandInSite(sites.CudaSite):
    """An H100, whose arrays are only addresses."""

    array, export, view = RecordingSite.array, RecordingSite.export, RecordingSite.view
    read, write = RecordingSite.read, RecordingSite.write

    def __init__(self):
        super().__init__(0)
        self.current, self.allocated, self._addresses = 0, [], itertools.count(1 << 44, 1 << 44)

    def stream(self):
        return self.current

    def allocate(self, shape, dtype):
        self.allocated.append((address := next(self._addresses), shape))
        return address, self.bind(None)._replace(stream=None)


@contextlib.contextmanager
def standing_in():
    """Gives the driver and the site."""
    stand_in, gpu = StandInDriver(), object.__new__(driver.Device)
    gpu.index, gpu.context, gpu.limits = 0, CONTEXT, H100
    gpu.capability = gpu.own_capability = 9, 0
    gpu.has_tensor_cores = True
    gpu._function = stand_in.new
    with choosing_again() as patch:
        patch.setattr(driver, "library", lambda: stand_in)
        patch.setattr(driver, "device", lambda index: gpu)
        for module, name in [(driver, "address_of"), (driver, "by_address"), (tables, "_driver")]:
            patch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
        yield stand_in, StandInSite()
        with choosing_again():  # so that graphs end while their driver is there
            pass
        gc.collect()
