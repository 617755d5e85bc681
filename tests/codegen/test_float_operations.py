"""Each operation on floats against NumPy: in its widest floats where it rounds, and bit for bit elsewhere."""

import ctypes
import ctypes.util

import numpy as np
import pytest

from tests.codegen.formulas import pairs, results
from tests.harness import assert_same_bits, tiers

WIDE = np.longdouble


def _from_libm(name):
    function = ctypes.CDLL(ctypes.util.find_library("m"))[name]
    function.argtypes, function.restype = [ctypes.c_longdouble], ctypes.c_longdouble
    return np.vectorize(function, [WIDE])


def _ndtr(x):
    """ctypes rounds an argument to float64, so the slope makes up for that."""
    exact = np.clip(-x / np.sqrt(WIDE(2)), -99, 99)
    near = exact.astype("float64").astype(WIDE)
    return abs(ORACLES["erfc"](near) / 2 - (exact - near) * np.exp(-near * near) / np.sqrt(np.pi))


ORACLES = {
    "erf": _from_libm("erfl"),
    "erfc": _from_libm("erfcl"),
    "ndtr": _ndtr,
    "gammaln": lambda x: np.where(np.isinf(x), x, _from_libm("lgammal")(x)),
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "numpy_power": np.power,
    "min": np.minimum,
    "max": np.maximum,
}

# What one kernel holds, and how many units in the last place each may be off.
ROUNDED = {
    "exponentials": {"exp": 1.5, "exp2": 1.5, "expm1": 2, "expit": 3, "sinh": 2.5, "cosh": 2, "tanh": 3},
    "logarithms": {
        "log": 1.5,
        "log2": 3,
        "log10": 2,
        "log1p": 2,
        "arcsinh": 2.5,
        "arccosh": 2.5,
        "arctanh": 2.5,
    },
    "circular": {"sin": 2, "cos": 2, "tan": 3.5},
    "others": {"arcsin": 3, "arccos": 2, "arctan": 2.5, "erf": 2, "erfc": 3.5, "cbrt": 1, "sqrt": 0.501},
    "binary": {"arctan2": 2.5, "hypot": 1, "numpy_power": 2.5},
}
EXACT = (
    "fmod remainder floor_divide nextafter heaviside copysign spacing sign trunc rint floor ceil reciprocal"
)

# Nearest to a multiple of pi / 2, of all float32 and all float64.
HARDEST_ANGLES = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]


def oracle(name, *operands):
    function = ORACLES.get(name) or getattr(np, name)
    with np.errstate(all="ignore"):
        return function(*operands[: getattr(function, "nin", 1)])


def terms(names):
    return [(name, getattr(ORACLES.get(name) or getattr(np, name), "nin", 1)) for name in names]


def special(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        0.1,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        1 + info.eps,
        1 - info.epsneg,
        1 / info.eps + 1,
        info.max,
        info.tiny,
    ]
    sizes = np.array([*sizes, info.smallest_subnormal, np.inf, np.nan], dtype)
    return np.append(sizes, -sizes)


def samples(dtype, count, seed=0):
    """Every exponent, the ranges where the functions bend or end, and the neighbours of their zeros."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    patterns = rng.integers(0, 2**info.bits, count, f"uint{info.bits}").view(dtype)
    bends = [rng.uniform(-reach, reach, count) for reach in (0.1, 1, 2, 6, 30, 160, 1100)]
    near = rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant, 0, count)
    turns = np.rint(2 ** rng.uniform(0, 45, count)) * np.arccos(WIDE(0))
    hardest = [angle for angle in HARDEST_ANGLES if angle < float(info.max)]
    finite = [patterns[np.isfinite(patterns)], *bends, near, 1 + near, near - 1, 1 / near, turns, hardest]
    return np.concatenate([special(dtype), *finite]).astype(dtype)


def sample_pairs(dtype, count):
    rng, x = np.random.default_rng(1), samples(dtype, count)
    with np.errstate(all="ignore"):
        in_range = rng.uniform(-1.1, 1.1, len(x)) * np.finfo(dtype).maxexp / np.log2(abs(x))  # as an exponent
        others = [rng.permutation(x), in_range, np.rint(in_range), x / rng.integers(-50, 50, len(x))]
        xs, ys = pairs(special(dtype), special(dtype))
        return np.concatenate([xs, *[x] * len(others)]), np.concatenate([ys, *others]).astype(dtype)


def errors(got, true, size=None):
    """In units in the last place of `size`. A wrong NaN, infinity or sign counts as infinitely many."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded, exponent = true.astype(got.dtype), np.frexp(true if size is None else size)[1]
        unit = np.ldexp(
            WIDE(1), np.maximum(np.where(true == 0, info.minexp, exponent - 1), info.minexp) - info.nmant
        )
        error = np.where(np.isinf(rounded) & (got == rounded), 0, abs(got - true) / unit)
    error = np.where(np.isnan(error) | (np.signbit(got) != np.signbit(true)), np.inf, error)
    return np.where(np.isnan(got) & np.isnan(true), 0, error)


def assert_within(bound, name, got, true, *operands, size=None):
    error = errors(got, true, size)
    i = error.argmax()
    assert error[i] <= bound, (
        f"{name}{[x[i] for x in operands]} = {got[i]}, {error[i]:.2f} ulps from {true[i]}"
    )


@pytest.mark.parametrize(
    ("group", "dtype", "count"),
    tiers(
        [(group, "float32", 2000) for group in ROUNDED],
        [(group, "float64", 2000) for group in ROUNDED],
        [(group, dtype, 100_000) for group in ROUNDED for dtype in ("float32", "float64")],
    ),
)
def test_accuracy(backend, group, dtype, count):
    operands = sample_pairs(dtype, count // 2) if group == "binary" else [samples(dtype, count)]
    wide, bounds = [x.astype(WIDE) for x in operands], ROUNDED[group]
    for name, got in zip(bounds, results(backend, terms(bounds), *operands), strict=True):
        assert_within(bounds[name], name, got, oracle(name, *wide), *operands)


DTYPES = tiers(["float32"], ["float64"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_operations(backend, dtype):
    x, y = sample_pairs(dtype, 500)
    names = [*EXACT.split(), "fmin", "fmax", "min", "max"]
    for name, got in zip(names, results(backend, terms(names), x, y), strict=True):
        true = oracle(name, x, y)
        if name not in EXACT.split():  # which zero they pick is not defined
            got, true = got + 0, true + 0
        assert_within(0, name, got, true, x, y)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exponents_and_sign_bits(backend, dtype):
    info, x = np.finfo(dtype), samples(dtype, 2000)
    n = np.random.default_rng(0).integers(-2 * info.maxexp - 60, 2 * info.maxexp + 60, len(x), "int32")
    n[::50], n[1::50] = -(2**31), 2**31 - 1
    steps = [
        ("ldexp", 2),
        lambda b, x, n: b.apply("exp2", b.cast(n, b.dtype(x))),
        lambda b, x, n: b.cast(b.test("signbit", x), b.dtype(x)),
    ]
    with np.errstate(all="ignore"):
        expected = np.ldexp(x, n), np.ldexp(np.ones_like(x), n), np.signbit(x).astype(dtype)
    for got, true in zip(results(backend, steps, x, n), expected, strict=True):
        assert_within(0, "", got, true, x, n)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_of_exponentials(backend, dtype):
    """The error is relative to the larger term, as NumPy's is, and the gap may be rounded."""
    x, y = sample_pairs(dtype, 500)
    names = ["logaddexp", "logaddexp2"]
    for name, got in zip(names, results(backend, terms(names), x, y), strict=True):
        true, greater = oracle(name, x.astype(WIDE), y.astype(WIDE)), np.maximum(x, y)
        size = np.maximum(abs(true), np.where(greater == 0, 0, np.maximum(abs(greater), 0.5)))
        assert_within(3, name, abs(got), abs(true), x, y, size=size)
        assert (got >= greater)[greater == greater].all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_statistical_functions(backend, dtype):
    x = np.append(samples(dtype, 2000), np.linspace(-39, 9, 20_001, dtype=dtype))
    (ndtr, gammaln), wide = results(backend, terms(["ndtr", "gammaln"]), x), x.astype(WIDE)
    assert_within(3.5, "ndtr", ndtr, oracle("ndtr", wide), x)
    true, is_reflected = oracle("gammaln", wide), (x < 0) & (x > -np.inf)
    assert_within(5, "gammaln", *(each[~is_reflected] for each in (gammaln, true, x)))
    gammaln, true, x = gammaln[is_reflected], true[is_reflected], x[is_reflected]
    size = np.maximum(np.maximum(abs(true), oracle("gammaln", 1 - wide[is_reflected])), 1)
    assert_within(5, "gammaln", abs(gammaln), abs(true), x, size=size)
    assert (gammaln * true > 0)[abs(true) > size * 1e-5].all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_exp_of_negative(backend, dtype):
    x = -abs(samples(dtype, 2000))
    (got,), true = results(backend, [("exp_of_negative", 1)], x), np.exp(x.astype(WIDE))
    may_vanish = (got == 0) & (true < np.finfo(dtype).tiny * 1.0001)
    assert_within(3, "exp_of_negative", got, np.where(may_vanish, 0, true), x)
    assert (got[x == 0] == 1).all() and (got[x == -np.inf] == 0).all()


@pytest.mark.one_isa
def test_a_result_does_not_depend_on_its_neighbours(backend):
    """Rare operands send their whole vector down another path."""
    x, y = np.random.default_rng(0).uniform(0.1, 50, (2, 4096)).astype("float32")
    rare = np.where(np.arange(len(x)) % 3, x, np.float32(-1e30))
    steps = terms(["sin", "numpy_power", "fmod"])
    for alone, mixed in zip(results(backend, steps, x, y), results(backend, steps, rare, y), strict=True):
        assert_same_bits(alone[x == rare], mixed[x == rare])


@pytest.mark.one_isa
def test_library_steps_are_the_same_operations(backend):
    x, y = sample_pairs("float32", 50)
    names = {"asin": "arcsin", "atanh": "arctanh", "atan2": "arctan2", "log1p": "log1p"}
    steps = [
        lambda b, *loads, name=name: b.add("library", x.dtype, *loads[: 1 + (name == "atan2")], detail=name)
        for name in names
    ]
    got = list(results(backend, [*steps, *terms(names.values())], x, y))
    np.testing.assert_array_equal(got[: len(names)], got[len(names) :])
