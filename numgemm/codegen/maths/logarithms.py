"""Logarithms, and the inverse hyperbolic functions that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from numgemm.codegen.maths.exponentials import LOG2_E, exp, exp2, ln2_parts
from numgemm.codegen.maths.floats import FORMATS, as_exponent, copysign, flip_sign, fma, split_exponent, sqrt
from numgemm.codegen.maths.polynomials import Fit
from numgemm.codegen.maths.precise import DIGITS, LN2, in_parts, short_and_rest
from numgemm.codegen.values import Value, maximum, minimum, multiply_add, select

_HUGE = 2.0**60  # 1 is lost beside it, and its square is still a float32


def _curve(z: Decimal) -> Decimal:
    """`log(1 + f) = 2 s + s**3 curve(s**2)`, where `s = f / (f + 2)`."""
    s = z.sqrt()
    return (((1 + s) / (1 - s)).ln() / s - 2) / z


_CURVE = Fit(_curve, lambda z: z, 0, 1 / 25, (3, 7))
_UNIT_CURVE = Fit(_curve, lambda z: z, 0, 1 / 9, (4, 10))
_CURVE_TAIL = Fit(lambda z: (_curve(z) - Decimal(2) / 3) / z, lambda z: z * z, 0, 1 / 25, (3, 8))


def _shortfall(f: Value, curve: Fit = _CURVE) -> tuple[Value, Value]:
    """Two factors of `log(1 + f) - f`."""
    s = f / (f + 2.0)
    return s, multiply_add(s * s, curve(s * s), -f)


def _logarithm(e: Value, f: Value) -> Value:
    """Of `2**e (1 + f)`."""
    return multiply_add(e, float(LN2), multiply_add(*_shortfall(f), f))


def log(x: Value) -> Value:
    e, m = split_exponent(x)
    return _logarithm(e, m - 1.0)


def log_to_base(x: Value, base: int) -> Value:
    """Exact for the powers of `base`, since only the last rounding loses more than a fraction of a bit."""
    e, m = split_exponent(x)
    f, factor = m - 1.0, 1 / Fraction(DIGITS.ln(base))
    s, rest = _shortfall(f)
    fraction = fma(f, float(factor), s * float(factor) * rest)
    high, low = short_and_rest(LN2 * factor, 15)
    return multiply_add(e, high, multiply_add(e, low, fraction)) if low else e + fraction


def _split_successor(x: Value) -> tuple[Value, Value]:
    """`(e, f)` with `1 + x = 2**e (1 + f)`."""
    rounded = x + 1.0
    e, m = split_exponent(rounded)
    f = multiply_add(x - (rounded - 1.0), as_exponent(FORMATS[x.dtype].magic - minimum(e, 64.0)), m - 1.0)
    return e, maximum(-0.5, f)  # where `e` is infinite, a NaN here must not spoil it


def log1p(x: Value) -> Value:
    return copysign(_logarithm(*_split_successor(x)), x)


def log1p_unit(x: Value) -> Value:
    """`log(1 + x)` on [0, 1]."""
    return multiply_add(*_shortfall(x, _UNIT_CURVE), x)


def _add_powers(x: Value, y: Value, power: Callable[[Value], Value], factor: float) -> Value:
    unequal = multiply_add(log1p_unit(power(-abs(x - y))), factor, maximum(x, y))
    return select(x == y, x + float(LN2) * factor, unequal)  # the gap between infinities is NaN


def logaddexp(x: Value, y: Value) -> Value:
    return _add_powers(x, y, exp, 1.0)


def logaddexp2(x: Value, y: Value) -> Value:
    return _add_powers(x, y, exp2, LOG2_E)


def _area(size: Value, excess: Value) -> Value:
    """`log(1 + excess)`, or `log(2 size)` where that is the same and `excess` may have overflowed."""
    is_huge = size > _HUGE
    e, f = _split_successor(select(is_huge, size, excess))
    return _logarithm(select(is_huge, e + 1.0, e), f)


def arcsinh(x: Value) -> Value:
    size = abs(x)
    return flip_sign(_area(size, multiply_add(size, size / (sqrt(multiply_add(x, x, 1.0)) + 1.0), size)), x)


def arccosh(x: Value) -> Value:
    past = select(x < 1.0, math.nan, x - 1.0)
    return _area(x, past + sqrt(multiply_add(past, past, past + past)))


def arctanh(x: Value) -> Value:
    size = abs(x)
    return flip_sign(_logarithm(*_split_successor((size + size) / (1.0 - size))) * 0.5, x)


def log_in_two_parts(e: Value, m: Value) -> tuple[Value, Value]:
    """Of a finite `2**e m`. Their sum has about ten bits more than one float."""
    f, inverse = m - 1.0, 2.0 / (m + 1.0)
    # With t = 2 s, the logarithm is t + t**3 / 12 and a tail. Only the tail may be rounded.
    t = f * inverse
    t_low = fma(t * -0.5, f, f - t) * inverse
    square = t * t
    cube, z = square * t, square * 0.25
    cube_low = multiply_add(fma(t, t, -square), t, fma(square, t, -cube))
    twelfth, twelfth_low = in_parts(Fraction(1, 12), m.dtype)
    ln2_high, ln2_low = ln2_parts(m.dtype)
    whole = e * ln2_high
    head = whole + t
    high = fma(cube, twelfth, head)
    lost = ((whole - head) + t) + fma(cube, twelfth, head - high)
    small = multiply_add(cube_low, twelfth, multiply_add(e, ln2_low, multiply_add(t_low, z, t_low)))
    low = multiply_add(cube, multiply_add(z * 0.125, _CURVE_TAIL(z), twelfth_low), small + lost)
    total = high + low
    return total, (high - total) + low
