"""Attention's schedule. The rows of all heads that share their keys lie side by side in one tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, minimum
from numgemm.core.dtypes import BY_NAME, INT64
from numgemm.core.problems import MASK, QUERIES
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Strided, divide
from numgemm.gpu.tiles.sources import Source

HEADS = ROWS + 1


class AttentionFields(NamedTuple):
    """Python's integers on the host, and run-time ones in a kernel."""

    n: Any
    d: Any
    reach: Any  # row i sees keys up to i + reach
    part_length: Any  # the keys that a group takes; the parts are an axis outside all others
    part_stride: Any  # in scratch; 0 if the kernel writes the result itself


class HeadRows:
    """The rows of one matrix, and once it is placed, a group's tile of them with its range of keys."""

    def __init__(self, arguments: Arguments, type_names: Sequence[str], height: int) -> None:
        """Each slot has a type. The last slot is the scratch, whose type is the working one."""
        self.arguments, self.types, self._height = arguments, [BY_NAME[name] for name in type_names], height
        self.scratch, self.working = len(self.types) - 1, self.types[-1]
        self.mask_type = self.types[MASK] if self.scratch > MASK else None
        self.fields = AttentionFields(*arguments.fields()[: len(AttentionFields._fields)])
        self._heads, self.e = arguments.size(HEADS), arguments.size(COLUMNS)
        self.count = arguments.size(ROWS) * self._heads
        self.tiles = ceil_div(self.count, height)

    def place(self, matrix: Value, turn: Value) -> None:
        """The last rows see the most keys, so they have the first turn."""
        self.top = (self.tiles - 1 - turn) * self._height
        self.addresses, self.part = self.arguments.locate(matrix, range(len(self.types)), HEADS + 1)
        self.start = self.part * self.fields.part_length
        self.stop = self.end_of(self.query_and_head(self.top + (self._height - 1))[0])

    def query_and_head(self, row: Value, is_inside: bool = False) -> tuple[Value, Value]:
        """Rows past the last repeat it."""
        return divide(row if is_inside else minimum(row, self.count - 1), self._heads)

    def end_of(self, query: Value) -> Value:
        """Of the keys that it sees in this group's part."""
        end = minimum(self.start + self.fields.part_length, self.fields.n)
        return minimum(query + self.fields.reach + 1, end)

    def line(self, slot: int, query: Value, head: Value) -> Strided:
        matrix = self.arguments.matrix(slot, self.addresses[slot])
        head_stride = self.arguments.stride(slot, HEADS)
        skipped = cast(query, INT64) * matrix.row_stride + cast(head, INT64) * head_stride
        return matrix._replace(address=matrix.address + skipped)


@dataclass(frozen=True)
class QuerySource(Source):
    rows: HeadRows

    def find(self, line: Value, further: range, offset: Value) -> Iterator[tuple[Value, Value]]:
        rows = self.rows
        for row in (rows.top + line + distance for distance in further):
            query = rows.line(QUERIES, *rows.query_and_head(row, is_inside=True))
            yield query.address + offset, row < rows.count


@dataclass(frozen=True)
class KeySource(Source):
    """Of the keys or the values, from the `first` up to the last that a tile sees."""

    matrix: Strided
    first: Value
    stop: Value

    def find(self, line: Value, further: range, offset: Value) -> Iterator[tuple[Value, Value]]:
        address, stride, _ = self.matrix
        address += cast(self.first + line, INT64) * stride
        for distance in further:
            yield address + stride * distance + offset, self.stop - self.first - line > distance
