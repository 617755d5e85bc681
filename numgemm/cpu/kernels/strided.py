"""Elementwise work by one simple loop, which branches on each input's step and reads it where it lies.

So strided arrays all stream at once, and a short row costs little to start. The result's rows are dense.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from numgemm.codegen.control import branch, choose, load, loop, store
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.values import Value
from numgemm.core.dtypes import BY_NAME, DType, raw_type
from numgemm.core.formula import Formula, loaded_slots, number_slots
from numgemm.core.problems import OUT
from numgemm.cpu.kernels.rows import ElementwiseRecord
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import from_raw, spaced
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame

# An input's steps along a row, in elements. The last is looked for first.
PLAIN_STEPS, SMALL_STEPS = (0, 1), (4, 3, -1, 0, 2, 1)
PICKED_LANES = 16


@dataclass(frozen=True)
class StridedTask(Piece):
    steps: Formula
    input_steps: tuple[int, ...]

    @property
    def formula(self) -> Formula:
        return self.steps

    @property
    def _lanes(self) -> int:
        dtypes = BY_NAME[self.steps[-1].dtype], *loaded_slots(self.steps).values()
        is_plain = self.input_steps == PLAIN_STEPS
        return self.unit.bytes // max(dtype.itemsize for dtype in dtypes) if is_plain else PICKED_LANES

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        narrow = partial(call, ElementwiseRecord.of(frame).kernel, at, row, rows, column, columns)
        for _ in frame.items(items):
            branch(columns < self._lanes, narrow, lambda: self._rows(frame, row, rows, column, columns))

    def _rows(self, frame: Frame, row: Value, rows: Value, column: Value, columns: Value) -> None:
        lanes, inputs, size = self._lanes, loaded_slots(self.steps), BY_NAME[self.steps[-1].dtype].itemsize
        numbers = {slot: frame.number(slot, dtype) for slot, dtype in number_slots(self.steps).items()}
        corners = {slot: frame.element(slot, row, column) for slot in (OUT, *inputs)}
        pitches, steps = ({x: frame.job.stride(x, axis) for x in corners} for axis in (ROWS, COLUMNS))

        def result(j: Value) -> Value:
            def vector(slot: int, dtype: DType) -> Value:
                def read(step: int) -> Value:
                    place = starts[slot] + j * (step * dtype.itemsize)
                    return spaced(place, raw_type(dtype), lanes, step) if step else firsts[slot]

                way = partial(read, self.input_steps[0])
                for step in self.input_steps[1:]:
                    way = partial(choose, steps[slot] == step * dtype.itemsize, partial(read, step), way)
                return from_raw(way(), dtype)

            return evaluate(self.steps, vector, lambda slot, _: numbers[slot], None).splat(lanes)

        for i in loop(0, rows):
            starts = {slot: corner + i * pitches[slot] for slot, corner in corners.items()}
            firsts = {x: load(starts[x], raw_type(dtype)).splat(lanes) for x, dtype in inputs.items()}
            last = result(columns - lanes)  # first, as the result may be an input
            for j in loop(0, columns - lanes, lanes):
                store(starts[OUT] + j * size, result(j))
            store(starts[OUT] + (columns - lanes) * size, last)
