"""The kernel that turns a strip of a product's sums into results.

Its rows are few and often short, so it takes one run of columns through all of them before the next run.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from numgemm.codegen.control import Variable, load, loop, repeat_while, store, when
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.values import Value, minimum, select
from numgemm.core.dtypes import BY_NAME, raw_type
from numgemm.core.formula import Formula, loaded_slots, number_slots
from numgemm.core.problems import OUT
from numgemm.cpu.kernels.rows import Cursor, lanes_for
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.machine.vectors import prefetch, read, write
from numgemm.cpu.runtime.job import Frame

# Rows up to so many bytes ask for the lines of the next strip's results, which then come while it multiplies.
_SHORT_ROW = 512


@dataclass(frozen=True)
class Epilogue(Piece):
    """`sums` is the address of the formula's input, whose rows may be read past their end."""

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
                    write(place, out.stride, load(out.buffer, raw_type(out.dtype), lanes), count)
            done.value = j + minimum(trips * lanes, count)


def _fill_buffer(x: Cursor, place: Value, count: Value) -> None:
    with when(x.is_broadcast):
        store(x.buffer, load(place, raw_type(x.dtype)).splat(x.lanes))
    with when(~x.is_broadcast):
        store(x.buffer, read(place, x.stride, x.dtype, x.lanes, count))
