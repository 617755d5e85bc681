"""Descriptions of a call's arguments: all that choosing a kernel needs, without addresses or values."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgemm.core.arrays import Array
from numgemm.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType
from numgemm.core.formula import Formula, FormulaBuilder, number_slots
from numgemm.core.strides import Shape, Strides, broadcasts_to, dense
from numgemm.lowering.layout import Layout


class Operand(NamedTuple):
    """An array. With a blocked `layout`, `shape` is the logical one and `strides` are the physical."""

    slot: int
    dtype: DType
    shape: Shape
    strides: Strides
    layout: Layout | None = None


class Number(NamedTuple):
    """A scalar on the host. A Python one is `weak`, and its dtype only says what can hold it."""

    slot: int
    dtype: DType
    weak: type | None

    @property
    def shape(self) -> Shape:
        return ()


Argument = Operand | Number


def dense_operand(slot: int, dtype: DType, shape: Shape) -> Operand:
    return Operand(slot, dtype, shape, dense(shape, dtype.itemsize))


def require_broadcast(name: str, argument: Argument, shape: Shape) -> None:
    if not broadcasts_to(argument.shape, shape):
        raise ValueError(f"{name} of shape {argument.shape} does not broadcast to the result, {shape}")


class Recipe(FormulaBuilder):
    """Builds a formula over a call's arguments, and notes which arrays it reads."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[int, Operand] = {}

    def read(self, argument: Argument, dtype: DType) -> int:
        if isinstance(argument, Number):
            passed_as = dtype if dtype in FLOATS else INT64
            return self.cast(self.add("number", passed_as, detail=argument.slot), dtype)
        self.operands[argument.slot] = argument
        return self.cast(self.add("load", argument.dtype, detail=argument.slot), dtype)


class NumberPacker:
    """Lays a call's numbers out as its formulas read them."""

    def __init__(self, *formulas: Formula) -> None:
        types = {slot: dtype for formula in formulas for slot, dtype in number_slots(formula).items()}
        self._types = [types[slot] for slot in range(len(types))]
        codes = {FLOAT32: "f4x", FLOAT64: "d", INT64: "q"}
        self._struct = struct.Struct("=" + "".join(codes[dtype] for dtype in self._types))

    def __call__(self, numbers: Sequence[Any]) -> bytes:
        try:
            return self._struct.pack(*numbers)
        except (OverflowError, struct.error):
            return self._struct.pack(*map(_narrow, numbers, self._types))


def _narrow(number: Any, dtype: DType) -> Any:
    """Floats overflow to infinity, and an unsigned integer keeps its 64 bits."""
    if dtype == INT64 and -(2**63) <= number < 2**64:
        return (number + 2**63) % 2**64 - 2**63
    if dtype == INT64 or (isinstance(number, int) and number.bit_length() > 1023):
        raise ValueError(f"the integer {number} is too large for {dtype}")
    with np.errstate(over="ignore"):
        return float(dtype.type(float(number)))


class Prepared(NamedTuple):
    """A validated call, ready to run on any arrays and numbers that fit its description."""

    result: Operand
    launch: Callable[[tuple[Array, ...], bytes], None]
    pack_numbers: NumberPacker
