"""One warp's share of a step, where each thread holds whole columns of the instruction's `b`.

The factors then keep their places. A thread decodes its own columns, and needs one scale for each.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from numgemm.codegen.control import loop
from numgemm.codegen.evaluate import Reader
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import FLOAT32, INT32, UINT32
from numgemm.core.problems import A
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES, scalars, vector
from numgemm.gpu.matrix.weights.design import Design
from numgemm.gpu.matrix.weights.scaling import Words
from numgemm.gpu.tiles.multipliers import BlockRows, Fragments, multiply, zero_sums
from numgemm.gpu.tiles.sheets import BANK_CHUNKS

_SPAN = 32  # elements of K, which hold whole stored chunks of any type


class ColumnWarp:
    """A warp that takes all rows of a tile that is one warp deep. `column` is this thread's first."""

    def __init__(self, design: Design, gpu: GpuTarget, number: Reader) -> None:
        self._design, self._gpu, self._number, tile = design, gpu, number, design.tile
        self._instruction, self._scaling, self._layout = (
            design.multiplier.instruction,
            design.scaling,
            design.layout,
        )
        width, (across, lane) = tile.columns // tile.warps_across, divide(gpu.thread(), tile.warp)
        self.unit = self.row = constant(0, INT32)
        self.column, self._columns = across * width + lane, range(0, width, tile.warp)
        self.totals = zero_sums(
            self._instruction, tile.rows, width, FLOAT32 if self._scaling.by_piece else None
        )

    def places(self) -> Iterator[tuple[int, int, Value]]:
        """Each total, after its row and its column."""
        for row, totals in enumerate(self.totals):
            for column, total in zip(self._columns, totals, strict=True):
                yield row, column, total.value

    def peek(self, stage: Value) -> list[Value]:
        return []

    def start(self, stage: Value, peeked: Sequence[Value]) -> None:
        """Multiplies a stage. The loops stay rolled, or Intel's compiler would read far ahead and spill."""
        design, scaling, tile, table = self._design, self._scaling, self._design.tile, self._layout.of_columns
        width, turn = self._columns.stop + tile.warp * scaling.sums_rows, max(design.piece, _SPAN)
        for first in loop(constant(0, INT32), tile.unit, turn):
            for skipped in range(0, turn, design.piece):
                piece = (first + skipped) // design.piece
                own = stage + table.offset(piece, self.column)
                terms = [table.read(self._gpu, own, 0, column) for column in self._columns]
                sums = zero_sums(self._instruction, tile.rows, width) if scaling.by_piece else self.totals
                blocks = range(self._blocks_in(skipped), self._blocks_in(min(skipped + design.piece, _SPAN)))
                for k in loop(first, first + turn, _SPAN):
                    self._multiply(stage, sums, self._blocks_in(k), blocks, terms)
                if scaling.by_piece:
                    self._collect(stage + self._layout.of_rows.offset(piece, self.row), sums, terms)

    def end(self, stage: Value) -> None:
        """The products have ended by themselves."""

    def _blocks_in(self, elements: Any) -> Any:
        return elements // (VECTOR_BYTES // self._scaling.unpacking.target.itemsize)

    def _multiply(
        self, stage: Value, sums: BlockRows, first: Value, blocks: range, terms: Sequence[Words]
    ) -> None:
        """Adds the products of some `blocks` of K, which count from the block `first`."""
        instruction, sheet, parts = self._instruction, self._layout.a, self._design.parts
        weights = self._weights(stage, first, blocks, terms)
        for part in loop(constant(0, INT32), parts):  # The smallest comes first.
            plane = first // BANK_CHUNKS * parts + (parts - 1 - part)
            own = stage + sheet.corner(self.row, plane * BANK_CHUNKS + first % BANK_CHUNKS + blocks.start)
            multiply(
                instruction,
                sums,
                Fragments(self._gpu, instruction, A, sheet, own, self.row),
                lambda line, k: weights[line][k],
                len(blocks) * VECTOR_BYTES,
            )

    def _weights(
        self, stage: Value, first: Value, blocks: range, terms: Sequence[Words]
    ) -> list[list[Value]]:
        """The weights of each column and block, and then a column of ones if the rows' sums are needed."""
        sheet, instruction, unpacking = self._layout.b, self._instruction, self._scaling.unpacking

        def decode(column: int, block: int, addend: Value | None) -> Value:
            chunk, place = divmod(block, unpacking.chunk_blocks)
            offset = sheet.corner(self.column + column, first // unpacking.chunk_blocks + chunk) + sheet.start
            stored = scalars(self._gpu.load_local(stage + offset, UINT32, 4))
            words = unpacking.pick_all(instruction, stored, place)
            return vector([unpacking.decode(instruction, word, addend) for word in words])

        columns = [
            [decode(column, block, own[0] if self._scaling.has_addend else None) for block in blocks]
            for column, own in zip(self._columns, terms, strict=True)
        ]
        return (
            columns + [[vector([unpacking.ones] * 4)] * len(blocks)] if self._scaling.sums_rows else columns
        )

    def _collect(self, entries: Value, sums: BlockRows, terms: Sequence[Words]) -> None:
        """Adds a piece's sums to the totals. `entries` leads to the terms of its rows."""
        scaling, table = self._scaling, self._layout.of_rows
        for row, (totals, found) in enumerate(zip(self.totals, sums, strict=True)):
            of_row = [found[-1].value] if scaling.sums_rows else table.read(self._gpu, entries, 0, row)
            for total, cell, of_column in zip(totals, found, terms, strict=False):
                total.value = scaling.add(total.value, cell.value, of_column, of_row, self._number)
