"""The kernel that evaluates a formula over rows of elements, for all elementwise work.

Its hot loop knows only contiguous vectors. Whatever is broadcast, strided or ragged passes through
a vector on the stack, so one copy of the formula serves every layout. Dense rows have further copies.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import BY_NAME, DType, raw_type
from numgemm.core.formula import Formula, loaded_slots, number_slots
from numgemm.core.problems import OUT
from numgemm.cpu.machine.native import Piece, call, stack, target
from numgemm.cpu.machine.vectors import LINE, prefetch, read, stream, write
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, record

# Past this many steps, a formula has enough to do in one register's worth of lanes.
_LONG_FORMULA = 40
# Up to this many, the ends of rows cost more than the steps, so dense rows get a loop of their own.
SHORT_FORMULA = 12
_ALIGNED_VECTORS = 128  # A row of so many repays one more.

_AHEAD = 2048  # bytes. Zen 3, adding 3 MB arrays: 139 us, against 149 with no prefetch


@record
class ElementwiseRecord(Record):
    kernel: int  # the address of a `RowKernel`
    streams: int  # whether the arrays are too large to stay in the caches


def lanes_for(formula: Formula) -> int:
    lanes = target().unit.bytes // max(BY_NAME[step.dtype].itemsize for step in formula)
    return min(64, lanes * (1 if len(formula) > _LONG_FORMULA else 2))


class Cursor:
    """Where the hot loop finds an operand's vectors."""

    def __init__(self, frame: Frame, slot: int, dtype: DType, lanes: int, row: Value, column: Value) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.corner = frame.element(slot, row, column)
        self.pitch, self.stride = frame.job.stride(slot, ROWS), frame.job.stride(slot, COLUMNS)
        self.step = self.stride * lanes
        self.buffer = stack(lanes * dtype.itemsize)
        self.is_dense, self.is_broadcast = self.stride == dtype.itemsize, self.stride == 0

    def start_row(self, row: Value, is_read: bool = True) -> None:
        self.row = self.corner + row * self.pitch
        if is_read:
            with when(self.is_broadcast):
                store(self.buffer, load(self.row, raw_type(self.dtype)).splat(self.lanes))

    def start_run(self, column: Value, count: Value, is_read: bool = True) -> None:
        self.place = self.row + column * self.stride
        self.is_direct = self.is_dense & (count >= self.lanes)
        self.first = select(self.is_direct, self.place, self.buffer)
        if is_read:
            with when(~(self.is_direct | self.is_broadcast), likely=False):
                store(self.buffer, read(self.place, self.stride, self.dtype, self.lanes, count))

    def vector(self, trip: Value) -> Value:
        return self.first + trip * self.step

    def fetch_ahead(self, trip: Value) -> None:
        prefetch(self.vector(trip) + _AHEAD, level=1, size=self.lanes * self.dtype.itemsize)


@dataclass(frozen=True)
class RowKernel(Piece):
    steps: Formula

    @property
    def formula(self) -> Formula:
        return self.steps

    def emit(
        self,
        at: Value,
        row: Value,
        rows: Value,
        column: Value,
        columns: Value,
    ) -> None:
        frame, types = Frame(at), [BY_NAME[step.dtype] for step in self.steps]
        lanes = lanes_for(self.steps)
        numbers = {slot: frame.number(slot, dtype) for slot, dtype in number_slots(self.steps).items()}
        inputs = {s: Cursor(frame, s, t, lanes, row, column) for s, t in loaded_slots(self.steps).items()}
        out = Cursor(frame, OUT, types[-1], lanes, row, column)
        is_simple = out.is_dense
        streams = ElementwiseRecord.of(frame).streams != 0
        long_row = select(streams | (self.unit.bytes == LINE), 64 * lanes, 1024 * lanes)
        for cursor in inputs.values():
            is_simple &= cursor.is_dense | cursor.is_broadcast

        def result(trip: Value) -> Value:
            return evaluate(
                self.steps,
                lambda slot, dtype: load(inputs[slot].vector(trip), dtype, lanes),
                lambda slot, _: numbers[slot],
            ).splat(lanes)

        left = rows
        if len(self.steps) > SHORT_FORMULA or len(inputs) > 2:
            is_dense = functools.reduce(operator.and_, [x.is_dense for x in inputs.values()], out.is_dense)
            is_dense &= (columns >= lanes) & ~(streams & (columns >= long_row))
            for i in loop(0, select(is_dense, rows, 0)):
                self._dense_row(inputs, out, numbers, i, columns)
            left = select(is_dense, 0, rows)
        if len(self.steps) <= SHORT_FORMULA:
            # A step in a wider type than any array's often narrows, as a saturating sum does.
            widest = max([x.dtype.itemsize for x in (out, *inputs.values())])
            width = min(self.unit.bytes // widest, lanes)
            is_plain = is_simple & ~streams & (columns >= width)
            for i in loop(0, select(is_plain, left, 0)):
                self._plain_row(inputs, out, numbers, i, columns, width, columns >= long_row)
            left = select(is_plain, 0, left)
        for i in loop(0, left):
            for cursor in inputs.values():
                cursor.start_row(i)
            out.start_row(i, is_read=False)
            done = Variable(0)
            with repeat_while(lambda: done.value < columns):  # noqa: B023
                j = done.value
                # A short first run lets a long row be stored without crossing cache lines.
                lead = (-out.row % self.unit.bytes) // out.dtype.itemsize
                aligns = (j == 0) & (lead != 0) & (lead < lanes) & (columns >= long_row)
                count = select(aligns, lead, columns - j)
                for cursor in inputs.values():
                    cursor.start_run(j, count)
                out.start_run(j, count, is_read=False)
                trips = select(is_simple, maximum(count // lanes, 1), 1)
                for trip in loop(0, trips):
                    _store_or_stream(out, trip, result(trip), streams)
                with when(~out.is_direct, likely=False):
                    write(out.place, out.stride, load(out.buffer, raw_type(out.dtype), lanes), count)
                done.value = j + minimum(trips * lanes, count)
        with when(streams):
            builder().fence("seq_cst")  # streamed stores keep no order of their own

    def _dense_row(
        self, inputs: dict[int, Cursor], out: Cursor, numbers: dict[int, Value], i: Value, columns: Value
    ) -> None:
        """Computes a row with one index for all arrays, as a stencil needs, and with aligned stores.

        The vectors at its ends overlap others, so they are computed first and stored last.
        """
        lanes, size, row = out.lanes, out.dtype.itemsize, out.corner + i * out.pitch
        starts = {slot: x.corner + i * x.pitch for slot, x in inputs.items()}
        lead = select(columns >= _ALIGNED_VECTORS * lanes, -row // size % lanes, 0)
        ends, last = stack(2 * lanes * size), columns - lanes
        for run in loop(select(lead == 0, 1, 0), 3):
            is_end = run < 2
            first = select(is_end, run * last, lead)
            place = select(is_end, ends + (run * lanes - first) * size, row)
            for j in loop(first, select(is_end, first + 1, last), lanes):

                def vector(slot: int, dtype: DType) -> Value:
                    return load(starts[slot] + j * dtype.itemsize, dtype, lanes)  # noqa: B023

                x = evaluate(self.steps, vector, lambda slot, _: numbers[slot], None)
                store(place + j * size, x.splat(lanes))
        with when(lead != 0):
            store(row, load(ends, raw_type(out.dtype), lanes))
        store(row + last * size, load(ends + lanes * size, raw_type(out.dtype), lanes))

    def _plain_row(
        self,
        inputs: dict[int, Cursor],
        out: Cursor,
        numbers: dict[int, Value],
        i: Value,
        columns: Value,
        lanes: int,
        aligns: Value,
    ) -> None:
        """Vectors overlap at its ends. They are computed before either is stored: `out` may be an input."""
        size = out.dtype.itemsize
        for cursor in inputs.values():
            cursor.start_row(i)
        out.start_row(i, is_read=False)
        firsts = {slot: select(x.is_broadcast, x.buffer, x.row) for slot, x in inputs.items()}

        def result(j: Value) -> Value:
            def vector(slot: int, dtype: DType) -> Value:
                return load(firsts[slot] + j * inputs[slot].stride, dtype, lanes)

            return evaluate(self.steps, vector, lambda slot, _: numbers[slot], None).splat(lanes)

        def run(*starts: Value) -> None:
            for j, x in [(j, result(j)) for j in starts]:
                store(out.row + j * size, x)
            done.value = starts[-1] + lanes

        done = Variable(0)
        with when(aligns):
            run(constant(0), lanes - out.row // size % lanes)
        with repeat_while(lambda: done.value + 3 * lanes <= columns):
            if self.unit.bytes < LINE:  # Zen 4 loses by it
                prefetch(out.row + done.value * size + _AHEAD, level=1)
            for _ in range(2):  # LLVM may store the halves of one wide vector backwards, which is slow
                run(done.value)
        with when(done.value + 2 * lanes <= columns):
            run(done.value)
        run(done.value, columns - lanes)


def _store_or_stream(out: Cursor, trip: Value, x: Value, streams: Value) -> None:
    align = min(x.lanes * x.dtype.itemsize, target().unit.bytes)
    is_streamed = streams & out.is_direct & (out.first % align == 0)

    def through_the_caches() -> None:
        out.fetch_ahead(trip)
        store(out.vector(trip), x)

    branch(is_streamed, lambda: stream(out.vector(trip), x, align), through_the_caches)


@dataclass(frozen=True)
class ElementwiseTask(Piece):
    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        for _ in frame.items(items):
            call(ElementwiseRecord.of(frame).kernel, at, row, rows, column, columns)
