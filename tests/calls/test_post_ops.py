"""Chains of post-ops in the epilogue of a product."""

import numpy as np
import pytest

import numgemm as ng
from numgemm.core import cache
from tests.harness import check_matmul, tiers
from tests.operands import LAYOUTS, array, factors, place, poisoned, random
from tests.oracle.post_ops import ACTIVATIONS, BINARY_OPS
from tests.specs import Accumulate, Binary, Eltwise, Packed, Prelu


def test_the_epilogue_runs_once_on_every_route(backend):
    for m, n, k in [
        (2, 3, 4),
        (1, 131, 700),
        (5, 131, 700),
        (131, 2, 700),
        (67, 83, 2311),
        (67, 83, 1),
        (2, 2, 0),
    ]:
        a, b = factors(m, n, k)
        for right in (b, place(b, "F"), Packed(b)):
            post_ops = [Eltwise("relu", 0.25), Accumulate(0.5), Binary("mul", random((m, 1)))]
            check_matmul(backend, a, right, bias=random(n), post_ops=post_ops, out=place(random((m, n))))


@pytest.mark.one_isa
def test_post_op_operands_and_out_in_any_layout(backend):
    a, b = random((2, 37, 20)), random((2, 20, 45))
    for layout in LAYOUTS:
        for shape in [(45,), (37, 1), (2, 1, 1), (2, 37, 45)]:
            post_ops = [Eltwise("relu", 0.25), Accumulate(0.5), Binary("mul", place(random(shape), layout))]
            out = place(random((2, 37, 45)), layout)
            check_matmul(backend, a, b, bias=random(45), post_ops=post_ops, out=out)


def test_an_empty_sum_still_gets_its_bias(backend):
    for m, n in [(2, 2), (70, 90)]:
        assert (check_matmul(backend, *factors(m, n, 0), bias=5) == 5).all()


@pytest.mark.parametrize("name", tiers([], ["gelu_tanh"], ACTIVATIONS))
def test_each_activation_in_a_product(backend, name):
    check_matmul(backend, *factors(37, 45, 9), post_ops=[Eltwise(name, scale=1.5)])


@pytest.mark.parametrize("op", tiers([], ["min", "gt"], BINARY_OPS))
def test_each_binary_op_in_a_product(backend, op):
    check_matmul(backend, *factors(37, 45, 9), post_ops=[Binary(op, random(45, "float16"))])


@pytest.mark.one_isa
def test_prelu_and_scalar_operands(backend):
    post_ops = [Prelu(random(45)), Binary("sub", 2), Prelu(0.5), Binary("div", np.float32(3))]
    check_matmul(backend, *factors(37, 45, 9), post_ops=post_ops)


@pytest.mark.one_isa
def test_thirty_two_post_ops_keep_their_order(backend):
    post_ops = [op for i in range(16) for op in (Eltwise("linear", 0.9, i / 8), Binary("sub", random(45)))]
    check_matmul(backend, *factors(37, 45, 9), post_ops=post_ops)


@pytest.mark.one_isa
def test_accumulate_at_scale_zero_ignores_out(backend):
    out = check_matmul(
        backend, *factors(37, 45, 9), post_ops=[Accumulate(0)], out=poisoned((37, 45), "float32")
    )
    assert np.isfinite(out).all()


@pytest.mark.one_isa
def test_accumulate_twice_reads_the_old_out_both_times(backend):
    post_ops = [Accumulate(0.5, 3), "abs", Accumulate(-1.0)]
    check_matmul(backend, *factors(37, 45, 9), post_ops=post_ops, out=random((37, 45), "int8"))


@pytest.mark.one_isa
def test_wide_integers_get_a_float64_epilogue(backend):
    a, b = array([[2**20 + 1]], "int32"), array([[1025]], "int32")
    assert check_matmul(backend, a, b, post_ops=["abs"]).item() == (2**20 + 1) * 1025


@pytest.mark.one_isa
def test_new_numbers_compile_nothing(backend):
    a, b = factors(37, 45, 9)

    def multiply(x):
        post_ops = [Eltwise("elu", x, scale=x), Binary("add", x), Accumulate(x, int(x))]
        check_matmul(
            backend, a, b, a_scale=x, bias=x, post_ops=post_ops, out_scale=x + 9, out=random((37, 45))
        )

    multiply(0.5)
    builds = cache.builds
    for x in (0.0, 1.0, -3.0, 1e-3, 2):
        multiply(x)
    assert cache.builds == builds


def test_post_ops_are_values():
    assert ng.Eltwise("relu", 0.5) == ng.Eltwise("relu", alpha=0.5) != ng.Eltwise("relu")
    with pytest.raises(AttributeError):
        ng.Accumulate().scale = 2
