"""How a warp multiplies weights in its registers by activations in local memory.

The factors change places: the weights are the instruction's `a`, 16 columns at a time, so that a few rows of
activations fill its narrow side, and a thread's sums need the scales of two columns only. So a block of rows
of the sums stands for 8 columns of the result. `columns` has the other way, for XMX.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import INT32, UINT32, DType
from numgemm.core.problems import A, B
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.tiles.instructions import BLOCK_LINES, Instruction, Spread
from numgemm.gpu.tiles.multipliers import BlockRows, Factor, Fragments, multiply
from numgemm.gpu.tiles.sheets import Sheet

STRIP = 2 * BLOCK_LINES  # columns of the weights


class Piece(NamedTuple):
    """The part of K that is multiplied at once."""

    weights: Factor  # it decodes them
    sheet: Sheet  # of the activations
    stage: Value
    first_row: int
    first_chunk: Value
    blocks: Sequence[tuple[int, int]]  # a block of the weights, and the chunk from the first that it meets
    keeps_sums: bool
    overlaps: bool  # whether it may start before the last piece's sums have been collected


@dataclass(frozen=True)
class Multiplier:
    instruction: Instruction

    # Microseconds for 128 x 128 weights on one multiprocessor of an H200, and more for each row.
    times: ClassVar[tuple[float, float]] = 0.25, 0.008
    runs_ahead: ClassVar[bool] = False  # whether its products go on while the warp does other work

    @property
    def types(self) -> tuple[DType, DType, DType]:
        """The types of the sums, the weights and the activations."""
        sums, a, b = self.instruction.types
        return (sums, b, a) if self.instruction.holds_columns else (sums, a, b)

    @property
    def strip(self) -> int:
        """The columns of the weights that one instruction takes."""
        return self.instruction.warp if self.instruction.holds_columns else STRIP

    @property
    def staged(self) -> Spread:
        """How the activations' blocks lie in a warp."""
        return self.instruction.spreads[A if self.instruction.holds_columns else B]

    def zeros(self, gpu: GpuTarget, sizes: Sequence[Value]) -> tuple[Value, ...]:
        """Four words that can hide constants from the compiler. `sizes` are not negative."""
        return (constant(0, UINT32),) * 4

    def start(self, gpu: GpuTarget, sums: BlockRows, piece: Piece, collect: Callable[[], None]) -> None:
        """Starts a piece's products. `collect` takes the last piece's sums, so it runs before they change."""
        first_row = constant(piece.first_row, INT32)
        staged = Fragments(
            gpu, self.instruction, B, piece.sheet, piece.stage, first_row, first_chunk=piece.first_chunk
        )
        collect()
        if not piece.keeps_sums:
            for cell in itertools.chain(*sums):
                cell.value = 0
        blocks, chunks = zip(*piece.blocks, strict=True)
        a, b = (lambda line, k: piece.weights(line, blocks[k])), (lambda line, k: staged(line, chunks[k]))
        multiply(self.instruction, sums, a, b, len(blocks) * VECTOR_BYTES)

    def end(self, sums: BlockRows, is_last: bool) -> None:
        """Waits for the products into these sums. Unless they were the last, one more piece has started."""
