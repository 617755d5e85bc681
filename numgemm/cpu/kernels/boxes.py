"""Elementwise work whose arrays do not lie in long dense rows: it passes through scratch, a box at a time.

The row kernel is given a frame of its own, in which each staged array is a dense box in scratch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from numgemm.codegen.control import branch, load, loop, store, when
from numgemm.codegen.values import Value, minimum, select, shuffle
from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT
from numgemm.cpu.kernels.rows import ElementwiseRecord
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import blocks, transpose
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WORD, Frame, Words, record, stack_words

_SHORT_LINE = 16  # elements, which do not repay a loop along them
_FEW_ROWS = 8
Triple = tuple[Value, Value, Value]  # for items, rows and columns


@record
class BoxRecord(ElementwiseRecord):
    movers: int  # the address of three words for each slot: its itemsize, its `MoveTile` and its `CopyTile`
    staged: int  # a bit for each slot
    read: int  # likewise, for the staged ones that the formula reads
    repeated: int  # likewise, for those that are the same in each box of an item
    is_flat: int  # whether a box has whole rows, which the kernel takes as one
    box_items: int  # more than 1 only if a box is flat and has whole items
    box_rows: int
    box_columns: int
    box_bytes: int  # of scratch for each staged slot


@dataclass(frozen=True)
class MoveTile(Piece):
    """Does what the `CopyTile` at `copy` does, by vectors wherever the layouts allow."""

    raw: DType

    def emit(
        self,
        copy: Value,
        source: Value,
        source_pitch: Value,
        source_step: Value,
        target: Value,
        target_pitch: Value,
        target_step: Value,
        lines: Value,
        count: Value,
    ) -> None:
        size = self.raw.itemsize
        side = max(16 // size, min(self.unit.bytes // size, 8))

        def by_squares() -> None:
            for j in _overlapping(count, side):
                for i in _overlapping(lines, side):
                    corner = source + i * size + j * source_step
                    square = transpose([load(corner + source_step * n, self.raw, side) for n in range(side)])
                    for n, line in enumerate(square):
                        store(target + (i + n) * target_pitch + j * size, line)

        def by_vectors(lanes: int) -> None:
            def every_other(place: Value) -> Value:  # it reads nothing past the last element
                first, second = (load(place + n * size, self.raw, lanes) for n in (0, lanes - 1))
                return shuffle(first, [2 * n + (2 * n >= lanes) for n in range(lanes)], second)

            readers = (
                lambda place: load(place, self.raw).splat(lanes),
                lambda place: load(place, self.raw, lanes),
                every_other,
            )
            for step, reader in enumerate(readers):
                with when(source_step == step * size):
                    for i in loop(0, lines):
                        for j in _overlapping(count, lanes):
                            vector = reader(source + i * source_pitch + j * (step * size))
                            store(target + i * target_pitch + j * size, vector)

        def by_elements() -> None:
            turns = (count < _SHORT_LINE) & (count < lines)

            def turned(x: Value, y: Value) -> tuple[Value, Value]:
                return select(turns, y, x), select(turns, x, y)

            ends = source, *turned(source_pitch, source_step), target, *turned(target_pitch, target_step)
            call(copy, *ends, *turned(lines, count))

        transposes = (source_pitch == size) & (target_step == size) & (minimum(lines, count) >= side)
        is_near = (source_step == 0) | (source_step == size) | (source_step == 2 * size)
        is_near &= target_step == size
        ways: list[tuple[Value, Callable[[], None]]] = [
            (is_near & (count >= n), partial(by_vectors, n)) for n in (self.unit.bytes // size, 16 // size)
        ]
        way: Callable[[], None] = by_elements
        for condition, better in reversed([*ways, (transposes, by_squares)]):
            way = partial(branch, condition, better, way)
        way()


def _overlapping(size: Value, side: int) -> Iterator[Value]:
    """The last block steps back, so as to end at the edge."""
    for first in loop(0, size, side):
        yield minimum(first, size - side)


@dataclass(frozen=True)
class BoxTask(Piece):
    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        own, inner = BoxRecord.of(frame), _inner_frame(frame)
        for _, depth in blocks(0, items, own.box_items):
            for i, height in blocks(row, row + rows, own.box_rows):
                for j, width in blocks(column, column + columns, own.box_columns):
                    box, due = (depth, height, width), own.read & select(i == row, -1, ~own.repeated)
                    for slot in loop(0, frame.job.slots):
                        with when(~_has(own.staged, slot)):
                            inner.addresses[slot] = frame.element(slot, i, j)
                        with when(_has(due, slot)):
                            _move(frame, slot, frame.element(slot, i, j), inner.addresses[slot], box)
                    is_flat = own.is_flat != 0
                    lines, count = select(is_flat, 1, height), select(is_flat, depth * height, 1) * width
                    call(own.kernel, inner.address, 0, lines, 0, count, 0, 0)
                    with when(_has(own.staged, OUT)):
                        _move(frame, OUT, frame.element(OUT, i, j), inner.addresses[OUT], box, back=True)
            frame.advance(BATCH, depth)


def _has(bits: Value, slot: Value | int) -> Value:
    return (bits >> slot) & 1 != 0


def _copied(words: Words, count: Value) -> Words:
    copy = stack_words(count)
    for index in loop(0, count):
        copy[index] = words[index]
    return copy


def _inner_frame(frame: Frame) -> Frame:
    job, own = frame.job, BoxRecord.of(frame)
    words = _copied(frame.words, job.slots + Frame.ADDRESSES)
    words[Frame.JOB] = _copied(job.words, job.axes_offset // WORD + (job.slots + 1) * BATCH).address
    inner = Frame(words.address)
    for slot in loop(0, job.slots):
        with when(_has(own.staged, slot)):
            size = Words(own.movers)[3 * slot]
            inner.addresses[slot] = frame.scratch + slot * own.box_bytes
            inner.job.axis(COLUMNS)[slot + 1], inner.job.axis(ROWS)[slot + 1] = size, size * own.box_columns
    return inner


def _move(
    frame: Frame, slot: Value | int, corner: Value, buffer: Value, box: Triple, back: bool = False
) -> None:
    """Copies a box into scratch, or `back`, item by item, or row by row if items have few."""
    own, (depth, height, width) = BoxRecord.of(frame), box
    size, move, copy = (Words(own.movers)[3 * slot + word] for word in range(3))
    array = corner, *(frame.job.stride(slot, axis) for axis in (BATCH, ROWS, COLUMNS))
    staged = buffer, size * own.box_columns * own.box_rows, size * own.box_columns, size
    by_rows = height < minimum(depth, _FEW_ROWS)
    for index in loop(0, select(by_rows, height, depth)):
        ends = [
            (start + index * select(by_rows, pitch, item), select(by_rows, item, pitch), step)
            for start, item, pitch, step in ((staged, array) if back else (array, staged))
        ]
        call(move, copy, *ends[0], *ends[1], select(by_rows, depth, height), width)
