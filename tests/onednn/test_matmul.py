import numpy as np
import pytest

import numgemm as ng
from tests.onednn.twin import compare
from tests.operands import factors, random, scales

M, N, K = 37, 53, 71
# Arguments that oneDNN needs spelled out, and that are not numgemm's defaults.
ACTIVATIONS = [
    ng.Eltwise("relu", 0.1),
    ng.Eltwise("elu", 0.7),
    ng.Eltwise("linear", 3, -1),
    ng.Eltwise("clip", -1, 2),
    ng.Eltwise("pow", 0.5, 3),
    ng.Eltwise("soft_relu", 2),
    ng.Eltwise("swish", 1.7),
    ng.Eltwise("hardsigmoid", 0.2, 0.4),
    ng.Eltwise("hardswish", 0.2, 0.4),
    *map(ng.Eltwise, "logistic mish gelu_erf gelu_tanh round abs square sqrt exp log tanh".split()),
]


def bytes_to_multiply(a_type="uint8"):
    """Weights of 7 bits, since oneDNN's pair sums saturate without VNNI."""
    return random((M, K), a_type), random((K, N), "int8", limit=63)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 1), (1, 1)),
        ((1, 300), (300, 129)),
        ((129, 300), (300, 1)),
        ((200, 700), (700, 150)),
        ((50, 4, 4), (50, 4, 4)),
        ((3, 1, M, K), (1, 2, K, N)),
    ],
    ids=str,
)
@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_shapes(a_shape, b_shape, transposed):
    a, b = (
        random(shape).swapaxes(-1, -2).copy().swapaxes(-1, -2) if name == transposed else random(shape)
        for name, shape in (("a", a_shape), ("b", b_shape))
    )
    compare("matmul", a, b, shape=np.matmul(a, b).shape)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_floats(dtype):
    compare("matmul", *factors(M, N, K, dtype), shape=(M, N), dtype=dtype)


@pytest.mark.parametrize("shape", [(1, 1), (1, N), (M, 1), (M, N)], ids=str)
def test_bias(shape):
    compare("matmul", *factors(M, N, K), shape=(M, N), bias=random(shape))


@pytest.mark.parametrize("a_type", ["uint8", "int8"])
@pytest.mark.parametrize(
    "zero_points", [{}, {"a_zero_point": 9, "b_zero_point": -4}], ids=["plain", "shifted"]
)
def test_exact_products(a_type, zero_points):
    compare("matmul", *bytes_to_multiply(a_type), shape=(M, N), dtype="int32", exact=True, **zero_points)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
def test_a_quantised_layer(dtype):
    compare(
        "matmul",
        *bytes_to_multiply(),
        shape=(M, N),
        dtype=dtype,
        a_scale=0.02,
        a_zero_point=128,
        b_scale=scales((1, N), 0.002),
        bias=random((1, N)),
        post_ops=[ng.Eltwise("gelu_erf")],
        out_scale=0.03,
        out_zero_point=None if dtype == "float32" else 11,
    )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.name)
def test_activations(activation):
    # Eighths multiply and add exactly, so both libraries start from the same values, ties included.
    a, b = (random(shape, "int8", limit=8).astype(np.float32) / 8 for shape in [(M, 16), (16, N)])
    if activation.name in ("sqrt", "log"):
        a, b = abs(a) + 0.125, abs(b) + 0.125
    compare("matmul", a, b, shape=(M, N), post_ops=[activation])


def test_a_chain_of_every_kind():
    chain = [
        ng.Accumulate(0.5),
        ng.Binary("mul", random((1, N))),
        ng.Prelu(random((1, N))),
        ng.Binary("sub", random((M, N))),
        ng.Eltwise("linear", 0.5, 1),
        ng.Binary("max", random((M, 1))),
    ]
    compare("matmul", *factors(M, N, K), shape=(M, N), old=random((M, N)), post_ops=chain)


def test_accumulating_into_bytes_with_a_zero_point():
    options = {"a_scale": 0.001, "post_ops": [ng.Accumulate(0.37, 5)]}
    compare("matmul", *bytes_to_multiply(), shape=(M, N), old=random((M, N), "int8"), **options)
