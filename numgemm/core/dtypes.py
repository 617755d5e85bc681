"""The element types, and how they promote: NumPy 2's rules on every NumPy version."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL = np.dtype("bool")
INT4, UINT4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
NIBBLES = frozenset({INT4, UINT4})
BYTES = frozenset({BOOL, INT8, UINT8})
SIGNED = frozenset({INT4, INT8, INT16, INT32, INT64})
# Everything that is not a float counts as an integer, bool included.
INTEGERS = SIGNED | {BOOL, UINT4, UINT8, UINT16, UINT32, UINT64}
SUPPORTED = FLOATS | INTEGERS

BY_NAME = {dtype.name: dtype for dtype in SUPPORTED}
_SPELLINGS = {spelling: t for t in SUPPORTED for spelling in (t, t.name, t.type)}


def bits(dtype: DType) -> int:
    """The bits that carry a value. A 4-bit element fills the low half of its byte."""
    return 4 if dtype in NIBBLES else 8 * dtype.itemsize


def integer(width: int, signed: bool) -> DType:
    return BY_NAME[f"{'' if signed else 'u'}int{width}"]


def raw_type(dtype: DType) -> DType:
    """An integer type that moves an element's bytes untouched."""
    return integer(8 * dtype.itemsize, signed=False)


@functools.cache
def value_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest value of an integer type."""
    if dtype == BOOL:
        return 0, 1
    span = 1 << bits(dtype)
    return (-span // 2, span // 2 - 1) if dtype in SIGNED else (0, span - 1)


def narrowest(candidates: tuple[DType, ...], least: int, greatest: int, otherwise: DType) -> DType:
    """The first of these integer types that holds both values."""
    for dtype in candidates:
        low, high = value_range(dtype)
        if low <= least and greatest <= high:
            return dtype
    return otherwise


def parse(name: str, dtype: Any) -> DType:
    """The supported type that the argument `name` spells, in NumPy's way or PyTorch's."""
    if isinstance(dtype, str | type | np.dtype) and dtype in _SPELLINGS:
        return _SPELLINGS[dtype]
    spelling = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        parsed = None if spelling is None else np.dtype(spelling).newbyteorder("=")
    except (TypeError, ValueError):
        parsed = None
    if parsed is None or parsed not in SUPPORTED:
        raise TypeError(f"{name} must be a bool, integer or float type of at most 64 bits, not {dtype}")
    return BY_NAME[parsed.name]


def parse_result(name: str, dtype: Any) -> DType:
    parsed = parse(name, dtype)
    if parsed in NIBBLES:
        raise TypeError(f"{name} cannot be {parsed}: 4-bit types are for weights only")
    return parsed


def promote(x: DType, y: DType) -> DType:
    if x == y or y == BOOL:
        return x
    if x == BOOL:
        return y
    if x in FLOATS or y in FLOATS:
        # An integer needs the float of twice its width.
        size = max(t.itemsize if t in FLOATS else min(8, 2 * t.itemsize) for t in (x, y))
        if size == 2:
            return FLOAT32 if x in FLOATS and y in FLOATS else x if x in FLOATS else y
        return FLOAT32 if size == 4 else FLOAT64
    if (x in SIGNED) == (y in SIGNED):
        return x if x.itemsize > y.itemsize else y
    signed, unsigned = (x, y) if x in SIGNED else (y, x)
    if unsigned == UINT64:
        raise TypeError(f"no integer type holds both {x} and {y}: convert one of the operands first")
    return integer(max(bits(signed), 2 * bits(unsigned)), signed=True)


def working_float(usual: DType, result: DType | None, has_float64: bool) -> DType:
    """The float type to compute in: a 64-bit result would show float32's roundings."""
    return FLOAT64 if has_float64 and result is not None and result.itemsize == 8 else usual


def promote_weak(dtype: DType, kind: type) -> DType:
    """The type of an array combined with a Python `bool`, `int` or `float`."""
    if kind is float and dtype not in FLOATS:
        return FLOAT64
    return INT64 if kind is int and dtype == BOOL else dtype
