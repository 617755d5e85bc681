"""How a warp multiplies weights in its registers by activations in local memory.

The factors change places: the weights are the instruction's `a`, 16 columns at a time, so that a few rows of
activations fill its narrow side, and a thread's sums need the scales of two columns only. Those sums go: for
each 8 rows, for both of the thread's columns, its two rows.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from numgemm.codegen.control import Variable
from numgemm.codegen.values import Value
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import assign
from numgemm.gpu.matrix.weights.stages import Sheet
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, Instruction

STRIP = 2 * BLOCK_LINES  # columns of the weights

Sums = list[list[Variable]]  # for each strip
Weights = Callable[[int, int], tuple[Value, ...]]  # decodes a strip's block of K: both columns' words


class Piece(NamedTuple):
    """The part of K that is multiplied at once."""

    weights: Weights
    sheet: Sheet  # of the activations
    stage: Value
    first_row: int
    first_chunk: Value
    blocks: Sequence[tuple[int, int]]  # a block of the weights, and the chunk from the first that it meets
    keeps_sums: bool


@dataclass(frozen=True)
class Multiplier:
    instruction: Instruction

    # Microseconds for 128 x 128 weights on one multiprocessor of an H200, and more for each row.
    times: ClassVar[tuple[float, float]] = 0.25, 0.008

    def four_times(self, gpu: GpuTarget, word: Value, sizes: Sequence[Value]) -> tuple[Value, ...]:
        """A constant as the weights of two blocks. No compiler knows `sizes`, which are not negative."""
        return (word,) * 4

    def start(self, gpu: GpuTarget, sums: Sums, piece: Piece, before: Callable[[], None]) -> None:
        """`before` comes before the sums change, and as late as it can."""
        instruction, (tall, _, depth), sheet = self.instruction, self.instruction.extent, piece.sheet
        lane, blocks = gpu.thread() % WARP, piece.blocks
        own = piece.stage + sheet.corner(lane % BLOCK_LINES, piece.first_chunk + lane // BLOCK_LINES)

        @functools.cache
        def four_blocks(rows: int, first: int) -> list[Value]:
            return instruction.load_blocks(gpu, sheet.beyond(own, piece.first_row + rows, first), False)

        before()
        if not piece.keeps_sums:
            for cell in itertools.chain(*sums):
                cell.value = 0
        for k, rows in itertools.product(
            range(0, len(blocks), depth), range(0, 2 * len(sums[0]), BLOCK_LINES)
        ):
            wanted = (divmod(blocks[k + j][1], 4) for _, j in instruction.b_blocks)
            right = [four_blocks(rows, 4 * four)[one] for four, one in wanted]
            for strip, half in itertools.product(range(len(sums)), range(0, 2, tall)):
                cells = sums[strip][rows // 2 + 2 * half :][: 2 * tall]
                left = [piece.weights(strip, blocks[k + j][0])[half + i] for i, j in instruction.a_blocks]
                assign(cells, instruction.multiply([cell.value for cell in cells], left, right))

    def end(self, sums: Sums) -> None:
        """Waits for the products that were started."""
