"""The family that selects on matrix instructions: it turns a selection and its route into launches."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from numgemm.core.formula import loaded_slots
from numgemm.core.problems import OUT, A, Problem, Product, Selection
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.commands import Grid, Launch, command, slots
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.routes import along_k
from numgemm.gpu.matrix.selection import routes
from numgemm.gpu.matrix.selection.kernel import SelectionKernel, SelectionTile
from numgemm.gpu.matrix.selection.routes import SelectionRoute
from numgemm.gpu.portable.merging import Merges, Scratch
from numgemm.gpu.portable.ranking import Lists, Progress
from numgemm.gpu.portable.shortlisting import scattering_hop
from numgemm.gpu.tiles.instructions import WORDS, Instruction

_NO_LISTS = Lists(0, 0, 0, 0, 0)


@dataclass(frozen=True)
class MatrixSelections:
    products: MatrixProducts
    has_quicker_products: bool = False  # whether the next family's blocks run on quicker instructions

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Selection) or problem.product.dtypes[OUT].itemsize > 4:
            return None
        product = plain_strides(problem.product)
        instruction = self.products.instruction_for(product)
        if not instruction or instruction.spreads[A] != WORDS or instruction.sums_coarsely:
            return None
        if self.has_quicker_products and routes.is_mostly_product(problem):
            return None
        if not (route := routes.choose(problem, instruction, machine.limits)):
            return None
        kernel = _kernel(product, instruction, route.tile, machine.limits.local_bytes)
        return _passes(machine, self.products.name, problem._replace(product=product), route, kernel)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        """A plan never holds a selection, so nothing is compiled ahead."""


def _kernel(
    product: Product, instruction: Instruction, tile: SelectionTile, local_bytes: int
) -> SelectionKernel:
    a, b = map(along_k, Lines.of(product), [instruction] * 2, (tile.rows, tile.columns))
    loaded = loaded_slots(product.epilogue)
    varies = [
        (slot in loaded and x[-2] != 0, slot in loaded and x[-1] != 0)
        for slot, x in enumerate(product.strides)
    ]
    return SelectionKernel(instruction, tile, (a, b), product.epilogue, tuple(varies), local_bytes)


def _passes(
    machine: Machine, name: str, problem: Selection, route: SelectionRoute, kernel: SelectionKernel
) -> Launch:
    """With one share, its lists are the result. The lists of several shares are merged in scratch."""
    (product, kept, largest), (tile, shares, room) = problem, route
    tiles, shape = ceil_div(product.n, tile.columns), product.shape
    fields = *(x.readable_k for x in Lines.of(product)), shares, scattering_hop(tiles)
    *places, columns = slots(len(product.dtypes) + 1)
    fixed = kernel.block.encode(fields, shape, product.strides)
    scratch = Scratch(math.prod(shape[:-1]), product.dtypes[OUT])
    spare = scratch.lists(1, kept if room < kept else 0)
    passes = [*itertools.pairwise(sorted({0, room, kept}))]
    targets = spare, Lists(places[OUT], columns, spare.lengths, 1, kept)
    commands, earlier, progress = [], _NO_LISTS, Progress(spare.values, spare.columns, 0, kept, largest)
    for (done, held), target in zip(passes, targets[-len(passes) :], strict=True):
        grid = Grid(routes.bands(problem, tile) * shares, local_bytes=tile.local_bytes(held))
        levels = scratch.levels(shares, held - done, kept) if shares > 1 else []
        lists = [*levels, target]
        commands.append(command(machine.load(kernel), grid, *lists[0], *earlier, *progress, *places, fixed))
        commands += Merges(machine, scratch, levels, kept if done else 0).commands(progress, lists)
        earlier, progress = lists[0], progress._replace(length=kept)
    name = f"{machine.device} {name} {tile.rows}x{tile.columns}, lists of {room}"
    return Launch(name, commands, scratch.size if shares > 1 else 0)
