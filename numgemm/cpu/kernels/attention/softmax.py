"""The running softmax of a panel: it starts a state, takes in a block of scores, and merges two states."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numgemm.codegen.attention import SoftCap, share_of
from numgemm.codegen.control import Variable, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, multiply_add, select, shuffle
from numgemm.core.dtypes import INT32
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.attention.fetching import Queue
from numgemm.cpu.kernels.attention.panel import (
    FACTORS,
    LINES_AT_ONCE,
    MAXIMA,
    SUMS,
    TOTALS,
    Panel,
    scale_size,
    steepness,
    weight,
)
from numgemm.cpu.kernels.attention.records import ENTRY_BYTES, POSITION, AttentionRecord
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.native import Piece, stack
from numgemm.cpu.machine.vectors import prefetch
from numgemm.cpu.runtime.job import Frame, Words


@dataclass(frozen=True)
class _OnPanel(Piece):
    panel: Panel

    def read(self, address: Value, line: ValueLike) -> Value:
        return load(address + line * self.panel.line_bytes, self.panel.working, self.panel.lanes)

    def write(self, address: Value, line: ValueLike, x: Value) -> None:
        store(address + line * self.panel.line_bytes, x)

    def offsets(self, rows: Value) -> Iterator[Value]:
        """A run-time loop over the vectors of a line that hold any of `rows`."""
        return loop(0, rows * self.panel.working.itemsize, self.unit.bytes)


@dataclass(frozen=True)
class Start(_OnPanel):
    def emit(self, state: Value, size: Value) -> None:
        panel = self.panel
        for start in range(0, panel.line_bytes, self.unit.bytes):
            self.write(state + start, MAXIMA, constant(panel.lowest, panel.working, panel.lanes))
        for offset in loop(TOTALS * panel.line_bytes, size, self.unit.bytes):
            store(state + offset, constant(0, panel.working, panel.lanes))


@dataclass(frozen=True)
class Cap(_OnPanel):
    """Scales a block's scores, and caps them."""

    def emit(self, at: Value, rows: Value, count: Value) -> None:
        frame, working = Frame(at), self.panel.working
        cap, scale = SoftCap.read(frame.number, working), scale_size(frame, working)
        for offset in self.offsets(rows):
            for line in loop(0, ceil_div(count, self.panel.keys_in_line)):
                self.write(frame.scratch + offset, line, cap(self.read(frame.scratch + offset, line) * scale))


@dataclass(frozen=True)
class Softmax(_OnPanel):
    """Replaces scores by the weights that `dot` takes, and leaves the factors that rescale the old sums.

    A row sees the block's keys from its position plus `lag` to that plus `lead`. Weights past `count` are 0.
    """

    dot: Dot

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.dot.extensions

    def emit(
        self, at: Value, state: Value, table: Value, rows: Value, count: Value, lag: Value, lead: Value
    ) -> None:
        frame, panel = Frame(at), self.panel
        slope = steepness(frame, panel.working, AttentionRecord.of(frame).is_scaled != 0)
        lines = round_up(ceil_div(count, panel.keys_in_line), max(LINES_AT_ONCE, self.dot.depth_unit))
        for offset in self.offsets(rows):
            scores, own = frame.scratch + offset, state + offset
            entries = table + offset // panel.working.itemsize * ENTRY_BYTES
            self._hide(scores, entries, lines, count, lag, lead)
            old = self.read(own, MAXIMA)
            greatest = self._greatest(scores, lines, old)
            total, factor = (
                self._exponentiate(frame, scores, lines, greatest, slope),
                weight(old, greatest, slope),
            )
            self.write(own, MAXIMA, greatest)
            self.write(own, TOTALS, multiply_add(self.read(own, TOTALS), factor, total))
            self.write(own, FACTORS, factor)

    def _hide(self, scores: Value, table: Value, lines: Value, count: Value, lag: Value, lead: Value) -> None:
        panel, borders = self.panel, stack(4 * self.panel.lanes)

        def border(row: ValueLike, shift: Value) -> Value:
            return maximum(minimum(Words(table + row * ENTRY_BYTES)[POSITION] + shift, count), 0)

        def hide(first: Value, last: Value, shift: Value, sees: Callable[[Value, Value], Value]) -> None:
            with when(first < last):
                for lane in loop(0, panel.lanes):
                    store(
                        borders + 4 * lane, cast(border(lane % panel.rows, shift) - lane // panel.rows, INT32)
                    )
                own = load(borders, INT32, panel.lanes)
                for line in loop(first, last):
                    is_seen = sees(cast(line * panel.keys_in_line, INT32), own)
                    self.write(scores, line, select(is_seen, self.read(scores, line), float("-inf")))

        latest_start = border(min(panel.rows, panel.lanes) - 1, lag)
        hide(constant(0), ceil_div(latest_start, panel.keys_in_line), lag, operator.ge)
        hide(border(0, lead + 1) // panel.keys_in_line, lines, lead + 1, operator.lt)

    def _across_keys(self, parts: list[Variable], combine: Callable[[Value, Value], Value]) -> Value:
        x, distance = functools.reduce(combine, [part.value for part in parts]), self.panel.rows
        while distance < x.lanes:
            x, distance = combine(x, shuffle(x, [lane ^ distance for lane in range(x.lanes)])), 2 * distance
        return x

    def _greatest(self, scores: Value, lines: Value, old: Value) -> Value:
        """The greatest score. NaN is ignored here, since it reaches the total through its own weight."""
        parts = [Variable(old) for _ in range(LINES_AT_ONCE)]
        for line in loop(0, lines, LINES_AT_ONCE):
            for i, part in enumerate(parts):
                part.value = maximum(part.value, self.read(scores, line + i))
        return self._across_keys(parts, maximum)

    def _exponentiate(
        self, frame: Frame, scores: Value, lines: Value, greatest: Value, slope: Value
    ) -> Value:
        dot, lanes = self.dot, self.panel.lanes
        parts = [Variable(constant(0, dot.lane, lanes)) for _ in range(LINES_AT_ONCE)]
        if dot.uses_tiles:  # which leave most of the time to this loop
            wanted, count = Queue(frame).take(lines // 2)
        for line in loop(0, lines, LINES_AT_ONCE):
            for i in range(LINES_AT_ONCE // 2 * dot.uses_tiles):
                with when(line // 2 + i < count):
                    prefetch(wanted[line // 2 + i], level=2)
            weights = [
                weight(self.read(scores, line + i), greatest, slope, dot.group == 2)
                for i in range(LINES_AT_ONCE)
            ]
            for part, x in zip(parts, weights, strict=True):
                part.value += x
            for i in range(0, LINES_AT_ONCE, dot.group):
                words = weights[i]
                if dot.group == 2:
                    both = cast(shuffle(words, range(2 * lanes), weights[i + 1]), dot.b)
                    words = shuffle(both, [j // 2 + j % 2 * lanes for j in range(2 * lanes)])
                self.write(scores, line // dot.group + i // dot.group, words)
        return self._across_keys(parts, Value.__add__)


@dataclass(frozen=True)
class Merge(_OnPanel):
    """Takes in the means that the same rows reached on other keys. Their sums could overflow."""

    def emit(self, at: Value, state: Value, other: Value, rows: Value) -> None:
        frame, panel, size = Frame(at), self.panel, self.panel.working.itemsize
        plan, both = AttentionRecord.of(frame), (state, other)
        slope = steepness(frame, panel.working, plan.is_scaled != 0)

        def combine(offset: Value, factors: list[Value]) -> None:
            ours, theirs = (self.read(x + offset, 0) for x in both)
            store(state + offset, multiply_add(ours, factors[0], theirs * factors[1]))

        for offset in self.offsets(rows):
            maxima = [self.read(x + offset, MAXIMA) for x in both]
            totals = [
                self.read(x + offset, TOTALS) * weight(own, maximum(*maxima), slope)
                for x, own in zip(both, maxima, strict=True)
            ]
            factors = [share_of(x, totals[0] + totals[1]) for x in totals]
            self.write(state + offset, MAXIMA, maximum(*maxima))
            self.write(state + offset, TOTALS, totals[0] + totals[1])
            for row in range(panel.narrow_rows):
                start = plan.sum_columns * (row * size) + SUMS * panel.line_bytes
                for place in loop(start, start + plan.sum_columns * size, self.unit.bytes):
                    combine(place, [factor.lane(row) for factor in factors])
            for column in () if panel.narrow_rows else loop(0, plan.e):
                combine(offset + (column + SUMS) * panel.line_bytes, factors)
