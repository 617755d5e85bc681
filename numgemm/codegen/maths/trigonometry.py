"""The circular functions and their inverses."""

from __future__ import annotations

import math

from numgemm.codegen.maths import precise
from numgemm.codegen.maths.angles import REDUCED, reduce
from numgemm.codegen.maths.floats import flip_sign, signbit, sqrt
from numgemm.codegen.maths.polynomials import Fit, even_fit, odd_fit
from numgemm.codegen.values import Value, minimum, multiply_add, select, unify

_SIN = odd_fit(precise.sin, REDUCED, (3, 6))
_COS = even_fit(precise.cos, REDUCED, (4, 7))
_TAN = odd_fit(lambda x: precise.sin(x) / precise.cos(x), REDUCED, (6, 14))
_ARCSIN = odd_fit(lambda x: precise.arctan(x / (1 - x * x).sqrt()), 0.5, (5, 12))
_ARCTAN = odd_fit(precise.arctan, 1.0, (8, 19))


def _odd(fit: Fit, x: Value) -> Value:
    square = x * x
    return multiply_add(x * square, fit(square), x)


def _sine(quarters: Value, r: Value) -> Value:
    cosine = multiply_add(r * r, _COS(r * r), 1.0)
    return flip_sign(
        select((quarters & 1) == 0, _odd(_SIN, r), cosine), quarters << (8 * r.dtype.itemsize - 2)
    )


def sin(x: Value) -> Value:
    return flip_sign(_sine(*reduce(abs(x))), x)


def cos(x: Value) -> Value:
    quarters, r = reduce(abs(x))
    return _sine(quarters + 1, r)


def tan(x: Value) -> Value:
    quarters, r = reduce(abs(x))
    slope = _odd(_TAN, r)
    return flip_sign(select((quarters & 1) == 0, slope, -1.0 / slope), x)


def _folded_arcsin(size: Value) -> tuple[Value, Value]:
    """Whether `size` is below a half, and there its arcsine; from there on, half its arccosine."""
    is_small = size < 0.5
    square = minimum(size * size, multiply_add(size, -0.5, 0.5))
    sine = select(is_small, size, sqrt(square))
    return is_small, multiply_add(sine * square, _ARCSIN(square), sine)


def arcsin(x: Value) -> Value:
    is_small, angle = _folded_arcsin(abs(x))
    return flip_sign(select(is_small, angle, multiply_add(angle, -2.0, math.pi / 2)), x)


def arccos(x: Value) -> Value:
    is_small, angle = _folded_arcsin(abs(x))
    wide = select(x < 0.0, multiply_add(angle, -2.0, math.pi), angle + angle)
    return select(is_small, math.pi / 2 - flip_sign(angle, x), wide)


def _unfolded_arctan(is_steep: Value, ratio: Value) -> Value:
    angle = _odd(_ARCTAN, ratio)
    return select(is_steep, math.pi / 2 - angle, angle)


def arctan(x: Value) -> Value:
    size = abs(x)
    return flip_sign(_unfolded_arctan(size > 1.0, minimum(size, 1.0 / size)), x)


def arctan2(y: Value, x: Value) -> Value:
    rise, run = unify(abs(y), abs(x))
    is_steep = rise > run
    ratio = select(is_steep, run, rise) / select(is_steep, rise, run)
    # Two zeros lie along the axis, and two infinities on the diagonal.
    angle = _unfolded_arctan(is_steep, select(rise == run, select(run == 0.0, run, 1.0), ratio))
    return flip_sign(select(signbit(x), math.pi - angle, angle), y)
