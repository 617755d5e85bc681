"""Complex numbers in fused functions."""

import cmath
import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.api.repeats import Repeats
from tests.capture.agreeing import agrees, assert_alike, fails_alike, normal

Z, W, X = normal(3, 4, dtype=complex), normal(4, dtype=complex), normal(3, 4, seed=1)


def grid(dtype, *sizes):
    values = [sign * x for x in sizes for sign in (1, -1)] + [np.nan]
    return np.array([complex(*x) for x in itertools.product(values, repeat=2)], dtype)


@pytest.mark.one_isa
def test_a_sample_on_every_back_end(backend):
    def sample(z, x):
        z[1:] *= np.exp(1j * x[1:])
        return z / (x + 2j), abs(z).sum()

    agrees(sample, Z.astype("complex64"), X.astype("float32"), backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.exhaustive)])
def test_extremes_come_out_as_in_numpy(dtype):
    limits = np.finfo(dtype)
    z = grid(dtype, 0.0, 1e-9, 0.6, 1, 2.5, np.log(limits.max) + 0.2, limits.tiny * 4, limits.max / 2, np.inf)

    def unary(z):
        pairs = np.exp(z), np.log(z), np.sqrt(z), np.reciprocal(z), np.sin(z), np.cosh(z)
        return [part for w in pairs for part in (w.real, w.imag)], abs(z), np.angle(z)

    agrees(unary, z, floor=0)
    agrees(
        lambda z: z[:, None] / z, grid(dtype, 0.0, 1, 2.5, limits.tiny * 4, limits.max / 2, np.inf), floor=0
    )


@pytest.mark.slow
def test_powers():
    z = np.r_[W, 0, 1j, -1]
    agrees(lambda z: [z**n for n in (0, 2, -5, 0.5, 1.5)], z)
    agrees(lambda z, w: z[:, None] ** w, z, np.array([0, 1, 3, 6, -2, 0.3, 1 - 1j, 1j]))


CASES = {
    "reductions": lambda z, w, x: (z.sum(), z.mean(0), z.var(1, ddof=1), z.cumsum(1), np.linalg.norm(z)),
    "products": lambda z, w, x: (z @ z.conj().T, x @ w, np.vdot(z, z), np.einsum("ij,j,ij->i", z, w, x)),
    "choices": lambda z, w, x: (np.where(x > 0, z, 1), z == z.real + 1j * z.imag, z.astype(bool)),
    "views and joins": lambda z, w, x: (
        z.T[::-1],
        z.reshape(2, 6),
        z[[2, 0]],
        np.vstack([z, w, x]),
        np.pad(np.roll(z, 1, 0), 1, constant_values=2j),
        np.array([z[0, 0], 1, x[0, 0]]),
        np.full(2, 1j),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_forms_give_numpys_results(name):
    agrees(CASES[name], Z, W, X)


@pytest.mark.slow
def test_parts_are_views_and_writes_reach_the_caller():
    def function(z, x):
        made = np.zeros(x.shape, complex)
        made.imag = x
        flat = z.ravel()
        flat[5] = 3
        z.real[0] = z.imag[1]
        z[1] = z[1].imag
        z[x > 0] = z[x > 0] * 1j
        made += z
        x[...] = 0
        return made, flat

    agrees(function, Z.copy(), X.copy())


@pytest.mark.slow
def test_constants_follow_their_writes():
    def function(x):
        made = np.array([1j, 2, 3, 4])
        backwards, flat = made[::-1], made.real.ravel()
        made[0] = 7
        return x * backwards, x * np.sort(made), x * flat

    agrees(function, X)


@pytest.mark.slow
def test_numgemms_own_products_take_them():
    def function(z, w):
        product = ng.matmul(z, w, bias=1j, out=np.empty(3, complex))
        return product, ng.einsum("ij,j->i", z, w, out_dtype="complex64"), ng.tensordot(z, w, 1)

    agrees(function, Z, W)


@pytest.mark.slow
def test_scalars_and_closed_over_values_are_read_at_each_call():
    held = {"taps": W.copy(), "gain": 2j}

    def function(x, c, turn):
        return x * c * held["gain"] * cmath.exp(1j * turn) + np.fft.fft(held["taps"]) + complex(turn, 1)

    fused = ng.fuse(function)
    for c, gain in ((1 + 2j, 2j), (-3j, 0.5 + 0j), (np.complex64(1j), 1j), (2.0, 3.0)):
        held["taps"] *= 2
        held["gain"] = gain
        assert_alike(fused(X, c, abs(gain)), function(X, c, abs(gain)))
    assert len(fused._variants) == 3


def test_out_and_repeats(monkeypatch):
    fused, out = ng.fuse(lambda z: -z), np.full_like(Z, np.nan)
    assert fused(Z, out=out) is out
    assert_alike(out, -Z)
    assert_alike(fused(X), -X)
    assert_alike(fused(Z), -Z)
    assert_alike(fused(Z, out_dtype="complex64"), -Z.astype("complex64"))
    for options in ({"out": X.copy()}, {"out_dtype": "float64"}):
        with pytest.raises(TypeError, match="complex"):
            fused(Z, **options)
    monkeypatch.setattr(Repeats, "_run_in_full", None)
    assert_alike(fused(Z * 2), Z * -2)


def test_one_launch_stores_both_parts_even_over_its_input():
    fused, z = ng.fuse(lambda z: z * z), Z.copy()
    assert len(fused.explain(z).splitlines()) == 2
    assert_alike(fused(z, out=z), Z * Z)
    assert_alike(fused(z[::-1], out=z), Z[::-1] ** 4)


def test_a_real_array_takes_no_complex_result():
    fails_alike(lambda x: x.__imul__(1j), X.copy())


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("less", lambda z: z < 1),
        ("max", lambda z: z.max()),
        ("prod", lambda z: np.prod(z)),
        ("arctan", lambda z: np.arctan(z)),
        ("clip", lambda z: z.clip(0, 1)),
    ],
)
def test_what_has_no_complex_form_is_named(name, function):
    with pytest.raises(TypeError, match=f"uses {name}, which has no fused form for complex"):
        ng.fuse(function)(Z)
