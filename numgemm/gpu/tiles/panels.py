"""A product's factor in steps of 128 bytes of K: its sheet, its source and its fragments.

The sheet keeps the order of the factor's memory. Its lines are the factor's if that runs along K, and else
each holds one k of all the factor's lines.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.maths.floats import clamp
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.dtypes import BOOL, INT32, INT64
from numgemm.core.problems import A, B
from numgemm.core.strides import round_up
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.multipliers import Fragments
from numgemm.gpu.tiles.schedules import Extent, TilePlace
from numgemm.gpu.tiles.sheets import BANK_BYTES, Sheet
from numgemm.gpu.tiles.sources import ChunkCopier, MatrixSource, Source, has_vectors

STEP_BYTES = BANK_BYTES  # of each line, in one stage
WORD_BYTES = 4  # the least that a GPU copies straight to local memory
_LINES_AT_ONCE = 16  # whole periods of a sheet's mixing


class Panel(ChunkCopier):
    """Copies `lines` of the factor in `slot` to the offset `start` of each stage.

    A step is multiplied in `slices`, of which those past the end of K are skipped.
    """

    def __init__(
        self,
        gpu: GpuTarget,
        instruction: Instruction,
        threads: int,
        slot: int,
        start: int,
        lines: int,
        along_k: bool,
        slices: int,
    ) -> None:
        self.slot, self.along_k, dtype = slot, along_k, instruction.types[slot]
        self.depth = STEP_BYTES // dtype.itemsize
        rows, width = (lines, self.depth) if along_k else (self.depth, lines)
        sheet = Sheet(start, rows, width * dtype.itemsize // VECTOR_BYTES, instruction.spreads[slot])
        self._slice_depth, self._line_words = self.depth // slices, width * dtype.itemsize // WORD_BYTES
        super().__init__(gpu, instruction, sheet, threads, dtype)

    def source(self, place: TilePlace, address: Value, first: Value, k: Value) -> MatrixSource:
        """The source of a tile's lines in the matrix at `address`, for `k` elements from `first` on."""
        matrix, lines = place.lines(self.slot, self.slot, address)
        address, axes = matrix.at(constant(0), first), [(lines, matrix.row_stride), (k, matrix.column_stride)]
        (lines, line_stride), (length, stride) = axes if self.along_k else axes[::-1]
        is_whole = has_vectors(self.dtype, length, stride, address | line_stride, self._lanes)
        return MatrixSource(self.dtype, length, stride, is_whole, address, line_stride, lines)

    def gather(self, stage: Value, source: Source) -> None:
        """Dense lines that start at whole words still go straight to the sheet, a word at a time."""
        by_elements = functools.partial(super().gather, stage, source)
        if not (self._is_direct and isinstance(source, MatrixSource)) or self.threads % self._line_words:
            return by_elements()
        is_aligned = (source.address | source.line_stride) & (WORD_BYTES - 1) == 0
        has_words = is_aligned & (source.stride == self.dtype.itemsize)
        # A step past the end of K is never multiplied, so it stays stale.
        with when(~source.has_vectors & (source.length > 0) & (source.lines > 0), likely=False):
            branch(has_words, lambda: self._copy_words(stage, source), by_elements)

    def _lines_read(self, source: Source) -> ValueLike:
        """A factor's stale lines only reach sums that are never stored. K needs zeros up to a slice's end."""
        if not (self._is_direct and isinstance(source, MatrixSource)):
            return self.sheet.lines
        lines = cast(minimum(source.lines, self.sheet.lines), INT32)
        return lines if self.along_k else round_up(lines, self._slice_depth)

    def _copy_words(self, stage: Value, source: MatrixSource) -> None:
        sheet, (first, word) = self.sheet, divide(self.thread, self._line_words)
        byte, further = word * WORD_BYTES, range(0, _LINES_AT_ONCE, self.threads // self._line_words)
        length = minimum(source.length, sheet.chunks * self._lanes) * self.dtype.itemsize
        size, own = clamp(length - byte, 0, WORD_BYTES), sheet.corner(first, byte // VECTOR_BYTES)
        own, always = own + byte % VECTOR_BYTES, constant(True, BOOL)
        address = Variable(next(source.find(first, range(1), cast(byte, INT64)))[0])
        for top in loop(constant(0, INT32), self._lines_read(source), _LINES_AT_ONCE):
            for down in further:
                offset = stage + top * sheet.span * VECTOR_BYTES + sheet.beyond(own, sheet.corner(down, 0))
                taken = select(source.lines - first - top > down, size, 0)
                self._instruction.start_copy(self._gpu, offset, address.value, taken, always, WORD_BYTES)
                address.value += source.line_stride * further.step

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
    slices: int = 1,
) -> tuple[Panel, Panel]:
    """The panels of `a` and `b`. `a_stages` sheets of `a` lie before the first sheet of `b`."""
    a = Panel(gpu, instruction, threads, A, 0, tile.rows, along_k[0], slices)
    return a, Panel(gpu, instruction, threads, B, a_stages * a.sheet.end, tile.columns, along_k[1], slices)
