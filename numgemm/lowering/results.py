"""Where a result goes: to a new array, to the caller's `out`, or to `out` by way of a new array."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from numgemm.core.dtypes import DType
from numgemm.core.strides import MAX_DIMENSIONS, Shape, Strides, may_overlap_itself, stretch
from numgemm.lowering import byte_order, elementwise
from numgemm.lowering.layout import Layout, physical_shape
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Inputs, Overlap, Program

# Adds the work that a request describes to a program.
Lowering = Callable[[Program, Any], None]


def lower(lowering: Lowering, request: Any, inputs: Inputs) -> Program:
    program = Program(inputs)
    lowering(program, request)
    for stand_in, out in program.detours:
        elementwise.copy(program, stand_in, out)
    if (written := program.results + program.outs) and all([0 in program.shapes[x.place] for x in written]):
        # Work that only leads to empty results could still be endless, or need more memory than there is.
        program.work.clear()
        program.new_arrays = {x.place: program.new_arrays[x.place] for x in program.results}
    if inputs.swapped:
        byte_order.swap_on_loading(program)
    return program


def require_distinct_elements(shape: Shape, strides: Strides, dtype: DType) -> None:
    if may_overlap_itself(shape, strides, dtype.itemsize):
        raise ValueError(f"out's elements may overlap each other: shape {shape}, strides {strides}")


def destination(
    program: Program,
    out: Operand | None,
    shape: Shape,
    dtype: DType,
    layout: Layout | None = None,
    exclusive: Container[object] = (),
    most_dimensions: int = MAX_DIMENSIONS,
) -> Operand:
    """The array to compute a result into.

    An input may lie on `out` element for element, unless it is `exclusive`: one whose elements are not
    read just before the same element of the result is stored.
    """
    if len(shape) > most_dimensions:
        raise ValueError(f"the operands give a result of shape {shape}: at most {most_dimensions} dimensions")
    if out is None:
        program.results.append(result := program.new(shape, dtype, layout))
        return result
    if program.shapes[out.place] != shape:
        raise ValueError(f"out has the shape {program.shapes[out.place]}, but the result has {shape}")
    program.outs.append(out)
    physical = physical_shape(layout, shape) if layout else shape
    require_distinct_elements(physical, program.strides[out.place], out.dtype)
    for overlap in program.inputs.overlaps:
        if overlap.out == out and (overlap.operand in exclusive or not _coincide(program, overlap)):
            program.detours.append((stand_in := program.new(shape, dtype, layout), out))
            return stand_in
    return out


def _coincide(program: Program, overlap: Overlap) -> bool:
    x, out, starts_there = overlap
    if not starts_there or x.dtype.itemsize != out.dtype.itemsize or x.layout != out.layout:
        return False
    ours, theirs = ((program.shapes[y.place], program.strides[y.place]) for y in (x, out))
    rank = len(theirs[0])
    return ours == theirs or (not x.layout and stretch(*ours, rank) == stretch(*theirs, rank))
