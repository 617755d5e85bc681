"""top_k on every back end."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import numgemm as ng
from tests import operands, oracle
from tests.harness import assert_same_bits, refused, tiers, untouched
from tests.operands import LAYOUTS, array, factors, in_groups, place, random, scales
from tests.oracle import dtypes
from tests.specs import Binary, Packed, Quantized


def check_top_k(backend, a, b, k, largest=True, **terms):
    with untouched([a, b, terms]):
        values, columns = backend.call(ng.top_k, a, b, k, largest=largest, **terms)
    oracle.check_best(oracle.matmul(a, b, **terms), k, largest, values, columns)
    return values, columns


def check_scores(backend, scores, k, largest=True):
    """They come as the bias of a product of zeros, so they are exact, and each row may hold its own NaN."""
    m, n = scores.shape
    zeros = "float64" if scores.dtype.name in dtypes.FLOATS else "int8"
    a, b = np.zeros((m, 1), zeros), np.zeros((1, n), zeros)
    values, columns = backend.call(ng.top_k, a, b, k, largest=largest, bias=scores, out_dtype=scores.dtype)
    expected = oracle.best_columns(scores, k, largest)
    np.testing.assert_array_equal(columns, expected)
    np.testing.assert_array_equal(
        oracle.bounds.to_float64(values), oracle.bounds.to_float64(np.take_along_axis(scores, expected, -1))
    )
    assert values.dtype == scores.dtype


@pytest.mark.parametrize("largest", [True, False])
def test_sizes(backend, largest):
    for m, n, depth in [
        (1, 1, 1),
        (2, 5, 3),
        (1, 5000, 40),
        (2, 4200, 9),
        (14, 700, 33),
        (50, 3, 64),
        (8, 150, 600),
    ]:
        a, b = factors(m, n, depth)
        for k in {1, min(n, 2), min(n, 16), min(n, 17), min(n, 130), n}:
            check_top_k(backend, a, b, k, largest)
            check_top_k(backend, a, np.asfortranarray(b), k, largest)


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(
        [("float64", "float64")],
        [("float16", "float16"), ("float32", "int8"), ("int16", "int16"), ("bool", "bool")],
        [("uint8", "uint8"), ("int64", "int64"), ("uint32", "uint32"), ("float32", "int4")],
        every_isa=[("int8", "int8"), ("bfloat16", "bfloat16")],
    ),
)
def test_types(backend, a_type, b_type):
    a, b = factors(36, 2100, 70, a_type, b_type)
    check_top_k(backend, a, b, 1)
    check_top_k(backend, a, b, 7, largest=False)


@pytest.mark.parametrize(
    "dtype",
    tiers(
        ["float32"],
        ["float64", "bfloat16", "float8_e4m3fn", "uint8", "int32", "uint64"],
        ["float16", "float8_e5m2", "bool", "int8", "int16", "uint16", "uint32", "int64"],
    ),
)
@pytest.mark.slow
def test_ties_and_extremes_of_each_result_type(backend, dtype):
    if dtype in dtypes.FLOATS:
        most = 448 if dtype in dtypes.FLOAT8S else np.inf  # their store saturates
        pool = array([np.nan, -np.nan, most, -most, 0.0, -0.0, 1.0, -1.0, 2.0**-9], dtype)
    else:
        low, high = dtypes.limits(dtype)
        pool = np.array([low, high, low + 1, high - 1, 0, high // 2, high // 2 + 1], dtype)
    picks = np.random.default_rng(0).integers(0, len(pool), (6, 4500))
    # Rows of one value, and rows of one value with a few others at the very end.
    rare = np.repeat(np.arange(len(pool))[:, None], 4500, 1)
    scores = pool[np.concatenate([picks, rare, np.concatenate([rare[:, 3:], rare[::-1, :3]], 1)])]
    for k in (1, 5, 40, 4500):
        for largest in (True, False):
            check_scores(backend, scores, k, largest)
            check_scores(backend, scores[:, -21:].copy(), min(k, 21), largest)


def test_both_zeros_tie_and_keep_their_signs(backend):
    signs = array([1, -1, -1, 1, -1] * 30, "float32")
    a, b = np.zeros((2, 1), "float32"), np.zeros((1, 150), "float32")
    for k, largest in [(1, False), (4, True), (150, False)]:
        for factor in (signs, -signs):
            values, columns = backend.call(ng.top_k, a, b, k, largest=largest, b_scale=factor)
            assert columns.tolist() == [list(range(k))] * 2
            assert_same_bits(values[1], 0 * factor[:k])


def test_sorted_rows_make_every_element_a_candidate(backend):
    rising = np.arange(9000, dtype="float32")
    scores = np.stack([rising, -rising, rising // 7, rising % 1000, abs(rising - 4000)])
    for k in (1, 10, 16, 300):
        check_scores(backend, scores, k)
        check_scores(backend, scores, k, largest=False)


@pytest.mark.parametrize("dtype", tiers(["float32"], ["float64"]))
def test_a_bias_for_each_column_may_hide_it(backend, dtype):
    a, b = factors(14, 301, 5, dtype)
    for hidden in (-np.inf, np.nan):
        for shown in (0, 3, 290):
            bias = random(301, dtype)
            bias[: 301 - shown] = hidden
            for k in (1, 5, 40):
                check_top_k(backend, a, b, k, bias=bias)


@pytest.mark.one_isa
def test_a_whole_long_row_is_sorted(backend):
    check_scores(backend, random((1, 100_000)), 100_000)


@pytest.mark.one_isa
def test_terms_and_post_ops(backend):
    a, b = factors(14, 900, 20)
    post_ops = ["relu", Binary("mul", scales((14, 900))), Binary("add", random((14, 1)))]
    check_top_k(backend, a, b, 6, bias=random(900), a_scale=-0.5, post_ops=post_ops)
    check_top_k(backend, a, b, 6, out_dtype="int8")
    a, b = factors(14, 900, 20, "uint8", "int8")
    zero_points = {"a_zero_point": random((14, 1), "uint8"), "b_zero_point": random(900, "int8")}
    check_top_k(backend, a, b, 6, a_scale=scales((14, 1)), b_scale=scales(900), **zero_points)


@pytest.mark.parametrize("m", [1, 14])
def test_packed_and_quantized_tables(backend, m):
    a, b = factors(m, 700, 80)
    check_top_k(backend, a, Packed(b), 5)
    check_top_k(backend, a, Packed(b[:, :3].copy()), 2)
    check_top_k(backend, a, Packed(in_groups(random(b.shape, "uint4"), 32)), 5)
    a, b = factors(m, 700, 80, "int8")
    check_top_k(backend, Quantized(a, scales((m, 1))), Packed(Quantized(b, scales(700))), 5)


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantize(backend, dtype):
    a, table = random((14, 80)), Packed(Quantized(random((80, 700), "int8"), scales(700)))
    scores = backend.call(ng.matmul, a, table, a_quantize=dtype)
    values, columns = backend.call(ng.top_k, a, table, 5, a_quantize=dtype)
    assert_same_bits(columns, oracle.best_columns(scores, 5))
    assert_same_bits(values, np.take_along_axis(scores, columns, -1))


@pytest.mark.one_isa
def test_bytes_beside_groups(backend):
    a, table = random((14, 96), "int8"), in_groups(random((96, 700), "uint4"), 32)
    check_top_k(backend, a, table, 5)
    check_top_k(backend, a[:1], Packed(table), 5)


@pytest.mark.one_isa
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((9,), (9, 70)),
        ((70, 9), (9,)),
        ((9,), (3, 9, 70)),
        ((3, 70, 9), (9,)),
        ((3, 2, 9), (9, 70)),
        ((3, 2, 9), (3, 9, 70)),
        ((2, 1, 2, 9), (3, 9, 70)),
        ((0, 9), (9, 70)),
        ((0, 2, 9), (9, 70)),
        ((2, 0), (0, 70)),
    ],
)
def test_vectors_batches_and_empty_operands(backend, a_shape, b_shape):
    a, b = random(a_shape), random(b_shape)
    for k in (1, 4):
        check_top_k(backend, a, b, k, bias=random((a @ b).shape))


@pytest.mark.one_isa
def test_a_vector_b_keeps_each_factors_terms(backend):
    terms = {"a_scale": scales((70, 1)), "a_zero_point": random((70, 1), "int8"), "b_zero_point": 3}
    check_top_k(backend, random((2, 70, 9), "int8"), random(9, "uint8"), 4, **terms)
    check_top_k(backend, random((2, 70, 9), "int8"), random(9), 4, **terms | {"b_zero_point": None})
    check_top_k(backend, random((70, 9)), random(9, "int4"), 4, b_zero_point=3)
    check_top_k(backend, random((70, 9)), random(9, dtypes.FLOAT4), 4)
    check_top_k(backend, random((70, 40), "int8"), random(40, "int4"), 4)
    check_top_k(backend, np.asfortranarray(random((70, 40), "uint8")), random(40, "uint4"), 4, b_zero_point=3)


@pytest.mark.one_isa
@hypothesis.given(
    sizes=st.tuples(st.sampled_from([1, 2, 6, 14]), st.integers(1, 3000), st.integers(0, 40)),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
    k=st.integers(1, 20) | st.integers(1, 3000),
    limit=st.sampled_from([1, 3, 100]),
    largest=st.booleans(),
)
def test_whole_numbers_give_exactly_matmuls_best(backend, sizes, layouts, k, limit, largest):
    operands.reseed((sizes, limit))
    (m, n, depth), k = sizes, min(k, sizes[1])
    a, b = (random(shape, "int8", limit).astype("float32") for shape in [(m, depth), (depth, n)])
    values, columns = backend.call(ng.top_k, *map(place, (a, b), layouts), k, largest=largest)
    np.testing.assert_array_equal(columns, oracle.best_columns(a @ b, k, largest))
    np.testing.assert_array_equal(values, np.take_along_axis(a @ b, columns, -1))


@pytest.mark.one_isa
def test_a_repeated_call_follows_k_and_largest(backend):
    a, b = factors(2, 40, 8)
    for k, largest in [(3, True), (3, True), (2, True), (3, False), (np.int8(3), np.True_)] * 2:
        check_top_k(backend, a, b, k, largest)


@pytest.mark.one_isa
def test_refusals(backend):
    a, b = factors(2, 40, 8)
    backend.call(ng.top_k, a, b, 1)
    for k, error, *mentions in [
        (0, ValueError, 0),
        (-1, ValueError, "at least"),
        (41, ValueError, 41, 40),
        (2**70, ValueError, 40),
        (1.0, TypeError, "integer"),
        (None, TypeError, "integer"),
        ([1], TypeError, "integer"),
    ]:
        with refused(error, "k", *mentions):
            backend.call(ng.top_k, a, b, k)
    with refused(ValueError, "k", 0):
        backend.call(ng.top_k, a, b[:, :0], 1)
    with refused(TypeError, "largest"):
        backend.call(ng.top_k, a, b, 1, largest="no")
    with refused(ValueError, "1-D"):
        backend.call(ng.top_k, a[0], a[1], 1)
    with refused(ValueError, "K"):
        backend.call(ng.top_k, a, a, 1)
    with refused(ValueError, "bias"):
        backend.call(ng.top_k, a, b, 3, bias=random(3))
    with refused(ValueError, "Accumulate", "top_k"):
        backend.call(ng.top_k, a, b, 1, post_ops=[ng.Accumulate()])
