"""The family of matrix instructions: which products it takes, and with which tile."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from numgemm.core.problems import A, B, Launch, Problem, Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import KernelLaunch
from numgemm.gpu.common.family import Grid, Machine
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.matrix.instructions import Instruction
from numgemm.gpu.matrix.kernel import MatrixKernel, MatrixTile
from numgemm.gpu.portable import routes

# A device gets the first of these that fits its local memory, and the small one.
LARGE = (MatrixTile(128, 256, 2, 4, stages=3), MatrixTile(128, 128, 2, 4, stages=3))
SMALL = MatrixTile(64, 64, 2, 2, stages=3, resident=2)

# Estimates: neither has been fitted.
_SMALL_COST = 1.6  # for each sum, against a large tile
_MOST_SHARES = 16  # where the portable kernels would split K further, this one leaves the device idle

_MOST = 2**30  # sizes and indices are int32


def tiles(instruction: Instruction, limits: DeviceLimits) -> list[MatrixTile]:
    """A step that comes through registers has arrived before the next starts, so two stages do."""
    every = [x if instruction.copies_ahead else x._replace(stages=2) for x in (*LARGE, SMALL)]
    fitting = [tile for tile in every if tile.local_bytes <= limits.local_bytes]
    return fitting[:-1][:1] + fitting[-1:]


def _count(problem: Product, tile: MatrixTile) -> int:
    return math.prod(problem.batch) * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns)


def choose(problem: Product, instruction: Instruction, limits: DeviceLimits) -> MatrixTile | None:
    """None for the portable kernels."""
    if not problem.k or max(problem.m, problem.n, problem.k, _count(problem, SMALL)) > _MOST:
        return None
    shape, shares = routes.choose(problem, limits)
    if isinstance(shape, routes.Patch) or shares > _MOST_SHARES:
        return None

    def cost(tile: MatrixTile) -> float:
        busiest = ceil_div(_count(problem, tile), limits.units) * tile.rows * tile.columns
        return busiest * (_SMALL_COST if tile.rows == SMALL.rows else 1)

    return min(tiles(instruction, limits), key=cost, default=None)


def _orders(instruction: Instruction) -> list[bool]:
    """Blocks can be transposed on their way to registers only if their elements have 16 bits."""
    return [True, False] if instruction.types[A].itemsize == 2 else [True]


@dataclass(frozen=True)
class MatrixProducts:
    name: str
    instructions: tuple[Instruction, ...]  # the best first

    def _instruction(self, problem: Product) -> Instruction | None:
        if problem.a_decode or problem.b_decode or problem.group_sum:
            return None
        types = problem.accumulator, problem.dtypes[A], problem.dtypes[B]
        return next((x for x in self.instructions if x.types == types), None)

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Product) or not (instruction := self._instruction(problem)):
            return None
        problem = routes.plain_strides(problem)
        if not (tile := choose(problem, instruction, machine.limits)):
            return None
        a, b = (routes.order(problem, x, 1).along_k or False not in _orders(instruction) for x in (A, B))
        kernel = MatrixKernel(instruction, tile, (a, b), problem.epilogue, len(problem.dtypes))
        fixed = kernel.block.encode([problem.k], (*problem.batch, problem.m, problem.n), problem.strides)
        name = f"{machine.device} {self.name} {tile.rows}x{tile.columns}"
        return KernelLaunch(name, machine.starter(kernel, Grid(_count(problem, tile))), kernel.block, fixed)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if isinstance(problem, Product) and (instruction := self._instruction(problem)):
            orders = _orders(instruction)
            for tile, a, b in itertools.product(tiles(instruction, machine.limits), orders, orders):
                machine.load(MatrixKernel(instruction, tile, (a, b), problem.epilogue, len(problem.dtypes)))
