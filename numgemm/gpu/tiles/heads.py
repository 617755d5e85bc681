"""Attention's schedule. The rows of all heads that share their keys lie side by side in one tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.attention import SoftCap
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import BOOL, BY_NAME, INT64
from numgemm.core.problems import LEFT, MASK, QUERIES, RIGHT, AttentionForm
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Strided, divide
from numgemm.gpu.common.runs import VECTOR_BYTES, load_element
from numgemm.gpu.tiles.sources import Source

HEADS = ROWS + 1


class AttentionFields(NamedTuple):
    """Python's integers on the host, and run-time ones in a kernel."""

    n: Any
    d: Any
    reach: Any  # row i sees no key past i + reach
    parts: Any  # of the keys; they are an axis outside all others
    part_length: Any  # the keys that a group takes, unless steps are dealt
    part_stride: Any  # in scratch; 0 if the kernel writes the result itself


class HeadRows:
    """The rows of one matrix, and once it is placed, a group's tile of them with its range of keys."""

    def __init__(
        self, arguments: Arguments, type_names: Sequence[str], form: AttentionForm, height: Any
    ) -> None:
        """Each slot has a type. The last slot is the scratch, whose type is the working one."""
        self.arguments, self.types, self._height = arguments, [BY_NAME[name] for name in type_names], height
        self.form, self.scratch, self.working = form, len(self.types) - 1, self.types[-1]
        self.mask_type = self.types[MASK] if form.has_mask else None
        self.fields = AttentionFields(*arguments.fields()[: len(AttentionFields._fields)])
        self._heads, self.e, m = arguments.size(HEADS), arguments.size(COLUMNS), arguments.size(ROWS)
        self.count = m * self._heads
        self.tiles = ceil_div(self.count, height)
        self.cap = SoftCap.read(arguments.number, self.working) if form.is_capped else None
        self.lead = self.fields.reach
        if form.is_windowed:  # Row i sees keys from `i + lag` to `i + lead`.
            n = self.fields.n
            left, right = (
                cast(minimum(arguments.number(side, INT64), cast(most, INT64)), n.dtype)
                for side, most in ((LEFT, n), (RIGHT, m))
            )
            self.lag, self.lead = n - m - left, minimum(self.lead, n - m + right)

    def place(self, matrix: Value, turn: Value, side: int, has_chart: bool = False) -> None:
        """The last rows see the most keys, so they have the first turn.

        The group takes steps of `side` keys, which lie `stride` apart. Where a window or a chart leaves
        keys out, the steps are dealt to the parts in turn, so that each still gets its share of the work.
        """
        self.turn, self.top, fields = turn, (self.tiles - 1 - turn) * self._height, self.fields
        self.addresses, self.part = self.arguments.locate(matrix, range(len(self.types)), HEADS + 1)
        self.origin = self.start_of(self.query_and_head(self.top)[0])  # of the steps of all parts
        if self.form.is_windowed and self.form.has_mask:
            # A mask is quickest to load in aligned runs, but keys before every window may hold anything.
            self.origin = maximum(self.origin & -VECTOR_BYTES, self.lag)
        self._side, self.is_dealt = side, has_chart or self.form.is_windowed
        if self.is_dealt:
            self.start, self.stride, self._end = self.origin + self.part * side, fields.parts * side, fields.n
        else:
            self.start, self.stride = self.part * fields.part_length, constant(side, fields.n.dtype)
            self._end = minimum(self.start + fields.part_length, fields.n)
        self.stop = self.end_of(self.last_query())

    def takes(self, key: Value) -> Value:
        """Whether a key between `start` and `stop` lies in one of the group's steps."""
        return (key - self.start) % self.stride < self._side if self.is_dealt else constant(True, BOOL)

    def last_query(self) -> Value:
        return self.query_and_head(self.top + (self._height - 1))[0]

    def query_and_head(self, row: Value, is_inside: bool = False) -> tuple[Value, Value]:
        """Rows past the last repeat it."""
        return divide(row if is_inside else minimum(row, self.count - 1), self._heads)

    def start_of(self, query: Value) -> Value:
        """The first key that the query sees in any part."""
        return maximum(query + self.lag, 0) if self.form.is_windowed else constant(0, query.dtype)

    def end_of(self, query: Value) -> Value:
        """The end of the keys that the query sees in this group's part."""
        return minimum(query + self.lead + 1, self._end)

    def sink(self, head: Value) -> Value:
        """The head's sink, which counts only in the first part of the keys."""
        slot = self.form.sinks_slot
        address = self.addresses[slot] + cast(head, INT64) * self.arguments.stride(slot, HEADS)
        return select(self.part == 0, cast(load_element(address, self.types[slot]), self.working), -math.inf)

    def line(self, slot: int, query: Value, head: Value, address: Value | None = None) -> Strided:
        matrix = self.arguments.matrix(slot, self.addresses[slot] if address is None else address)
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
    """The lines of the keys or the values, from `first` up to the last that a tile sees."""

    matrix: Strided
    first: Value
    stop: Value
    seen: Value | None = None  # If it is there, only the lines that have a bit in it exist.

    def find(self, line: Value, further: range, offset: Value) -> Iterator[tuple[Value, Value]]:
        address, stride, _ = self.matrix
        address += cast(self.first + line, INT64) * stride
        for distance in further:
            if self.seen is None:
                exists = self.stop - self.first - line > distance
            else:
                exists = self.seen >> cast(line, self.seen.dtype) & 1 << distance != 0
            yield address + stride * distance + offset, exists
