"""The arrays that kernels see: NumPy's on the host, and a plain description of one on a device."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

from numgemm.core.dtypes import DType
from numgemm.core.strides import Shape, Strides, extent, stretch


class DeviceArray(NamedTuple):
    """Strided device memory. `address` is the first element's; `owner` keeps the memory alive."""

    address: int
    shape: Shape
    strides: Strides
    dtype: DType
    owner: Any


HostArray = np.ndarray[Any, Any]
Array = HostArray | DeviceArray


def address(array: Array) -> int:
    return array.address if isinstance(array, DeviceArray) else array.ctypes.data


def restride(array: Array, shape: Shape, strides: Strides, offset: int = 0) -> Array:
    """Another view of the same memory, `offset` bytes further on. The caller checks the bounds."""
    if isinstance(array, DeviceArray):
        return DeviceArray(array.address + offset, shape, strides, array.dtype, array.owner)
    if array.ndim == 1 and array.flags.c_contiguous and array.size:
        with contextlib.suppress(ValueError):  # the quick way, for a view that stays inside `array`
            return np.ndarray(shape, array.dtype, array, offset, strides)
    # NumPy's strided views go through an interface that cannot spell ml_dtypes' types.
    raw = array.view(f"u{array.itemsize}")
    start = np.lib.stride_tricks.as_strided(raw, (2,), (offset,))[1:] if offset else raw
    return np.lib.stride_tricks.as_strided(start, shape, strides).view(array.dtype)


def may_overlap(x: Array, y: Array) -> bool:
    """Whether the ranges of bytes that two arrays on one device span meet."""
    if not isinstance(x, DeviceArray) or not isinstance(y, DeviceArray):
        return np.may_share_memory(x, y)
    return x.address - y.address in overlapping_distances(x, y)


def overlapping_distances(x: Array, y: Array) -> range:
    """The values of `address(x) - address(y)` at which the bytes that they span would meet."""
    x_low, x_high = extent(x.shape, x.strides, x.dtype.itemsize)
    y_low, y_high = extent(y.shape, y.strides, y.dtype.itemsize)
    return range(y_low - x_high + 1, y_high - x_low)


def same_elements(x: Array, out: Array) -> bool:
    """Whether `x`, broadcast to `out`'s shape, lies on `out` element for element."""
    rank = len(out.shape)
    return x is out or (
        x.dtype.itemsize == out.dtype.itemsize
        and stretch(x.shape, x.strides, rank) == stretch(out.shape, out.strides, rank)
        and address(x) == address(out)
    )
