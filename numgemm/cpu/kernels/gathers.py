"""The task of a `Gather`: it moves whole rows where each has one index, and else single elements."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from numgemm.codegen import gathering
from numgemm.codegen.control import Variable, branch, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.compact import PANEL, Compact
from numgemm.core.dtypes import INT64, SIGNED, UINT8, DType, native
from numgemm.core.problems import INDICES, OUT, SOURCE, Spacing
from numgemm.cpu.kernels.blocks import dequantize
from numgemm.cpu.machine.native import Piece, call_external
from numgemm.cpu.machine.vectors import LINE, prefetch
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, Words, record

# One more slot has three words, for the first index that is out of range: its kind, itself and the length.
FAULT = INDICES + 1
IS_SET, IS_SIGNED, PICKS_A_MATRIX = 1, 2, 4  # bits of the kind

_LONG_ROW = 512  # bytes, which repay a call of `memcpy`
_ROWS_AHEAD, _UNROLL = 8, 4


@record
class GatherRecord(Record):
    length: int
    step: int
    period: int
    leap: int


@dataclass(frozen=True)
class GatherTask(Piece):
    source: DType  # an unsigned integer, in either byte order
    index: DType
    compact: Compact | None = None
    scatters: bool = False

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        if self.scatters:  # What follows a fault is worked out from unwritten memory.
            with when(Words(frame.addresses[FAULT])[0] != 0):
                builder().ret(constant(0).ir)
        for _ in frame.items(items):
            _Box(self, frame, row, rows, column, columns).emit()


class _Box:
    def __init__(
        self, task: GatherTask, frame: Frame, row: Value, rows: Value, column: Value, columns: Value
    ) -> None:
        self.task, self.frame, self.rows, self.columns = task, frame, rows, columns
        self.spacing = Spacing(*(getattr(GatherRecord.of(frame), name) for name in Spacing._fields))
        self.corners = [frame.element(slot, row, column) for slot in range(FAULT)]
        self.pitches, self.steps = (
            [frame.job.stride(slot, axis) for slot in range(FAULT)] for axis in (ROWS, COLUMNS)
        )

    def emit(self) -> None:
        if self.task.compact:
            return self._by_blocks(self.task.compact)
        size, steps = self.task.source.itemsize, self.steps
        way, length = partial(self._by_rows, self._copy_strided), self.columns * size
        if self.task.source.isnative:
            is_dense = (steps[OUT] == size) & (steps[SOURCE] == size)
            for width in (w for w in (4, 8, 16, 32, _LONG_ROW) if w >= size):
                copy = partial(self._copy_dense, length, width)
                way = partial(
                    branch, is_dense & (length >= width), partial(self._by_rows, copy, width >= 32), way
                )
        branch(steps[INDICES] == 0, way, self._by_elements)

    def _start(self, slot: int, row: Value) -> Value:
        return self.corners[slot] + row * self.pitches[slot]

    def _position(self, address: Value) -> Value:
        """The position that the index at `address` names. An index out of range ends the task."""
        index = load(address, self.task.index)
        place = Variable(cast(index, INT64))
        with when(~gathering.is_below(place.value, self.spacing.length), likely=False):
            place.value = gathering.position(index, self.spacing)
            with when(~gathering.is_below(place.value, self.spacing.length), likely=False):
                self._fail(index)
        return place.value

    def _fail(self, index: Value) -> None:
        fault = Words(self.frame.addresses[FAULT])
        with when(fault.update(0, "or", IS_SET) == 0):
            fault[1], fault[2] = cast(index, INT64), self.spacing.length
            fault.update(0, "or", IS_SIGNED * (native(index.dtype) in SIGNED))
        builder().ret(constant(0).ir)

    def _ends(self, target: Value, source: Value, offset: Value) -> tuple[Value, Value]:
        return (target + offset, source) if self.task.scatters else (target, source + offset)

    def _move(self, target: Value, source: Value) -> None:
        store(target, cast(load(source, self.task.source), native(self.task.source)))

    def _by_elements(self) -> None:
        steps, size, index_size = self.steps, self.task.source.itemsize, self.task.index.itemsize
        is_plain = (steps[OUT] == size) & (steps[INDICES] == index_size) & (self.spacing.leap == 0)
        unrolled = select(is_plain, self.columns - self.columns % _UNROLL, 0)
        for i in loop(0, self.rows):
            target, source, indices = (self._start(slot, i) for slot in range(FAULT))
            for first in loop(0, unrolled, _UNROLL):
                for j in (first + n for n in range(_UNROLL)):
                    offset = self._position(indices + j * index_size) * self.spacing.step
                    self._move(*self._ends(target + j * size, source + j * steps[SOURCE], offset))
            for j in loop(unrolled, self.columns):
                offset = gathering.offset(self._position(indices + j * steps[INDICES]), self.spacing)
                self._move(*self._ends(target + j * steps[OUT], source + j * steps[SOURCE], offset))

    def _by_blocks(self, form: Compact) -> None:
        for i in loop(0, self.rows):
            for j in loop(0, self.columns):
                target, source, index = (self._start(slot, i) + j * self.steps[slot] for slot in range(FAULT))
                column = self._position(index)
                dequantize(form, source + gathering.offset(column, self.spacing), column % PANEL, target)

    def _by_rows(self, copy: Callable[[Value, Value], None], looks_ahead: bool = False) -> None:
        for i in loop(0, self.rows):
            if looks_ahead and not self.task.scatters:
                later = minimum(i + _ROWS_AHEAD, self.rows - 1)
                guess = cast(load(self._start(INDICES, later), self.task.index), INT64)
                prefetch(self._start(SOURCE, later) + guess * self.spacing.step, level=1, size=2 * LINE)
            offset = gathering.offset(self._position(self._start(INDICES, i)), self.spacing)
            copy(*self._ends(self._start(OUT, i), self._start(SOURCE, i), offset))

    def _copy_strided(self, target: Value, source: Value) -> None:
        for j in loop(0, self.columns):
            self._move(target + j * self.steps[OUT], source + j * self.steps[SOURCE])

    def _copy_dense(self, length: Value, width: int, target: Value, source: Value) -> None:
        """The last piece steps back, so as to end with the row."""
        if width == _LONG_ROW:
            call_external("memcpy", target, source, length)
            return
        for first in loop(0, length - width, width) if width == 32 else [constant(0)]:
            store(target + first, load(source + first, UINT8, width))
        store(target + length - width, load(source + length - width, UINT8, width))
