"""Python functions as post-ops."""

import functools
import math
from math import tanh

import numba
import numpy as np
import pytest

import numgemm as ng
from numgemm.core import cache
from tests.harness import check_binary, check_matmul, refused, tiers
from tests.operands import factors, random


def branches(x):
    if x < -1:
        return -1
    elif -0.5 < x <= 0.5 or x > 2:
        return 0.1 * x * x
    return math.sqrt(abs(x))


def series(x):
    total = 0.0
    for power in range(1, 5):
        total += (x / 8) ** power / power
    return total


@numba.njit
def jitted(x):
    return x / (1 + math.exp(-x))


def shifted(x, by):
    return tanh(x) + by


FUNCTIONS = {
    "branches": branches,
    "loop": series,
    "library": lambda x: math.sin(x) + math.atan2(x, 2) + math.log1p(x * x),
    "nested": lambda x: jitted(x) + functools.partial(shifted, by=2)(x),
    "rounding": lambda x: math.floor(x) + round(x) + int(x) + x // 0.5 + x % 0.5,
    "builtins": lambda x: max(min(x, 1), -0.5) * (x > 0) + float(x),
    "numpy": lambda x: np.tanh(x) + np.maximum(x, 0) + np.float32(0.5) * x,
    "logic": lambda x: (
        ((x > 0) & (x < 1) | (x < -1)) + ((x > 0) ^ (x > 2)) + divmod(x, 2)[0] + math.hypot(x, 1, 2)
    ),
    "constant": lambda x: 3,
    "math": lambda x: math.erf(x) + math.log(x * x + 1, 3) + math.copysign(2**x, x) / 20,
}


@pytest.mark.parametrize("name", tiers(["branches", "library"], FUNCTIONS))
def test_functions(backend, name):
    check_binary(backend, "min", random(300) * 1.5, 4.0, post_ops=[FUNCTIONS[name]])


OF_ONE = """
    sin cos tan asin acos atan sinh cosh tanh asinh atanh expm1 log1p erf erfc gamma lgamma exp exp2
    log log2 log10 sqrt cbrt floor ceil trunc fabs degrees radians isnan isinf isfinite
""".split()
OF_TWO = "atan2 hypot pow fmod copysign".split()


@pytest.mark.parametrize("dtype", tiers([], ["float32"], ["float64"]))
def test_every_function_of_math_that_can_be_fused(backend, dtype):
    def all_of_them(x):
        total = sum(getattr(math, name)(x) for name in OF_ONE) + math.acosh(x + 1)
        return total + sum(getattr(math, name)(x, 0.75) for name in OF_TWO)

    check_binary(backend, "min", np.linspace(0.1, 0.7, 50, dtype=dtype), 4.0, post_ops=[all_of_them])


@pytest.mark.parametrize("dtype", tiers([], ["float32"], ["float64", "bfloat16", "int8"]))
def test_a_function_among_other_post_ops_of_a_product(backend, dtype):
    check_matmul(backend, *factors(37, 45, 9, dtype), post_ops=["tanh", series, "relu"])


@pytest.mark.one_isa
def test_float64_keeps_its_precision(backend):
    check_binary(backend, "min", random(300, "float64"), 4.0, post_ops=[branches])


@pytest.mark.one_isa
def test_a_closure_is_read_at_each_call_and_compiles_once(backend):
    x, builds = random(50), set()
    for factor in (2.5, 3.5, -7.0):
        check_binary(backend, "min", x, 4.0, post_ops=[lambda v: v * factor])  # noqa: B023
        builds.add(cache.builds)
    assert len(builds) == 1


def halve_until_small(x):
    while x > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    "function",
    [
        halve_until_small,
        lambda x, y: x,
        lambda x: None,
        lambda x: (x, x),
        lambda x: x * 1j,
        lambda x: [1, 2][x],
        lambda x: int(x) & 1,
        lambda x: math.floor(x) | 4,
        lambda x: math.ldexp(x, 2),
        lambda x: math.fsum([x, x]),
        str.upper,
    ],
)
def test_a_function_that_cannot_be_fused_is_named(function):
    out = np.zeros(3)
    with refused(TypeError, "post_ops", function.__name__, out=out):
        ng.binary("add", np.ones(3), 1.0, post_ops=[function], out=out)
