"""Lowers a formula over rows, which may reduce them and may have several results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numgemm.core.dtypes import DType
from numgemm.core.formula import Reduction
from numgemm.core.problems import Rows
from numgemm.core.strides import Shape, Strides, merge_axes, stretch
from numgemm.lowering import elementwise
from numgemm.lowering.operands import BoundFormula, Operand, Recipe
from numgemm.lowering.program import Program, Work

# Totals that lie in another order than their inputs are copied there, if runs are so short and rows so long.
_SHORT_RUN, _LONG_ROW = 64, 8
_WORTH_A_COPY = 2**14  # elements


def store(
    program: Program, shape: Shape, results: Sequence[Operand], fused: BoundFormula, axis: int | None = -1
) -> None:
    """Every array broadcasts to `shape`, and those with one element for each row have size 1 along `axis`.

    With no `axis`, the formula has nothing that belongs to rows, so the densest run of memory serves as one.
    """
    operands, rank = (*results, *fused.operands), len(shape)
    strides = [stretch(program.shapes[x.place], program.strides[x.place], rank) for x in operands]
    if axis is not None and (crossing := _crossing(shape, strides, len(results), axis % rank)):
        order, others, are_all = crossing
        if are_all and len({own[-1] for own in others.values()}) == 1:
            return _store_and_copy(program, shape, results, fused, axis, next(iter(others.values())))
        turned = [
            elementwise.copy(
                program, _seen_as(program, x, shape), _new_in_order(program, shape, order, x.dtype)
            )
            if slot in others
            else x
            for slot, x in enumerate(fused.operands, len(results))
        ]
        return store(program, shape, results, fused._replace(operands=tuple(turned)), axis)
    # Follow the array through memory that moves along the most axes.
    leader = min(strides, key=lambda steps: steps.count(0))
    outer = sorted(range(rank), key=lambda i: -abs(leader[i]))
    if axis is not None:
        outer.remove(axis := axis % rank)
    sizes, merged = merge_axes(
        tuple([shape[i] for i in outer]), [tuple([s[i] for i in outer]) for s in strides]
    )
    if 0 in sizes:
        return
    if axis is not None and _are_in_the_way(shape, strides, len(results), outer, axis, sizes):
        return _store_and_copy(program, shape, results, fused, axis, outer)
    if axis is not None:
        sizes, merged = (
            (*sizes, shape[axis]),
            tuple([(*m, s[axis]) for m, s in zip(merged, strides, strict=True)]),
        )
    missing = max(2 - len(sizes), 0)
    sizes, merged = (1,) * missing + sizes, tuple([(0,) * missing + steps for steps in merged])
    problem = Rows(sizes, tuple([x.dtype for x in operands]), merged, fused.formula)
    program.work.append(Work(problem, operands, fused.packer))


def _store_and_copy(
    program: Program,
    shape: Shape,
    results: Sequence[Operand],
    fused: BoundFormula,
    axis: int,
    order: list[int],
) -> None:
    """The results are made with their axes in that order, and then copied to their places."""
    made = [_new_in_order(program, shape, order, x.dtype) for x in results]
    store(program, shape, made, fused, axis)
    for own, result in zip(made, results, strict=True):
        elementwise.copy(program, own, _seen_as(program, result, program.shape(own)))


def _seen_as(program: Program, x: Operand, shape: Shape) -> Operand:
    return program.view(x, shape, stretch(program.shape(x), program.strides[x.place], len(shape)))


def _crossing(
    shape: Shape, strides: list[Strides], count: int, axis: int
) -> tuple[list[int], dict[int, list[int]], bool] | None:
    """Finds the inputs whose densest axis, and order of rows, differ from those of the `count` results.

    A tile has only two axes, so it would waste most of each line of memory that it touches. This gives the
    results' order of axes, each such slot's own, and whether they are all the inputs of full size.
    """
    if len(shape) < 3 or len(moving := [i for i, size in enumerate(shape) if size > 1]) < 3:
        return None
    orders = {
        slot: sorted(moving, key=lambda i: -abs(steps[i]))
        for slot, steps in enumerate(strides)
        if all([steps[i] for i in moving])
    }
    if not orders.keys() >= {*range(count)}:
        return None
    rows = {slot: [i for i in order if i != axis] for slot, order in orders.items()}
    others = {
        slot: order
        for slot, order in orders.items()
        if slot >= count and order[-1] != orders[0][-1] and rows[slot] != rows[0]
    }
    if not others or math.prod(shape) < _WORTH_A_COPY:
        return None
    return orders[0], others, len(others) == len(orders) - count


def _are_in_the_way(
    shape: Shape, strides: list[Strides], count: int, outer: list[int], axis: int, merged: Shape
) -> bool:
    """Whether the `count` results have an element for each row, and alone keep rows in short runs."""
    if len(merged) < 2 or merged[-1] >= _SHORT_RUN or shape[axis] < _LONG_ROW or len(strides) == count:
        return False
    if any([steps[axis] != 0 for steps in strides[:count]]):
        return False
    alone = merge_axes(
        tuple([shape[i] for i in outer]), [tuple([s[i] for i in outer]) for s in strides[count:]]
    )
    return alone[0][-1] > merged[-1]


def _new_in_order(program: Program, shape: Shape, order: list[int], dtype: DType) -> Operand:
    """It has size 1 along any axis that the order lacks."""
    made = program.new(tuple([shape[i] for i in order]), dtype)
    steps = dict(zip(order, program.strides[made.place], strict=True))
    sizes = tuple([size if i in steps else 1 for i, size in enumerate(shape)])
    return program.view(made, sizes, tuple([steps.get(i, 0) for i in range(len(shape))]))


def combine(program: Program, totals: Operand, axis: int, result: Operand, reduction: Reduction) -> None:
    """Folds an axis of partial totals, which the result lacks."""
    shape, strides, recipe = program.shape(totals), [*program.strides[result.place]], Recipe()
    strides.insert(axis, 0)
    combined = recipe.fused_rows((recipe.reduce(reduction, recipe.read(totals, result.dtype)), result.dtype))
    store(program, shape, [program.view(result, shape, tuple(strides))], combined, axis)
