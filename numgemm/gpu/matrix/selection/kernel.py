"""A group takes some rows through a share of the tiles of columns, and offers the scores to their shortlists.

Most tiles hold nothing that enters, and cost one comparison for each score. The tiles come in a scattered
order, so that this holds for a sorted table too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BY_NAME, INT32, INT64, DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, A, B
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, Strided, divide
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import load_element
from numgemm.gpu.matrix.kernel import Sums, multiply_slice
from numgemm.gpu.matrix.panels import SLICES, STEP_BYTES, Panel
from numgemm.gpu.matrix.selection.shortlists import HEAD, SHARERS, Band, Shortlists, column_of
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, Instruction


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
        """Its fields are how far along K `a` and `b` may be read, the shares, and the hop between tiles."""
        return Block(len(self.varies), 4, head=sum(len(kind._fields) for kind in HEAD))

    @property
    def needs(self) -> Needs:
        formulas, threads = (self.epilogue,), self.tile.warps * WARP
        return Needs(threads, self.block.size(formulas), formulas, self.most_local_bytes, self.tile.resident)

    def emit(self, gpu: GpuTarget) -> None:
        _Group(self, gpu).run()


class _Group:
    def __init__(self, kernel: SelectionKernel, gpu: GpuTarget) -> None:
        self._kernel, self._gpu, self._tile, self._instruction = kernel, gpu, kernel.tile, kernel.instruction
        self._arguments = arguments = Arguments(gpu, kernel.block, INT32)
        self._m, self._n, tile = arguments.size(ROWS), arguments.size(COLUMNS), kernel.tile
        *self._ks, self._shares, self._hop = arguments.fields()

        # Neighbouring groups have the same columns, and share them in the cache.
        index, down = divide(cast(gpu.group(), INT32), ceil_div(self._m, tile.rows))
        outer, self._share = divide(index, self._shares)
        self._top, self._tiles = down * tile.rows, ceil_div(self._n, tile.columns)
        self._matrices = arguments.locate(outer, [A, B, *loaded_slots(kernel.epilogue)])[0]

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

    def _panels(self, left: Value, k: Value) -> list[Panel]:
        tile, panels = self._tile, []
        for slot, axes, first, size, lines, start in (
            (A, (ROWS, COLUMNS), self._top, self._m, tile.rows, 0),
            (B, (COLUMNS, ROWS), left, self._n, tile.columns, tile.stages * tile.rows * STEP_BYTES),
        ):
            whole = Strided(self._matrices[slot], *(self._arguments.stride(slot, axis) for axis in axes))
            panel = Panel(
                self._gpu, self._instruction, self._instruction.types[slot],
                whole._replace(address=whole.at(first, k)), (size - first, self._ks[slot - A] - k),
                along_k=self._kernel.along_k[slot - A], lines=lines, threads=tile.warps * WARP, start=start,
                slot=slot,
            )  # fmt: skip
            panels.append(panel)
        return panels

    def _sweep(self) -> None:
        """Steps of K pass through a ring of stages, from tile to tile. If all of `a`'s fit, they stay."""
        tile, instruction, zero = self._tile, self._instruction, constant(0, INT32)
        depth = STEP_BYTES // instruction.types[A].itemsize
        steps = ceil_div(self._ks[0], depth)
        stays = steps <= tile.stages
        each, longer = divide(self._tiles, self._shares)
        count = each + cast(self._share < longer, INT32)
        skipped = each * self._share + minimum(self._share, longer)
        first = cast(cast(skipped, INT64) * cast(self._hop, INT64) % cast(self._tiles, INT64), INT32)

        def following(index: Value, hop: Any, number: Any) -> Value:
            return select(index + hop < number, index + hop, index + hop - number)

        def stages(ring: Value, step: Value) -> tuple[Value, Value]:
            return select(stays, step, ring) * (tile.rows * STEP_BYTES), ring * (tile.columns * STEP_BYTES)

        coming, coming_step, fetched = Variable(first), Variable(zero), Variable(zero)
        written, read, current = Variable(zero), Variable(zero), Variable(first)

        def fetch_during(work: Callable[[list[Panel]], None]) -> None:
            panels = self._panels(coming.value * tile.columns, coming_step.value * depth)
            is_due = fetched.value < count
            wanted = is_due & (~stays | (fetched.value == 0)), is_due
            moves = list(zip(panels, stages(written.value, coming_step.value), wanted, strict=True))
            for panel, stage, is_wanted in moves:
                with when(is_wanted):
                    panel.gather(stage)
                    panel.fetch(stage)
            work(panels)
            for panel, stage, is_wanted in moves:
                with when(is_wanted):
                    panel.end_step(stage)
            written.value = following(written.value, 1, tile.stages)
            coming_step.value = following(coming_step.value, 1, steps)
            with when(coming_step.value == 0):
                coming.value = following(coming.value, self._hop, self._tiles)
                fetched.value += 1

        def wait() -> None:
            if instruction.copies_ahead:
                instruction.await_copies(tile.stages - 2)

        for _ in loop(zero, tile.stages - 1):
            wait()
            fetch_during(lambda _: None)
        for _ in loop(zero, count):
            blocks = itertools.product(range(len(self._rows)), range(tile.columns // BLOCK_LINES))
            sums = {x: [Variable(constant(0, instruction.types[OUT])) for _ in range(2)] for x in blocks}
            for step in loop(zero, steps):
                wait()
                self._gpu.barrier()
                fetch_during(functools.partial(self._multiply, sums, stages(read.value, step)))
                read.value = following(read.value, 1, tile.stages)
            column = current.value * tile.columns + self._column
            self._lists.offer(self._scores(sums, column), column, self._n)
            current.value = following(current.value, self._hop, self._tiles)

    def _multiply(self, sums: Sums, stages: Sequence[Value], panels: list[Panel]) -> None:
        for slice_ in range(SLICES):
            a = panels[0].blocks(stages[0], self._warp_top, self._height, slice_, True)
            b = panels[1].blocks(stages[1], constant(0, INT32), self._tile.columns, slice_, False)
            multiply_slice(self._instruction, sums, a, b)

    def _scores(self, sums: Sums, first: Value) -> list[list[Value]]:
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

            total = sums[down, index // 2][index % 2].value
            return self._lists.order.score(evaluate(self._kernel.epilogue, read, arguments.number, total))

        columns = [
            [score(i, j) for i in range(len(self._rows))] for j in range(self._tile.columns // SHARERS)
        ]
        return [list(row) for row in zip(*columns, strict=True)]
