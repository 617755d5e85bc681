"""The kernel of depthwise and narrow groups, whose vectors run along the output channels.

A tile is a few columns of the image, and goes down it. Each line that its windows meet is staged once, with
its padding, in the type of the sums, and with each group's channels repeated for its outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.decoding import as_factor
from numgemm.codegen.values import Value, constant, minimum, multiply_add, select, shuffle
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import FLOATS, DType, raw_type
from numgemm.core.problems import B
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.sources import decoder
from numgemm.cpu.kernels.staging import GroupRecord
from numgemm.cpu.kernels.windows import Windows, inside, position
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import LINE, blocks, from_raw, prefetch, read
from numgemm.cpu.runtime.job import COLUMNS, Frame, Words, record

PIXELS = 8  # of the register tile, whose sums keep the multipliers busy
PIXEL_BYTES = 1024  # the most that a staged pixel takes
PIXEL_PITCH = PIXEL_BYTES + LINE


@record
class ChannelsRecord(GroupRecord):
    epilogue: int
    mover: int  # a `MoveTile` for elements of `a`
    tile_width: int
    # A staged line is one run of pixels or, where windows lie far apart, one for each tap along x.
    runs: int
    run_pixels: int
    # After `period` lines of the result, the windows have moved down by exactly `shift` taps.
    period: int
    shift: int
    # In the scratch, which starts with the staged b.
    offsets: int
    lines: int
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
    step: int  # between the staged pixels of neighbouring windows
    a_decode: Decoding
    b_decode: Decoding

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        for _ in frame.items(items):
            _Block(self, frame, column, columns).compute(row, row + rows)


class _Block:
    """A task's block of output channels."""

    def __init__(self, task: ChannelsTask, frame: Frame, column: Value, columns: Value) -> None:
        self.task, self.frame, self.column, self.columns = task, frame, column, columns
        self.own, self.windows = ChannelsRecord.of(frame), Windows(frame)
        self.lanes = task.unit.bytes // task.working.itemsize
        self.groups = self.lanes // task.outputs  # of a vector
        self.used, self.vector = self.groups * task.outputs, task.unit.bytes
        self.vectors, self.offsets = ceil_div(columns, self.used), Words(frame.scratch + self.own.offsets)
        self.z, self.y, self.x = self.windows.slides[2:]
        self.line_bytes = self.own.runs * self.own.run_pixels * PIXEL_PITCH
        self.decode = decoder(frame, task.a_decode, constant(0), constant(0), 0, constant(1))
        self.padding = self._converted(self.windows.fill(task.a).splat(self.lanes))

    def _converted(self, raw: Value) -> Value:
        return self.decode(cast(from_raw(raw, self.task.a), self.task.working))

    def compute(self, first: Value, last: Value) -> None:
        """Cuts a range of windows into rectangles."""
        self._stage_b()
        row, width = Variable(first), self.x.windows
        with repeat_while(lambda: row.value < last):
            window, left = self.windows.at_row(row.value), last - row.value
            is_whole = (window[4] == 0) & (left >= width)
            height = select(is_whole, minimum(left // width, self.y.windows - window[3]), 1)
            length = minimum(width - window[4], left)
            for start, count in self.frame.blocks(0, length, self.own.tile_width):
                self._tile([*window[:4], window[4] + start], row.value + start, height, count)
            row.value += height * length

    def _stage_b(self) -> None:
        frame, task, depth = self.frame, self.task, self.frame.job.k
        for v in loop(0, self.vectors):
            j, count = self.column + v * self.used, minimum(self.columns - v * self.used, self.used)
            for k in loop(0, depth):
                raw = read(frame.element(B, k, j), frame.job.stride(B, COLUMNS), task.b, self.lanes, count)
                decode = decoder(frame, task.b_decode, k // self.own.group_size, j, self.lanes, count)
                store(
                    frame.scratch + (v * depth + k) * self.vector,
                    decode(as_factor(from_raw(raw, task.b), task.working)),
                )

    def _tile(self, window: Sequence[Value], row: Value, height: Value, count: Value) -> None:
        own, taps, channels = self.own, self.y.taps, self.task.channels
        tap_bytes = select(own.runs > 1, own.run_pixels, self.x.dilation) * PIXEL_PITCH
        for first in loop(0, minimum(own.period, height)):
            kept, turn = Variable(0), Variable(0)  # The lines of the last windows stay, in a ring.
            for i in loop(first, height, own.period):
                self.frame.return_if_stopped()
                k = Variable(0)
                for z in loop(0, self.z.taps):
                    for y in loop(0, taps):
                        slot = select(y + turn.value < taps, y + turn.value, y + turn.value - taps)
                        line = own.lines + (z * taps + slot) * self.line_bytes
                        with when(y >= kept.value):
                            self._stage_line([*window[:3], window[3] + i, window[4]], (z, y), count, line)
                        for x in loop(0, self.x.taps):
                            for c in range(channels):
                                self.offsets[k.value + c] = line + x * tap_bytes + c * self.vector
                            k.value += channels
                self._multiply(count)
                sums = self.frame.scratch + own.sums, PIXEL_PITCH * self._widening
                call(
                    own.epilogue,
                    self.frame.address,
                    row + i * self.x.windows,
                    count,
                    self.column,
                    self.columns,
                    *sums,
                )
                moved = turn.value + own.shift
                kept.value, turn.value = taps - own.shift, select(moved < taps, moved, moved - taps)

    @property
    def _widening(self) -> int:
        return self.task.total.itemsize // self.task.working.itemsize

    def _stage_line(self, window: Sequence[Value], taps: Sequence[Value], count: Value, line: Value) -> None:
        own, x = self.own, self.x
        source, exists = self.windows.line(window, taps)
        source += self.column // self.task.outputs * self.windows.slides[0].stride
        reach = select(own.runs > 1, 0, (x.taps - 1) * x.dilation) + 1
        pixels = (round_up(count, PIXELS) - 1) * self.task.step + reach
        step = x.step if self.task.step == 1 else constant(1)
        for run in loop(0, own.runs):
            start, target = (
                position(x, window[4], run),
                self.frame.scratch + line + run * own.run_pixels * PIXEL_PITCH,
            )
            low, high = inside(start, step, pixels, select(exists, x.size, 0))
            self._pad(target, low)
            with when(low < high):
                self._copy(
                    source + (start + low * step) * x.stride,
                    step * x.stride,
                    high - low,
                    target + low * PIXEL_PITCH,
                )
            self._pad(target + high * PIXEL_PITCH, pixels - high)

    def _pad(self, target: Value, pixels: Value) -> None:
        for i in loop(0, pixels):
            for offset in loop(0, self.vectors * (self.task.channels * self.vector), self.vector):
                store(target + i * PIXEL_PITCH + offset, self.padding)

    def _copy(self, source: Value, pitch: Value, pixels: Value, target: Value) -> None:
        """Pixels that are strided, or too near the array's end for whole vectors, are first moved."""
        task, size, span = self.task, self.task.a.itemsize, self.groups * self.task.channels
        stride, reach = self.windows.slides[0].stride, self.vectors * (span * size)
        is_dense = (stride == task.channels * size) & (self.windows.own.channel_stride == size)
        in_place = is_dense & self.windows.may_read(source, source + (pixels - 1) * pitch, reach)
        buffer = self.frame.scratch + self.own.moved
        with when(~in_place, likely=False):
            step = self.windows.own.channel_stride if task.channels > 1 else stride
            call(
                self.own.mover,
                source,
                pitch,
                step,
                buffer,
                reach,
                size,
                pixels,
                self.columns // task.outputs * task.channels,
            )
        ahead = select(in_place, self.y.stride * self.y.step * self.own.period, 0)
        source, pitch = select(in_place, source, buffer), select(in_place, pitch, reach)
        for i in loop(0, pixels):
            for v in loop(0, self.vectors):
                place = source + i * pitch + v * (span * size)
                prefetch(place + ahead, level=2)
                raw = load(place, raw_type(task.a), span)
                for c in range(task.channels):
                    lanes = [
                        min(lane, self.used - 1) // task.outputs * task.channels + c
                        for lane in range(self.lanes)
                    ]
                    store(
                        target + i * PIXEL_PITCH + (v * task.channels + c) * self.vector,
                        self._converted(shuffle(raw, lanes)),
                    )

    def _multiply(self, count: Value) -> None:
        task, scratch, depth = self.task, self.frame.scratch, self.frame.job.k
        results, offsets, vectors = scratch + self.own.sums, self.offsets, self.vectors
        for first, _ in blocks(0, count, PIXELS):
            for v in loop(0, vectors):
                corner = scratch + first * (task.step * PIXEL_PITCH) + v * (task.channels * self.vector)
                sums = [Variable(constant(0, task.working, self.lanes)) for _ in range(PIXELS)]
                for k in loop(0, depth):
                    b, place = (
                        load(scratch + (v * depth + k) * self.vector, task.working, self.lanes),
                        corner + offsets[k],
                    )
                    for i, total in enumerate(sums):
                        a = load(place + i * task.step * PIXEL_PITCH, task.working, self.lanes)
                        total.value = (
                            multiply_add(a, b, total.value) if task.working in FLOATS else total.value + a * b
                        )
                for i, total in enumerate(sums):
                    place = (
                        results
                        + (first + i) * (PIXEL_PITCH * self._widening)
                        + v * (self.used * task.total.itemsize)
                    )
                    store(place, cast(total.value, task.total))
