"""The type table, exactness, and the store."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests.harness import check_matmul, refused, tiers
from tests.operands import array, factors, full, place, random
from tests.oracle import dtypes
from tests.specs import Accumulate, Packed

BYTE_PAIRS = list(itertools.product(("int8", "uint8"), repeat=2))


def allowed(a_type, b_type):
    try:
        return bool(dtypes.accumulator(a_type, b_type, 1))
    except TypeError:
        return False


ALL_PAIRS = list(itertools.product(dtypes.ALL, repeat=2))


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(
        every_isa=[*BYTE_PAIRS, ("bfloat16", "bfloat16")],
        every_unit=[(t, t) for t in ("float16", "bfloat16", "float32", "float64", "int32", "int64")],
        one_isa=[
            *[
                ("bool", "bool"),
                ("bool", "int8"),
                ("int16", "uint8"),
                ("uint16", "uint16"),
                ("uint32", "int8"),
            ],
            *[("uint64", "uint32"), ("float16", "bfloat16"), ("float32", "float64"), ("int8", "float16")],
            *[("int32", "float32"), ("bfloat16", "int8"), ("float16", "uint4")],
        ],
        exhaustive=[pair for pair in ALL_PAIRS if allowed(*pair)],
    ),
)
def test_type_table(backend, a_type, b_type):
    a, b = factors(37, 45, 67, a_type, b_type)
    check_matmul(backend, place(a), place(b))
    check_matmul(backend, a, Packed(b))


def test_pairs_outside_the_table_are_refused():
    for a_type, b_type in ALL_PAIRS:
        if not allowed(a_type, b_type):
            with refused(TypeError, a_type, b_type):
                ng.matmul(*factors(2, 2, 2, a_type, b_type))


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    tiers(
        every_unit=[("float32", t) for t in ("uint8", "int32", "float16", "bfloat16")] + [("int8", "int8")],
        one_isa=[("float32", "bool"), ("float32", "uint64"), ("float64", "int64"), ("int8", "float32")],
        exhaustive=itertools.product(("float32", "float64", "int8", "int64", "uint64"), dtypes.STORABLE),
    ),
)
def test_the_store_rounds_saturates_and_zeroes_nan(backend, dtype, out_dtype):
    if dtype in dtypes.FLOATS:
        edges = [
            sign * (2.0**bits + d)
            for bits in (7, 8, 15, 16, 31, 32, 63, 64)
            for d in (-1, 0)
            for sign in (1, -1)
        ]
        values = [*np.arange(-4, 4, 0.5), *edges, 3e9, 65520.0, 1e-7, 1e38, np.inf, -np.inf, np.nan]
        column = array(values, dtype)[:, None]
    else:
        column = random((60, 1), dtype)
    result = check_matmul(
        backend, column, full((1, 40), 1 if dtype in dtypes.FLOATS else 3, dtype), out_dtype=out_dtype
    )
    if dtype in dtypes.FLOATS and out_dtype in dtypes.INTEGERS:  # where the oracle's bound allows either side
        low, high = dtypes.limits(out_dtype)
        exact = [0 if x != x else round(min(max(x, low), high)) for x in column[:, 0].tolist()]
        assert result[:, 0].tolist() == exact


def dot(backend, x, y, **keywords):
    return backend.call(ng.matmul, x, y, **keywords).item()


@pytest.mark.every_isa
def test_integers_do_not_pass_through_a_float(backend):
    x = np.array([94906267])
    assert dot(backend, x, x) == 9007199515875289
    for m, n in [(1, 1), (1, 40), (40, 1), (40, 40)]:
        result = backend.call(ng.matmul, full((m, 1041), 127, "int8"), full((1041, n), 127, "int8"))
        np.testing.assert_array_equal(result, np.full((m, n), 16790289))


@pytest.mark.every_isa
def test_small_integers_have_a_wide_accumulator(backend):
    assert dot(backend, full(150, 1, "int8"), full(150, 1, "int8")) == 150
    assert dot(backend, full(2, 127, "int8"), full(2, -127, "int8")) == -32258


@pytest.mark.parametrize(
    ("a_type", "b_type"), tiers(every_isa=[("uint8", "int8"), ("int8", "int8")], one_isa=BYTE_PAIRS)
)
def test_pairs_of_extreme_bytes_do_not_saturate(backend, a_type, b_type):
    for x, y in itertools.product(dtypes.limits(a_type), dtypes.limits(b_type)):
        for m, n in [(1, 70), (70, 70)]:
            a, b = full((m, 300), x, a_type), full((300, n), y, b_type)
            check_matmul(backend, a, b)
            check_matmul(backend, a, Packed(b))


@pytest.mark.every_isa
def test_a_long_sum_of_bytes_widens_to_int64(backend):
    x = full(140_000, 255, "uint8")
    assert dot(backend, x, x) == 9103500000
    for k, dtype in [(33025, np.int32), (33026, np.int64), (70001, np.int64)]:
        a, b = full((9, k), 255, "uint8"), full((k, 20), 255, "uint8")
        assert check_matmul(backend, a, b).dtype == dtype
        check_matmul(backend, a, Packed(b))


@pytest.mark.one_isa
def test_zero_points_count_towards_the_accumulator_width(backend):
    a, b = full((2, 40_000), -128, "int8"), full((40_000, 3), 127, "int8")
    assert check_matmul(backend, a, b, a_zero_point=127, b_zero_point=-128)[0, 0] == -255 * 255 * 40_000


def test_accumulating_into_integers_is_exact(backend):
    one, out = full((1, 1), 1, "int8"), full((1, 1), 2**24, "int32")
    for _ in range(100):
        backend.call(ng.matmul, one, one, post_ops=[Accumulate()], out=out)
    assert out.item() == 16777316
    check_matmul(
        backend, *factors(40, 50, 30, "int8"), post_ops=[Accumulate(1, 7)], out=random((40, 50), "int32")
    )


@pytest.mark.one_isa
def test_exact_terms_add_in_64_bits_and_saturate_once(backend):
    a, b = full((3, 2), 127, "int8"), full((2, 20), 127, "int8")
    bias, out = full(20, 2**31 - 1, "int32"), full((3, 20), -(2**31) + 5, "int32")
    assert check_matmul(backend, a, b, bias=bias)[0, 0] == 2**31 - 1
    assert check_matmul(backend, a, b, bias=bias, post_ops=[Accumulate()], out=out)[0, 0] == 2 * 127**2 + 4


@pytest.mark.one_isa
def test_bool_products(backend):
    a, b = factors(9, 40, 3, "bool")
    np.testing.assert_array_equal(check_matmul(backend, a, b), a @ b)
    ones = full((2, 256), 1, "bool")
    assert check_matmul(backend, ones, ones.T.copy()).all()  # a count of 256 has no bit in its low byte
    assert (check_matmul(backend, ones, ones.T.copy(), out_dtype="int32") == 256).all()


@pytest.mark.one_isa
def test_any_nonzero_byte_is_true(backend):
    for m in (1, 40):
        a, b = random((m, 70), "uint8", 3), random((70, 40), "uint8", 3)
        counts = backend.call(ng.matmul, a.view(bool), b.view(bool), out_dtype="int32")
        np.testing.assert_array_equal(counts, (a != 0).astype(int) @ (b != 0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_accumulate_in_float32(backend, dtype):
    assert (backend.call(ng.matmul, full((37, 4096), 1, dtype), full((4096, 45), 1, dtype)) == 4096).all()


def test_float32_keeps_all_its_bits(backend):
    """TF32 or bfloat16 arithmetic would lose the low ones."""
    a = random((256, 256))
    np.testing.assert_array_equal(backend.call(ng.matmul, a, np.eye(256, dtype=np.float32)), a)


def test_subnormal_float16_operands(backend):
    a = np.arange(37 * 67, dtype=np.uint16).view(np.float16).reshape(37, 67)
    check_matmul(backend, a, random((67, 45), "float16"))


@pytest.mark.one_isa
def test_the_other_byte_order(backend):
    a, b = factors(5, 6, 7)
    out = np.zeros((5, 6), ">f4")
    assert backend.call(ng.matmul, a.astype(">f4"), b.astype(">f4"), out=out) is out
    np.testing.assert_array_equal(out, backend.call(ng.matmul, a, b))


def test_lists_and_subclasses_are_arrays():
    class Tagged(np.ndarray):
        pass

    assert ng.matmul([[1, 2], [3, 4]], ((1, 2), (3, 4))).tolist() == [[7, 10], [15, 22]]
    assert ng.matmul(np.ones((1, 2)).view(Tagged), [1.0, 2.0]).tolist() == [3]
    assert type(ng.matmul([1.0], [2.0])) is np.float64
