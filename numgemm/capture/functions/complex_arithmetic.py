"""Ufuncs on complex numbers, as arithmetic on their parts. Infinities and NaN come out as in NumPy."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture.compounds import Complex, is_complex, spelled_part
from numgemm.capture.dispatch import ON_COMPLEX, NotPlain, implements
from numgemm.capture.functions.creation import assigned
from numgemm.capture.functions.elementwise import call_ufunc, store
from numgemm.capture.functions.numerics import result_type, weak_or_array
from numgemm.capture.recorder import current
from numgemm.capture.symbols import Array, fresh, holding, stretch
from numgemm.core.dtypes import DType, largest

Pair = tuple[Any, Any]

_MOST_MULTIPLIED = 99  # NumPy takes logarithms for higher powers.


def parts(x: Any, dtype: DType) -> Pair:
    """New arrays of that type. A real value's imaginary part has no axes."""
    x = weak_or_array(x)
    real, imag = (holding(assigned(y, dtype), dtype) for y in ((x.real, x.imag) if is_complex(x) else (x, 0)))
    return fresh(real._value), fresh(imag._value)


def paired(real: Array, imag: Array, is_array: bool = False) -> Complex:
    """A new one."""
    recorder = current()
    shape = recorder.broadcast(real._shape, imag._shape)
    nodes = [stretch(recorder.snapshot(x._node), shape) for x in (real, imag)]
    return Complex(*[holding(x, real._dtype, is_array) for x in nodes])


def _chosen(condition: Any, z: Pair, w: Pair) -> Pair:
    return np.where(condition, z[0], w[0]), np.where(condition, z[1], w[1])


def _like(x: Array, value: Any) -> Array:
    return holding(assigned(value, x._dtype), x._dtype)


def _multiply(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def _divide(z: Pair, w: Pair) -> Pair:
    """Smith's way, which squares nothing."""
    (a, b), (c, d) = z, w
    is_flat = abs(c) >= abs(d)
    long, short = _chosen(is_flat, (c, d), (d, c))
    is_zero = (long == 0) & is_flat
    ratio = short / long
    scale = np.where(is_zero, math.inf, 1 / (long + short * ratio))
    turned = _chosen(is_flat, (a + b * ratio, b - a * ratio), (a * ratio + b, b * ratio - a))
    real, imag = _chosen(is_zero, z, turned)
    return real * scale, imag * scale


def _reciprocal(z: Pair) -> Pair:
    is_flat = abs(z[1]) <= abs(z[0])
    long, short = _chosen(is_flat, z, z[::-1])
    ratio = short / long
    divisor = long + short * ratio
    return np.where(is_flat, 1, ratio) / divisor, -np.where(is_flat, ratio, 1) / divisor


def _exp(z: Pair) -> Pair:
    a, b = z
    # A power may overflow where its product with a cosine does not, so a large one is applied in halves.
    is_large = a > math.log(largest(a._dtype)) - 1
    power = np.exp(np.where(is_large, a * 0.5, a))
    again = np.where(is_large, power, 1)
    real, imag = power * np.cos(b) * again, np.where(b == 0, b, power * np.sin(b) * again)
    has_no_angle = np.isinf(a) & ~np.isfinite(b)
    return _chosen(has_no_angle, (power, power * 0), (real, imag))


def _rescaled(z: Pair) -> tuple[Any, Pair]:
    """A power of 2, and the parts times its square, whose length neither overflows nor is subnormal."""
    size = np.fmax(abs(z[0]), abs(z[1]))
    root = np.where(size > 2.0**100, 0.5, np.where(size < 2.0**-100, 2.0**30, _like(size, 1)))
    return root, (z[0] * (root * root), z[1] * (root * root))


def _log(z: Pair) -> Pair:
    root, scaled = _rescaled(z)
    length, long, short = np.hypot(*scaled), np.maximum(*map(abs, z)), np.minimum(*map(abs, z))
    # Near the unit circle, rounding the length would lose the logarithm's digits.
    is_near = (length > 0.75) & (length < 1.5)
    logarithm = np.log1p((long - 1) * (long + 1) + short * short) * 0.5
    shift = np.where(root < 1, math.log(4), np.where(root > 1, -60 * math.log(2), _like(root, 0)))
    return np.where(is_near, logarithm, np.log(length) + shift), np.arctan2(z[1], z[0])


def _sqrt(z: Pair) -> Pair:
    (a, b), (root, scaled) = z, _rescaled(z)
    long = np.sqrt((abs(scaled[0]) + np.hypot(*scaled)) * 0.5) / root
    short = np.where(long == 0, 0, abs(b) / (2 * long))
    long, short = _chosen(np.isinf(b), (math.inf, math.inf), (long, short))
    real, imag = _chosen(a < 0, (short, long), (long, short))
    return real, np.copysign(imag, b)


def _whole_power(z: Pair, count: int) -> Pair:
    if 1 <= count <= 3:
        return functools.reduce(_multiply, [z] * count)
    result = one = _like(z[0], 1), _like(z[0], 0)
    for bit in range(abs(count).bit_length()):
        result, z = _multiply(result, z) if abs(count) >> bit & 1 else result, _multiply(z, z)
    return _divide(one, result) if count < 0 else result


def _any_power(z: Pair, w: Pair) -> Pair:
    """Each element takes NumPy's way for its exponent: products for a small integer, or else logarithms."""
    count, squared = abs(w[0]), z
    is_whole = (w[1] == 0) & (count <= _MOST_MULTIPLIED) & (count == np.floor(count))
    result = one = _like(z[0], 1), _like(z[0], 0)
    for _ in range(_MOST_MULTIPLIED.bit_length()):
        half = np.floor(count * 0.5)
        result = _chosen(count != half * 2, _multiply(result, squared), result)
        count, squared = half, _multiply(squared, squared)
    result = _chosen(w[0] < 0, _divide(one, result), result)
    for small in (1, 2, 3):
        result = _chosen(w[0] == small, _whole_power(z, small), result)
    return _chosen(is_whole, result, _by_logarithms(z, w))


def _by_logarithms(z: Pair, w: Pair) -> Pair:
    return _exp(_multiply(_log(z), w))


def _power(z: Pair, w: Pair, exponent: Any) -> Pair:
    if type(exponent) in (int, float) and exponent in (0.5, 1, 2, 3):
        return _sqrt(z) if exponent == 0.5 else _whole_power(z, int(exponent))
    if type(exponent) not in (int, float):
        result = _any_power(z, w)
    elif abs(exponent) <= _MOST_MULTIPLIED and exponent == int(exponent):
        result = _whole_power(z, int(exponent))
    else:
        result = _by_logarithms(z, w)
    is_unit = (w[0] == 0) & (w[1] == 0)
    of_zero = np.where(is_unit | (w[0] > 0), 0, _like(z[0], math.nan))
    return _chosen(is_unit | (z[0] == 0) & (z[1] == 0), (np.where(is_unit, 1, of_zero), of_zero), result)


def _hyperbolic(is_odd: bool, z: Pair) -> Pair:
    """sinh if it is odd, and else cosh. A large one is applied in halves, as in `_exp`."""
    a, b = z
    is_large, half = abs(a) > math.log(largest(a._dtype)) - 1, np.exp(abs(a) * 0.5)
    even, odd = _chosen(is_large, (half * 0.5, np.copysign(half * 0.5, a)), (np.cosh(a), np.sinh(a)))
    first, second = (odd, even) if is_odd else (even, odd)
    again = np.where(is_large, half, 1)
    real = np.where(first == 0, first, first * np.cos(b) * again)
    imag = np.where((second == 0) | (b == 0), 0, second * np.sin(b) * again)
    return np.where(np.isinf(a) & ~np.isfinite(b), math.inf, real), imag


def _sin(z: Pair) -> Pair:
    real, imag = _hyperbolic(True, (z[1], z[0]))
    return imag, real


def _in_base(base: float) -> Callable[[Pair], Pair]:
    return lambda z: ((logarithm := _log(z))[0] / math.log(base), logarithm[1] / math.log(base))


# Each gives a pair, or one real array.
_FORMS: dict[str, Callable[..., Any]] = {
    "add": lambda z, w: (z[0] + w[0], z[1] + w[1]),
    "subtract": lambda z, w: (z[0] - w[0], z[1] - w[1]),
    "multiply": _multiply,
    "divide": _divide,
    "power": _power,
    "positive": lambda z: z,
    "negative": lambda z: (-z[0], -z[1]),
    "conjugate": lambda z: (z[0], -z[1]),
    "square": lambda z: _multiply(z, z),
    "reciprocal": _reciprocal,
    "rint": lambda z: (np.rint(z[0]), np.rint(z[1])),
    "exp": _exp,
    "log": _log,
    "log2": _in_base(2),
    "log10": _in_base(10),
    "sqrt": _sqrt,
    "sinh": functools.partial(_hyperbolic, True),
    "cosh": functools.partial(_hyperbolic, False),
    "sin": _sin,
    "cos": lambda z: _hyperbolic(False, (-z[1], z[0])),
    "absolute": lambda z: np.hypot(*z),
    "equal": lambda z, w: (z[0] == w[0]) & (z[1] == w[1]),
    "not_equal": lambda z, w: (z[0] != w[0]) | (z[1] != w[1]),
    "isnan": lambda z: operator.or_(*map(np.isnan, z)),
    "isinf": lambda z: operator.or_(*map(np.isinf, z)),
    "isfinite": lambda z: operator.and_(*map(np.isfinite, z)),
}


@implements("ufunc", table=ON_COMPLEX)
def _ufunc(ufunc: np.ufunc, operands: list[Any], out: Any, dtype: Any = None, **delivery: Any) -> Any:
    if ufunc.nout > 1 or (dtype is not None and spelled_part(dtype) is None):
        raise NotPlain("complex numbers")
    if dtype is None and not any(map(is_complex, operands)):
        return store(call_ufunc(ufunc, *operands), out[0], **delivery)
    if (form := _FORMS.get(ufunc.__name__)) is None:
        raise NotPlain("complex numbers")
    part = spelled_part(result_type(*operands) if dtype is None else dtype)
    assert part is not None
    result = form(*[parts(x, part) for x in operands], *operands[1:] * (form is _power))
    return store(paired(*result) if type(result) is tuple else result, out[0], **delivery)
