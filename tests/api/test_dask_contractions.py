"""`einsum` and `tensordot` on Dask arrays, and the other places where a Dask array makes a call lazy."""

import tracemalloc

import numpy as np
import pytest

import numgemm as ng
from tests.harness import assert_same_bits, refused
from tests.operands import random

da = pytest.importorskip("dask.array")

from tests.api.test_dask import computed, never_computed  # noqa: E402
from tests.ops.test_einsum import COMPUTED_IN, in_a_type, with_many_axes  # noqa: E402


def whole_numbers(shape, dtype):
    return (random(shape, "int8") % 5).astype(dtype)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(5, 7), (7, 4)]),
        ("ij,kl->likj", [(3, 2), (2, 5)]),
        ("ijk,kj->i", [(3, 5, 7), (7, 5)]),
        ("...ij,...j", [(4, 1, 3, 5), (3, 5)]),
        ("ij,ij->", [(5, 1), (5, 7)]),
        ("ii->i", [(5, 5)]),
        ("ii", [(5, 5)]),
        ("ij,jk,k,", [(5, 7), (7, 4), (4,), ()]),
        ("ij,jk", [(5, 0), (0, 4)]),
    ],
)
def test_subscripts(subscripts, shapes):
    arrays = [whole_numbers(shape, "float32") for shape in shapes]
    lazy = [da.from_array(x, tuple(range(2 + i, 2 + i + x.ndim))) for i, x in enumerate(arrays)]
    expected = np.asarray(np.einsum(subscripts, *arrays))
    assert_same_bits(computed(ng.einsum(subscripts, *lazy)), expected)
    assert_same_bits(computed(ng.einsum(subscripts, lazy[0], *arrays[1:])), expected)


@pytest.mark.parametrize(
    ("values", "dtype", "out_dtype", "right"),
    [
        ([100, 100, -100, -30], "int8", "int8", 70),
        ([100, 100, 100, 100], "int8", None, 400),
        ([2048, 1, -2048, 2], "float16", None, 3),
        ([1, 0, 1, 1], "bool", None, True),
        ([1j, 2, 3j, 4], "complex64", None, 6 + 4j),
        ([1j, 2, 3j, 4], "complex64", "complex128", 6 + 4j),
    ],
)
def test_partial_sums_keep_the_accumulator(values, dtype, out_dtype, right):
    x, ones = np.array(values, dtype), np.ones(4, dtype)
    found = computed(ng.tensordot(da.from_array(x, 2), ones, 1, out_dtype=out_dtype))
    assert (found, found.dtype) == (right, ng.tensordot(x, ones, 1, out_dtype=out_dtype).dtype)


def test_memory_follows_the_chunks():
    x = da.ones((400_000, 16), np.float32, chunks=(10_000, 16)).map_blocks(np.array)
    ng.tensordot(x[:20_000], x[:20_000], (0, 0)).compute(scheduler="synchronous")  # it compiles
    tracemalloc.start()
    try:
        found = ng.tensordot(x, x, (0, 0)).compute(scheduler="synchronous")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found == 400_000).all() and peak < x.nbytes / 4


def test_bad_arguments_are_refused_at_once():
    x = never_computed((6, 6))
    with refused(ValueError, "(6, 6)", "(7, 6)"):
        ng.tensordot(x, never_computed((7, 6)), 1)
    with refused(TypeError, "out"):
        ng.einsum("ij", x, out=np.empty((6, 6)))
    with refused(TypeError, "arrays", "list"):
        ng.sum(x)


def in_xarray(x):
    return pytest.importorskip("xarray").DataArray(x)


X, BYTES = np.float32([[1, 2], [3, 4]]), np.int8([[1, 2], [3, 4]])
ELSEWHERE = {
    "post-op": lambda f: ng.matmul(X, X, post_ops=[ng.Binary("add", f(X))]),
    "scale of binary": lambda f: ng.binary("add", X, X, x_scale=f(X[:1, :1])),
    "scales of sum": lambda f: ng.sum([X, X], f(X[0])),
    "list": lambda f: ng.matmul([f(X[0]), X[1]], X),
    "Quantized": lambda f: ng.matmul(X, ng.Quantized(f(BYTES), f(X[:1]), f(np.int32([1, 2])))),
    "groups": lambda f: ng.matmul(X, ng.Quantized(f(BYTES), f(X), None, 1)),
    "top_k": lambda f: ng.top_k(X, ng.Quantized(f(BYTES), X[:1]), 1)[0],
    "xarray in matmul": lambda f: ng.matmul(in_xarray(f(X)), X),
    "xarray in einsum": lambda f: ng.einsum("ij,jk", X, in_xarray(f(X))),
    "xarray in softmax": lambda f: ng.softmax(in_xarray(f(X))),
    "xarray in fuse": lambda f: ng.fuse(lambda x: x + 1)(in_xarray(f(X))),
}


@pytest.mark.parametrize("case", ELSEWHERE)
def test_a_dask_array_anywhere_makes_the_call_lazy(case):
    call = ELSEWHERE[case]
    assert isinstance(call(lambda x: never_computed(x.shape, x.dtype)), da.Array)
    np.testing.assert_allclose(computed(call(lambda x: da.from_array(x, 1))), call(np.array), rtol=1e-6)


def test_a_memory_map_beside_a_dask_array_is_not_copied(tmp_path):
    mapped = np.memmap(tmp_path / "table", ">f4", "w+", shape=(2, 2))
    lazy = ng.matmul(da.from_array(X, 1), mapped)
    mapped[:] = X
    np.testing.assert_array_equal(computed(lazy), X @ X)


@pytest.mark.parametrize(("left", "right", "dtype"), COMPUTED_IN)
def test_dtype(left, right, dtype):
    for text, *arrays in in_a_type(left, right, dtype)[:3]:
        found = computed(ng.einsum(text, *[da.from_array(x, 4) for x in arrays], dtype=dtype))
        np.testing.assert_array_equal(found, np.einsum(text, *arrays, dtype=dtype), strict=True)


@pytest.mark.slow
def test_many_axes():
    for name, arguments in with_many_axes(30):
        lazy = [da.from_array(x, (1, *x.shape[1:])) if isinstance(x, np.ndarray) else x for x in arguments]
        np.testing.assert_array_equal(computed(getattr(ng, name)(*lazy)), getattr(np, name)(*arguments))
