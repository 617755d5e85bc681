"""Constants and functions to many digits, from which the polynomials are fitted."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction

from numgemm.core.dtypes import DType

DIGITS = Context(prec=50)


def _arccot(n: int, bits: int) -> Fraction:
    terms = range(bits // (n * n).bit_length() * 2)
    return Fraction(
        sum((-1) ** k * ((1 << bits) // ((2 * k + 1) * n ** (2 * k + 1))) for k in terms), 1 << bits
    )


PI = 16 * _arccot(5, 1400) - 4 * _arccot(239, 1400)  # enough to reduce the greatest float64
LN2 = Fraction(DIGITS.ln(2))


def in_parts(number: Fraction, dtype: DType, count: int = 2) -> list[float]:
    """Floats whose sum is `number`, each the nearest to what the earlier ones leave."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype.type(float(number - sum(map(Fraction, parts))))))
    return parts


def short_and_rest(number: Fraction, bits: int) -> tuple[float, float]:
    """`number` cut after `bits` binary places, so that its small multiples are exact, and the rest."""
    short = Fraction(int(number * 2**bits), 2**bits)
    return float(short), float(number - short)


def pi() -> Decimal:
    return Decimal(PI.numerator) / PI.denominator


def _series(term: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    total, index = term, itertools.count(1)
    while total + (term := term * ratio(next(index))) != total:
        total += term
    return total


def sin(x: Decimal) -> Decimal:
    return _series(x, lambda k: -x * x / (2 * k * (2 * k + 1)))


def cos(x: Decimal) -> Decimal:
    return _series(Decimal(1), lambda k: -x * x / (2 * k * (2 * k - 1)))


def arctan(x: Decimal) -> Decimal:
    return _series(x / (1 + x * x), lambda k: 2 * k * x * x / ((2 * k + 1) * (1 + x * x)))


def erfc(x: Decimal) -> Decimal:
    bell = (-x * x).exp() / pi().sqrt()
    if x < 4:
        return 1 - bell * _series(2 * x, lambda k: 2 * x * x / (2 * k + 1))
    fraction = x
    for k in range(80, 0, -1):
        fraction = x + k / (2 * fraction)
    return bell / fraction


def stirling(x: Decimal) -> Decimal:
    return (x - Decimal("0.5")) * x.ln() - x + (2 * pi()).ln() / 2


def log_gamma(x: Decimal) -> Decimal:
    """Within 1e-23, for a positive `x`."""
    far = x + 200
    series = sum(1 / (divisor * far ** (2 * k + 1)) for k, divisor in enumerate((12, -360, 1260, -1680)))
    return stirling(far) + series - math.prod((x + k for k in range(1, 200)), start=x).ln()
