"""Each activation against float64, over the whole range of floats, to the documented bound."""

import numpy as np
import pytest

import numgemm as ng
from tests.harness import assert_same_bits, tiers
from tests.operands import random
from tests.oracle.post_ops import ACTIVATIONS, ALIASES, GATED, documented_bound
from tests.specs import Eltwise

# alpha and beta, beside the defaults
PARAMETERS = {
    "relu": [(0.125,), (-2.0,)],
    "elu": [(0.25,), (-1.5,)],
    "linear": [(0.5, 0.25), (-2.0, 0.0)],
    "clip": [(-1.0, 6.0), (2.0, 2.0)],
    "pow": [
        (1.0, 2.0),
        (0.5, 3.0),
        (1.0, -1.0),
        (2.0, 0.5),
        (1.0, -2.5),
        (3.0, 0.0),
        (1.0, 0.125),
        (1.0, 7.0),
    ],
    "soft_relu": [(-1.0,), (8.0,), (0.5,)],
    "swish": [(1.75,), (-1.0,)],
    "hardsigmoid": [(0.25, 0.375)],
    "hardswish": [(0.25, 0.375)],
}


def whole_range(dtype):
    """Every exponent, the range where the functions bend, and the special values."""
    info = np.finfo(dtype)
    patterns = random(20_000, f"uint{info.bits}").view(dtype)
    special = np.array(
        [0, 1, 0.5, 1.5, 2.5, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan], dtype
    )
    bends = [np.linspace(-reach, reach, 4001).astype(dtype) for reach in (1e-3, 1, 8, 30, 110, 750)]
    return np.concatenate([patterns[np.isfinite(patterns)], special, -special, *bends])


def activate(backend, x, op):
    return backend.call(ng.binary, "mul", x, 1.0, post_ops=[op])


@pytest.mark.parametrize(
    ("name", "dtype"),
    tiers(
        every_unit=[(name, "float32") for name in ("exp", "log", "gelu_erf", "logistic", "round", "clip")],
        one_isa=[(name, dtype) for name in ACTIVATIONS for dtype in ("float32", "float64")],
    ),
)
def test_accuracy(backend, name, dtype):
    function, defaults = ACTIVATIONS[name]
    relative, absolute = documented_bound(name, dtype)
    x = whole_range(dtype)
    for parameters in [(), *PARAMETERS.get(name, [])]:
        got = activate(backend, x, Eltwise(name, *parameters)).astype(np.float64)
        with np.errstate(all="ignore"):
            true = np.where(np.isnan(x), np.nan, function(x.astype(np.float64), *(parameters or defaults)))
            if name in GATED:  # the limit, where the formula gives inf * 0
                true = np.where(np.isinf(x) & np.isnan(true), 0.0, true)
            bound = np.where(np.isfinite(true), relative * abs(true) + absolute, 0.0)
            overflows = np.isinf(got) & (np.sign(got) * true + bound > np.finfo(dtype).max)
            right = (abs(got - true) <= bound) | (got == true) | overflows | (np.isnan(got) & np.isnan(true))
        wrong = [f"f({x[i]!r}) = {got[i]!r}, not {true[i]!r}" for i in np.flatnonzero(~right)]
        assert not wrong, f"{name}{parameters}: {len(wrong)} wrong, such as {wrong[:: len(wrong) // 4 + 1]}"


@pytest.mark.one_isa
def test_relu_of_minus_infinity_is_zero(backend):
    assert activate(backend, np.float32([-np.inf]), "relu") == 0


@pytest.mark.one_isa
@pytest.mark.parametrize("alias", ALIASES)
def test_aliases(backend, alias):
    x = random(100)
    assert_same_bits(activate(backend, x, alias), activate(backend, x, Eltwise(ALIASES[alias])))
