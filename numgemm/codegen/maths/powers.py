"""Powers and roots, which are exact wherever the true value can be represented."""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction

from numgemm.codegen.control import mend
from numgemm.codegen.maths.exponentials import EXP_CURVE, LOG2_E, ln2_parts
from numgemm.codegen.maths.floats import (
    FORMATS,
    as_exponent,
    clamp,
    flip_sign,
    fma,
    nearest_integer,
    rint,
    scale,
    split_exponent,
    sqrt,
    two_factors,
)
from numgemm.codegen.maths.logarithms import log_in_two_parts
from numgemm.codegen.maths.polynomials import Fit, polynomial
from numgemm.codegen.maths.precise import in_parts
from numgemm.codegen.values import Value, multiply_add, select, unify

_ROOT = Fit(lambda f: (1 + f) ** (Decimal(1) / 3), lambda f: Decimal(1), -0.25, 0.5, (5, 10))


def _scaled_exp(high: Value, low: Value, factor: Value | None) -> Value:
    """`factor * e**(high + low)`. The power is within half a unit in the last place before it is rounded."""
    bias = FORMATS[high.dtype].bias
    ln2_high, ln2_low = ln2_parts(high.dtype)
    bounded = clamp(high, -2 * bias / LOG2_E, 2 * (bias + 1) / LOG2_E)
    n, _ = nearest_integer(bounded, LOG2_E)
    coarse = multiply_add(n, -ln2_high, bounded)
    fine = multiply_add(n, -ln2_low, select(bounded == high, low, 0.0))
    r = coarse + fine
    head = r + 1.0
    lost = multiply_add((coarse - r) + fine, head, (1.0 - head) + r)
    mantissa = head + multiply_add(r * r, EXP_CURVE(r), lost)
    if factor is None:
        return scale(mantissa, n)
    # In two steps, so that a small factor can bring back a power that would overflow.
    first, second = two_factors(n)
    return mantissa * first * factor * second


def power(
    x: Value, y: Value, factor: Value | None = None, *, keeps_nan: bool = False, thirds: bool = False
) -> Value:
    """`factor` times C's `pow`.

    With `keeps_nan`, a NaN in `x` passes even when `y` is 0. With `thirds`, the float nearest to 1/3 counts
    as a third, for cube roots.
    """
    e, m = split_exponent(abs(x))
    # The exponent can reach 88, or 709, so a rounded logarithm would lose that many ulps.
    high, low = log_in_two_parts(e, m)
    exponent = y * high
    error = multiply_add(y, low, fma(y, high, -exponent))
    if thirds:
        third, excess = in_parts(Fraction(1, 3), x.dtype)
        error = multiply_add(select(abs(y) == third, y * (3 * excess), 0.0), high, error)
    size = _scaled_exp(exponent, error, factor)

    def with_signs_and_limits() -> Value:
        at_end = select(e * y > 0.0, math.inf, select(e * y < 0.0, 0.0, e * y))
        is_one = ((y == 0.0) & (x == x) if keeps_nan else y == 0.0) | (abs(x) == 1.0)
        limit = select(is_one, 1.0, at_end)
        result = select(is_one | ~(abs(e) < math.inf), limit if factor is None else limit * factor, size)
        whole = rint(y) == y
        signed = select(whole & (rint(y * 0.5) != y * 0.5), flip_sign(result, x), result)
        return select((x < 0.0) & (x > -math.inf) & ~whole, math.nan, signed)

    return mend(size, ~((x > 0.0) & (abs(exponent) < math.inf)), with_signs_and_limits)


def cbrt(x: Value) -> Value:
    e, m = split_exponent(abs(x))
    thirds, shifted = nearest_integer(e, 1 / 3)
    spare = multiply_add(thirds, -3.0, e)  # -1, 0 or 1
    up, down = 2 ** (1 / 3), 2 ** (-1 / 3)
    root = _ROOT(m - 1.0) * polynomial(spare, [1, (up - down) / 2, (up + down) / 2 - 1])
    # One of Newton's steps, from a residual that is all but exact.
    square, cube = root * root, m * as_exponent(spare + FORMATS[x.dtype].magic)
    residual = multiply_add(fma(root, root, -square), root, fma(square, root, -cube))
    root = multiply_add(residual / square, -1 / 3, root)
    return select(abs(e) < math.inf, flip_sign(root * as_exponent(shifted), x), x)


def hypot(x: Value, y: Value) -> Value:
    x, y = unify(abs(x), abs(y))
    long, short = select(x < y, y, x), select(x < y, x, y)
    # A power of two keeps the squares in range.
    far = 2.0 ** (FORMATS[x.dtype].bias // 3)
    factor = select(long > far, far**-2, select(long < 1 / far, unify(x, far**2)[1], 1.0))
    a, b = long * factor, short * factor
    a_square, b_square = a * a, b * b
    total = a_square + b_square
    lost = ((a_square - total) + b_square) + (fma(a, a, -a_square) + fma(b, b, -b_square))
    root = sqrt(total)
    corrected = select(root > 0.0, root + (fma(-root, root, total) + lost) / (2.0 * root), root)
    return select((x == math.inf) | (y == math.inf), math.inf, corrected / factor)
