"""Exponentials, and the hyperbolic functions that are made of them."""

from __future__ import annotations

from decimal import Decimal

from numgemm.codegen.maths.floats import (
    FORMATS,
    as_exponent,
    clamp,
    copysign,
    flip_sign,
    fma,
    nearest_integer,
    power_of_two,
    scale,
)
from numgemm.codegen.maths.polynomials import Fit, even_fit, odd_fit
from numgemm.codegen.maths.precise import LN2, in_parts, short_and_rest
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, maximum, minimum, multiply_add, select
from numgemm.core.dtypes import FLOAT32, DType

LOG2_E = float(1 / LN2)

_HALF_LN2 = 0.3467
_NEGLIGIBLE = 40.0  # e to minus this is lost beside 1

# `(e**r - 1 - r) / r**2`, `(e**r - 1) / r` and `(2**r - 1) / r`
EXP_CURVE = Fit(lambda r: (r.exp() - 1 - r) / (r * r), lambda r: r, -_HALF_LN2, _HALF_LN2, (5, 11))
_EXP_SLOPE = Fit(lambda r: (r.exp() - 1) / r, lambda r: r / r.exp(), -_HALF_LN2, _HALF_LN2, (6, 11))
_EXP2_SLOPE = Fit(lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5, (6, 11))
_QUICK_EXP_SLOPE, _QUICK_EXP2_SLOPE = (fit._replace(terms=(5, 11)) for fit in (_EXP_SLOPE, _EXP2_SLOPE))
_SINH = odd_fit(lambda r: (r.exp() - Decimal.exp(-r)) / 2, _HALF_LN2, (2, 5))
_COSH = even_fit(lambda r: (r.exp() + Decimal.exp(-r)) / 2, _HALF_LN2, (3, 5))


def ln2_parts(dtype: DType) -> tuple[float, float]:
    """Any exponent times the first is exact."""
    return short_and_rest(LN2, 15 if dtype == FLOAT32 else 40)


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """`(n, n + magic, r)` for `x = n ln(2) + r`."""
    n, shifted = nearest_integer(x, LOG2_E)
    high, low = ln2_parts(x.dtype)
    return n, shifted, multiply_add(n, -low, multiply_add(n, -high, x))


def _limit(x: Value) -> float:
    return FORMATS[x.dtype].reach / LOG2_E


def exp(x: Value) -> Value:
    n, _, r = _reduce(clamp(x, -_limit(x), _limit(x)))
    return scale(multiply_add(r, _EXP_SLOPE(r), 1.0), n)


def exp_of_negative(x: Value) -> Value:
    """The cheapest `exp` within about 2 units in the last place, for `x <= 0`. Subnormal results are 0."""
    vanishes = x < (1 - FORMATS[x.dtype].bias) / LOG2_E
    if (rough := current().fast("exp2", exponent := x * LOG2_E)) is not None:
        high, low = in_parts(LN2, x.dtype)
        return select(vanishes, 0.0, fma(rough, fma(exponent, -low, fma(exponent, -high, x)), rough))
    n, shifted, r = _reduce(x)
    mantissa = multiply_add(r, _QUICK_EXP_SLOPE(r), 1.0)
    scaled = current().fast("scale", mantissa, n)
    return select(vanishes, 0.0, mantissa * as_exponent(shifted) if scaled is None else scaled)


def exp2(x: Value) -> Value:
    reach = FORMATS[x.dtype].reach
    x = clamp(x, -reach, reach)
    n, _ = nearest_integer(x)
    return scale(multiply_add(x - n, _EXP2_SLOPE(x - n), 1.0), n)


def quick_exp2(x: Value, bounded: bool = False) -> Value:
    """It may be 0 for subnormal results, and infinite from halfway up the last binade."""
    if (fast := current().fast("exp2", x)) is not None:
        return fast
    bias = FORMATS[x.dtype].bias
    x = x if bounded else clamp(x, -bias, bias + 1)
    n, shifted = nearest_integer(x)
    return multiply_add(x - n, _QUICK_EXP2_SLOPE(x - n), 1.0) * as_exponent(shifted)


def small_expm1(r: Value) -> Value:
    return multiply_add(r * r, EXP_CURVE(r), r)


def expm1(x: Value) -> Value:
    n, _, r = _reduce(clamp(x, -_NEGLIGIBLE, _limit(x)))
    one = as_exponent(FORMATS[x.dtype].magic - minimum(n, 64.0))
    return copysign(scale(small_expm1(r) + (1.0 - one), n), x)


def expm1_below(x: Value, limit: float) -> Value:
    """`e**min(x, limit) - 1`, for a limit far from overflow."""
    return _bounded_expm1(clamp(x, -_NEGLIGIBLE, limit))


def _bounded_expm1(x: Value) -> Value:
    _, shifted, r = _reduce(x)
    factor = as_exponent(shifted)
    return multiply_add(factor, small_expm1(r), factor - 1.0)


def expit(x: Value) -> Value:
    small = exp(-abs(x))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    grown = _bounded_expm1(minimum(abs(x) * 2.0, _NEGLIGIBLE))
    return flip_sign(grown / (grown + 2.0), x)


def _hyperbolic(x: Value, sign: float) -> Value:
    """`(e**|x| + sign e**-|x|) / 2`, by the rule for a sum of angles, which needs no division."""
    n, _, r = _reduce(minimum(abs(x), _limit(x)))
    square, mirror = r * r, power_of_two(maximum(n * -2.0, -64.0))
    of_cosh, of_sinh = multiply_add(mirror, sign / 2, 0.5), multiply_add(mirror, -sign / 2, 0.5)
    curve = multiply_add(of_sinh * r, _SINH(square), of_cosh * _COSH(square))
    return scale(multiply_add(square, curve, of_sinh * r) + of_cosh, n)


def sinh(x: Value) -> Value:
    return flip_sign(_hyperbolic(x, -1), x)


def cosh(x: Value) -> Value:
    return _hyperbolic(x, 1)
