"""The kernel of depthwise convolutions whose channels would leave most of a vector empty.

A stretch of each line that the window meets is staged with its padding. A vector then holds several pixels,
so a tap is one load, further along, times weights that repeat with the channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.values import Value, constant, minimum, multiply_add
from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT, B
from numgemm.cpu.kernels.windows import Windows, advance, inside, position
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, record

VECTORS = 8  # of a tile, which may reach so far past a stretch


@record
class LinesRecord(Record):
    epilogue: int  # or 0, if the sums are the results
    mover: int
    stretch: int  # the most windows that are taken at once
    # In the scratch, which starts with a vector of weights for each tap.
    lines: int
    line_bytes: int
    sums: int


@dataclass(frozen=True)
class LinesTask(Piece):
    dtype: DType

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        for _ in frame.items(items):
            _Lines(self, frame, columns).compute(row, row + rows)


class _Lines:
    def __init__(self, task: LinesTask, frame: Frame, channels: Value) -> None:
        self.frame, self.own, self.windows = frame, LinesRecord.of(frame), Windows(frame)
        self.dtype, self.size, self.vector = task.dtype, task.dtype.itemsize, task.unit.bytes
        self.channels, self.pixel, self.lanes = channels, channels * self.size, self.vector // self.size
        self.z, self.y, self.x = self.windows.slides[2:]

    def compute(self, first: Value, last: Value) -> None:
        self._stage_weights()
        # Tiles read past a stretch, where leftovers might be subnormal numbers, which are slow.
        self._clear(self.frame.scratch + self.own.lines, self.own.sums - self.own.lines)
        window, row = [Variable(i) for i in self.windows.at_row(first)], Variable(first)
        with repeat_while(lambda: row.value < last):
            now = [i.value for i in window]
            count = minimum(minimum(self.x.windows - now[-1], last - row.value), self.own.stretch)
            # The places between strided windows get sums too, which are left unused.
            places = (count - 1) * self.x.step + 1
            self._stage_lines(now, places + (self.x.taps - 1) * self.x.dilation)
            self._multiply(places)
            self._finish(row.value, count)
            row.value += count
            window[-1].value += count
            advance(window, [slide.windows for slide in self.windows.slides])
            self.frame.return_if_stopped()

    def _stage_weights(self) -> None:
        for k in loop(0, self.frame.job.k):
            weights = self.frame.scratch + k * self.vector
            for channel in loop(0, self.channels):
                weight = load(self.frame.element(B, k, channel), self.dtype)
                for lane in loop(channel, self.lanes, self.channels):
                    store(weights + lane * self.size, weight)

    def _stage_lines(self, window: Sequence[Value], pixels: Value) -> None:
        start, staged = position(self.x, window[-1], 0), Variable(self.frame.scratch + self.own.lines)
        low, high = inside(start, constant(1), pixels, self.x.size)
        for z in loop(0, self.z.taps):
            for y in loop(0, self.y.taps):
                (line, exists), here, done = self.windows.line(window, (z, y)), staged.value, Variable(0)
                with when(exists & (low < high)):
                    self._clear(here, low * self.pixel)
                    there = line + (start + low) * self.x.stride, self.x.stride, self.windows.slides[0].stride
                    self._move(there, (here + low * self.pixel, self.pixel, constant(self.size)), high - low)
                    done.value = high * self.pixel
                self._clear(here + done.value, pixels * self.pixel - done.value)
                staged.value += self.own.line_bytes

    def _clear(self, place: Value, size: Value) -> None:
        for offset in loop(0, size, self.vector):
            store(place + offset, constant(0, self.dtype, self.lanes))

    def _move(self, old: Sequence[Value], new: Sequence[Value], pixels: Value) -> None:
        """Each side has an address, and its strides for pixels and channels."""
        is_dense = [(x[1] == self.pixel) & ((x[2] == self.size) | (self.channels == 1)) for x in (old, new)]
        branch(
            is_dense[0] & is_dense[1],
            lambda: call(
                self.own.mover, old[0], 0, self.size, new[0], 0, self.size, 1, pixels * self.channels
            ),
            lambda: call(self.own.mover, *old, *new, pixels, self.channels),
        )

    def _multiply(self, places: Value) -> None:
        own, scratch, x = self.own, self.frame.scratch, self.x
        apart = constant(self.lanes) // self.channels * self.pixel  # Each vector starts at a pixel.
        for offset in loop(0, places * self.pixel, VECTORS * apart):
            sums = [Variable(constant(0, self.dtype, self.lanes)) for _ in range(VECTORS)]
            weights = Variable(scratch)
            for line in loop(0, self.z.taps * self.y.taps):
                start = scratch + own.lines + line * own.line_bytes + offset
                for tap in loop(0, x.taps):
                    weight, first = (
                        load(weights.value, self.dtype, self.lanes),
                        start + tap * x.dilation * self.pixel,
                    )
                    for v, total in enumerate(sums):
                        total.value = multiply_add(
                            load(first + v * apart, self.dtype, self.lanes), weight, total.value
                        )
                    weights.value += self.vector
            for v, total in enumerate(sums):
                store(scratch + own.sums + offset + v * apart, total.value)

    def _finish(self, row: Value, count: Value) -> None:
        frame, own = self.frame, self.own
        sums, pitch = frame.scratch + own.sums, self.x.step * self.pixel
        out = frame.element(OUT, row, 0), frame.job.stride(OUT, ROWS), frame.job.stride(OUT, COLUMNS)
        branch(
            own.epilogue != 0,
            lambda: call(own.epilogue, frame.address, row, count, 0, self.channels, sums, pitch),
            lambda: self._move((sums, pitch, constant(self.size)), out, count),
        )
