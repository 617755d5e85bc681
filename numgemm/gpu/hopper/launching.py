"""The driver calls that only these kernels need: tensor maps, clusters and early starts."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from numgemm.gpu.cuda import driver
from numgemm.gpu.hopper.matrices import Tensor
from numgemm.gpu.hopper.parameters import MAP_BYTES
from numgemm.gpu.kernel import Kernel

if TYPE_CHECKING:
    from numgemm.gpu.cuda.sites import CudaSite

_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_UNSIGNED = {1: 0, 2: 1}  # CUtensorMapDataType, by size
_NO_INTERLEAVE, _SWIZZLE_128, _FETCH_256, _FILL_WITH_ZEROS = 0, 3, 3, 0
_MAP_ALIGNMENT = 128
_STREAMS_KEPT = 8

CALLS_KEPT = 64  # for each launch: a model's layers share one, and differ in their addresses


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


def encoder(gpu: driver.Device, tensor: Tensor) -> Callable[[int], bytes]:
    """Gives the tensor map of `tensor` at an aligned address."""
    sizes, strides = (c_uint64 * 3)(*tensor.sizes), (c_uint64 * 2)(*tensor.strides)
    options = _NO_INTERLEAVE, _SWIZZLE_128, _FETCH_256, _FILL_WITH_ZEROS
    layout = sizes, strides, (c_uint * 3)(*tensor.box), (c_uint * 3)(1, 1, 1), *options

    @functools.lru_cache(CALLS_KEPT)
    def encode(address: int) -> bytes:
        room = (ctypes.c_char * (MAP_BYTES + _MAP_ALIGNMENT))()
        start = -ctypes.addressof(room) % _MAP_ALIGNMENT
        arguments = byref(room, start), _UNSIGNED[tensor.itemsize], 3, c_void_p(address), *layout
        with gpu.current():
            driver.call("cuTensorMapEncodeTiled", *arguments)
        return room.raw[start : start + MAP_BYTES]

    return encode


def as_parameter(block: bytes) -> Any:
    """The list of a kernel's parameters, which has one entry."""
    return byref(c_char_p(block))


class Starter:
    """Launches a kernel that calls `ptx.wait_for_previous_kernel`, and so may set up while that one ends."""

    def __init__(
        self, site: CudaSite, kernel: Kernel, blocks: int, cluster: int = 1, shared_bytes: int = 0
    ) -> None:
        self._function, self._stream, self._context = site.gpu.function(kernel), site.stream, site.gpu.context
        self._driver = driver.library()
        wanted = {_PROGRAMMATIC_STREAM_SERIALIZATION: (1,)}
        clusters = {_CLUSTER_DIMENSION: (cluster, 1, 1)} if cluster > 1 else {}
        listed = [_Attribute(name, 0, value) for name, value in (wanted | clusters).items()]
        attributes, threads = (_Attribute * len(listed))(*listed), kernel.needs.threads

        @functools.lru_cache(_STREAMS_KEPT)
        def configuration(stream: int) -> Any:
            return byref(
                _Configuration((blocks, 1, 1), (threads, 1, 1), shared_bytes, stream, attributes, len(listed))
            )

        self._configuration = configuration

    def __call__(self, parameter: Any) -> None:
        library, configuration = self._driver, self._configuration(self._stream())
        status = library.cuCtxPushCurrent_v2(self._context)
        if not status:
            try:
                status = library.cuLaunchKernelEx(configuration, self._function, parameter, None)
            finally:
                library.cuCtxPopCurrent_v2(None)
        if status:
            driver.check(status, "a launch")


@functools.cache
def resident_pairs(gpu: driver.Device, kernel: Kernel) -> int:
    """Fewer than half the multiprocessors where their groups have odd sizes."""
    count, needs = c_int(), kernel.needs
    pair = ctypes.pointer(_Attribute(_CLUSTER_DIMENSION, 0, (2, 1, 1)))
    configuration = _Configuration((2, 1, 1), (needs.threads, 1, 1), needs.local_bytes, 0, pair, 1)
    function = gpu.function(kernel)
    with gpu.current():
        driver.call("cuOccupancyMaxActiveClusters", byref(count), function, byref(configuration))
    return count.value
