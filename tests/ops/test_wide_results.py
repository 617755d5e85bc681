"""Nothing is lost on the way to a result that could hold it: no sum wraps, and no float32 rounds."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests.harness import check_binary, check_matmul, check_sum, tiers
from tests.operands import array, factors, full, random
from tests.oracle import dtypes
from tests.specs import Accumulate, Binary, Packed, Quantized

pytestmark = pytest.mark.one_isa

TOP = 2**32 - 1


def dot(backend, x, y, **keywords):
    """The one element of a product that the oracle has checked too."""
    return check_matmul(backend, x[None], y[:, None], **keywords).item()


@pytest.mark.parametrize(
    ("keywords", "right"),
    [
        ({"out_dtype": "int64"}, 3221028867),
        ({"out_dtype": "uint32"}, 3221028867),
        ({"out_dtype": "float32"}, 3221028864),
        ({"out_dtype": "int16"}, 32767),
        ({"a_scale": 0.5}, 1610514433.5),
        ({"a_scale": 0.25, "out_dtype": "int32"}, 805257217),
        ({"post_ops": ["relu"]}, 3221028867),
        ({}, 3221028867 - 2**32),
    ],
    ids=str,
)
def test_only_a_result_of_the_accumulators_type_wraps(backend, keywords, right):
    x = full(3, 32767, "int16")
    assert dot(backend, x, x, **keywords) == right


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(
        one_isa=[("int16", "int16"), ("int32", "uint8")],
        exhaustive=itertools.product(dtypes.INTEGERS[:6], dtypes.INTEGERS[2:6]),
    ),
)
def test_wide_sums_on_every_route(backend, a_type, b_type):
    for m, n, k in [(1, 70, 600), (3, 2, 600), (37, 45, 67)]:
        a, b = factors(m, n, k, a_type, b_type)
        check_matmul(backend, a, b, out_dtype="int64")
        check_matmul(backend, a, Packed(b), out_dtype="int64")


def test_a_sum_widens_at_the_k_that_needs_it(backend):
    for k in (511, 512):
        assert dot(backend, full(k, -32768, "int16"), full(k, -128, "int8"), out_dtype="int64") == k * 2**22


def test_zero_points_make_unsigned_sums_negative(backend):
    zeros, top = full(3, 0, "uint16"), full(3, 65535, "uint16")
    assert dot(backend, zeros, top, a_zero_point=65535, out_dtype="int64") == -3 * 65535**2
    assert dot(backend, zeros, top, a_zero_point=1, out_dtype="uint8") == 0
    assert dot(backend, zeros, full(3, 1, "uint8"), a_zero_point=1, out_dtype="int64") == -3
    a, b = factors(9, 20, 30, "uint16")
    weights = Quantized(b, 0.5, random(20, "uint16"))
    for right in (weights, Packed(weights)):
        assert check_matmul(backend, Quantized(a, 2.0, 40_000), right).min() < 0


def test_uint32_sums_fill_64_bits_on_both_sides_of_zero(backend):
    top = full(1, TOP, "uint32")
    assert dot(backend, top, top, out_dtype="uint64") == TOP**2
    assert dot(backend, top, top, out_dtype="int64") == 2**63 - 1
    a, b = array([[TOP], [0], [2**30 + 1]], "uint32"), full((1, 9), TOP, "uint32")
    true = [TOP * (x - 2**30) for x in (TOP, 0, 2**30 + 1)]
    for right in (b, Packed(b)):
        result = check_matmul(backend, a, right, a_zero_point=2**30, out_dtype="uint64")
        assert result[:, 0].tolist() == [true[0], 0, true[2]]
    result = check_matmul(backend, a, b, a_zero_point=2**30, a_scale=1.0)
    assert result[:, 0].tolist() == list(map(float, true))


def test_gemm_keeps_wide_sums_and_an_old_float64(backend):
    x, c = full(3, 32767, "int16"), full(1, 1, "int64")
    assert backend.call(ng.gemm, "N", "N", 1, 1, 3, x, 3, x, 1, c, 1, beta=1).item() == 3221028868
    x, c = full(1, 0, "float32"), full(1, 1e9 + 0.25, "float64")
    assert backend.call(ng.gemm, "N", "N", 1, 1, 1, x, 1, x, 1, c, 1, beta=1).item() == 1e9 + 0.25


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_64_bit_result_has_a_float64_epilogue(backend, dtype):
    zero, one = full(1, 0, dtype), full(1, 1, dtype)
    out = full((1, 1), 1e9 + 0.25, "float64")
    assert dot(backend, zero, zero, post_ops=[Accumulate()], out=out) == 1e9 + 0.25
    assert dot(backend, one, one, a_scale=1e9 + 1, out_dtype="int64") == 10**9 + 1


def test_a_float32_sum_stays_float32(backend):
    assert dot(backend, array([1, 2**-30], "float32"), full(2, 1, "float32"), out_dtype="float64") == 1


def test_binary_and_sum_use_float64_for_a_64_bit_result(backend):
    big, one = full(1, 2**30, "float32"), full(1, 1, "float32")
    assert check_binary(backend, "add", big, one, out_dtype="float64") == 2**30 + 1
    assert (
        check_binary(backend, "add", big, one, post_ops=[Binary("add", 2)], out_dtype="uint64") == 2**30 + 3
    )
    assert check_binary(backend, "div", full(1, 1, "int8"), 3, out_dtype="float64") == 1 / 3
    assert check_sum(backend, [big, *[one] * 17], out_dtype="int64") == 2**30 + 17


@pytest.mark.parametrize(
    ("dtype", "value", "keywords", "right"),
    [
        ("uint64", 2, {"bias": -5}, 0),
        ("uint64", 2, {"bias": -5, "out_dtype": "float64"}, -3),
        ("uint64", 2**64 - 1, {"bias": 1, "out_zero_point": -3}, 2**64 - 3),
        ("uint64", 2**64 - 1, {"bias": array([2**64 - 1], "uint64"), "out_dtype": "float32"}, 2**65),
        ("int64", 2**63 - 1, {"bias": 1}, 2**63 - 1),
        ("int64", -(2**63), {"bias": -1}, -(2**63)),
        ("int64", -(2**63), {"bias": -(2**63), "out_dtype": "bool"}, True),
        ("int8", -1, {"bias": array([2**63 + 1], "uint64")}, 2**31 - 1),
        ("int8", -1, {"out_zero_point": 2**64 - 1, "out_dtype": "uint64"}, 2**64 - 2),
    ],
    ids=str,
)
def test_terms_never_wrap(backend, dtype, value, keywords, right):
    assert dot(backend, full(1, value, dtype), full(1, 1, dtype), **keywords) == right


@pytest.mark.parametrize("out_type", ["int64", "uint64"])
def test_accumulating_near_the_limits(backend, out_type):
    def edges(dtype):
        low, high = dtypes.limits(dtype)
        return array([low, low + 1, 0, 1, high // 2, high // 2 + 1, high - 1, high], dtype)

    a, one, bias = edges("int64").reshape(-1, 1, 1), full((1, 8), 1, "int64"), edges("uint64")
    for zero_point in (-(2**63), 7, 2**64 - 1):
        out = np.broadcast_to(edges(out_type)[:, None], (8, 8, 8)).copy()
        check_matmul(backend, a.repeat(8, 1), one, bias=bias, post_ops=[Accumulate(1, zero_point)], out=out)
