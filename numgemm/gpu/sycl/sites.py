"""The sites on SYCL queues: dpnp's arrays and dpctl's."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
from typing import Any

import numpy as np

from numgemm.core import cache
from numgemm.core.arrays import DeviceArray, HostArray
from numgemm.core.dtypes import BEYOND_NUMPY, FLOAT16, FLOAT64, DType, parse, raw_type
from numgemm.core.errors import DeviceError
from numgemm.core.problems import Attention, Gather, Launch, Problem, Product, Selection
from numgemm.core.site import Site
from numgemm.core.strides import Shape
from numgemm.gpu.common.binaries import stored_binary
from numgemm.gpu.common.family import Grid, Start
from numgemm.gpu.common.kernel import DeviceLimits, Kernel
from numgemm.gpu.site import ForeignArray, GpuSite, require_readable
from numgemm.gpu.sycl import runtime
from numgemm.gpu.sycl.compiler import compile_kernel, toolchain
from numgemm.gpu.sycl.generations import limits_of
from numgemm.gpu.sycl.sub_groups import fitted, with_sub_group

# Without it, an Intel GPU may be 2.5 units in the last place off, and quantised values would differ.
BUILD_OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt"
# The runtime counts threads in 32 bits.
MOST_THREADS = 2**31 - 1


class SyclArray(ForeignArray):
    @property
    def __sycl_usm_array_interface__(self) -> dict[str, Any]:
        return self.raw.__sycl_usm_array_interface__


class SyclSite(GpuSite):
    """`library` is "dpnp" or "dpctl", or "numpy" where `device=` copies operands from elsewhere.

    A launch waits for its kernel, as each operation of these versions of dpnp and dpctl does.
    """

    def __init__(self, queue: Any, library: str, writable: bool = True) -> None:
        self.writable = writable
        self.queue, self._library, self._dpctl = queue, library, runtime.dpctl()
        device = queue.sycl_device
        self.device, self.buffer_limit = _name(queue), device.max_mem_alloc_size  # 4 GB on Arc
        self._foreign = BEYOND_NUMPY | (set() if device.has_aspect_fp16 else {FLOAT16})

    @property
    def limits(self) -> DeviceLimits:
        return limits_of(self.queue.sycl_device)

    @property
    def has_float64(self) -> bool:
        return self.queue.sycl_device.has_aspect_fp64

    def view(self, name: str, value: Any) -> DeviceArray:
        if type(value) is SyclArray:
            return value.array
        array = _usm_array(value)
        dtype = parse(f"the dtype of {name}", array.dtype)
        strides = tuple(dtype.itemsize * stride for stride in array.strides)
        return require_readable(name, DeviceArray(array._pointer, array.shape, strides, dtype, array))

    def export(self, array: Any) -> Any:
        if self._library == "numpy":
            return self.download(array)
        if array.dtype in self._foreign:
            site = self if self.writable else _site(self.queue, self._library, True)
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
        try:
            memory = self._dpctl.memory.MemoryUSMDevice(max(size, dtype.itemsize), queue=self.queue)
        except self._dpctl.memory.USMAllocationError as error:
            raise self.exhausted(shape, dtype) from error
        return memory._pointer, self._dpctl.tensor.usm_ndarray(shape, held, buffer=memory)

    def write(self, target: DeviceArray, source: HostArray) -> None:
        self._memory(target, source.nbytes).copy_from_host(_bytes(source))

    def read(self, target: HostArray, source: DeviceArray) -> None:
        self._memory(source, target.nbytes).copy_to_host(_bytes(target))

    def _memory(self, array: DeviceArray, size: int) -> Any:
        return self._dpctl.memory.as_usm_memory(_Span(array.address, size, self.queue))

    def prepare(self, problem: Problem) -> Launch:
        self._require_float64(_uses_float64(problem))
        return super().prepare(problem)

    def prepare_all(self, problem: Problem) -> None:
        self._require_float64(_uses_float64(problem))
        super().prepare_all(problem)

    def _require_float64(self, needed: bool) -> None:
        if needed and not self.has_float64:
            raise DeviceError(
                f"{self.device} has no float64, in which this call would compute: "
                f"use float32 operands or integers of at most 8 bits, or pass device='cpu'"
            )

    def load(self, kernel: Kernel) -> Any:
        kernel = fitted(kernel, self.limits)
        return cache.once(
            (self.queue.sycl_context, self.queue.sycl_device, kernel), lambda: self._build(kernel)
        )

    def starter(self, kernel: Kernel, grid: Grid) -> Start:
        queue, needs, groups, entry = self.queue, kernel.needs, grid.groups, self.load(kernel)
        size, word = ctypes.c_longlong(needs.parameter_bytes), ctypes.c_longlong(1)
        threads = grid.threads or needs.threads
        most = MOST_THREADS // threads

        def start(block: bytes) -> None:
            memory = self._dpctl.memory.MemoryUSMDevice(needs.parameter_bytes, queue=queue)
            memory.copy_from_host(block[: needs.parameter_bytes])
            for first in range(0, groups, most):
                # numba-dpex passes an array as its size, item size, data, shape and strides.
                arguments = [size, word, memory, size, word, ctypes.c_longlong(first)]
                try:
                    queue.submit(entry, arguments, [min(groups - first, most) * threads], [threads])
                except self._dpctl.SyclKernelSubmitError as error:
                    raise DeviceError(f"the driver of {self.device} refused to run a kernel") from error

        return start

    def _build(self, kernel: Kernel) -> Any:
        def compile_() -> bytes:
            name, module = compile_kernel(kernel, self.queue)
            return name.encode() + b"\0" + with_sub_group(module, kernel.needs.sub_group)

        name, _, module = stored_binary(kernel, "spv", toolchain(), compile_).partition(b"\0")
        programs = self._dpctl.program
        try:
            program = programs.create_program_from_spirv(self.queue, module, BUILD_OPTIONS)
        except programs.SyclProgramCompilationError as error:
            raise DeviceError(f"the driver of {self.device} could not build a kernel") from error
        entry = program.get_sycl_kernel(name.decode())
        if entry.work_group_size < kernel.needs.threads:  # such a launch would silently run nothing
            raise DeviceError(
                f"{self.device} can run {entry.work_group_size} threads of a kernel "
                f"that needs {kernel.needs.threads}"
            )
        return entry


class _Span:
    """Bytes of device memory, in the form that dpctl copies."""

    def __init__(self, address: int, size: int, queue: Any) -> None:
        described = {"data": (address, True), "shape": (size,), "strides": None, "typestr": "|u1"}
        self.__sycl_usm_array_interface__ = described | {"version": 1, "syclobj": queue}


def _bytes(array: HostArray) -> HostArray:
    return array.reshape(-1).view(np.uint8)


def _uses_float64(problem: Problem) -> bool:
    problem = problem.product if isinstance(problem, Selection) else problem
    if isinstance(problem, Product):
        steps = sum((*problem.a_decode, *problem.b_decode), problem.epilogue)
    else:
        steps = () if isinstance(problem, Attention | Gather) else problem.formula
    return FLOAT64 in problem.dtypes or any(step.dtype == "float64" for step in steps)


def _usm_array(value: Any) -> Any:
    tensor = runtime.dpctl().tensor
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
    return runtime.dpctl().tensor.Device.create_device(device).sycl_queue


_site = functools.lru_cache(maxsize=64)(SyclSite)


def site_of(value: Any) -> Site:
    if type(value) is SyclArray:
        return value.site
    array, library = _usm_array(value), "dpnp" if type(value).__module__.startswith("dpnp") else "dpctl"
    return _site(array.sycl_queue, library, array.flags.writable)


def site_named(device: Any, home: Site) -> Site:
    dpctl = runtime.dpctl()
    if isinstance(device, str):
        if device == "sycl" and isinstance(home, SyclSite):
            return home
        device = _select(device)
    elif isinstance(device, dpctl.tensor.Device):
        device = device.sycl_queue
    if isinstance(device, dpctl.SyclQueue):
        return home if isinstance(home, SyclSite) and home.queue == device else _site(device, "numpy")
    if not isinstance(device, dpctl.SyclDevice):
        raise TypeError(f"device must be a string, or a dpctl device or queue, not {device!r}")
    if isinstance(home, SyclSite) and home.queue.sycl_device == device:
        return home
    return _site(_default_queue(device), "numpy")


@functools.lru_cache(maxsize=64)
def _select(name: str) -> Any:
    dpctl, (_, colon, wanted) = runtime.dpctl(), name.partition(":")
    try:
        return dpctl.SyclDevice(wanted) if colon else dpctl.select_default_device()
    except (dpctl.SyclDeviceCreationError, ValueError):
        found = ", ".join(device_names(gpus_only=False)) or "none"
        raise DeviceError(
            f"no SYCL device matches {name!r} (found: {found}): an Intel GPU needs Intel's compute runtime, "
            f"which provides its Level Zero and OpenCL drivers"
        ) from None


def device_names(gpus_only: bool) -> list[str]:
    try:
        devices = runtime.dpctl().get_devices()
    except DeviceError:
        return []
    return [f"sycl:{d.filter_string}" for d in devices if d.is_gpu or (d.is_cpu and not gpus_only)]
