"""A call's arguments as lowering sees them, and how a formula comes to read them.

These descriptions hold no address, value or size. So a formula that was built for one call serves
every call of the same types, and only the geometry is worked out again for a new shape.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgemm.core.arrays import picker
from numgemm.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType
from numgemm.core.formula import Formula, FormulaBuilder
from numgemm.core.problems import NUMBER_BYTES
from numgemm.core.sizes import pinned
from numgemm.lowering.layout import Layout


class Operand(NamedTuple):
    """An array. Its `Program` has its shape and strides, under `place`."""

    place: int
    dtype: DType
    layout: Layout | None = None


class Number(NamedTuple):
    """A scalar on the host. A Python one is `weak`, and its dtype only says what can hold it."""

    place: int  # among the call's numbers
    dtype: DType
    weak: type | None
    convert: Callable[[Any], Any] | None = None  # applied to it at each call
    fixed: float | None = None  # its value, if it is not one of the call's


Argument = Operand | Number


def fixed_number(value: float, dtype: DType = FLOAT64) -> Number:
    """Unlike a formula's constant, it is not compiled in."""
    return Number(-1, dtype, None, None, pinned(value))


class NumberPacker:
    """Lays a call's numbers out as one launch reads them."""

    def __init__(self, numbers: Sequence[tuple[Number, DType]] = ()) -> None:
        self.pairs = tuple(numbers)
        self._numbers, self._types = [n for n, _ in numbers], [dtype for _, dtype in numbers]
        codes = {FLOAT32: "f4x", FLOAT64: "d", INT64: "q"}
        self._pack = struct.Struct("=" + "".join(codes[dtype] for dtype in self._types)).pack
        self.size = NUMBER_BYTES * len(numbers)
        self._fixed = [number.fixed for number in self._numbers]
        # The fixed ones are found from the end of a list that has the call's own first.
        places = [n.place if n.fixed is None else i - len(numbers) for i, n in enumerate(self._numbers)]
        self._pick = picker(places)
        self._converts = any(number.convert for number in self._numbers)
        # Packers with equal keys give equal bytes. Equal fixed numbers may not, such as 0.0 and -0.0.
        self.key: Hashable = tuple(numbers) if all([x is None for x in self._fixed]) else self
        # The bytes, if no call can change them.
        self.constant = self([]) if None not in self._fixed else None

    def __call__(self, numbers: list[Any]) -> bytes:
        values = self._pick(numbers + self._fixed)
        if self._converts:
            values = [n.convert(x) if n.convert else x for n, x in zip(self._numbers, values, strict=True)]
        try:
            return self._pack(*values)
        except (OverflowError, struct.error):
            return self._pack(*map(_narrow, values, self._types))


def _narrow(number: Any, dtype: DType) -> Any:
    """Floats overflow to infinity, and an unsigned integer keeps its 64 bits."""
    if dtype == INT64 and -(2**63) <= number < 2**64:
        return (int(number) + 2**63) % 2**64 - 2**63
    if dtype == INT64 or (isinstance(number, int) and number.bit_length() > 1023):
        raise ValueError(f"the integer {number} is too large for {dtype}")
    with np.errstate(over="ignore"):
        return float(dtype.type(float(number)))


class Slots:
    """The arrays and numbers of one launch, in the order in which its formulas first read them."""

    def __init__(self, *first: Operand, results: int = 1) -> None:
        self.operands, self._results = list(first), results  # the results have the first slots
        self.numbers: dict[tuple[Number, DType], int] = {}
        self._found: dict[Operand, int] = {}

    def of_array(self, operand: Operand) -> int:
        if operand not in self._found:
            self._found[operand] = self._results + len(self.operands)
            self.operands.append(operand)
        return self._found[operand]

    def of_number(self, number: Number, dtype: DType) -> int:
        # Equal fixed numbers stay apart, or a formula would depend on their values.
        distinct = number if number.fixed is None else number._replace(place=-1 - len(self.numbers))
        return self.numbers.setdefault((distinct, dtype), len(self.numbers))

    def packer(self) -> NumberPacker:
        return NumberPacker(list(self.numbers))


class BoundFormula(NamedTuple):
    """A formula, with the arrays in its slots after the results, and the packer of its numbers."""

    formula: Formula
    operands: tuple[Operand, ...]
    packer: NumberPacker


class Recipe(FormulaBuilder):
    """Builds a formula over a call's arguments. The formulas of one launch share their `slots`."""

    def __init__(self, slots: Slots | None = None) -> None:
        super().__init__()
        self.slots = slots or Slots()

    def read(self, argument: Argument, dtype: DType, per_row: bool = False) -> int:
        if isinstance(argument, Number):
            passed_as = dtype if dtype in FLOATS else INT64
            term = self.add("number", passed_as, detail=self.slots.of_number(argument, passed_as))
        else:
            term = self.add(
                "load_row" if per_row else "load", argument.dtype, detail=self.slots.of_array(argument)
            )
        return self.cast(term, dtype)

    def fold(self, x: int, steps: Sequence[tuple[str, Argument | None]]) -> int:
        """Combines `x` with each argument that is there, in turn and in `x`'s type."""
        for op, argument in steps:
            x = x if argument is None else self.apply(op, x, self.read(argument, self.dtype(x)))
        return x

    def fused(self, result: int, dtype: DType) -> BoundFormula:
        """With `result` stored as `dtype`."""
        return BoundFormula(
            self.finish(self.store(result, dtype)), tuple(self.slots.operands), self.slots.packer()
        )

    def fused_rows(self, *results: tuple[int, DType]) -> BoundFormula:
        """With each term stored as its type, in the slot of its position."""
        writes = [self.add("write", t, self.store(x, t), detail=slot) for slot, (x, t) in enumerate(results)]
        return BoundFormula(self.finish(writes[-1]), tuple(self.slots.operands), self.slots.packer())
