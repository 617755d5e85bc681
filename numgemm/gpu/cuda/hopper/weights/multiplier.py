"""`wgmma`, with the weights from registers. It reads a sheet of activations as it would TMA's boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from numgemm.codegen.values import Value
from numgemm.core.dtypes import UINT32
from numgemm.core.problems import A, B
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.tiles import LINE_BYTES
from numgemm.gpu.cuda.toolchain.assembly import shared_start
from numgemm.gpu.matrix.weights.multiplier import Multiplier, Piece
from numgemm.gpu.tiles.multipliers import BlockRows


@dataclass(frozen=True)
class WarpGroupMultiplier(Multiplier):
    """Four warps multiply their strips at once. They decode half of a long piece while the other runs."""

    times: ClassVar[tuple[float, float]] = 0.33, 0.0034
    runs_ahead: ClassVar[bool] = True

    def zeros(self, gpu: GpuTarget, sizes: Sequence[Value]) -> tuple[Value, ...]:
        """If weights look equal, ptxas may fill three of their registers after a product has started."""
        return tuple((gpu.thread() + size).view(UINT32) >> 31 for size in sizes[:4])

    def start(self, gpu: GpuTarget, sums: BlockRows, piece: Piece, collect: Callable[[], None]) -> None:
        sheet, types, slices = piece.sheet, self.instruction.types, piece.blocks[::2]
        start = ((shared_start(gpu) + piece.stage & 0x3FFFF) >> 4) + piece.first_chunk * sheet.lines
        wgmma = ptx.Wgmma(types[A], types[B], gathers=True)
        half = len(slices) if piece.overlaps or len(slices) <= 2 else ceil_div(len(slices), 2)

        def operands(line: int, block: int, chunk: int) -> tuple[Value, ...]:
            plane = sheet.start + (chunk // sheet.span * sheet.lines + piece.first_row) * LINE_BYTES
            b = ptx.slice_descriptor(start, plane, True, chunk % sheet.span // 2)
            return *(piece.weights(line + i, block + k) for k in (0, 1) for i in (0, 1)), b

        for first in range(0, len(slices), half):
            factors = {
                line: [operands(line, *x) for x in slices[first:][:half]] for line in range(0, len(sums), 2)
            }
            if not first and not piece.overlaps:
                collect()
            for line, own in factors.items():
                ptx.start_block_products(
                    sums[line : line + 2], wgmma, own, int(piece.keeps_sums or first > 0)
                )
        if piece.overlaps:
            collect()

    def end(self, sums: BlockRows, is_last: bool) -> None:
        ptx.wait_for_block_products(sums, 0 if is_last else len(sums) // 2)
