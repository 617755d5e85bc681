"""The product on matrix instructions: a group computes a tile, and each of its warps a part of that.

While a slice of one step is multiplied, the next slice is on its way to registers, and a later step to the
stage that was read last.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum
from numgemm.core.dtypes import INT32
from numgemm.core.formula import Formula, identity
from numgemm.core.problems import OUT, A, B
from numgemm.gpu.common.arguments import Arguments, Block, divide
from numgemm.gpu.common.gathering import Gathered
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs, spills_easily
from numgemm.gpu.common.runs import assign
from numgemm.gpu.tiles.gathers import ROW_BYTES, GatherFeed, RowTable
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.multipliers import multiply, zero_sums
from numgemm.gpu.tiles.panels import STEP_BYTES, Panel, panels_of
from numgemm.gpu.tiles.pipeline import MatrixFeed, Pipeline
from numgemm.gpu.tiles.schedules import banded_place
from numgemm.gpu.tiles.sinks import LocalSums, store_tile

_BAND = 8  # rows of tiles that run together
_SLICES = 4  # of a step
_SLICE_BYTES = STEP_BYTES // _SLICES
_AT_ONCE = 2  # rows that a thread gathers element by element

_Slice = dict[tuple[int, int, int], Value]  # a thread's pieces, by slot, block of lines and block of K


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

    def local_bytes(self, instruction: Instruction, kind: type[Arguments] = Arguments) -> int:
        table = self.rows * ROW_BYTES * issubclass(kind, Gathered)
        return max(self.stages * self.stage_bytes + table, self.sum_bytes(instruction))

    def fits(self, instruction: Instruction, limits: DeviceLimits, kind: type[Arguments] = Arguments) -> bool:
        threads = self.warps * instruction.warp
        words = self.sum_bytes(instruction) // (4 * threads) * (2 if instruction.sums_coarsely else 1)
        has_room = self.local_bytes(instruction, kind) <= limits.local_bytes and words < limits.registers
        return has_room and threads <= limits.threads


@dataclass(frozen=True)
class MatrixKernel(Kernel):
    instruction: Instruction
    tile: MatrixTile
    along_k: tuple[bool, bool]  # how the panels of `a` and `b` lie
    epilogue: Formula
    slots: int
    kind: type[Arguments] = Arguments

    @property
    def block(self) -> Block:
        """The fields are how far along K `a` and `b` may be read, the K of a share, and the shares' stride.

        Shares are an axis outside all others. With a stride, they store their sums without the epilogue.
        """
        return Block(self.slots, 4 + self.kind.words)

    @property
    def needs(self) -> Needs:
        tile, formulas = self.tile, (self.epilogue,)
        threads = tile.warps * self.instruction.warp
        local_bytes = tile.local_bytes(self.instruction, self.kind)
        size = self.block.size(formulas)
        return Needs(threads, size, formulas, local_bytes, tile.resident, sub_group=self.instruction.warp)

    def emit(self, gpu: GpuTarget) -> None:
        arguments = self.kind(gpu, self.block, INT32)
        with arguments.if_needed(cast(gpu.group(), INT32), self.tile.columns):
            group = _ProductGroup(self, gpu, arguments)
            group.sweep()
            group.store()


class _ProductGroup:
    def __init__(self, kernel: MatrixKernel, gpu: GpuTarget, arguments: Arguments) -> None:
        self._kernel, self._gpu, self._tile, self._instruction = kernel, gpu, kernel.tile, kernel.instruction
        tile, instruction = kernel.tile, kernel.instruction
        self._place = place = banded_place(arguments, cast(gpu.group(), INT32), tile, _BAND)
        down, across = divide(gpu.thread() // instruction.warp, tile.warps_across)
        self._warp_corner = down * tile.warp_shape[0], across * tile.warp_shape[1]
        self._totals = zero_sums(instruction, *tile.warp_shape)
        self._sums = zero_sums(instruction, *tile.warp_shape) if instruction.sums_coarsely else self._totals

        addresses, share = arguments.locate(place.matrix, [A, B])
        *ends, length, _ = arguments.fields()
        skipped, ks = share * length, [minimum(end - share * length, length) for end in ends]
        # Skipping the slices past the end of K spares the panels their zeros. Without that branch, Arc's
        # compiler also works out every slice's addresses before the loop, and spills.
        gains = instruction.copies_ahead or spills_easily(instruction.warp)
        self._skips_slices = gains and not tile.reads_ahead
        slices = _SLICES if self._skips_slices else 1
        self._panels = panels_of(gpu, instruction, kernel.needs.threads, tile, kernel.along_k, slices=slices)

        def feed(panel: Panel, k: Value) -> MatrixFeed | GatherFeed:
            if panel.slot == B or not isinstance(arguments, Gathered):
                return MatrixFeed(
                    panel, panel.source(place, addresses[panel.slot], skipped, k), panel.along_k
                )
            table = RowTable(arguments, tile.stages * tile.stage_bytes)
            table.write(place, tile.rows, gpu.thread(), panel.threads)
            gpu.barrier()
            return GatherFeed(panel, table, place.matrix, (skipped, skipped + k, panel.depth), _AT_ONCE)

        self._feeds = [*map(feed, self._panels, ks)]
        self._k = minimum(*ks)
        self._pipeline = Pipeline(gpu, instruction, self._feeds, tile.stages, tile.stage_bytes)

    def sweep(self) -> None:
        pipeline = self._pipeline
        pipeline.prime()
        pipeline.synchronise()
        first = self._read_slice(0) if self._tile.reads_ahead else {}
        carried = {block: Variable(piece) for block, piece in first.items()}
        for k in loop(constant(0, INT32), self._k, self._panels[0].depth):
            for feed in self._feeds:
                feed.gather(pipeline.written)
            with self._collecting():
                self._step_reading_ahead(carried) if carried else self._plain_step(self._k - k)
        pipeline.await_copies(0)
        self._gpu.barrier()

    def _read_slice(self, slice_: int) -> _Slice:
        pieces = {}
        for panel, first, lines in zip(self._panels, self._warp_corner, self._tile.warp_shape, strict=True):
            spread, read = self._instruction.spreads[panel.slot], panel.fragments(self._pipeline.read, first)
            depth = _SLICE_BYTES // spread.line_bytes
            for line, k in itertools.product(range(lines // spread.lines), range(depth)):
                pieces[panel.slot, line, k] = read(line, slice_ * depth + k)
        return pieces

    def _multiply(self, pieces: _Slice) -> None:
        a, b = (lambda line, k: pieces[A, line, k]), (lambda line, k: pieces[B, line, k])
        multiply(self._instruction, self._sums, a, b, _SLICE_BYTES)

    def _fetch(self, part: int, parts: int) -> None:
        for feed in self._feeds:
            feed.copier.fetch(self._pipeline.written, feed.source, part, parts)

    def _step_reading_ahead(self, carried: dict[tuple[int, int, int], Variable]) -> None:
        """`carried` holds the step's first slice, and is left with that of the next step."""
        # Copies are spread among the products, but loads into registers need all the time they can get.
        parts = _SLICES // 2 if self._instruction.copies_ahead else 1
        ready = {block: cell.value for block, cell in carried.items()}
        for slice_ in range(_SLICES):
            if slice_ == _SLICES - 1:
                self._pipeline.advance()
                self._pipeline.synchronise()
            coming = self._read_slice((slice_ + 1) % _SLICES)
            if slice_ < parts:
                self._fetch(slice_, parts)
            self._multiply(ready)
            ready = coming
        assign([*carried.values()], [*ready.values()])

    def _plain_step(self, k_left: Value) -> None:
        """A step that fetches last, so that chunks and fragments never need registers at once."""
        for slice_ in range(_SLICES):
            is_needed = k_left > slice_ * self._panels[0].depth // _SLICES
            with when(is_needed) if self._skips_slices else contextlib.nullcontext():
                self._multiply(self._read_slice(slice_))
        self._fetch(0, 1)
        self._pipeline.advance()
        self._pipeline.synchronise()

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[None]:
        """Ordinary additions collect the steps of an instruction that sums coarsely."""
        cells = [itertools.chain(*x) for x in (self._totals, self._sums)]
        pairs = list(zip(*cells, strict=True)) if self._instruction.sums_coarsely else []
        for _, cell in pairs:
            cell.value = 0
        yield
        for total, cell in pairs:
            total.value += cell.value

    def store(self) -> None:
        gpu, kernel, sums = self._gpu, self._kernel, LocalSums(self._gpu, self._instruction, self._tile)
        sums.write(self._totals, *self._warp_corner)
        gpu.barrier()
        share_stride = kernel.kind(gpu, kernel.block).fields()[-1]

        def store(formula: Formula) -> None:
            store_tile(
                self._place, self._tile, formula, sums.read, lanes=sums.lanes, thread=gpu.thread(),
                threads=kernel.needs.threads, share_stride=share_stride,
            )  # fmt: skip

        plain = identity(self._instruction.types[OUT])
        branch(share_stride == 0, lambda: store(kernel.epilogue), lambda: store(plain))
