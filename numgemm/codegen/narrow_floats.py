"""Between float32 and the narrower floats, whose bits a kernel holds in integers.

An `Element`'s fields say all that differs among them. No step has a subnormal float32 as an input, which
some processors take a hundred cycles over.
"""

from __future__ import annotations

from llvmlite import ir

from numgemm.codegen.target import builder, current
from numgemm.codegen.values import Value, constant, llvm_type, minimum, select
from numgemm.core.dtypes import (
    BFLOAT16,
    ELEMENTS,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    INT16,
    INT32,
    UINT32,
    DType,
    Element,
    raw_type,
)

_SINGLE, _HALF = ELEMENTS[FLOAT32], ELEMENTS[FLOAT16]
_QUIET = 1 << _SINGLE.mantissa - 1


def widen(x: Value) -> Value:
    """Exactly."""
    element = ELEMENTS[x.dtype]
    if element.exponent <= _HALF.exponent and current().converts_float16:
        half = builder().bitcast(_as_float16(x, element).ir, _half_type(x.lanes))
        wide = Value(builder().fpext(half, llvm_type(FLOAT32, x.lanes)), FLOAT32)
        return wide * 2 ** (_HALF.bias - element.bias)
    raw, shift = _resized(x, UINT32), _SINGLE.mantissa - element.mantissa
    if x.dtype == BFLOAT16:
        return (raw << shift).view(FLOAT32)
    if x.dtype == FLOAT8_E8M0:  # one more bit makes 2**-127 of the least, and NaN of the greatest
        return (raw << shift | select(raw - 1 >= 254, constant(_QUIET, UINT32), 0)).view(FLOAT32)
    size = raw & element.magnitudes
    normal = (size << shift) + (_SINGLE.bias - element.bias << _SINGLE.mantissa)
    if element.has_nan:
        is_special = size > element.last_number - element.has_infinity
        normal = select(is_special, normal | _SINGLE.last_number, normal)
    units = Value(builder().sitofp(size.view(INT32).ir, llvm_type(FLOAT32, x.lanes)), FLOAT32)
    magnitude = select(size < 1 << element.mantissa, (units * _least(element)).view(UINT32), normal)
    return (magnitude | raw >> element.bits - 1 << 31).view(FLOAT32)


def _as_float16(x: Value, element: Element) -> Value:
    """Its fields in a float16's places, where they make a number that is too small by a power of two."""
    if x.dtype == FLOAT16:
        return x
    signed = Value(builder().sext(x.ir, llvm_type(INT16, x.lanes)), INT16)
    spare, unit = _HALF.exponent - element.exponent, 1 << _HALF.mantissa - element.mantissa
    raw = signed * unit if element.bits == 8 else signed << 16 - element.bits >> spare
    if not spare:
        return raw
    if not element.has_nan:
        return raw & (0x8000 | element.magnitudes * unit)
    # The one spare bit repeats the sign. Only a NaN carries into it, and so leaves it set.
    return raw ^ (raw + unit) & 0x4000


def narrow(x: Value, dtype: DType) -> Value:
    """Rounds half to even. What is too large becomes an infinity, or else NaN, or else the largest."""
    element, raw = ELEMENTS[dtype], x.view(UINT32)
    if dtype == FLOAT16 and current().converts_float16:
        half = builder().fptrunc(x.ir, _half_type(x.lanes))
        return Value(builder().bitcast(half, llvm_type(dtype, x.lanes)), dtype)
    shift, nan = _SINGLE.mantissa - element.mantissa, element.last_number | 1 << element.mantissa - 1
    if dtype == BFLOAT16:
        rounded = current().round_to_bfloat16(x)
        return (
            _resized(select(x == x, _shift_to_even(raw, shift), nan), dtype) if rounded is None else rounded
        )
    size, beyond = abs(x), element.last_number + (element.has_nan and not element.has_infinity)
    rebiased = size.view(UINT32) - (_SINGLE.bias - element.bias << _SINGLE.mantissa)
    normal = minimum(_shift_to_even(rebiased, shift), beyond)
    # Adding this much leaves the subnormal's units in the last bits, rounded by the hardware.
    subnormal = (size + _least(element) * 2**_SINGLE.mantissa).view(UINT32) & element.magnitudes
    magnitude = select(size < 2.0 ** (1 - element.bias), subnormal, normal)
    if element.has_infinity:
        magnitude = select(x == x, magnitude, nan)
    signed = magnitude | raw >> 31 << element.bits - 1
    return _resized(signed if element.has_nan else select(x == x, signed, 0), dtype)


def _least(element: Element) -> float:
    return 2.0 ** (1 - element.bias - element.mantissa)


def _resized(x: Value, dtype: DType) -> Value:
    """The same bits, cut short or under zeros."""
    resize = builder().zext if dtype.itemsize > x.dtype.itemsize else builder().trunc
    return Value(resize(x.ir, llvm_type(raw_type(dtype), x.lanes)), dtype)


def _half_type(lanes: int) -> ir.Type:
    return ir.VectorType(ir.HalfType(), lanes) if lanes else ir.HalfType()


def _shift_to_even(raw: Value, bits: int) -> Value:
    return (raw + ((1 << (bits - 1)) - 1) + ((raw >> bits) & 1)) >> bits
