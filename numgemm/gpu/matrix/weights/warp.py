"""One warp's share of a step: its columns, for one unit of K.

A unit is cut into pieces that no group of scales ends within. Each is summed on its own, and then scaled.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from numgemm.codegen.control import Variable
from numgemm.codegen.evaluate import Reader
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import FLOAT32, DType
from numgemm.core.problems import OUT
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.matrix.weights.design import Design
from numgemm.gpu.matrix.weights.multiplier import STRIP, Piece, Sums, Weights
from numgemm.gpu.matrix.weights.scaling import Words
from numgemm.gpu.matrix.weights.stages import BANK_CHUNKS, Table
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP

_CHUNKS_AHEAD = 2  # that are on their way to registers while one is decoded


class Warp:
    """`column` and `row` are this thread's first in the tile. A column's other numbers count from there."""

    def __init__(self, design: Design, gpu: GpuTarget, number: Reader, sizes: Sequence[Value]) -> None:
        self._gpu, self._number, self._layout, self._parts = gpu, number, design.layout, design.parts
        self._multiplier, self._scaling, tile = design.multiplier, design.scaling, design.tile
        instruction, unpacking = design.multiplier.instruction, design.scaling.unpacking

        width = tile.columns // tile.warps_across
        self.unit, across = divide(gpu.thread() % tile.threads // WARP, tile.warps_across)
        column, self.row = instruction.place_of_sums(gpu.thread() % WARP)
        self.column, self.strips = across * width + column, range(0, width, STRIP)
        self._pieces, self._tops = tile.unit // design.piece, range(0, tile.rows, tile.rows // tile.passes)
        self._piece_blocks = design.piece * unpacking.target.itemsize // VECTOR_BYTES

        # Running products would hold the registers of words that need no decoding. Many passes leave none.
        blocks = range(self._piece_blocks if unpacking.chunk_blocks > 1 and tile.passes <= 2 else 0)
        reads = [*blocks, *[None] * design.scaling.has_addend]
        self._first_reads = [*itertools.product(range(0, width, BLOCK_LINES), reads)]
        sums_rows = design.scaling.sums_rows
        self._ones = design.multiplier.four_times(gpu, unpacking.ones, sizes) if sums_rows else ()

        def zeros(dtype: DType, strips: int, rows: int) -> Sums:
            return [[Variable(constant(0, dtype)) for _ in range(rows // 2)] for _ in range(strips)]

        self._sums = zeros(instruction.types[OUT], len(self.strips) + sums_rows, self._tops.step)
        self.totals = zeros(FLOAT32, len(self.strips), tile.rows) if design.scaling.by_piece else self._sums

    def peek(self, stage: Value) -> list[Value]:
        return [*itertools.starmap(self._reader(stage), self._first_reads)]

    def start(self, stage: Value, peeked: Sequence[Value]) -> None:
        weights, parts, each = self._weights(stage, peeked), self._parts, self._piece_blocks
        first_chunk, keeps_sums = self.unit * (self._pieces * each * parts), not self._scaling.by_piece
        running: list[tuple[int, int]] = []

        def end_last() -> None:
            if running:
                self._end(stage, *running.pop())

        for piece, top in itertools.product(range(self._pieces), self._tops):
            blocks = [
                (block, (block // BANK_CHUNKS * parts + part) * BANK_CHUNKS + block % BANK_CHUNKS)
                for part in reversed(range(parts))
                for block in range(piece * each, (piece + 1) * each)
            ]
            work = Piece(weights, self._layout.a, stage, top, first_chunk, blocks, keeps_sums)
            self._multiplier.start(self._gpu, self._sums, work, end_last)
            running.append((piece, top))

    def end(self, stage: Value) -> None:
        self._end(stage, self._pieces - 1, self._tops[-1])

    def _reader(self, stage: Value) -> Callable[[int, int | None], Value]:
        """Gives a column's bytes of a block, or with None its first piece's addend."""
        gpu, unpacking, sheet = self._gpu, self._scaling.unpacking, self._layout.b
        chunks = self._pieces * self._piece_blocks // unpacking.chunk_blocks
        own = stage + sheet.corner(self.column, self.unit * chunks)
        stored = functools.cache(lambda column, chunk: unpacking.read(gpu, sheet.beyond(own, column, chunk)))

        def read(column: int, block: int | None) -> Value:
            if block is None:
                return self._of_column(stage, 0, column)[0]
            chunk, place = divmod(block, unpacking.chunk_blocks)
            words, *_ = (stored(column, x) for x in range(chunk, min(chunk + _CHUNKS_AHEAD + 1, chunks)))
            return unpacking.pick(gpu, self._multiplier.instruction, words, place)

        return read

    def _weights(self, stage: Value, peeked: Sequence[Value]) -> Weights:
        """After the weights' strips may come one of ones, which gives the sums of the rows."""
        scaling, read = self._scaling, self._reader(stage)
        known = dict(zip(self._first_reads, peeked, strict=False))

        @functools.cache
        def addend(column: int, piece: int) -> Value | None:
            if not piece and (column, None) in known:
                return known[column, None]
            return self._of_column(stage, piece, column)[0] if scaling.has_addend else None

        @functools.cache
        def weights(strip: int, block: int) -> tuple[Value, ...]:
            if strip == len(self.strips):
                return self._ones[block % 2 * 2 :][:2]
            words, piece = [], block // self._piece_blocks
            for column in (self.strips[strip], self.strips[strip] + BLOCK_LINES):
                word = known[column, block] if (column, block) in known else read(column, block)
                words.append(
                    scaling.unpacking.decode(self._multiplier.instruction, word, addend(column, piece))
                )
            return tuple(words)

        return weights

    def _terms(self, table: Table, own: Value, stage: Value, piece: int, line: int) -> Words:
        return table.read(self._gpu, stage + table.offset(self.unit * self._pieces, own), piece, line)

    def _of_column(self, stage: Value, piece: int, column: int) -> Words:
        return self._terms(self._layout.of_columns, self.column, stage, piece, column)

    def _end(self, stage: Value, piece: int, first_row: int) -> None:
        """Waits for a pass over a piece, and adds its sums to the totals."""
        scaling, of_rows = self._scaling, self._layout.of_rows
        columns = [[self._of_column(stage, piece, x + gap) for gap in (0, BLOCK_LINES)] for x in self.strips]
        self._multiplier.end(self._sums)
        if not scaling.by_piece:
            return
        sums = [[cell.value for cell in strip] for strip in self._sums]
        for top in range(0, self._tops.step, BLOCK_LINES):
            rows = [self._terms(of_rows, self.row, stage, piece, first_row + top + row) for row in (0, 1)]
            for strip, half, row in itertools.product(range(len(columns)), (0, 1), (0, 1)):
                cell = top // 2 + 2 * half + row
                terms = columns[strip][half], [sums[-1][cell]] if scaling.sums_rows else rows[row]
                total = self.totals[strip][first_row // 2 + cell]
                total.value = scaling.add(total.value, sums[strip][cell], *terms, self._number)
