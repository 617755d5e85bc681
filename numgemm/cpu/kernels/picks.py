"""Indexed products: one task sorts the rows by their matrices, and others multiply blocks of those rows.

A block's rows are copied side by side, so that the usual driver sees an ordinary product. Both passes have
one table, with further passes in it: one for the real rows, and others each kind of block's product.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import INT64, SIGNED, UINT64, DType, native
from numgemm.core.problems import OUT
from numgemm.core.strides import ceil_div
from numgemm.cpu.kernels.gathers import IS_SIGNED, PICKS_A_MATRIX
from numgemm.cpu.machine.native import Piece, call, call_external
from numgemm.cpu.runtime.job import COLUMNS, ROWS, WORD, Frame, Job, Record, Words, record, stack_words


@record
class PicksRecord(Record):
    matrices: int
    few_rows: int  # A matrix with so few has blocks of the first kind,
    most_rows: int  # and any other has blocks of up to so many.
    short_rows: int  # the most that a block of the first kind has
    row_unit: int
    column_unit: int
    few_columns: int  # that the product of a block of the first kind takes at once
    many_columns: int
    fetching_rows: int  # that take as long as fetching a matrix does
    shares: int
    # In bytes from the table, which starts with each slot's `SlotPlan`.
    rows_pass: int
    few_pass: int
    many_pass: int
    # In bytes from the shared memory, which starts with the number of blocks and their whole cost.
    blocks: int
    ends: int  # of each matrix's rows, in the sorted order
    addresses: int  # of each slot, for each row in that order


class Block(NamedTuple):
    matrix: Any
    first: Any  # in the sorted order
    height: Any
    is_few: Any


class SlotPlan(NamedTuple):
    leap: Any
    mover: Any = 0  # the `MoveTile` that copies its rows to scratch or, for the result, from there
    offset: Any = 0  # of that copy
    length: Any = 0  # of a row, or -1 if it is as long as the result's


def _at(start: Value, index: Value, kind: Any) -> Words:
    return Words(start + index * (len(kind._fields) * WORD))


def _read(start: Value, index: Value, kind: Any) -> Any:
    return kind(*[_at(start, index, kind)[field] for field in range(len(kind._fields))])


def _stop_if_out_of_range(frame: Frame, index: Value, dtype: DType, matrices: Value) -> None:
    """The pass's last slot, which follows the product's, gets a note of it."""
    with when(index.view(UINT64) >= matrices.view(UINT64), likely=False):
        fault = Words(frame.addresses[frame.job.slots - 1])
        fault[0], fault[1], fault[2] = PICKS_A_MATRIX | IS_SIGNED * (native(dtype) in SIGNED), index, matrices
        frame.stop()
        builder().ret(constant(0).ir)


def picked_matrix(index: Value, matrices: Value) -> Value:
    """The caller's other threads could have changed the index since it was checked."""
    return select(index.view(UINT64) < matrices.view(UINT64), index, 0)


@record
class CheckRecord(Record):
    matrices: int


@dataclass(frozen=True)
class CheckTask(Piece):
    """Checks the indices of rows that are not sorted."""

    dtype: DType

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        slot, matrices = frame.job.slots - 2, CheckRecord.of(frame).matrices
        for _ in frame.items(items):
            for i in loop(row, row + rows):
                index = cast(load(frame.element(slot, i, 0), self.dtype), INT64)
                _stop_if_out_of_range(frame, index, self.dtype, matrices)


@dataclass(frozen=True)
class SortTask(Piece):
    """Checks the indices, and sorts rows by them."""

    dtype: DType

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        own, shared, slots = PicksRecord.of(frame), Words(frame.shared), frame.job.slots - 1
        ends, addresses, first = (
            Words(shared.address + own.ends),
            Words(shared.address + own.addresses),
            Variable(0),
        )
        for matrix in loop(0, own.matrices):
            ends[matrix] = 0
        for index in self._indices(frame):
            _stop_if_out_of_range(frame, index, self.dtype, own.matrices)
            ends[index] += 1
        shared[0] = shared[1] = 0
        for matrix in loop(0, own.matrices):
            count, ends[matrix] = ends[matrix], first.value
            with when(count > 0):
                _cut_into_blocks(own, shared, matrix, first.value, count)
            first.value += count
        for index in self._indices(frame):
            matrix = picked_matrix(index, own.matrices)
            place = minimum(ends[matrix], first.value - 1)
            ends[matrix] = place + 1
            for slot in loop(0, slots):
                addresses[place * slots + slot] = frame.addresses[slot]

    def _indices(self, frame: Frame) -> Iterator[Value]:
        """A run-time loop over all rows, which moves the frame's addresses to each, and back at the end."""
        rows = Job(frame.job.table.address + PicksRecord.of(frame).rows_pass)
        counters, axis = stack_words(rows.axes), Variable(ROWS)
        for each in loop(0, rows.axes):
            counters[each] = 0
        with repeat_while(lambda: axis.value < rows.axes):
            yield cast(load(frame.addresses[rows.slots - 1], self.dtype), INT64)
            axis.value, carries = constant(ROWS), Variable(constant(0) == 0)
            with repeat_while(lambda: carries.value & (axis.value < rows.axes)):
                now, count = axis.value, counters[axis.value]
                carries.value = count + 1 == rows.size(now)
                for slot in loop(0, rows.slots):
                    frame.addresses[slot] += rows.stride(slot, now) * select(carries.value, -count, 1)
                counters[now] = select(carries.value, 0, count + 1)
                axis.value = select(carries.value, now + 1, now)


def _cut_into_blocks(own: Any, shared: Words, matrix: Value, first: Value, count: Value) -> None:
    is_few = count <= own.few_rows
    most, unit = select(is_few, own.short_rows, own.most_rows), select(is_few, 1, own.row_unit)
    height = minimum(ceil_div(count, ceil_div(count, most) * unit) * unit, most)
    for start in loop(0, count, height):
        block = Block(matrix, first + start, minimum(count - start, height), select(is_few, 1, 0))
        for field, value in enumerate(block):
            _at(shared.address + own.blocks, shared[0], Block)[field] = value
        shared[0], shared[1] = shared[0] + 1, shared[1] + block.height + own.fetching_rows


@dataclass(frozen=True)
class BlocksTask(Piece):
    """Multiplies blocks. A task's "rows" are equal shares of the work, which may cut a block's columns."""

    def emit(
        self, at: Value, items: Value, share: Value, count: Value, column: Value, columns: Value
    ) -> None:
        frame = Frame(at)
        own, shared, start = PicksRecord.of(frame), Words(frame.shared), Variable(0)
        units = ceil_div(columns, own.column_unit)
        bounds = [ceil_div(shared[1] * units, own.shares) * x for x in (share, share + count)]
        for number in loop(0, shared[0]):
            block = _read(shared.address + own.blocks, number, Block)
            cost, before = block.height + own.fetching_rows, start.value
            start.value += cost * units
            with when((before < bounds[1]) & (bounds[0] < start.value)):
                left, right = (
                    minimum(ceil_div(maximum(x - before, 0), cost) * own.column_unit, columns) for x in bounds
                )
                with when(left < right):
                    _BlockProduct(frame, block).multiply(left, right)
        frame.words[Frame.JOB] = frame.job.words.address


class _BlockProduct:
    def __init__(self, frame: Frame, block: Block) -> None:
        own, table = PicksRecord.of(frame), frame.job.table.address
        self.outer, self.block, self.table, self.rows = frame, block, table, Job(table + own.rows_pass)
        self.addresses = Words(frame.shared + own.addresses + block.first * self.rows.slots * WORD)
        self.columns = select(block.is_few != 0, own.few_columns, own.many_columns)
        frame.words[Frame.JOB] = table + select(block.is_few != 0, own.few_pass, own.many_pass)
        self.frame = Frame(frame.address)

    def multiply(self, left: Value, right: Value) -> None:
        frame, height = self.frame, self.block.height
        for slot, plan in self._slots():
            frame.addresses[slot] = self.addresses[slot] + self.block.matrix * plan.leap
            with when((plan.mover != 0) & (plan.length >= 0)):
                frame.addresses[slot] = frame.scratch + plan.offset
                self._move(slot, plan, constant(0), plan.length)
        for column, width in self.outer.blocks(left, right, self.columns):
            for slot, plan in self._slots():
                with when(plan.length < 0):
                    frame.addresses[slot] = (
                        frame.scratch + plan.offset - column * frame.job.stride(slot, COLUMNS)
                    )
                    with when(slot != OUT):
                        self._move(slot, plan, column, width)
            frame.words[Frame.HAS_SEQUEL] = select(column + width < right, 1, 0)
            call(frame.job.task, frame.address, 1, 0, height, column, width)
            frame.return_if_stopped()
            self._move(constant(OUT), _read(self.table, constant(OUT), SlotPlan), column, width, is_back=True)

    def _slots(self) -> Iterator[tuple[Value, SlotPlan]]:
        for slot in loop(0, self.rows.slots):
            yield slot, _read(self.table, slot, SlotPlan)

    def _move(self, slot: Value, plan: SlotPlan, first: Value, count: Value, is_back: bool = False) -> None:
        step, own_step = self.rows.stride(slot, COLUMNS), self.frame.job.stride(slot, COLUMNS)

        def each_row(move: Callable[[Value, Value, Value, Value], object]) -> None:
            for i in loop(0, self.block.height):
                real = self.addresses[i * self.rows.slots + slot] + first * step, step
                copy = self.frame.element(slot, i, first), own_step
                move(*(copy + real if is_back else real + copy))

        def dense(source: Value, _: Value, target: Value, size: Value) -> None:
            call_external("memcpy", target, source, count * size)

        def strided(source: Value, source_step: Value, target: Value, target_step: Value) -> None:
            call(
                plan.mover, source, 0, source_step, target, 0, target_step, 1, select(own_step == 0, 1, count)
            )

        branch((step == own_step) & (step != 0), lambda: each_row(dense), lambda: each_row(strided))
