"""Comparisons with no scale or post-op give NumPy 2's answers."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests.harness import check_binary, tiers
from tests.operands import array
from tests.oracle import dtypes
from tests.oracle.post_ops import COMPARISONS

pytestmark = pytest.mark.one_isa

INTEGERS = [-(2**63), -129, -1, 0, 1, 2, 255, 2049, 2**24 + 1, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1]
FLOATS = [-np.inf, -1e-60, 0.1, 1 + 1e-9, 2048.0, 2.0**53, 2.0**63, 1e300, np.nan]


def edges(dtype):
    if dtype in dtypes.FLOATS:
        with np.errstate(over="ignore"):
            return array([*map(float, INTEGERS), *FLOATS], dtype)
    low, high = dtypes.limits(dtype)
    return array([low, high, *(x for x in INTEGERS if low <= x <= high)], dtype)


@pytest.mark.parametrize(
    ("op", "x", "y", "right"),
    [
        ("eq", array([0.1], "float16"), 0.1, True),
        ("eq", 0.1, array([0.1], "bfloat16"), True),
        ("eq", array([0.1], "float16"), np.float64(0.1), False),
        ("eq", array([2048], "float16"), 2049, True),
        ("lt", array([448], "float8_e4m3fn"), 1000, True),
        ("lt", array([1], "uint8"), 1 + 1e-9, True),
        ("lt", -1, array([5], "uint64"), True),
        ("lt", array([-1], "int8"), array([5], "uint64"), True),
        ("eq", array([2**64 - 1], "uint64"), np.int64(-1), False),
        ("lt", array([2**63 - 1], "int64"), 2**63, True),
        ("ne", array([0], "int8"), 2**200, True),
        ("eq", array([2**53 + 1], "int64"), 2.0**53, True),
    ],
    ids=repr,
)
def test_known_answers(backend, op, x, y, right):
    assert check_binary(backend, op, x, y).item() is right


@pytest.mark.parametrize(
    ("op", "x_type", "y_type"),
    tiers(
        one_isa=[("ge", "uint64", "int64"), ("le", "bool", "bool"), ("gt", "int64", "float16")],
        exhaustive=itertools.product(("lt", "eq"), dtypes.STORABLE, dtypes.STORABLE),
    ),
)
def test_pairs_of_types(backend, op, x_type, y_type):
    check_binary(backend, op, edges(x_type)[:, None], edges(y_type))


@pytest.mark.parametrize(
    ("op", "dtype"),
    tiers(
        one_isa=[("lt", "uint8"), ("eq", "float16")],
        exhaustive=itertools.product(COMPARISONS, dtypes.STORABLE),
    ),
)
def test_python_scalars_on_either_side(backend, op, dtype):
    for scalar in [*INTEGERS, -(2**70), 2**70, *FLOATS, True]:
        check_binary(backend, op, edges(dtype), scalar)
        check_binary(backend, op, scalar, edges(dtype))


def test_the_result_type_does_not_change_the_answer(backend):
    assert check_binary(backend, "eq", array([0.1], "float32"), 0.1, out_dtype="float64") == 1


def test_two_python_scalars():
    assert ng.binary("lt", 2**70, 2**70 + 1) and not ng.binary("gt", -1, 2**64 - 1)
