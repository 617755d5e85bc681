"""Scales, zero points, and weights that are decoded on the fly."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import check, check_matmul, refused, tiers
from tests.operands import array, beside_unmapped_page, factors, place, random, scales
from tests.oracle import dtypes
from tests.specs import Accumulate, Binary, Eltwise, OnHost, Packed, Quantized

SHAPES = [(1, 70, 131), (5, 35, 64), (70, 3, 37), (67, 83, 300)]
BYTE_PAIRS = list(itertools.product(("int8", "uint8"), repeat=2))
WEIGHT_ONLY = list(itertools.product(("float32", "float16", "bfloat16"), ("int8", "uint8", *dtypes.NIBBLES)))


@pytest.mark.one_isa
def test_the_five_steps_in_order(backend):
    out = array([[5]], "int8")
    backend.call(
        ng.matmul, array([[10, 20]], "uint8"), array([[3], [-1]], "int8"),
        a_zero_point=2, a_scale=0.5, b_zero_point=1, b_scale=0.25, bias=20,
        post_ops=[Accumulate(2, 1), Eltwise("linear", 3, 1)], out_scale=5, out_zero_point=7, out=out,
    )  # fmt: skip
    assert out.item() == 22


@pytest.mark.parametrize(("a_type", "b_type"), tiers([("uint8", "int8")], [("int8", "uint8")], BYTE_PAIRS))
def test_zero_points_are_exact(backend, a_type, b_type):
    for m, n, k in [*SHAPES, (3, 4, 0)]:
        a, b = factors(m, n, k, a_type, b_type)
        rows, columns = random((m, 1), a_type), random(n, b_type)
        for right in (b, Packed(b)):
            check_matmul(backend, a, right, a_zero_point=rows, b_zero_point=columns)


@pytest.mark.one_isa
@pytest.mark.parametrize("zero_points", [{"a_zero_point": 255}, {"b_zero_point": -128}], ids=str)
def test_one_scalar_zero_point(backend, zero_points):
    for a_shape, b_shape in [
        ((9, 33), (33, 20)),
        (33, (33, 20)),
        ((9, 33), 33),
        ((2, 1, 9, 33), (3, 33, 20)),
    ]:
        check_matmul(backend, random(a_shape, "uint8"), random(b_shape, "int8"), **zero_points)


@pytest.mark.parametrize(
    ("a_type", "b_type"), tiers([], [("int16", "int32")], [("int64", "int8"), ("bool", "bool")])
)
def test_zero_points_of_other_integers(backend, a_type, b_type):
    check_matmul(
        backend, *factors(9, 20, 33, a_type, b_type), a_zero_point=1, b_zero_point=random(20, b_type)
    )


@pytest.mark.every_isa
def test_a_whole_int8_layer(backend):
    for m, n, k in SHAPES:
        a, b = factors(m, n, k, "uint8", "int8")
        check_matmul(
            backend, a, Packed(b), a_scale=0.02, a_zero_point=128, b_scale=scales(n, 0.002), bias=random(n),
            post_ops=["gelu", Binary("add", random((m, n)))], out_scale=0.05, out_dtype="int8",
        )  # fmt: skip


@pytest.mark.one_isa
def test_scales_of_every_shape(backend):
    a, b = random((3, 9, 33), "uint8"), random((3, 33, 20), "int8")
    for a_shape, b_shape, out_shape in [
        ((9, 1), 20, 20),
        ((3, 9, 1), (3, 1, 20), (9, 1)),
        ((3, 1, 1), (1, 1), (3, 9, 20)),
        (1, (1, 20), (3, 1, 1)),
    ]:
        for right in (b, b[:1]):
            check_matmul(
                backend, a, right, a_scale=place(scales(a_shape, 0.01), "stepped"),
                b_scale=OnHost(scales(b_shape, 0.01)), out_scale=scales(out_shape, 0.1),
                out_zero_point=random(out_shape, "int32", 200), out_dtype="uint8",
            )  # fmt: skip


@pytest.mark.one_isa
def test_scales_beside_a_vector(backend):
    a, b = factors(9, 20, 33, "uint8", "int8")
    check_matmul(backend, a[0], b[:, 0], bias=np.int32(7))
    check_matmul(backend, a[0], b, a_scale=scales((1, 1)), b_scale=scales(20))
    check_matmul(backend, a, b[:, 0], a_scale=scales((9, 1)), b_scale=scales(1))


@pytest.mark.one_isa
@pytest.mark.parametrize("scale", [0.0, -2.0, np.inf, np.nan, 1e300])
def test_scales_follow_ieee(backend, scale):
    a, b = array([[1], [-1], [0]], "int8"), array([[2]], "int8")
    with np.errstate(all="ignore"):
        expected = np.float32([[2], [-2], [0]]) * np.float32(scale)
    np.testing.assert_array_equal(backend.call(ng.matmul, a, b, a_scale=scale), expected)


@pytest.mark.one_isa
def test_quantized_operands_bring_their_scales(backend):
    for m, n, k in SHAPES[:2]:
        a, b = factors(m, n, k, "uint8", "int8")
        left, right = Quantized(a, scales((m, 1)), random((m, 1), "uint8")), Quantized(b, scales((1, n)))
        check_matmul(backend, left, right)
        check_matmul(backend, left, Packed(right))


@pytest.mark.one_isa
def test_a_quantized_a_beside_a_float_b(backend):
    a, b = factors(9, 20, 33, "uint8", "float32")
    check_matmul(backend, Quantized(a, scales((9, 1)), random((9, 1), "uint8")), b)


@pytest.mark.one_isa
def test_floats_are_not_cast_to_the_type_of_the_weights(backend):
    assert backend.call(ng.matmul, array([0.5, 2], "float32"), array([10, -4], "int8"), b_scale=0.25) == -0.75


@pytest.mark.parametrize(
    ("a_type", "b_type"), tiers([("float32", "int8")], [], WEIGHT_ONLY, slow=[("bfloat16", "uint8")])
)
def test_weights_with_a_scale_for_each_column(backend, a_type, b_type):
    for m, n, k in SHAPES:
        a, b = factors(m, n, k, a_type, b_type)
        zero_point = None if dtypes.is_signed(b_type) else random(n, "uint8", dtypes.limits(b_type)[1])
        for right in (b, place(b, "F"), Packed(b)):
            check_matmul(backend, a, right, b_scale=scales(n, 0.01), b_zero_point=zero_point)


@pytest.mark.parametrize(
    ("a_type", "b_type"), tiers([("float32", "uint4")], [], WEIGHT_ONLY, slow=[("float32", "int4")])
)
@pytest.mark.parametrize("group_size", [1, 7, 32, 70, 128, 1000])
def test_weights_in_groups(backend, a_type, b_type, group_size):
    for m, n, k in [*SHAPES, (2, 33, 1100), (20, 33, 1100)]:
        a, b = factors(m, n, k, a_type, b_type)
        groups = (-(-k // group_size), n)
        zero_point = None if dtypes.is_signed(b_type) else random(groups, "uint8", dtypes.limits(b_type)[1])
        scale = beside_unmapped_page(scales(groups, 0.01), "end")
        weights = Quantized(b, scale, zero_point, group_size)
        for right in (
            weights,
            Quantized(place(b, "F"), place(scale, "F"), zero_point, group_size),
            Packed(weights),
        ):
            check_matmul(backend, a, right)
    check_matmul(backend, place(random((2, 3, k), a_type), "padded"), Packed(weights))


@pytest.mark.one_isa
def test_groups_with_one_zero_point(backend):
    a, b = factors(3, 40, 100, "float32", "uint4")
    check_matmul(backend, a, Packed(Quantized(b, scales((4, 40)), 8, 32)), bias=random(40))
    check_matmul(backend, a, Packed(Quantized(b, scales((2, 40)), 8, 64)), bias=random(40))


@pytest.mark.parametrize("b_type", ["int4", "uint4"])
@pytest.mark.parametrize("group_size", [32, 64])
def test_a_one_hot_row_picks_out_the_dequantised_weights_exactly(backend, b_type, group_size):
    b, groups = random((128, 70), b_type), (128 // group_size, 70)
    scale, zero_point = scales(groups), random(groups, "uint8", 15) * (b_type == "uint4")
    weights = Packed(Quantized(b, scale, zero_point if b_type == "uint4" else None, group_size))
    expected = (b.astype(np.float32) - zero_point.repeat(group_size, 0)) * scale.repeat(group_size, 0)
    for rows in (slice(None), *(slice(k, k + 1) for k in range(64, 72))):
        result = backend.call(ng.matmul, np.eye(128, dtype=np.float32)[rows], weights)
        np.testing.assert_array_equal(result, expected[rows])


@pytest.mark.parametrize("narrow", ["int8", "uint8"])
def test_a_quantize_is_quantize_and_then_matmul(backend, narrow):
    weights, bias = Quantized(random((67, 45), "int8"), scales(45)), random(45)
    for a in (random((37, 67)), random((2, 3, 67)), random(67)):
        found = backend.call(ng.quantize, a, narrow, per="row")
        parts = Quantized(*map(backend.to_host, (found.values, found.scale, found.zero_point)))
        expected = oracle.matmul(parts, weights, bias=bias)
        for b in (weights, Packed(weights)):
            check(backend, ng.matmul, expected, a, b, bias=bias, a_quantize=narrow)
    assert backend.call(ng.matmul, random((3, 67), "float16"), weights, a_quantize=narrow).dtype == np.float16


def test_what_a_quantize_refuses():
    a, b = factors(3, 4, 5, "float32", "int8")
    for error, mentions, left, right, terms in [
        (ValueError, ["int4"], a, b, {"a_quantize": "int4"}),
        (TypeError, ["b", "float32"], a, random((5, 4)), {}),
        (TypeError, ["a", "int8"], a.astype(np.int8), b, {}),
        (ValueError, ["a_scale"], a, b, {"a_scale": 2.0}),
    ]:
        with refused(error, "a_quantize", *mentions):
            ng.matmul(left, right, **({"a_quantize": "int8"} | terms))


def test_a_quantize_refuses_an_a_that_brings_a_scale():
    a, b = ng.Quantized(random((3, 8), "float8_e4m3fn"), 0.5), random((8, 5), "int8")
    for weights in (b, ng.Quantized(b, scales((2, 5)), group_size=4)):
        with refused(ValueError, "a_quantize", "dequantize()"):
            ng.matmul(a, weights, a_quantize="int8")
