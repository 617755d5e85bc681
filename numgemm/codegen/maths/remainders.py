"""Division of floats into whole quotients and exact remainders."""

from __future__ import annotations

import math

from numgemm.codegen.control import Variable, any_lane, repeat_while
from numgemm.codegen.maths.floats import FORMATS, copysign, flip_sign, floor, fma, rint, scale, split_exponent
from numgemm.codegen.values import Value, select, unify


def _short_remainder(x: Value, y: Value) -> Value:
    """Of positive floats whose quotient is so short that even a GPU's division finds it to within 1."""
    rest = fma(-rint(x / y), y, x)
    return select(x < y, x, select(rest < 0.0, rest + y, rest))


def fmod(x: Value, y: Value) -> Value:
    size, divisor = unify(abs(x), abs(y))
    digits = FORMATS[x.dtype].mantissa - 3
    rest, reach = Variable(select((size < math.inf) & (divisor > 0.0), size, math.nan)), divisor * 2.0**digits
    with repeat_while(lambda: any_lane(rest.value > reach)):  # long division, which few operands need
        multiple = scale(split_exponent(divisor)[1], split_exponent(rest.value)[0] - (digits - 1))
        rest.value = _short_remainder(rest.value, select(rest.value > reach, multiple, divisor))
    return flip_sign(_short_remainder(rest.value, divisor), x)


def _overshoots(rest: Value, y: Value) -> Value:
    """Whether the quotient that leaves `rest` is above the floor."""
    return ((rest < 0.0) & (y > 0.0)) | ((rest > 0.0) & (y < 0.0))


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    return copysign(select(_overshoots(rest, y), rest + y, rest), y)


def floor_divide(x: Value, y: Value) -> Value:
    """Python's rule, rounding for rounding."""
    rest = fmod(x, y)
    quotient = select(y == 0.0, x, x - rest) / y
    quotient = select(_overshoots(rest, y), quotient - 1.0, quotient)
    whole = floor(quotient)
    return copysign(select(quotient - whole > 0.5, whole + 1.0, whole), flip_sign(x, y))
