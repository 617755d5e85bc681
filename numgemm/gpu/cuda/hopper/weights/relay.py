"""For many rows: four more warps take turns to fill the stages, and the others only multiply.

A warp reads the next step's first weights before it waits for this step's products. While it scales those,
the other warpgroup's products run.
"""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import INT32, INT64
from numgemm.gpu.common.kernel import Needs
from numgemm.gpu.common.runs import assign, values_of
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.weights.boxes import BoxCopies, Boxes, ClusterEnding
from numgemm.gpu.matrix.weights.transport import Course
from numgemm.gpu.tiles.instructions import WARP

_WARP_GROUP = 128  # threads
_FILLER_REGISTERS, _MULTIPLIER_REGISTERS = 56, 224  # all 384 threads start with 168
_KEPT_ADDRESSES = 8  # of terms, that a filler has registers for
# With few terms, a filler loads those of several pieces before it waits for any.
_FEW_LOADS, _PIECES_AT_ONCE = 4, 4


@dataclass(frozen=True)
class Relay(Boxes):
    def adapt(self, needs: Needs) -> Needs:
        return super().adapt(needs)._replace(threads=needs.threads + _WARP_GROUP)

    def run(self, course: Course) -> None:
        copies, lane = BoxCopies(course, 1 + WARP, course.threads), course.gpu.thread() % WARP
        multipliers, turns = course.threads // WARP, min(_WARP_GROUP // WARP, course.stages)
        places = [(x, at) for x in course.terms if x.table.words for at in range(0, x.table.lines, WARP)]
        loads, pieces = sum(len(feed.sources) for feed, _ in places), course.terms[0].table.pieces
        keeps_addresses = loads <= _KEPT_ADDRESSES
        at_once = min(pieces, _PIECES_AT_ONCE) if loads <= _FEW_LOADS else 1

        def fill() -> None:
            ptx.set_registers(_FILLER_REGISTERS, grow=False)
            first = copies.warp - multipliers
            for step in loop(first, select(first < turns, course.steps, 0), turns):
                for piece in loop(constant(0, INT32), pieces if places else 1, at_once):
                    own = lane if keeps_addresses else cast(ptx.opaque(cast(lane, INT64)), INT32)
                    entries = [(feed, piece + i, own + at) for i in range(at_once) for feed, at in places]
                    loaded = [feed.load(step, *entry) for feed, *entry in entries]
                    with when(piece == 0):
                        ptx.wait_for_barrier(copies.emptied(step), copies.parity(step) ^ 1)
                        copies.start(step)
                    for (feed, own_piece, line), elements in zip(entries, loaded, strict=True):
                        feed.store(copies.stage(step), step, own_piece, line, elements)
                ptx.arrive(copies.filled(step))

        def peek(step: Value) -> list[Value]:
            copies.wait_until_filled(step)
            words = ptx.pinned(course.peek(copies.stage(step)))
            # This wait is over, but its branch keeps ptxas from putting that work off.
            copies.wait_until_filled(step)
            return words

        def multiply() -> None:
            ptx.set_registers(_MULTIPLIER_REGISTERS, grow=True)
            peeked = [Variable(word) for word in peek(constant(0, INT32))]
            # No product may outlast a turn of this loop: ptxas would reuse the registers that it reads.
            for step in loop(constant(0, INT32), course.steps):
                course.start(copies.stage(step), values_of(peeked))
                coming = peek(minimum(step + 1, course.steps - 1))
                course.end(copies.stage(step))
                ptx.arrive(copies.emptied(step))
                assign(peeked, coming)
            course.finish(ClusterEnding(course))

        branch(copies.warp < multipliers, multiply, fill)
