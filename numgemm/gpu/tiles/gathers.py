"""Brings gathered rows to local memory. A tile finds its rows once, and keeps them in a table there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import INT32, INT64, UINT32
from numgemm.gpu.common.gathering import Gathered, Row, load_run
from numgemm.gpu.common.runs import VECTOR_BYTES, scalars, to_words, vector
from numgemm.gpu.tiles.schedules import TilePlace
from numgemm.gpu.tiles.sheets import BANK_BYTES, BANK_CHUNKS
from numgemm.gpu.tiles.sources import ChunkCopier, Source

ROW_BYTES = 16  # in the table


class RowTable:
    def __init__(self, arguments: Gathered, start: Value | int) -> None:
        self.arguments, self._gpu, self._start = arguments, arguments.gpu, start

    def write(self, place: TilePlace, lines: int, thread: Value, threads: int) -> None:
        """A barrier must follow. Every tap is padding in a row past the end."""
        top, m = cast(place.top, INT32), cast(place.m, INT32)
        for line in loop(thread, lines, threads):
            address, after, before = self.arguments.row(place.matrix, minimum(top + line, m - 1))
            after = select(top + line < m, after, self.arguments.tap(line, line).top_bits)
            words = [cast(address, INT32), cast(address >> 32, INT32), after, before]
            self._gpu.store_local(line * ROW_BYTES + self._start, vector(words))

    def read(self, line: Value) -> Row:
        low, high, after, before = scalars(self._gpu.load_local(line * ROW_BYTES + self._start, INT32, 4))
        return Row(cast(high, INT64) << 32 | cast(low.view(UINT32), INT64), after, before)


@dataclass(frozen=True)
class _GatheredSource(Source):
    """Gathered rows. The taps know where the rows end, so `length` is only that of a step."""

    table: RowTable
    ks: tuple[Value, Value]  # the step's first, and the end
    padding: Value | None
    at_once: int

    def find(self, line: Value, further: range, offset: Value) -> Iterator[tuple[Value, Value]]:
        tap = self.table.arguments.tap(self.ks[0] + cast(offset, INT32) // self.dtype.itemsize, self.ks[1])
        for first in range(0, len(further), self.at_once):
            yield from [tap.find(self.table.read(line + x)) for x in further[first : first + self.at_once]]

    @property
    def fill(self) -> Value | None:
        return self.padding


class GatherFeed:
    """Walks along a tile's rows, and fills a sheet that is one plane wide. `ks` are as a range's bounds.

    A thread has the registers for so many rows `at_once`.
    """

    def __init__(
        self, copier: ChunkCopier, table: RowTable, matrix: Value, ks: tuple[Value, Value, int], at_once: int
    ) -> None:
        self.copier, self._table, self._at_once = copier, table, at_once
        self._k, self._end, self._step = Variable(ks[0]), ks[1], ks[2]
        self._fill, self._depth = (
            table.arguments.fill(matrix, copier.dtype),
            BANK_BYTES // copier.dtype.itemsize,
        )

    @property
    def source(self) -> Source:
        arguments, dtype = self._table.arguments, self.copier.dtype
        fill = to_words([self._fill] * max(4 // dtype.itemsize, 1))[0] if arguments.is_filled else None
        line = constant(self._depth, INT32), constant(dtype.itemsize), arguments.has_runs(VECTOR_BYTES)
        return _GatheredSource(dtype, *line, self._table, (self._k.value, self._end), fill, self._at_once)

    def gather(self, stage: Value) -> None:
        with when(~self.source.has_vectors, likely=False):
            self.gather_elements(stage, self.copier.thread, self.copier.threads)

    def gather_elements(self, stage: Value, thread: Value, threads: int) -> None:
        """Neighbours take 8 rows by a few words, which suits the banks and either order of memory."""
        table, sheet, size = self._table, self.copier.sheet, self.copier.dtype.itemsize
        each, at_once = max(4 // size, 1), min(self._at_once, sheet.lines // BANK_CHUNKS)
        for k in loop(thread // BANK_CHUNKS * each, self._depth, threads // BANK_CHUNKS * each):
            taps = [table.arguments.tap(self._k.value + k + i, self._end) for i in range(each)]
            for first in loop(thread % BANK_CHUNKS, sheet.lines, BANK_CHUNKS * at_once):
                rows = [table.read(first + BANK_CHUNKS * i) for i in range(at_once)]
                runs = [[load_run(*tap.find(row), self._fill, 1)[0] for tap in taps] for row in rows]
                corner = stage + sheet.corner(first, k * size // VECTOR_BYTES) + k * size % VECTOR_BYTES
                for i, run in enumerate(runs):
                    offset = corner + (sheet.start + sheet.corner(BANK_CHUNKS * i, 0))
                    table.arguments.gpu.store_local(offset, to_words(run)[0])

    def fetch(self, stage: Value) -> None:
        self.gather(stage)
        self.copier.fetch(stage, self.source)

    def land(self, stage: Value) -> None:
        self.copier.land(stage, self.source)
        self._k.value += self._step
