"""The few calls into NVIDIA's driver that are needed, through ctypes.

A launch through Numba takes 118 us with CuPy arrays, and one through the driver 6.
"""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from numgemm import cache
from numgemm.errors import DeviceError
from numgemm.gpu.cuda.compiler import INSTALL, compile_kernel
from numgemm.gpu.kernel import Kernel, Limits, Start, stored_binary

_OUT_OF_MEMORY = 2
_MULTIPROCESSORS, _MAJOR, _MINOR, _THREADS, _SHARED_BYTES = 16, 75, 76, 1, 97  # CUdevice_attribute
_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_DEVICE_ORDINAL = 9  # CUpointer_attribute
_MOST_GROUPS = 2**31 - 1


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


@functools.cache
def device(index: int) -> Device:
    if not 0 <= index < device_count():
        raise DeviceError(f"there is no device cuda:{index}: this machine has {device_count()} NVIDIA GPU(s)")
    return Device(index)


class Device:
    """One GPU and its primary context, which PyTorch, CuPy and Numba share.

    `with device:` makes that context current, from any thread, and then restores the caller's.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        handle = _query("cuDeviceGet", index)

        def attribute(which: int) -> int:
            return _query("cuDeviceGetAttribute", which, handle).value

        self.capability = attribute(_MAJOR), attribute(_MINOR)
        self.limits = Limits(attribute(_MULTIPROCESSORS), attribute(_THREADS), attribute(_SHARED_BYTES))
        self.architecture = "sm_{}{}".format(*self.capability)
        self.context = _query("cuDevicePrimaryCtxRetain", handle, kind=c_void_p)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *exception: object) -> None:
        call("cuCtxPopCurrent_v2", None)

    def function(self, kernel: Kernel) -> c_void_p:
        """The kernel's `CUfunction`, compiled and loaded on first use."""
        return cache.once((self, kernel), lambda: self._load(kernel))

    def _load(self, kernel: Kernel) -> c_void_p:
        cubin = stored_binary(kernel, self.architecture, lambda: compile_kernel(kernel, self.capability)[0])
        with self:
            module = _query("cuModuleLoadData", cubin, kind=c_void_p)
            function = _query("cuModuleEnumerateFunctions", 1, module, kind=c_void_p)
            call("cuFuncLoad", function)
            call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, kernel.needs.local_bytes)
        return function

    def starter(self, kernel: Kernel, stream: Callable[[], int]) -> Start:
        """Launches the kernel on whichever stream `stream` names at the time."""
        function, context, driver = self.function(kernel), self.context, library()
        push, pop, launch = driver.cuCtxPushCurrent_v2, driver.cuCtxPopCurrent_v2, driver.cuLaunchKernel
        threads, shared = kernel.needs.threads, kernel.needs.local_bytes

        def start(groups: int, block: bytes) -> None:
            if groups > _MOST_GROUPS:
                raise DeviceError(f"the work needs {groups} groups, and a CUDA grid holds {_MOST_GROUPS}")
            queue, parameters = c_void_p(stream()), byref(c_char_p(block))
            status = push(context)
            if not status:
                try:
                    status = launch(function, groups, 1, 1, threads, 1, 1, shared, queue, parameters, None)
                finally:
                    pop(None)
            check(status, "a launch")

        return start

    def write(self, destination: int, source: int, size: int, stream: int) -> None:
        """Copy pageable host memory, which the driver has read by the time it returns."""
        with self:
            call("cuMemcpyHtoDAsync_v2", *_copy_arguments(destination, source, size, stream))

    def read(self, destination: int, source: int, size: int, stream: int) -> None:
        with self:
            call("cuMemcpyDtoHAsync_v2", *_copy_arguments(destination, source, size, stream))
        self.wait(stream)

    def wait(self, stream: int) -> None:
        with self:
            call("cuStreamSynchronize", c_void_p(stream))


class Memory:
    """Device memory from the driver itself, whose release waits for the work that uses it."""

    def __init__(self, gpu: Device, size: int) -> None:
        with gpu:
            self.address: int = _query(
                "cuMemAlloc_v2", c_size_t(min(max(size, 1), 2**62)), kind=c_void_p
            ).value
        weakref.finalize(self, _release, gpu, self.address, os.getpid()).atexit = False


def _release(gpu: Device, address: int, process: int) -> None:
    if process == os.getpid():  # a forked child has no context
        with gpu:
            call("cuMemFree_v2", c_void_p(address))


def _copy_arguments(destination: int, source: int, size: int, stream: int) -> tuple[Any, ...]:
    return c_void_p(destination), c_void_p(source), c_size_t(size), c_void_p(stream)
