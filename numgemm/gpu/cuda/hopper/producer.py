"""The warp that keeps the ring full. Where the rows of `a` are gathered, a warpgroup copies them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import branch, loop, when
from numgemm.codegen.values import Value, ValueLike, constant, select
from numgemm.core.dtypes import BOOL, HALVES, DType
from numgemm.core.problems import A, B
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.gathering import Gathered
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.parameters import Parameters, tensor_map
from numgemm.gpu.cuda.hopper.schedule import Ring, Schedule
from numgemm.gpu.cuda.hopper.tiles import BOX, BOX_BYTES, HopperTile, depth, parts
from numgemm.gpu.cuda.toolchain.assembly import shared_start
from numgemm.gpu.tiles.gathers import GatherFeed, RowTable
from numgemm.gpu.tiles.schedules import TilePlace
from numgemm.gpu.tiles.sheets import BANK_CHUNKS, Sheet
from numgemm.gpu.tiles.sources import ChunkCopier

COPIERS = 128  # threads


@dataclass
class Producer:
    parameters: Parameters
    schedule: Schedule
    ring: Ring
    tile: HopperTile
    dtype: DType

    def run(self) -> None:
        # Choices are made outside the loops, since on small tiles this warp's latency bounds a step.
        walk = self._walk_and_copy if self.tile.finds_rows else self._walk
        if self.tile.can_pair:
            branch(self.schedule.pair > 1, lambda: walk(in_pairs=True), walk)
        elif self.tile.can_gather:
            branch(self.parameters.sizes.gathers != 0, lambda: self._walk(slots=(B,)), self._walk)
        else:
            walk()

    def _walk(self, in_pairs: bool = False, slots: Sequence[int] = (A, B)) -> None:
        parameters, schedule = self.parameters, self.schedule
        for index in schedule.tiles():
            place = schedule.place(index)
            batches = parameters.batch_coordinates(place.matrix)
            for step in loop(schedule.first_step, schedule.end_step):
                self.ring.wait_until_emptied()
                self._start_boxes(slots, place, batches, step, in_pairs)
                self.ring.advance()

    def _walk_and_copy(self, in_pairs: bool = False) -> None:
        """TMA fetches only `b`."""
        arguments, schedule, ring, tile = self.parameters.arguments, self.schedule, self.ring, self.tile
        assert isinstance(arguments, Gathered)
        gpu, dtype, start = arguments.gpu, self.dtype, shared_start(arguments.gpu)
        table, thread = RowTable(arguments, ring.table - start), gpu.thread() % COPIERS
        sheet = Sheet(0, tile.rows, BANK_CHUNKS)
        instruction = mma.family((9, 0)).instructions[0]  # Any of them has `cp.async`.
        copier = ChunkCopier(gpu, instruction, sheet, COPIERS, dtype, thread=thread)
        at_once = 4 if tile.columns > 2 * BOX else 8  # rows that a copier has the registers for
        parts = ceil_div(tile.rows * BANK_CHUNKS, COPIERS * at_once)
        only_copies = arguments.has_runs(VECTOR_BYTES) & constant(not arguments.is_filled, BOOL)

        def arrive_after_stores() -> None:
            ptx.arrive_after_copies(ring.filled, is_counted=False)
            ptx.arrive(ring.filled)

        for index in schedule.tiles():
            place = schedule.place(index)
            batches = self.parameters.batch_coordinates(place.matrix)
            ptx.sync_first_threads(COPIERS)
            table.write(place, tile.rows, thread, COPIERS)
            ptx.sync_first_threads(COPIERS)
            first, end = schedule.first_step * depth(dtype), self.parameters.sizes.k
            feed = GatherFeed(copier, table, place.matrix, dtype, first, end, at_once)
            for step in loop(schedule.first_step, schedule.end_step):
                ring.wait_until_emptied()
                with when(schedule.warp == tile.consumer_warps):
                    self._start_boxes((B,), place, batches, step, in_pairs)
                feed.gather(ring.data - start)
                for part in range(parts):
                    copier.fetch(ring.data - start, feed.source, part, parts)
                feed.land(ring.data - start)
                branch(only_copies, lambda: ptx.arrive_after_copies(ring.filled, True), arrive_after_stores)
                ring.advance()
        instruction.await_copies(0)

    def _start_boxes(
        self, slots: Sequence[int], place: TilePlace, batches: Sequence[Value], step: Value, in_pairs: bool
    ) -> None:
        with when(ptx.is_elected()):
            ptx.expect_bytes(self.ring.filled, self.parameters.sizes.stage_bytes)
            for slot in slots:
                self._fetch(slot, place, batches[slot - A], step, to_pair=in_pairs and slot == B)

    def _fetch(self, slot: int, place: TilePlace, batch: Value, step: Value, to_pair: bool) -> None:
        ring, tile, sizes, count = self.ring, self.tile, self.parameters.sizes, parts(self.dtype)
        sides = {A: (place.top, tile.rows, sizes.a_k_major), B: (place.left, tile.columns, sizes.b_k_major)}
        first, lines, k_major = sides[slot]
        for part, index in itertools.product(range(count), range(0, lines // BOX, 1 + to_pair)):
            box: ValueLike = self.schedule.rank + index if to_pair else index
            k, line = (step * count + part) * depth(self.dtype), first + box * BOX
            if self.dtype in HALVES:
                k, line = select(k_major != 0, k, line), select(k_major != 0, line, k)
            to = ring.data + tile.offset(slot, part) + box * BOX_BYTES
            ptx.copy_box(to, tensor_map(self.parameters.gpu, slot), (k, line, batch), ring.filled, to_pair)
