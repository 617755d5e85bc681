"""The product on matrix instructions: a group computes a tile, and each of its warps a part of that.

Steps of K pass through a ring of stages in local memory. While a slice of one step is multiplied, the next
slice is on its way to registers, and a later step to the stage that was read last. The sums then pass
through local memory too, so that the epilogue sees runs along the rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import INT32, INT64
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, A, B
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, Strided, divide
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import Run, assign, scalars, vector
from numgemm.gpu.matrix.instructions import BLOCK_LINES, WARP, Instruction
from numgemm.gpu.matrix.panels import SLICES, STEP_BYTES, Panel

_BAND = 8  # rows of tiles that run together, and share their columns of `b` in the cache
_LANES = 4
_SUM_BYTES = 4


class MatrixTile(NamedTuple):
    """Sizes are powers of two, from 64."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    resident: int = 1

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * WARP

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * STEP_BYTES

    @property
    def local_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.rows * self.columns * _SUM_BYTES)

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.rows // self.warps_down, self.columns // self.warps_across


@dataclass(frozen=True)
class MatrixKernel(Kernel):
    instruction: Instruction
    tile: MatrixTile
    along_k: tuple[bool, bool]  # how the panels of `a` and `b` lie
    epilogue: Formula
    slots: int

    @property
    def block(self) -> Block:
        """Its one field is K."""
        return Block(self.slots, 1)

    @property
    def needs(self) -> Needs:
        tile, formulas = self.tile, (self.epilogue,)
        return Needs(tile.threads, self.block.size(formulas), formulas, tile.local_bytes, tile.resident)

    def emit(self, gpu: GpuTarget) -> None:
        _Group(self, gpu).run()


class _Group:
    def __init__(self, kernel: MatrixKernel, gpu: GpuTarget) -> None:
        self._kernel, self._gpu, self._tile, self._instruction = kernel, gpu, kernel.tile, kernel.instruction
        self._arguments = arguments = Arguments(gpu, kernel.block, INT32)
        tile, (height, width) = kernel.tile, kernel.tile.warp_shape
        self._m, self._n, (self._k,) = arguments.size(ROWS), arguments.size(COLUMNS), arguments.fields()

        downs, acrosses = ceil_div(self._m, tile.rows), ceil_div(self._n, tile.columns)
        self._outer, index = divide(cast(gpu.group(), INT32), downs * acrosses)
        band, index = divide(index, acrosses * _BAND)
        across, down = divide(index, minimum(downs - band * _BAND, _BAND))
        self._top, self._left = (band * _BAND + down) * tile.rows, across * tile.columns

        down, across = divide(gpu.thread() // WARP, tile.warps_across)
        self._warp_corner = down * height, across * width
        blocks = itertools.product(range(height // BLOCK_LINES), range(width // BLOCK_LINES))
        zero = constant(0, kernel.instruction.types[OUT])
        self._sums = {block: (Variable(zero), Variable(zero)) for block in blocks}

    def run(self) -> None:
        self._sweep()
        self._stage_sums()
        self._finish()

    def _panels(self) -> list[Panel]:
        arguments, tile, panels = self._arguments, self._tile, []
        addresses = arguments.locate(self._outer, [A, B])[0]
        for slot, axes, first, size, lines, start in (
            (A, (ROWS, COLUMNS), self._top, self._m, tile.rows, 0),
            (B, (COLUMNS, ROWS), self._left, self._n, tile.columns, tile.rows * STEP_BYTES),
        ):
            line_stride, k_stride = (arguments.stride(slot, axis) for axis in axes)
            matrix = Strided(addresses[slot] + cast(first, INT64) * line_stride, line_stride, k_stride)
            panel = Panel(
                self._gpu, self._instruction, self._instruction.types[slot], matrix, (size - first, self._k),
                along_k=self._kernel.along_k[slot - A], lines=lines, threads=tile.threads, start=start,
            )  # fmt: skip
            panels.append(panel)
        return panels

    def _wait(self, pending: int) -> None:
        if self._instruction.copies_ahead:
            self._instruction.await_copies(pending)

    def _sweep(self) -> None:
        tile, panels, size = self._tile, self._panels(), self._tile.stage_bytes
        last = (tile.stages - 1) * size
        read, written = Variable(constant(0, INT32)), Variable(constant(last, INT32))

        def fragments(slice_: int) -> list[list[Value]]:
            sides = zip(panels, self._warp_corner, tile.warp_shape, (True, False), strict=True)
            return [x.blocks(read.value, first, lines, slice_, is_a) for x, first, lines, is_a in sides]

        for stage in loop(constant(0, INT32), last, size):
            for panel in panels:
                panel.gather(stage)
                panel.fetch(stage)
                panel.end_step(stage)
            self._wait(tile.stages - 2)
        self._gpu.barrier()

        # Copies are spread among the products, but loads into registers need all the time they can get.
        parts = SLICES - 1 if self._instruction.copies_ahead else 1
        carried = [[Variable(word) for word in words] for words in fragments(0)]
        for _ in loop(constant(0, INT32), self._k, STEP_BYTES // self._instruction.types[A].itemsize):
            for panel in panels:
                panel.gather(written.value)
            ready = [[cell.value for cell in cells] for cells in carried]
            for slice_ in range(SLICES):
                if slice_ == SLICES - 1:
                    for panel in panels:
                        panel.end_step(written.value)
                    self._wait(tile.stages - 2)
                    self._gpu.barrier()
                    written.value = read.value
                    read.value = select(read.value == last, 0, read.value + size)
                coming = fragments((slice_ + 1) % SLICES)
                if slice_ < parts:
                    for panel in panels:
                        panel.fetch(written.value, slice_, parts)
                self._multiply(*ready)
                ready = coming
            for cells, words in zip(carried, ready, strict=True):
                assign(cells, words)
        self._wait(0)
        self._gpu.barrier()

    def _multiply(self, a: Sequence[Value], b: Sequence[Value]) -> None:
        instruction, (rows, columns, depth) = self._instruction, self._instruction.extent
        corners = range(0, 2, depth), range(0, len(a) // 2, rows), range(0, len(b) // 2, columns)
        for k, row, column in itertools.product(*corners):
            cells = [cell for i, j in instruction.sum_blocks for cell in self._sums[row + i, column + j]]
            left = [a[2 * (row + i) + k + j] for i, j in instruction.a_blocks]
            right = [b[2 * (column + i) + k + j] for i, j in instruction.b_blocks]
            assign(cells, instruction.multiply([cell.value for cell in cells], left, right))

    def _offset(self, row: Value, column: Value) -> Value:
        """Of a sum. Neighbouring rows of a block lie in different banks."""
        return (row * self._tile.columns + (column ^ (row % 4 * BLOCK_LINES))) * _SUM_BYTES

    def _stage_sums(self) -> None:
        row, column = self._instruction.place_of_sums(self._gpu.thread() % WARP)
        row, column = row + self._warp_corner[0], column + self._warp_corner[1]
        for (i, j), cells in self._sums.items():
            below = i * BLOCK_LINES * self._tile.columns * _SUM_BYTES
            offset = self._offset(row, column + j * BLOCK_LINES) + below
            self._gpu.store_local(offset, vector([cell.value for cell in cells]))
        self._gpu.barrier()

    def _finish(self) -> None:
        tile, epilogue = self._tile, self._kernel.epilogue
        matrices = self._arguments.locate(self._outer, [OUT, *loaded_slots(epilogue)])[0]
        first, column = divide(self._gpu.thread() * _LANES, tile.columns)
        rows, left = minimum(self._m - self._top, tile.rows), self._left + column
        with when(left < self._n):
            for row in loop(first, rows, tile.threads * _LANES // tile.columns):
                sums = self._gpu.load_local(self._offset(row, column), self._instruction.types[OUT], _LANES)
                run = Run(self._arguments, matrices, self._top + row, left, _LANES)
                run.store_result(epilogue, scalars(sums))
