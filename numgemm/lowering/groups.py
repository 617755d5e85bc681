"""Lines an array up with the terms that each group along one of its axes shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from numgemm.core.dtypes import FLOAT32
from numgemm.core.strides import stretch
from numgemm.lowering import elementwise
from numgemm.lowering.operands import Argument, Operand, Recipe
from numgemm.lowering.program import Program


def split_groups(
    program: Program,
    size: int | None,
    per_element: Sequence[Argument | None],
    per_group: Sequence[Argument | None],
    axis: int = -2,
) -> Iterator[list[Any]]:
    """Views that broadcast together, with `axis` split into (group, place in it).

    Whole groups come first, and then a short one. The first array gives the shape.
    """
    if size is None:
        yield [*per_element, *per_group]
        return
    assert per_element[0] is not None
    shape = program.shape(per_element[0])
    axis %= len(shape)

    def groups(x: Argument | None, first: int, count: int, height: int) -> Argument | None:
        if not isinstance(x, Operand):
            return x
        strides = stretch(program.shapes[x.place], program.strides[x.place], len(shape))
        sizes, step = (*shape[:axis], count, height, *shape[axis + 1 :]), strides[axis]
        return program.view(x, sizes, (*strides[:axis], step * height, *strides[axis:]), first * step)

    whole, rest = divmod(shape[axis], size)
    for first, count, height in ((0, whole, size), (whole, 1, rest)):
        if count and height and 0 not in shape:
            yield [groups(x, first * size, count, height) for x in per_element] + [
                groups(x, first, count, 1) for x in per_group
            ]


def dequantize(
    program: Program,
    result: Operand,
    values: Operand,
    terms: Sequence[Argument | None],
    group_size: int | None,
) -> None:
    """`terms` are the scale, the zero point, the offset and any more to subtract."""
    for out, x, scale, zero_point, offset, *more in split_groups(
        program, group_size, [result, values], terms
    ):
        recipe, steps = Recipe(), [("sub", zero_point), ("mul", scale), ("add", offset)]
        y = recipe.fold(recipe.read(x, FLOAT32), steps + [("sub", term) for term in more])
        elementwise.store(program, out, recipe.fused(y, FLOAT32))
