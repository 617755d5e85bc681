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

_MAP_ALIGNMENT = 128

CALLS_KEPT = 64  # for each launch: a model's layers share one, and differ in their addresses


def encoder(gpu: driver.Device, tensor: Tensor, box: Shape) -> Callable[[int], bytes]:
    """Gives the tensor map of `tensor` at an aligned address."""
    sizes, strides = (c_uint64 * 3)(*tensor.sizes), (c_uint64 * 2)(*tensor.strides)
    cuda, encode_tiled = driver.library(), driver.by_address("cuTensorMapEncodeTiled")
    element = int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor.itemsize}"))
    options = (
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0] * tensor.itemsize}B"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which fills with zeros
    )
    layout = sizes, strides, (c_uint * 3)(*box), (c_uint * 3)(1, 1, 1), *map(int, options)

    @functools.lru_cache(CALLS_KEPT)
    def encode(address: int) -> bytes:
        room = (ctypes.c_char * (MAP_BYTES + _MAP_ALIGNMENT))()
        start = -ctypes.addressof(room) % _MAP_ALIGNMENT
        arguments = byref(room, start), element, 3, c_void_p(address), *layout
        with gpu.current():
            driver.check(encode_tiled(*arguments), "cuTensorMapEncodeTiled")
        return room.raw[start : start + MAP_BYTES]

    return encode
