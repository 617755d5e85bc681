"""Lines a matrix up with the scales that each group of its rows shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from numgemm.core.strides import stretch
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.program import Program


def split_groups(
    program: Program, size: int | None, per_row: Sequence[Operand], per_group: Sequence[Argument | None]
) -> Iterator[list[Any]]:
    """Views that broadcast together, as (group, row in it, column): whole groups, then a short one."""
    if size is None:
        yield [*per_row, *per_group]
        return
    rows, columns = program.shape(per_row[0])

    def groups(x: Argument | None, first_row: int, count: int, height: int) -> Argument | None:
        if not isinstance(x, Operand):
            return x
        down, across = stretch(program.shapes[x.place], program.strides[x.place], 2)
        return program.view(x, (count, height, columns), (down * height, down, across), first_row * down)

    for first, count, height in ((0, rows // size, size), (rows // size, 1, rows % size)):
        if count and height and columns:
            yield [groups(x, first * size, count, height) for x in per_row] + [
                groups(x, first, count, 1) for x in per_group
            ]
