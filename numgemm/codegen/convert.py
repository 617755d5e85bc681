"""Conversions between element types: `cast` as in C, `truncate` as in NumPy, and `saturate` for results."""

from __future__ import annotations

from llvmlite import ir

from numgemm.codegen.target import builder, current
from numgemm.codegen.values import Value, constant, llvm_type, maximum, minimum, select
from numgemm.core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT4,
    INT8,
    INT32,
    INT64,
    NIBBLES,
    SIGNED,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
    value_range,
)


def cast(x: Value, dtype: DType) -> Value:
    """Integers wrap and floats round to nearest. A float that becomes an integer must fit in it."""
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return cast(_widen_half(x), dtype)
    if x.dtype in NIBBLES:
        return cast((x.view(INT8) << 4) >> 4 if x.dtype == INT4 else x.view(UINT8) & 15, dtype)
    if dtype in HALVES:
        return _narrow_to_half(_round_to_odd(x) if x.dtype == FLOAT64 else cast(x, FLOAT32), dtype)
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


def saturate(x: Value, dtype: DType) -> Value:
    """To an integer type: round half to even, clamp, and store NaN as 0."""
    if x.dtype == dtype or dtype in FLOATS or dtype == BOOL or x.dtype == BOOL:
        return cast(x, dtype)
    low, high = value_range(dtype)
    if x.dtype not in FLOATS:
        least, most = value_range(x.dtype)
        x = maximum(x, low) if low > least else x
        return cast(minimum(x, high) if high < most else x, dtype)
    x = _widen_half(x) if x.dtype in HALVES else x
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
    if x.dtype not in FLOATS or dtype in FLOATS or dtype == BOOL:
        return cast(x, dtype)
    x = _widen_half(x) if x.dtype in HALVES else x
    signed = INT32 if value_range(dtype)[1] < 2**31 else INT64
    end = -float(value_range(signed)[0])
    if dtype == UINT64:  # its upper half is what negative numbers wrap to
        x = select(x >= end, select(x < 2 * end, x - 2 * end, 0.0), x)
    return cast(cast(select(abs(x) < end, x, -end), signed), dtype)


def _half_type(lanes: int) -> ir.Type:
    return ir.VectorType(ir.HalfType(), lanes) if lanes else ir.HalfType()


def _widen_half(x: Value) -> Value:
    if x.dtype == FLOAT16 and current().converts_float16:
        half = builder().bitcast(x.ir, _half_type(x.lanes))
        return Value(builder().fpext(half, llvm_type(FLOAT32, x.lanes)), FLOAT32)
    raw = cast(x.view(UINT16), UINT32)
    if x.dtype == BFLOAT16:
        return (raw << 16).view(FLOAT32)
    magnitude = raw & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, constant(224 << 23, UINT32), 112 << 23)
    subnormal = (cast(magnitude.view(INT32), FLOAT32) * 2.0**-24).view(UINT32)
    return (select(magnitude < 0x400, subnormal, normal) | ((raw & 0x8000) << 16)).view(FLOAT32)


def _narrow_to_half(x: Value, dtype: DType) -> Value:
    if dtype == FLOAT16 and current().converts_float16:
        half = builder().fptrunc(x.ir, _half_type(x.lanes))
        return Value(builder().bitcast(half, llvm_type(dtype, x.lanes)), dtype)
    if dtype == BFLOAT16 and (rounded := current().round_to_bfloat16(x)) is not None:
        return rounded
    raw = x.view(UINT32)
    if dtype == BFLOAT16:
        rounded = select(x == x, _shift_to_even(raw, 16), 0x7FC0)
    else:
        size = abs(x)
        normal = minimum(_shift_to_even(size.view(UINT32) - (112 << 23), 13), 0x7C00)
        # Adding a half leaves the subnormal's units in the last bits, rounded by the hardware.
        subnormal = (size + 0.5).view(UINT32) & 0x7FF
        rounded = select(x == x, select(size < 2.0**-14, subnormal, normal), 0x7E00) | ((raw >> 16) & 0x8000)
    return cast(rounded, UINT16).view(dtype)


def _shift_to_even(raw: Value, bits: int) -> Value:
    return (raw + ((1 << (bits - 1)) - 1) + ((raw >> bits) & 1)) >> bits


def _round_to_odd(x: Value) -> Value:
    """A float32 that rounds to a 16-bit float just as the float64 would, where two roundings may not."""
    nearest = cast(x, FLOAT32)
    back, raw = cast(nearest, FLOAT64), nearest.view(UINT32)
    toward_zero = select(abs(back) > abs(x), raw - 1, raw)
    return select(back == x, raw, toward_zero | 1).view(FLOAT32)
