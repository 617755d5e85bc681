"""Conversions between element types: `cast` as in C, `truncate` as in NumPy, and `saturate` for results."""

from __future__ import annotations

from numgemm.codegen.narrow_floats import narrow, widen
from numgemm.codegen.target import builder, current
from numgemm.codegen.values import Value, llvm_type, maximum, minimum, select
from numgemm.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT4,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    NARROW_FLOATS,
    NIBBLES,
    SIGNED,
    UINT8,
    UINT32,
    UINT64,
    DType,
    largest,
    native,
    raw_type,
    value_range,
)


def cast(x: Value, dtype: DType) -> Value:
    """Integers wrap and floats round to nearest. A float that becomes an integer must fit in it."""
    if x.dtype == dtype:
        return x
    if not x.dtype.isnative:
        return cast(swap_bytes(x).view(native(x.dtype)), dtype)
    if x.dtype in NARROW_FLOATS:
        return cast(widen(x), dtype)
    if x.dtype in NIBBLES:
        return cast((x.view(INT8) << 4) >> 4 if x.dtype == INT4 else x.view(UINT8) & 15, dtype)
    if dtype in NARROW_FLOATS:
        return narrow(_before_narrowing(x), dtype)
    if dtype in NIBBLES:
        return (cast(x, INT8) & 15).view(dtype)
    if dtype == BOOL:
        return x != 0
    if (x.dtype in FLOATS) != (dtype in FLOATS) and min(x.dtype.itemsize, dtype.itemsize) < 4:
        return cast(cast(x, INT32), dtype)  # machines convert between floats and 32 bits or more
    wider = x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize
    if x.is_float and dtype in FLOATS:
        op = "fpext" if wider else "fptrunc"
    elif x.is_float:
        op = "fptosi" if dtype in SIGNED else "fptoui"
    elif dtype in FLOATS:
        op = "sitofp" if x.dtype in SIGNED else "uitofp"
    else:
        op = ("sext" if x.dtype in SIGNED else "zext") if wider else "trunc"
    return Value(getattr(builder(), op)(x.ir, llvm_type(dtype, x.lanes)), dtype)


def swap_bytes(x: Value) -> Value:
    raw = x.view(raw_type(x.dtype))
    name = f"llvm.bswap.{f'v{x.lanes}' if x.lanes else ''}i{8 * x.dtype.itemsize}"
    return raw.like(current().call(name, raw.ir.type, raw.ir)).view(x.dtype)


def saturate(x: Value, dtype: DType) -> Value:
    """To an integer type: round half to even, clamp, and store NaN as 0. Floats of 8 or 4 bits clamp too."""
    if x.dtype != dtype and dtype in NARROW_FLOATS - HALVES:
        return narrow(minimum(maximum(_before_narrowing(x), -largest(dtype)), largest(dtype)), dtype)
    if x.dtype == dtype or dtype in FLOATS or dtype == BOOL or x.dtype == BOOL:
        return cast(x, dtype)
    low, high = value_range(dtype)
    if x.dtype in INTEGERS:
        least, most = value_range(x.dtype)
        x = maximum(x, low) if low > least else x
        return cast(minimum(x, high) if high < most else x, dtype)
    x = widen(x) if x.dtype in NARROW_FLOATS else x
    x = maximum(select(x == x, x, 0.0), float(low)) if low else select(x > 0.0, x, 0.0)
    if dtype.itemsize < 4:  # adding this much rounds, and leaves the integer in the last bits
        magic, raw = (1.5 * 2**23, INT32) if x.dtype == FLOAT32 else (1.5 * 2**52, INT64)
        return cast((minimum(x, float(high)) + magic).view(raw), dtype)
    x = current().intrinsic("rint", x)
    # `high` itself may not be a float, but the power of two above it is.
    overflows = x >= float(high + 1)
    return select(overflows, high, cast(select(overflows, 0.0, x), dtype))


def truncate(x: Value, dtype: DType) -> Value:
    """NumPy's `astype` on x86-64: a float goes toward zero, to a signed integer that then wraps.

    That integer has 32 bits if they hold `dtype`, or else 64. NaN, and all that it cannot hold, become its
    least value.
    """
    if x.dtype in INTEGERS or dtype not in INTEGERS or dtype == BOOL:
        return cast(x, dtype)
    x = widen(x) if x.dtype in NARROW_FLOATS else x
    signed = INT32 if value_range(dtype)[1] < 2**31 else INT64
    end = -float(value_range(signed)[0])
    if dtype == UINT64:  # its upper half is what negative numbers wrap to
        x = select(x >= end, select(x < 2 * end, x - 2 * end, 0.0), x)
    return cast(cast(select(abs(x) < end, x, -end), signed), dtype)


def _before_narrowing(x: Value) -> Value:
    """A float32 that rounds to a narrower float just as `x` would, where two roundings may not."""
    if x.dtype != FLOAT64:
        return cast(x, FLOAT32)
    nearest = cast(x, FLOAT32)
    back, raw = cast(nearest, FLOAT64), nearest.view(UINT32)
    toward_zero = select(abs(back) > abs(x), raw - 1, raw)
    return select(back == x, raw, toward_zero | 1).view(FLOAT32)
