"""The kernel of depthwise and narrow groups, whose vectors run along the output channels.

A tile is a few neighbouring windows. The addresses of their pixels are listed once, and then serve every
vector of channels. A run is some taps along x, and each pixel that it meets is loaded once for them all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.decoding import as_factor
from numgemm.codegen.values import Value, constant, minimum, multiply_add, select, shuffle, vector_of
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import FLOATS, INT64, DType, raw_type
from numgemm.core.problems import B
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.sources import decoder
from numgemm.cpu.kernels.staging import GroupRecord
from numgemm.cpu.kernels.windows import Windows, advance, inside, position
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import from_raw, read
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
    working: DType
    total: DType
    channels: int  # of a group, in `a`
    outputs: int  # and in the result
    step: int  # between neighbouring windows, in the pixels of a run
    run_taps: int
    last_taps: int  # of a shorter run that ends each line, or 0
    a_decode: Decoding
    b_decode: Decoding

    @property
    def run_pixels(self) -> int:
        """Whole vectors of their addresses."""
        return round_up((WINDOWS - 1) * self.step + self.run_taps, _LISTED)

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        for _ in frame.items(items):
            _Block(self, frame, column, columns).compute(row, row + rows)


class _Block:
    """A task's block of output channels."""

    def __init__(self, task: ChannelsTask, frame: Frame, column: Value, columns: Value) -> None:
        self.task, self.frame, self.column, self.columns = task, frame, column, columns
        self.own, self.windows, self.scratch = ChannelsRecord.of(frame), Windows(frame), frame.scratch
        self.z, self.y, self.x = self.windows.slides[2:]
        self.lanes = task.unit.bytes // task.working.itemsize
        groups = self.lanes // task.outputs  # of a vector
        self.used, self.span = groups * task.outputs, groups * task.channels
        self.vectors, self.depth = ceil_div(columns, self.used), frame.job.k
        self.reach = self.vectors * (self.span * task.a.itemsize)  # what is loaded of a pixel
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
            self._multiply(sums + waiting.value * own.sums_pitch)
            row.value, waiting.value = row.value + count, waiting.value + count
            window[-1].value += count
            advance(window, [slide.windows for slide in self.windows.slides])
            with when((waiting.value >= own.strip_windows) | (row.value == last)):
                strip = row.value - waiting.value, waiting.value, self.column, self.columns
                call(own.epilogue, self.frame.address, *strip, sums, own.sums_pitch)
                waiting.value = constant(0)
                self.frame.return_if_stopped()

    def _stage_b(self) -> None:
        frame, task, stride = self.frame, self.task, self.frame.job.stride(B, COLUMNS)
        for k in loop(0, self.depth):
            row, group = frame.element(B, k, self.column), k // self.own.group_size
            for v in loop(0, self.vectors):
                j, count = v * self.used, minimum(self.columns - v * self.used, self.used)
                x = as_factor(
                    from_raw(read(row + j * stride, stride, task.b, self.lanes, count), task.b), task.working
                )
                decode = decoder(frame, task.b_decode, group, self.column + j, self.lanes, count)
                store(self.scratch + (v * self.depth + k) * task.unit.bytes, decode(x))

    def _line(self, window: Sequence[Value], taps: Sequence[Value]) -> tuple[Value, Value]:
        line, exists = self.windows.line(window, taps)
        return line + self.column // self.task.outputs * self.windows.slides[0].stride, exists

    def _list_pixels(self, window: Sequence[Value]) -> None:
        """Pixels that are strided, or too near the array's end for whole vectors, are first moved."""
        task, x, size, count = self.task, self.x, self.task.a.itemsize, self.task.run_pixels
        step, group_stride = x.step if task.run_taps == 1 else constant(1), self.windows.slides[0].stride
        pitch, elements = step * x.stride, self.columns // task.outputs * task.channels
        is_dense = (group_stride == task.channels * size) & (self.windows.own.channel_stride == size)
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
                        source = (
                            first + low * pitch,
                            pitch,
                            self.windows.own.channel_stride if task.channels > 1 else group_stride,
                        )
                        with when(low < high):
                            call(
                                self.own.mover,
                                *source,
                                buffer + low * self.reach,
                                self.reach,
                                size,
                                high - low,
                                elements,
                            )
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

    def _multiply(self, results: Value) -> None:
        task, vector, own = self.task, self.task.unit.bytes, self.own
        lines, taps, pitch = self.z.taps * self.y.taps, self.x.taps, own.sums_pitch
        addresses, size = self.scratch + own.addresses, self.span * task.a.itemsize
        for v in loop(0, self.vectors):
            sums = [Variable(constant(0, task.working, self.lanes)) for _ in range(WINDOWS)]
            b, listed = Variable(self.scratch + v * self.depth * vector), Variable(addresses)

            def add_run(count: int) -> None:
                self._add_run(sums, listed.value, v * size, b.value, count)  # noqa: B023
                b.value += count * task.channels * vector  # noqa: B023
                listed.value += task.run_pixels * WORD  # noqa: B023

            for _ in loop(0, lines):
                for _ in loop(0, taps - task.last_taps, task.run_taps):
                    add_run(task.run_taps)
                if task.last_taps:
                    add_run(task.last_taps)
            place = results + v * (self.used * task.total.itemsize)
            for i, total in enumerate(sums):
                store(place + i * pitch, cast(total.value, task.total))

    def _add_run(self, sums: list[Variable], listed: Value, offset: Value, b: Value, taps: int) -> None:
        task, count = self.task, taps * self.task.channels
        weights = [load(b + k * task.unit.bytes, task.working, self.lanes) for k in range(count)]
        firsts = [min(lane, self.used - 1) // task.outputs * task.channels for lane in range(self.lanes)]
        for pixel in range((WINDOWS - 1) * task.step + taps):
            raw = load(load(listed + pixel * WORD, INT64) + offset, raw_type(task.a), self.span)
            whole = shuffle(
                raw, [min(lane, self.span - 1) for lane in range(round_up(self.span, self.lanes))]
            )
            values = self.decode(cast(from_raw(whole, task.a), task.working))
            for c in range(task.channels):
                a = shuffle(values, [first + c for first in firsts])
                for tap in range(taps):
                    i, rest = divmod(pixel - tap, task.step)
                    if 0 <= i < WINDOWS and not rest:
                        old, weight = sums[i].value, weights[tap * task.channels + c]
                        sums[i].value = (
                            multiply_add(a, weight, old) if task.working in FLOATS else old + a * weight
                        )
