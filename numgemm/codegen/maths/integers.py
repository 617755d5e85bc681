"""Integer functions that wrap as NumPy's do. No operand traps, or is undefined in LLVM."""

from __future__ import annotations

import math

from llvmlite import ir

from numgemm.codegen.control import Variable, any_lane, mend, repeat_while
from numgemm.codegen.convert import cast, saturate, truncate
from numgemm.codegen.maths.floats import FORMATS, floor
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, constant, maximum, minimum, select, unify
from numgemm.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, SIGNED, UINT8, raw_type


def saturating_mul(x: Value, y: Value) -> Value:
    """Of int32. Some vector units are slow at 64 bits, so floats first say whether they are needed."""
    is_large = abs(cast(x, FLOAT32) * cast(y, FLOAT32)) > 2.0**30
    return mend(x * y, is_large, lambda: saturate(cast(x, INT64) * cast(y, INT64), INT32))


def _size(x: Value) -> Value:
    """Unsigned, so that the least integer has one too."""
    return abs(x).view(raw_type(x.dtype))


def _quotient(x: Value, y: Value, by_constant: bool = False) -> Value:
    """Of unsigned integers, with 1 for a divisor of 0."""
    x, y = unify(x, maximum(y, 1))
    if by_constant or not x.lanes:  # LLVM multiplies instead, or there is no vector to gain
        return x // y
    # No vector unit divides integers. Floats give the same floor, while their mantissa holds the operands.
    real = FLOAT32 if x.dtype.itemsize < 4 else FLOAT64
    mantissa, raw = FORMATS[real].mantissa, raw_type(real)
    anchor = constant(2.0**mantissa, real)
    top, bottom = ((cast(value, raw) | anchor.view(raw)).view(real) - anchor for value in (x, y))
    quotient = cast((floor(top / bottom) + anchor).view(raw) ^ anchor.view(raw), x.dtype)
    return mend(quotient, (x | y) >= 1 << mantissa, lambda: x // y) if x.dtype == raw else quotient


def _divide(x: Value, y: Value) -> tuple[Value, Value]:
    """The quotient toward zero, and what it leaves. Both are 0 for a divisor of 0."""
    quotient = _quotient(_size(x), _size(y), isinstance(y.ir, ir.Constant)).view(x.dtype)
    quotient = select((x ^ y) < 0, -quotient, quotient)
    return select(y == 0, 0, quotient), select(y == 0, 0, x - quotient * y)


def _overshoots(rest: Value, y: Value) -> Value:
    return (rest != 0) & ((rest ^ y) < 0)


def fmod(x: Value, y: Value) -> Value:
    return _divide(x, y)[1]


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    return select(_overshoots(rest, y), rest + y, rest)


def floor_divide(x: Value, y: Value) -> Value:
    quotient, rest = _divide(x, y)
    return select(_overshoots(rest, y), quotient - 1, quotient)


def reciprocal(x: Value) -> Value:
    """That of a float, truncated."""
    return select(x == 0, truncate(constant(math.inf, FLOAT32), x.dtype), select(_size(x) == 1, x, 0))


def power(x: Value, y: Value) -> Value:
    """Where NumPy would raise, for a negative exponent, it is the true power truncated, and 0 for 0."""
    x, y = unify(x, y)
    total, square, left = Variable(unify(x, 1)[1]), Variable(x), Variable(_size(y))
    with repeat_while(lambda: any_lane(left.value != 0)):
        total.value = select((left.value & 1) != 0, total.value * square.value, total.value)
        square.value, left.value = square.value * square.value, left.value >> 1
    return select((y < 0) & (_size(x) != 1), 0, total.value)


def gcd(x: Value, y: Value) -> Value:
    kept, rest = (Variable(size) for size in unify(_size(x), _size(y)))
    with repeat_while(lambda: any_lane(rest.value != 0)):
        a, b = kept.value, rest.value
        kept.value, rest.value = select(b == 0, a, b), fmod(a, b)
    return kept.value.view(x.dtype)


def lcm(x: Value, y: Value) -> Value:
    return (_quotient(_size(x), gcd(_size(x), _size(y))) * _size(y)).view(x.dtype)


def _shift_count(count: Value) -> tuple[Value, Value]:
    """A count that LLVM allows, and whether the true one, which may be negative, shifts all bits out."""
    last, unsigned = 8 * count.dtype.itemsize - 1, count.view(raw_type(count.dtype))
    return minimum(unsigned, last).view(count.dtype), unsigned > last


def left_shift(x: Value, count: Value) -> Value:
    count, empties = _shift_count(count)
    return select(empties, 0, x << count)


def right_shift(x: Value, count: Value) -> Value:
    count, empties = _shift_count(count)
    return x >> count if x.dtype in SIGNED else select(empties, 0, x >> count)


def bitwise_count(x: Value) -> Value:
    """Of the absolute value, as a uint8."""
    if x.dtype != BOOL:
        x = _size(x)
        suffix = (f"v{x.lanes}" if x.lanes else "") + f"i{8 * x.dtype.itemsize}"
        x = x.like(current().call(f"llvm.ctpop.{suffix}", x.ir.type, x.ir))
    return cast(x, UINT8)
