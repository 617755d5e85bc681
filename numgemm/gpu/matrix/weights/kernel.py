"""The kernel. A group computes a tile, and each warp some of its columns for a unit of each step of K.

Steps pass through a ring of stages in local memory. The warps' totals meet there too, where the epilogue
finds runs along the rows.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum
from numgemm.core.dtypes import BOOL, BY_NAME, INT32, INT64, UINT8
from numgemm.core.problems import A, B
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, divide
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, scalars
from numgemm.gpu.matrix.weights.columns import ColumnWarp
from numgemm.gpu.matrix.weights.design import Design, WeightFields
from numgemm.gpu.matrix.weights.scaling import OF_COLUMNS, OF_ROWS
from numgemm.gpu.matrix.weights.stages import TermFeed
from numgemm.gpu.matrix.weights.transport import Course, Ending, Window
from numgemm.gpu.matrix.weights.warp import Warp
from numgemm.gpu.tiles.gathers import GatherFeed, RowTable
from numgemm.gpu.tiles.schedules import banded_place
from numgemm.gpu.tiles.sheets import BANK_BYTES, BANK_CHUNKS
from numgemm.gpu.tiles.sinks import store_tile
from numgemm.gpu.tiles.sources import MatrixSource, copier_for
from numgemm.gpu.tiles.windows import Windows

_BAND = 16  # rows of tiles that run together
_SUM_PADDING = 4  # of each row of sums, which puts a warp's in different banks


class WeightKernel(Design, Kernel):
    @property
    def needs(self) -> Needs:
        tile, formulas = self.tile, (self.epilogue, *self.scaling.formulas)
        sums = tile.warps_deep * tile.rows * (tile.columns + _SUM_PADDING) * 4
        local_bytes = max(tile.stages * self.layout.size + self.transport.own_bytes + self.table_bytes, sums)
        needs = Needs(tile.threads, self.block.size(formulas), formulas, local_bytes, tile.resident)
        return self.transport.adapt(needs._replace(doubles_registers=tile.doubles_registers))

    def emit(self, gpu: GpuTarget) -> None:
        gpu.converts_float16 = True  # Every GPU with matrix instructions does.
        arguments = self.kind(gpu, self.block, INT32)
        index = cast(gpu.group(), INT32) // WeightFields(*arguments.fields()).shares
        with arguments.if_needed(index, self.tile.columns):
            self.transport.run(_WeightGroup(self, gpu, arguments).course())


class _WeightGroup:
    def __init__(self, kernel: WeightKernel, gpu: GpuTarget, arguments: Arguments) -> None:
        self._kernel, self._gpu, self._tile, self._layout = kernel, gpu, kernel.tile, kernel.layout
        self._scaling, self._arguments = kernel.scaling, arguments
        tile, self._fields = kernel.tile, WeightFields(*arguments.fields())
        index, self._share = divide(cast(gpu.group(), INT32), self._fields.shares)
        self._place = banded_place(arguments, index, tile, _BAND)
        self._warp = (
            ColumnWarp(kernel, gpu, arguments.number)
            if kernel.multiplier.instruction.holds_columns
            else Warp(kernel, gpu, arguments.number, self._fields)
        )

    def course(self) -> Course:
        arguments, fields, layout, scaling = self._arguments, self._fields, self._layout, self._scaling
        gpu, tile, piece = self._gpu, self._tile, self._kernel.piece
        slots = [A, B, *scaling.slots(OF_COLUMNS), *scaling.slots(OF_ROWS)]
        addresses, _ = arguments.locate(self._place.matrix, slots)
        start = self._share * fields.share
        stop = minimum(start + fields.share, fields.k)
        steps, windows, feeds = ceil_div(stop - start, tile.step), [], []
        for slot, side, sheet, table, size in (
            (A, OF_ROWS, layout.a, layout.of_rows, fields.a_bytes),
            (B, OF_COLUMNS, layout.b, layout.of_columns, fields.b_bytes),
        ):
            matrix, lines = self._place.lines(slot, slot, addresses[slot])
            if slot == A:  # Picked rows have been copied, in the order of the tiles.
                matrix = arguments.matrix(A, addresses[A]).below(self._place.top)
            skipped, own = (x * (sheet.chunks * VECTOR_BYTES) for x in (start // tile.step, steps))
            source = MatrixSource(
                UINT8, minimum(size - skipped, own), constant(1), constant(True, BOOL),
                matrix.address + cast(skipped, INT64), matrix.row_stride, lines,
            )  # fmt: skip
            corner = skipped, self._place.top if slot == A else self._place.left, addresses[slot]
            windows.append(Window(sheet, source, corner, arguments.size(ROWS if slot == A else COLUMNS)))
            terms = {
                term: (self._place.lines(slot, term, addresses[term])[0], dtype)
                for term, dtype in scaling.slots(side).items()
            }
            words = functools.partial(scaling.words, side, arguments.number)
            pieces = start // piece, ceil_div(stop, piece)
            feeds.append(TermFeed(gpu, table, terms, words, lines, pieces, fields.groups_a_piece))
        if isinstance(arguments, Windows):
            windows[0] = windows[0]._replace(feeds=self._gathering(arguments, start, stop))
        ring = tile.threads, tile.stages, layout.size, steps
        work = self._warp.peek, self._warp.start, self._warp.end, self._finish
        return Course(gpu, self._kernel.multiplier.instruction, *ring, windows, feeds, fields.shares, *work)

    def _gathering(self, arguments: Windows, start: Value, stop: Value) -> list[GatherFeed]:
        """A feed for each plane of `a`'s sheet."""
        gpu, tile, instruction, feeds = self._gpu, self._tile, self._kernel.multiplier.instruction, []
        table, dtype = RowTable(arguments, tile.stages * self._layout.size), self._scaling.unpacking.target
        table.write(self._place, tile.rows, gpu.thread(), tile.threads)
        gpu.barrier()
        for byte in range(0, tile.step * dtype.itemsize, BANK_BYTES):
            plane = dataclasses.replace(self._layout.a, start=byte * tile.rows, chunks=BANK_CHUNKS)
            copier = copier_for(instruction)(gpu, instruction, plane, tile.threads, dtype)
            feeds.append(
                GatherFeed(
                    copier, table, self._place.matrix, (start + byte // dtype.itemsize, stop, tile.step), 2
                )
            )
        return feeds

    def _offset(self, unit: Value | int, row: Value, column: Value) -> Value:
        """The offset of one of a warp's totals in local memory."""
        return ((row + unit * self._tile.rows) * (self._tile.columns + _SUM_PADDING) + column) * 4

    def _stage_totals(self) -> None:
        warp = self._warp
        corner, pitch = self._offset(warp.unit, warp.row, warp.column), self._tile.columns + _SUM_PADDING
        for row, column, total in warp.places():
            self._gpu.store_local(corner + (row * pitch + column) * 4, total)

    def _finish(self, ending: Ending) -> None:
        tile, epilogue, dtype = self._tile, self._kernel.epilogue, self._warp.totals[0][0].value.dtype
        is_narrow = BY_NAME[epilogue[-1].dtype].itemsize < 4
        lanes = 8 if is_narrow and tile.warps_deep == 1 else 4

        def read(row: Value, column: Value) -> list[Value]:
            places = itertools.product(range(tile.warps_deep), range(0, lanes, 4))
            found = scalars(ending.read([self._offset(unit, row, column + x) for unit, x in places], dtype))
            totals = (functools.reduce(operator.add, found[lane::lanes]) for lane in range(lanes))
            return [self._scaling.finished(total) for total in totals]

        ending.barrier()
        self._stage_totals()
        with ending.reading():
            store_tile(
                self._place, tile, epilogue, read, lanes=lanes,
                thread=self._gpu.thread() + ending.rank * tile.threads, threads=ending.ranks * tile.threads,
                share_stride=self._fields.share_stride, share=self._share,
            )  # fmt: skip
