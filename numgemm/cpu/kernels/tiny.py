"""The task for a small `b`, where staging would cost more than the product.

Columns are covered by ever narrower vectors, so no lane is masked or wasted, and the loop over
the batch is innermost, so the shape is looked at once for many matrices.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, multiply_add, select
from numgemm.core.dtypes import INT64, DType
from numgemm.core.problems import OUT, A, B
from numgemm.cpu.kernels.picks import picked_matrix
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import LINE, blocks, prefetch, stream
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, Frame, Record, record

TINY_ROWS = 4
_AHEAD = 2048  # bytes
_STREAMED_BYTES = 16  # the alignment of NumPy's arrays

# A chunk of `a` and its sums stay in the first-level cache from one width of vector to the next.
_CHUNK_BYTES = 2**13
TINY_SCRATCH = _CHUNK_BYTES + 512  # an epilogue reads whole vectors


@record
class TinyRecord(Record):
    epilogue: int  # 0 if sums go straight to the result
    fetches: int  # whether the stack is asked for ahead
    streams: int  # whether the result is stored past the caches
    # For rows that pick their matrices.
    matrices: int = 0
    leap: int = 0


class _Stack:
    def __init__(self, corner: Value, item: Value, row: Value, column: Value) -> None:
        self._corner, self._item, self._row, self.column = corner, item, row, column

    def at(self, item: Value, row: Value, column: ValueLike) -> Value:
        return self._corner + item * self._item + row * self._row + column * self.column

    def fetch_ahead(self, item: Value) -> None:
        for offset in loop(0, minimum(self._item, _AHEAD), LINE):
            prefetch(self._corner + item * self._item + _AHEAD + offset, level=1)


@dataclass(frozen=True)
class TinyTask(Piece):
    a: DType
    b: DType
    total: DType
    index: DType | None = None  # of the last slot, if each row picks its own b

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        tile_bytes = (frame.job.k + columns) * (TINY_ROWS * self.total.itemsize)
        rows_at_once = constant(_CHUNK_BYTES) // tile_bytes * TINY_ROWS
        for _, count in blocks(0, items, maximum(rows_at_once // rows, 1)):
            for first, height in frame.blocks(row, row + rows, rows_at_once):
                self._chunk(frame, count, first, height, column, columns)
            frame.advance(BATCH, count)
        with when(TinyRecord.of(frame).streams != 0):
            builder().fence("seq_cst")  # streamed stores keep no order of their own

    def _chunk(
        self, frame: Frame, items: Value, row: Value, rows: Value, column: Value, columns: Value
    ) -> None:
        job, depth, size = frame.job, frame.job.k, self.total.itemsize
        own = TinyRecord.of(frame)
        fetches = own.fetches != 0
        corners = {
            A: frame.element(A, row, 0),
            B: frame.element(B, 0, column),
            OUT: frame.element(OUT, row, column),
        }
        a, b, out = ([corners[s], *(job.stride(s, axis) for axis in (BATCH, ROWS, COLUMNS))] for s in corners)
        pitch = columns * size
        scratch = [frame.scratch, rows * pitch, pitch, constant(size)]
        sums = [select(own.epilogue == 0, *pair) for pair in zip(out, scratch, strict=True)]
        operands = _Stack(*a), _Stack(*b), _Stack(*sums)
        leap = self._leaps(frame, row)

        lanes, is_dense, j = self.unit.bytes // size, operands[1].column == self.b.itemsize, Variable(0)
        for width in [2 * lanes >> shift for shift in range(lanes.bit_length() + 1)]:
            fits = lambda: (columns - j.value >= width) & (is_dense | (width == 1))  # noqa: B023, E731
            with repeat_while(fits):
                # Only a result that one vector's width fills in order may bypass the caches.
                streams = (own.streams != 0) & (columns == width) & (corners[OUT] % _STREAMED_BYTES == 0)
                whole = rows // TINY_ROWS * TINY_ROWS
                for first, last, height in ((0, whole, TINY_ROWS), (whole, rows, 1)):
                    with when(last > first):
                        for item in loop(0, items):
                            with when(fetches):
                                for operand in operands[:2]:
                                    operand.fetch_ahead(item)
                            with when(fetches & ~streams):
                                operands[2].fetch_ahead(item)
                            for i in loop(first, last, height):
                                leaps = [leap(item, i + n) for n in range(height)]
                                self._tile(*operands, item, i, j.value, depth, leaps, width, streams)
                j.value += width
        with when(own.epilogue != 0):
            for item in frame.items(items):
                call(
                    own.epilogue,
                    frame.address,
                    row,
                    rows,
                    column,
                    columns,
                    frame.scratch + item * rows * pitch,
                    pitch,
                )
            frame.advance(BATCH, -items)

    def _leaps(self, frame: Frame, row: Value) -> Callable[[Value, Value], ValueLike]:
        """Gives, for an item and a row of a chunk, how far its matrix lies from the first."""
        if (dtype := self.index) is None:
            return lambda item, i: 0
        job, slot, own = frame.job, frame.job.slots - 1, TinyRecord.of(frame)
        indices = _Stack(frame.element(slot, row, 0), *(job.stride(slot, x) for x in (BATCH, ROWS, COLUMNS)))
        matrices, leap = own.matrices, own.leap
        return lambda item, i: (
            picked_matrix(cast(load(indices.at(item, i, 0), dtype), INT64), matrices) * leap
        )

    def _tile(
        self,
        a: _Stack,
        b: _Stack,
        out: _Stack,
        item: Value,
        row: Value,
        column: Value,
        depth: Value,
        leaps: list[ValueLike],
        width: int,
        streams: Value,
    ) -> None:
        lanes, height = width if width > 1 else 0, len(leaps)
        sums = [Variable(constant(0, self.total, lanes)) for _ in range(height)]
        for k in loop(0, depth):
            for i, total in enumerate(sums):
                right = cast(load(b.at(item, k, column) + leaps[i], self.b, lanes), self.total)
                left = cast(load(a.at(item, row + i, k), self.a), self.total)
                total.value = multiply_add(left, right, total.value)
        results = [(out.at(item, row + i, column), total.value) for i, total in enumerate(sums)]

        def write(how: Callable[[Value, Value], None]) -> None:
            for place, result in results:
                how(place, result)

        if height > 1 and width * self.total.itemsize >= LINE:
            branch(streams, lambda: write(partial(stream, align=_STREAMED_BYTES)), lambda: write(store))
        else:
            write(store)
