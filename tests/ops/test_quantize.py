"""`quantize` and `Quantized`."""

import dataclasses
import itertools

import numpy as np
import pytest

import numgemm as ng
from tests import oracle, specs
from tests.harness import refused, tiers, untouched
from tests.operands import array, place, random, scales
from tests.oracle import dtypes

TARGETS = ("int8", "uint8", "int4", "uint4")


def check_quantize(backend, x, dtype, per, group_size=None):
    with untouched([x]):
        result = backend.call(ng.quantize, x, dtype, per=per, group_size=group_size)
    values, scale, zero_point = (backend.to_host(y) for y in (result.values, result.scale, result.zero_point))
    assert (result.shape, result.dtype, result.group_size) == (x.shape, dtypes.dtype(dtype), group_size)
    expected_scale, least = oracle.quantization(x, dtype, per, group_size)
    expected_scale.check(scale)
    if dtypes.is_signed(dtype):
        assert zero_point is None
    else:
        oracle.quantized_values(-least, "uint8", scale).check(zero_point)
    oracle.quantized_values(x, dtype, scale, zero_point, group_size).check(values)
    return specs.Quantized(values, scale, zero_point, group_size)


@pytest.mark.parametrize("dtype", tiers(["uint8"], TARGETS))
@pytest.mark.parametrize("per", ["tensor", "row", "column"])
def test_scales_zero_points_and_values(backend, dtype, per):
    for shape in [(1, 1), (37, 45), (3, 5, 70), (300, 1031), (2, 100_003), (50_001, 3), (0, 4), (4, 0)]:
        check_quantize(backend, random(shape) * 3 + 1, dtype, per)
    for layout in ("F", "stepped", "reversed"):
        check_quantize(backend, place(random((37, 45)), layout), dtype, per)


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", TARGETS)
def test_groups(backend, dtype):
    for k, group_size in [(64, 32), (70, 32), (5, 1), (5, 128)]:
        check_quantize(backend, random((k, 45)), dtype, "column", group_size)


@pytest.mark.parametrize("dtype", tiers([], ["float8_e4m3fn"], ["float8_e5m2", "float4_e2m1fn"]))
def test_narrow_floats(backend, dtype):
    x = random((70, 45))
    x[:, 0], x[3, 1] = 0, np.nan
    check_quantize(backend, x, dtype, "row")
    q = check_quantize(backend, x, dtype, "column", 32)
    oracle.dequantize(q).check(backend.call(lambda x, device=None: x.dequantize(), q))


@pytest.mark.parametrize("source", tiers([], ["bfloat16", "float64"], ["float16", "int16", "float8_e5m2"]))
def test_other_source_types(backend, source):
    check_quantize(backend, random((37, 45), source), "int8", "row")


@pytest.mark.parametrize("dtype", tiers(["uint8"], ["int8"]))
def test_special_slices(backend, dtype):
    x = random((9, 70))
    x[0], x[1], x[2], x[3] = 0, abs(x[1]), -abs(x[2]), np.sign(x[3]) * np.float32(3e38)
    x[4, 69], x[5, 0], x[6, 33] = np.nan, np.inf, -np.inf
    for source, per in [(x, "row"), (x.T.copy(), "column")]:
        scale = check_quantize(backend, source, dtype, per).scale.ravel()
        assert scale[0] == 1 and np.isnan(scale[4:7]).all() and np.isfinite(scale[[1, 2, 3, 7, 8]]).all()


@pytest.mark.one_isa
def test_values_round_half_to_even(backend):
    x = array([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -127]], "float32")
    assert check_quantize(backend, x, "int8", "tensor").values.tolist() == [[127, 0, 2, 2, 0, -2, -127]]


@pytest.mark.one_isa
def test_dequantize(backend):
    for dtype, (shape, group_size) in itertools.product(("uint8", "uint4"), [((70, 1), None), ((3, 45), 32)]):
        q = specs.Quantized(random((70, 45), dtype), scales(shape), random(shape, "uint8", 15), group_size)
        oracle.dequantize(q).check(backend.call(lambda x, device=None: x.dequantize(), q))


MAGNITUDES = np.array([1e-300, 1e-60, 1e-38, 1, 0, 1e39, 1e60, 1e300])


def assert_rows_are_close(found, expected):
    assert (abs(found - expected) <= 0.03 * abs(expected).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("dtype", tiers([], ["uint8"], slow=["int8"]))
def test_float64_beyond_the_range_of_float32(backend, dtype):
    x = random((8, 64), "float64") * MAGNITUDES[:, None]
    for rows, scale_type in [(x, np.float64), (x[3:6], np.float32)]:
        q = backend.call(ng.quantize, rows, dtype, per="row")
        values, scale, zero_point = (backend.to_host(y) for y in (q.values, q.scale, q.zero_point))
        assert scale.dtype == scale_type
        assert_rows_are_close(
            (values.astype(float) - (0 if zero_point is None else zero_point)) * scale, rows
        )
    with refused(ValueError, "x", "float32", "rescale"):
        backend.call(ng.quantize, x.T, dtype, per="column", group_size=32)


@pytest.mark.parametrize(("dtype", "group_size"), tiers([], [("int8", None)], slow=[("uint8", 32)]))
def test_a_quantize_beyond_the_range_of_float32(backend, dtype, group_size):
    x, w = random((8, 64), "float64") * MAGNITUDES[:, None], random((64, 20), "int8")
    found = backend.call(ng.matmul, x, specs.Quantized(w, 0.5, None, group_size), a_quantize=dtype)
    assert_rows_are_close(found, x @ w * 0.5)
    small = specs.Quantized(w, 1e-30, None, group_size)
    found = backend.call(ng.matmul, x[6:7], small, a_quantize=dtype, out_dtype="float32")
    assert_rows_are_close(found, x[6:7] @ w * 1e-30)


def test_a_quantized_product_is_close_to_the_float_one():
    x, w = random((20, 256)), random((256, 30))
    y = ng.matmul(ng.quantize(x, "uint8", per="row"), ng.pack(ng.quantize(w, per="column")))
    assert np.linalg.norm(y - x @ w) < 0.02 * np.linalg.norm(x @ w)


def test_quantized_is_frozen_and_no_tuple():
    q = ng.Quantized(random((2, 3), "int8"), 0.5)
    assert not isinstance(q, tuple)
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = 1.0
