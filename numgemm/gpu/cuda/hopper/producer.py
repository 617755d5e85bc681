"""The warp that keeps the ring full."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import branch, loop, when
from numgemm.codegen.values import Value, ValueLike, select
from numgemm.core.dtypes import HALVES, DType
from numgemm.core.problems import A, B
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.parameters import Parameters, tensor_map
from numgemm.gpu.cuda.hopper.schedule import Ring, Schedule
from numgemm.gpu.cuda.hopper.tiles import BOX, BOX_BYTES, HopperTile, depth, parts
from numgemm.gpu.tiles.schedules import TilePlace


@dataclass
class Producer:
    parameters: Parameters
    schedule: Schedule
    ring: Ring
    tile: HopperTile
    dtype: DType

    @property
    def fillers(self) -> ValueLike:
        """The arrivals that fill a stage."""
        return 1

    def run(self) -> None:
        with when(self.schedule.warp == self.tile.consumer_warps):
            if self.tile.can_gather:
                only_b = functools.partial(self._walk_boxes, (B,), False)
                branch(self.parameters.sizes.gathers != 0, only_b, self._walk)
            else:
                self._walk_alone_or_in_pairs()

    def _walk_alone_or_in_pairs(self) -> None:
        # Choices are made outside the loops, since on small tiles this warp's latency bounds a step.
        if self.tile.can_pair:
            branch(self.schedule.pair > 1, lambda: self._walk(in_pairs=True), self._walk)
        else:
            self._walk()

    def _walk(self, in_pairs: bool = False) -> None:
        self._walk_boxes((A, B), in_pairs)

    def _walk_boxes(self, slots: Sequence[int], in_pairs: bool) -> None:
        parameters, schedule = self.parameters, self.schedule
        for index in schedule.tiles():
            place = schedule.place(index)
            batches = parameters.batch_coordinates(place.matrix)
            for step in loop(schedule.first_step, schedule.end_step):
                self.ring.wait_until_emptied()
                self._start_boxes(slots, place, batches, step, in_pairs)
                self.ring.advance()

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
            k, line = (step * count + part) * (tile.joined or depth(self.dtype)), first + box * BOX
            if self.dtype in HALVES:
                k, line = select(k_major != 0, k, line), select(k_major != 0, line, k)
            to = ring.data + tile.offset(slot, part) + box * BOX_BYTES
            ptx.copy_box(to, tensor_map(self.parameters.gpu, slot), (k, line, batch), ring.filled, to_pair)
