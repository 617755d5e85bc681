"""Floats of 8 bits as operands and results, and those of 8 and 4 bits as weights and scales."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import assert_same_bits, check, check_binary, check_matmul, check_sum, refused, tiers
from tests.operands import array, beside_unmapped_page, factors, place, random, scales
from tests.oracle import dtypes
from tests.specs import Accumulate, Packed, Quantized

E4M3, E5M2 = dtypes.FLOAT8S
FLOAT4, E8M0 = dtypes.FLOAT4, dtypes.POWERS_OF_TWO
SHAPES = [(1, 70, 131), (3, 33, 1100), (70, 3, 37), (67, 83, 300), (2, 3, 4)]


@pytest.mark.parametrize(
    ("a_type", "b_type", "result"),
    tiers(
        [],
        [],
        [("bfloat16", E4M3, "bfloat16"), (E4M3, E4M3, "float32"), (E4M3, E5M2, "float32"),
         (E5M2, "float16", "float16"), ("float64", E5M2, "float64"), (E4M3, "int8", "float32"),
         (E5M2, FLOAT4, "float32"), ("int32", E4M3, "float64"), ("float16", FLOAT4, "float16")],
    ),
)  # fmt: skip
def test_products_and_their_types(backend, a_type, b_type, result):
    for m, n, k in SHAPES:
        a, b = factors(m, n, k, a_type, b_type)
        for right in (beside_unmapped_page(b, "end"), place(b, "F"), Packed(b)):
            assert check_matmul(backend, a, right).dtype.name == result


def test_a_token_through_packed_weights(backend):
    a, b = factors(1, 70, 131, "bfloat16", E4M3)
    assert check_matmul(backend, a, Packed(Quantized(b, scales(70)))).dtype == a.dtype


@pytest.mark.parametrize(
    ("b_type", "scale_type", "group_size"),
    tiers(
        [], [], [*itertools.product((E4M3, E5M2, FLOAT4), [E8M0], (None, 32, 128)), (FLOAT4, E4M3, 16),
                 (FLOAT4, "float64", 7), ("int4", E5M2, 32), ("int8", E8M0, 64), (E4M3, "bfloat16", 32)],
    ),
)  # fmt: skip
def test_weights_with_scales_of_any_float_type(backend, b_type, scale_type, group_size):
    for m, n, k in SHAPES:
        a, b = factors(m, n, k, "float32", b_type)
        scale = array(scales((-(-k // (group_size or k)), n), 0.1), scale_type)
        weights = Quantized(b, beside_unmapped_page(scale, "end"), None, group_size)
        for right in (weights, Packed(weights)):
            check_matmul(backend, a, right)


@pytest.mark.parametrize("dtype", tiers([], [E4M3], [E5M2]))
def test_a_whole_layer_saturates(backend, dtype):
    a, b = (
        Quantized(x, scale) for x, scale in zip(factors(9, 70, 33, dtype), (scales((9, 1)), 2.0), strict=True)
    )
    terms = {"bias": random(70, dtype), "out_scale": 10 / dtypes.largest(dtype), "post_ops": [Accumulate()]}
    y = check_matmul(backend, a, b, out=random((9, 70), dtype), **terms).astype(np.float32)
    assert y.max() == -y.min() == dtypes.largest(dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", dtypes.FLOAT8S)
def test_results_of_a_product_for_matrix_instructions(backend, dtype):
    check_matmul(backend, *factors(300, 520, 256, "bfloat16"), out_dtype=dtype)


@pytest.mark.exhaustive
def test_both_factors_decoded(backend):
    for m, n, k in SHAPES:
        a, b = factors(m, n, k, "uint8", E4M3)
        left, right = Quantized(a, 0.5, 7), Quantized(b, scales(n), offset=random(n))
        check_matmul(backend, left, right)
        check_matmul(backend, left, Packed(right))
        check_matmul(backend, Quantized(random((m, k), E5M2), 0.5), Packed(Quantized(b, 2.0, None, 32, 0.25)))


@pytest.mark.one_isa
def test_elementwise_types(backend):
    x, y, half = random(70, E4M3), random(70, E5M2), random(70, "float16")
    assert check_binary(backend, "mul", x, x).dtype == np.float32
    assert check_binary(backend, "mul", x, 300.0).dtype == x.dtype
    assert check_sum(backend, [x, y, half]).dtype == np.float16


@pytest.mark.parametrize("dtype", tiers([], [E4M3], [E5M2]))
def test_top_k_ranks_nan_last(backend, dtype):
    a, b = array([[1], [-1]], "float32"), array([[2, np.nan, 1e6, -1e6, 0, 3]], "float32")
    values, columns = backend.call(ng.top_k, a, b, 6, out_dtype=dtype)
    assert columns.tolist() == [[2, 5, 0, 4, 3, 1], [3, 4, 0, 5, 2, 1]]
    top = dtypes.largest(dtype)
    np.testing.assert_array_equal(values[0].astype(np.float32), [top, 3, 2, 0, -top, np.nan])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", dtypes.FLOAT8S)
def test_functions_over_rows(backend, dtype):
    x = random((5, 70), dtype)
    for name in ("softmax", "layer_norm", "rms_norm"):
        assert check(backend, getattr(ng, name), getattr(oracle, name)(x), x).dtype == x.dtype
    for q_type, m in itertools.product((dtype, "bfloat16"), (1, 40)):
        q, k, v = random((2, m, 24), q_type), random((2, 70, 24), dtype), random((2, 70, 20), dtype)
        mask = random((m, 70), dtype)
        check(backend, ng.attention, oracle.attention(q, k, v, mask=mask), q, k, v, mask=mask)


@pytest.mark.parametrize("dtype", tiers([], [E4M3], [E5M2]))
def test_fuse_has_numpys_types_and_a_store_that_saturates(backend, dtype):
    def function(x):
        return (x * x) * (x * x) * x, np.clip(x, -1, 1), np.where(x > 0, x, 0.0)

    x, top = array(random((3, 70)) * 8, dtype), dtypes.largest(dtype)
    with np.errstate(all="ignore"):
        types = [y.dtype for y in function(x)] if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else None
    found, expected = backend.call(ng.fuse(function), x), function(x.astype(np.float32))
    assert found[0].dtype == x.dtype and types in (None, [y.dtype for y in found])
    assert_same_bits(found[0], np.clip(expected[0], -top, top).astype(x.dtype))
    np.testing.assert_array_equal(found[1:], expected[1:])


@pytest.mark.parametrize("dtype", tiers([], [E4M3], [E5M2]))
def test_pytorch_and_dlpack(dtype):
    torch = pytest.importorskip("torch")
    x = random(70, dtype)
    tensor = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, dtype))
    expected = ng.binary("mul", x, 300.0)

    class OnlyDlpack:
        __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    assert_same_bits(ng.binary("mul", OnlyDlpack(), 300.0), expected)
    for result in (ng.binary("mul", tensor, 300.0), ng.pack(tensor[None]).unpack()):
        assert result.dtype == tensor.dtype
    assert_same_bits(ng.binary("mul", tensor, 300.0).view(torch.uint8).numpy().view(x.dtype), expected)
    halves = torch.full((1,), 0.5).to(torch.float8_e8m0fnu)
    assert (ng.Quantized(tensor, halves).dequantize() == tensor.float() / 2).all()


def test_dask_scales_the_sum_of_its_chunks_by_powers_of_two():
    lazy = pytest.importorskip("dask.array").from_array
    (a, b), scale = factors(5, 6, 8, "float32", E4M3), array(scales(6), E8M0)
    oracle.matmul(a, b, b_scale=scale).check(ng.matmul(lazy(a, 4), lazy(b, 4), b_scale=scale).compute())


def test_types_that_have_one_use():
    x, nibbles, powers = random((4, 4)), random((4, 4), FLOAT4), array(scales((4, 4)), E8M0)
    for call, mentions in [
        (lambda: ng.matmul(nibbles, x), [FLOAT4]),
        (lambda: ng.matmul(random((4, 4), "int8"), nibbles), [FLOAT4]),
        (lambda: ng.matmul(x, x, out_dtype=FLOAT4), [FLOAT4, "weights"]),
        (lambda: ng.matmul(x, x, b_scale=nibbles[0]), [FLOAT4, "weights"]),
        (lambda: ng.binary("add", x, nibbles), [FLOAT4, "weights"]),
        (lambda: ng.softmax(nibbles), [FLOAT4]),
        (lambda: ng.matmul(x, powers), [E8M0, "scales"]),
        (lambda: ng.matmul(x, x, bias=powers), [E8M0, "scales"]),
        (lambda: ng.matmul(x, x, out_dtype=E8M0), [E8M0, "scales"]),
        (lambda: ng.pack(powers), [E8M0, "scales"]),
        (lambda: ng.quantize(x, E8M0, per="row"), [E8M0]),
        (lambda: ng.Quantized(powers, 1.0), [E8M0]),
        (lambda: ng.Quantized(random((4, 4), E4M3), 1.0, 3), ["zero_point", E4M3]),
        (lambda: ng.matmul(x, random((4, 4), E4M3), a_quantize="int8"), ["a_quantize", E4M3]),
    ]:
        with refused(TypeError, *mentions):
            call()
