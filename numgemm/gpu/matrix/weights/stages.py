"""What a stage holds beside the factors' sheets: the scales and other terms of their groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, minimum, select
from numgemm.core.dtypes import INT32, INT64, UINT32, DType
from numgemm.core.problems import Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import Strided
from numgemm.gpu.common.family import ceil_power_of_two
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import load_element, scalars, vector

_RATIO_BITS = 30  # of the fixed-point number that turns a piece's index into its group's


def groups_a_piece(problem: Product, piece: int) -> int | None:
    """The fixed-point ratio of groups to pieces, or None if it is too coarse for this K."""
    if problem.group_size >= problem.k:
        return 0
    each = problem.group_size // piece
    return None if ceil_div(problem.k, piece) * each >> _RATIO_BITS else ceil_div(1 << _RATIO_BITS, each)


class Table(NamedTuple):
    """A few words for each piece of a step and each line."""

    start: int
    lines: int
    pieces: int
    words: int

    @property
    def entries(self) -> int:
        return self.lines * self.pieces if self.words else 0

    @property
    def entry_words(self) -> int:
        return ceil_power_of_two(self.words)

    @property
    def end(self) -> int:
        return self.start + self.entries * self.entry_words * 4

    def offset(self, piece: Value, line: Value) -> Value:
        return (piece * self.lines + line) * (self.entry_words * 4)

    def read(self, gpu: GpuTarget, corner: Value, pieces: int, lines: int) -> list[Value]:
        if not self.words:
            return []
        offset = corner + (self.start + (pieces * self.lines + lines) * self.entry_words * 4)
        return scalars(gpu.load_local(offset, UINT32, self.entry_words * (self.words > 1)))[: self.words]


@dataclass
class TermFeed:
    """Fills a table by way of registers. Pieces past the last get zeros."""

    gpu: GpuTarget
    table: Table
    sources: dict[int, tuple[Strided, DType]]  # with lines for rows, from the first, and groups for columns
    words: Callable[[dict[int, Value]], list[Value]]  # of an entry, from its elements in those slots
    lines: Value
    pieces: tuple[Value, Value]  # the first, and where they end
    groups_a_piece: Value  # in fixed point

    def _piece(self, step: Value, piece: Value) -> Value:
        return self.pieces[0] + step * self.table.pieces + piece

    def load(self, step: Value, piece: Value, line: Value) -> list[Value]:
        """The elements of an entry."""
        piece = minimum(self._piece(step, piece), self.pieces[1] - 1)
        x, y = (cast(x.view(UINT32), INT64) for x in (piece, self.groups_a_piece))
        place = minimum(line, self.lines - 1), cast(x * y >> _RATIO_BITS, INT32)
        return [load_element(matrix.at(*place), dtype) for matrix, dtype in self.sources.values()]

    def store(self, stage: Value, step: Value, piece: Value, line: Value, elements: list[Value]) -> None:
        table, is_inside = self.table, self._piece(step, piece) < self.pieces[1]
        words = self.words(dict(zip(self.sources, elements, strict=True)))
        words = [
            select(is_inside, x.view(UINT32), 0) for x in words + words[: table.entry_words - len(words)]
        ]
        self.gpu.store_local(stage + table.offset(piece, line) + table.start, vector(words))
