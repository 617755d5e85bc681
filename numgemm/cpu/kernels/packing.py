"""Copies a matrix into the panels of `pack`. Elements only move, so types of one width share a kernel.

A word is the elements along K that lie together in a panel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import UINT32, UINT64, DType, integer
from numgemm.core.problems import OUT
from numgemm.cpu.kernels.staging import read_tile
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.machine.vectors import blocks, interleave, part, transpose
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, record

_MATRIX = 1  # its slot

# Rows that are read across all of a task's panels before the next: few enough for the prefetchers to follow.
_BAND = 16


@record
class PackRecord(Record):
    """The matrix's size. The pass has the padded one, and zeros fill the difference."""

    k: int
    n: int


@dataclass(frozen=True)
class PackTask(Piece):
    """Packs part of a matrix. A task's rows are one slab, and its columns are whole panels."""

    bits: int
    group: int
    panel: int
    along_k: bool  # whether the matrix is densest along K

    @property
    def _element(self) -> DType:
        return integer(max(self.bits, 8), signed=False)

    @property
    def _word(self) -> DType:
        return integer(self.bits * self.group, signed=False)

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame, panel, group, size = Frame(at), self.panel, self.group, self._word.itemsize
        matrix, last = PackRecord.of(frame), column + columns
        k_end, n_end = matrix.k, matrix.n
        down, across = (frame.job.stride(_MATRIX, axis) for axis in (ROWS, COLUMNS))
        source, slab = frame.element(_MATRIX, row, 0), frame.element(OUT, row, 0)
        panel_stride = frame.job.stride(OUT, COLUMNS)

        def tile(k: Value, j: Value, shape: tuple[int, int], order: int) -> list[Value]:
            (outer, inner), (lines, lanes) = (down, across)[::order], (k_end - row - k, n_end - j)[::order]
            return read_tile(
                source + k * down + j * across, (outer, inner), (lines, lanes), shape, self._element
            )

        def place(k: Value, j: Value) -> Value:
            return slab + (j - j % panel) * panel_stride + (k // group * panel + j % panel) * size

        if not self.along_k:
            for start, depth in blocks(0, rows, _BAND):
                for j in loop(column, last, panel):
                    for k in loop(start, start + depth, group):
                        store(place(k, j), self._words_of_rows(tile(k, j, (group, panel), 1)))
            return
        side = min(16, self.unit.bytes // size)
        for j in loop(column, last, side):
            for k in loop(0, rows, side * group):
                square = transpose([self._words_of_column(x) for x in tile(k, j, (side, side * group), -1)])
                for offset in range(0, side, panel):  # a square of bytes may be wider than a panel
                    corner = place(k, j + offset)
                    for word, words in enumerate(square):
                        with when((k + word * group < rows) & (j + offset < last)):
                            store(
                                corner + word * panel * size, part(words, offset // panel, min(side, panel))
                            )

    def _words_of_rows(self, rows: Sequence[Value]) -> Value:
        if self.bits == 4:
            rows = [low & 15 | high << 4 for low, high in zip(rows[:4], rows[4:], strict=True)]
        return interleave(rows)

    def _words_of_column(self, column: Value) -> Value:
        if self.bits != 4:
            return column.view(self._word)
        eights = column.view(UINT64)
        return cast(eights & 0x0F0F0F0F | eights >> 28 & 0xF0F0F0F0, UINT32)
