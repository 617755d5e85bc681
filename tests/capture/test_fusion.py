"""Which launches a fused function makes, as `explain` shows them, and that each way gives NumPy's answer."""

import math
import re

import numpy as np
import pytest

import numgemm as ng
from numgemm.capture import gathering
from numgemm.graph import costs
from tests.fresh import compiling_nothing
from tests.operands import random


def launches(function, *arguments):
    """The route and the bytes stored of each."""
    rows = [re.split(r"  +", line.strip()) for line in ng.fuse(function).explain(*arguments).splitlines()[1:]]
    return [(route, int(stored.replace(",", ""))) for _, _, route, stored in rows]


def check(backend, function, *arguments):
    theirs = [x.copy() for x in arguments]
    with np.errstate(all="ignore"):
        expected = function(*theirs)
    ours = [x.copy("K") for x in arguments]
    found = backend.call(ng.fuse(function), *ours)
    pairs = zip(*[x if type(x) is tuple else (x,) for x in (found, expected)], strict=True)
    for x, y in [*pairs, *zip(ours, theirs, strict=True)]:
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(gathering, "_CPU_SLAB_BYTES", 2**11)
    monkeypatch.setattr(gathering, "_GPU_SLAB_BYTES", 2**11)
    monkeypatch.setattr(costs, "LARGE", 64)


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_the_table_names_lines_routes_and_bytes():
    def layer(x, w):
        y = x @ w
        return np.maximum(y, 0)

    x, w, line = random((3, 5)), random((5, 7)), layer.__code__.co_firstlineno
    header, row = ng.fuse(layer).explain(x, w).splitlines()
    assert header.split() == ["launch", "lines", "route", "bytes", "stored"]
    assert re.fullmatch(rf" *1  test_fusion.py:{line + 1}-{line + 2}  cpu .* 84", row)


def test_explaining_and_preparing_write_nothing():
    def double(x):
        x *= 2

    ng.fuse(double).explain(x := np.ones(3, np.float32))
    ng.fuse(double).prepare(x)
    assert x.tolist() == [1, 1, 1]


ONE_LAUNCH = {
    "through views": lambda x: (x * 2)[1:, ::-1].T + 1,
    "column statistics": lambda x: (x - x.mean(0)) / x.std(0),
    "an epilogue": lambda x: np.tanh(-x @ x.T * 3 + x[:, :1]),
    "two results": lambda x: (x.min(1), x.max(1)),
    "a residual and its norm": lambda x: (y := x + 1, y / np.sqrt((y * y).mean(1, keepdims=True))),
    "pooling": lambda x: np.lib.stride_tricks.sliding_window_view(x, (2, 2))[::2, ::2].max((2, 3)),
}


@pytest.mark.parametrize("case", ONE_LAUNCH)
def test_one_launch(backend, case):
    assert len(launches(ONE_LAUNCH[case], random((6, 9)))) == 1
    check(backend, ONE_LAUNCH[case], random((6, 9)))


def test_rolls_and_pads_store_only_the_result():
    x = random((6, 9))
    for function in (
        lambda x: np.roll(x, 1, 0) + np.roll(x, -2, 1),
        lambda x: np.pad(x, 1, "edge")[2:, 2:] - x,
    ):
        assert sum(stored for _, stored in launches(function, x)) == x.nbytes


def test_a_time_loop_copies_only_its_borders(backend):
    def diffuse(u):
        for _ in range(6):
            u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        return u[0]

    assert [stored for _, stored in launches(diffuse, random(100))] == [4, 4, *[98 * 4] * 6, 4]
    check(backend, diffuse, random(100))


def test_a_value_is_stored_where_it_would_be_computed_again_and_again():
    assert [n for _, n in launches(lambda x, y: np.exp(x)[:, None] * y, random(5), random(7))] == [20, 140]


IN_SLABS = {
    "complex": lambda a, b: ((a + 1j * a[::-1]) @ (b - 2j * b[::-1]).T).sum(1),
    "flattened": lambda a, b: (a @ b.T).ravel().argmax(),
    "among numbers": lambda a, b: np.nanargmax(np.where((p := a @ b.T) > 1, np.nan, p), 1),
    "pairwise": lambda a, b: np.exp(-((a[:, None] - b) ** 2).sum(-1)).sum(1),
    "the largest product": lambda a, b: (a @ b.T).max(),
    "both ways": lambda a, b: ((d := a @ b.T).min(0), d.min(1)),
    "a kernel times vectors": lambda a, b: np.exp(-abs(a[:, :1] - b[:, 0])) @ b,
    "forces": lambda a, b: ((d := a[:, None] - b) / ((d * d).sum(-1, keepdims=True) + 1) ** 1.5).sum(1),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", IN_SLABS)
def test_what_only_feeds_reductions_is_never_stored_whole(backend, small_slabs, case):
    a, b = random((301, 3)), random((70, 3))
    assert max(stored for _, stored in launches(IN_SLABS[case], a, b)) < 301 * 70
    check(backend, IN_SLABS[case], a, b)


@pytest.mark.slow
def test_two_products_take_turns_on_one_matrix(backend, small_slabs):
    def descend(a, w):
        w -= 0.01 * a.T @ np.tanh(a @ w)
        return w.sum()

    a, w = random((301, 40)), random(40)
    assert len(launches(descend, a, w)) > 20
    check(backend, descend, a, w)
    check(backend, descend, np.asfortranarray(a), w)


ATTENTION = {
    "added": lambda q, k, v, mask: softmax(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1]) + mask) @ v,
    "hidden": lambda q, k, v, mask: softmax(np.where(mask < -9, -np.inf, q @ k.swapaxes(1, 2) * 0.5)) @ v,
    "divided last": lambda q, k, v, mask: (
        (e := np.exp((s := np.einsum("hmd,hnd->hmn", q, k) / k.std()) - s.max(-1)[..., None]))
        @ v
        / e.sum(-1)[..., None]
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ATTENTION)
def test_scores_softmax_and_values_become_attention(backend, case):
    q, k, v, mask = (random(shape) for i, shape in enumerate([(2, 5, 4), (1, 7, 4), (2, 7, 3), (5, 7)]))
    assert sum("attention" in route for route, _ in launches(ATTENTION[case], q, k, v, mask)) == 1
    check(backend, ATTENTION[case], q, k, v, mask)
    # NumPy gives NaN for a row of -inf, however that came about, and for a hidden value that is NaN.
    mask[1], mask[:, 6], v[0, 6, 0] = -np.inf, -np.inf, np.nan
    check(backend, ATTENTION[case], q, k, v, mask)
    q[1, 3, 0], k[..., 0] = -np.inf, abs(k[..., 0])
    check(backend, ATTENTION[case], q, k, v, mask)


def test_a_write_between_scores_and_values_is_not_overtaken():
    def function(q, k, v):
        s = q @ k.T
        q[...] = 0
        return softmax(s) @ v

    q, k, v = random((3, 4)), random((5, 4)), random((5, 2))
    np.testing.assert_allclose(ng.fuse(function)(q.copy(), k, v), function(q, k, v), atol=1e-5)


@pytest.mark.slow
@pytest.mark.alone
def test_prepare_compiles_what_other_sizes_reach():
    @ng.fuse
    def function(a, b):
        return np.exp(-((a[:, None] - b) ** 2).sum(-1)).sum(1), a.T.reshape(-1)[1:] * (a @ b.T).mean()

    function.prepare(random((3, 12)), random((5, 12)))
    with compiling_nothing():
        for m, n, d in [(1, 1, 1), (700, 2000, 3), (900, 1500, 2), (2, 50_000, 40), (1500, 1000, 9)]:
            function(random((m, d)), random((n, d)))
            function(random((d, m)).T, random((n, 2 * d))[:, ::2])


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("side", [4, 48])
def test_prepare_compiles_both_routes_of_a_thin_convolution(side):
    filters = random((3, 3, 3, 8))
    function = ng.fuse(lambda x: np.maximum(ng.conv(x, filters, padding=1), 0))
    function.prepare(random((2, side, side, 3)))
    with compiling_nothing():
        for other in (1, 4, 24, 100):
            function(random((1, other, other, 3)))
