"""A group takes some rows through a share of the tiles of columns, and offers the scores to their shortlists.

Most tiles hold nothing that enters, and cost one comparison for each score. The tiles come in a scattered
order, so that this holds for a sorted table too.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BY_NAME, INT32, INT64, DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import A, B
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import load_element
from numgemm.gpu.matrix.selection.shortlists import HEAD, SHARERS, Band, Shortlists, column_of
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, Instruction
from numgemm.gpu.tiles.multipliers import BlockRows, multiply, zero_sums
from numgemm.gpu.tiles.panels import STEP_BYTES, panels_of
from numgemm.gpu.tiles.pipeline import Pipeline
from numgemm.gpu.tiles.schedules import TilePlace
from numgemm.gpu.tiles.sources import MatrixSource


class SelectionTile(NamedTuple):
    """Each warp has whole rows of it."""

    rows: int
    columns: int
    warps: int
    stages: int
    resident: int

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * STEP_BYTES

    def local_bytes(self, room: int) -> int:
        return self.stages * self.stage_bytes + self.rows * round_up(room, SHARERS) * WORD


@dataclass(frozen=True)
class SelectionKernel(Kernel):
    instruction: Instruction
    tile: SelectionTile
    along_k: tuple[bool, bool]
    epilogue: Formula
    varies: tuple[tuple[bool, bool], ...]  # whether each of the product's slots does, by row and by column
    most_local_bytes: int

    @property
    def block(self) -> Block:
        """The fields are how far along K `a` and `b` may be read, the shares, and the hop between tiles."""
        return Block(len(self.varies), 4, head=sum(len(kind._fields) for kind in HEAD))

    @property
    def needs(self) -> Needs:
        formulas, threads = (self.epilogue,), self.tile.warps * WARP
        return Needs(threads, self.block.size(formulas), formulas, self.most_local_bytes, self.tile.resident)

    def emit(self, gpu: GpuTarget) -> None:
        _SelectionGroup(self, gpu).run()


class _ScatteredFeed:
    """Fetches the steps of `count` tiles in a row. A stage is named by its number, and not by an offset.

    If all of `a`'s steps fit in the stages, they stay there from the first tile on.
    """

    def __init__(self, group: _SelectionGroup, first: Value, count: Value) -> None:
        self._group, self._count, zero = group, count, constant(0, INT32)
        self._tile, self._step, self._fetched = Variable(first), Variable(zero), Variable(zero)

    def fetch(self, stage: Value) -> None:
        group, step, is_due = self._group, self._step.value, self._fetched.value < self._count
        wanted = is_due & (~group.keeps_a | (self._fetched.value == 0)), is_due
        sources = group.sources(self._tile.value, step)
        self._moves = [*zip(group.panels, group.offsets(stage, step), sources, wanted, strict=True)]
        for panel, offset, source, is_wanted in self._moves:
            with when(is_wanted):
                panel.start(offset, source)

    def land(self, stage: Value) -> None:
        for panel, offset, source, is_wanted in self._moves:
            with when(is_wanted):
                panel.land(offset, source)
        self._step.value = _around(self._step.value + 1, self._group.steps)
        with when(self._step.value == 0):
            self._tile.value = self._group.tile_after(self._tile.value)
            self._fetched.value += 1


def _around(index: Value, number: Value) -> Value:
    return select(index < number, index, index - number)


class _SelectionGroup:
    def __init__(self, kernel: SelectionKernel, gpu: GpuTarget) -> None:
        self._kernel, self._gpu, self._tile, self._instruction = kernel, gpu, kernel.tile, kernel.instruction
        self._arguments = arguments = Arguments(gpu, kernel.block, INT32)
        self._m, self._n, tile = arguments.size(ROWS), arguments.size(COLUMNS), kernel.tile
        *self._ks, self._shares, self._hop = arguments.fields()

        # Neighbouring groups have the same columns, and share them in the cache.
        index, down = divide(cast(gpu.group(), INT32), ceil_div(self._m, tile.rows))
        outer, self._share = divide(index, self._shares)
        self._outer, self._top, self._tiles = outer, down * tile.rows, ceil_div(self._n, tile.columns)
        self._matrices = arguments.locate(outer, [A, B, *loaded_slots(kernel.epilogue)])[0]
        self.panels = panels_of(
            gpu, kernel.instruction, kernel.needs.threads, tile, kernel.along_k, tile.stages
        )
        self.steps = ceil_div(self._ks[0], self.panels[0].depth)
        self.keeps_a = self.steps <= tile.stages

        self._height = tile.rows // tile.warps
        self._warp_top = gpu.thread() // WARP * self._height
        row, self._column = self._instruction.place_of_sums(gpu.thread() % WARP)
        self._rows = [self._warp_top + row + below for below in range(0, self._height, BLOCK_LINES)]
        first = cast(outer, INT64) * cast(self._m, INT64) + cast(self._top, INT64)
        band = Band(first, minimum(self._m - self._top, tile.rows), tile.rows, self._share)
        self._lists = Shortlists(
            gpu, BY_NAME[kernel.epilogue[-1].dtype], band, self._rows, tile.local_bytes(0)
        )

    def run(self) -> None:
        self._lists.clear_lengths()
        with when(self._lists.are_wanted()):
            self._lists.begin()
            self._sweep()
            self._lists.finish(self._kernel.needs.threads)

    def tile_after(self, tile: Value) -> Value:
        return _around(tile + self._hop, self._tiles)

    def sources(self, tile: Value, step: Value) -> Iterator[MatrixSource]:
        left = tile * self._tile.columns
        place = TilePlace(self._arguments, self._outer, self._top, left, self._m, self._n)
        for panel, k in zip(self.panels, self._ks, strict=True):
            yield panel.source(place, self._matrices[panel.slot], step * panel.depth, k - step * panel.depth)

    def offsets(self, stage: Value, step: Value) -> tuple[Value, Value]:
        """The offsets of a step's two panels. All stages of `a` come before those of `b`."""
        a_bytes, b_bytes = self._tile.rows * STEP_BYTES, self._tile.columns * STEP_BYTES
        return select(self.keeps_a, step, stage) * a_bytes, stage * b_bytes

    def _sweep(self) -> None:
        tile, instruction, zero = self._tile, self._instruction, constant(0, INT32)
        each, longer = divide(self._tiles, self._shares)
        count = each + cast(self._share < longer, INT32)
        skipped = each * self._share + minimum(self._share, longer)
        first = cast(cast(skipped, INT64) * cast(self._hop, INT64) % cast(self._tiles, INT64), INT32)
        pipeline = Pipeline(self._gpu, instruction, [_ScatteredFeed(self, first, count)], tile.stages, 1)
        current, (a, b) = Variable(first), self.panels
        pipeline.prime()
        for _ in loop(zero, count):
            sums = zero_sums(instruction, self._height, tile.columns)
            for step in loop(zero, self.steps):
                with pipeline.step() as stage:
                    of_a, of_b = self.offsets(stage, step)
                    factors = a.fragments(of_a, self._warp_top), b.fragments(of_b, zero)
                    multiply(instruction, sums, *factors, STEP_BYTES)
            column = current.value * tile.columns + self._column
            self._lists.offer(self._scores(sums, column), column, self._n)
            current.value = self.tile_after(current.value)

    def _scores(self, sums: BlockRows, first: Value) -> list[list[Value]]:
        """Row by row. Outside the product, the epilogue reads its last row or column."""
        arguments, zero = self._arguments, constant(0, INT32)

        @functools.cache
        def element(slot: int, dtype: DType, down: int | None, index: int | None) -> Value:
            row = zero if down is None else minimum(self._top + self._rows[down], self._m - 1)
            column = zero if index is None else minimum(column_of(first, index), self._n - 1)
            return load_element(arguments.matrix(slot, self._matrices[slot]).at(row, column), dtype)

        def score(down: int, index: int) -> Value:
            def read(slot: int, dtype: DType) -> Value:
                by_row, by_column = self._kernel.varies[slot]
                return element(slot, dtype, down if by_row else None, index if by_column else None)

            total = sums[down][index].value
            return self._lists.order.score(evaluate(self._kernel.epilogue, read, arguments.number, total))

        columns = [
            [score(i, j) for i in range(len(self._rows))] for j in range(self._tile.columns // SHARERS)
        ]
        return [list(row) for row in zip(*columns, strict=True)]
