"""Tensor maps: the descriptions of a factor that the driver writes and TMA reads."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_uint, c_uint64, c_void_p

from numgemm.core.strides import Shape
from numgemm.gpu.cuda.hopper.matrices import Tensor
from numgemm.gpu.cuda.hopper.parameters import MAP_BYTES
from numgemm.gpu.cuda.toolchain import driver

_UNSIGNED = {1: 0, 2: 1}  # CUtensorMapDataType, by size
_SWIZZLES = {64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes of a box's line
_NO_INTERLEAVE, _FETCH_256, _FILL_WITH_ZEROS = 0, 3, 0
_MAP_ALIGNMENT = 128

CALLS_KEPT = 64  # for each launch: a model's layers share one, and differ in their addresses


def encoder(gpu: driver.Device, tensor: Tensor, box: Shape) -> Callable[[int], bytes]:
    """Gives the tensor map of `tensor` at an aligned address."""
    sizes, strides = (c_uint64 * 3)(*tensor.sizes), (c_uint64 * 2)(*tensor.strides)
    options = _NO_INTERLEAVE, _SWIZZLES[box[0] * tensor.itemsize], _FETCH_256, _FILL_WITH_ZEROS
    layout = sizes, strides, (c_uint * 3)(*box), (c_uint * 3)(1, 1, 1), *options

    @functools.lru_cache(CALLS_KEPT)
    def encode(address: int) -> bytes:
        room = (ctypes.c_char * (MAP_BYTES + _MAP_ALIGNMENT))()
        start = -ctypes.addressof(room) % _MAP_ALIGNMENT
        arguments = byref(room, start), _UNSIGNED[tensor.itemsize], 3, c_void_p(address), *layout
        with gpu.current():
            driver.call("cuTensorMapEncodeTiled", *arguments)
        return room.raw[start : start + MAP_BYTES]

    return encode
