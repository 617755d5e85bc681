"""A program: the launches that serve a call, and the arrays that they need beside the caller's.

Lowering writes one from descriptions alone. It allocates nothing and runs nothing, so the same code
serves a call, the compiling of a plan and the checks of a lazy call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numgemm.core.dtypes import DType
from numgemm.core.problems import Problem
from numgemm.core.strides import Shape, Strides, broadcasts_to, dense
from numgemm.lowering.layout import Layout, physical_shape
from numgemm.lowering.operands import Argument, NumberPacker, Operand


class Overlap(NamedTuple):
    """An input whose bytes may meet those of an `out`."""

    operand: Operand
    out: Operand
    starts_there: bool


class Inputs(NamedTuple):
    """What lowering knows of a call's arrays, by their places. A blocked one's shape is the logical one."""

    shapes: tuple[Shape, ...]
    strides: tuple[Strides, ...]
    overlaps: tuple[Overlap, ...] = ()
    has_float64: bool = True  # of the device
    swapped: tuple[int, ...] = ()  # the places of those in the other byte order
    integers: tuple[int, ...] = ()  # the call's own that shape its work, as an index does


class Work(NamedTuple):
    problem: Problem
    operands: Sequence[Operand]  # in its slots
    packer: NumberPacker


class Program:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.shapes, self.strides = list(inputs.shapes), list(inputs.strides)
        self.has_overlaps = bool(inputs.overlaps)
        self.work: list[Work] = []
        self.new_arrays: dict[int, tuple[Shape, DType]] = {}  # by place, with their physical shapes
        self.views: dict[int, tuple[int, int]] = {}  # the array that each lies in, and how many bytes in
        self.results: list[Operand] = []  # the new arrays that the caller gets
        self.outs: list[Operand] = []  # the caller's arrays that get a result
        self.lengths: list[int] = []  # sizes that launches read as numbers, after those of the call
        # From a call's numbers and the `lengths`, all that its launches read. It runs first, and may raise.
        self.arithmetic: Callable[[list[Any]], list[Any]] | None = None
        self.detours: list[tuple[Operand, Operand]] = []  # each new array that stands in for an `out`

    def shape(self, argument: Argument) -> Shape:
        return self.shapes[argument.place] if isinstance(argument, Operand) else ()

    def new(self, shape: Shape, dtype: DType, layout: Layout | None = None) -> Operand:
        physical = physical_shape(layout, shape) if layout else shape
        if math.prod(physical) * dtype.itemsize >= 2**62:
            raise MemoryError(f"a result of shape {shape} and type {dtype} is too large")
        self.new_arrays[len(self.shapes)] = physical, dtype
        return self._add(shape, dense(physical, dtype.itemsize), dtype, layout)

    def view(self, operand: Operand, shape: Shape, strides: Strides, offset: int = 0) -> Operand:
        """Of the same memory, `offset` bytes further on. The caller checks the bounds."""
        base, start = self.views.get(operand.place, (operand.place, 0))
        self.views[len(self.shapes)] = base, start + offset
        return self._add(shape, strides, operand.dtype, None)

    def _add(self, shape: Shape, strides: Strides, dtype: DType, layout: Layout | None) -> Operand:
        self.shapes.append(shape)
        self.strides.append(strides)
        return Operand(len(self.shapes) - 1, dtype, layout)

    def require_broadcast(self, name: str, argument: Argument | None, shape: Shape) -> None:
        if argument is not None and not broadcasts_to(own := self.shape(argument), shape):
            raise ValueError(f"{name} of shape {own} does not broadcast to the result, {shape}")
