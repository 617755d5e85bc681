"""A product's factor in steps of 128 bytes of K: its sheet, its source and its fragments.

The sheet keeps the order of the factor's memory. Its lines are the factor's if that runs along K, and else
each holds one k of all the factor's lines.
"""

from __future__ import annotations

from collections.abc import Sequence

from numgemm.codegen.values import Value, constant
from numgemm.core.problems import A, B
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.multipliers import Fragments
from numgemm.gpu.tiles.schedules import Extent, TilePlace
from numgemm.gpu.tiles.sheets import BANK_BYTES, Sheet
from numgemm.gpu.tiles.sources import ChunkCopier, MatrixSource, has_vectors

STEP_BYTES = BANK_BYTES  # of each line, in one stage


class Panel(ChunkCopier):
    """Copies `lines` of the factor in `slot` to the offset `start` of each stage."""

    def __init__(
        self,
        gpu: GpuTarget,
        instruction: Instruction,
        threads: int,
        slot: int,
        start: int,
        lines: int,
        along_k: bool,
    ) -> None:
        self.slot, self.along_k, dtype = slot, along_k, instruction.types[slot]
        self.depth = STEP_BYTES // dtype.itemsize
        rows, width = (lines, self.depth) if along_k else (self.depth, lines)
        sheet = Sheet(start, rows, width * dtype.itemsize // VECTOR_BYTES, instruction.spreads[slot])
        super().__init__(gpu, instruction, sheet, threads, dtype)

    def source(self, place: TilePlace, address: Value, first: Value, k: Value) -> MatrixSource:
        """The source of a tile's lines in the matrix at `address`, for `k` elements from `first` on."""
        matrix, lines = place.lines(self.slot, self.slot, address)
        address, axes = matrix.at(constant(0), first), [(lines, matrix.row_stride), (k, matrix.column_stride)]
        (lines, line_stride), (length, stride) = axes if self.along_k else axes[::-1]
        is_whole = has_vectors(self.dtype, length, stride, address | line_stride, self._lanes)
        return MatrixSource(self.dtype, length, stride, is_whole, address, line_stride, lines)

    def fragments(self, stage: Value, first: Value) -> Fragments:
        return Fragments(
            self._gpu, self._instruction, self.slot, self.sheet, stage, first, along_k=self.along_k
        )


def panels_of(
    gpu: GpuTarget,
    instruction: Instruction,
    threads: int,
    tile: Extent,
    along_k: Sequence[bool],
    a_stages: int = 1,
) -> tuple[Panel, Panel]:
    """The panels of `a` and `b`. `a_stages` sheets of `a` lie before the first sheet of `b`."""
    a = Panel(gpu, instruction, threads, A, 0, tile.rows, along_k[0])
    return a, Panel(gpu, instruction, threads, B, a_stages * a.sheet.end, tile.columns, along_k[1])
