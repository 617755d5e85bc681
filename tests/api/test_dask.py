"""Dask operands give lazy arrays with the results of the same call in memory."""

import ml_dtypes
import numpy as np
import pytest

import numgemm as ng
from numgemm.cpu.runtime import thread_count
from tests import oracle
from tests.harness import assert_same_bits, refused
from tests.operands import random, scales
from tests.process.harness import run

da = pytest.importorskip("dask.array")

M, K, N = 13, 23, 11
WHOLE_K, CHUNKED_K = -1, 5
any_k = pytest.mark.parametrize("k_chunk", [WHOLE_K, CHUNKED_K], ids=["whole K", "chunked K"])


def lazy_factors(a, b, k_chunk):
    a_chunks = (*[4] * (a.ndim - 1), k_chunk)
    b_chunks = (*[2] * (b.ndim - 2), k_chunk, 6) if b.ndim > 1 else k_chunk
    return da.from_array(a, a_chunks), da.from_array(b, b_chunks)


def computed(lazy):
    assert isinstance(lazy, da.Array)
    result = np.asarray(lazy.compute())
    assert (result.shape, result.dtype) == (lazy.shape, lazy.dtype)
    return result


def check_equals_in_memory(a, b, k_chunk, **options):
    lazy = ng.matmul(*lazy_factors(a, b, k_chunk), **options)
    assert_same_bits(computed(lazy), np.asarray(ng.matmul(a, b, **options)))


def never_computed(shape, dtype="float32"):
    def fail(block):
        raise AssertionError("a block was computed")

    return da.empty(shape, dtype=dtype, chunks=3).map_blocks(fail, meta=np.empty((0,) * len(shape), dtype))


@any_k
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((M, K), (K, N)),
        ((K,), (K, N)),
        ((M, K), (K,)),
        ((K,), (K,)),
        ((K,), (3, K, N)),
        ((5, M, K), (K,)),
        ((5, 1, M, K), (3, K, N)),
        ((1, K), (K, 1)),
        ((0, K), (K, N)),
        ((M, 0), (0, N)),
    ],
    ids=str,
)
def test_shapes_with_a_bias_shaped_like_the_result(a_shape, b_shape, k_chunk):
    a, b = random(a_shape, "uint8"), random(b_shape, "int8")
    bias = random(np.matmul(a, b).shape, "int32", limit=1000)
    lazy = ng.matmul(*lazy_factors(a, b, k_chunk), bias=da.from_array(bias, 3))
    assert_same_bits(computed(lazy), np.asarray(np.matmul(a, b, dtype=np.int32) + bias))


@any_k
@pytest.mark.parametrize(
    ("a_type", "b_type"),
    [
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("float32", "int8"),
        ("bool", "bool"),
        ("int32", "int32"),
    ],
)
def test_types(a_type, b_type, k_chunk):
    a, b = random((M, K), a_type), random((K, N), b_type)
    oracle.matmul(a, b).check(computed(ng.matmul(*lazy_factors(a, b, k_chunk))))


@any_k
def test_a_quantised_layer_has_the_bits_of_the_one_in_memory(k_chunk):
    check_equals_in_memory(
        random((M, K), "uint8"),
        random((K, N), "int8"),
        k_chunk,
        a_scale=scales((M, 1), 0.01),
        a_zero_point=random((M, 1), "uint8"),
        b_scale=scales((N,), 0.01),
        b_zero_point=-3,
        bias=random((N,)),
        post_ops=["gelu", ng.Binary("add", random((M, N))), lambda x: x * x - 1],
        out_scale=0.05,
        out_zero_point=7,
        out_dtype="int8",
    )


def test_the_longest_chain_leaves_room_for_scales_and_bias():
    a, b, chain = random((M, K), "uint8"), random((K, N), "int8"), [ng.Binary("add", 0.25)] * 32
    lazy = ng.matmul(*lazy_factors(a, b, CHUNKED_K), a_scale=0.5, post_ops=chain, out_scale=2)
    np.testing.assert_array_equal(computed(lazy), (a.astype(int) @ b * 0.5 + 8) / 2)


def test_partial_sums_do_not_saturate_to_the_result_type():
    a, b = np.full((1, 4), 100, np.uint8), np.array([[100], [100], [-100], [-99]], np.int8)
    assert computed(ng.matmul(*lazy_factors(a, b, 2), bias=-30, out_dtype="int8")) == 70


def test_partial_sums_do_not_round_to_the_result_type():
    a, b = np.array([[[256, 1, 1, 1, -256]], [[1, 1, 1, 1, 1]]], ml_dtypes.bfloat16)
    assert computed(ng.matmul(*lazy_factors(a, b.T, 2))) == 3


def test_the_accumulator_is_chosen_for_all_of_k():
    a = da.full(140_000, 255, dtype=np.uint8, chunks=20_000)
    result = computed(ng.matmul(a, a))
    assert (result.dtype, result) == (np.int64, 9103500000)


@pytest.mark.parametrize(
    ("dtype", "value", "options", "right"),
    [
        ("int16", 32767, {"out_dtype": "int64"}, 3221028867),
        ("int16", 32767, {"a_scale": 0.5}, 1610514433.5),
        ("uint16", 1, {"a_zero_point": 2, "out_dtype": "int64"}, -3),
        ("uint32", 2**31, {"a_zero_point": 1, "out_dtype": "uint64"}, 3 * (2**62 - 2**31)),
        ("uint64", 1, {"bias": -5}, 0),
        ("int8", 1, {"bias": np.uint64([2**63])}, 2**31 - 1),
        ("int8", 1, {"bias": 1e9 + 0.25, "out_dtype": "float64"}, 1e9 + 3.25),
    ],
    ids=str,
)
def test_wide_results_lose_nothing_between_chunks(dtype, value, options, right):
    x = da.full((1, 3), value, dtype=dtype, chunks=2)
    assert computed(ng.matmul(x, x.T, **options)).item() == right


def test_expression_mode():
    script = """
        import dask.array as da

        assert da.array_expr_enabled()
        x = np.arange(36, dtype=np.float32).reshape(6, 6)
        lazy = da.from_array(x, 4)
        for result, right in [
            (ng.matmul(lazy, ng.pack(x), bias=lazy[0]), x @ x + x[0]),
            (ng.matmul(lazy, lazy[0], bias=lazy[1]), x @ x[0] + x[1]),
            (ng.matmul(lazy[0], lazy[1]), x[0] @ x[1]),
            (ng.binary("add", lazy, 2, x_scale=lazy[0, 3:4]), 3 * x + 2),
            (ng.sum([lazy, x], lazy[0, 1:3]), 3 * x),
            (ng.sum([lazy] * 70), 70 * x),
            (ng.tensordot(lazy, x, 1), x @ x),
            (ng.einsum("ij,ij", lazy, lazy), (x * x).sum()),
        ]:
            assert result.shape == right.shape and np.array_equal(result.compute(), right)
    """
    run(script, DASK_ARRAY__QUERY_PLANNING=True)


def test_factors_may_be_chunked_differently_or_not_at_all():
    a, b = random((M, K), "uint8"), random((K, N), "int8")
    for left, right in [(da.from_array(a, (5, 7)), da.from_array(b, (4, 3))), (a, da.from_array(b, 4))]:
        oracle.matmul(a, b).check(computed(ng.matmul(left, right)))


@pytest.mark.parametrize("chunks", [(0, 0), (0, 1, 0), (2, 0, 3)], ids=str)
def test_empty_chunks_such_as_filtering_leaves(chunks):
    x = random((sum(chunks), N), "int8")
    lazy = da.from_array(x, (chunks, 6))
    oracle.matmul(x.T, x).check(computed(ng.matmul(lazy.T, lazy)))
    oracle.matmul(x, x.T).check(computed(ng.matmul(lazy, x.T)))


@any_k
@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("packed", [False, True])
def test_constant_weights(packed, group_size, k_chunk):
    a, bias = random((M, K)), random((N,))
    weights = ng.Quantized(random((K, N), "int8"), scales((3 if group_size else 1, N)), None, group_size)
    b = ng.pack(weights) if packed else weights
    lazy = ng.matmul(da.from_array(a, (4, k_chunk)), b, bias=da.from_array(bias, 4))
    oracle.matmul(a, weights.dequantize(), bias=bias).check(computed(lazy))


def test_validating_leaves_packed_weights_as_they_were():
    a, b = random((M, K), "uint8"), random((K, N), "int8")
    lazy = ng.matmul(da.from_array(a, 4), ng.pack(b), a_zero_point=9)
    oracle.matmul(a, b, a_zero_point=9).check(computed(lazy))


def test_different_calls_on_the_same_arrays_stay_apart_in_one_graph():
    a, b = random((M, K), "uint8"), random((K, N), "int8")
    chains = [[ng.Eltwise("linear", alpha)] for alpha in (2, 3)]
    lazy = [ng.matmul(*lazy_factors(a, b, CHUNKED_K), post_ops=chain) for chain in chains]
    np.testing.assert_array_equal(computed(lazy[1] - lazy[0]), a.astype(int) @ b)


def test_binary_broadcasts_operands_scales_and_post_ops():
    x, y, slope = random((M, 1), "int8"), random((3, 1, N)), random((N,))
    lazy = ng.binary(
        "sub",
        da.from_array(x, 4),
        y,
        x_scale=da.from_array(np.float32([0.5])),
        post_ops=[ng.Prelu(da.from_array(slope, 5))],
    )
    assert_same_bits(computed(lazy), ng.binary("sub", x, y, x_scale=0.5, post_ops=[ng.Prelu(slope)]))


def test_python_scalars_stay_weak():
    result = computed(ng.binary("add", da.full(5, 200, dtype=np.uint8, chunks=2), 100))
    assert_same_bits(result, np.full(5, 255, np.uint8))


@pytest.mark.parametrize("factors", [None, [0.5, 2, -1], np.array([0.5, 2, -1])], ids=repr)
def test_sum(factors):
    arrays = [random((M, N), dtype) for dtype in ("int8", "uint8", "int16")]
    lazy = ng.sum([da.from_array(arrays[0], 4), arrays[1], da.from_array(arrays[2], (5, 3))], factors)
    oracle.sum(arrays, scales=factors).check(computed(lazy))


@pytest.mark.parametrize("shape", [(M, N), (), (0, N)], ids=str)
def test_a_sum_of_many_arrays_keeps_their_order(shape):
    arrays, factors = [random(shape, ("float32", "int8")[i == 70]) for i in range(76)], scales(76)
    lazy = [da.from_array(x, 7 + i % 2) for i, x in enumerate(arrays)]
    for given in (factors.tolist(), da.from_array(factors, 9)):
        assert_same_bits(computed(ng.sum(lazy, given)), np.asarray(ng.sum(arrays, factors.tolist())))


def test_building_a_graph_computes_nothing():
    x = never_computed((6, 6))
    product = ng.matmul(x, x, bias=x, a_scale=x[:, :1], post_ops=[ng.Binary("mul", x)], out_dtype="int8")
    assert (product.shape, product.dtype) == ((6, 6), np.int8)
    assert ng.binary("gt", x, x[0], x_scale=x[0, 0]).dtype == bool
    assert ng.sum([x, x], x[0, :2]).dtype == np.float32


def test_bad_arguments_are_refused_before_anything_is_computed():
    x, tall = never_computed((6, 6)), never_computed((7, 6))
    for error, mentions, call in [
        (ValueError, ["(6, 6)", "(7, 6)"], lambda: ng.matmul(x, tall)),
        (ValueError, ["bias", "(7, 6)"], lambda: ng.matmul(x, x, bias=tall)),
        (ValueError, ["a_scale", "(M, 1)"], lambda: ng.matmul(x, x, a_scale=x[0])),
        (TypeError, ["a_zero_point"], lambda: ng.matmul(x, x, a_zero_point=1)),
        (TypeError, ["complex64"], lambda: ng.matmul(x, never_computed((6, 6), "complex64"))),
        (TypeError, ["a", "masked"], lambda: ng.matmul(da.ma.masked_less(x, 0), x)),
        (TypeError, ["out"], lambda: ng.matmul(x, x, out=np.empty((6, 6), np.float32))),
        (ValueError, ["Accumulate"], lambda: ng.matmul(x, x, post_ops=[ng.Accumulate()])),
        (ValueError, ["a", "compute_chunk_sizes"], lambda: ng.matmul(x[x[0] > 0], x)),
        (ValueError, ["device", "tpu"], lambda: ng.matmul(x, x, device="tpu")),
        (ValueError, ["(6, 6)", "(7, 6)"], lambda: ng.binary("add", x, tall)),
        (ValueError, ["op", "plus"], lambda: ng.binary("plus", x, x)),
        (ValueError, ["x_scale"], lambda: ng.binary("add", x, x, x_scale=x)),
        (ValueError, ["post_ops[0]"], lambda: ng.binary("add", x[0], 1, post_ops=[ng.Binary("add", x)])),
        (TypeError, ["y", "BlockedArray"], lambda: ng.binary("add", x, ng.reorder(np.ones((6, 6)), "aB8b"))),
        (ValueError, ["arrays[1]"], lambda: ng.sum([x, tall])),
        (ValueError, ["scales"], lambda: ng.sum([x, x], [1])),
        (ValueError, ["scales"], lambda: ng.sum([x, x], 2)),
    ]:
        with refused(error, *mentions):
            call()


def test_blocks_run_on_one_thread_and_restore_the_count(monkeypatch):
    from numgemm.dask import blocks as dask_blocks

    seen, matmul, before = [], dask_blocks._matmul, thread_count.for_this_call()

    def spy(*arguments, **options):
        seen.append(thread_count.for_this_call())
        return matmul(*arguments, **options)

    monkeypatch.setattr("numgemm.dask.blocks._matmul", spy)
    lazy = ng.matmul(*lazy_factors(random((M, K)), random((K, N)), WHOLE_K))
    lazy.compute(scheduler="synchronous")
    assert seen == [1] * lazy.npartitions
    assert thread_count.for_this_call() == before
