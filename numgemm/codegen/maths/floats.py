"""The parts of a float: its sign, its exponent and its neighbours."""

from __future__ import annotations

import math
from typing import NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, ValueLike, maximum, minimum, multiply_add, select, unify
from numgemm.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType


class Format(NamedTuple):
    raw: DType  # the integer of the same width
    mantissa: int
    bias: int

    @property
    def magic(self) -> float:
        """Adding it rounds to an integer, and leaves that integer's biased exponent in the last bits."""
        return 1.5 * 2.0**self.mantissa + self.bias

    @property
    def reach(self) -> int:
        """Scaling by 2 to this power, or to its negative, takes a number near 1 out of range."""
        return self.bias + self.mantissa + 3


FORMATS = {FLOAT32: Format(INT32, 23, 127), FLOAT64: Format(INT64, 52, 1023)}


def bits(x: Value) -> Value:
    return x.view(FORMATS[x.dtype].raw)


def fma(x: ValueLike, y: ValueLike, z: ValueLike) -> Value:
    """`x * y + z`, rounded once on every machine."""
    return current().intrinsic("fma", *unify(x, y, z))


def sqrt(x: Value) -> Value:
    return current().intrinsic("sqrt", x)


def rint(x: Value) -> Value:
    return current().intrinsic("rint", x)


def floor(x: Value) -> Value:
    return current().intrinsic("floor", x)


def clamp(x: Value, low: ValueLike, high: ValueLike) -> Value:
    return minimum(maximum(x, low), high)


def quick_reciprocal(x: Value) -> Value:
    fast = current().fast("reciprocal", x)
    return 1.0 / x if fast is None else fast


def signbit(x: Value) -> Value:
    return bits(x) < 0


def flip_sign(x: Value, by: Value) -> Value:
    """`x`, negated where the top bit of `by`, a float or an integer of its width, is set."""
    raw = FORMATS[x.dtype].raw
    return (bits(x) ^ (by.view(raw) & (1 << (8 * raw.itemsize - 1)))).view(x.dtype)


def copysign(size: Value, sign: Value) -> Value:
    return flip_sign(abs(size), sign)


def nearest_integer(x: Value, factor: float = 1) -> tuple[Value, Value]:
    """`x * factor` rounded, and that plus the format's `magic`."""
    magic = FORMATS[x.dtype].magic
    shifted = x + magic if factor == 1 else multiply_add(x, factor, magic)
    return shifted - magic, shifted


def as_exponent(shifted: Value) -> Value:
    """`2**n` from `n + magic`: 0 just below the normal range, and infinity just above it."""
    return (bits(shifted) << FORMATS[shifted.dtype].mantissa).view(shifted.dtype)


def power_of_two(n: Value) -> Value:
    return as_exponent(n + FORMATS[n.dtype].magic)


def two_factors(n: Value) -> tuple[Value, Value]:
    """Of `2**n`. They reach the subnormals and the last binade, which one could not."""
    form = FORMATS[n.dtype]
    both = bits(n + (form.magic + form.bias))  # Its last bits are the sum of their biased exponents.
    first = both << (form.mantissa - 1) & (2 * form.bias + 1) << form.mantissa
    return first.view(n.dtype), ((both << form.mantissa) - first).view(n.dtype)


def scale(x: Value, n: Value) -> Value:
    """`x * 2**n`, for a whole `n` up to twice the range of exponents. It rounds once if `x` is near 1."""
    if (fast := current().fast("scale", *unify(x, n))) is not None:
        return fast
    first, second = two_factors(n)
    return x * first * second


def split_exponent(x: Value) -> tuple[Value, Value]:
    """`(e, m)` with `x = 2**e m` and `0.75 <= m < 1.5`.

    Unless `x` is positive and finite, `e` is its logarithm, and `m` is NaN only where `e` is.
    """
    if (m := current().fast("mantissa", x)) is not None:
        whole, part = current().fast("exponent", x), current().fast("exponent", m)
        assert whole is not None and part is not None
        return whole - part, m
    _, mantissa, bias = FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - bias)
    raw = bits(select(subnormal, x * 2.0**mantissa, x))
    three_quarters = (2 * bias - 1) << (mantissa - 1)
    exponent = (raw - three_quarters) >> mantissa
    e = cast(cast(exponent, INT32), x.dtype)
    e = select(x < math.inf, select(subnormal, e - mantissa, e), x)
    e = select(x > 0.0, e, select(x == 0.0, unify(x, -math.inf)[1], math.nan))
    return e, (raw - (exponent << mantissa)).view(x.dtype)


def ldexp(x: Value, exponent: Value) -> Value:
    """The exponent is of any integer type."""
    x, n = unify(x, cast(exponent, x.dtype))
    if (fast := current().fast("scale", x, n)) is not None:
        return fast
    e, m = split_exponent(abs(x))
    reach = FORMATS[x.dtype].reach
    return select(abs(e) < math.inf, flip_sign(scale(m, clamp(e + n, -reach, reach)), x), x)


def nextafter(x: Value, toward: Value) -> Value:
    x, toward = unify(x, toward)
    stepped = select((x < toward) ^ signbit(x), bits(x) + 1, bits(x) - 1).view(x.dtype)
    least = flip_sign(unify(bits(x), 1)[1].view(x.dtype), toward)
    unmoved = select(x == toward, toward, x + toward)
    return select((x < toward) | (x > toward), select(x == 0.0, least, stepped), unmoved)


def spacing(x: Value) -> Value:
    x = select(x == 0.0, 0.0, x)
    return (bits(x) + 1).view(x.dtype) - x


def heaviside(x: Value, at_zero: Value) -> Value:
    return select(x == 0.0, at_zero, select(x > 0.0, 1.0, select(x < 0.0, 0.0, x)))
