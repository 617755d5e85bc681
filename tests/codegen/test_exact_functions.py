"""Powers, roots and logarithms are exact wherever the true value can be represented."""

import math
from fractions import Fraction

import numpy as np
import pytest

import numgemm as ng
from tests.codegen.test_activations import activate, whole_range
from tests.harness import tiers

DTYPES = tiers(["float32"], ["float64"])


def exponents(dtype):
    info = np.finfo(dtype)
    return np.arange(info.minexp - info.nmant, info.maxexp)


def odd_bases(dtype, degree):
    """Odd integers whose `degree`th powers fit the mantissa: all of them, or 4000 with the greatest."""
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    top = int(limit ** (1 / degree)) + 1
    spread = np.random.default_rng(degree).integers(1, top, 1000).tolist()
    bases = {*range(1, min(top, 4100)), *range(max(1, top - 2000), top), *spread}
    return sorted(base for base in bases if base % 2 and base**degree < limit)


def exact_powers(dtype, degree):
    """Roots and their powers, from the subnormals to the last binade."""
    bases, every = odd_bases(dtype, degree), exponents(dtype)
    shifts = np.arange(-(-every[0] // degree), every[-1] // degree + 1)
    if len(bases) * len(shifts) > 300_000:
        shifts = np.concatenate([shifts[:20], shifts[::37], [-1, 0, 1], shifts[-30:]])
    with np.errstate(over="ignore"):
        roots = np.ldexp(np.array(bases, dtype)[:, None], shifts)
        powers = np.ldexp(np.array([base**degree for base in bases], dtype)[:, None], shifts * degree)
    return roots[np.isfinite(powers)], powers[np.isfinite(powers)]


def assert_exact(backend, function, x, true):
    np.testing.assert_array_equal(activate(backend, x, function), true)


@pytest.mark.parametrize("dtype", DTYPES)
def test_whole_exponents(backend, dtype):
    for degree in range(1, 35):
        roots, powers = exact_powers(dtype, degree)
        x, true = np.append(roots, -roots), np.append(powers, (-1) ** degree * powers)
        assert_exact(backend, lambda v, y=float(degree): v**y, x, true)
        assert_exact(backend, ng.Eltwise("pow", 1.0, degree), x, true)
    assert_exact(backend, lambda v: v**5, *exact_powers(dtype, 5))


@pytest.mark.parametrize("dtype", DTYPES)
def test_negative_and_large_exponents_of_powers_of_two(backend, dtype):
    every = exponents(dtype)
    for degree in [*range(-9, 0), 50, -50, 127, -149]:
        shifts = every[np.isin(every * degree, every)]
        x, true = (np.ldexp(np.ones(1, dtype), n) for n in (shifts, shifts * degree))
        assert_exact(backend, lambda v, y=degree: math.pow(v, y), x, true)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_argument_as_exponent(backend, dtype):
    every = exponents(dtype)
    assert_exact(backend, math.exp2, every.astype(dtype), np.ldexp(1.0, every))
    for base in [*range(2, 41), 100, 1000, -2, -3, -10, 0.5, 1.5, 0.75]:
        powers = {n: Fraction(base) ** n for n in range(-40, 41)}
        with np.errstate(over="ignore"):
            exact = {n: p for n, p in powers.items() if float(np.array(float(p), dtype)) == p}
        assert_exact(
            backend, lambda v, x=base: x**v, np.array([*exact], dtype), [*map(float, exact.values())]
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_roots(backend, dtype):
    roots, squares = exact_powers(dtype, 2)
    for function in (math.sqrt, lambda v: v**0.5, "sqrt", ng.Eltwise("pow", 1.0, 0.5)):
        assert_exact(backend, function, squares, roots)
    assert_exact(backend, lambda v: v**0.25, *exact_powers(dtype, 4)[::-1])
    roots, cubes = exact_powers(dtype, 3)
    assert_exact(backend, lambda v: v ** (1 / 3), cubes, roots)
    for function in (math.cbrt, np.cbrt):
        assert_exact(backend, function, np.append(cubes, -cubes), np.append(roots, -roots))


@pytest.mark.parametrize("dtype", DTYPES)
def test_logarithms(backend, dtype):
    every = exponents(dtype)
    for function in (math.log2, np.log2, lambda v: math.log(v, 2)):
        assert_exact(backend, function, np.ldexp(np.ones(1, dtype), every), every)
    # Most of these powers of ten are rounded, but too little to move the logarithm.
    reach = -math.ceil(math.log10(np.finfo(dtype).tiny))
    tens = range(-reach, reach + 2)
    for function in (math.log10, np.log10, lambda v: math.log(v, 10)):
        assert_exact(backend, function, np.array([float(f"1e{n}") for n in tens], dtype), tens)


@pytest.mark.parametrize("dtype", DTYPES)
def test_pythagorean_triples(backend, dtype):
    every, top = exponents(dtype), 2 ** (np.finfo(dtype).nmant // 2)
    for shift in (every[0], -70, 0, 30, every[-1] - np.finfo(dtype).nmant):
        for product in (2 * 3 * 4 * 5 * 6 * 7, top * top // 4, top * 45):
            pairs = [(product // n, n) for n in range(1, 5000) if product % n == 0 and n < product // n < top]
            sides = [[m * m - n * n for m, n in pairs], [m * m + n * n for m, n in pairs]]
            side = math.ldexp(2 * product, int(shift))
            assert_exact(
                backend, lambda v, y=side: math.hypot(v, y), *np.ldexp(np.array(sides, dtype), shift)
            )


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_accuracy_and_special_values(backend, dtype):
    """Within two units in the last place of NumPy's widest floats."""
    x = whole_range(dtype)
    powers = [lambda v, y=y: np.power(v, y) for y in (0.0, -1.0, 2.5, 3.0, math.inf, -math.inf, math.nan)]
    bases = [lambda v, x=x: np.power(x, v) for x in (0.0, 1.0, -1.0, 10.0, -2.0, math.inf, math.nan)]
    sides = [lambda v, y=y: np.hypot(v, y) for y in (0.0, 3.0, math.inf, math.nan)]
    for function in (np.log2, np.log10, np.cbrt, np.exp2, *powers, *bases, *sides):
        with np.errstate(all="ignore"):
            true = function(x.astype(np.longdouble)).astype(dtype)
        info = np.finfo(dtype)
        np.testing.assert_allclose(
            activate(backend, x, function), true, 2 * info.eps, info.smallest_subnormal
        )


@pytest.mark.one_isa
def test_rounding_an_exact_result(backend):
    def digits(v):
        return math.floor(v**0.5) + 1e2 * math.ceil(math.log2(v)) + 1e4 * math.floor(math.log10(v))

    assert_exact(backend, digits, np.float32([64, 8192, 1000]), [10608, 31390, 31031])
    assert_exact(backend, lambda v: int(10**v), np.float32([2]), [100])
