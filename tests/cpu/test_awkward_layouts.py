"""Elementwise work that passes through scratch in boxes, and batches of dot products."""

import itertools
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.cpu.planning import boxes, elementwise
from tests.backends import Backend
from tests.cpu.problems import launch_for
from tests.harness import assert_same_bits, check_binary, check_matmul, tiers
from tests.operands import LAYOUTS, beside_unmapped_page, place, poisoned, random
from tests.specs import Accumulate, Packed

SHAPES = [
    ((90, 71, 3), (3,)),
    ((3001, 2), (3001, 1)),
    ((5, 1001, 5), (5, 1, 5)),
    ((701, 4, 3), (701, 1, 3)),
    ((2, 301, 3, 7), (2, 1, 3, 1)),
    ((101, 100), (100,)),
    ((67, 531), (67, 531)),
    ((19, 9, 37), (19, 9, 37)),
    ((3, 20011), (3, 1)),
    ((5003,), (5003,)),
    ((131, 23), (131, 1)),
    ((41, 3, 70), (1, 3, 70)),
    ((37, 311, 2), (37, 1, 2)),
    ((601, 4), (601, 1)),
    ((3, 131, 2, 3, 2), (1, 1, 2, 3, 1)),
]
TYPES = tiers(
    one_isa=[("float32", "float32"), ("uint8", "uint8")],
    exhaustive=[("float64", "float16"), ("int16", "bool"), ("bfloat16", "float32")],
)


@pytest.mark.parametrize(("x_type", "y_type"), TYPES)
def test_short_rows_and_mixed_layouts(backend, x_type, y_type):
    for (x_shape, y_shape), layout in itertools.product(SHAPES, LAYOUTS):
        x, y = random(x_shape, x_type), random(y_shape, y_type)
        dtype = check_binary(backend, "add", place(x, layout), y).dtype.name
        check_binary(backend, "add", x, place(y, layout), out=poisoned(x_shape, dtype, layout))


@pytest.mark.one_isa
def test_a_staged_result_is_read_before_it_is_written(backend):
    for x_shape, y_shape in SHAPES:
        out = place(random(x_shape), "stepped")
        x, y = random(x_shape), random(y_shape)
        check_binary(backend, "add", x, y, post_ops=[Accumulate()], out=out)


@pytest.mark.parametrize("length", [16, 17, 33, 48, 49, 65, 4099])
def test_overlapping_vectors_add_once_in_place(length):
    for start in range(3):
        x, y = random((3, length + 7))[:, start : start + length], random((3, 1))
        expected = x + y
        np.testing.assert_array_equal(ng.binary("add", x, y, out=x), expected)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("step", [2, 3, 4, -1])
def test_strided_inputs_are_read_where_they_lie(step, side):
    for shape in [(3001, 67), (1, 200_003), (3, 65_539)]:
        spread = beside_unmapped_page(random((shape[0], (shape[1] - 1) * abs(step) + 1)), side)[:, ::step]
        for y in (random(shape), random((shape[0], 1))):
            expected, out = spread + y, y if y.shape == shape else poisoned(shape, "float32")
            np.testing.assert_array_equal(ng.binary("add", spread, y, out=out), expected)
        assert boxes.suits_strided_task(shape, [4] * 3, [out.strides, spread.strides, (0, 0)])


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("side", ["start", "end"])
def test_short_rows_are_read_where_they_lie(dtype, side):
    size = np.dtype(dtype).itemsize
    for length in (64 // size, 64 // size + 1, 160 // size, 1024 // size):
        shape = 2**14 // length + 3, length
        x, column = (beside_unmapped_page(random(s, dtype) // 2, side) for s in (shape, (shape[0], 1)))
        assert boxes.suits_plain_steps(shape, [x.dtype] * 3, [x.strides, x.strides, (size, 0)])
        expected, out = x + column, beside_unmapped_page(poisoned(shape, dtype), side)
        np.testing.assert_array_equal(ng.binary("add", column, x, out=out), expected)
        np.testing.assert_array_equal(ng.binary("add", x, column, out=x), expected)


@pytest.mark.one_isa
def test_a_narrow_float_for_each_long_row(backend):
    check_binary(backend, "mul", random((5, 4001), "float16"), random((5, 1), "float16"))


def test_a_strided_task_that_is_narrower_than_a_vector():
    x, y = random(2 * (683 * 256 + 3))[::2], random(683 * 256 + 3)
    expected = x + y
    ng.set_num_threads(2)
    with mock.patch.object(elementwise, "_TASKS_PER_THREAD", 10**6):
        ng.binary("add", x, y, out=y)
    ng.set_num_threads(None)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("side", ["start", "end"])
def test_boxes_stay_inside_their_arrays(dtype, side):
    for x_shape, y_shape in SHAPES:
        x, y, out = (beside_unmapped_page(random(s, dtype) // 2, side) for s in (x_shape, y_shape, x_shape))
        spread = beside_unmapped_page(np.repeat(x, 2, -1), side)[..., int(side == "end") :: 2]
        for first in (x, spread, beside_unmapped_page(x.T, side).T):
            out[...] = 255
            np.testing.assert_array_equal(ng.binary("add", first, y, out=out), x + y)


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(
        every_unit=[("float32", "float32")],
        exhaustive=[
            ("float64", "float64"),
            ("float16", "float16"),
            ("bfloat16", "int8"),
            ("bool", "float32"),
        ],
    ),
)
def test_dot_products(backend, a_type, b_type):
    for items, k in [(1, 8), (1, 10_001), (7, 63), (7, 64), (3001, 100)]:
        a, b = random((items, 1, k), a_type), random((items, k, 1), b_type)
        check_matmul(backend, place(a, "padded"), place(b, "unaligned"))
        check_matmul(backend, place(a, "reversed"), place(b, "stepped"))
    check_matmul(backend, a, b, bias=random((items, 1, 1)))


@pytest.mark.parametrize("side", ["start", "end"])
def test_dot_products_stay_inside_their_arrays(side):
    for k in (9, 64, 65, 100, 2049):
        a, b = (
            beside_unmapped_page(random(s, "int8", 50).astype("f4"), side) for s in ((5, 1, k), (5, k, 1))
        )
        assert " dots " in launch_for(a, b).implementation
        np.testing.assert_array_equal(ng.matmul(a, b), a @ b)


def test_top_k_of_one_dot_product():
    values, indices = ng.top_k(np.ones((1, 100), "f4"), np.ones((100, 1), "f4"), 1)
    assert (values.item(), indices.item()) == (100, 0)


@pytest.mark.one_isa
@pytest.mark.parametrize("side", ["start", "end"])
def test_only_the_result_is_turned_where_the_inputs_lie_alike(side):
    for shape in [(67, 131), (130, 3, 41), (3, 70, 19), (4, 3001)]:
        x, y = (beside_unmapped_page(random(shape[::-1]), side).T for _ in range(2))
        out = beside_unmapped_page(poisoned(shape, "float32"), side)
        np.testing.assert_array_equal(ng.binary("sub", x, y, out=out), x - y)
    x = random((131, 67)).T
    assert boxes.choose(x.shape, [4] * 3, [(524, 4), x.strides, x.strides], True).staged == [0]


@pytest.mark.one_isa
def test_totals_of_narrow_and_transposed_tables(backend):
    """Whole numbers have exact sums in any order."""
    totals = ng.fuse(lambda x: (x.sum(0), x.max(0)))
    for shape, layout in itertools.product(
        [(700, 9), (300, 12), (300, 31), (9, 5, 41), (8, 3, 4, 7)], LAYOUTS
    ):
        x = place(random(shape, "int8").astype("float32"), layout)
        for found, expected in zip(backend.call(totals, x), (x.sum(0), x.max(0)), strict=True):
            np.testing.assert_array_equal(found, expected)


def stored_in_order(x, order):
    return beside_unmapped_page(x.transpose(order), "end").transpose(np.argsort(order))


@pytest.mark.one_isa
@pytest.mark.parametrize("axis", [0, 2])
def test_rows_of_arrays_whose_axes_lie_in_any_order(backend, axis):
    below_peak = ng.fuse(lambda x, y: x - x.max(axis, keepdims=True) + y)
    total = ng.fuse(lambda x, y: (x * y).sum(axis))
    for shape in [(19, 21, 43), (9, 2, 47, 21)]:
        x, y = (random(shape, "int8", most).astype("float32") for most in (100, 50))
        for order in itertools.permutations(range(len(shape))):
            for other in (y, stored_in_order(y, order)):
                found = backend.call(below_peak, stored_in_order(x, order), other)
                np.testing.assert_array_equal(found, x - x.max(axis, keepdims=True) + y)
                np.testing.assert_array_equal(
                    backend.call(total, stored_in_order(x, order), other), (x * y).sum(axis)
                )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_narrow_packed_b_beside_short_rows(dtype):
    backend = Backend("cpu")
    for m, k, n in [(1000, 4, 1), (333, 8, 3), (1, 5, 4), (70, 1, 2)]:
        a, b = random((2, m, k), dtype), random((k, n), dtype)
        whole = check_matmul(backend, a, Packed(b), bias=(bias := random(n, dtype)))
        assert_same_bits(ng.matmul(a[:, :1], ng.pack(b), bias=bias), whole[:, :1])
        check_matmul(backend, place(a, "F"), Packed(b))


def test_short_columns_whose_rows_lie_pages_apart():
    x, y = place(random((128, 32, 32, 2), "uint8"), "F"), random((128, 32, 1, 1), "uint8")
    np.testing.assert_array_equal(ng.binary("max", x, y), np.maximum(x, y))
