"""What the three kinds of microkernel share.

A microkernel is the innermost piece of a product, which keeps its sums in registers. One call multiplies
a strip, which is a few rows of `a`, by a whole block of `b`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.control import Variable, branch, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, select
from numgemm.core.dtypes import HALVES, DType
from numgemm.core.strides import ceil_div
from numgemm.cpu.kernels.staging import GroupRecord
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.machine.vectors import LINE, prefetch, read, totals, write
from numgemm.cpu.runtime.job import Frame, record

# A core draws most from memory when it reads a few long runs side by side.
# Zen 3: 18 GB/s from four runs of 512 KiB, 13 from one, and 8 from runs of 1 KiB.
STREAMS = 4


@record
class StripRecord(GroupRecord):
    """The start of the record of any task that calls microkernels: what they should ask for ahead."""

    rows_ahead: int = 0  # how far down a plain b that is read in place
    stream_ahead: int = 0  # how many bytes along each long run of b
    fetches_sums: int = 0  # whether a tile asks for the lines of the next one's sums
    fetches_result: int = 0  # whether its rows are one run, and too many for a core's own caches


@dataclass(frozen=True)
class StripArguments:
    """`a` is rows of words, padded along K. `start` and `column` place the block in the whole of `b`."""

    frame: Frame
    a: Value
    a_pitch: Value
    b: Value
    b_k_stride: Value
    b_column_stride: Value
    sums: Value
    sums_pitch: Value
    rows: Value
    columns: Value
    depth: Value
    start: Value
    column: Value

    @property
    def hints(self) -> Any:
        return StripRecord.of(self.frame)

    @property
    def accumulates(self) -> Value:
        return self.start != self.frame.first_k


@dataclass(frozen=True)
class Strip(Piece):
    dot: Dot
    total: DType  # the type of the sums in memory. If it is a 16-bit float, K is a single block
    rows: int

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.dot.extensions

    @property
    def lane(self) -> DType:
        """The type of a finished tile's sums."""
        return self.dot.lane

    def emit(
        self,
        at: Value,
        a: Value,
        a_pitch: Value,
        b: Value,
        b_k_stride: Value,
        b_column_stride: Value,
        sums: Value,
        sums_pitch: Value,
        rows: Value,
        columns: Value,
        depth: Value,
        start: Value,
        column: Value,
    ) -> None:
        strides = (a, a_pitch, b, b_k_stride, b_column_stride, sums, sums_pitch)
        self.multiply(StripArguments(Frame(at), *strides, rows, columns, depth, start, column))

    @abstractmethod
    def multiply(self, x: StripArguments) -> None: ...

    def sum_at(self, x: StripArguments, row: ValueLike, column: Value) -> Value:
        return x.sums + x.sums_pitch * row + column * self.total.itemsize

    def sums_after(self, x: StripArguments, column: Value, width: int) -> Value:
        """The corner of the tile that follows one, in this strip or the next."""
        below = x.sums + x.sums_pitch * x.rows
        return select(column + width >= x.columns, below, self.sum_at(x, 0, column + width))

    def corrections(self, x: StripArguments) -> list[Value]:
        """What each row's sums start from: 0, less what shifting `b` adds to them."""
        dot = self.dot
        if not dot.shift:
            return [constant(0, dot.lane)] * self.rows
        sums = [Variable(constant(0, dot.lane, dot.lanes)) for _ in range(self.rows)]
        shift, words = (
            constant(dot.shift % 256 * 0x01010101, dot.lane, dot.lanes),
            ceil_div(x.depth, dot.group),
        )
        for word in loop(0, words, dot.lanes):
            for i, total in enumerate(sums):
                a = read(x.a + x.a_pitch * i + word * 4, 4, dot.lane, dot.lanes, words - word).view(dot.lane)
                total.value = dot.add_products(total.value, a, shift)
        return [-totals([total.value]).lane(0) for total in sums]

    def store_whole(self, x: StripArguments, results: list[tuple[Value, Value]]) -> None:
        """Write vectors of sums at their addresses, added to those of the earlier blocks of K."""

        def emit(accumulates: bool) -> None:
            for place, sums in results:
                sums = cast(sums, self.total)
                store(place, load(place, self.total, sums.lanes) + sums if accumulates else sums)

        if self.total in HALVES:
            emit(False)
        else:
            branch(x.accumulates, lambda: emit(True), lambda: emit(False))

    def store_ragged(self, x: StripArguments, place: Value, sums: Value, count: Value) -> None:
        result, size = Variable(cast(sums, self.total)), self.total.itemsize
        if self.total not in HALVES:
            with when(x.accumulates):
                earlier = read(place, size, self.total, sums.lanes, count).view(self.total)
                result.value = earlier + result.value
        write(place, size, result.value, count)

    def buffered(
        self, x: StripArguments, buffer: Value, count: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        """A run-time loop over `count` columns of a tile that waits on the stack in rows of `nr` sums."""
        dot = self.dot
        for j in loop(0, count, dot.lanes):
            for i in loop(0, x.rows):
                yield i, j, load(buffer + (i * dot.nr + j) * dot.lane.itemsize, self.lane, dot.lanes)

    def store_buffered(self, x: StripArguments, buffer: Value, column: Value, count: Value) -> None:
        for i, j, sums in self.buffered(x, buffer, count):
            self.store_ragged(x, self.sum_at(x, i, column + j), sums, count - j)


class Lookahead:
    """Walks the memory that the driver needs next, a few lines at a time, while the kernel computes.

    That memory is runs of `run` bytes, `stride` apart, and each move covers `pace` bytes of it.
    """

    BASE, OFFSET, PACE, RUN, STRIDE = range(Frame.LOOKAHEAD, Frame.LOOKAHEAD + 5)

    def __init__(self, frame: Frame, lines: int) -> None:
        self._words, self._lines = frame.words, lines
        self._base, self._offset = Variable(frame.words[self.BASE]), Variable(frame.words[self.OFFSET])
        self._pace, self._run, self._stride = (frame.words[i] for i in (self.PACE, self.RUN, self.STRIDE))

    def move(self) -> None:
        prefetch(self._base.value + self._offset.value, level=2, size=self._lines * LINE)
        offset = self._offset.value + self._pace
        is_past = offset >= self._run
        self._base.value += select(is_past, self._stride, 0)
        self._offset.value = select(is_past, 0, offset)

    def save(self) -> None:
        self._words[self.BASE], self._words[self.OFFSET] = self._base.value, self._offset.value
