"""The task of a `Scan`. Vectors run across rows that lie side by side, and other rows go one by one.

A row is cut into segments, and a result is `the last result before its segment + its total within that`.
So threads that share a row get the bits that one would, and sums of positive numbers never decrease.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from numgemm.codegen.control import Variable, branch, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.operations import OPERATIONS
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import FLOATS, DType, native
from numgemm.core.formula import PRODUCT, Reduction
from numgemm.core.problems import OUT, SOURCE
from numgemm.core.sweeps import neutral
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, record

_BLOCK = 8  # Elements that are added among themselves first need not wait for the running total.
_SHORT_ROW = 24


@record
class ScanRecord(Record):
    across: int
    segment: int  # columns
    totals_only: int = 0  # whether this pass just leaves each segment's total in shared memory


def keeps_order(dtype: DType, reduction: Reduction) -> bool:
    """A part of a product could overflow where the whole does not."""
    return reduction == PRODUCT and dtype in FLOATS


@dataclass(frozen=True)
class ScanTask(Piece):
    source: DType  # in either byte order
    reduction: Reduction

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        run = partial(self._rows, frame, row, rows, column, columns)
        short = partial(self._short_rows, frame, row, rows, columns)
        by_rows = partial(
            branch,
            frame.job.size(COLUMNS) <= minimum(ScanRecord.of(frame).segment, _SHORT_ROW),
            short,
            partial(run, 0),
        )
        for _ in frame.items(items):
            branch(ScanRecord.of(frame).across != 0, partial(run, LINE // self.source.itemsize), by_rows)

    def _short_rows(self, frame: Frame, row: Value, rows: Value, columns: Value) -> None:
        """Each is one segment. The processor overlaps neighbouring rows, so they need no blocks."""
        dtype, combine = native(self.source), OPERATIONS[self.reduction.combine]
        arrays = [
            (frame.element(x, row, 0), *(frame.job.stride(x, axis) for axis in (ROWS, COLUMNS)))
            for x in (OUT, SOURCE)
        ]
        for i in loop(0, rows):
            total = Variable(constant(neutral(self.reduction, dtype), dtype))
            for j in loop(0, columns):
                target, source = (corner + i * pitch + j * step for corner, pitch, step in arrays)
                total.value = combine(total.value, cast(load(source, self.source), dtype))
                store(target, total.value)

    def _rows(self, frame: Frame, row: Value, rows: Value, column: Value, columns: Value, lanes: int) -> None:
        dtype, own, combine = native(self.source), ScanRecord.of(frame), OPERATIONS[self.reduction.combine]
        size, height, is_ordered = dtype.itemsize, frame.job.size(ROWS), keeps_order(dtype, self.reduction)
        segment, totals_only, shared = own.segment, own.totals_only != 0, frame.shared
        start, block = (
            constant(neutral(self.reduction, dtype), dtype, lanes),
            1 if lanes or is_ordered else _BLOCK,
        )
        pitch = select(totals_only, size, frame.job.stride(OUT, ROWS))
        step = select(totals_only, 0, frame.job.stride(OUT, COLUMNS))
        source_pitch, source_step = (frame.job.stride(SOURCE, axis) for axis in (ROWS, COLUMNS))

        for first, count in frame.blocks(column, column + columns, segment):
            targets, sources = Variable(frame.element(OUT, 0, first)), frame.element(SOURCE, 0, first)
            with when(totals_only):
                targets.value = shared + first // segment * height * size
            for i in loop(row, row + rows, lanes or 1):
                i = minimum(i, height - lanes) if lanes else i  # The last vector writes some rows again.
                target, source, before = (
                    targets.value + i * pitch,
                    sources + i * source_pitch,
                    Variable(start),
                )

                def follow() -> None:
                    before.value = load(target - step, dtype, lanes)  # noqa: B023

                def collect() -> None:
                    for earlier in loop(0, column // segment):
                        total = load(shared + (earlier * height + i) * size, dtype, lanes)  # noqa: B023
                        before.value = combine(before.value, total)  # noqa: B023

                with when((first != 0) & ~totals_only):
                    branch(first == column, collect, follow)
                total, whole = Variable(before.value if is_ordered else start), count - count % block
                for low, high, unroll in [(constant(0), whole, block), (whole, count, 1)][: 1 + (block > 1)]:
                    for j in loop(low, high, unroll):
                        carried, within = total.value, None
                        for n in range(unroll):
                            x = cast(load(source + (j + n) * source_step, self.source, lanes), dtype)
                            within = x if within is None else combine(within, x)
                            total.value = combine(carried, within)
                            result = total.value if is_ordered else combine(before.value, total.value)
                            store(target + (j + n) * step, result)
