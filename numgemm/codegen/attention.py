"""The arithmetic that attention shares on every back end, which overflows only where its formula does.

The kernels leave two steps for last: they scale a score once it is summed, and they divide by the weights'
total once all values are added up. Either sum could overflow first. So the queries take most of a small scale
beforehand, and a result that is not finite is worked out again as a running mean, which cannot overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.maths.exponentials import LOG2_E, exp_of_negative, quick_exp2
from numgemm.codegen.maths.floats import FORMATS, bits, clamp, flip_sign, quick_reciprocal
from numgemm.codegen.maths.polynomials import odd_fit
from numgemm.codegen.values import Value, constant, maximum, minimum, multiply_add, select
from numgemm.core.dtypes import BOOL, DType, largest
from numgemm.core.problems import CAP, INVERSE_CAP

_MOST_TERMS = 2.0**64

_NEAR_0 = 0.55  # Past this, tanh is over a half, and so subtracting 1 from a fraction loses little.
_TANH = odd_fit(lambda u: 1 - 2 / ((2 * u).exp() + 1), _NEAR_0, (4, 10))


def can_overflow(working: DType, *factors: DType) -> bool:
    """Whether a sum of products of these types can pass the range of `working`."""
    return math.prod(map(largest, factors)) > largest(working) / _MOST_TERMS


def split_scale(scale: Value) -> tuple[Value, Value]:
    """The queries' factor, and the scores', which is positive so that it keeps their order.

    The first is 0, or a power of two of at most 1 with the scale's sign. So it rounds nothing.
    """
    _, mantissa, bias = FORMATS[scale.dtype]
    exponent = clamp(bits(abs(scale)) >> mantissa, 1, bias)
    power, inverse = ((x << mantissa).view(scale.dtype) for x in (exponent, 2 * bias - exponent))
    return select(scale == 0.0, 0.0, flip_sign(power, scale)), select(scale == 0.0, 1.0, abs(scale) * inverse)


class SoftCap(NamedTuple):
    cap: Value
    inverse: Value

    @classmethod
    def read(cls, number: Callable[[int, DType], Value], working: DType) -> SoftCap:
        return cls(number(CAP, working), number(INVERSE_CAP, working))

    def __call__(self, score: Value) -> Value:
        """`cap * tanh(score / cap)`. A score far below the cap keeps all its digits."""
        ratio = score * self.inverse
        square, size = ratio * ratio, abs(ratio)
        near = multiply_add(score * square, _TANH(square), score)
        fraction = quick_reciprocal(quick_exp2(size * (-2 * LOG2_E)) + 1.0)
        far = multiply_add(fraction, self.cap * 2.0, -self.cap)
        return select(size < _NEAR_0, near, flip_sign(far, score))


def join_sink(sink: Value, peak: Value, total: Value) -> tuple[Value, Value, Value]:
    """A row's peak and total with its sink among the scores, and what the keys' weights shrink by."""
    raised = maximum(sink, peak)
    base = select(raised == -math.inf, 0.0, raised)
    shrink = exp_of_negative(peak - base)
    return raised, multiply_add(total, shrink, exp_of_negative(sink - base)), shrink


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def share_of(part: Value, total: Value) -> Value:
    """`part / total`, or 0 for a row that has seen no key."""
    return select(total == 0.0, 0.0, part / total)


class NextKey(NamedTuple):
    """A key, and how its weight compares with that of all the keys before it. The shares add up to 1."""

    number: Value
    own_share: Value
    earlier_share: Value

    def blend(self, mean: Value, value: Value) -> Value:
        """The new mean. It moves from the weightier side, so that rounding does not build up."""
        leads = self.own_share > self.earlier_share
        near, far = select(leads, value, mean), select(leads, mean, value)
        share = minimum(self.own_share, self.earlier_share)
        return near + (share * far - share * select(is_finite(near), near, 0.0))


class PlainRow(NamedTuple):
    """One row of attention, element by element. That is slow, and only serves a row whose sums overflowed."""

    query: Callable[[Value], Value]  # takes a place along `d`, and gives the working type
    key: Callable[[Value, Value], Value]  # takes the key's index first
    mask: Callable[[Value], Value] | None  # takes a key's index, and gives a bool or the working type
    d: Value
    scale: Value
    cap: SoftCap | None
    start: Value
    stop: Value
    sink: Value | None = None
    takes: Callable[[Value], Value] = lambda _: constant(True, BOOL)  # whether a key in that range counts

    def visible_keys(self) -> Iterator[tuple[Value, Value]]:
        """A run-time loop over the keys that no bool mask hides, with what a float mask adds to each."""
        zero = constant(0, self.scale.dtype)
        for index in loop(self.start, self.stop):
            term = self.mask(index) if self.mask else zero
            with when(self.takes(index) & term if term.dtype == BOOL else self.takes(index)):
                yield index, zero if term.dtype == BOOL else term

    def weighted_keys(self) -> Iterator[NextKey]:
        """A run-time loop over the keys that have any weight."""
        zero, (early, late) = constant(0, self.scale.dtype), split_scale(self.scale)
        peak = Variable(zero - math.inf if self.sink is None else self.sink)
        total = Variable(zero + 1.0)  # Without a sink, the first key's peak shrinks it to 0.
        for index, term in self.visible_keys():
            product = Variable(zero)
            for place in loop(0, self.d):
                product.value = multiply_add(self.query(place) * early, self.key(index, place), product.value)
            if self.cap:
                score = self.cap(product.value * late) + term
            else:
                score = multiply_add(product.value, late, term)
            with when(score != -math.inf):
                old, peak.value = peak.value, maximum(score, peak.value)
                own = exp_of_negative(score - peak.value)
                earlier = total.value * exp_of_negative(old - peak.value)
                total.value = own + earlier
                yield NextKey(index, own / total.value, earlier / total.value)
