"""The tasks of the passes that may come before and after a product's main one."""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import Variable, load, loop, store, when
from numgemm.codegen.values import Value, maximum, minimum, select
from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT
from numgemm.core.strides import round_up
from numgemm.cpu.kernels.driver import stage
from numgemm.cpu.kernels.staging import GroupRecord
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import LINE, blocks, prefetch
from numgemm.cpu.runtime.job import COLUMNS, ROWS, Frame, Record, record

MIRROR_TILE = 32

GATHERED_BYTES = 4 * LINE  # of a row of sums, at once


@record
class StageRecord(GroupRecord):
    slot: int  # of b
    stage: int  # the address of a `Stager`
    decode: int  # and of a `Decode`, or 0
    column_bytes: int  # of a staged block
    row_bytes: int  # of one of its panels
    depth_unit: int


@dataclass(frozen=True)
class StageTask(Piece):
    """Stages a piece of one block of K, where every thread will find it. Its rows are those of the block."""

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        job, own, k = frame.job, StageRecord.of(frame), frame.first_k + row
        depth, pitch = minimum(job.k - k, rows), own.column_bytes
        strides = job.stride(own.slot, COLUMNS), job.stride(own.slot, ROWS)
        target = frame.shared + column * pitch + row * own.row_bytes, pitch
        with when(depth > 0):
            source = frame.element(own.slot, k, column), *strides
            depths = k, depth, round_up(depth, own.depth_unit)
            stage(frame, (own.stage, own.decode), source, (column, columns), depths, target)


@record
class GatherRecord(Record):
    epilogue: int
    parts: int
    sums_pitch: int
    symmetric: int  # whether only the upper half has sums


@dataclass(frozen=True)
class GatherTask(Piece):
    """Adds the sums of the parts of K, in order, and runs the epilogue on them."""

    total: DType

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        job, own, size = frame.job, GatherRecord.of(frame), self.total.itemsize
        lanes, end = GATHERED_BYTES // size, column + columns
        for i in loop(row, row + rows):
            first = select(own.symmetric != 0, maximum(column, i), column)
            for j in loop(first, end, lanes):
                place = frame.shared + i * own.sums_pitch + j * size
                total = Variable(load(place, self.total, lanes))
                for part in loop(1, own.parts):
                    total.value += load(place + part * job.part_bytes, self.total, lanes)
                store(frame.scratch + (j - first) * size, total.value)
            with when(first < end):
                call(own.epilogue, at, i, 1, first, end - first, frame.scratch, 0)


@dataclass(frozen=True)
class MirrorTask(Piece):
    """Copies the upper half of a square result onto the lower."""

    raw: DType

    def emit(self, at: Value, items: Value, row: Value, rows: Value, column: Value, columns: Value) -> None:
        frame = Frame(at)
        corner, down, across = (
            frame.addresses[OUT],
            frame.job.stride(OUT, ROWS),
            frame.job.stride(OUT, COLUMNS),
        )
        for top, height in blocks(row, row + rows, MIRROR_TILE):
            for left in loop(0, top + height, MIRROR_TILE):
                for i in loop(top, top + height):
                    # A row of the next tile, and of its image.
                    for y, x in ((left + MIRROR_TILE + i - top, top), (i, left + MIRROR_TILE)):
                        prefetch(
                            corner + y * down + x * across, level=1, size=MIRROR_TILE * self.raw.itemsize
                        )
                    for j in loop(left, minimum(left + MIRROR_TILE, i)):
                        store(corner + i * down + j * across, load(corner + j * down + i * across, self.raw))
