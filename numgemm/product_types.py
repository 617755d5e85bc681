"""The type table of matmul."""

from __future__ import annotations

from numgemm.dtypes import (
    BYTES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    NIBBLES,
    SIGNED,
    UINT8,
    DType,
    integer,
    promote,
    value_range,
)


def is_weight_only(a: DType, b: DType) -> bool:
    return (a == FLOAT32 or a in HALVES) and (b in NIBBLES or b in (INT8, UINT8))


def accumulator(a: DType, b: DType, k: int, a_zero_point: bool = False, b_zero_point: bool = False) -> DType:
    if is_weight_only(a, b):
        return FLOAT32
    if a in NIBBLES or b in NIBBLES:
        raise TypeError(
            f"a is {a} and b is {b}, but a 4-bit type can only be b, beside a float32, float16 or bfloat16 a"
        )
    if a in BYTES and b in BYTES:
        products = [x * y for x in _bounds(a, a_zero_point) for y in _bounds(b, b_zero_point)]
        return INT32 if k * min(products) >= -(2**31) and k * max(products) < 2**31 else INT64
    promoted = promote(a, b)
    if promoted in FLOATS:
        return promote(promoted, FLOAT32)
    return promoted if promoted.itemsize >= 4 else integer(32, promoted in SIGNED)


def _bounds(dtype: DType, less_zero_point: bool) -> tuple[int, int]:
    low, high = value_range(dtype)
    return (low - high, high - low) if less_zero_point else (low, high)


def epilogue_float(a: DType, b: DType) -> DType:
    """The type of scaling, bias and post-ops."""
    wide = any(t == FLOAT64 or (t in INTEGERS and t.itemsize > 1) for t in (a, b))
    return FLOAT64 if wide else FLOAT32


def default_float_result(a: DType, b: DType, accumulator: DType) -> DType:
    """For a product that is not exact."""
    if accumulator in INTEGERS:
        return epilogue_float(a, b)
    return a if a == b or is_weight_only(a, b) else accumulator
