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

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType, integer, value_range
from numgemm.core.problems import OUT, A
from numgemm.cpu.kernels.driver import BlockedRecord
from numgemm.cpu.kernels.shortlists import RUNGS, Heap, Ladder, Ranking, Shortlist
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import (
    across,
    blocks,
    count_bits,
    lane_bits,
    lane_indices,
    lanes_below,
    lowest_bit,
    read,
)
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, record

LANES = 16
RUN = 4 * LANES  # the scores that one test covers. A row may be read so far past its end
_HALVINGS = 7


@record
class SieveRecord(BlockedRecord):
    """The strides of `OUT` within a matrix are those of the buffer that the `finisher` writes.

    If threads share the columns, each part has its own shortlists, in shared memory that replaces `OUT`.
    """

    finisher: int  # the product's own epilogue, or 0 if its sums are its values
    buffer_offset: int  # in the scratch, for values or for a bias
    is_buffered: int  # whether the values are too wide to replace their sums
    buffer_rows: int
    kept: int
    keys_pitch: int  # from one row's shortlist to the next
    tags_pitch: int
    part_step: int  # from one part's shortlist to the next, or 0 if there are no parts
    tags_offset: int  # within such a shortlist


@record
class MergeRecord(Record):
    kept: int
    tags_offset: int


class _Scores:
    """A stretch of a row, as 32- or 64-bit numbers of which the greater is the better."""

    def __init__(self, ranking: Ranking, address: Value, count: Value, bias: Value | None) -> None:
        self.ranking, self.address, self.count, self.bias = ranking, address, count, bias
        is_wide, self.is_float = ranking.dtype.itemsize == 8, ranking.dtype in FLOATS
        self.dtype = (FLOAT64 if is_wide else FLOAT32) if self.is_float else INT64 if is_wide else INT32
        self.lowest = -math.inf if self.is_float else value_range(self.dtype)[0]

    def of(self, bits: Value) -> Value:
        flipped = bits ^ self.ranking.flips
        return cast(flipped.view(self.ranking.dtype) if self.is_float else flipped, self.dtype)

    def bits(self, column: Value, lanes: int = 0) -> Value:
        bits, offset = self.ranking.bits, column * self.ranking.bits.itemsize
        if self.bias is None:
            return load(self.address + offset, bits, lanes)
        return (
            load(self.address + offset, self.dtype, lanes) + load(self.bias + offset, self.dtype, lanes)
        ).view(bits)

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

    def best(self) -> tuple[Value, Value]:
        """The greatest score, and its first place if it is above the lowest."""
        index_type = integer(8 * self.dtype.itemsize, signed=True)
        peaks = Variable(constant(self.lowest, self.dtype, LANES))
        places, current = (Variable(cast(lane_indices(LANES), index_type)) for _ in range(2))

        def look(_: Value, vectors: list[Value]) -> None:
            for vector in vectors:
                places.value = select(vector > peaks.value, current.value, places.value)
                peaks.value = maximum(peaks.value, vector)
                current.value += LANES

        self.each_run(look)
        peak = across(maximum, peaks.value)
        return peak, cast(across(minimum, select(peaks.value == peak, places.value, current.value)), INT64)

    def floor(self, peak: Value, kept: Value) -> Value:
        """A level that at least `kept` scores reach, and not many more. It is found by halving."""
        troughs = Variable(peak.splat(LANES))

        def lower(_: Value, vectors: list[Value]) -> None:
            for vector in vectors:
                troughs.value = minimum(troughs.value, select(vector > self.lowest, vector, peak))

        self.each_run(lower)
        low, high = Variable(across(minimum, troughs.value)), Variable(peak)
        found = Variable(constant(self.lowest, self.dtype))
        for _ in loop(0, _HALVINGS):
            halves = [x.value * 0.5 if self.is_float else x.value >> 1 for x in (low, high)]
            middle, counts = halves[0] + halves[1], Variable(constant(0, INT32, LANES))

            def count(_: Value, vectors: list[Value]) -> None:
                counts.value += sum(cast(vector >= middle, INT32) for vector in vectors)  # noqa: B023

            self.each_run(count)
            is_reached = cast(across(Value.__add__, counts.value), INT64) >= kept
            found.value, low.value = (select(is_reached, middle, x.value) for x in (found, low))
            high.value = select(is_reached, high.value, middle)
        return found.value

    def first_number(self) -> Value:
        """The first place that holds no NaN, or else 0."""
        place = Variable(0)
        for back in loop(0, self.count):
            score = self.of(self.bits(self.count - 1 - back))
            place.value = select(score == score, self.count - 1 - back, place.value)
        return place.value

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


def _sift(scores: _Scores, best: Shortlist, column: Value, is_last: Value) -> None:
    ranking, peaks = scores.ranking, scores.peaks()

    def bar() -> Value:
        """It is NaN or the lowest while there is room."""
        return scores.of(ranking.value(best.worst()))

    # Columns come in order, so one that only ties with the worst has lost.
    risen = lane_bits(~(peaks <= bar()))
    with when((risen != 0) | best.worst().is_vacant | is_last):
        floor = Variable(constant(scores.lowest, scores.dtype))
        if isinstance(best, Heap):
            with when(best.worst().is_vacant & (scores.count > best.size)):
                floor.value = scores.floor(across(maximum, peaks), best.size)
        else:
            with when(count_bits(risen) >= best.size):
                floor.value = _level(peaks, best.size, scores.lowest)
        best.open()
        for j in loop(0, scores.count, RUN):
            candidates = Variable(scores.not_below(maximum(floor.value, bar()), j))
            with repeat_while(lambda: candidates.value != 0):  # noqa: B023
                place = j + lowest_bit(candidates.value)
                candidates.value &= candidates.value - 1
                best.offer(ranking.entry(scores.bits(place), column + place))
        best.close(is_last)


def _keep_one(scores: _Scores, best: Shortlist, column: Value, is_last: Value) -> None:
    ranking, (peak, found) = scores.ranking, scores.best()
    place = Variable(found)
    if scores.is_float:
        with when(peak == scores.lowest, likely=False):
            place.value = scores.first_number()
    entry = ranking.entry(scores.bits(place.value), column + place.value)
    with when(best.stored(0).is_worse_than(entry)):
        best[0] = entry
    with when(is_last):
        best[0] = ranking.result(best[0])


@dataclass(frozen=True)
class Sieve(Piece):
    """It is called as an `Epilogue` is, with each row's stretches in order.

    A Euclidean search has a bias for each column, and often a short K. Beside so little work the finisher's
    own pass would count, so the sieve can add such a bias itself.
    """

    dtype: DType
    largest: bool
    bias_slot: int | None = None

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
        ranking, kept, out = Ranking(self.dtype, self.largest), own.kept, frame.addresses[OUT]
        is_whole, part = own.part_step == 0, column // job.task_columns
        opens, closes = column == part * job.task_columns, is_whole & (column + columns == job.size(COLUMNS))
        keys, keys_pitch = out + part * own.part_step, own.keys_pitch
        tags, tags_pitch = (
            select(is_whole, frame.addresses[job.slots - 1], keys + own.tags_offset),
            own.tags_pitch,
        )

        bias = None
        if self.bias_slot is not None:  # a copy may be read past its end
            bias, size = frame.scratch + own.buffer_offset, self.dtype.itemsize
            source = frame.element(self.bias_slot, 0, column)
            for j in loop(0, columns, LANES):
                store(bias + j * size, read(source + j * size, size, self.dtype, LANES, columns - j))

        def each_row(keep: Callable[..., None], kind: type[Heap | Ladder]) -> None:
            for i in loop(top, top + height):
                scores = _Scores(ranking, values + (i - top) * pitch, columns, bias)
                keep(
                    scores,
                    kind(ranking, keys + i * keys_pitch, tags + i * tags_pitch, kept, opens),
                    column,
                    closes,
                )

        def keep_several() -> None:
            branch(kept <= RUNGS, lambda: each_row(_sift, Ladder), lambda: each_row(_sift, Heap))

        for top, height in blocks(row, row + rows, own.buffer_rows):
            first_sum, pitch = sums + (top - row) * sums_pitch, job.stride(OUT, ROWS)
            values = select(own.is_buffered != 0, frame.scratch + own.buffer_offset, first_sum)
            with when(own.finisher != 0):
                frame.addresses[OUT] = values - top * pitch - column * self.dtype.itemsize
                call(own.finisher, at, top, height, column, columns, first_sum, sums_pitch)
                frame.addresses[OUT] = out
            branch(kept == 1, lambda: each_row(_keep_one, Ladder), keep_several)


@dataclass(frozen=True)
class MergeTask(Piece):
    """Joins the shortlists of each row's parts, which are in slot `A`. Its columns are the parts."""

    dtype: DType
    largest: bool

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        own = MergeRecord.of(frame)
        ranking, true = Ranking(self.dtype, self.largest), constant(True, BOOL)
        for _ in frame.items(items):
            for i in loop(row, row + rows):
                values, found = frame.element(OUT, i, 0), frame.element(frame.job.slots - 1, i, 0)
                best = Heap(ranking, values, found, own.kept, is_new=true)
                best.open()
                for part in loop(0, columns):
                    keys = frame.element(A, i, part)
                    theirs = Heap(ranking, keys, keys + own.tags_offset, own.kept, is_new=~true)
                    for place in loop(0, own.kept):
                        best.offer(theirs[place])
                best.close(is_final=true)
