"""The warp that keeps the ring full."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.control import branch, loop, when
from numgemm.codegen.values import Operand, Value, select
from numgemm.dtypes import HALVES, DType
from numgemm.gpu.hopper import ptx
from numgemm.gpu.hopper.parameters import Parameters, Strided
from numgemm.gpu.hopper.schedule import Place, Ring, Schedule
from numgemm.gpu.hopper.tiles import BOX, BOX_BYTES, Tile, depth, parts
from numgemm.problems import A, B


@dataclass
class Producer:
    parameters: Parameters
    schedule: Schedule
    ring: Ring
    tile: Tile
    dtype: DType

    def run(self, prefetches: bool) -> None:
        # Choices are made outside the loops: on small tiles, one more branch in a step cost a third.
        gathers = self.parameters.sizes.gathers != 0
        plain = functools.partial(self._walk, prefetches)
        if self.tile.can_pair:
            branch(self.schedule.pair > 1, lambda: plain(in_pairs=True), plain)
        elif self.tile.can_gather:
            branch(gathers, lambda: plain(slots=(B,)), plain)
        else:
            plain()

    def _walk(self, prefetches: bool, in_pairs: bool = False, slots: Sequence[int] = (A, B)) -> None:
        parameters, schedule = self.parameters, self.schedule
        for index in schedule.tiles():
            place = schedule.place(index)
            batches = parameters.batch_coordinates(place.batch)
            wanted = (
                parameters.matrices(place.batch, [parameters.sizes.prefetched_slot]) if prefetches else []
            )
            for step in loop(schedule.first_step, schedule.end_step):
                self.ring.wait_until_emptied()
                with when(ptx.is_elected()):
                    ptx.expect_bytes(self.ring.filled, parameters.sizes.stage_bytes)
                    for slot in slots:
                        self._fetch(slot, place, batches[slot - A], step, to_pair=in_pairs and slot == B)
                for operand in wanted:
                    self._prefetch(operand, place, schedule.end_step - 1 - step)
                self.ring.advance()

    def _fetch(self, slot: int, place: Place, batch: Value, step: Value, to_pair: bool) -> None:
        ring, tile, sizes, count = self.ring, self.tile, self.parameters.sizes, parts(self.dtype)
        sides = {A: (place.row, tile.rows, sizes.a_k_major), B: (place.column, tile.columns, sizes.b_k_major)}
        first, lines, k_major = sides[slot]
        for part, index in itertools.product(range(count), range(0, lines // BOX, 1 + to_pair)):
            box: Operand = self.schedule.rank + index if to_pair else index
            k, line = (step * count + part) * depth(self.dtype), first + box * BOX
            if self.dtype in HALVES:
                k, line = select(k_major != 0, k, line), select(k_major != 0, line, k)
            to = ring.data + tile.offset(slot, part) + box * BOX_BYTES
            ptx.copy_box(to, self.parameters.tensor_map(slot), (k, line, batch), ring.filled, to_pair)

    def _prefetch(self, operand: Strided, place: Place, steps_left: Value) -> None:
        """Bring a residual into L2 during the last steps, or all blocks would wait for memory together."""
        sizes, per_row = self.parameters.sizes, self.tile.columns // BOX
        piece = steps_left * 32 + self.schedule.lane
        row, column = place.row + piece // per_row, place.column + piece % per_row * BOX
        inside = (piece < self.tile.rows * per_row) & (row < sizes.m) & (column < sizes.n)
        with when((sizes.prefetched_slot != 0) & inside):
            ptx.prefetch(operand.at(row, column))
