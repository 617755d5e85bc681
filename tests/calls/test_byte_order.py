"""A large array in the other byte order is read where it lies."""

import tracemalloc

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.operands import factors, place, random

pytestmark = pytest.mark.one_isa


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


@pytest.fixture
def never_converted(monkeypatch):
    monkeypatch.setattr("numgemm.calls.call.MOST_BYTES_CONVERTED", 0)


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("float64", "float16", "int16", "int32"))],
)
def test_products_on_every_route(backend, never_converted, dtype):
    for m, n, k in ((2, 2, 3), (1, 1, 300), (1, 270, 40), (270, 1, 300), (9, 21, 33), (200, 210, 220)):
        a, b = factors(m, n, k, dtype)
        for order in "CF":
            found = backend.call(ng.matmul, swapped(place(a, order)), swapped(place(b, order)))
            oracle.matmul(a, b).check(found)


@pytest.mark.slow
def test_the_terms_of_a_product(backend, never_converted):
    (a, b), bias = factors(5, 7, 64), random((5, 7))
    weights = ng.quantize(b, per="column", group_size=32)
    other = ng.Quantized(weights.values, swapped(weights.scale), None, 32)
    for narrowed in (None, "int8"):
        options = {"a_quantize": narrowed, "device": backend.device}
        found = ng.matmul(swapped(a), other, bias=swapped(bias), **options)
        np.testing.assert_allclose(found, ng.matmul(a, weights, bias=bias, **options), rtol=1e-5, atol=1e-5)


def gemm(x):
    (m, k), c = x.shape, np.empty(len(x), np.float32)
    return ng.gemm("N", "N", m, 1, k, x.ravel(), k, x[0], 1, c, 1)


CALLS = {
    "matmul": lambda x: ng.matmul(x, x[0]),
    "gram": lambda x: ng.matmul(x.T, x),
    "fuse": ng.fuse(lambda x: (x * x).sum(-1)),
    "top_k": lambda x: ng.top_k(x[:3], x.T, 2)[1],
    "einsum": lambda x: ng.einsum("ij,ik->kj", x, x),
    "binary": lambda x: ng.binary("gt", x, 0),
    "quantize": lambda x: ng.quantize(x, per="row").values,
    "gemm": gemm,
    "attention": lambda x: ng.attention(x[:1], x, x),
    "wide attention": lambda x: ng.attention(x[:40], x, x, mask=x.ravel()[: len(x)]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_a_memory_map_is_not_loaded(name, tmp_path):
    x = random((40_000, 64))
    swapped(x).tofile(tmp_path / "table")
    mapped = np.memmap(tmp_path / "table", x.dtype.newbyteorder(), "r", shape=x.shape)
    expected = CALLS[name](x)
    CALLS[name](mapped)  # it compiles
    tracemalloc.start()
    try:
        found, peak = CALLS[name](mapped), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2
    np.testing.assert_array_equal(found, expected)


def test_in_place_and_packed(never_converted):
    x = random((5, 7))
    y = swapped(x)
    np.testing.assert_array_equal(ng.pack(y).unpack(), x)
    np.testing.assert_array_equal(ng.matmul(swapped(x * 1j), np.eye(7, dtype=np.float32)), x * 1j)
    ng.binary("add", y, y, post_ops=[ng.Accumulate()], out=y)
    np.testing.assert_array_equal(y, x + x + x)


def test_one_memory_in_both_orders_is_not_symmetric(never_converted):
    x = np.zeros((64, 64, 4), np.uint8)
    x[..., 0], x[..., 3] = 60 + random((64, 64), "uint8", 3), 60 + random((64, 64), "uint8", 3)
    a, b = x.view("<f4")[..., 0], x.view(">f4")[..., 0].T
    oracle.matmul(a.astype(np.float32), b.astype(np.float32)).check(ng.matmul(a, b))
