"""A small call of every primitive, held to NumPy. Each takes a back end."""

import functools

import numpy as np

import numgemm as ng
from tests import oracle, specs
from tests.harness import (
    check,
    check_attention,
    check_binary,
    check_conv,
    check_indexed,
    check_matmul,
    check_sum,
)
from tests.operands import attention_operands, factors, in_groups, random


def batched_product(backend):
    """Its groups run at once, and each needs local memory of its own."""
    check_matmul(backend, random((12, 70, 200)), random((12, 200, 70)))


def long_product(backend):
    """A GPU shares K among groups, through scratch."""
    check_matmul(backend, *factors(8, 8, 2**14), bias=random(8), post_ops=["gelu"])


def byte_product(backend):
    a, b = factors(40, 50, 70, "uint8", "int8")
    check_matmul(backend, a, specs.Packed(b), a_zero_point=3)


def packed_groups(backend):
    check_matmul(backend, random((1, 256)), specs.Packed(in_groups(random((256, 40), "uint4"), 32)))


def convolutions(backend):
    for groups in (1, 8):
        check_conv(backend, random((2, 9, 9, 8)), random((3, 3, 8 // groups, 40)), padding=1, groups=groups)


def indexed_products(backend):
    """One group sorts the first, and several the second."""
    for rows in (5, 3000):
        check_indexed(backend, random((rows, 20)), random((4, 20, 30)), random(rows, "uint8") % 4)


def binary_and_sum(backend):
    x, y = random((2, 30, 70))
    check_binary(backend, "mul", x, y[::-1], post_ops=["relu"])
    check_sum(backend, [x, y, x], scales=[2.0, 3.0, 0.5])


def softmax_and_norms(backend):
    x = random((20, 700))
    for name in ("softmax", "layer_norm", "rms_norm"):
        check(backend, getattr(ng, name), getattr(oracle, name)(x), x)


def attention(backend):
    check_attention(backend, *attention_operands(4, 2, 33, 300, 32, 32), causal=True)


def top_k(backend):
    a, b = factors(9, 3000, 16)
    oracle.check_best(oracle.matmul(a, b), 5, True, *backend.call(ng.top_k, a, b, 5))


def einsum(backend):
    a, b = random((4, 5, 6), "int8"), random((6, 4, 7), "int8")
    expected = np.einsum("abk,kac->cb", a.astype(int), b.astype(int))
    np.testing.assert_array_equal(backend.call(functools.partial(ng.einsum, "abk,kac->cb"), a, b), expected)


def gemm(backend):
    a, b, c = random((3, 36))
    expected = a.reshape(6, 6) @ b.reshape(6, 6)
    backend.call(ng.gemm, "N", "N", 6, 6, 6, a, 6, b, 6, c, 6)
    np.testing.assert_allclose(c.reshape(6, 6), expected, atol=1e-5)


def fuse(backend):
    def centred(x, y):
        return x * y - x.max(axis=-1, keepdims=True)

    x, y = random((2, 9, 300))
    np.testing.assert_allclose(backend.call(ng.fuse(centred), x, y), centred(x, y), atol=1e-5)


def quantize_and_take(backend):
    w = random((64, 9))
    rows = backend.call(lambda w: ng.pack(ng.quantize(w, per="column")).take([3, -1]), w)
    assert (abs(rows - w.T[[3, -1]]) <= 0.51 / 127 * abs(w.T[[3, -1]]).max(1, keepdims=True)).all()


def reorder(backend):
    x = random((2, 16, 3, 3))
    blocked = backend.call(lambda x: ng.reorder(x, "nChw8c").data, x)
    np.testing.assert_array_equal(blocked.ravel(), x.reshape(2, 2, 8, 9).swapaxes(2, 3).ravel())


SAMPLE = [
    *(batched_product, long_product, byte_product, packed_groups, binary_and_sum, softmax_and_norms),
    *(attention, top_k, einsum, gemm, fuse, quantize_and_take, reorder, convolutions, indexed_products),
]
