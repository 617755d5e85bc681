"""The kernel of depthwise, narrow and thin groups, whose vectors run along the output channels.

A tile is a few neighbouring windows. The addresses of their pixels are listed once, and then serve every
vector of channels. A run is some taps along x, and each pixel that it meets is loaded once for them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import (
    Value,
    ValueLike,
    constant,
    minimum,
    select,
    shuffle,
    vector_of,
)
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import INT64, DType, integer, raw_type
from numgemm.core.formula import Formula
from numgemm.core.problems import B
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.epilogues import RegisterEpilogue
from numgemm.cpu.kernels.sources import decoder
from numgemm.cpu.kernels.staging import GroupRecord
from numgemm.cpu.kernels.windows import Windows, advance, inside, position
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import from_raw, interleave, read
from numgemm.cpu.runtime.job import COLUMNS, WORD, Frame, record

WINDOWS = 8  # of a tile, whose sums keep the multipliers busy
_LISTED = 4  # addresses in a vector


@record
class ChannelsRecord(GroupRecord):
    epilogue: int
    mover: int  # a `MoveTile` for elements of `a`
    strip_windows: int  # whose sums the epilogue takes at once
    sums_pitch: int
    # In the scratch, which starts with the staged b.
    addresses: int
    padding: int
    sums: int
    moved: int


@dataclass(frozen=True)
class ChannelsTask(Piece):
    a: DType
    b: DType
    dot: Dot
    total: DType
    channels: int  # of a group, in `a`
    outputs: int  # and in the result, where a lone group may have fewer
    step: int  # between neighbouring windows, in the pixels of a run
    run_taps: int
    last_taps: int  # of a shorter run that ends each line, or 0
    a_decode: Decoding
    b_decode: Decoding
    epilogue: Formula  # If it has one, groups fill their vectors and no sum passes through memory.
    is_ragged: bool  # whether that epilogue may meet a last vector with fewer columns

    @property
    def formula(self) -> Formula:
        return self.epilogue

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.dot.extensions

    @property
    def run_pixels(self) -> int:
        """Whole vectors of their addresses."""
        return round_up((WINDOWS - 1) * self.step + self.run_taps, _LISTED)

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        for _ in frame.items(items):
            _Block(self, frame, column, columns).compute(row, row + rows)


class _Block:
    """A task's block of output channels. A vector has some `groups`, or a group has a `share` of vectors."""

    def __init__(self, task: ChannelsTask, frame: Frame, column: Value, columns: Value) -> None:
        self.task, self.frame, self.column, self.columns = task, frame, column, columns
        self.own, self.windows, self.scratch = ChannelsRecord.of(frame), Windows(frame), frame.scratch
        self.z, self.y, self.x = self.windows.slides[2:]
        self.lanes = task.dot.lanes
        self.groups, self.share = max(self.lanes // task.outputs, 1), ceil_div(task.outputs, self.lanes)
        self.used, self.span = min(self.groups * task.outputs, self.lanes), self.groups * task.channels
        self.vectors, self.depth = ceil_div(columns, self.used), frame.job.k // task.dot.group
        self.reach = self.vectors // self.share * (self.span * task.a.itemsize)  # what is loaded of a pixel
        self.decode = decoder(frame, task.a_decode, constant(0), constant(0), 0, constant(1))

    def compute(self, first: Value, last: Value) -> None:
        own, x, dtype = self.own, self.x, self.task.a
        self._stage_b()
        fill = self.windows.fill(dtype).splat(self.task.unit.bytes // dtype.itemsize)
        for offset in loop(0, self.reach, self.task.unit.bytes):
            store(self.scratch + own.padding + offset, fill)
        window, row, waiting = [Variable(i) for i in self.windows.at_row(first)], Variable(first), Variable(0)
        with repeat_while(lambda: row.value < last):
            now, sums = [i.value for i in window], self.scratch + own.sums
            count = minimum(minimum(x.windows - now[-1], last - row.value), WINDOWS)
            self._list_pixels(now)
            self._multiply(sums + waiting.value * own.sums_pitch, row.value, count)
            row.value += count
            window[-1].value += count
            advance(window, [slide.windows for slide in self.windows.slides])
            self.frame.return_if_stopped()
            if not self.task.epilogue:
                waiting.value += count
                with when((waiting.value >= own.strip_windows) | (row.value == last)):
                    strip = row.value - waiting.value, waiting.value, self.column, self.columns
                    call(own.epilogue, self.frame.address, *strip, sums, own.sums_pitch)
                    waiting.value = constant(0)

    def _stage_b(self) -> None:
        frame, task, stride = self.frame, self.task, self.frame.job.stride(B, COLUMNS)
        dot, group = task.dot, self.own.group_size
        for word in loop(0, self.depth):
            k = word * dot.group
            rows, scales = [frame.element(B, k + i, self.column) for i in range(dot.group)], k // group
            for v in loop(0, self.vectors):
                j, count = v * self.used, minimum(self.columns - v * self.used, self.used)
                raw = interleave([read(row + j * stride, stride, task.b, self.lanes, count) for row in rows])
                decode = decoder(frame, task.b_decode, scales, self.column + j, self.lanes, count)
                words = decode(dot.b_words(from_raw(raw, task.b), 0))
                store(self.scratch + (v * self.depth + word) * task.unit.bytes, words)

    def _line(self, window: Sequence[Value], taps: Sequence[Value]) -> tuple[Value, Value]:
        line, exists = self.windows.line(window, taps)
        return line + self.column // self.task.outputs * self.windows.slides[0].stride, exists

    def _list_pixels(self, window: Sequence[Value]) -> None:
        """Pixels that are strided, or too near the array's end for whole vectors, are first moved."""
        task, x, size, count = self.task, self.x, self.task.a.itemsize, self.task.run_pixels
        step, group_stride = x.step if task.run_taps == 1 else constant(1), self.windows.slides[0].stride
        pitch, elements = step * x.stride, ceil_div(self.columns, task.outputs) * task.channels
        is_dense = (group_stride == task.channels * size) | (self.windows.slides[0].windows == 1)
        is_dense &= self.windows.own.channel_stride == size
        gap = self.windows.own.channel_stride if task.channels > 1 else group_stride
        order, run = vector_of(range(_LISTED), INT64), Variable(0)
        places, offsets, moved_offsets = order * step, order * pitch, order * self.reach
        for z in loop(0, self.z.taps):
            for y in loop(0, self.y.taps):
                line, exists = self._line(window, (z, y))
                for tap in loop(0, x.taps, task.run_taps):
                    start, length = position(x, window[-1], tap), select(exists, x.size, 0)
                    first = line + start * x.stride
                    is_safe = self.windows.may_read(first, first + (count - 1) * pitch, self.reach)
                    found, leap = Variable(offsets + first), Variable(pitch)
                    with when(~(is_dense & (is_safe | (elements * size == self.reach))), likely=False):
                        buffer = self.scratch + self.own.moved + run.value * count * self.reach
                        low, high = inside(start, step, constant(count), length)
                        there, here = (
                            (first + low * pitch, pitch, gap),
                            (buffer + low * self.reach, self.reach, size),
                        )
                        with when(low < high):
                            call(self.own.mover, *there, *here, high - low, elements)
                        found.value, leap.value = moved_offsets + buffer, self.reach
                    listed = self.scratch + self.own.addresses + run.value * (count * WORD)
                    for i in range(0, count, _LISTED):
                        store(listed + i * WORD, found.value + leap.value * i)
                    with when((start < 0) | (start + (count - 1) * step >= length)):
                        for i in range(0, count, _LISTED):
                            at = places + (start + step * i)
                            old = load(listed + i * WORD, INT64, _LISTED)
                            store(
                                listed + i * WORD,
                                select((at >= 0) & (at < length), old, self.scratch + self.own.padding),
                            )
                    run.value += 1

    def _multiply(self, results: Value, row: Value, rows: Value) -> None:
        task, vector, own = self.task, self.task.unit.bytes, self.own
        lines, taps, pitch = self.z.taps * self.y.taps, self.x.taps, own.sums_pitch
        addresses, size = self.scratch + own.addresses, self.span * task.a.itemsize
        if task.epilogue:
            finishing = RegisterEpilogue(
                self.frame, task.epilogue, self.lanes, (row, self.column), rows, WINDOWS
            )
        for v in loop(0, self.vectors):
            sums = [Variable(constant(0, task.dot.lane, self.lanes)) for _ in range(WINDOWS)]
            b, listed = Variable(self.scratch + v * self.depth * vector), Variable(addresses)

            def add_run(count: int) -> None:
                self._add_run(sums, listed.value, v // self.share * size, b.value, count)  # noqa: B023
                b.value += count * task.channels // task.dot.group * vector  # noqa: B023
                listed.value += task.run_pixels * WORD  # noqa: B023

            for _ in loop(0, lines):
                for _ in loop(0, taps - task.last_taps, task.run_taps):
                    add_run(task.run_taps)
                if task.last_taps:
                    add_run(task.last_taps)
            if task.epilogue:
                count = self.columns - v * self.lanes if task.is_ragged else None
                for (i, total), finish in zip(
                    enumerate(sums), finishing.rows_from(v * self.lanes), strict=False
                ):
                    with when(i < rows, likely=True):
                        finish(cast(total.value, task.total), 0, count)
            else:
                for i, total in enumerate(sums):
                    store(
                        results + v * (self.used * task.total.itemsize) + i * pitch,
                        cast(total.value, task.total),
                    )

    def _add_run(self, sums: list[Variable], listed: Value, offset: Value, b: Value, taps: int) -> None:
        """A vector of one group takes its words in turn. Any other loads them all, and picks among them."""
        task, dot = self.task, self.task.dot
        words, word_bytes = task.channels // dot.group, dot.group * task.a.itemsize
        pixels = range((WINDOWS - 1) * task.step + taps)

        def weights(word: ValueLike) -> list[Value]:
            return [
                load(b + (word + tap * words) * task.unit.bytes, dot.lane, dot.lanes) for tap in range(taps)
            ]

        def place(pixel: int) -> Value:
            return load(listed + pixel * WORD, INT64) + offset

        def add(pixel: int, a: Value, factors: list[Value]) -> None:
            for tap, factor in enumerate(factors):
                i, rest = divmod(pixel - tap, task.step)
                if 0 <= i < WINDOWS and not rest:
                    sums[i].value = dot.add_products(sums[i].value, a, factor)

        if self.groups == 1:
            for word in loop(0, words):
                factors = weights(word)
                for pixel in pixels:
                    raw = load(place(pixel) + word * word_bytes, integer(8 * word_bytes, signed=False))
                    add(pixel, self._words(raw.splat(dot.lanes).view(raw_type(task.a))), factors)
            return
        by_word = [*map(weights, range(words))]
        firsts = [min(lane, self.used - 1) // task.outputs * words for lane in range(dot.lanes)]
        for pixel in pixels:
            raw = load(place(pixel), raw_type(task.a), self.span)
            whole = self._words(
                shuffle(raw, [min(i, self.span - 1) for i in range(round_up(self.span, dot.span))])
            )
            for index, factors in enumerate(by_word):
                add(pixel, shuffle(whole, [first + index for first in firsts]), factors)

    def _words(self, raw: Value) -> Value:
        return self.decode(self.task.dot.a_words(from_raw(raw, self.task.a)))
