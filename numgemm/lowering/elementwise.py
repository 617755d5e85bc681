"""Lowers a formula over broadcast or blocked arrays to elementwise problems."""

from __future__ import annotations

from collections.abc import Sequence

from numgemm.core.cache import memoized
from numgemm.core.dtypes import FLOAT32, DType
from numgemm.core.problems import OUT, Elementwise
from numgemm.core.strides import Shape, Strides, merge_axes, stretch
from numgemm.lowering import layout as layouts
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import BoundFormula, Operand, Recipe
from numgemm.lowering.program import Program, Work


def store(program: Program, out: Operand, fused: BoundFormula) -> None:
    """Store the formula's result at each index of `out`. Blocked operands share one layout."""
    operands, shapes, shape = (out, *fused.operands), program.shapes, program.shapes[out.place]
    if 0 in shape:
        return
    for operand in operands:
        if operand.layout:
            return _store_blocked(program, operand.layout, operands, fused)
    strides = [stretch(shapes[x.place], program.strides[x.place], len(shape)) for x in operands]
    _add(program, shape, operands, strides, fused)


def in_memory_order(shape: Shape, strides: Sequence[Strides]) -> tuple[Shape, tuple[Strides, ...]]:
    """With as few axes as possible, but at least one, that follow the result through memory."""
    leader = strides[OUT]
    order = sorted(range(len(shape)), key=lambda axis: -abs(leader[axis]))
    if order != sorted(order):
        shape, strides = tuple(shape[i] for i in order), [tuple(s[i] for i in order) for s in strides]
    shape, merged = merge_axes(shape, strides)
    return (shape, merged) if shape else ((1,), ((0,),) * len(merged))


def _add(
    program: Program,
    shape: Shape,
    operands: Sequence[Operand],
    strides: list[Strides],
    fused: BoundFormula,
) -> None:
    shape, merged = in_memory_order(shape, strides)
    problem = Elementwise(shape, tuple([x.dtype for x in operands]), merged, fused.formula)
    program.work.append(Work(problem, operands, fused.packer))


def _store_blocked(
    program: Program, layout: Layout, operands: Sequence[Operand], fused: BoundFormula
) -> None:
    out = operands[OUT]
    for box in layouts.boxes(layout, program.shape(out)):
        if box.padding and not out.layout:
            continue
        used = operands[:1] if box.padding else operands
        strides = [_digit_strides(program, x, layout, slot == OUT) for slot, x in enumerate(used)]
        start = [box.start[d.axis] // d.step % (d.size or 2**63) for d in layout]
        corners = [
            program.view(x, box.sizes, s, sum(i * stride for i, stride in zip(start, s, strict=True)))
            for x, s in zip(used, strides, strict=True)
        ]
        _add(program, box.sizes, corners, strides, _constant(0, out.dtype) if box.padding else fused)


def _digit_strides(program: Program, operand: Operand, layout: Layout, is_result: bool) -> Strides:
    """The operand's stride along each physical axis of `layout`."""
    shape, strides = program.shapes[operand.place], program.strides[operand.place]
    if operand.layout:
        # The padding of a result must still be reached along an axis of size 1.
        moves = [is_result or shape[digit.axis] != 1 for digit in layout]
        return tuple(stride * move for stride, move in zip(strides, moves, strict=True))
    logical = stretch(shape, strides, layouts.rank(layout))
    return tuple(logical[digit.axis] * digit.step for digit in layout)


@memoized
def _constant(value: int, dtype: DType) -> BoundFormula:
    recipe = Recipe()
    return recipe.fused(recipe.constant(value, FLOAT32), dtype)


@memoized
def _identity(source: Operand) -> BoundFormula:
    recipe = Recipe()
    return recipe.fused(recipe.read(source, source.dtype), source.dtype)


def fill(program: Program, target: Operand, value: int) -> Operand:
    store(program, target, _constant(value, target.dtype))
    return target


def copy(program: Program, source: Operand, target: Operand) -> Operand:
    """Between arrays of one type that do not overlap."""
    store(program, target, _identity(source))
    return target
