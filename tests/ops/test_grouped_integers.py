"""8-bit activations beside 4-bit or grouped weights."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import assert_same_bits, check, check_matmul, refused, tiers
from tests.operands import beside_unmapped_page, factors, place, random, scales
from tests.specs import Packed, Quantized

SHAPES = [(1, 300, 131), (3, 33, 1100), (18, 83, 300), (6, 3, 37), (3, 4, 0)]


def weights(b, group_size, zero_point=False, offset=False, scale_type="float32"):
    shape = (-(-len(b) // group_size), b.shape[1]) if group_size else b.shape[-1:]
    return Quantized(
        b,
        beside_unmapped_page(scales(shape, 0.1).astype(scale_type), "end"),
        beside_unmapped_page(random(shape, "uint4").astype("uint8"), "end") if zero_point else None,
        group_size,
        random(shape) if offset else None,
    )


@pytest.mark.parametrize(
    ("a_type", "b_type", "group_size", "has_terms"),
    tiers(
        [("int8", "uint4", 64, True)],
        [("uint8", "int4", None, False)],
        slow=[("int8", "int8", 16, False)],
        exhaustive=[
            *[("int8", "uint8", size, True) for size in (1, 6, 12, 2048, None)],
            *[(a, "int4", size, False) for a in ("int8", "uint8", "bool") for size in (4, 7, 96, None)],
            ("uint8", "uint8", 32, True),
            ("int8", "uint4", None, True),
        ],
    ),
)
def test_products(backend, a_type, b_type, group_size, has_terms):
    for m, n, k in SHAPES:
        a, b = factors(m, n, k, a_type, b_type)
        b = weights(b, group_size, has_terms, has_terms)
        for right in (b, Packed(b)):
            check_matmul(backend, beside_unmapped_page(a, "end"), right)


@pytest.mark.parametrize("group_size", tiers([], [32], [None]))
def test_zero_points_of_a_batches_and_strided_terms(backend, group_size):
    a, b = random((2, 3, 70), "uint8"), weights(random((70, 40), "uint4"), group_size, True, True)
    b.scale = place(b.scale, "F")
    left = Quantized(place(a, "F"), scales((2, 3, 1)), random((2, 3, 1), "uint8"))
    check_matmul(backend, left, b, bias=random(40))
    check_matmul(backend, a[0, 0], b, a_zero_point=200)


@pytest.mark.exhaustive
def test_four_bit_weights_with_no_scale_give_exact_integers(backend):
    for m, n, k in [*SHAPES, (70, 2, 300), (4, 4, 4)]:
        a, b = factors(m, n, k, "int8", "int4")
        for right in (b, place(b, "F"), Packed(b)):
            assert check_matmul(backend, a, right, a_zero_point=3, b_zero_point=-2).dtype == np.int32


@pytest.mark.one_isa
def test_a_group_is_summed_exactly(backend):
    """Partial sums pass 2**24, where float32 would lose the last bits that are left in the end."""
    a, b = np.full((1, 4096), 127, np.int8), np.full((4096, 16), 127, np.int8)
    b[2048:], a[0, -1] = -127, 126
    for right in (q := Quantized(b, np.ones((1, 16), np.float32), None, 4096), Packed(q)):
        assert (backend.call(ng.matmul, a, right) == 127).all()


def quantized_by_groups(a, dtype, group_size):
    """What `a_quantize` makes of `a`, as floats."""
    parts = [
        ng.quantize(x, dtype, per="row") for x in np.split(a, range(group_size, a.shape[-1], group_size), -1)
    ]
    shifted = [q.values.astype("f8") - (0 if q.zero_point is None else q.zero_point) for q in parts]
    return np.concatenate([x * q.scale for x, q in zip(shifted, parts, strict=True)], axis=-1)


@pytest.mark.parametrize(
    ("narrow", "b_type"), tiers([], [], [("uint8", "int8"), ("int8", "int8")], every_isa=[("int8", "int4")])
)
def test_a_quantize_takes_a_scale_for_each_row_and_group(backend, narrow, b_type):
    for m, n, k in SHAPES[:3]:
        a, b = factors(m, n, k, "float32", b_type)
        a[:, 32:64] *= 1000  # one scale for the row would leave nothing of the other groups
        b = weights(b, 32, scale_type="float16")
        b.scale[1] /= 1000
        expected = oracle.matmul(quantized_by_groups(a, narrow, 32).astype("f4"), b)
        check(backend, ng.matmul, expected, a, Packed(b), a_quantize=narrow)


@pytest.mark.parametrize(
    ("narrow", "group_size"),
    tiers([("int8", 32)], [("uint8", None)], [("uint8", 32), ("int8", None), ("int8", 6)]),
)
@pytest.mark.slow
def test_a_quantize_beside_four_bit_floats(backend, narrow, group_size):
    for m, n, k in SHAPES[:3]:
        a, b = factors(m, n, k, "float32", "float4_e2m1fn")
        b = weights(b, group_size, offset=narrow == "uint8")
        expected = oracle.matmul(quantized_by_groups(a, narrow, group_size or k).astype("f4"), b)
        for right in (b, Packed(b)):
            check(backend, ng.matmul, expected, a, right, a_quantize=narrow)


@pytest.mark.exhaustive
def test_top_k_and_sixteen_bit_results(backend):
    a, b = factors(7, 900, 96, "float16", "int4")
    b = Packed(weights(b, 32))
    scores = backend.call(ng.matmul, a, b, a_quantize="int8")
    assert scores.dtype == np.float16
    values, _ = backend.call(ng.top_k, a, b, 5, a_quantize="int8")
    np.testing.assert_allclose(values, -np.sort(-scores)[:, :5], rtol=2**-10)


def test_threads_and_dask_change_no_bit():
    a, b = factors(3, 70, 16384, "float32", "int4")
    b = ng.pack(ng.Quantized(**vars(weights(b, 32, scale_type="float16"))))
    results = []
    try:
        for threads in (1, 2, 7):
            ng.set_num_threads(threads)
            results.append(ng.matmul(a, b, a_quantize="int8"))
    finally:
        ng.set_num_threads(None)
    lazy = pytest.importorskip("dask.array").from_array(a, (3, 1000))
    for result in (*results[1:], ng.matmul(lazy, b, a_quantize="int8").compute()):
        assert_same_bits(result, results[0])


def test_what_is_refused():
    b = ng.Quantized(random((2**15 + 1, 2), "int8"), 0.5, group_size=2**16)
    with refused(ValueError, "group_size", 2**15):
        ng.matmul(random((1, 2**15 + 1), "int8"), b)
    with refused(ValueError, "group_size", "int16"):
        ng.matmul(random((1, 2**15 + 1), "int16"), b)
    with refused(TypeError, "int16", "int4"):
        ng.matmul(*factors(2, 2, 2, "int16", "int4"))


@pytest.mark.parametrize(
    ("a_type", "a_value", "b_type", "b_value"),
    tiers([("int8", -128, "int4", 7)], slow=[("uint8", 255, "uint4", 15), ("int8", -128, "uint4", 15)]),
)
def test_the_largest_products_of_nibbles_overflow_no_narrow_sum(a_type, a_value, b_type, b_value):
    b = ng.pack(ng.Quantized(np.full((256, 40), b_value, b_type), np.ones((2, 40), np.float32), None, 128))
    for rows in (1, 9):
        found = ng.matmul(np.full((rows, 256), a_value, a_type), b)
        np.testing.assert_array_equal(found, np.full((rows, 40), 256 * a_value * b_value))
