"""The type table of matmul."""

from __future__ import annotations

from numgemm.core.dtypes import (
    BYTES,
    FLOAT8S,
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
    UINT32,
    UINT64,
    DType,
    integer,
    narrowest,
    promote,
    value_range,
)


def is_weight_only(a: DType, b: DType) -> bool:
    return a in FLOATS and a != FLOAT64 and (b in NIBBLES or b in (INT8, UINT8))


def accumulator(a: DType, b: DType, k: int, a_zero_point: bool = False, b_zero_point: bool = False) -> DType:
    if is_weight_only(a, b):
        return FLOAT32
    if a in BYTES and b in INTEGERS and b.itemsize == 1:
        return narrowest((INT32,), *_sum_range(a, b, k, a_zero_point, b_zero_point), INT64)
    if a in NIBBLES or b in NIBBLES:
        raise TypeError(
            f"a is {a} and b is {b}, but a 4-bit type can only be b, "
            "beside floats of at most 32 bits or, if it is an integer type, beside 8-bit integers"
        )
    promoted = promote(a, b)
    if promoted in FLOATS:
        return promote(promoted, FLOAT32)
    return promoted if promoted.itemsize >= 4 else integer(32, promoted in SIGNED)


def exact_accumulator(
    a: DType, b: DType, k: int, a_zero_point: bool, b_zero_point: bool
) -> tuple[DType, bool]:
    """For 16- and 32-bit integers: one that keeps every sum that fits 64 bits, and whether it loses the sign.

    It does where unsigned factors less their zero points may give sums below 0 and also from 2**63.
    """
    least, greatest = _sum_range(a, b, max(k, 1), a_zero_point, b_zero_point)
    if least == 0:
        return narrowest((UINT32,), least, greatest, UINT64), False
    return narrowest((INT32,), least, greatest, INT64), greatest >= 2**63 and not {a, b} & SIGNED


def sums_type(factor: DType, k: int) -> DType:
    """Of a factor's sums along K. Casting them to any accumulator gives what it would have summed."""
    return INT32 if factor.itemsize == 1 and k * 256 < 2**31 else INT64


def _sum_range(a: DType, b: DType, k: int, a_zero_point: bool, b_zero_point: bool) -> tuple[int, int]:
    products = [x * y for x in _bounds(a, a_zero_point) for y in _bounds(b, b_zero_point)]
    return k * min(products), k * max(products)


def _bounds(dtype: DType, less_zero_point: bool) -> tuple[int, int]:
    low, high = value_range(dtype)
    return (low - high, high - low) if less_zero_point else (low, high)


def epilogue_float(a: DType, b: DType) -> DType:
    """The type of scaling, bias and post-ops, unless the result asks for more."""
    wide = any(t == FLOAT64 or (t in INTEGERS and t.itemsize > 1) for t in (a, b))
    return FLOAT64 if wide else FLOAT32


def default_float_result(a: DType, b: DType, accumulator: DType) -> DType:
    """For a product that is not exact."""
    if accumulator in INTEGERS:
        return epilogue_float(a, b)
    if a in FLOAT8S:
        return b if b in HALVES else accumulator
    return a if a == b or is_weight_only(a, b) or (a in HALVES and b in FLOAT8S) else accumulator
