"""`out` may overlap any input: the result is as if the inputs had been read first."""

import numpy as np
import pytest

import numgemm as ng
from tests.harness import check_binary, check_matmul, check_sum
from tests.operands import array, factors, place, poisoned, random, scales
from tests.specs import Accumulate, Binary

pytestmark = pytest.mark.one_isa


def test_small_examples(backend):
    p = array([[1, 2], [3, 4]], "float32")
    assert check_matmul(backend, p, p, out=poisoned((2, 2), "float32", "F"))[0, 1] == 10
    assert (backend.call(ng.matmul, np.tile(p, (10_000, 1, 1)), np.tile(p, (10_000, 1, 1))) == p @ p).all()
    assert check_matmul(backend, p, p.copy(), out=p).tolist() == [[7, 10], [15, 22]]


@pytest.mark.parametrize("n", [5, 600])
def test_out_is_a_factor(backend, n):
    for choose in (lambda a, b: a, lambda a, b: b, lambda a, b: a.T, lambda a, b: b[::-1]):
        a, b = factors(n, n, n)
        check_matmul(backend, a, b, out=choose(a, b))
    check_matmul(backend, a, a, out=a)
    check_matmul(backend, b.T, b, out=b)


def test_out_shares_one_element_with_a_factor(backend):
    memory = random(2 * 70 * 70 - 1)
    first, second = memory[: 70 * 70].reshape(70, 70), memory[-70 * 70 :].reshape(70, 70)
    check_matmul(backend, first, random((70, 70)), out=second)
    check_matmul(backend, random((70, 70)), second, out=first)


def test_out_holds_a_term_of_the_epilogue(backend):
    a, b = factors(90, 90, 600)
    out = place(scales((90, 90)))
    for bias in (out, out[0], out.T, out[:, :1]):
        check_matmul(backend, a, b, bias=bias, out=out)
    check_matmul(backend, a, b, a_scale=out[:, :1], b_scale=out[0], out=out)
    check_matmul(backend, a, b, post_ops=[Binary("add", out[::-1])], out=out)


def test_accumulating_into_a_factor(backend):
    a, b = factors(90, 90, 90)
    check_matmul(backend, a, b, post_ops=[Accumulate()], out=a)


def test_elementwise_in_place_and_shifted(backend):
    x, y = random(100_003), random(100_003)
    check_binary(backend, "add", x, y, out=x)
    check_binary(backend, "add", x, x, out=x)
    check_binary(backend, "add", x[:-1], y[1:], out=x[1:])
    check_binary(backend, "add", x[1:], y[1:], out=x[:-1])
    check_binary(backend, "add", x[::-1], y, out=x)
    check_binary(backend, "add", x, x[:1], out=x)
    check_sum(backend, [x, y], scales=[1, 0.5], out=x)


def test_out_is_the_same_memory_in_another_type(backend):
    x = random(4000)
    check_binary(backend, "add", x, x, out=x.view(np.int32))
    x = random(4000)
    check_binary(backend, "add", x, x, out=x.view(np.int8)[:4000])


def test_out_holds_a_scale(backend):
    x = scales(5000)
    check_binary(backend, "add", x, random(5000), x_scale=x[:1], out=x)
