"""top_k on Dask arrays gives what it gives in memory. Whole numbers make every order of summation exact."""

import numpy as np
import pytest

import numgemm as ng
from tests.harness import assert_same_bits, refused
from tests.operands import array, random, scales
from tests.process.harness import run

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

M, K, N = 14, 9, 200


def check(lazy_operands, operands, k, **options):
    lazy = ng.top_k(*lazy_operands, k, **options)
    in_memory = {name: np.asarray(x) if isinstance(x, da.Array) else x for name, x in options.items()}
    for promised, got, right in zip(
        lazy, dask.compute(*lazy), ng.top_k(*operands, k, **in_memory), strict=True
    ):
        assert (promised.shape, promised.dtype) == (right.shape, right.dtype)
        assert_same_bits(got, right)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [1, 10, N])
def test_ties_cross_chunks_that_may_be_narrower_than_k(k, largest):
    a, b = random((M, K), "int8", 1), random((K, N), "int8", 1)
    for left, right in [
        (a, da.from_array(b, (-1, 7))),
        (da.from_array(a, (6, 4)), da.from_array(b, (5, 64))),
        (da.from_array(a, (6, -1)), b),
        (a, da.from_array(b, (-1, (0, 3, 0, N - 3, 0)))),
    ]:
        check((left, right), (a, b), k, largest=largest)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((K,), (K, N)),
        ((N, K), (K,)),
        ((2, N, K), (K,)),
        ((K,), (2, K, N)),
        ((2, 1, 2, K), (3, K, N)),
        ((0, K), (K, N)),
    ],
)
def test_vectors_and_batches(a_shape, b_shape):
    a, b = random(a_shape, "int8", 3), random(b_shape, "int8", 3)
    lazy = [
        da.from_array(x, [50 if size == N else -1 if size in (0, K) else 1 for size in x.shape])
        for x in (a, b)
    ]
    check(lazy, (a, b), 5, bias=random(N, "int8"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_comes_last_and_zeros_tie(dtype):
    a, b = np.ones((2, 1), "float32"), np.zeros((1, N), "float32")
    b[0, 5::9], b[0, 150], b[0, 160] = np.nan, np.inf, -np.inf
    signs = da.from_array(array([1, -1, -1, 1] * (N // 4), "float32"), 45)
    for largest in (True, False):
        check((a, da.from_array(b, 30)), (a, b), N - 3, largest=largest, b_scale=signs, out_dtype=dtype)


def test_quantized_tables():
    a, values, scale = random((M, K)), random((K, N), "int8"), scales(N)
    check(
        (a, da.from_array(values, (-1, 64))),
        (a, values),
        4,
        a_quantize="int8",
        b_scale=da.from_array(scale, 50),
    )
    packed, post_ops = ng.pack(ng.Quantized(values, scale)), [ng.Binary("add", random((M, N)))]
    check((da.from_array(a, (6, 4)), packed), (a, packed), 4, a_quantize="int8", post_ops=post_ops)


def test_the_call_checks_everything_and_computes_nothing():
    def fail(block):
        raise AssertionError("a block was computed")

    a, b = (
        random((M, K)),
        da.empty((K, 10**9), dtype="float32").map_blocks(fail, meta=np.empty((0, 0), "float32")),
    )
    assert [x.shape for x in ng.top_k(a, b, 3)] == [(M, 3)] * 2
    with refused(ValueError, "k", 10**9):
        ng.top_k(a, b, 10**9 + 1)
    with refused(TypeError, "k"):
        ng.top_k(a, b, 2.0)
    with refused(ValueError, "K"):
        ng.top_k(a.T, b, 1)


def test_expression_mode():
    script = """
        import dask, dask.array as da

        table = np.arange(60, dtype=np.int8).reshape(30, 2) % 23
        lazy, query = da.from_array(table, (7, 2)), np.ones(2, np.int8)
        for results in (ng.top_k(query, lazy.T, 9), ng.top_k(lazy, query, 9)):
            assert np.array_equal([x.compute() for x in results], ng.top_k(table, query, 9))
            assert np.array_equal(results[1][2:5].compute(), ng.top_k(table, query, 9)[1][2:5])
    """
    run(script, DASK_ARRAY__QUERY_PLANNING=True)
