"""Running totals, against NumPy's."""

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.formula import MAXIMUM, MINIMUM, PRODUCT, SUM
from numgemm.lowering.scans import cumulate
from tests.backends import Backend
from tests.harness import assert_same_bits, tiers
from tests.lowering.running import pinned_sizes, run
from tests.operands import place, poisoned, random

CPU = Backend("cpu")
REDUCTIONS = {"add": SUM, "multiply": PRODUCT, "maximum": MAXIMUM, "minimum": MINIMUM}
SHAPES = [
    (1,),
    (9,),
    (70_001,),
    (3, 9000),
    (9000, 3),
    (1100, 37),
    (21, 300),
    (4, 5, 19),
    (2, 3, 2, 17),
    (0, 3),
]


def along(axis, name="add"):
    return lambda program, out, source: cumulate(program, out, source, axis, REDUCTIONS[name])


def scanned(backend, x, axis, name="add", layout="C"):
    return run(backend, along(axis, name), poisoned(x.shape, x.dtype.name, layout), x)


def exact_operands(shape, dtype, name):
    """Any order gives their totals exactly. Integers wrap."""
    if dtype.startswith("float") and name == "multiply":
        return np.copysign(np.where(abs(random(shape)) > 3.5, 2, 1), random(shape)).astype(dtype)
    if dtype.startswith("float"):
        return random(shape, "int8").astype(dtype) if name == "add" else random(shape, dtype)
    return random(shape, dtype) | 1


@pytest.mark.parametrize(
    ("name", "dtype"),
    tiers(
        [("add", "float32")],
        [("add", "int64"), ("multiply", "float64"), ("maximum", "float32"), ("minimum", "uint64")],
        slow=[("add", "float64"), ("multiply", "int32"), ("maximum", "int64")],
    ),
)
def test_any_axis_and_layout(backend, name, dtype):
    for shape in SHAPES:
        x = exact_operands(shape, dtype, name)
        for axis in range(len(shape)):
            expected = getattr(np, name).accumulate(x, axis, dtype)
            for source, target in [("C", "C"), ("padded", "padded"), ("F", "reversed")]:
                assert_same_bits(scanned(backend, place(x, source), axis, name, target), expected)


@pytest.mark.one_isa
def test_special_values(backend):
    x = np.float32([-0.0, -0.0, 1, np.inf, 2, np.nan, 3] + [1] * 20)
    for name in ("add", "maximum"):
        found = scanned(backend, x, 0, name)
        np.testing.assert_array_equal(found, getattr(np, name).accumulate(x))
        assert np.signbit(found[:2]).all()


@pytest.mark.parametrize("shape", [(400_001,), (150_001, 3), (20_001, 37), (500, 1001)])
def test_sums_keep_their_bits_and_never_decrease(shape):
    x = np.maximum(random(shape), 0)
    try:
        ng.set_num_threads(1)
        serial = scanned(CPU, x, 0)
        for count in (2, 3, 8):
            ng.set_num_threads(count)
            assert_same_bits(scanned(CPU, x, 0), serial)
    finally:
        ng.set_num_threads(None)
    assert (np.diff(serial, axis=0) >= 0).all()
    np.testing.assert_allclose(serial, x.cumsum(0, np.float64), rtol=2e-6)


def test_a_product_does_not_overflow_in_part():
    x = np.float64([0] + [1e200] * 9000)
    assert not scanned(CPU, x, 0, "multiply").any()


def test_the_other_byte_order():
    x = random((40, 33), "int64")
    for axis in (0, 1):
        assert_same_bits(scanned(CPU, x.astype(">i8"), axis), x.cumsum(axis))


def test_no_size_is_pinned():
    assert pinned_sizes(along(0), *[random((3000, 40))] * 2) == []
