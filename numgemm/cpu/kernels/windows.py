"""Stages the windows of a convolution as the rows of `a`, a block at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, branch, choose, load, loop, repeat_while, store, when
from numgemm.codegen.convert import swap_bytes
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, select
from numgemm.core.dtypes import DType, raw_type
from numgemm.core.problems import A, Slide
from numgemm.core.strides import ceil_div
from numgemm.cpu.kernels.staging import Copy, Stager
from numgemm.cpu.machine.vectors import read
from numgemm.cpu.runtime.job import ROWS, Frame

_SLIDES = 5


class WindowTable(NamedTuple):
    """What a convolution's pieces read from their pass's table. The slides follow it."""

    channels: Any
    channel_stride: Any
    fill_slot: Any  # or 0
    # The array's bytes, from its first element.
    start: Any
    end: Any
    joins_taps: Any = False  # whether a window's taps along x are one run of memory, and are copied as one

    def words(self, slides: Sequence[Slide]) -> list[int]:
        return [*self, *[x for slide in slides for x in slide]]


class Windows:
    """A convolution's table, as a piece reads it. Its `slides` run over groups, items, z, y and x."""

    def __init__(self, frame: Frame) -> None:
        table, head, width = frame.job.table, len(WindowTable._fields), len(Slide._fields)
        self._frame, self.origin = frame, frame.origin(A)
        self.own = WindowTable(*[table[i] for i in range(head)])
        self.slides = [Slide(*[table[head + width * i + j] for j in range(width)]) for i in range(_SLIDES)]

    def at_row(self, row: Value) -> list[Value]:
        """The index of a row's window along each slide."""
        number = self._frame.addresses[A] - self.origin + row * self._frame.job.stride(A, ROWS)
        return digits(number, [slide.windows for slide in self.slides])

    def line(self, windows: Sequence[Value], taps: Sequence[Value]) -> tuple[Value, Value]:
        """Where the line along x starts that these taps along z and y meet, and whether there is one."""
        place = self.origin + windows[0] * self.slides[0].stride + windows[1] * self.slides[1].stride
        exists = constant(0) == 0
        for slide, window, tap in zip(self.slides[2:4], windows[2:4], taps, strict=True):
            at = position(slide, window, tap)
            place, exists = place + at * slide.stride, exists & (at >= 0) & (at < slide.size)
        return place, exists

    def fill(self, dtype: DType) -> Value:
        """The bits of padding, as the array would hold them."""
        raw, slot = raw_type(dtype), self.own.fill_slot
        bits = choose(slot != 0, lambda: load(self._frame.addresses[slot], raw), lambda: constant(0, raw))
        return bits if dtype.isnative else swap_bytes(bits)

    def may_read(self, first: Value, last: Value, size: ValueLike) -> Value:
        """Whether `size` bytes from each of two addresses lie within the array, and so from any between."""
        low, high = minimum(first, last) - self.origin, maximum(first, last) - self.origin
        return (low >= self.own.start) & (high + size <= self.own.end)


def position(slide: Slide, window: ValueLike, tap: ValueLike) -> Value:
    return slide.step * window + slide.dilation * tap - slide.before


def digits(number: Value, sizes: Sequence[Value]) -> list[Value]:
    """The number's index along each size, in C's order. A branch skips the slow division where it gives 0."""
    found = []
    for size in sizes[:0:-1]:
        rest = choose(number < size, lambda: constant(0), lambda: number // size)  # noqa: B023
        found.append(number - rest * size)
        number = rest
    return [number, *found[::-1]]


def inside(first: Value, step: Value, count: Value, size: Value) -> tuple[Value, Value]:
    """Of `count` positions that are `step` apart, the run that lies from 0 to `size - 1`."""
    low = choose(first >= 0, lambda: constant(0), lambda: minimum(ceil_div(-first, step), count))
    is_short = first + (count - 1) * step < size
    high = choose(is_short, lambda: count, lambda: ceil_div(maximum(size - first, 0), step))
    return low, maximum(high, low)


def advance(counters: Sequence[Variable], limits: Sequence[Value]) -> None:
    """Carries from the last counter, which has just grown, to those before it."""
    for i in range(len(counters) - 1, 0, -1):
        is_past = counters[i].value >= limits[i]
        counters[i].value = select(is_past, 0, counters[i].value)
        counters[i - 1].value += select(is_past, 1, 0)


@dataclass(frozen=True)
class WindowStager(Stager):
    """Stages windows, a stretch of one line at a time. A stretch of K lies within one tap or spans several.

    Whole vectors are stored, so it spoils up to a vector past each row and, across K, as many further rows.
    """

    def emit(  # type: ignore[override]
        self,
        at: Value,
        row: Value,
        k: Value,
        rows: Value,
        depth: Value,
        padded: Value,
        target: Value,
        pitch: Value,
    ) -> None:
        windows, size = Windows(Frame(at)), self.dot.a.itemsize
        own, slides, x = windows.own, windows.slides, windows.slides[-1]
        padding = self._words(windows.fill(self.source.dtype).splat(self.dot.span))
        window, done = [Variable(i) for i in windows.at_row(row)], Variable(select(depth > 0, 0, rows))
        limits = [*[slide.taps for slide in slides[2:]], own.channels]
        first_tap = digits(k, [maximum(limit, 1) for limit in limits])
        with repeat_while(lambda: done.value < rows):
            now = window[-1].value
            count, corner = minimum(x.windows - now, rows - done.value), target + done.value * pitch
            tap, filled = [Variable(i) for i in first_tap], Variable(0)
            with repeat_while(lambda: filled.value < depth):
                line, exists = windows.line([i.value for i in window], [i.value for i in tap[:2]])
                start, skipped, place = (
                    position(x, now, tap[2].value),
                    tap[3].value,
                    corner + filled.value * size,
                )
                first, leap = line + start * x.stride + skipped * own.channel_stride, x.step * x.stride
                reach = x.taps * x.stride + self.dot.span * self.source.dtype.itemsize
                joins = (own.joins_taps != 0) & (
                    ~exists | windows.may_read(first, first + (count - 1) * leap, reach)
                )
                taps = select(joins, x.taps - tap[2].value, 1)
                run = minimum(taps * own.channels - skipped, depth - filled.value)
                low, high = inside(start, x.step, count, select(exists, x.size - taps + 1, 0))
                # Joined taps are copied with whatever lies beside the line, which padding then replaces.
                top, bottom = select(joins, 0, low), select(joins & exists, count, select(joins, 0, high))
                self._pad(place, pitch, top, run, padding)
                with when(top < bottom):
                    source = first + top * leap, leap, own.channel_stride
                    self._copy(windows, Copy(*source, bottom - top, run, run, place + top * pitch, pitch))
                self._pad(place + bottom * pitch, pitch, count - bottom, run, padding)
                with when(joins & exists):
                    for i in loop(0, count - high + low):
                        edge = select(i < low, i, i - low + high)
                        before = -(start + edge * x.step) * own.channels - skipped
                        self._pad_ends(
                            place + edge * pitch, run, (before, before + x.size * own.channels), padding
                        )
                filled.value += run
                tap[2].value, tap[3].value = tap[2].value + taps, constant(0)
                advance(tap[:3], limits[:3])
            done.value += count
            window[-1].value += count
            advance(window, [slide.windows for slide in slides])
        with when(depth < padded):
            self._pad(
                target + depth * size, pitch, rows, padded - depth, constant(0, self.dot.lane, self.dot.lanes)
            )

    def _pad(self, target: Value, pitch: Value, rows: Value, depth: Value, words: Value) -> None:
        for i in loop(0, rows):
            for k in loop(0, depth, self.dot.span):
                store(target + i * pitch + k * self.dot.a.itemsize, words)

    def _pad_ends(self, target: Value, depth: Value, kept: tuple[Value, Value], words: Value) -> None:
        element = words.view(self.dot.a).lane(0)
        for first, last in ((0, minimum(kept[0], depth)), (maximum(kept[1], 0), depth)):
            for k in loop(first, last):
                store(target + k * self.dot.a.itemsize, element)

    def _copy(self, windows: Windows, block: Copy) -> None:
        if not self.along_k:
            return self._transpose_to_rows(block)
        dtype, span = self.source.dtype, self.dot.span

        def put(i: Value, k: Value, raw: Value) -> None:
            store(block.target + i * block.target_stride + k * self.dot.a.itemsize, self._words(raw))

        def by_whole_vectors() -> None:
            pairs = (block.depth + span - 1) // (2 * span) * (2 * span)
            for i in loop(0, select(pairs > 0, block.outers, 0)):
                for k in loop(0, pairs, 2 * span):
                    for j in (k, k + span):
                        put(i, j, load(block.at(i, 0) + j * dtype.itemsize, raw_type(dtype), span))
            for i in loop(0, select(pairs < block.depth, block.outers, 0)):
                put(i, pairs, load(block.at(i, 0) + pairs * dtype.itemsize, raw_type(dtype), span))

        def to_the_edge() -> None:
            for i in loop(0, block.outers):
                for k in loop(0, block.depth, span):
                    put(i, k, read(block.at(i, k), block.k_stride, dtype, span, block.depth - k))

        reach = (block.depth + span - 1) * dtype.itemsize
        is_safe = windows.may_read(block.address, block.at(block.outers - 1, 0), reach)
        branch((block.k_stride == dtype.itemsize) & is_safe, by_whole_vectors, to_the_edge)
        return None
