"""One warp's share of a step: its columns, for one unit of K.

A unit is cut into pieces that no group of scales ends within. Each is summed on its own, and then scaled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numgemm.codegen.evaluate import Reader
from numgemm.codegen.values import Value
from numgemm.core.dtypes import FLOAT32
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES, values_of
from numgemm.gpu.matrix.weights.design import Design
from numgemm.gpu.matrix.weights.multiplier import STRIP, Piece
from numgemm.gpu.matrix.weights.scaling import Words
from numgemm.gpu.matrix.weights.stages import Table
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP
from numgemm.gpu.tiles.multipliers import BlockRows, Factor, zero_sums
from numgemm.gpu.tiles.sheets import BANK_CHUNKS


class _Pass(NamedTuple):
    piece: int
    first_row: int
    sums: BlockRows


class Warp:
    """`column` and `row` are this thread's first in the tile. A column's other numbers count from there."""

    def __init__(self, design: Design, gpu: GpuTarget, number: Reader, sizes: Sequence[Value]) -> None:
        self._gpu, self._number, self._layout, self._parts = gpu, number, design.layout, design.parts
        self._multiplier, self._scaling, tile = design.multiplier, design.scaling, design.tile
        instruction, unpacking = design.multiplier.instruction, design.scaling.unpacking

        width = tile.columns // tile.warps_across
        self.unit, across = divide(gpu.thread() % tile.threads // WARP, tile.warps_across)
        column, self.row = instruction.place_of_sums(gpu.thread() % WARP)
        self.column, self._columns = across * width + column, range(0, width, BLOCK_LINES)
        self._pieces, self._tops = tile.unit // design.piece, range(0, tile.rows, tile.rows // tile.passes)
        self._piece_blocks = design.piece * unpacking.target.itemsize // VECTOR_BYTES

        # Running products would hold the registers of words that need no decoding. Many passes leave none.
        blocks = range(self._piece_blocks if unpacking.chunk_blocks > 1 and tile.passes <= 2 else 0)
        reads = [*blocks, *[None] * design.scaling.has_addend]
        self._first_reads = [*itertools.product(self._columns, reads)]
        sums_rows = design.scaling.sums_rows
        self._zeros = design.multiplier.zeros(gpu, sizes)
        self._ones = [unpacking.ones | zero for zero in self._zeros] if sums_rows else []

        sets = [
            zero_sums(instruction, width + STRIP * sums_rows, self._tops.step)
            for _ in range(1 + tile.overlaps)
        ]
        self._overlaps, places = tile.overlaps, itertools.product(range(self._pieces), self._tops)
        self._passes = [_Pass(*place, sums) for place, sums in zip(places, itertools.cycle(sets))]
        self.totals = (
            zero_sums(instruction, width, tile.rows, FLOAT32) if design.scaling.by_piece else sets[0]
        )

    def places(self) -> Iterator[tuple[int, int, Value]]:
        """Each total, after its row and its column."""
        for line, totals in enumerate(self.totals):
            for cell, total in enumerate(totals):
                yield cell // 2 * BLOCK_LINES + cell % 2, line * BLOCK_LINES, total.value

    def peek(self, stage: Value) -> list[Value]:
        return [*itertools.starmap(self._reader(stage), self._first_reads)]

    def start(self, stage: Value, peeked: Sequence[Value]) -> None:
        weights, parts, each = self._weights(stage, peeked), self._parts, self._piece_blocks
        first_chunk, keeps_sums = self.unit * (self._pieces * each * parts), not self._scaling.by_piece
        self._of_columns = functools.cache(lambda x: [self._of_column(stage, x, at) for at in self._columns])

        def end_earlier(turn: int) -> None:
            if turn:
                self._end(stage, self._passes[turn - 1], is_last=not self._overlaps)

        for turn, (piece, top, sums) in enumerate(self._passes):
            blocks = [
                (block, (block // BANK_CHUNKS * parts + part) * BANK_CHUNKS + block % BANK_CHUNKS)
                for part in reversed(range(parts))
                for block in range(piece * each, (piece + 1) * each)
            ]
            work = Piece(weights, self._layout.a, stage, top, first_chunk, blocks, keeps_sums, self._overlaps)
            self._multiplier.start(self._gpu, sums, work, functools.partial(end_earlier, turn))

    def end(self, stage: Value) -> None:
        self._end(stage, self._passes[-1], is_last=True)

    def _reader(self, stage: Value) -> Callable[[int, int | None], Value]:
        """Gives a column's bytes of a block, or with None its first piece's addend."""
        gpu, unpacking, sheet = self._gpu, self._scaling.unpacking, self._layout.b
        chunks = self._pieces * self._piece_blocks // unpacking.chunk_blocks
        own = stage + sheet.corner(self.column, self.unit * chunks)
        stored = functools.cache(lambda *at: unpacking.read(gpu, sheet.beyond(own, sheet.corner(*at))))

        def read(column: int, block: int | None) -> Value:
            if block is None:
                return self._of_column(stage, 0, column)[0]
            chunk, place = divmod(block, unpacking.chunk_blocks)
            # The next chunk is on its way to registers while this one is decoded.
            words, *_ = (stored(column, x) for x in range(chunk, min(chunk + 2, chunks)))
            return unpacking.pick(self._multiplier.instruction, words, place, gpu.thread() % 4)

        return read

    def _weights(self, stage: Value, peeked: Sequence[Value]) -> Factor:
        """After the weights' columns may come a strip of ones, which gives the sums of the rows."""
        scaling, read = self._scaling, self._reader(stage)
        known = dict(zip(self._first_reads, peeked, strict=False))

        @functools.cache
        def addend(column: int, piece: int) -> Value | None:
            if not piece and (column, None) in known:
                return known[column, None]
            return self._of_column(stage, piece, column)[0] if scaling.has_addend else None

        @functools.cache
        def weights(line: int, block: int) -> Value:
            if line >= len(self._columns):
                return self._ones[block % 2 * 2 + line % 2]
            column, piece = self._columns[line], block // self._piece_blocks
            word = known[column, block] if (column, block) in known else read(column, block)
            return scaling.unpacking.decode(
                self._multiplier.instruction, word, addend(column, piece), self._zeros[0]
            )

        return weights

    def _terms(self, table: Table, own: Value, stage: Value, piece: int, line: int) -> Words:
        return table.read(self._gpu, stage + table.offset(self.unit * self._pieces, own), piece, line)

    def _of_column(self, stage: Value, piece: int, column: int) -> Words:
        return self._terms(self._layout.of_columns, self.column, stage, piece, column)

    def _end(self, stage: Value, started: _Pass, is_last: bool) -> None:
        """Waits for a pass over a piece, and adds its sums to the totals."""
        scaling, of_rows, (piece, first_row, running) = self._scaling, self._layout.of_rows, started
        columns = self._of_columns(piece)
        self._multiplier.end(running, is_last)
        if not scaling.by_piece:
            return
        sums = [values_of(cells) for cells in running]
        for top in range(0, self._tops.step, BLOCK_LINES):
            rows = [self._terms(of_rows, self.row, stage, piece, first_row + top + row) for row in (0, 1)]
            for (line, column), row in itertools.product(enumerate(columns), (0, 1)):
                cell = top // 4 + row
                of_row = [sums[len(columns) + line % 2][cell]] if scaling.sums_rows else rows[row]
                total = self.totals[line][first_row // 4 + cell]
                total.value = scaling.add(total.value, sums[line][cell], column, of_row, self._number)
