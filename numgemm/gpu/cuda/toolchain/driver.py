"""NVIDIA's driver, through `cuda.bindings`: devices, their memory and events. Handles are plain integers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numgemm.core import cache
from numgemm.core.arrays import HostArray
from numgemm.core.errors import DeviceError
from numgemm.core.tensors import out_of_memory
from numgemm.gpu.common.binaries import stored_binary
from numgemm.gpu.common.commands import Loaded
from numgemm.gpu.common.kernel import DeviceLimits, Kernel
from numgemm.gpu.cuda.toolchain.compiler import (
    INSTALL,
    Capability,
    bindings,
    compile_kernel,
    cuda_release,
    toolchain,
)
from numgemm.gpu.cuda.toolchain.generations import SHARED_BYTES, has_tensor_cores, held_capability

_LEAST_CAPABILITY = (7, 5)
_LEAST_DRIVER = (12, 4)  # which brought `cuFuncLoad`


@functools.cache
def library() -> Any:
    """The module `cuda.bindings.driver`, once the driver is initialised."""
    cuda = bindings("driver")
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"{INSTALL}: {error}") from None
    if status:
        raise DeviceError(f"{INSTALL}: the driver found no usable GPU ({_describe(cuda, status)})")
    return cuda


def _describe(cuda: Any, status: int) -> str:
    with contextlib.suppress(ValueError):  # a later driver may have codes that the bindings lack
        if text := cuda.cuGetErrorString(cuda.CUresult(status))[1]:
            return text.decode()
    return f"error {int(status)}"


def check(status: int, doing: str) -> None:
    if status:
        cuda = library()
        kind = out_of_memory if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"CUDA failed in {doing}: {_describe(cuda, status)}")


def call(name: str, *arguments: Any) -> Any:
    """Gives the first of the function's results, if it has any."""
    status, *results = getattr(library(), name)(*arguments)
    check(status, name)
    return results[0] if results else None


@functools.cache
def address_of(name: str) -> int:
    """The address of a driver function, in the form that it has in the oldest supported driver."""
    version = 1000 * _LEAST_DRIVER[0] + 10 * _LEAST_DRIVER[1]
    legacy = library().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    if not (address := call("cuGetProcAddress", name.encode(), version, int(legacy))):
        raise DeviceError(f"NVIDIA's driver lacks {name}, so update it")
    return int(address)


@functools.cache
def by_address(name: str) -> Any:
    """A function without the bindings' conversions. It takes integers as C ints: wrap anything wider."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(address_of(name))


def device_count() -> int:
    return call("cuDeviceGetCount")


def current_index() -> int:
    """The device that this thread's libraries have chosen, or the first."""
    status, index = library().cuCtxGetDevice()
    return 0 if status else int(index)


def index_holding(address: int) -> int:
    ordinal = library().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call("cuPointerGetAttribute", ordinal, address))


class Capture(NamedTuple):
    number: int  # never used again in this process
    graph: int


def capture_of(stream: int) -> Capture | None:
    """The capture that records the stream's work in a graph, or None if the work runs at once."""
    if not stream:  # the default stream cannot be captured
        return None
    # This fails only where no capture can be.
    failure, status = library().cuStreamIsCapturing(stream)
    if failure or not status:
        return None
    failure, status, number, graph, *_ = library().cuStreamGetCaptureInfo(stream)
    check(failure, "cuStreamGetCaptureInfo")
    if status != library().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise DeviceError("the stream is in the capture of a CUDA graph that an earlier error has ruined")
    return Capture(int(number), int(graph))


def _attributes(index: int, *names: str) -> list[int]:
    known, handle = library().CUdevice_attribute, call("cuDeviceGet", index)
    return [call("cuDeviceGetAttribute", getattr(known, f"CU_DEVICE_ATTRIBUTE_{x}"), handle) for x in names]


def usable_capability(index: int) -> Capability:
    """Raises `DeviceError` unless kernels can run on that device. It makes no context."""
    if not 0 <= index < device_count():
        raise DeviceError(f"there is no device cuda:{index}: this machine has {device_count()} NVIDIA GPU(s)")
    major, minor = _attributes(index, "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR")
    if (capability := (major, minor)) < _LEAST_CAPABILITY:
        raise DeviceError(
            f"cuda:{index} has compute capability {_dotted(capability)}, "
            f"and numgemm needs {_dotted(_LEAST_CAPABILITY)} or later"
        )
    found = divmod(call("cuDriverGetVersion") // 10, 100)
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
        units, threads, shared = _attributes(
            index, "MULTIPROCESSOR_COUNT", "MAX_THREADS_PER_BLOCK", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
        )
        self.limits = DeviceLimits(units, threads, min(shared, SHARED_BYTES.get(self.capability, shared)))
        name = call("cuDeviceGetName", 256, call("cuDeviceGet", index)).decode(errors="replace")
        self.has_tensor_cores = has_tensor_cores(name, self.own_capability)
        self.architecture = "sm_{}{}".format(*self.own_capability)
        self.context = int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index)))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context current, from any thread, and then restores the caller's.

        Memory may be allocated and freed in the block, although a graph is being captured.
        """
        # Not every release of the bindings lets this function be told the mode.
        exchange = by_address("cuThreadExchangeStreamCaptureMode")
        mode = ctypes.byref(ctypes.c_int(library().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        call("cuCtxPushCurrent", self.context)
        try:
            check(exchange(mode), "cuThreadExchangeStreamCaptureMode")
            yield
        finally:
            exchange(mode)
            call("cuCtxPopCurrent")

    def load(self, kernel: Kernel) -> Loaded:
        """The kernel with its `CUfunction`, which is compiled and loaded on first use."""
        key = self, self.capability, kernel
        return cache.once(key, lambda: Loaded(kernel, kernel.needs, self._function(kernel)))

    def _function(self, kernel: Kernel) -> int:
        def compile_() -> bytes:
            return compile_kernel(kernel, self.capability, self.own_capability).cubin

        cubin = stored_binary(kernel, self.architecture, (toolchain(), self.capability), compile_)
        shared_bytes = library().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.current():
            module = call("cuModuleLoadData", cubin)
            function = call("cuModuleGetFunction", module, kernel.name.encode())
            call("cuFuncLoad", function)
            call("cuFuncSetAttribute", function, shared_bytes, kernel.needs.local_bytes)
        return int(function)

    def write(self, destination: int, source: HostArray, stream: int) -> None:
        """Copy a C-ordered array, which is free again on return."""
        with self.current():
            # The driver reads pageable memory at once, but pinned memory only when the stream gets there.
            memory_type = library().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            is_pageable, _ = library().cuPointerGetAttribute(memory_type, source.ctypes.data)
            source = source if is_pageable else source.copy()
            call("cuMemcpyHtoDAsync", destination, source.ctypes.data, source.nbytes, stream)

    def snapshot(self, source: HostArray) -> Memory:
        """A copy that is complete on return. It touches no stream that a capture could involve."""
        memory = Memory(self, source.nbytes)
        with self.current():
            stream = int(call("cuStreamCreate", library().CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                self.write(memory.address, source, stream)
                call("cuStreamSynchronize", stream)
            finally:
                call("cuStreamDestroy", stream)
        return memory

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        with self.current():
            call("cuMemcpyDtoDAsync", destination, source, size, stream)

    def read(self, destination: int, source: int, size: int, stream: int) -> None:
        with self.current():
            call("cuMemcpyDtoHAsync", destination, source, size, stream)
            call("cuStreamSynchronize", stream)


class Memory:
    """Device memory from the driver itself, whose release waits for the work of every stream."""

    def __init__(self, gpu: Device, size: int) -> None:
        with gpu.current():
            self.address = int(call("cuMemAlloc", min(max(size, 1), 2**62)))
        self.release = destroy_with(self, gpu, "cuMemFree", self.address)


class Event:
    """The work that a stream holds at this moment."""

    def __init__(self, gpu: Device, stream: int) -> None:
        self._gpu = gpu
        with gpu.current():
            self._handle = int(call("cuEventCreate", library().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            destroy_with(self, gpu, "cuEventDestroy", self._handle)
            call("cuEventRecord", self._handle, stream)

    def hold_up(self, stream: int) -> None:
        """What `stream` gets from now on waits for it. The host does not."""
        with self._gpu.current():
            call("cuStreamWaitEvent", stream, self._handle, 0)

    def wait(self) -> None:
        with self._gpu.current():
            call("cuEventSynchronize", self._handle)


def destroy_with(holder: object, gpu: Device, destructor: str, handle: int) -> Callable[[], object]:
    """The handle goes when `holder` does, or when the returned function is called."""
    process = os.getpid()

    def destroy() -> None:
        if process == os.getpid():  # a forked child has no context
            with gpu.current():
                call(destructor, handle)

    finalizer = weakref.finalize(holder, destroy)
    finalizer.atexit = False
    return finalizer
