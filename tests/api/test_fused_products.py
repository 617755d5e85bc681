"""conv and indexed_matmul inside fused functions, and on complex numbers, which go through those."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.capture.agreeing import normal
from tests.harness import counted_traces, refused
from tests.operands import random, scales
from tests.oracle.products import windows
from tests.specs import Binary, Eltwise, Packed, Quantized

pytestmark = pytest.mark.one_isa


def launches(function, *arguments):
    return len(function.explain(*arguments).splitlines()) - 1


@ng.fuse
def block(x, w, scale, groups):
    return np.maximum(ng.conv(x, w, padding="same", groups=groups) * scale + x, 0)


@pytest.mark.parametrize("groups", [1, 20])
def test_what_follows_a_convolution_is_its_epilogue(backend, groups):
    w, scale = random((3, 3, 20 // groups, 20)), scales(20)
    with counted_traces() as traces:
        for shape in ((2, 9, 11, 20), (3, 5, 4, 20), (2, 30, 7, 20), (4, 12, 13, 20)):
            x = random(shape)
            post_ops = [Binary("mul", scale), Binary("add", x), Eltwise("relu")]
            expected = oracle.conv(x, w, padding="same", groups=groups, post_ops=post_ops)
            expected.check(backend.call(block, x, w, scale, groups))
    assert len(traces) <= 1
    assert launches(block, x, w, scale, groups) == 1


@pytest.mark.slow
def test_a_convolution_of_views_into_a_view(backend):
    @ng.fuse
    def layer(x, w, y):
        ng.conv(
            x.transpose(0, 2, 3, 1)[:, 1:], w, window=(3, 2), stride=(2, 1), a_zero_point=3, out=y[:, 1:-1]
        )

    x, w = random((2, 5, 12, 9), "uint8"), Packed(Quantized(random((30, 7), "int8"), scales(7)))
    backend.call(layer, x, w, out := np.zeros((2, 7, 8, 7), np.float32))
    oracle.conv(x.transpose(0, 2, 3, 1)[:, 1:], w, window=(3, 2), stride=(2, 1), a_zero_point=3).check(
        out[:, 1:-1]
    )
    assert not out[:, [0, -1]].any()


def test_a_new_size_that_the_window_does_not_fit():
    shrink, w = ng.fuse(lambda x, w: ng.conv(x, w, stride=2).sum(1)), random((5, 3, 4))
    for size in (9, 12, 20, 7):
        x = random((2, size, 3))
        np.testing.assert_allclose(shrink(x, w), ng.conv(x, w, stride=2).sum(1), atol=1e-4)
    for size in (4, 3, 2):
        with refused(ValueError, "window", size):
            shrink(random((2, size, 3)), w)


@ng.fuse
def experts(x, w, index, weights):
    return ng.indexed_matmul(x[:, None], w, index) * weights[..., None]


def test_what_follows_an_indexed_product_is_its_epilogue(backend):
    w = random((5, 30, 40))
    for tokens in (9, 40, 3, 100):
        x, index, weights = random((tokens, 30)), random((tokens, 2), "uint8") % 5, random((tokens, 2))
        expected = oracle.indexed_matmul(x[:, None], w, index, post_ops=[Binary("mul", weights[..., None])])
        for right in (w, Packed(w)):
            expected.check(backend.call(experts, x, right, index, weights))
    assert launches(experts, x, w, index, weights) == 1
    with refused(ValueError, "index", 5):
        experts(x, w, np.full_like(index, 5), weights)


@pytest.mark.slow
@pytest.mark.parametrize("index", [2, [0, 2, 1]])
def test_an_index_of_pythons(index):
    x, w = random((3, 30)), random((5, 30, 40))
    for function in (lambda x, i: ng.indexed_matmul(x, w, i), lambda x, i: ng.indexed_matmul(x, w, index)):
        oracle.indexed_matmul(x, w, index).check(ng.fuse(function)(x, index))


@pytest.mark.slow
@pytest.mark.parametrize("types", [("complex64", "complex64"), ("float64", "complex64")])
def test_complex_numbers(backend, types):
    a, b, bias = (
        normal(2, 9, 6, dtype=types[0]),
        normal(3, 6, 5, dtype=types[1]),
        normal(3, 5, dtype="complex64"),
    )
    index, dtype = np.array([2, 0])[:, None], np.result_type(*types)
    expected = np.einsum("nxtc,tco->nxo", windows(a, (3,), 2, 1), b) + bias[0]
    found = backend.call(ng.conv, a, b, stride=2, padding=1, bias=bias[0])
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    np.testing.assert_allclose(found, expected.astype(dtype), atol=1e-5)
    out = np.full((2, 9, 5), np.nan, dtype)
    assert backend.call(ng.indexed_matmul, a, b, index, bias=bias, out=out) is out
    np.testing.assert_allclose(out, a @ b[index[:, 0]] + bias[index], atol=1e-5)
    with refused(TypeError, "complex", "post_ops"):
        ng.conv(a, b, post_ops=["relu"])


@pytest.mark.slow
def test_labels_that_disagree():
    xr = pytest.importorskip("xarray")
    a = xr.DataArray(random((1, 5, 2)), dims=("n", "x", "c"), coords={"c": ["r", "g"]})
    b = xr.DataArray(random((3, 2, 4)), dims=("tap", "c", "o"), coords={"c": ["g", "r"]})
    with refused(ValueError, "a", "b"):
        ng.conv(a, b)
    with refused(ValueError, "a", "b"):
        ng.indexed_matmul(a, b, 0)
    oracle.conv(a.data, b.data).check(ng.conv(a, b.assign_coords(c=a.c)))
