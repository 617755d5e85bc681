"""The few calls into NVIDIA's driver that are needed, through ctypes.

A launch through Numba takes 118 us with CuPy arrays, and one through the driver 6.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from numgemm.core import cache
from numgemm.core.arrays import HostArray
from numgemm.core.errors import DeviceError
from numgemm.gpu.common.binaries import stored_binary
from numgemm.gpu.common.kernel import DeviceLimits, Kernel
from numgemm.gpu.cuda.toolchain.compiler import INSTALL, Capability, compile_kernel, cuda_release, toolchain
from numgemm.gpu.cuda.toolchain.generations import SHARED_BYTES, held_capability

_OUT_OF_MEMORY = 2
_MULTIPROCESSORS, _MAJOR, _MINOR, _THREADS, _SHARED_BYTES = 16, 75, 76, 1, 97  # CUdevice_attribute
_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_MEMORY_TYPE, _DEVICE_ORDINAL = 2, 9  # CUpointer_attribute
_RELAXED = 2  # CUstreamCaptureMode
_NON_BLOCKING, _NO_TIMING = 1, 2  # CUstream_flags, CUevent_flags

_LEAST_CAPABILITY = (7, 5)
_LEAST_DRIVER = (12, 4)  # which brought `cuModuleEnumerateFunctions`


@functools.cache
def library() -> Any:
    """The initialised driver. Its functions take Python integers as C ints: wrap anything wider."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"{INSTALL}: {error}") from None
    if status := driver.cuInit(0):
        raise DeviceError(f"{INSTALL}: the driver found no usable GPU ({_describe(driver, status)})")
    return driver


def _describe(driver: Any, status: int) -> str:
    text = c_char_p()
    driver.cuGetErrorString(status, byref(text))
    return text.value.decode() if text.value else f"error {status}"


def check(status: int, doing: str) -> None:
    if status:
        kind = MemoryError if status == _OUT_OF_MEMORY else DeviceError
        raise kind(f"CUDA failed in {doing}: {_describe(library(), status)}")


def call(name: str, *arguments: Any) -> None:
    check(getattr(library(), name)(*arguments), name)


def _query(name: str, *arguments: Any, kind: Any = c_int) -> Any:
    """Call a function whose first argument receives its result."""
    result = kind()
    call(name, byref(result), *arguments)
    return result


def device_count() -> int:
    return _query("cuDeviceGetCount").value


def current_index() -> int:
    """The device that this thread's libraries have chosen, or the first."""
    index = c_int()
    return 0 if library().cuCtxGetDevice(byref(index)) else index.value


def index_holding(address: int) -> int:
    return _query("cuPointerGetAttribute", _DEVICE_ORDINAL, c_void_p(address)).value


class Capture(NamedTuple):
    number: int  # never used again in this process
    graph: int


def capture_of(stream: int) -> Capture | None:
    """None if work on the stream runs, and is not recorded in a graph."""
    if not stream:  # the default stream cannot be captured
        return None
    driver, handle, status = library(), c_void_p(stream), c_int()
    # This fails only where no capture can be, and then leaves the status at 0.
    driver.cuStreamIsCapturing(handle, byref(status))
    if not status.value:
        return None
    number, graph = c_uint64(), c_void_p()
    call("cuStreamGetCaptureInfo_v3", handle, byref(status), byref(number), byref(graph), None, None, None)
    if not graph.value:
        raise DeviceError("the stream is in the capture of a CUDA graph that an earlier error has ruined")
    return Capture(number.value, graph.value)


def _attribute(index: int, which: int) -> int:
    return _query("cuDeviceGetAttribute", which, _query("cuDeviceGet", index)).value


def usable_capability(index: int) -> Capability:
    """Raises `DeviceError` unless kernels can run on that device. It makes no context."""
    if not 0 <= index < device_count():
        raise DeviceError(f"there is no device cuda:{index}: this machine has {device_count()} NVIDIA GPU(s)")
    capability = _attribute(index, _MAJOR), _attribute(index, _MINOR)
    if capability < _LEAST_CAPABILITY:
        raise DeviceError(
            f"cuda:{index} has compute capability {_dotted(capability)}, "
            f"and numgemm needs {_dotted(_LEAST_CAPABILITY)} or later"
        )
    found = divmod(_query("cuDriverGetVersion").value // 10, 100)
    if found < (needed := max(_LEAST_DRIVER, (cuda_release(), 0))):
        raise DeviceError(
            f"NVIDIA's driver is too old: it supports CUDA {_dotted(found)}, "
            f"and numgemm's kernels need CUDA {_dotted(needed)} or later, so update it"
        )
    return capability


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


@functools.cache
def device(index: int) -> Device:
    return Device(index)


class Device:
    """One GPU and its primary context, which PyTorch, CuPy and Numba share."""

    def __init__(self, index: int) -> None:
        self.index, self.own_capability = index, usable_capability(index)
        self.capability = held_capability(self.own_capability)
        units, threads, shared = (_attribute(index, x) for x in (_MULTIPROCESSORS, _THREADS, _SHARED_BYTES))
        self.limits = DeviceLimits(units, threads, min(shared, SHARED_BYTES.get(self.capability, shared)))
        self.architecture = "sm_{}{}".format(*self.own_capability)
        self.context = _query("cuDevicePrimaryCtxRetain", _query("cuDeviceGet", index), kind=c_void_p)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, from any thread, and then restores the caller's.

        Memory may be allocated and freed in the block, although a graph is being captured.
        """
        mode = byref(c_int(_RELAXED))
        call("cuCtxPushCurrent_v2", self.context)
        try:
            call("cuThreadExchangeStreamCaptureMode", mode)
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", mode)
            call("cuCtxPopCurrent_v2", None)

    def function(self, kernel: Kernel) -> c_void_p:
        """The kernel's `CUfunction`, compiled and loaded on first use."""
        return cache.once((self, self.capability, kernel), lambda: self._load(kernel))

    def _load(self, kernel: Kernel) -> c_void_p:
        def compile_() -> bytes:
            return compile_kernel(kernel, self.capability, self.own_capability).cubin

        cubin = stored_binary(kernel, self.architecture, (toolchain(), self.capability), compile_)
        with self.current():
            module = _query("cuModuleLoadData", cubin, kind=c_void_p)
            function = _query("cuModuleEnumerateFunctions", 1, module, kind=c_void_p)
            call("cuFuncLoad", function)
            call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, kernel.needs.local_bytes)
        return function

    def write(self, destination: int, source: HostArray, stream: int) -> None:
        """Copy a C-ordered array, which is free again on return."""
        with self.current():
            # The driver reads pageable memory at once, but pinned memory only when the stream gets there.
            if not library().cuPointerGetAttribute(
                byref(c_int()), _MEMORY_TYPE, c_void_p(source.ctypes.data)
            ):
                source = source.copy()
            arguments = _copy_arguments(destination, source.ctypes.data, source.nbytes, stream)
            call("cuMemcpyHtoDAsync_v2", *arguments)

    def snapshot(self, source: HostArray) -> Memory:
        """A copy that is complete on return. It touches no stream that a capture could involve."""
        memory = Memory(self, source.nbytes)
        with self.current():
            stream = _query("cuStreamCreate", _NON_BLOCKING, kind=c_void_p)
            try:
                self.write(memory.address, source, stream.value)
                call("cuStreamSynchronize", stream)
            finally:
                call("cuStreamDestroy_v2", stream)
        return memory

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        with self.current():
            call("cuMemcpyDtoDAsync_v2", *_copy_arguments(destination, source, size, stream))

    def read(self, destination: int, source: int, size: int, stream: int) -> None:
        with self.current():
            call("cuMemcpyDtoHAsync_v2", *_copy_arguments(destination, source, size, stream))
            call("cuStreamSynchronize", c_void_p(stream))


class Memory:
    """Device memory from the driver itself, whose release waits for the work of every stream."""

    def __init__(self, gpu: Device, size: int) -> None:
        with gpu.current():
            address = _query("cuMemAlloc_v2", c_size_t(min(max(size, 1), 2**62)), kind=c_void_p)
        self.address: int = address.value
        self.release = _destroy_with(self, gpu, "cuMemFree_v2", address)


class Event:
    """The work that a stream holds at this moment."""

    def __init__(self, gpu: Device, stream: int) -> None:
        self._gpu = gpu
        with gpu.current():
            self._handle = _query("cuEventCreate", _NO_TIMING, kind=c_void_p)
            _destroy_with(self, gpu, "cuEventDestroy_v2", self._handle)
            call("cuEventRecord", self._handle, c_void_p(stream))

    def hold_up(self, stream: int) -> None:
        """What `stream` gets from now on waits for it. The host does not."""
        with self._gpu.current():
            call("cuStreamWaitEvent", c_void_p(stream), self._handle, 0)

    def wait(self) -> None:
        with self._gpu.current():
            call("cuEventSynchronize", self._handle)


def _destroy_with(holder: object, gpu: Device, destructor: str, handle: c_void_p) -> Callable[[], object]:
    """The handle goes when `holder` does, or when the returned function is called."""
    process = os.getpid()

    def destroy() -> None:
        if process == os.getpid():  # a forked child has no context
            with gpu.current():
                call(destructor, handle)

    finalizer = weakref.finalize(holder, destroy)
    finalizer.atexit = False
    return finalizer


def _copy_arguments(destination: int, source: int, size: int, stream: int) -> tuple[Any, ...]:
    return c_void_p(destination), c_void_p(source), c_size_t(size), c_void_p(stream)
