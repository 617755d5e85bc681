"""The task for a formula over rows: a block of rows stays in cache while each sweep passes over it.

Vectors run along the rows, or `across` them where rows are very short or lie side by side in memory.
Between sweeps, what whole rows share is worked out for a vector of rows at once. Rows too long for that
are cut into segments, and each sweep is then a pass that leaves its segments' totals to the next.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast as assume

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import evaluate_terms
from numgemm.codegen.operations import OPERATIONS
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import INT32, INT64, DType
from numgemm.core.formula import Formula, Reduction, number_slots
from numgemm.core.strides import round_up
from numgemm.core.sweeps import start_of
from numgemm.cpu.kernels.sweep_layout import SweepLayout
from numgemm.cpu.kernels.tiles import ArrayTile, unstage_all
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import across as fold_lanes
from numgemm.cpu.machine.vectors import blocks, lane_indices, lanes_below
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WORD, Frame, Record, record

# A sweep with no more steps than this has a loop of its own for whole vectors.
_SHORT_SWEEP = 16
_NOT_FOUND = 2**31 - 1

Values = dict[int, Value]


@record
class SweepRecord(Record):
    copy_1: int = 0  # a `MoveTile` for each size of element that the formula has
    copy_2: int = 0
    copy_4: int = 0
    copy_8: int = 0
    band_rows: int  # A task takes so many rows of all its items before the next ones.
    block_rows: int
    chunk: int  # the columns that are staged, and summed in their own type, at once
    # In the scratch: the arrays of rows' values, then the staged tiles, then the kept elements.
    row_bytes: int
    tile_bytes: int
    kept_bytes: int  # 0 if elements are computed again in each sweep
    segments: int = 0  # of a row, if this pass runs only one sweep
    sweep: int = 0


@dataclass(frozen=True)
class SweepTask(Piece):
    steps: Formula
    across: bool

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame, layout = Frame(at), SweepLayout(self.steps, self.unit)
        numbers = {slot: frame.number(slot, dtype) for slot, dtype in number_slots(self.steps).items()}
        for top, height in blocks(row, row + rows, SweepRecord.of(frame).band_rows):
            for _ in frame.items(items):
                first, end = Variable(top), top + height
                with repeat_while(lambda: first.value < end):  # noqa: B023
                    count = minimum(end - first.value, SweepRecord.of(frame).block_rows)
                    if self.across:  # A last block of less than a vector would be staged.
                        left = end - first.value - count
                        count -= select(
                            (left > 0) & (left < layout.lanes) & (count >= 2 * layout.lanes), layout.lanes, 0
                        )
                    _RowBlock(
                        frame, layout, self.across, numbers, (first.value, count), (column, columns)
                    ).emit()
                    first.value += count
            frame.advance(BATCH, -items)


class _RowBlock:
    def __init__(
        self,
        frame: Frame,
        layout: SweepLayout,
        across: bool,
        numbers: Values,
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
    ) -> None:
        self.frame, self.record, self.layout, self.across = frame, SweepRecord.of(frame), layout, across
        self.formula, self.numbers, self.lanes = layout.formula, numbers, layout.lanes
        (self.row, self.rows), (self.column, self.columns) = rows, columns
        self.is_whole, self.keeps = self.record.segments == 0, self.record.kept_bytes != 0
        self.scratch, self.row_bytes, self.length = (
            frame.scratch,
            self.record.row_bytes,
            frame.job.size(COLUMNS),
        )

    def emit(self) -> None:
        layout, record = self.layout, self.record
        if not layout.element_writes:  # The first segment's task writes the rows' results alone.
            with when(~self.is_whole & (record.sweep == len(layout.reductions)) & (self.column != 0)):
                builder().ret(constant(0).ir)
        for term in layout.terms("load_row"):
            self._copy_rows(term, is_result=False)
        for index, reductions in enumerate(layout.reductions):
            self._start(reductions)
            with when(self.is_whole | (record.sweep == index)):
                self._sweep(index)
            with when(~self.is_whole, likely=False):
                self._share(reductions, index)
        with when(self.is_whole | (record.sweep == len(layout.reductions))):
            if layout.element_writes:
                self._sweep(len(layout.reductions))
            if layout.row_writes:
                with when(self.column == 0):
                    self._work_out(layout.row_writes)
                    for term in layout.row_writes:
                        self._copy_rows(term, is_result=True)

    # The values of whole rows.

    def _place(self, term: int, row: Value) -> Value:
        return (
            self.scratch
            + self.row_bytes * self.layout.row_arrays[term]
            + row * self.layout.held(term).itemsize
        )

    def _row_value(self, term: int, row: Value, lanes: int) -> Value:
        return cast(load(self._place(term, row), self.layout.held(term), lanes), self.layout.dtype(term))

    def _copier(self, dtype: DType) -> Value:
        return getattr(self.record, f"copy_{dtype.itemsize}")

    def _copy_rows(self, term: int, is_result: bool) -> None:
        slot, dtype = self.layout.slot(term), self.layout.dtype(term)
        array = self.frame.element(slot, self.row, 0), 0, self.frame.job.stride(slot, ROWS)
        held = self._place(term, constant(0)), 0, dtype.itemsize
        call(self._copier(dtype), *(held + array if is_result else array + held), 1, self.rows)

    def _row_vectors(self) -> Iterator[Value]:
        return loop(0, self.rows, self.layout.row_lanes)

    def _start(self, reductions: list[int]) -> None:
        rounded = round_up(self.rows, self.lanes) if self.across else self.rows
        for row in loop(0, rounded, self.layout.row_lanes):
            for term in reductions:
                start = constant(start_of(self.formula[term]), self.layout.held(term), self.layout.row_lanes)
                store(self._place(term, row), start)

    def _combine(self, term: int, x: Value, y: Value) -> Value:
        return OPERATIONS[assume(Reduction, self.formula[term].detail).combine](x, y)

    def _add_to_total(self, term: int, row: Value, x: Value) -> None:
        place, held = self._place(term, row), self.layout.held(term)
        store(place, self._combine(term, load(place, held, x.lanes), cast(x, held)))

    def _share(self, reductions: list[int], index: int) -> None:
        """Leave this segment's totals, or collect those that an earlier pass left, in order."""
        job, record, lanes = self.frame.job, self.record, self.layout.row_lanes
        pitch = (job.size(ROWS) + lanes) * WORD

        def totals(term: int, segment: Value, row: Value) -> Value:
            line = record.segments * self.layout.row_arrays[term] + segment
            return self.frame.shared + line * pitch + (self.row + row) * self.layout.held(term).itemsize

        for term in reductions:
            held, zero = self.layout.held(term), constant(0)
            with when(record.sweep == index):
                source = self._place(term, zero), 0, held.itemsize
                target = totals(term, self.column // job.task_columns, zero), 0, held.itemsize
                call(self._copier(held), *source, *target, 1, self.rows)
            with when(record.sweep > index):
                for segment in loop(0, record.segments):
                    for row in self._row_vectors():
                        self._add_to_total(term, row, load(totals(term, segment, row), held, lanes))

    def _evaluate(
        self, wanted: Iterable[int], values: Values, tiles: dict[int, ArrayTile], *at: Value
    ) -> None:
        values.update(dict.fromkeys(self.layout.terms("length"), self.length))
        terms = self.layout.needed(wanted, values)
        evaluate_terms(
            self.formula, terms, values, lambda s, _: tiles[s].load(*at), lambda s, _: self.numbers[s]
        )

    def _work_out(self, terms: list[int]) -> None:
        """Fill the arrays of terms that belong to whole rows."""
        layout, lanes = self.layout, self.layout.row_lanes
        if computed := [term for term in terms if term not in layout.row_leaves]:
            for row in self._row_vectors():
                leaves = (x for x in layout.needed(computed, layout.row_leaves) if x in layout.row_leaves)
                self._evaluate(computed, values := {x: self._row_value(x, row, lanes) for x in leaves}, {})
                for term in computed:
                    store(self._place(term, row), values[term].splat(lanes))

    # The sweeps.

    def _tile(self, term: int, column: Value, columns: Value) -> ArrayTile:
        layout, slot, dtype = self.layout, self.layout.slot(term), self.layout.dtype(term)
        order = -1 if self.across else 1
        strides = self.frame.job.stride(slot, ROWS), self.frame.job.stride(slot, COLUMNS)
        buffer = (
            self.scratch
            + self.row_bytes * len(layout.row_arrays)
            + self.record.tile_bytes * layout.tiles[term]
        )
        corner, shape = self.frame.element(slot, self.row, column), (self.rows, columns)
        copier = self._copier(dtype)
        return ArrayTile(dtype, self.lanes, corner, strides[::order], shape[::order], buffer, copier)  # type: ignore[arg-type]

    def _sweep(self, index: int) -> None:
        layout, sweep = self.layout, self.layout.sweeps[index]
        self._work_out(sweep.row_terms)
        restages = ~self.is_whole | (self.columns > self.record.chunk)
        for column, columns in self.frame.blocks(self.column, self.column + self.columns, self.record.chunk):
            terms = (*sweep.loads, *layout.element_writes * (index >= len(layout.reductions) - 1))
            tiles = {layout.slot(term): self._tile(term, column, columns) for term in terms}
            for term in sweep.loads:
                is_new = not any(term in earlier.loads for earlier in layout.sweeps[:index])
                tiles[layout.slot(term)].stage(None if is_new else restages)
            (self._across if self.across else self._along)(index, tiles, column, columns)
            if index == len(layout.reductions):
                unstage_all([tiles[layout.slot(term)] for term in sweep.targets])

    def _elements(
        self,
        index: int,
        tiles: dict[int, ArrayTile],
        shared: Values,
        line: Value,
        offset: Value,
        column: Value,
    ) -> Values:
        """The sweep's targets for one vector. `column` is that of its first lane."""
        layout, sweep, values = self.layout, self.layout.sweeps[index], dict(shared)
        indices = column if self.across else cast(lane_indices(self.lanes), INT64) + column
        values.update(dict.fromkeys(layout.terms("column"), indices))

        def kept(term: int) -> Value:
            record, along = self.record, column - self.column
            start = self.row_bytes * len(layout.row_arrays) + record.tile_bytes * len(layout.tiles)
            element = (
                along * record.block_rows + offset
                if self.across
                else line * (self.columns + self.lanes) + along
            )
            return (
                self.scratch
                + start
                + record.kept_bytes * layout.kept[term]
                + element * layout.dtype(term).itemsize
            )

        if sweep.recalled:
            cells = {term: Variable(constant(0, layout.dtype(term), self.lanes)) for term in sweep.recalled}

            def recall() -> None:
                for term, cell in cells.items():
                    cell.value = load(kept(term), layout.dtype(term), self.lanes)

            def compute_again() -> None:
                self._evaluate(cells, again := dict(values), tiles, line, offset)
                for term, cell in cells.items():
                    cell.value = again[term]

            branch(self.keeps, recall, compute_again)
            values.update({term: cell.value for term, cell in cells.items()})
        self._evaluate(sweep.sources, values, tiles, line, offset)
        if sweep.saved:
            with when(self.keeps):
                for term in sweep.saved:
                    store(kept(term), values[term].splat(self.lanes))
        results = {term: values[source] for term, source in zip(sweep.targets, sweep.sources, strict=True)}
        for term in results.keys() & layout.searches:
            within = cast(line, INT32) if self.across else lane_indices(self.lanes) + cast(offset, INT32)
            results[term] = select(results[term], within, _NOT_FOUND)
        return results

    def _accumulators(self, index: int) -> dict[int, Variable]:
        terms = self.layout.reductions[index] if index < len(self.layout.reductions) else ()
        starts = {x: (start_of(self.formula[x]), self.layout.dtype(x)) for x in terms}
        starts.update({x: (_NOT_FOUND, INT32) for x in terms if x in self.layout.searches})
        return {x: Variable(constant(*start, self.lanes)) for x, start in starts.items()}

    def _finish_chunk(self, term: int, row: Value, column: Value, total: Value) -> None:
        if search := self.layout.searches.get(term):
            self._evaluate([search.otherwise], values := dict[int, Value](), {})
            total = select(total == _NOT_FOUND, values[search.otherwise], cast(total, INT64) + column)
        self._add_to_total(term, row, total)

    def _deliver(
        self,
        results: Values,
        sums: dict[int, Variable],
        tiles: dict[int, ArrayTile],
        *at: Value,
        mask: Value | None,
    ) -> None:
        for term, x in results.items():
            if term in sums:
                combined = self._combine(term, sums[term].value, x.splat(self.lanes))
                sums[term].value = combined if mask is None else select(mask, combined, sums[term].value)
            else:
                tiles[self.layout.slot(term)].store(*at, x, mask)  # type: ignore[call-arg]

    def _across(self, index: int, tiles: dict[int, ArrayTile], column: Value, columns: Value) -> None:
        # The last vector ends with the block, so it repeats some rows of the one before.
        for first in loop(0, self.rows, self.lanes):
            row = minimum(first, maximum(self.rows - self.lanes, 0))
            is_new = ~lanes_below(first - row, self.lanes)
            shared = {x: self._row_value(x, row, self.lanes) for x in self.layout.sweeps[index].row_terms}
            sums = self._accumulators(index)
            for line in loop(0, columns):
                results = self._elements(index, tiles, shared, line, row, column + line)
                deliver = functools.partial(self._deliver, results, sums, tiles, line, row)
                whole, masked = (functools.partial(deliver, mask=mask) for mask in (None, is_new))
                whole() if sums else branch(first == row, whole, masked)
            with when(first != row, likely=False):
                for term, start in self._accumulators(index).items():
                    sums[term].value = select(is_new, sums[term].value, start.value)
            for term, total in sums.items():
                self._finish_chunk(term, row, column, total.value)

    def _along(self, index: int, tiles: dict[int, ArrayTile], column: Value, columns: Value) -> None:
        sweep, lanes = self.layout.sweeps[index], self.lanes
        # The last vector ends with the row, so it repeats some elements of the one before.
        last, whole = maximum(columns - lanes, 0), columns - columns % lanes
        indices = lane_indices(lanes)
        is_new = (indices >= cast(whole - last, indices.dtype)) & (
            indices < cast(columns - last, indices.dtype)
        )
        for row in loop(0, self.rows):
            shared = {term: self._row_value(term, row, 0) for term in sweep.row_terms}
            sums = self._accumulators(index)

            def compute(offset: Value) -> Values:
                self._fetch_ahead(index, tiles, row, offset)  # noqa: B023
                return self._elements(index, tiles, shared, row, offset, column + offset)  # noqa: B023

            def deliver(results: Values, offset: Value, mask: Value | None) -> None:
                self._deliver(results, sums, tiles, row, offset, mask=mask)  # noqa: B023

            if sweep.steps <= _SHORT_SWEEP:
                for offset in loop(0, whole, lanes):
                    deliver(compute(offset), offset, None)
                with when(whole < columns):
                    deliver(compute(last), last, is_new)
            else:
                for offset in loop(0, columns, lanes):
                    finish = functools.partial(deliver, compute(at := minimum(offset, last)), at)
                    branch(offset < whole, functools.partial(finish, None), functools.partial(finish, is_new))
            for term, total in sums.items():
                self._finish_chunk(
                    term, row, column, fold_lanes(functools.partial(self._combine, term), total.value)
                )

    def _fetch_ahead(self, index: int, tiles: dict[int, ArrayTile], row: Value, offset: Value) -> None:
        """Earlier sweeps ask for the lines that would stall the last one, and the next block's first."""
        layout = self.layout
        if index == len(layout.reductions) - 1:
            for term in layout.element_writes:
                tiles[layout.slot(term)].fetch(row, offset, 0, to_write=True)
        if index == len(layout.sweeps) - 1 > 0:
            for tile in (tiles[layout.slot(term)] for term in layout.sweeps[index].loads):
                tile.fetch(row, offset, tile.pitch * self.rows)
