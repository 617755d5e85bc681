"""Lowers running totals along an axis."""

from __future__ import annotations

from numgemm.core.formula import Reduction
from numgemm.core.problems import Scan
from numgemm.core.strides import stretch
from numgemm.lowering import elementwise
from numgemm.lowering.operands import NumberPacker, Operand
from numgemm.lowering.program import Program, Work


def cumulate(program: Program, target: Operand, source: Operand, axis: int, reduction: Reduction) -> None:
    """The arrays do not overlap. They have one shape and type: a float or integer of 32 or 64 bits."""
    shape, operands = program.shape(target), (target, source)
    if 0 in shape:
        return
    axis %= len(shape)
    strides = [stretch(program.shape(x), program.strides[x.place], len(shape)) for x in operands]
    outer, merged = elementwise.in_memory_order((*shape[:axis], 1, *shape[axis + 1 :]), strides)
    steps = tuple([(*rest, own[axis]) for rest, own in zip(merged, strides, strict=True)])
    problem = Scan((*outer, shape[axis]), (target.dtype, source.dtype), steps, reduction)
    program.work.append(Work(problem, operands, NumberPacker()))
