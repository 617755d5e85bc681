"""The product on matrix instructions: a group computes a tile, and each of its warps a part of that.

Steps of K pass through a ring of stages in local memory. While a slice of one step is multiplied, the next
slice is on its way to registers, and a later step to the stage that was read last. The sums then pass
through local memory too, so that the epilogue sees runs along the rows.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import INT32, INT64
from numgemm.core.formula import Formula, identity, loaded_slots
from numgemm.core.problems import OUT, A, B
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, Strided, divide
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, Run, assign, scalars, vector
from numgemm.gpu.matrix.panels import SLICE_BYTES, SLICES, STEP_BYTES, Panel
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.schedules import banded_corner

_BAND = 8  # rows of tiles that run together
_MIXED_ROWS, _MIXED_COLUMNS = 4, 8  # of sums in local memory

Sums = dict[tuple[int, int], list[Variable]]  # a thread's own, in each block of rows and of columns


class MatrixTile(NamedTuple):
    """Sizes are powers of two."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    resident: int = 1
    reads_ahead: bool = True  # whether the registers have room for the next slice

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.rows // self.warps_down, self.columns // self.warps_across

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * STEP_BYTES

    def sum_bytes(self, instruction: Instruction) -> int:
        return self.rows * self.columns * instruction.types[OUT].itemsize

    def local_bytes(self, instruction: Instruction) -> int:
        return max(self.stages * self.stage_bytes, self.sum_bytes(instruction))

    def fits(self, instruction: Instruction, limits: DeviceLimits) -> bool:
        threads = self.warps * instruction.warp
        words = self.sum_bytes(instruction) // (4 * threads) * (2 if instruction.sums_coarsely else 1)
        has_room = self.local_bytes(instruction) <= limits.local_bytes and words < limits.registers
        return has_room and threads <= limits.threads


@dataclass(frozen=True)
class MatrixKernel(Kernel):
    instruction: Instruction
    tile: MatrixTile
    along_k: tuple[bool, bool]  # how the panels of `a` and `b` lie
    epilogue: Formula
    slots: int

    @property
    def block(self) -> Block:
        """Its fields are how far along K `a` and `b` may be read, the K of a share, and the shares' stride.

        Shares are an axis outside all others. With a stride, they store their sums without the epilogue.
        """
        return Block(self.slots, 4)

    @property
    def needs(self) -> Needs:
        tile, formulas = self.tile, (self.epilogue,)
        threads, local_bytes = tile.warps * self.instruction.warp, tile.local_bytes(self.instruction)
        size = self.block.size(formulas)
        return Needs(threads, size, formulas, local_bytes, tile.resident, sub_group=self.instruction.warp)

    def emit(self, gpu: GpuTarget) -> None:
        _Group(self, gpu).run()


def multiply_slice(instruction: Instruction, sums: Sums, a: Sequence[Value], b: Sequence[Value]) -> None:
    """`a` and `b` are what their panels' `blocks` gave."""
    rows, columns, depth = instruction.extent
    a_depth, b_depth = (SLICE_BYTES // instruction.spreads[slot].line_bytes for slot in (A, B))
    corners = range(0, len(a) // a_depth, rows), range(0, len(b) // b_depth, columns)
    for k, row, column in itertools.product(range(0, a_depth, depth), *corners):
        cells = [cell for i, j in instruction.sum_blocks for cell in sums[row + i, column + j]]
        left = [a[a_depth * (row + i) + k + j] for i, j in instruction.a_blocks]
        right = [b[b_depth * (column + i) + k * b_depth // a_depth + j] for i, j in instruction.b_blocks]
        assign(cells, instruction.multiply([cell.value for cell in cells], left, right))


class _Group:
    def __init__(self, kernel: MatrixKernel, gpu: GpuTarget) -> None:
        self._kernel, self._gpu, self._tile, self._instruction = kernel, gpu, kernel.tile, kernel.instruction
        self._arguments = arguments = Arguments(gpu, kernel.block, INT32)
        tile, (height, width) = kernel.tile, kernel.tile.warp_shape
        self._m, self._n, self._threads = arguments.size(ROWS), arguments.size(COLUMNS), kernel.needs.threads

        downs, acrosses = ceil_div(self._m, tile.rows), ceil_div(self._n, tile.columns)
        self._outer, index = divide(cast(gpu.group(), INT32), downs * acrosses)
        self._top, self._left = banded_corner(index, downs, acrosses, tile, _BAND)

        down, across = divide(gpu.thread() // kernel.instruction.warp, tile.warps_across)
        self._warp_corner = down * height, across * width
        spread, dtype = kernel.instruction.spreads[OUT], kernel.instruction.types[OUT]
        self._sum_shape = rows, columns = spread.lines, spread.line_bytes // dtype.itemsize
        blocks = list(itertools.product(range(height // rows), range(width // columns)))

        def zeros() -> Sums:
            return {
                x: [Variable(constant(0, dtype)) for _ in range(columns // spread.threads)] for x in blocks
            }

        self._totals = zeros()
        self._sums = zeros() if kernel.instruction.sums_coarsely else self._totals

    def run(self) -> None:
        self._sweep()
        self._stage_sums()
        self._finish()

    def _panels(self) -> tuple[list[Panel], Value]:
        """With the K of this group's share."""
        arguments, tile, panels = self._arguments, self._tile, []
        addresses, share = arguments.locate(self._outer, [A, B])
        *ends, length, _ = arguments.fields()
        ks = [minimum(end - share * length, length) for end in ends]
        for slot, axes, first, size, lines, start in (
            (A, (ROWS, COLUMNS), self._top, self._m, tile.rows, 0),
            (B, (COLUMNS, ROWS), self._left, self._n, tile.columns, tile.rows * STEP_BYTES),
        ):
            line_stride, k_stride = (arguments.stride(slot, axis) for axis in axes)
            whole = Strided(addresses[slot], line_stride, k_stride)
            matrix = whole._replace(address=whole.at(first, share * length))
            panel = Panel(
                self._gpu, self._instruction, self._instruction.types[slot], matrix,
                (size - first, ks[slot - A]), along_k=self._kernel.along_k[slot - A], lines=lines,
                threads=self._threads, start=start, slot=slot,
            )  # fmt: skip
            panels.append(panel)
        return panels, minimum(*ks)

    def _wait(self, pending: int) -> None:
        if self._instruction.copies_ahead:
            self._instruction.await_copies(pending)

    def _sweep(self) -> None:
        tile, (panels, k), size = self._tile, self._panels(), self._tile.stage_bytes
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

        def turn() -> None:
            for panel in panels:
                panel.end_step(written.value)
            self._wait(tile.stages - 2)
            self._gpu.barrier()
            written.value = read.value
            read.value = select(read.value == last, 0, read.value + size)

        def step_reading_ahead() -> None:
            # Copies are spread among the products, but loads into registers need all the time they can get.
            parts = SLICES // 2 if self._instruction.copies_ahead else 1
            ready = [[cell.value for cell in cells] for cells in carried]
            for slice_ in range(SLICES):
                if slice_ == SLICES - 1:
                    turn()
                coming = fragments((slice_ + 1) % SLICES)
                if slice_ < parts:
                    for panel in panels:
                        panel.fetch(written.value, slice_, parts)
                multiply_slice(self._instruction, self._sums, *ready)
                ready = coming
            for cells, words in zip(carried, ready, strict=True):
                assign(cells, words)

        def plain_step() -> None:
            for slice_ in range(SLICES):
                multiply_slice(self._instruction, self._sums, *fragments(slice_))
            for panel in panels:
                panel.fetch(written.value)
            turn()

        carried = [[Variable(word) for word in words] for words in fragments(0)] if tile.reads_ahead else []
        for _ in loop(constant(0, INT32), k, STEP_BYTES // self._instruction.types[A].itemsize):
            for panel in panels:
                panel.gather(written.value)
            with self._collecting():
                (step_reading_ahead if tile.reads_ahead else plain_step)()
        self._wait(0)
        self._gpu.barrier()

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        """Ordinary additions collect the steps of an instruction that sums coarsely."""
        cells = [itertools.chain(*x.values()) for x in (self._totals, self._sums)]
        pairs = list(zip(*cells, strict=True)) if self._instruction.sums_coarsely else []
        for _, cell in pairs:
            cell.value = 0
        yield
        for total, cell in pairs:
            total.value += cell.value

    def _offset(self, row: Value, column: Value, below: int = 0) -> Value:
        """Of a sum, `below` rows further down. Neighbouring rows of a block lie in different banks."""
        near, size = below % _MIXED_ROWS, self._instruction.types[OUT].itemsize
        row, pitch = row + near, self._tile.columns * size
        return row * pitch + (column ^ (row % _MIXED_ROWS * _MIXED_COLUMNS)) * size + (below - near) * pitch

    def _stage_sums(self) -> None:
        row, column = self._instruction.place_of_sums(self._gpu.thread() % self._instruction.warp)
        row, column = row + self._warp_corner[0], column + self._warp_corner[1]
        rows, columns = self._sum_shape
        for (i, j), cells in self._totals.items():
            offset = self._offset(row, column + j * columns, i * rows)
            self._gpu.store_local(offset, vector([cell.value for cell in cells]))
        self._gpu.barrier()

    def _finish(self) -> None:
        tile, epilogue, dtype = self._tile, self._kernel.epilogue, self._instruction.types[OUT]
        matrices, share = self._arguments.locate(self._outer, [OUT, *loaded_slots(epilogue)])
        share_stride = Arguments(self._gpu, self._kernel.block).fields()[-1]
        matrices[OUT] += cast(share, INT64) * share_stride
        lanes = VECTOR_BYTES // dtype.itemsize
        first, column = divide(self._gpu.thread() * lanes, tile.columns)
        rows, left = minimum(self._m - self._top, tile.rows), self._left + column

        def store(formula: Formula) -> None:
            for row in loop(first, rows, self._threads * lanes // tile.columns):
                sums = self._gpu.load_local(self._offset(row, column), dtype, lanes)
                Run(self._arguments, matrices, self._top + row, left, lanes).store_result(
                    formula, scalars(sums)
                )

        with when(left < self._n):
            branch(share_stride == 0, lambda: store(epilogue), lambda: store(identity(dtype)))
