"""Functions as people write them fuse unchanged, or are refused by name."""

import numpy as np
import pytest

import numgemm as ng
from tests.capture.agreeing import agrees, needs_numpy_2

pytest.importorskip("scipy")

from tests.capture import everyday, everyday_more  # noqa: E402, F401

pytestmark = needs_numpy_2

REFUSED = {
    "robust_scores": "median",
    "ridge_regression": "linalg.solve",
    "winsorise": "percentile",
    "power_spectrum": "fft.rfft",
    "nearest_neighbours_vote": "argsort",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in everyday.CASES if name not in REFUSED])
def test_it_fuses_unchanged(name):
    function, make = everyday.CASES[name]
    agrees(function, *make(np.random.default_rng(0)))


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_by_name(name):
    function, make = everyday.CASES[name]
    with pytest.raises(TypeError, match=f"line .* it uses {REFUSED[name]}, which has no fused form"):
        ng.fuse(function)(*make(np.random.default_rng(0)))
