"""Elementwise work whose arrays do not lie in long dense rows: it passes through scratch, a box at a time.

The row kernel is given a frame of its own, in which each staged array is a dense box in scratch.
"""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import loop, when
from numgemm.codegen.values import Value, minimum, select
from numgemm.core.problems import OUT
from numgemm.cpu.kernels.rows import ElementwiseRecord
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import blocks
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WORD, Frame, Words, record, stack_words

_FEW = 8
Triple = tuple[Value, Value, Value]  # for items, rows and columns


@record
class BoxRecord(ElementwiseRecord):
    movers: int  # the address of two words for each slot: its itemsize and its `MoveTile`
    staged: int  # a bit for each slot
    read: int  # likewise, for the staged ones that the formula reads
    repeated: int  # likewise, for those that are the same in each box of an item
    joined: int  # the kernel takes as one row: 0, a row; 1, the rows of an item; 2, the whole box
    box_items: int  # more than 1 only if rows are joined
    box_rows: int
    box_columns: int
    box_bytes: int  # of scratch for each staged slot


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
                    lines = select(own.joined == 0, height, select(own.joined == 1, depth, 1))
                    count = depth * height * width // lines
                    call(own.kernel, inner.address, 0, lines, 0, count)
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
        with when(own.joined == 1):
            inner.job.axis(ROWS)[slot + 1] = job.stride(slot, BATCH)
        with when(_has(own.staged, slot)):
            size, run = (
                Words(own.movers)[2 * slot],
                own.box_columns * select(own.joined == 1, own.box_rows, 1),
            )
            inner.addresses[slot] = frame.scratch + slot * own.box_bytes
            inner.job.axis(COLUMNS)[slot + 1], inner.job.axis(ROWS)[slot + 1] = size, size * run
    return inner


def _move(
    frame: Frame, slot: Value | int, corner: Value, buffer: Value, box: Triple, back: bool = False
) -> None:
    """Copies a box into scratch, or `back`, as tiles that leave out a short axis or else the least dense."""
    own, (depth, height, width) = BoxRecord.of(frame), box
    size, move = (Words(own.movers)[2 * slot + word] for word in range(2))
    array = corner, *(frame.job.stride(slot, axis) for axis in (BATCH, ROWS, COLUMNS))
    is_one_row = (array[2] == array[3] * width) & (width == own.box_columns)  # in each item, on both sides
    height, width = select(is_one_row, 1, height), select(is_one_row, height * width, width)
    staged = buffer, size * own.box_columns * own.box_rows, size * own.box_columns, size
    by_rows = select(minimum(depth, height) < _FEW, height < depth, abs(array[1]) < abs(array[2]))
    by_columns = (width < _FEW // 2) & (width < minimum(depth, height))

    def ordered(item: Value, row: Value, column: Value) -> Triple:
        outer, inner = select(by_rows, row, item), select(by_rows, item, row)
        return select(by_columns, column, outer), inner, select(by_columns, outer, column)

    count, *tile = ordered(depth, height, width)
    sides = [(start, *ordered(*steps)) for start, *steps in ((staged, array) if back else (array, staged))]
    for index in loop(0, count):
        call(move, *(x for start, outer, *steps in sides for x in (start + index * outer, *steps)), *tile)
