"""The microkernels for integers in groups of scales.

They sum one group in integer registers, as their plain kinds sum a block. A formula makes floats of those
sums, and they are added to totals that wait on the stack. A block of K holds whole groups, and it is padded
to a multiple of `trip`, so the loops have no ragged end.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.control import Variable, load, loop, store, when
from numgemm.codegen.evaluate import evaluate_terms
from numgemm.codegen.values import Value, ValueLike, constant, multiply_add, select
from numgemm.core.dtypes import FLOAT32, FLOATS, INT32, DType, raw_type
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import A_SUMS
from numgemm.cpu.kernels.amx import Backlog, Tiles, TileStrip
from numgemm.cpu.kernels.outer import OuterStrip, RegisterTile, Sums
from numgemm.cpu.kernels.staging import each_group
from numgemm.cpu.kernels.strips import Lookahead, StripArguments
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.native import pinned, stack
from numgemm.cpu.machine.vectors import LINE, from_raw, prefetch, read
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame

Terms = dict[int, Value]  # by slot


def staged_terms(dot: Dot, panel: Value, column_bytes: Value, group: Value, count: int) -> list[Value]:
    """Where a panel that was staged from a compact b has a group's terms: from its end, backwards."""
    return [
        panel + dot.nr * (column_bytes - (group * count + i + 1) * FLOAT32.itemsize) for i in range(count)
    ]


class GroupSums:
    """One vector of integer sums, which stay in 16 bits for as many words as they can. None starts at 0."""

    def __init__(self, dot: Dot, start: Value | None) -> None:
        self._dot, self._sums, self._words = dot, start, 0
        self._pairs: Value | None = None

    def add(self, a: Value, b: Value) -> None:
        dot = self._dot
        if not dot.narrow_words:
            self._sums = dot.add_products(self.value, a, b)
            return
        self._pairs, self._words = dot.add_narrowly(self._pairs, a, b), self._words + 1
        if self._words % dot.narrow_words == 0:
            self._sums = self.value

    @property
    def value(self) -> Value:
        if self._pairs is not None:
            self._sums, self._pairs = self._dot.add_pairs(self._sums, self._pairs), None
        return constant(0, INT32, self._dot.lanes) if self._sums is None else self._sums

    @value.setter
    def value(self, sums: Value) -> None:
        self._sums = sums


class Scaler:
    """Reads the terms of a tile's groups, and applies them. The tile has `width` columns from each panel."""

    def __init__(
        self,
        x: StripArguments,
        formula: Formula,
        panels: list[Value],
        width: int,
        lanes: int,
        has_own_terms: bool,
    ) -> None:
        self._x, self._formula, self._panels, self._width, self._lanes = x, formula, panels, width, lanes
        frame, loaded = x.frame, loaded_slots(formula)
        # A compact b brings its scale and its offset, which are the only floats among these.
        self.own_slots = [slot for slot, dtype in loaded.items() if has_own_terms and dtype in FLOATS]
        self._b_types = {slot: dtype for slot, dtype in loaded.items() if slot not in self.own_slots}
        self._first_group = x.start // x.hints.group_size
        self._a_types = {A_SUMS: INT32} | loaded_slots(formula, "load_row")
        self._corners = {slot: frame.element(slot, 0, x.column) for slot in self._b_types}
        self._corners |= {
            slot: frame.element(slot, frame.words[Frame.STRIP_ROW], 0) for slot in self._a_types
        }
        self._down = {slot: frame.job.stride(slot, ROWS) for slot in self._corners}
        self._across = {slot: frame.job.stride(slot, COLUMNS) for slot in self._corners}

    def of_row(self, row: ValueLike, group: Value) -> Terms:
        return {
            slot: load(self._corners[slot] + self._down[slot] * row + self._across[slot] * group, dtype)
            for slot, dtype in self._a_types.items()
        }

    def of_columns(self, group: Value) -> Callable[[int], Terms]:
        """By vector. Any branching is done here, before the sums fill the registers."""
        places = {
            slot: [self._dense(slot, dtype, group, j) for j in self._panels]
            for slot, dtype in self._b_types.items()
        }

        def vector(v: int) -> Terms:
            panel, column = divmod(v * self._lanes, self._width)
            return {
                slot: from_raw(load(places[slot][panel] + column * t.itemsize, raw_type(t), self._lanes), t)
                for slot, t in self._b_types.items()
            }

        return vector

    def _dense(self, slot: int, dtype: DType, group: Value, j: Value) -> Value:
        """The address of a panel's terms. Ragged or strided ones are first copied."""
        stride, size, left = self._across[slot], self._width * dtype.itemsize, self._x.columns - j
        place, copy = self._corners[slot] + stride * j + self._down[slot] * group, stack(size)
        is_dense = (stride == dtype.itemsize) & (left >= self._width)
        prefetch(place + max(size, LINE), level=2, size=size)
        with when(~is_dense, likely=False):
            for column in loop(0, self._width, self._lanes):
                terms = read(place + stride * column, stride, dtype, self._lanes, left - column)
                store(copy + column * dtype.itemsize, terms)
        return select(is_dense, place, copy)

    def staged(self, dot: Dot, group: Value) -> Callable[[int], Terms]:
        """`of_columns`, with the terms that were staged beside the values."""
        x, of_columns = self._x, self.of_columns(group)
        index = group - self._first_group

        def vector(v: int) -> Terms:
            panel, column = divmod(v * self._lanes, self._width)
            corner = x.b + self._panels[panel] * x.b_column_stride + column * FLOAT32.itemsize
            places = staged_terms(dot, corner, x.b_column_stride, index, len(self.own_slots))
            own = [load(place, FLOAT32, self._lanes) for place in places]
            return of_columns(v) | dict(zip(self.own_slots, own, strict=True))

        return vector

    def start(self, of_row: Terms, dot: Dot) -> Value | None:
        """What a row's sums start from: less what shifting `b` adds to them."""
        return pinned(of_row[A_SUMS].splat(self._lanes)) * -dot.shift if dot.shift else None

    def added(self, total: Value, sums: Value, terms: Terms) -> Value:
        formula, values = self._formula, dict[int, Value]()
        evaluate_terms(formula, range(len(formula)), values, lambda slot, _: terms[slot], self._number, sums)
        if formula[-1].op != "mul":
            return total + values[len(formula) - 1]
        left, right = (values[term] for term in formula[-1].arguments)
        return multiply_add(left, right, total)

    def add(self, place: Value, sums: Value, terms: Terms) -> None:
        """To the totals there."""
        store(place, self.added(load(place, FLOAT32, self._lanes), sums, terms))

    def _number(self, slot: int, dtype: DType) -> Value:
        return self._x.frame.number(slot, dtype)


@dataclass(frozen=True, kw_only=True)
class GroupedStrip(OuterStrip):
    group_sum: Formula
    trip: int
    is_one_trip: bool  # whether a trip is a whole group
    has_own_terms: bool  # whether b was staged from a compact one

    @property
    def lane(self) -> DType:
        return FLOAT32

    @property
    def streamed_sums(self) -> int:
        # Zen 4, one row against 4 bits in memory: 27 GB/s from one panel of four vectors, and 26 from two.
        return 4 if self.source.has_nibbles else super().streamed_sums

    def corrections(self, x: StripArguments) -> list[Value]:
        return []  # each group has its own

    def tile(self, x: StripArguments, panels: list[Value], across: int, ahead: Lookahead) -> RegisterTile:
        return _GroupedTile(self, x, panels, across, ahead)


class _GroupedTile(RegisterTile):
    strip: GroupedStrip

    def compute(self, starts: Sequence[Value]) -> list[list[Value]]:
        strip, x, dot, vectors = self.strip, self.x, self.dot, len(self.columns)
        scaler = Scaler(x, strip.group_sum, self.panels, self.width, dot.lanes, strip.has_own_terms)
        memory = stack(strip.rows * vectors * dot.unit.bytes)
        totals = [
            [memory + (i * vectors + v) * dot.unit.bytes for v in range(vectors)] for i in range(strip.rows)
        ]
        for row in totals:
            for place in row:
                store(place, constant(0, FLOAT32, dot.lanes))

        def add_group(group: Value, first: Value, last: Value) -> None:
            of_columns = scaler.staged(dot, group)
            begins = [scaler.start(scaler.of_row(i, group), dot) for i in range(strip.rows)]
            if strip.is_one_trip:
                running: Sums = [[GroupSums(dot, begin) for _ in self.columns] for begin in begins]
                with self._in_squares(running):
                    self._trip(running, first, strip.trip)
            else:
                running = self._variables([constant(0, INT32) if x is None else x for x in begins])
                with self._in_squares(running):
                    for k in loop(first, last, strip.trip):
                        self._add_trip(running, k)
            sums = [[x.value for x in row] for row in running]
            column_terms = [of_columns(v) for v in range(vectors)]
            for i, places in enumerate(totals):
                row_terms = scaler.of_row(i, group)
                for place, total, terms in zip(places, sums[i], column_terms, strict=True):
                    scaler.add(place, total, terms | row_terms)

        each_group(x.frame, x.start, x.depth, add_group)
        return [[load(place, FLOAT32, dot.lanes) for place in row] for row in totals]

    def _add_trip(self, running: Sums, k: Value) -> None:
        sums = [[GroupSums(self.dot, x.value) for x in row] for row in running]
        self._trip(sums, k, self.strip.trip)
        for variable, found in zip(itertools.chain(*running), itertools.chain(*sums), strict=True):
            variable.value = found.value

    def _add_products(self, sums: Any, a: Value, b: Value) -> None:
        sums.add(a, b)


@dataclass(frozen=True, kw_only=True)
class GroupedTileStrip(TileStrip):
    """The vector units scale one group's sums while the tiles multiply the next group."""

    group_sum: Formula
    trip: int
    has_own_terms: bool

    @property
    def lane(self) -> DType:
        return FLOAT32

    def _tile(
        self, x: StripArguments, j: Value, tiles: Tiles, lookahead: Lookahead, backlog: Backlog
    ) -> None:
        lanes, vectors, pitch, buffer = self.dot.lanes, tiles[-1][1] + 1, 2 * LINE, backlog.buffer
        scaler = Scaler(x, self.group_sum, [j], vectors * lanes, lanes, self.has_own_terms)
        sums, waiting = stack(self.rows * pitch), Variable(-1)
        for i in loop(0, x.rows):
            store(buffer + i * pitch, constant(0, FLOAT32, vectors * lanes))

        def scale_waiting() -> None:
            with when(waiting.value >= 0, likely=True):
                of_columns = scaler.staged(self.dot, waiting.value)
                column_terms = [of_columns(v) for v in range(vectors)]
                for i in loop(0, x.rows):
                    row_terms = scaler.of_row(i, waiting.value)
                    for v, terms in enumerate(column_terms):
                        at = i * pitch + v * LINE
                        scaler.add(buffer + at, load(sums + at, INT32, lanes), terms | row_terms)

        def add_group(group: Value, first: Value, last: Value) -> None:
            self._zero(tiles)
            for k in loop(first, last, self.trip):
                self._add(x, j, k, tiles)
                lookahead.move()
            scale_waiting()
            self._copy_out(x, tiles, sums, pitch)
            waiting.value = group

        each_group(x.frame, x.start, x.depth, add_group)
        scale_waiting()
        backlog.take(j)
        backlog.write(x.rows)  # the next tile needs the buffer from its start
