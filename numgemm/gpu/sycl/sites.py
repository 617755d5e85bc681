"""The sites on SYCL queues: dpnp's arrays, and the `usm_ndarray`s that they wrap."""

from __future__ import annotations

import functools
import importlib
import math
from typing import Any

import numpy as np

from numgemm.core.arrays import DeviceArray, HostArray
from numgemm.core.dtypes import BEYOND_NUMPY, FLOAT16, FLOAT64, UINT8, DType, parse, raw_type
from numgemm.core.errors import DeviceError
from numgemm.core.problems import Attention, Convolution, Gather, Indexed, Problem, Product, Scan, Selection
from numgemm.core.script import Replay
from numgemm.core.site import Site
from numgemm.core.strides import Shape
from numgemm.gpu.common.commands import Grid, Launch, Loaded
from numgemm.gpu.common.family import Family
from numgemm.gpu.common.kernel import DeviceLimits, Kernel
from numgemm.gpu.replay import Launches, Start, in_turn
from numgemm.gpu.site import ForeignArray, GpuSite, require_readable
from numgemm.gpu.sycl import lifetimes, proof, runtime, xmx_proofs
from numgemm.gpu.sycl.generations import limits_of
from numgemm.gpu.sycl.launcher import launcher
from numgemm.gpu.sycl.sub_groups import fitted

# dpnp's rule gives a result the first of these that any operand has.
_USM_TYPES = {"device": "MemoryUSMDevice", "shared": "MemoryUSMShared", "host": "MemoryUSMHost"}


class SyclArray(ForeignArray):
    @property
    def __sycl_usm_array_interface__(self) -> dict[str, Any]:
        return self.raw.__sycl_usm_array_interface__


class SyclSite(GpuSite):
    """`library` is "dpnp" or "tensor", or "numpy" where `device=` copies operands from elsewhere.

    New arrays get the kind of memory that `usm_type` names. A program's arena is always the device's.
    """

    def __init__(self, queue: Any, library: str, writable: bool, usm_type: str) -> None:
        runtime.require_own_process()
        self.writable, self.usm_type = writable, usm_type
        self._queue, self._library, self._dpctl = queue, library, runtime.dpctl()
        device = queue.sycl_device
        self.device, self.buffer_limit = _name(queue), device.max_mem_alloc_size  # 4 GB on Arc
        self._launcher = launcher(queue, self.device)
        self._foreign = BEYOND_NUMPY | (set() if device.has_aspect_fp16 else {FLOAT16})

    @property
    def queue(self) -> Any:
        runtime.require_own_process()
        return self._queue

    def joined_by(self, other: Site) -> Site:
        if not isinstance(other, SyclSite):
            return self
        usm_type = min(self.usm_type, other.usm_type, key=[*_USM_TYPES].index)
        return (
            self if usm_type == self.usm_type else _site(self.queue, self._library, self.writable, usm_type)
        )

    @property
    def limits(self) -> DeviceLimits:
        return limits_of(self.queue.sycl_device)

    @property
    def families(self) -> tuple[Family, ...]:
        return *xmx_proofs.families(self.queue.sycl_device, self.limits.sub_group), *super().families

    @property
    def has_float64(self) -> bool:
        return self.queue.sycl_device.has_aspect_fp64

    def view(self, name: str, value: Any) -> DeviceArray:
        if type(value) is SyclArray:
            return value.array
        array = _usm_array(value)
        dtype = parse(f"the dtype of {name}", array.dtype)
        strides = tuple([dtype.itemsize * stride for stride in array.strides])
        return require_readable(name, DeviceArray(array._pointer, array.shape, strides, dtype, array))

    def export(self, array: Any) -> Any:
        if self._library == "numpy":
            return self.download(array)
        if array.dtype in self._foreign:
            site = self if self.writable else _site(self.queue, self._library, True, self.usm_type)
            return SyclArray(site, array, array.owner)
        if self._library == "dpnp":
            return importlib.import_module("dpnp").ndarray._create_from_usm_ndarray(array.owner)
        return array.owner

    def allocate(self, shape: Shape, dtype: DType) -> tuple[int, Any]:
        self._require_float64(dtype == FLOAT64)
        held = raw_type(dtype) if dtype in self._foreign else dtype
        size = math.prod(shape) * dtype.itemsize
        if size > self.buffer_limit:
            raise MemoryError(
                f"an array of shape {shape} and type {dtype} takes {size:,} bytes, "
                f"but {self.device} allows {self.buffer_limit:,} in one buffer: split the work"
            )
        allocate = getattr(self._dpctl.memory, _USM_TYPES[self.usm_type])
        for _ in range(2):
            try:
                memory = allocate(max(size, dtype.itemsize), queue=self.queue)
                return memory._pointer, runtime.tensor().usm_ndarray(shape, held, buffer=memory)
            except self._dpctl.memory.USMAllocationError:
                lifetimes.release_all()  # earlier calls may hold arrays that their caller has dropped
        raise self.exhausted(shape, dtype)

    def keep(self, array: Any) -> DeviceArray:
        self.queue.wait()  # dpctl does not promise that one thread's work follows another's
        return array

    def write(self, target: DeviceArray, source: HostArray) -> None:
        self._launcher.write(self._memory(target, source.nbytes), _bytes(source), target.owner)

    def read(self, target: HostArray, source: DeviceArray) -> None:
        memory = self._memory(source, target.nbytes)
        source.owner.sycl_queue.wait()
        memory.copy_to_host(_bytes(target))

    def on_host(self, array: Any) -> HostArray | None:
        if array.owner.usm_type == "device" or 0 in array.shape:
            return None
        for queue in {self.queue, array.owner.sycl_queue}:
            queue.wait()
        memory = array.owner.usm_data
        whole = np.frombuffer(memory, UINT8)
        return np.ndarray(array.shape, array.dtype, whole, array.address - memory._pointer, array.strides)

    def _memory(self, array: DeviceArray, size: int) -> Any:
        return self._dpctl.memory.as_usm_memory(_Span(array.address, size, self.queue))

    def prepare(self, problem: Problem) -> Launch:
        self._require_float64(_uses_float64(problem))
        proof.require_sound(self, self.queue.sycl_device)
        return super().prepare(problem)

    def prepare_all(self, problem: Problem) -> None:
        self._require_float64(_uses_float64(problem))
        proof.require_sound(self, self.queue.sycl_device)
        super().prepare_all(problem)

    def _require_float64(self, needed: bool) -> None:
        if needed and not self.has_float64:
            raise DeviceError(
                f"{self.device} has no float64, in which this call would compute: "
                f"use float32 operands or integers of at most 8 bits, or pass device='cpu'"
            )

    def load(self, kernel: Kernel) -> Loaded:
        return Loaded(kernel, kernel.needs, self._launcher.load(fitted(kernel, self.limits)))

    def replay(self, launches: Launches) -> Replay:
        on_device = _site(self.queue, self._library, self.writable, "device")
        return in_turn(launches, self.starter, lambda size: on_device.empty((size,), UINT8))

    def starter(self, kernel: Kernel, grid: Grid) -> Start:
        return self._launcher.starter(fitted(kernel, self.limits), grid)


class _Span:
    """Bytes of device memory, in the form that dpctl copies."""

    def __init__(self, address: int, size: int, queue: Any) -> None:
        described = {"data": (address, True), "shape": (size,), "strides": None, "typestr": "|u1"}
        self.__sycl_usm_array_interface__ = described | {"version": 1, "syclobj": queue}


def _bytes(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


def _uses_float64(problem: Problem) -> bool:
    problem = problem.product if isinstance(problem, Selection | Convolution | Indexed) else problem
    if isinstance(problem, Product):
        steps = sum((*problem.a_decode, *problem.b_decode), problem.epilogue)
    else:
        steps = () if isinstance(problem, Attention | Gather | Scan) else problem.formula
    return FLOAT64 in problem.dtypes or any(step.dtype == "float64" for step in steps)


def _usm_array(value: Any) -> Any:
    tensor = runtime.tensor()
    if isinstance(value, tensor.usm_ndarray):
        return value
    return value.get_array() if hasattr(value, "get_array") else tensor.asarray(value, copy=False)


def _name(queue: Any) -> str:
    """Memory is valid in one context only, so a queue in a private one is a device of its own."""
    device = queue.sycl_device
    root = device
    while root.parent_device is not None:
        root = root.parent_device
    name = f"sycl:{root.filter_string}"
    if device == root and queue.sycl_context == _default_queue(device).sycl_context:
        return name
    return f"{name} in context {hash(queue.sycl_context):x}"


def _default_queue(device: Any) -> Any:
    """The queue that dpnp puts a device's arrays on."""
    return runtime.tensor().Device.create_device(device).sycl_queue


_site = functools.lru_cache(maxsize=64)(SyclSite)


def site_of(value: Any) -> Site:
    if type(value) is SyclArray:
        return value.site
    array, library = _usm_array(value), "dpnp" if hasattr(value, "get_array") else "tensor"
    return _site(array.sycl_queue, library, array.flags.writable, array.usm_type)


def site_named(device: Any, home: Site) -> Site:
    dpctl, usm_type = runtime.dpctl(), home.usm_type if isinstance(home, SyclSite) else "device"
    runtime.require_own_process()
    if isinstance(device, str):
        if device == "sycl" and isinstance(home, SyclSite):
            return home
        device = _select(device)
    elif isinstance(device, runtime.tensor().Device):
        device = device.sycl_queue
    if isinstance(device, dpctl.SyclQueue):
        return (
            home
            if isinstance(home, SyclSite) and home.queue == device
            else _site(device, "numpy", True, usm_type)
        )
    if not isinstance(device, dpctl.SyclDevice):
        raise TypeError(f"device must be a string, or a dpctl device or queue, not {device!r}")
    if isinstance(home, SyclSite) and home.queue.sycl_device == device:
        return home
    return _site(_default_queue(device), "numpy", True, usm_type)


@functools.lru_cache(maxsize=64)
def _select(name: str) -> Any:
    dpctl, (_, colon, wanted) = runtime.dpctl(), name.partition(":")
    try:
        default = dpctl.select_default_device()  # dpnp's. OpenCL lists the same GPU, as another device
        return default if not colon or wanted == default.device_type.name else dpctl.SyclDevice(wanted)
    except (dpctl.SyclDeviceCreationError, ValueError):
        found = ", ".join(device_names(gpus_only=False)) or "none"
        raise DeviceError(
            f"no SYCL device matches {name!r} (found: {found}): an Intel GPU needs Intel's compute runtime, "
            f"which provides its Level Zero and OpenCL drivers"
        ) from None


def device_names(gpus_only: bool) -> list[str]:
    """dpnp's default device comes first."""
    try:
        dpctl = runtime.dpctl()
    except DeviceError:
        return []
    devices = sorted(dpctl.get_devices(), key=lambda device: device != dpctl.select_default_device())
    return [f"sycl:{d.filter_string}" for d in devices if d.is_gpu or (d.is_cpu and not gpus_only)]
