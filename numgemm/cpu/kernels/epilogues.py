"""Turns a strip of a product's sums into results: from memory, or while they are still in registers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from numgemm.codegen.control import Variable, load, loop, repeat_while, store, when
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.dtypes import BY_NAME, DType, raw_type
from numgemm.core.formula import CHEAP_OPERATIONS, Formula, loaded_slots, number_slots
from numgemm.core.problems import OUT
from numgemm.core.strides import Strides
from numgemm.cpu.kernels.rows import Cursor, lanes_for
from numgemm.cpu.machine.native import Piece, stack
from numgemm.cpu.machine.vectors import from_raw, prefetch, read, write, write_from
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame

# Rows up to so many bytes ask for the lines of the next strip's results, which then come while it multiplies.
_SHORT_ROW = 512
_UNROLLED_STEPS = 10
_RESULT = -1  # in the place of a slot, since `OUT` may be an input too
_LIGHT = CHEAP_OPERATIONS | {"multiply_add", "linear", "clip", "relu", "hardswish", "div", "traced"}


@dataclass(frozen=True)
class Epilogue(Piece):
    """`sums` is the address of the formula's input, whose rows may be read past their end.

    They are few and often short, so it takes one run of columns through all of them before the next run.
    """

    steps: Formula
    rounds_natively: bool = False

    @property
    def extensions(self) -> tuple[str, ...]:
        return ("avx512bf16",) if self.rounds_natively else ()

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
        sums: Value,
        sums_pitch: Value,
    ) -> None:
        frame, lanes = Frame(at), lanes_for(self.steps)
        numbers = {slot: frame.number(slot, dtype) for slot, dtype in number_slots(self.steps).items()}
        inputs = {s: Cursor(frame, s, t, lanes, row, column) for s, t in loaded_slots(self.steps).items()}
        out = Cursor(frame, OUT, BY_NAME[self.steps[-1].dtype], lanes, row, column)
        sum_type = next((BY_NAME[step.dtype] for step in self.steps if step.op == "input"), None)
        is_simple = functools.reduce(
            operator.and_, [x.is_dense | x.is_broadcast for x in inputs.values()], out.is_dense
        )
        below, done = select(columns * out.dtype.itemsize <= _SHORT_ROW, rows, 2) * out.pitch, Variable(0)

        with repeat_while(lambda: done.value < columns):
            j, count = done.value, columns - done.value
            trips = select(is_simple & (count >= lanes), count // lanes, 1)
            is_direct = {x: x.is_dense & (count >= lanes) for x in (out, *inputs.values())}
            firsts = {x: select(own, x.corner + j * x.stride, x.buffer) for x, own in is_direct.items()}
            pitches = {x: select(own, x.pitch, 0) for x, own in is_direct.items()}
            # An input that all rows share passes through its buffer only once.
            again = [~is_direct[x] & (x.pitch != 0) for x in inputs.values()]
            buffers_each_row = functools.reduce(operator.or_, again, count < 0)
            for i in loop(0, rows):
                with when((i == 0) | buffers_each_row):
                    for x in inputs.values():
                        with when(~is_direct[x] & ((i == 0) | (x.pitch != 0))):
                            _fill_buffer(x, x.corner + i * x.pitch + j * x.stride, count)
                for trip in loop(0, trips):
                    places = {x: firsts[x] + i * pitches[x] + trip * x.step for x in firsts}
                    total = (
                        None
                        if sum_type is None
                        else load(
                            sums + i * sums_pitch + (j + trip * lanes) * sum_type.itemsize, sum_type, lanes
                        )
                    )
                    result = evaluate(
                        self.steps,
                        lambda slot, dtype: load(places[inputs[slot]], dtype, lanes),  # noqa: B023
                        lambda slot, _: numbers[slot],
                        total,
                    )
                    prefetch(places[out] + below, level=1, size=lanes * out.dtype.itemsize, to_write=True)
                    store(places[out], result.splat(lanes))
                with when(~is_direct[out], likely=False):
                    place = out.corner + i * out.pitch + j * out.stride
                    write_from(out.buffer, place, out.stride, out.dtype, lanes, count)
            done.value = j + minimum(trips * lanes, count)


def suits_registers(steps: Formula) -> bool:
    """Whether it does some work, but so little that it may be written out for each sum of a tile."""
    work = [x.op for x in steps if x.op not in ("input", "load", "number", "constant")]
    return 0 < len(work) <= _UNROLLED_STEPS and _LIGHT.issuperset(work)


def has_plain_rows(steps: Formula, strides: Sequence[Strides]) -> bool:
    """Whether the result is dense along its rows, and each input is dense or broadcast there."""
    inputs = [strides[slot][-1] in (0, dtype.itemsize) for slot, dtype in loaded_slots(steps).items()]
    return strides[OUT][-1] == BY_NAME[steps[-1].dtype].itemsize and all(inputs)


class RegisterEpilogue:
    """For a few plain rows from `corner`. Its stores drain while the next tile multiplies."""

    def __init__(
        self, frame: Frame, steps: Formula, lanes: int, corner: tuple[Value, Value], rows: Value, most: int
    ) -> None:
        self._frame, self._steps, self._lanes, job = frame, steps, lanes, frame.job
        self._arrays = {
            _RESULT: (
                frame.element(OUT, *corner),
                job.stride(OUT, ROWS),
                constant(BY_NAME[steps[-1].dtype].itemsize),
            )
        }
        for slot, dtype in loaded_slots(steps).items():
            first, size = frame.element(slot, *corner), lanes * dtype.itemsize
            pitch, stride, buffer = job.stride(slot, ROWS), job.stride(slot, COLUMNS), stack(most * size)
            # A broadcast input becomes a vector on the stack for each row.
            for i in loop(0, select(stride == 0, rows, 0)):
                store(buffer + i * size, load(first + i * pitch, raw_type(dtype)).splat(lanes))
            self._arrays[slot] = select(stride == 0, buffer, first), select(stride == 0, size, pitch), stride

    def rows_from(self, column: Value, top: ValueLike = 0) -> Iterator[Callable[..., None]]:
        """Gives each row's function of some sums, their columns from there and, at an edge, their count.

        The numbers are read once for all, since LLVM would read them again after each store.
        """
        numbers = {slot: self._frame.number(slot, dtype) for slot, dtype in number_slots(self._steps).items()}
        places = {slot: x + pitch * top + step * column for slot, (x, pitch, step) in self._arrays.items()}
        while True:
            yield functools.partial(self._store, numbers, places)
            places = {slot: x + self._arrays[slot][1] for slot, x in places.items()}

    def _store(
        self,
        numbers: dict[int, Value],
        places: dict[int, Value],
        sums: Value,
        offset: ValueLike = 0,
        count: Value | None = None,
    ) -> None:
        def element(slot: int, dtype: DType) -> Value:
            place = places[slot] + self._arrays[slot][2] * offset
            if count is None:
                return load(place, dtype, self._lanes)
            return from_raw(read(place, dtype.itemsize, dtype, self._lanes, count), dtype)

        result = evaluate(self._steps, element, lambda slot, _: numbers[slot], sums).splat(self._lanes)
        size = result.dtype.itemsize
        place = places[_RESULT] + size * offset
        store(place, result) if count is None else write(place, size, result, count)


def _fill_buffer(x: Cursor, place: Value, count: Value) -> None:
    with when(x.is_broadcast):
        store(x.buffer, load(place, raw_type(x.dtype)).splat(x.lanes))
    with when(~x.is_broadcast):
        store(x.buffer, read(place, x.stride, x.dtype, x.lanes, count))
