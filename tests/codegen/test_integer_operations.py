"""Each operation on integers, and truncation to them, gives NumPy's answers at the edges too."""

import math

import numpy as np
import pytest

from tests.codegen.formulas import pairs, results
from tests.harness import tiers
from tests.operands import random

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
NAMES = "floor_divide remainder fmod gcd lcm left_shift right_shift bitwise_and bitwise_or bitwise_xor invert"


def operands(dtype):
    """All pairs of edges, then operands of every length, in runs so that whole vectors are short."""
    info = np.iinfo(dtype)
    near = {
        sign * 2**n + step
        for n in (0, 2, 3, 4, 5, 6, 24, 52, 53, info.bits - 1, info.bits)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    }
    edges = np.array(sorted(n for n in near if info.min <= n <= info.max), dtype)
    x = random(128 * info.bits, dtype) >> np.arange(info.bits, dtype=dtype).repeat(128)
    y = x >> (random(len(x), "uint8") % info.bits).astype(dtype) ^ random(len(x), dtype, 3)
    xs, ys = pairs(edges, edges)
    with np.errstate(all="ignore"):
        return np.concatenate([xs, x, x // y * y, x // y * y - 1]), np.concatenate([ys, y, y, y])


def check(backend, expected, *arrays, dtype=None):
    for (term, true), got in zip(
        expected.items(), results(backend, list(expected), *arrays, dtype=dtype), strict=True
    ):
        wrong = np.flatnonzero(got != true)[:3]
        assert not len(wrong), f"{term} of {[x[wrong] for x in arrays]} is {got[wrong]}, not {true[wrong]}"


def bit_count(builder, x, y):
    return builder.cast(builder.add("bitwise_count", np.dtype("uint8"), x), builder.dtype(x))


def by_constant(op, divisor):
    return lambda builder, x, y: builder.apply(op, x, builder.constant(divisor, builder.dtype(x)))


@pytest.mark.parametrize("dtype", tiers(["int32"], ["int8", "uint16", "int64", "uint64"], INTEGERS))
def test_integers(backend, dtype):
    x, y = operands(dtype)
    functions = {name: getattr(np, name) for name in (*NAMES.split(), "abs", "sign", "trunc", "fmax")}
    with np.errstate(all="ignore"):
        expected = {(name, f.nin): f(*(x, y)[: f.nin]) for name, f in functions.items()}
        for divisor in (0, 7, -1) if np.iinfo(dtype).min else (0, 7):
            expected[by_constant("floor_divide", divisor)] = x // x.dtype.type(divisor)
        # 1 / 0 is an infinity that has been cast, as on x86-64.
        at_zero = {"int32": -(2**31), "int64": -(2**63)}.get(dtype, 0)
        expected["reciprocal", 1] = np.where(x == 0, x.dtype.type(at_zero), np.reciprocal(x))
    expected["numpy_power", 2] = np.where(y < 0, x ** (y & 1) * (abs(x) == 1), x ** np.maximum(y, 0))
    expected[bit_count] = np.array([n.bit_count() for n in x.tolist()], dtype)
    check(backend, expected, x, y)


@pytest.mark.one_isa
def test_bools(backend):
    x, y = pairs([False, True] * 5, [False, True] * 5)
    expected = {
        ("bitwise_and", 2): x & y,
        ("bitwise_or", 2): x | y,
        ("bitwise_xor", 2): x ^ y,
        ("invert", 1): ~x,
    }
    check(backend, expected | {("abs", 1): x, ("fmin", 2): x & y, ("max", 2): x | y, bit_count: x}, x, y)


def truncated(number, dtype):
    """By x86-64's conversions, which NumPy's own loops do not all use out of range."""
    end = 2**31 if np.iinfo(dtype).max < 2**31 else 2**63
    if dtype == "uint64" and number >= end:
        return int(number) if number < 2 * end else 0
    return int(number) if math.isfinite(number) and abs(number) < end else -end


@pytest.mark.parametrize("source", tiers(["float32"], ["float64"], ["float16"]))
def test_truncate(backend, source):
    sizes = np.append(2.0 ** np.arange(-2, 70)[:, None] * [1 - 2.0**-53, 0.999, 1, 1.3], [0, np.inf, np.nan])
    with np.errstate(over="ignore"):
        x = np.append(sizes, -sizes).astype(source)
    expected, wide = {}, np.dtype("uint64")
    for dtype in INTEGERS:
        true = np.array([truncated(number, dtype) % 2**64 for number in x.tolist()], wide).astype(dtype)
        fits = (x > np.float64(np.iinfo(dtype).min)) & (x.astype("float64") < np.iinfo(dtype).max)
        np.testing.assert_array_equal(true[fits], x[fits].astype(dtype))
        expected[lambda b, x, to=true.dtype: b.cast(b.add("truncate", to, x), wide)] = true.astype(wide)
    check(backend, expected, x, dtype=wide)
