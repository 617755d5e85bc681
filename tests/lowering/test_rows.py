"""Reductions over any axis, in the shapes that take routes of their own, against NumPy's."""

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.dtypes import INT64
from numgemm.core.formula import MAXIMUM, MINIMUM, PRODUCT, SUM
from numgemm.lowering import rows
from numgemm.lowering.operands import Recipe
from tests.backends import Backend
from tests.harness import assert_same_bits, tiers
from tests.lowering.running import pinned_sizes, run
from tests.lowering.test_scans import exact_operands
from tests.operands import place, poisoned, random

CPU = Backend("cpu")
CASES = [
    ((2, 150_001), 1),
    ((50_001, 3), 0),
    ((9001, 9), 0),
    ((700, 512), 0),
    ((600, 1501), 0),
    ((3001, 5), 1),
    ((37, 4100), 1),
    ((9001, 4, 3), 1),
    ((2, 1001, 5, 3), 3),
    ((40, 1027), 0),
]


def reducing(formula, axis):
    def lowering(program, out, *inputs):
        recipe, shapes = Recipe(), [program.shape(x) for x in inputs]
        result = formula(recipe, *(recipe.read(x, x.dtype) for x in inputs))
        shape = tuple(max(sizes) for sizes in zip(*shapes, strict=True))
        rows.store(program, shape, [out], recipe.fused_rows((result, out.dtype)), axis)

    return lowering


def argmax(recipe, x):
    is_best = recipe.test("eq", x, recipe.reduce(MAXIMUM, x))
    columns = recipe.apply("select", is_best, recipe.add("column", INT64), recipe.constant(2**62, INT64))
    return recipe.reduce(MINIMUM, columns)


def first_large(recipe, x):
    is_large = recipe.test("gt", x, recipe.constant(3, recipe.dtype(x)))
    columns = recipe.apply("select", is_large, recipe.add("column", INT64), recipe.add("length", INT64))
    return recipe.reduce(MINIMUM, columns)


def less_sum(recipe, x):
    return recipe.apply("sub", x, recipe.reduce(SUM, x))


def squared_distance(recipe, x, y):
    gap = recipe.apply("sub", x, y)
    return recipe.reduce(SUM, recipe.apply("mul", gap, gap))


def check(backend, formula, axis, expected, *inputs):
    out = poisoned(expected.shape, expected.dtype.name, "padded")
    assert_same_bits(run(backend, reducing(formula, axis), out, *inputs), expected)


def test_searches(backend):
    for shape, axis in CASES:
        x = place(np.round(random(shape) * 8) / 8, "padded")
        check(backend, argmax, axis, x.argmax(axis, keepdims=True), x)
        found = np.where((x > 3).any(axis), (x > 3).argmax(axis), shape[axis])
        check(backend, first_large, axis, np.expand_dims(found, axis), x)


@pytest.mark.one_isa
def test_elements_after_a_sum(backend):
    for shape, axis in CASES:
        x = exact_operands(shape, "float32", "add")
        check(backend, less_sum, axis, x - x.sum(axis, keepdims=True), x)


def test_the_last_vector_of_columns_counts_each_once():
    centre = ng.fuse(lambda x: np.subtract(x, x.sum(0), out=x))
    for columns in (17, 33, 47, 100, 1025):
        x = exact_operands((37, columns), "float32", "add")
        expected = x - x.sum(0)
        assert_same_bits(centre(x), expected)


@pytest.mark.one_isa
def test_slivers_of_a_padded_last_axis(backend):
    x = place(exact_operands((37, 70, 3), "float32", "add"), "padded")
    check(backend, less_sum, 0, x - x.sum(0, keepdims=True), x)


@pytest.mark.one_isa
def test_operands_that_rows_or_columns_share(backend):
    for m, n in [(70, 5000), (5000, 7), (3, 70_001), (41, 3)]:
        x, y = (place(random(shape, "int8", 7).astype("float32"), "stepped") for shape in [(m, 1), (1, n)])
        check(backend, squared_distance, 1, ((x - y) ** 2).sum(1, keepdims=True), x, y)


@pytest.mark.parametrize(("shape", "axis"), CASES)
def test_the_same_bits_at_every_thread_count(shape, axis):
    x = random(shape)
    try:
        ng.set_num_threads(1)
        serial = run(CPU, reducing(less_sum, axis), poisoned(shape, "float32"), x)
        for count in (2, 3, 16):
            ng.set_num_threads(count)
            check(CPU, less_sum, axis, serial, x)
    finally:
        ng.set_num_threads(None)
    assert pinned_sizes(reducing(less_sum, axis), x, x) == []


@pytest.mark.parametrize("dtype", tiers([], ["float32", "int64"], slow=["float64", "uint64"]))
def test_the_product_of_each_row(backend, dtype):
    def lowering(program, out, source):
        recipe = Recipe()
        product = recipe.reduce(PRODUCT, recipe.read(source, source.dtype))
        rows.store(program, program.shape(source), [out], recipe.fused_rows((product, source.dtype)))

    for shape in [(1, 150_001), (300, 3), (37, 100), (5, 0)]:
        x = exact_operands(shape, dtype, "multiply")
        for layout in ("C", "F"):
            found = run(backend, lowering, poisoned((shape[0], 1), dtype), place(x, layout))
            assert_same_bits(found, x.prod(1, keepdims=True))
