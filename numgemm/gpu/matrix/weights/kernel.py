"""The kernel. A group computes a tile, and each warp some of its columns for a unit of each step of K.

Steps pass through a ring of stages in local memory. A unit is cut into pieces that no group of scales ends
within. The warps' sums meet in local memory, where the epilogue finds runs along the rows.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum
from numgemm.core.dtypes import BY_NAME, FLOAT32, INT32, INT64
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, A, B
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, Strided, divide
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, Run, scalars
from numgemm.gpu.common.tiling import banded_corner
from numgemm.gpu.matrix.instructions import BLOCK_LINES, WARP
from numgemm.gpu.matrix.weights.multiplier import STRIP, Multiplier, Piece
from numgemm.gpu.matrix.weights.scaling import OF_COLUMNS, OF_ROWS, Scaling, Words
from numgemm.gpu.matrix.weights.stages import BANK_CHUNKS, Sheet, Table, TermFeed
from numgemm.gpu.matrix.weights.transport import Course, Ending, Transport, Window

_CHUNKS_AHEAD = 2  # that are on their way to registers while one is decoded
_BAND = 16  # rows of tiles that run together
_STAGE_ALIGNMENT = 1024  # the period of a sheet's mixing
_SUM_PADDING = 4  # of each row of sums, which puts a warp's in different banks


class WeightTile(NamedTuple):
    """Sizes are powers of two, but for rows where TMA fetches them."""

    rows: int
    columns: int
    warps_across: int
    warps_deep: int = 1
    resident: int = 1
    stages: int = 2
    unit: int = 128  # elements of K

    @property
    def threads(self) -> int:
        return self.warps_across * self.warps_deep * WARP

    @property
    def step(self) -> int:
        return self.warps_deep * self.unit


class WeightFields(NamedTuple):
    """Python's integers on the host, and run-time ones in the kernel."""

    k: Any
    a_bytes: Any  # that may be read of each line
    b_bytes: Any
    shares: Any
    share: Any  # the part of K that a group sums
    share_stride: Any  # in the result
    groups_a_piece: Any


class Layout(NamedTuple):
    """Of a stage."""

    a: Sheet
    b: Sheet
    of_columns: Table
    of_rows: Table

    @property
    def size(self) -> int:
        return round_up(self.of_rows.end, _STAGE_ALIGNMENT)


@dataclass(frozen=True)
class WeightKernel(Kernel):
    multiplier: Multiplier
    transport: Transport
    tile: WeightTile
    scaling: Scaling
    piece: int  # elements of K
    parts: int  # whose sum is each activation. They take turns, plane by plane
    epilogue: Formula
    slots: int

    @property
    def block(self) -> Block:
        return Block(self.slots, len(WeightFields._fields), head=self.transport.head)

    @property
    def layout(self) -> Layout:
        tile, unpacking, pieces = self.tile, self.scaling.unpacking, self.tile.step // self.piece
        blocks = tile.step * unpacking.target.itemsize // VECTOR_BYTES
        a = Sheet(0, tile.rows, blocks * self.parts)
        b = Sheet(a.end, tile.columns, blocks // unpacking.chunk_blocks)
        of_columns = Table(b.end, tile.columns, pieces, self.scaling.word_count(OF_COLUMNS))
        of_rows = Table(of_columns.end, tile.rows, pieces, self.scaling.word_count(OF_ROWS))
        return Layout(a, b, of_columns, of_rows)

    @property
    def needs(self) -> Needs:
        tile, formulas = self.tile, (self.epilogue, *self.scaling.formulas)
        sums = tile.warps_deep * tile.rows * (tile.columns + _SUM_PADDING) * 4
        local_bytes = max(tile.stages * self.layout.size + self.transport.own_bytes, sums)
        needs = Needs(tile.threads, self.block.size(formulas), formulas, local_bytes, tile.resident)
        return self.transport.adapt(needs)

    def emit(self, gpu: GpuTarget) -> None:
        self.transport.run(_Group(self, gpu).course())


class _Group:
    def __init__(self, kernel: WeightKernel, gpu: GpuTarget) -> None:
        self._kernel, self._gpu, self._tile, self._layout = kernel, gpu, kernel.tile, kernel.layout
        self._multiplier, self._scaling = kernel.multiplier, kernel.scaling
        self._arguments = arguments = Arguments(gpu, kernel.block, INT32)
        tile, self._fields = kernel.tile, WeightFields(*arguments.fields())
        self._m, self._n = arguments.size(ROWS), arguments.size(COLUMNS)

        downs, acrosses = ceil_div(self._m, tile.rows), ceil_div(self._n, tile.columns)
        index, self._share = divide(cast(gpu.group(), INT32), self._fields.shares)
        self._outer, index = divide(index, downs * acrosses)
        self._top, self._left = banded_corner(index, downs, acrosses, tile, _BAND)

        # This thread's first column and row in the tile, and its warp's unit of a step.
        width, instruction = tile.columns // tile.warps_across, kernel.multiplier.instruction
        self._unit, across = divide(gpu.thread() % tile.threads // WARP, tile.warps_across)
        column, self._row = instruction.place_of_sums(gpu.thread() % WARP)
        self._column, self._strips = across * width + column, range(0, width, STRIP)
        self._pieces = tile.unit // kernel.piece
        self._piece_blocks = kernel.piece * kernel.scaling.unpacking.target.itemsize // VECTOR_BYTES
        # Words that need no decoding cannot be read ahead, since running products would hold their registers.
        blocks = range(self._piece_blocks if kernel.scaling.unpacking.chunk_blocks > 1 else 0)
        reads = [*blocks, *[None] * kernel.scaling.has_addend]
        self._first_reads = [*itertools.product(range(0, width, BLOCK_LINES), reads)]

        self._ones: tuple[Value, ...] = ()
        if kernel.scaling.sums_rows:
            self._ones = kernel.multiplier.four_times(gpu, kernel.scaling.unpacking.ones, self._fields)

        def zeros(dtype: Any, strips: int) -> list[list[Variable]]:
            return [[Variable(constant(0, dtype)) for _ in range(tile.rows // 2)] for _ in range(strips)]

        self._sums = zeros(instruction.types[OUT], len(self._strips) + kernel.scaling.sums_rows)
        self._totals = zeros(FLOAT32, len(self._strips)) if kernel.scaling.by_piece else self._sums

    def course(self) -> Course:
        arguments, fields, layout, scaling = self._arguments, self._fields, self._layout, self._scaling
        gpu, tile, piece = self._gpu, self._tile, self._kernel.piece
        slots = [A, B, *scaling.slots(OF_COLUMNS), *scaling.slots(OF_ROWS)]
        addresses, _ = arguments.locate(self._outer, slots)
        start = self._share * fields.share
        stop = minimum(start + fields.share, fields.k)
        steps, windows, feeds = ceil_div(stop - start, tile.step), [], []
        for slot, side, sheet, table, size, first, lines, axes in (
            (A, OF_ROWS, layout.a, layout.of_rows, fields.a_bytes, self._top, self._m, (ROWS, COLUMNS)),
            (
                B,
                OF_COLUMNS,
                layout.b,
                layout.of_columns,
                fields.b_bytes,
                self._left,
                self._n,
                (COLUMNS, ROWS),
            ),
        ):
            skipped, own = (x * (sheet.chunks * VECTOR_BYTES) for x in (start // tile.step, steps))
            stretch = first, lines - first, skipped, minimum(size - skipped, own)
            windows.append(Window(sheet, addresses[slot], arguments.stride(slot, axes[0]), *stretch))
            terms = {}
            for term, dtype in scaling.slots(side).items():
                stride, gap = (arguments.stride(term, axis) for axis in axes)
                terms[term] = Strided(addresses[term] + cast(first, INT64) * stride, stride, gap), dtype
            words = functools.partial(scaling.words, side, arguments.number)
            pieces = start // piece, ceil_div(stop, piece)
            feeds.append(TermFeed(gpu, table, terms, words, lines - first, pieces, fields.groups_a_piece))
        ring = tile.threads, tile.stages, layout.size, steps
        work = self._peek, self._start, functools.partial(self._end, piece=self._pieces - 1), self._finish
        return Course(gpu, self._multiplier.instruction, *ring, windows, feeds, fields.shares, *work)

    def _reader(self, stage: Value) -> Callable[[int, int | None], Value]:
        """Gives one of this thread's columns' bytes of a block, or with None its first piece's addend."""
        gpu, unpacking, sheet = self._gpu, self._scaling.unpacking, self._layout.b
        chunks = sheet.chunks // self._tile.warps_deep
        own = stage + sheet.corner(self._column, self._unit * chunks)
        stored = functools.cache(lambda column, chunk: unpacking.read(gpu, sheet.beyond(own, column, chunk)))

        def read(column: int, block: int | None) -> Value:
            if block is None:
                return self._terms(stage, 0, True, column)[0]
            chunk, place = divmod(block, unpacking.chunk_blocks)
            words, *_ = (stored(column, x) for x in range(chunk, min(chunk + _CHUNKS_AHEAD + 1, chunks)))
            return unpacking.pick(gpu, self._multiplier, words, place)

        return read

    def _peek(self, stage: Value) -> list[Value]:
        return [*itertools.starmap(self._reader(stage), self._first_reads)]

    def _start(self, stage: Value, peeked: Sequence[Value]) -> None:
        scaling, parts, each, read = (
            self._scaling,
            self._kernel.parts,
            self._piece_blocks,
            self._reader(stage),
        )
        known = dict(zip(self._first_reads, peeked, strict=False))

        @functools.cache
        def addend(column: int, piece: int) -> Value | None:
            if not piece and (column, None) in known:
                return known[column, None]
            return self._terms(stage, piece, True, column)[0] if scaling.has_addend else None

        @functools.cache
        def weights(strip: int, block: int) -> tuple[Value, ...]:
            if strip == len(self._strips):
                return self._ones[block % 2 * 2 :][:2]
            words = []
            for column in (self._strips[strip], self._strips[strip] + BLOCK_LINES):
                word = known[column, block] if (column, block) in known else read(column, block)
                words.append(scaling.unpacking.decode(self._multiplier, word, addend(column, block // each)))
            return tuple(words)

        first_chunk, keeps_sums = self._unit * (self._pieces * each * parts), not self._scaling.by_piece
        for piece in range(self._pieces):
            blocks = [
                (block, (block // BANK_CHUNKS * parts + part) * BANK_CHUNKS + block % BANK_CHUNKS)
                for part in reversed(range(parts))
                for block in range(piece * each, (piece + 1) * each)
            ]
            work = Piece(weights, self._layout.a, stage, first_chunk, blocks, keeps_sums)
            before = functools.partial(self._end, stage, piece - 1) if piece else lambda: None
            self._multiplier.start(self._gpu, self._sums, work, before)

    def _terms(self, stage: Value, piece: int, of_columns: bool, line: int) -> Words:
        """Of one of this thread's columns or rows."""
        layout = self._layout
        table, own = (layout.of_columns, self._column) if of_columns else (layout.of_rows, self._row)
        return table.read(self._gpu, stage + table.offset(self._unit * self._pieces, own), piece, line)

    def _end(self, stage: Value, piece: int) -> None:
        scaling, number = self._scaling, self._arguments.number
        columns = [
            [self._terms(stage, piece, True, x + gap) for gap in (0, BLOCK_LINES)] for x in self._strips
        ]
        self._multiplier.end(self._sums)
        if not scaling.by_piece:
            return
        sums = [[cell.value for cell in strip] for strip in self._sums]
        for top in range(0, self._tile.rows, BLOCK_LINES):
            rows = [self._terms(stage, piece, False, top + row) for row in (0, 1)]
            for strip, half, row in itertools.product(range(len(columns)), (0, 1), (0, 1)):
                cell = top // 2 + 2 * half + row
                of_row = [sums[-1][cell]] if scaling.sums_rows else rows[row]
                total = self._totals[strip][cell]
                total.value = scaling.add(
                    total.value, sums[strip][cell], columns[strip][half], of_row, number
                )

    def _offset(self, unit: Value | int, row: Value, column: Value) -> Value:
        """Of a warp's total."""
        return ((row + unit * self._tile.rows) * (self._tile.columns + _SUM_PADDING) + column) * 4

    def _stage_totals(self) -> None:
        corner, pitch = self._offset(self._unit, self._row, self._column), self._tile.columns + _SUM_PADDING
        for strip, totals in zip(self._strips, self._totals, strict=True):
            for cell, total in enumerate(totals):
                row, column = cell // 4 * BLOCK_LINES + cell % 2, strip + cell // 2 % 2 * BLOCK_LINES
                self._gpu.store_local(corner + (row * pitch + column) * 4, total.value)

    def _finish(self, ending: Ending) -> None:
        tile, epilogue, dtype = self._tile, self._kernel.epilogue, self._totals[0][0].value.dtype
        matrices, _ = self._arguments.locate(self._outer, [OUT, *loaded_slots(epilogue)])
        matrices[OUT] += cast(self._share, INT64) * cast(self._fields.share_stride, INT64)
        is_narrow = BY_NAME[epilogue[-1].dtype].itemsize < 4
        lanes = 8 if is_narrow and tile.warps_deep == 1 else 4
        first, column = divide((self._gpu.thread() + ending.rank * tile.threads) * lanes, tile.columns)
        rows, left = minimum(self._m - self._top, tile.rows), self._left + column
        ending.barrier()
        self._stage_totals()
        with ending.reading(), when(left < self._n):
            for row in loop(first, rows, ending.ranks * (tile.threads * lanes // tile.columns)):
                places = itertools.product(range(tile.warps_deep), range(0, lanes, 4))
                read = scalars(
                    ending.read([self._offset(unit, row, column + x) for unit, x in places], dtype)
                )
                totals = (functools.reduce(operator.add, read[lane::lanes]) for lane in range(lanes))
                run = Run(self._arguments, matrices, self._top + row, left, lanes)
                run.store_result(epilogue, [self._scaling.finished(total) for total in totals])
