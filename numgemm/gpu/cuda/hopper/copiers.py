"""The producer of gathered rows: a warpgroup copies them itself, and TMA fetches only `b`."""

from __future__ import annotations

from collections.abc import Callable

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.dtypes import INT32
from numgemm.core.problems import B
from numgemm.gpu.common.gathering import Gathered
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.producer import Producer
from numgemm.gpu.cuda.hopper.tiles import BOX, depth
from numgemm.gpu.cuda.toolchain.assembly import shared_start
from numgemm.gpu.tiles.gathers import GatherFeed, RowTable
from numgemm.gpu.tiles.instructions import WARP
from numgemm.gpu.tiles.sheets import BANK_CHUNKS, Sheet
from numgemm.gpu.tiles.sources import ChunkCopier

_THREADS = 128


class Copiers(Producer):
    @property
    def _arguments(self) -> Gathered:
        assert isinstance(self.parameters.arguments, Gathered)
        return self.parameters.arguments

    @property
    def _team(self) -> int:
        """The threads that copy a step's chunks. Warps that take turns save work, but need a long ring."""
        return _THREADS if self.tile.columns > 2 * BOX else WARP

    @property
    def fillers(self) -> ValueLike:
        return select(self._arguments.has_runs(VECTOR_BYTES), constant(self._team, INT32), _THREADS) + 1

    def run(self) -> None:
        instruction, gpu = mma.family((9, 0)).instructions[0], self.parameters.gpu  # Any has `cp.async`.
        sheet, thread = Sheet(0, self.tile.rows, BANK_CHUNKS), gpu.thread() % self._team
        self._copier = ChunkCopier(gpu, instruction, sheet, self._team, self.dtype, thread=thread)
        self._walk_alone_or_in_pairs()
        instruction.await_copies(0)

    def _walk(self, in_pairs: bool = False) -> None:
        arguments, schedule, ring, tile = self._arguments, self.schedule, self.ring, self.tile
        start, thread, sizes = (
            shared_start(arguments.gpu),
            arguments.gpu.thread() % _THREADS,
            self.parameters.sizes,
        )
        table, warp = RowTable(arguments, ring.table - start), schedule.warp - tile.consumer_warps
        # A barrier's parity tells only the last phase from this one, so no team may skip a whole ring.
        turns, team = minimum(sizes.stages, _THREADS // self._team), warp // (self._team // WARP)
        steps_to_wait = Variable(select(team < turns, team, -1))

        def start_step(step: Value, threads: int) -> None:
            ring.wait_until_emptied()
            with when(warp % (threads // WARP) == 0):
                self._start_boxes((B,), place, batches, step, in_pairs)

        def copy_chunks(step: Value) -> None:
            with when(steps_to_wait.value == 0):
                start_step(step, self._team)
                self._copier.fetch(ring.data - start, feed.source)
                ptx.arrive_after_copies(ring.filled, after_stores=arguments.is_filled)
                steps_to_wait.value = turns
            steps_to_wait.value -= cast(steps_to_wait.value > 0, INT32)

        def gather_elements(step: Value) -> None:
            start_step(step, _THREADS)
            feed.gather_elements(ring.data - start, thread, _THREADS)
            ptx.arrive(ring.filled)

        def sweep(fill: Callable[[Value], None]) -> None:
            for step in loop(schedule.first_step, schedule.end_step):
                fill(step)
                feed.land(ring.data - start)
                ring.advance()

        for index in schedule.tiles():
            place = schedule.place(index)
            batches = self.parameters.batch_coordinates(place.matrix)
            ptx.sync_first_threads(_THREADS)
            table.write(place, tile.rows, thread, _THREADS)
            ptx.sync_first_threads(_THREADS)
            ks = schedule.first_step * depth(self.dtype), sizes.k, depth(self.dtype)
            feed = GatherFeed(self._copier, table, place.matrix, ks, 8 if tile.registers[0] > 64 else 4)
            has_chunks = arguments.has_runs(VECTOR_BYTES)
            branch(has_chunks, lambda: sweep(copy_chunks), lambda: sweep(gather_elements))
