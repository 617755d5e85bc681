"""The sites on NVIDIA GPUs. Each array library brings its own allocator and its current stream."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, cast

from numgemm.core.arrays import DeviceArray, HostArray
from numgemm.core.cache import imported
from numgemm.core.dtypes import BEYOND_NUMPY, BFLOAT16, NIBBLES, SUPPORTED, DType, parse, raw_type
from numgemm.core.errors import DeviceError
from numgemm.core.script import Replay, Script, Template
from numgemm.core.site import Site
from numgemm.core.strides import Shape, Strides, dense
from numgemm.core.tensors import check_tensor, out_of_memory, plain_empty
from numgemm.gpu.common.binaries import installed_version
from numgemm.gpu.common.commands import Loaded
from numgemm.gpu.common.family import Family
from numgemm.gpu.common.kernel import DeviceLimits, Kernel
from numgemm.gpu.cuda import graphs, launcher, mma, streams
from numgemm.gpu.cuda.hopper import attention as hopper_attention
from numgemm.gpu.cuda.hopper import stacks
from numgemm.gpu.cuda.hopper import weights as hopper_weights
from numgemm.gpu.cuda.hopper.backend import TensorCores
from numgemm.gpu.cuda.player import player
from numgemm.gpu.cuda.streams import Bound
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.matrix.selection.family import MatrixSelections
from numgemm.gpu.portable import products
from numgemm.gpu.portable.selection import Selections
from numgemm.gpu.replay import Launches, launches_of
from numgemm.gpu.site import ForeignArray, GpuSite, require_readable

HOPPER = (9, 0)


class CudaArray(ForeignArray):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """The interface names the stream that made the array, whichever stream is current now."""
        stream = self.array.owner.stream or streams.DEFAULT
        return self.raw.__cuda_array_interface__ | {"version": 3, "stream": stream}


class BareArray:
    """The result for an operand of an unknown library, where numba-cuda is not there to make one."""

    def __init__(self, gpu: driver.Device, shape: Shape, dtype: DType, stream: int) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self._memory = driver.Memory(gpu, math.prod(shape) * dtype.itemsize)
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self._memory.address, False),
            "shape": shape,
            "typestr": dtype.str,
            "stream": stream or streams.DEFAULT,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        site = cast(NumbaSite, site_of(self))
        return ForeignArray(site, site.view("the array", self), self).__array__(dtype, copy)


class CudaSite(GpuSite):
    # The library holds these as unsigned integers of their size.
    foreign: frozenset[DType] = NIBBLES
    # The library's arrays, if they all follow its current stream.
    native: frozenset[type] = frozenset()

    def __init__(self, index: int) -> None:
        self.gpu = driver.device(index)
        self.device = f"cuda:{index}"

    @property
    def limits(self) -> DeviceLimits:
        return self.gpu.limits

    @abstractmethod
    def stream(self) -> int:
        """The `CUstream` that the library would use now."""

    def is_capturing(self) -> bool:
        return driver.capture_of(self.stream()) is not None

    def keep(self, array: Any) -> DeviceArray:
        return array._replace(owner=streams.Kept(self.gpu, array.owner, self.stream()))

    def held_as(self, dtype: DType) -> DType:
        return raw_type(dtype) if dtype in self.foreign else dtype

    def export(self, array: Any) -> Any:
        if array.dtype not in self.foreign:
            return array.owner
        return CudaArray(self, array._replace(owner=self.bind(array.owner)), array.owner)

    def bind(self, owner: Any) -> Bound:
        return Bound(owner, self.stream())

    @property
    def _is_hopper(self) -> bool:
        return self.gpu.capability == self.gpu.own_capability == HOPPER

    @property
    def _products(self) -> tuple[Family, ...]:
        """The families that run products on tensor cores."""
        if self._is_hopper:
            return stacks.family(), TensorCores(self.gpu), mma.beside_wgmma(), hopper_weights.family()
        return mma.family(self.gpu.capability), mma.weights(self.gpu.capability)

    @property
    def families(self) -> tuple[Family, ...]:
        if not self.gpu.has_tensor_cores:
            return super().families
        return (
            hopper_attention.family() if self._is_hopper else mma.attention(self.gpu.capability),
            *self._products,
            MatrixSelections(mma.family(self.gpu.capability), has_quicker_products=self._is_hopper),
            Selections((*self._products, products)),
            *super().families,
        )

    def load(self, kernel: Kernel) -> Loaded:
        player()  # so that a plan leaves nothing to compile
        return self.gpu.load(kernel)

    def replay(self, launches: Launches) -> Replay:
        play = launcher.Launcher(self.gpu, self.allocate, lambda: launches).play
        return streams.ordered(play, self.gpu, self.stream, self.native)

    def template(self, script: Script) -> Template | None:
        if (words := launcher.only_table(self.gpu, launches_of(script, self.prepare))) is None:
            return None
        shared = launcher.new_streams()

        def revive(table: bytes, its_script: Callable[[], Script]) -> Replay:
            def plan() -> Launches:
                return launches_of(its_script(), self.prepare)

            play = launcher.Launcher(self.gpu, self.allocate, plan, table, shared).play
            return streams.ordered(play, self.gpu, self.stream, self.native)

        return Template(words, revive)

    def write(self, target: DeviceArray, source: HostArray) -> None:
        stream = self.stream()
        if graph := graphs.recording(self.gpu, stream):  # a replay must not read the host's memory
            graph.owners.append(values := self.gpu.snapshot(source))
            self.gpu.copy(target.address, values.address, source.nbytes, stream)
        else:
            self.gpu.write(target.address, source, stream)

    def read(self, target: HostArray, source: DeviceArray) -> None:
        if self.is_capturing():
            raise DeviceError(
                f"this call must read an array on {self.device} back to the host, which it cannot do while "
                f"a CUDA graph is captured: make it before the capture, or keep all its work on the GPU"
            )
        with streams.borrowed(self.gpu, self.stream(), [source]):
            self.gpu.read(target.ctypes.data, source.address, target.nbytes, self.stream())


class TorchCudaSite(CudaSite):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._torch = torch = sys.modules["torch"]
        self._place = torch.device("cuda", index)
        self.native = frozenset((torch.Tensor, torch.nn.Parameter))
        self.foreign = NIBBLES | {dtype for dtype in BEYOND_NUMPY if not hasattr(torch, dtype.name)}
        self._types = {dtype: getattr(torch, self.held_as(dtype).name) for dtype in SUPPORTED}

    def stream(self) -> int:
        # What Triton calls too: `torch.cuda.current_stream` builds an object, which takes microseconds.
        return self._torch._C._cuda_getCurrentRawStream(self.gpu.index)

    def view(self, name: str, value: Any) -> DeviceArray:
        if type(value) is CudaArray:
            return value.array
        check_tensor(name, value)
        address, (strides, dtype) = value.data_ptr(), _tensor_layout(name, value.stride(), value.dtype)
        array = DeviceArray(address, tuple(value.shape), strides, dtype, value)
        return require_readable(name, array) if not address or address % dtype.itemsize else array

    def allocate(self, shape: Shape, dtype: DType) -> tuple[int, Any]:
        try:  # in a capture, PyTorch draws on a pool that belongs to the graph
            tensor = plain_empty(shape, self._types[dtype], self._place)
        except self._torch.cuda.OutOfMemoryError as error:
            raise out_of_memory(str(self.exhausted(shape, dtype))) from error
        return tensor.data_ptr(), tensor


@functools.lru_cache(maxsize=1024)
def _tensor_layout(name: str, steps: Strides, tensor_type: Any) -> tuple[Strides, DType]:
    dtype = parse(f"the dtype of {name}", tensor_type)
    return tuple(dtype.itemsize * step for step in steps), dtype


class CupySite(CudaSite):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._cupy = sys.modules["cupy"]
        self.native = frozenset((self._cupy.ndarray,))
        has_bfloat16 = int(self._cupy.__version__.partition(".")[0]) >= 14
        self.foreign = BEYOND_NUMPY - {BFLOAT16} if has_bfloat16 else BEYOND_NUMPY

    def stream(self) -> int:
        return self._cupy.cuda.get_current_stream(self.gpu.index).ptr

    def bind(self, owner: Any) -> Bound:
        stream = self._cupy.cuda.get_current_stream(self.gpu.index)
        return Bound(owner, stream.ptr, stream)

    def view(self, name: str, value: Any) -> DeviceArray:
        if type(value) is CudaArray:
            return value.array
        dtype = _element_type(name, value.dtype)
        return require_readable(name, DeviceArray(value.data.ptr, value.shape, value.strides, dtype, value))

    def allocate(self, shape: Shape, dtype: DType) -> tuple[int, Any]:
        cuda = self._cupy.cuda
        if cuda.runtime.getDevice() != self.gpu.index:
            with cuda.Device(self.gpu.index):
                return self.allocate(shape, dtype)
        try:
            graph = graphs.recording(self.gpu, self.stream())
            memory = graph and self._from_pool_of(graph, math.prod(shape) * dtype.itemsize)
            array = self._cupy.ndarray(shape, self.held_as(dtype), memory)
        except MemoryError as error:
            raise self.exhausted(shape, dtype) from error
        return array.data.ptr, array

    def _from_pool_of(self, graph: graphs.Graph, size: int) -> Any:
        """The usual pool would give freed scratch to other arrays, which a replay would then overwrite."""
        cuda = self._cupy.cuda
        if graph.pool is None:
            graph.pool = cuda.MemoryPool()
        with self.gpu.current():
            block = graph.pool.malloc(max(size, 1))
        # A block does not keep its pool alive, and a result may outlive the graph.
        return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, (block, graph.pool), self.gpu.index), 0)


class NumbaSite(CudaSite):
    """Numba's device arrays, and any other with `__cuda_array_interface__`. Each names its own stream."""

    foreign = BEYOND_NUMPY

    def __init__(self, index: int, handle: int, owner: Any, read_only: bool) -> None:
        super().__init__(index)
        self.writable = not read_only
        self._handle, self._owner = handle, owner  # a packed matrix may outlive the stream's arrays

    def stream(self) -> int:
        return self._handle

    def view(self, name: str, value: Any) -> DeviceArray:
        if type(value) is CudaArray:
            return value.array
        interface = value.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError(f"{name} is a masked array, whose mask would be lost")
        address, shape = interface["data"][0], tuple(map(int, interface["shape"]))
        dtype = _element_type(name, interface["typestr"])
        strides = tuple(map(int, interface.get("strides") or dense(shape, dtype.itemsize)))
        owner = Bound(value, interface.get("stream"))
        return require_readable(name, DeviceArray(address or 0, shape, strides, dtype, owner))

    def export(self, array: Any) -> Any:
        if array.dtype not in self.foreign:
            return array.owner.array
        return CudaArray(
            _numba_site(self.gpu.index, self._handle, self._owner, False), array, array.owner.array
        )

    def allocate(self, shape: Shape, dtype: DType) -> tuple[int, Any]:
        graph = graphs.recording(self.gpu, self._handle)
        try:
            array = self._new_array(shape, self.held_as(dtype), graph is not None)
        except Exception as error:  # whose class depends on Numba's memory manager
            if isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error):
                raise self.exhausted(shape, dtype) from error
            raise
        if graph:
            graph.owners.append(array)
        return array.__cuda_array_interface__["data"][0] or 0, self.bind(array)

    def _new_array(self, shape: Shape, dtype: DType, is_captured: bool) -> Any:
        if self._owner is None and not installed_version("numba-cuda"):
            return BareArray(self.gpu, shape, dtype, self._handle)
        cuda = imported("numba.cuda")
        with cuda.gpus[self.gpu.index], self.gpu.current() if is_captured else contextlib.nullcontext():
            stream = self._owner or (self._handle and cuda.external_stream(self._handle))
            return cuda.device_array(shape, dtype, stream=stream)


class DriverSite(CudaSite):
    """Where `device=` copies operands to. With no library to speak for, it exports NumPy's arrays."""

    def stream(self) -> int:
        return 0

    def view(self, name: str, value: Any) -> DeviceArray:
        raise TypeError(f"{name} is not an array on {self.device}")

    def export(self, array: Any) -> Any:
        return self.download(array)

    def allocate(self, shape: Shape, dtype: DType) -> tuple[int, Any]:
        try:
            memory = driver.Memory(self.gpu, math.prod(shape) * dtype.itemsize)
        except MemoryError as error:
            raise self.exhausted(shape, dtype) from error
        return memory.address, self.bind(memory)


def _element_type(name: str, spelling: Any) -> DType:
    if spelling in SUPPORTED:
        return spelling
    dtype = parse(f"the dtype of {name}", spelling)
    if dtype != spelling:
        raise TypeError(f"{name} is on a GPU, where it must have the native byte order, not {spelling}")
    return dtype


_torch_site, _cupy_site, _driver_site = map(functools.cache, (TorchCudaSite, CupySite, DriverSite))
_numba_site = functools.lru_cache(maxsize=64)(NumbaSite)


def site_of(value: Any) -> Site:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(value, torch.Tensor):
        return _torch_site(value.get_device())
    if cupy is not None and isinstance(value, cupy.ndarray):
        return _cupy_site(value.data.device_id)
    if type(value) is CudaArray:
        return value.site
    interface = value.__cuda_array_interface__
    address, read_only = interface["data"]
    index = driver.index_holding(address) if address else driver.current_index()
    owner = value.stream if hasattr(value, "__cuda_ndarray__") else None  # which marks Numba's arrays
    return _numba_site(index, interface.get("stream") or 0, owner, read_only)


def site_named(device: str, home: Site) -> Site:
    _, colon, number = device.partition(":")
    if colon and not (number.isascii() and number.isdigit()):
        raise ValueError(f"device must be 'cuda' or 'cuda:<index>', not {device!r}")
    if isinstance(home, CudaSite) and (not colon or int(number) == home.gpu.index):
        return home
    return _driver_site(int(number) if colon else driver.current_index())


def device_names(gpus_only: bool) -> list[str]:
    try:
        count = driver.device_count()
    except DeviceError:
        return []
    names = []
    for index in range(count):
        with contextlib.suppress(DeviceError):
            driver.usable_capability(index)
            names.append(f"cuda:{index}")
    return names
