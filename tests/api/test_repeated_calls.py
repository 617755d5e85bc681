"""A call like an earlier one skips validation. Whatever differs from that one must still count."""

import contextlib
import gc
import pickle
import sys
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.api.repeats import Repeats
from tests import backends, oracle
from tests.harness import check_binary, check_matmul, check_sum, refused
from tests.operands import factors, random, scales
from tests.specs import Accumulate, Binary, Eltwise, Packed, Prelu, Quantized

pytestmark = pytest.mark.one_isa


@contextlib.contextmanager
def no_full_path():
    with mock.patch.object(Repeats, "_run_in_full", lambda *_: pytest.fail("the call was validated again")):
        yield


def test_top_k_repeats_on_a_memory_map(tmp_path):
    a, b = factors(2, 300, 9)
    np.save(tmp_path / "table.npy", b.T.copy())
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    for bias, context in ((1.5, contextlib.nullcontext), (2.5, no_full_path)):
        with context():
            best = ng.top_k(a, table.T, 3, bias=bias)
        oracle.check_best(oracle.matmul(a, b, bias=bias), 3, True, *best)


def test_repeats_leave_out_the_full_path_whatever_their_values():
    def calls(v):
        """Each with new arrays and numbers, in every kind of argument."""
        (a, b), x, floats = factors(5, 7, 9, "uint8", "int8"), random((5, 7)), factors(5, 7, 9)
        left, right = Quantized(a, scales((5, 1)), random((5, 1), "uint8")), Quantized(b, scales(7))
        chain = [Eltwise("relu", v), "tanh", Binary("mul", random(7)), Prelu(v / 3), Accumulate(v / 7, 5)]
        terms = {"a_scale": v / 2, "b_scale": np.float32(v / 5), "out_scale": v, "bias": random(7)}
        yield "matmul", (a, b), {}
        yield "matmul", (a, b), {"a_zero_point": int(v * 8), "b_zero_point": -int(v * 4), "a_scale": v}
        yield "matmul", (left, Packed(right)), {"bias": v}
        yield "matmul", floats, terms | {"post_ops": chain, "out": random((5, 7))}
        yield "matmul", (square := random((6, 6)), square), {"out": square}
        yield "matmul", (random(9), random(9)), {"out": np.zeros((), "f4")}
        yield "binary", ("add", x, v), {"y_scale": v / 9, "out": x}
        yield "binary", ("lt", random(40, "float16"), v / 4), {}
        yield "sum", ([x, x + 1, x], [v, 2 * v, 3 * v]), {}
        yield "sum", ([random(3) for _ in range(20)], scales(20)), {}

    for value, context in ((2.25, contextlib.nullcontext), (3.5, no_full_path)):
        for name, arguments, keywords in calls(value):
            expected = getattr(oracle, name)(*arguments, **keywords)
            arguments, keywords = backends.realize([arguments, keywords])
            if name == "matmul" and isinstance(arguments[1], ng.PackedMatrix):
                ng.matmul(*arguments, bias=1)  # which leaves its column sums
            with context():
                expected.check(getattr(ng, name)(*arguments, **keywords))


def test_plans_gemm_and_quantize_repeat_too():
    described = [ng.TensorDesc(*x) for x in (((5, 9), "uint8"), ((9, 7), "int8"), ((5, 7), "float32"))]
    scalar = ng.TensorDesc((), "float32")
    post_ops = [ng.Binary("add", described[2]), lambda v: v * 0.25 + 3]
    plan = ng.MatmulPlan(*described, a_scale=scalar, b_scale=scalar, out_scale=scales(7), post_ops=post_ops)
    for v, context in ((2.0, contextlib.nullcontext), (4.0, no_full_path)):
        (a, b), x, c = factors(5, 7, 9, "uint8", "int8"), random((5, 7)), np.ones(40, np.float32)
        with context():
            result = plan(ng.Quantized(a, v), b, b_scale=v / 8, operands=[x])
            ng.gemm("N", "T", 5, 5, 7, x.ravel(), 7, x.ravel(), 7, c, 5, alpha=v, beta=v, offset_c=int(v))
            quantized = ng.quantize(x, "uint8", per="column", group_size=2)
        terms = {"a_scale": v, "b_scale": v / 8, "out_scale": plan._terms.out_scale.array}
        oracle.matmul(a, b, **terms, post_ops=[Binary("add", x), post_ops[1]]).check(result)
        oracle.matmul(x, x.T, a_scale=v, bias=v).check(c[int(v) :][:25].reshape(5, 5))
        oracle.quantization(x, "uint8", "column", 2)[0].check(quantized.scale)
        assert ng.quantize(x, "uint8", per="column", group_size=3).scale.shape == (2, 7)


def test_an_integer_that_leaves_its_range_is_noticed():
    a, b = factors(5, 7, 9, "uint8", "int8")
    for zero_point in (127, -128, 64, -65):
        oracle.matmul(a, b, b_zero_point=zero_point).check(ng.matmul(a, b, b_zero_point=zero_point))
    for zero_point in (128, -129):
        with refused(ValueError, "b_zero_point", zero_point):
            ng.matmul(a, b, b_zero_point=zero_point)
    for number in (3, 255, 256, -1, 2**15, 2**31, 2**40, 2**40 + 1):
        oracle.binary("add", a, number, out_dtype="int64").check(
            ng.binary("add", a, number, out_dtype="int64")
        )
        assert (ng.binary("lt", a, number) == (a.astype(np.int64) < number)).all()


def test_a_repeat_keeps_no_argument_alive():
    x, post_ops = random((3, 3)), ["relu", ng.Binary("add", random(3))]
    ng.matmul(x, x, post_ops=post_ops)
    before = [sys.getrefcount(item) for item in (x, post_ops, post_ops[1], post_ops[1].operand)]
    for _ in range(9):
        ng.matmul(x, x, post_ops=post_ops)
        with pytest.raises(TypeError):
            ng.matmul(x, x, post_ops=post_ops, out_dtype=object())
    gc.collect()
    assert [sys.getrefcount(item) for item in (x, post_ops, post_ops[1], post_ops[1].operand)] == before


def test_arguments_too_long_or_too_deep_for_a_key():
    x, endless = np.ones(3, np.float32), []
    endless.append(endless)
    for _ in range(2):
        assert ng.sum([x] * 400).tolist() == [400] * 3
        assert ng.sum([x]).tolist() == [1] * 3
        with refused(ValueError, "arrays"):
            ng.sum(endless)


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
        with no_full_path():
            np.testing.assert_array_equal(ng.matmul(a, b, out=stack[1]), expected)
    shifted = stack.reshape(-1)[48:97].reshape(7, 7)
    np.testing.assert_array_equal(ng.matmul(stack[0], b, out=shifted), expected)


def test_a_plain_product_sees_an_overlap_behind_a_reversed_view(backend):
    memory, b = random((400, 70)), random((70, 70))
    for first in (200, 200, 1, 99, 100):
        check_matmul(backend, memory[:100][::-1], b, out=memory[first : first + 100])
        check_matmul(backend, memory[first : first + 100], b, out=memory[:100][::-1])


def test_a_size_that_is_changed_in_place_is_read_again():
    class Size:  # as a 0-D tensor is: hashed by its identity
        def __index__(self):
            return self.value

    x, size = random((6, 6)), Size()
    for size.value in (2, 3):
        assert ng.top_k(x, x, size)[0].shape == (6, size.value)
        assert ng.quantize(x, per="column", group_size=size).group_size == size.value
    for size.value in (0, 1):
        np.testing.assert_array_equal(ng.softmax(x, size), ng.softmax(x, size.value))
