"""The arrays that kernels see: NumPy's on the host, and a plain description of one on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from numgemm.core.dtypes import UINT8, DType
from numgemm.core.strides import Shape, Strides, extent


class DeviceArray(NamedTuple):
    """Strided device memory. `address` is the first element's; `owner` keeps the memory alive."""

    address: int
    shape: Shape
    strides: Strides
    dtype: DType
    owner: Any


HostArray = np.ndarray[Any, Any]
Array = HostArray | DeviceArray


class Sketch(NamedTuple):
    """An array that is not NumPy's, as a repeated call sees it. A launch takes it in the array's place."""

    address: int
    shape: Shape
    strides: Strides
    stride_unit: int  # in bytes
    itemsize: int
    room: int  # the bytes from `address` that exist
    label: Hashable  # all else that decides how a call runs
    owner: Any


ENDLESS = 2**62  # as a sketch's room


class Label(tuple[Hashable, ...]):
    """Goes into the key of a repeated call as it is."""

    __slots__ = ()


class Bundle(list[Any]):
    """Private arrays, which no `out` can overlap, as a repeated call sees them.

    It has a label for all that decides how a call runs, their sizes included. Then comes each `bare` array.
    """

    __slots__ = ()


class Integers(tuple[int, ...]):
    """A repeated call's last argument may be these. They are its last numbers, and also its last sizes."""

    __slots__ = ()


def picker(places: Sequence[int]) -> Callable[[Any], Any]:
    """What gives those items of a tuple or a list. Unlike an `itemgetter`, it does so for one or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1 or None) if places else slice(0))


def address(array: Array | Sketch) -> int:
    return array.address if isinstance(array, tuple) else array.__array_interface__["data"][0]


def bare(array: Array | Sketch) -> DeviceArray:
    """Enough for a launch, which reads only the address and owner."""
    return DeviceArray(address(array), (), (), UINT8, getattr(array, "owner", array))


def restride(array: Array, shape: Shape, strides: Strides, offset: int = 0) -> Array:
    """Another view of the same memory, `offset` bytes further on. The caller checks the bounds."""
    if isinstance(array, DeviceArray):
        return DeviceArray(array.address + offset, shape, strides, array.dtype, array.owner)
    try:  # the quick way, for a view that stays inside a contiguous array
        if array.ndim == 1 and array.size:
            return np.ndarray(shape, array.dtype, array, offset, strides)
    except (ValueError, BufferError):
        pass
    # NumPy's strided views go through an interface that cannot spell ml_dtypes' types.
    raw = array.view(f"u{array.itemsize}")
    start = np.lib.stride_tricks.as_strided(raw, (2,), (offset,))[1:] if offset else raw
    return np.lib.stride_tricks.as_strided(start, shape, strides).view(array.dtype)


def aligned_bytes(shape: Shape) -> HostArray:
    """A new array that starts on a line of the cache."""
    memory = np.empty(math.prod(shape) + 64, UINT8)
    return memory[-memory.ctypes.data % 64 :][: math.prod(shape)].reshape(shape)


def may_overlap(x: Array, y: Array) -> bool:
    """Whether the ranges of bytes that two arrays on one device span meet."""
    if not isinstance(x, tuple) and not isinstance(y, tuple):
        return np.may_share_memory(x, y)
    (x_low, x_high), (y_low, y_high) = (extent(z.shape, z.strides, z.dtype.itemsize) for z in (x, y))
    return bool(x_high and y_high) and y_low - x_high < address(x) - address(y) < y_high - x_low
