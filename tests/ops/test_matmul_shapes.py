"""Shapes and strides that reach every route of a product, and every edge of its tiles."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests.harness import check_matmul, tiers
from tests.operands import LAYOUTS, beside_unmapped_page, factors, place, poisoned, random
from tests.oracle import dtypes
from tests.specs import Packed

# One pair of types for each kind of inner loop.
PAIRS = tiers(
    every_isa=[("uint8", "int8")],
    every_unit=[("float32", "float32")],
    slow=[("float64", "float64"), ("bfloat16", "bfloat16"), ("float32", "int4")],
    exhaustive=[
        *[(t, t) for t in ("float16", "int8", "uint8", "bool", "int16", "int32", "int64")],
        *[("int8", "uint8"), ("float32", "int8"), ("bfloat16", "uint4"), ("float16", "uint8")],
    ],
)
each_pair = pytest.mark.parametrize(("a_type", "b_type"), PAIRS)

# (M, N, K)
ROUTES = {
    "tiny": [(1, 1, 1), (2, 2, 2), (3, 4, 5), (4, 4, 4), (8, 8, 8), (16, 16, 16)],
    "dot": [(1, 1, 7), (1, 1, 1000), (1, 1, 70001)],
    "one row": [(1, 5, 3), (1, 64, 64), (1, 333, 257), (1, 2051, 515)],
    "few rows": [(2, 129, 67), (3, 515, 300), (4, 64, 1030), (7, 200, 129), (13, 260, 260), (32, 257, 131)],
    "few columns": [(333, 1, 257), (2051, 1, 130), (515, 2, 300), (260, 3, 67), (300, 7, 129), (257, 12, 40)],
    "small K": [(130, 261, 1), (261, 130, 2), (97, 101, 3), (200, 200, 9)],
    "long K": [(5, 3, 9001), (19, 37, 4099), (70, 66, 2311)],
    "many blocks": [(128, 128, 128), (256, 256, 64), (397, 283, 421), (50, 4500, 33), (4500, 50, 33)],
}


def stored_as(b, order):
    return Packed(b) if order == "packed" else place(b, order)


@each_pair
@pytest.mark.parametrize("route", ROUTES)
def test_routes(backend, a_type, b_type, route):
    for (m, n, k), order in itertools.product(ROUTES[route], ("C", "F", "packed")):
        a, b = factors(m, n, k, a_type, b_type)
        check_matmul(backend, place(a), stored_as(b, order))
        if order == "C":
            check_matmul(backend, place(a, "F"), place(b))


@each_pair
@pytest.mark.parametrize("axis", "MNK")
def test_every_remainder_of_a_tile(backend, a_type, b_type, axis):
    for size in range(1, 70):
        m, n, k = ({"M": 35, "N": 67, "K": 41} | {axis: size}).values()
        a, b = factors(m, n, k, a_type, b_type)
        check_matmul(backend, place(a), stored_as(b, ("C", "F", "packed")[size % 3]))


@each_pair
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_on_any_operand(backend, a_type, b_type, layout):
    for m, n, k in [(1, 70, 45), (3, 4, 5), (5, 70, 45), (70, 2, 45), (67, 83, 71)]:
        a, b = factors(m, n, k, a_type, b_type)
        result = check_matmul(backend, place(a, layout), b)
        check_matmul(backend, a, place(b, layout))
        check_matmul(backend, a, Packed(place(b, layout)))
        check_matmul(backend, a, b, out=poisoned((m, n), result.dtype.name, layout))
        check_matmul(
            backend, place(a, layout), place(b, layout), out=poisoned((m, n), result.dtype.name, layout)
        )


@each_pair
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_is_read_past_an_operand(backend, a_type, b_type, side):
    for m, n, k in [(1, 1, 1), (3, 3, 3), (1, 67, 35), (3, 67, 35), (67, 1, 35), (67, 3, 33), (71, 67, 69)]:
        a, b = factors(m, n, k, a_type, b_type)
        out = beside_unmapped_page(np.zeros_like(check_matmul(backend, a, b)), side)
        for left, right in itertools.product(
            *((beside_unmapped_page(x, side), beside_unmapped_page(x.T, side).T) for x in (a, b))
        ):
            check_matmul(backend, left, right, out=out)
            check_matmul(backend, left, Packed(right), out=out)


@each_pair
def test_stacks_of_small_matrices(backend, a_type, b_type):
    for count, m, n, k in [
        (1000, 2, 2, 2),
        (501, 3, 3, 3),
        (300, 4, 4, 4),
        (99, 1, 1, 9),
        (70, 5, 7, 3),
        (40, 8, 8, 8),
        (33, 16, 16, 16),
        (9, 1, 40, 33),
        (12, 32, 32, 64),
        (3, 70, 67, 65),
    ]:
        a, b = random((count, m, k), a_type), random((count, k, n), b_type)
        check_matmul(backend, beside_unmapped_page(a, "end"), beside_unmapped_page(b, "end"))
        check_matmul(backend, place(a), place(b, "transposed"))


@pytest.mark.every_isa
def test_bfloat16_on_each_dot_instruction(backend):
    for m, n, k in [(1, 131, 67), (5, 131, 67), (131, 3, 67), (70, 83, 2311)]:
        a, b = factors(m, n, k, "bfloat16")
        for order in ("C", "packed"):
            check_matmul(backend, place(a), stored_as(b, order))


@pytest.mark.parametrize("dtype", tiers(["float32"], ["int8"], ["float64", "bfloat16", "bool", "int32"]))
def test_a_matrix_times_its_own_transpose(backend, dtype):
    for shape in [(5, 3), (40, 128), (77, 131), (300, 259), (3, 700)]:
        x = place(random(shape, dtype))
        check_matmul(backend, x.T, x)
        check_matmul(backend, x, x.T)
        check_matmul(backend, x.T, place(random(shape, dtype)))  # the same shapes, but no symmetry
        check_matmul(
            backend, x.T, x, out=poisoned((shape[1],) * 2, check_matmul(backend, x.T, x).dtype.name, "F")
        )


@pytest.mark.one_isa
def test_symmetry_is_not_assumed_of_the_epilogue(backend):
    x = random((20, 150))
    check_matmul(backend, x.T, x, bias=random(150))
    check_matmul(backend, x[:, :-1].T, x[:, 1:])


NUMPY_SHAPES = [
    ((5,), (5,)),
    ((5,), (5, 3)),
    ((4, 5), (5,)),
    ((5,), (2, 3, 5, 4)),
    ((2, 3, 4, 5), (5,)),
    ((2, 3, 4, 5), (5, 6)),
    ((4, 5), (2, 3, 5, 6)),
    ((2, 1, 4, 5), (3, 5, 6)),
    ((1, 3, 1, 5), (2, 1, 5, 1)),
    ((7, 1, 33), (33, 40)),
    ((3, 50, 33), (1, 33, 40)),
    ((2, 1, 2, 1, 2, 1, 2, 1, 2, 1, 3, 4), (1, 2, 1, 2, 1, 2, 1, 2, 1, 2, 4, 3)),
    ((0, 5), (5, 3)),
    ((4, 5), (5, 0)),
    ((0, 4, 5), (1, 5, 3)),
    ((2, 0), (0, 3)),
    ((0,), (0,)),
    ((3, 70, 0), (0, 90)),
]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(("a_shape", "b_shape"), NUMPY_SHAPES, ids=str)
def test_numpy_shapes(backend, a_shape, b_shape, dtype):
    a, b = random(a_shape, dtype), random(b_shape, dtype)
    result = check_matmul(backend, a, b)
    assert result.shape == np.matmul(a, b).shape
    for layout in ("F", "padded", "reversed"):
        out = poisoned(result.shape, result.dtype.name, layout)
        check_matmul(backend, place(a, layout), place(b, layout), out=out)
    if b.ndim == 2:
        check_matmul(backend, place(a, "padded"), Packed(b))


def test_broadcast_and_read_only_operands(backend):
    for m, n, k in [(1, 40, 30), (4, 5, 6), (70, 66, 50)]:
        for a_shape, b_shape in itertools.product([(m, 1), (1, k), (1, 1)], [(k, 1), (1, n), (k, n)]):
            a, b = np.broadcast_to(random(a_shape), (2, m, k)), np.broadcast_to(random(b_shape), (2, k, n))
            check_matmul(backend, a, b)


def test_operands_whose_rows_overlap(backend):
    windows = np.lib.stride_tricks.sliding_window_view(random(200), 50)
    check_matmul(backend, windows, random((50, 9)))
    check_matmul(backend, random((9, 151)), windows)


@pytest.mark.parametrize(
    "bias_shape", [(), (1,), (70,), (9, 1), (9, 70), (3, 1, 1), (3, 1, 70), (3, 9, 70)], ids=str
)
def test_bias_broadcasts(backend, bias_shape):
    for layout, b_shape in itertools.product(("C", "F", "reversed"), [(20, 70), (3, 20, 70)]):
        check_matmul(backend, random((3, 9, 20)), random(b_shape), bias=place(random(bias_shape), layout))


def test_bias_beside_a_vector_and_at_a_page_edge(backend):
    for a_shape, b_shape, bias_shape in [(9, (9, 13), 13), ((13, 9), 9, 13), ((67, 9), (9, 67), (67, 67))]:
        bias = beside_unmapped_page(random(bias_shape), "end")
        check_matmul(backend, random(a_shape), random(b_shape), bias=bias)


@pytest.mark.parametrize("dtype", tiers(["float32"], exhaustive=dtypes.FLOATS))
def test_nan_and_infinity_stay_in_their_row_and_column(backend, dtype):
    """Padding with zeros must not bring 0 * inf into other elements, and no zero may be skipped."""
    for (m, n, k), order in itertools.product([(1, 67, 35), (5, 67, 35), (67, 5, 35), (67, 69, 71)], "CF"):
        a, b = factors(m, n, k, dtype)
        b[k - 1, n - 1], b[0, 2], a[0, 0] = np.inf, np.inf, 0
        a[1:2, k - 1] = np.nan
        check_matmul(backend, a, place(b, order))
        check_matmul(backend, a, Packed(b))


@pytest.mark.exhaustive
@each_pair
def test_large_products(backend, a_type, b_type):
    for m, n, k in [(1031, 1029, 1027), (16, 4096, 4096), (1, 4096, 4096), (2048, 2048, 256)]:
        a, b = factors(m, n, k, a_type, b_type)
        for order in ("C", "F", "packed"):
            check_matmul(backend, a, stored_as(b, order))


@pytest.mark.exhaustive
def test_offsets_past_32_bits(backend):
    memory = np.zeros(2**32 + 4096, np.int8)  # pages that are never touched cost nothing
    a = np.ndarray((3, 40), np.int8, memory, 0, (2**31 + 64, 1))
    a[...] = random(a.shape, "int8")
    for left, right in [(a, random((40, 50), "int8")), (random((50, 3), "int8"), a)]:
        np.testing.assert_array_equal(backend.call(ng.matmul, left, right), left.astype(int) @ right)
