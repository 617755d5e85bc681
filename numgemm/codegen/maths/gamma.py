"""The logarithm of the gamma function."""

from __future__ import annotations

import math
from decimal import Decimal

from numgemm.codegen.control import mend
from numgemm.codegen.maths import precise
from numgemm.codegen.maths.floats import rint
from numgemm.codegen.maths.logarithms import log
from numgemm.codegen.maths.polynomials import Fit, even_fit
from numgemm.codegen.values import Value, maximum, multiply_add, select

_LARGE = 8  # From here on, Stirling's formula loses little to cancelling.
_CENTRE = 3  # Up to there, the function is smooth in u = (x - _CENTRE) / (x + _CENTRE).


def _without_roots(u: Decimal) -> Decimal:
    x = _CENTRE * (1 + u) / (1 - u)
    return precise.log_gamma(x) / ((x - 1) * (x - 2))


def _stirling_rest(z: Decimal) -> Decimal:
    x = 1 / z.sqrt()
    return (precise.log_gamma(x) - precise.stirling(x)) * x


_NEAR = Fit(_without_roots, lambda u: 1 + u, -0.5, (_LARGE - _CENTRE) / (_LARGE + _CENTRE), (12, 27))
_FAR = Fit(_stirling_rest, lambda z: z.sqrt(), 0, _LARGE**-2, (2, 6))
_SINC = even_fit(lambda r: precise.sin(r * precise.pi()) / (r * precise.pi()), 0.5, (5, 9))


def gammaln(x: Value) -> Value:
    """Near its roots below 0, the error is relative to the terms of the reflection formula."""
    size = abs(x)
    is_small, is_large, logarithm = size < 1.0, size >= _LARGE, log(size)
    # A small argument is moved up by 1, with no rounding where that would matter.
    first, second = select(is_small, size, size - 1.0), select(is_small, size - 1.0, size - 2.0)
    u = select(is_large, 1.0, first - (_CENTRE - 1)) / select(is_large, size, first + (_CENTRE + 1))
    rest = multiply_add(u, _FAR(u * u), (math.log(2 * math.pi) - 1) / 2)
    moved = select(is_large, multiply_add(size - 0.5, logarithm - 1.0, rest), first * second * _NEAR(u))
    positive = moved + select(is_small, -logarithm, 0.0)

    def reflected() -> Value:
        r = abs(x - rint(x))
        sine = multiply_add(r * r * r, _SINC(r * r), r)  # of pi r, over pi
        negative = select(r > 0.0, -log(sine * maximum(size, 1.0)) - moved, math.inf)
        return select(x < 0.0, select(size < math.inf, negative, x), positive)  # SciPy keeps -inf

    return mend(positive, x < 0.0, reflected)
