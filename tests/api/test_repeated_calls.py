"""A call like an earlier one skips validation. Whatever differs from that one must still count."""

import pickle

import numpy as np
import pytest

import numgemm as ng
from numgemm.api import functions as api
from numgemm.ops import binary as pairwise
from numgemm.ops import matmul as gathering
from numgemm.ops import sum as summing
from tests import backends, oracle
from tests.harness import check_binary, check_matmul, check_sum, refused
from tests.operands import factors, random, scales
from tests.specs import Accumulate, Binary, Packed, Quantized

pytestmark = pytest.mark.one_isa


def test_repeats_leave_out_the_full_path(monkeypatch):
    (a, b), x = factors(5, 7, 9, "uint8", "int8"), random((5, 7))
    weights, floats = ng.pack(ng.Quantized(b, scales(7))), factors(5, 7, 9)
    plan = ng.MatmulPlan(*(ng.TensorDesc(y.shape, y.dtype) for y in (*floats, x)))
    calls = [
        lambda: ng.matmul(a, b),
        lambda: ng.matmul(ng.Quantized(a, scales((5, 1)), random((5, 1), "uint8")), weights),
        lambda: ng.binary("add", x, x, out=x),
        lambda: ng.sum([x, x + 1, x], [1.0, 2.0, 3.0]),
        lambda: plan(*floats, out=x),
    ]
    for call in calls * 2:
        call()
    for module, name in [(gathering, "gather_parts"), (pairwise, "run"), (summing, "run")]:
        monkeypatch.setattr(module, name, lambda *arguments: pytest.fail("the call was validated again"))
    for call in calls:
        assert call().shape == (5, 7)


def test_one_array_twice_and_then_two_arrays(backend):
    x, y = factors(130, 130, 130)
    for left, right in [(x, x), (x, y), (y, y), (y, x)]:
        check_matmul(backend, left, right)
        check_matmul(backend, left.T, right)
        check_binary(backend, "sub", left, right)
        check_sum(backend, [left, right, left], scales=[1.0, 2.0, 4.0])


def test_out_comes_to_overlap_and_ceases_to(backend):
    memory = random(3 * 90 * 90)
    first, shifted, apart = (memory[i : i + 90 * 90].reshape(90, 90) for i in (0, 91, 2 * 90 * 90))
    for out in (apart, shifted, first, apart, first, shifted):
        check_binary(backend, "sub", first, random((90, 90)), out=out)
        check_matmul(backend, first, random((90, 90)), out=out)
        check_matmul(backend, *factors(90, 90, 90), post_ops=[Accumulate()], out=out)
        check_matmul(backend, *factors(90, 90, 90), post_ops=[Binary("add", first)], out=out)


def test_each_packed_matrix_has_its_own_scales_and_column_sums():
    a = random((5, 9), "uint8")
    weights = [Packed(Quantized(random((9, 7), "int8"), scales(7))) for _ in range(2)]
    for spec, packed in list(zip(weights, backends.realize(weights), strict=True)) * 3:
        left = Quantized(a, scales((5, 1)), random((5, 1), "uint8"))
        oracle.matmul(left, spec).check(ng.matmul(backends.realize(left), packed))


def test_numbers_that_are_equal_but_not_the_same():
    x = np.ones(3, np.uint8)
    assert [ng.binary("sub", x, y).dtype.name for y in (1, 1.0, np.float32(1))] == [
        "uint8",
        "float64",
        "float32",
    ]
    assert [ng.binary("div", x, y)[0] for y in (0.0, -0.0)] == [np.inf, -np.inf]


def test_arrays_that_are_passed_by_value():
    scale = np.array(1, np.float32)
    for value in (2, 3):
        scale[...] = value
        assert ng.binary("add", np.ones(1, np.float32), 0.0, x_scale=scale) == value


def test_checks_of_values_and_flags_are_repeated():
    (a, b), zero_point = factors(5, 7, 9, "float32", "int8"), np.zeros(7, np.int32)
    for _ in range(2):
        ng.matmul(a, b, b_zero_point=zero_point)
    zero_point[3] = 128
    with refused(ValueError, "b_zero_point", 128):
        ng.matmul(a, b, b_zero_point=zero_point)
    x, out = random(5), random(5)
    ng.binary("add", x, x, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ng.binary("add", x, x, out=out)


def test_a_plain_product_looks_at_all_of_each_array():
    (a, b), out = factors(6, 6, 6), random((6, 6))
    for _ in range(2):
        ng.matmul(a, b, out=out)
    with refused(TypeError, "masked", out=out):
        ng.matmul(a, np.ma.array(b), out=out)
    for other in (a.view(np.int32) >> 24, a.astype(">f4"), a.T, a[None][0, ::-1]):
        oracle.matmul(other.astype(other.dtype.name), b).check(ng.matmul(other, b))
    out.flags.writeable = False
    with refused(ValueError, "read-only"):
        ng.matmul(a, b, out=out)


def test_a_plain_product_repeats_for_unpickled_and_adjacent_arrays():
    stack, b = random((2, 7, 7)), random((7, 7))
    expected = ng.matmul(stack[0], b, out=stack[1]).copy()
    for a in (stack[0], pickle.loads(pickle.dumps(stack[0]))):
        stack[1] = np.nan
        np.testing.assert_array_equal(api._products.repeat_plain(stack[1], a, b), expected)
    shifted = stack.reshape(-1)[48:97].reshape(7, 7)
    assert api._products.repeat_plain(shifted, stack[0], b) is None


def test_a_plain_product_sees_an_overlap_behind_a_reversed_view(backend):
    memory, b = random((400, 70)), random((70, 70))
    for first in (200, 200, 1, 99, 100):
        check_matmul(backend, memory[:100][::-1], b, out=memory[first : first + 100])
        check_matmul(backend, memory[first : first + 100], b, out=memory[:100][::-1])
