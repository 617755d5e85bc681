"""Keeps the best of each row of a product, from strips of sums that are still in the cache.

The sieve takes the epilogue's place. One pass over a row's stretch finds the peak of each lane, and most
stretches end there, since no peak beats the worst that the row has kept. The peaks also bound what is worth
keeping: with k of them at some level, nothing below it can be among the best k.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType, integer, value_range
from numgemm.core.problems import OUT, A
from numgemm.cpu.kernels.driver import BlockedRecord
from numgemm.cpu.kernels.heaps import Heap, Ranking
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import (
    across,
    blocks,
    count_bits,
    lane_bits,
    lane_indices,
    lanes_below,
    lowest_bit,
)
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, record

LANES = 16
RUN = 4 * LANES  # the scores that one test covers. A row may be read so far past its end


@record
class SieveRecord(BlockedRecord):
    """The strides of `OUT` within a matrix are those of the buffer that the `finisher` writes.

    If threads share the columns, each part has heaps of its own. They lie in shared memory, in `OUT`'s place.
    """

    finisher: int  # the product's own epilogue, or 0 if its sums are its values
    buffer_offset: int  # in the scratch
    buffer_rows: int
    kept: int
    largest: int
    keys_pitch: int  # from one row's heap to the next
    tags_pitch: int
    part_step: int  # from one part's heap to the next, or 0 if there are no parts
    tags_offset: int  # within such a heap


@record
class MergeRecord(Record):
    kept: int
    largest: int
    tags_offset: int


class _Scores:
    """A stretch of a row, as 32- or 64-bit numbers of which the greater is the better."""

    def __init__(self, ranking: Ranking, address: Value, count: Value) -> None:
        self.ranking, self.address, self.count = ranking, address, count
        is_wide, self.is_float = ranking.dtype.itemsize == 8, ranking.dtype in FLOATS
        self.dtype = (FLOAT64 if is_wide else FLOAT32) if self.is_float else INT64 if is_wide else INT32
        self.lowest = -math.inf if self.is_float else value_range(self.dtype)[0]

    def of(self, bits: Value) -> Value:
        ranking = self.ranking
        if not self.is_float:
            return cast(bits ^ ranking.flips, self.dtype)
        return cast((bits ^ (ranking.reverses & ranking.least)).view(ranking.dtype), self.dtype)

    def bits(self, column: Value, lanes: int = 0) -> Value:
        return load(self.address + column * self.ranking.bits.itemsize, self.ranking.bits, lanes)

    def each_run(self, body: Callable[[Value, list[Value]], None]) -> None:
        """Gives it each first column, and the vectors from there. Lanes past the end are the lowest."""
        whole = self.count & -RUN
        for j in loop(0, whole, RUN):
            body(j, [self.of(self.bits(j + offset, LANES)) for offset in range(0, RUN, LANES)])
        for j in loop(whole, self.count, LANES):
            body(j, [select(lanes_below(self.count - j, LANES), self.of(self.bits(j, LANES)), self.lowest)])

    def peaks(self) -> Value:
        """They ignore NaN."""
        # Two chains, or each vector would wait for the one before.
        peaks = [Variable(constant(self.lowest, self.dtype, LANES)) for _ in range(2)]

        def raise_peaks(_: Value, vectors: list[Value]) -> None:
            for index, vector in enumerate(vectors):
                peaks[index % 2].value = maximum(peaks[index % 2].value, vector)

        self.each_run(raise_peaks)
        return maximum(peaks[0].value, peaks[1].value)

    def first_with(self, score: Value) -> Value:
        """Or, if there is none, the first of all."""
        index_type = integer(8 * self.dtype.itemsize, signed=True)
        count, lanes = cast(self.count, index_type), cast(lane_indices(LANES), index_type)
        first = Variable(count.splat(LANES))

        def look(j: Value, vectors: list[Value]) -> None:
            found = count.splat(LANES)
            for index, vector in reversed(list(enumerate(vectors))):
                found = select(vector == score, lanes + cast(j, index_type) + index * LANES, found)
            first.value = minimum(first.value, found)

        self.each_run(look)
        column = cast(across(minimum, first.value), INT64)
        return select(column < self.count, column, 0)

    def not_below(self, bar: Value, j: Value) -> Value:
        """A bit for each such score of a run. With NaN on either side it is set."""
        words = [
            lane_bits(~(self.of(self.bits(j + offset, LANES)) < bar)) << offset
            for offset in range(0, RUN, LANES)
        ]
        valid = select(self.count - j < RUN, (constant(1) << (self.count - j & RUN - 1)) - 1, -1)
        return functools.reduce(Value.__or__, words) & valid


def _level(peaks: Value, kept: Value, lowest: float) -> Value:
    """The highest that `kept` peaks reach."""
    ranks = sum(cast(peaks.lane(lane) >= peaks, INT32) for lane in range(LANES))
    return across(maximum, select(ranks >= cast(kept, INT32), peaks, lowest))


def _sift(scores: _Scores, heap: Heap, column: Value) -> None:
    ranking, peaks = scores.ranking, scores.peaks()

    def worst() -> Value:
        """It is NaN or the lowest while the heap has room."""
        return scores.of(ranking.value(heap[0]))

    # Columns come in order, so one that only ties with the worst has lost.
    risen = lane_bits(~(peaks <= worst()))
    with when((risen != 0) | heap[0].is_vacant):
        floor = Variable(constant(scores.lowest, scores.dtype))
        with when(count_bits(risen) > heap.size):
            floor.value = _level(peaks, heap.size, scores.lowest)
        for j in loop(0, scores.count, RUN):
            candidates = Variable(scores.not_below(maximum(floor.value, worst()), j))
            with repeat_while(lambda: candidates.value != 0):  # noqa: B023
                place = j + lowest_bit(candidates.value)
                candidates.value &= candidates.value - 1
                heap.offer(ranking.entry(scores.bits(place), column + place))


@dataclass(frozen=True)
class Sieve(Piece):
    """It is called as a `RowKernel` is, with each row's stretches in order."""

    dtype: DType

    def emit(
        self,
        at: Value,
        row: Value,
        rows: Value,
        column: Value,
        columns: Value,
        sums: Value,
        sums_pitch: Value,
    ) -> None:
        frame = Frame(at)
        job, own = frame.job, SieveRecord.of(frame)
        ranking, kept, out = Ranking(self.dtype, own.largest), own.kept, frame.addresses[OUT]
        is_whole, part = own.part_step == 0, column // job.task_columns
        opens, closes = column == part * job.task_columns, is_whole & (column + columns == job.size(COLUMNS))
        keys, keys_pitch = out + part * own.part_step, own.keys_pitch
        tags, tags_pitch = (
            select(is_whole, frame.addresses[job.slots - 1], keys + own.tags_offset),
            own.tags_pitch,
        )

        def keep_best(scores: _Scores, heap: Heap) -> None:
            place = scores.first_with(across(maximum, scores.peaks()))
            entry = ranking.entry(scores.bits(place), column + place)
            with when(opens | heap[0].is_worse_than(entry)):
                heap[0] = entry
            with when(closes):
                heap.write_result(0, heap[0])

        def keep_several(scores: _Scores, heap: Heap) -> None:
            with when(opens):
                heap.clear()
            _sift(scores, heap, column)
            with when(closes):
                heap.finish()

        for top, height in blocks(row, row + rows, own.buffer_rows):
            values, pitch = Variable(sums + (top - row) * sums_pitch), Variable(sums_pitch)
            with when(own.finisher != 0):
                buffer = frame.scratch + own.buffer_offset
                frame.addresses[OUT] = buffer - top * job.stride(OUT, ROWS) - column * self.dtype.itemsize
                call(own.finisher, at, top, height, column, columns, values.value, sums_pitch)
                frame.addresses[OUT], values.value, pitch.value = out, buffer, job.stride(OUT, ROWS)

            def each_row(
                keep: Callable[[_Scores, Heap], None], top: Value = top, height: Value = height
            ) -> None:
                for i in loop(top, top + height):
                    scores = _Scores(ranking, values.value + (i - top) * pitch.value, columns)  # noqa: B023
                    keep(scores, Heap(ranking, keys + i * keys_pitch, tags + i * tags_pitch, kept))

            branch(kept == 1, lambda: each_row(keep_best), lambda: each_row(keep_several))


@dataclass(frozen=True)
class MergeTask(Piece):
    """Joins the heaps of each row's parts, which are in slot `A`. Its columns are the parts."""

    dtype: DType

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        own = MergeRecord.of(frame)
        ranking = Ranking(self.dtype, own.largest)
        for _ in frame.items(items):
            for i in loop(row, row + rows):
                heap = Heap(
                    ranking, frame.element(OUT, i, 0), frame.element(frame.job.slots - 1, i, 0), own.kept
                )
                heap.clear()
                for part in loop(0, columns):
                    keys = frame.element(A, i, part)
                    theirs = Heap(ranking, keys, keys + own.tags_offset, own.kept)
                    for place in loop(0, own.kept):
                        heap.offer(theirs[place])
                heap.finish()
