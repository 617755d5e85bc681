"""Comparisons with no scale or post-op, which give NumPy 2's answers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from numgemm.calls.call import Call
from numgemm.calls.post_ops import as_real
from numgemm.core.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT16,
    SIGNED,
    UINT8,
    UINT64,
    DType,
    promote,
    value_range,
)
from numgemm.lowering.operands import Argument, Number, Recipe, fixed_number

Pair = tuple[Argument, Argument]


def settle_scalars(call: Call, op: str, x: Argument, y: Argument) -> tuple[str, Pair]:
    """An equal comparison in which each Python scalar has a type, and a value of that type."""
    x_kind, y_kind = (z.weak if isinstance(z, Number) else None for z in (x, y))
    if x_kind is y_kind is int:
        call.repeatable = False
        order = min(max(call.numbers[x.place] - call.numbers[y.place], -1), 1)
        return op, (fixed_number(order, INT16), fixed_number(0, INT16))
    is_first = x_kind is int or (x_kind is float and y_kind is not int)
    (name, scalar, kind), other = (("x", x, x_kind), y) if is_first else (("y", y, y_kind), x)
    if kind not in (int, float):
        return op, (x, y)
    value, dtype, convert = call.numbers[scalar.place], other.dtype, None
    if dtype in FLOATS:
        as_real(name, value)
        convert = None if dtype == FLOAT64 or (dtype == FLOAT32 and kind is float) else _rounding_to(dtype)
    elif kind is float and dtype.itemsize > 2:
        dtype = FLOAT64
    elif kind is float:  # some GPUs have no float64
        dtype, convert = FLOAT32, _place_among_integers
    elif not value_range(dtype)[0] <= value <= value_range(dtype)[1]:  # every element has the answer of 0
        holds = getattr(operator, op)(*((value, 0) if is_first else (0, value)))
        return "le" if holds else "gt", (other, fixed_number(value_range(dtype)[1], dtype))
    scalar = Number(scalar.place, dtype, None, convert)
    return op, (scalar, other) if is_first else (other, scalar)


@functools.cache
def _rounding_to(dtype: DType) -> Callable[[float], float]:
    @np.errstate(over="ignore", invalid="ignore")
    def rounded(value: float) -> float:
        nearest = float(dtype.type(float(value)))
        return float(value) if math.isnan(nearest) else nearest  # a type without infinities overflows to NaN

    return rounded


def _place_among_integers(value: float) -> float:
    return math.floor(value) + 0.5 if value % 1 > 0 else value


def compare(recipe: Recipe, op: str, operands: Pair) -> int:
    types = [x.dtype for x in operands]
    signed = next((x for x in operands if x.dtype in SIGNED), None)
    if UINT64 not in types or signed is None:
        promoted = promote(*types)
        dtype = (
            promote(promoted, FLOAT32) if promoted in FLOATS else UINT8 if promoted.kind == "b" else promoted
        )
        return recipe.test(op, *(recipe.read(x, dtype) for x in operands))
    # A negative number is to any uint64 as 0 is to 1.
    negative = recipe.test("lt", recipe.read(signed, signed.dtype), recipe.constant(0, signed.dtype))
    stand_ins = (
        recipe.apply("select", negative, recipe.constant(x is not signed, UINT64), recipe.read(x, UINT64))
        for x in operands
    )
    return recipe.test(op, *stand_ins)
