"""A warp's two products: queries by keys, and weights by values.

Scores and weights never leave the registers, since a thread holds the same pairs of a block of sums as of a
block of `a`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numgemm.codegen.control import Variable, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import FLOAT32, INT32, UINT32
from numgemm.core.problems import KEYS, QUERIES, VALUES, A
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import (
    assign,
    from_words,
    rounded_pairs,
)
from numgemm.gpu.matrix.attention.group import Group
from numgemm.gpu.matrix.attention.lines import SQUARE, StagedLines
from numgemm.gpu.tiles.instructions import BLOCK_LINES, Instruction

ALONG_ROW, ALONG_COLUMN = (1, 2), (4, 8, 16)  # the distances between a block's threads

Square = dict[tuple[int, int], Value]
Rows = list[list[Value]]  # for each block of rows
Pairs = list[list[Variable]]  # for each block of rows, a thread's two sums of each block of columns


def zeros(rows: int, columns: int) -> Pairs:
    return [[Variable(constant(0, FLOAT32)) for _ in range(columns)] for _ in range(rows)]


def _multiply(instruction: Instruction, sums: Pairs, corner: tuple[int, int], a: Square, b: Square) -> None:
    """`b` is by block of columns, and then of K. `corner` counts blocks."""
    for k, column in itertools.product(range(0, 2, instruction.extent[2]), range(len(b) // 2)):
        first = 2 * (corner[1] + column)
        cells = [cell for i, _ in instruction.sum_blocks for cell in sums[corner[0] + i][first : first + 2]]
        left = [a[i, k + j] for i, j in instruction.a_blocks]
        right = [b[column, k + j] for _, j in instruction.b_blocks]
        assign(cells, instruction.multiply([cell.value for cell in cells], left, right))


def across(gpu: GpuTarget, x: Value, distances: Iterable[int], join: Callable[..., Value]) -> Value:
    for distance in distances:
        x = join(x, gpu.exchange(x.view(UINT32), constant(distance, INT32)).view(x.dtype))
    return x


class Products:
    """The queries lie at the start of local memory, and a warp's keys or values at `start`."""

    layout = StagedLines
    # Whether keys and values each arrive while the other is multiplied. If not, both are copied straight
    # into the second of two stages, which spares a barrier.
    in_turns = True

    def __init__(self, group: Group) -> None:
        self._group, design, tile = group, group.design, group.tile
        self.lines = {
            slot: self.layout(
                group.gpu, instruction, group.source(slot),
                shape=(count, tile.width), threads=tile.threads, place=place,
            )
            for slot, instruction, count, place in [
                (QUERIES, design.scoring, tile.rows, self._place_of_row),
                (KEYS, design.scoring, tile.side, group.place_of_key),
                (VALUES, design.weighing, tile.side, group.place_of_key),
            ]
        }  # fmt: skip

    def _place_of_row(self, row: Any) -> Any:
        return row

    def share_lines(self) -> None:
        """Lets all warps multiply the lines that each thread has brought."""
        self._group.gpu.barrier()

    def score(self, start: Value, meanwhile: Callable[[], None]) -> Pairs:
        meanwhile()
        group, tile = self._group, self._group.tile
        scores, top = zeros(len(group.own_rows), group.run), group.warp_top * tile.line_bytes
        for k in range(0, tile.width, SQUARE):
            rows = [self.lines[QUERIES].square(top, row, k, "a") for row in range(0, tile.warp_rows, SQUARE)]
            for key in range(0, group.warp_keys, SQUARE):
                b = self.lines[KEYS].square(start, key, k, "b")
                for row, a in enumerate(rows):
                    _multiply(group.design.scoring, scores, (2 * row, key // BLOCK_LINES), a, b)
        return scores

    def total(self, sums: Sequence[Variable]) -> Value:
        """Of a row's weights."""
        return sums[-1].value

    def _terms(self, weights: Sequence[Value]) -> list[list[Value]]:
        dtype, terms = self._group.design.weighing.types[A], []
        for _ in range(self._group.design.terms):
            terms.append(rounded_pairs(weights, dtype))
            taken = from_words(terms[-1], dtype)
            weights = [x - cast(y, FLOAT32) for x, y in zip(weights, taken, strict=True)]
        return terms[::-1]

    def add_values(self, start: Value, sums: Pairs, weights: Rows, kept: Sequence[Value]) -> None:
        """Adds to the totals too. If there are words in `kept`, they mask each pair of keys' values."""
        design, width, rows = (
            self._group.design,
            self._group.tile.width,
            [self._terms(row) for row in weights],
        )
        (ones,) = rounded_pairs([constant(1, FLOAT32)] * 2, design.weighing.types[A])
        keys, columns = (
            range(0, self._group.warp_keys // BLOCK_LINES, 2),
            range(0, width // BLOCK_LINES + 1, 2),
        )

        def add(sums: Pairs, key: int, column: int, first: int) -> None:
            b = {(0, 0): ones, (0, 1): ones}
            if column != columns[-1]:
                found = (
                    self.lines[VALUES]
                    .square(start, key * BLOCK_LINES, column * BLOCK_LINES, "transposed")
                    .items()
                )
                b = {(j, k): word & kept[key + k] if kept else word for (k, j), word in found}
            for term, row in itertools.product(range(design.terms), range(0, len(rows), 2)):
                a = {(i, k): rows[row + i][term][key + k] for i in range(2) for k in range(2)}
                _multiply(design.weighing, sums, (row, first), a, b)

        if design.terms == 1:
            for key, column in itertools.product(keys, columns):
                add(sums, key, column, column)
            return
        # The instruction rounds toward zero, which a long sum would show. Without a branch around each
        # square of columns, the compiler works on all of them at once, and spills.
        for column in columns:
            with when(self._group.e > column * BLOCK_LINES % width):
                step = zeros(len(rows), 4)
                for key in keys:
                    add(step, key, column, 0)
                for row, news in zip(sums, step, strict=True):
                    for cell, new in zip(row[2 * column :], news, strict=False):
                        cell.value += new.value
