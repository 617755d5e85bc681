"""Fits polynomials when a kernel first needs them, and evaluates them.

Each is a weighted least-squares fit at Chebyshev's nodes, in 50 digits. That errs little more than the best
polynomial does, and takes a few milliseconds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal, localcontext
from typing import NamedTuple

import numpy as np

from numgemm.codegen.maths.precise import DIGITS
from numgemm.codegen.values import Value, ValueLike, multiply_add, unify
from numgemm.core.dtypes import FLOAT64

Function = Callable[[Decimal], Decimal]

_LONGEST_CHAIN = 8


def _horner(x: Value, coefficients: Sequence[ValueLike]) -> Value:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(x, total, coefficient)
    return unify(x, total)[1]


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    if len(coefficients) <= _LONGEST_CHAIN:
        return _horner(x, coefficients)
    # Two chains halve the wait. They may cancel each other, so the largest terms stay out of them.
    square = x * x
    tail = multiply_add(x, _horner(square, coefficients[3::2]), _horner(square, coefficients[2::2]))
    return _horner(x, [*coefficients[:2], tail])


class Fit(NamedTuple):
    """A polynomial for `function` on [low, high], whose error counts `weight` times."""

    function: Function
    weight: Function
    low: float
    high: float
    terms: tuple[int, int]  # in float32 and in float64

    def __call__(self, x: Value) -> Value:
        return polynomial(x, _coefficients(self, self.terms[x.dtype == FLOAT64]))


def odd_fit(function: Function, limit: float, terms: tuple[int, int]) -> Fit:
    """The P of `function(x) = x + x**3 P(x**2)` for `|x| <= limit`."""
    return Fit(lambda z: (function(z.sqrt()) / z.sqrt() - 1) / z, lambda z: z, 0, limit**2, terms)


def even_fit(function: Function, limit: float, terms: tuple[int, int]) -> Fit:
    """The P of `function(x) = 1 + x**2 P(x**2)` for `|x| <= limit`."""
    return Fit(lambda z: (function(z.sqrt()) - 1) / z, lambda z: z, 0, limit**2, terms)


@functools.cache
def _coefficients(fit: Fit, terms: int) -> list[float]:
    """Projects the function on polynomials that are orthogonal under the weight, by Stieltjes' recurrence."""
    count = 2 * terms + 8
    shares = [math.sin(math.pi / 2 * (node + 0.5) / count) ** 2 for node in range(count)]
    with localcontext(DIGITS):
        x = np.array([Decimal(fit.low + (fit.high - fit.low) * share) for share in shares])
        weights = np.array([fit.weight(node) for node in x])
        wanted = weights * [fit.function(node) for node in x]
        # Each polynomial is held twice: as weighted values at the nodes, and as coefficients.
        values, powers = weights, np.array([1] + [0] * terms, object)
        last_values, last_powers, last_norm, total = 0 * values, 0 * powers, 1, 0 * powers
        for _ in range(terms):
            norm = values @ values
            total = total + powers * (values @ wanted / norm)
            centre, ratio = (x * values) @ values / norm, norm / last_norm
            values, last_values = (x - centre) * values - ratio * last_values, values
            powers, last_powers = np.roll(powers, 1) - centre * powers - ratio * last_powers, powers
            last_norm = norm
    return [float(coefficient) for coefficient in total[:terms]]
