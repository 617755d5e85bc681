"""The family of matrix instructions: it turns a product and its route into launches."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from numgemm.core.problems import A, B, Problem, Product
from numgemm.gpu.common.arguments import Arguments
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import Lines, Repack
from numgemm.gpu.matrix import routes
from numgemm.gpu.matrix.kernel import MatrixKernel, MatrixTile
from numgemm.gpu.matrix.offers import ProductFamily
from numgemm.gpu.matrix.routes import MatrixRoute
from numgemm.gpu.portable import products
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.schedules import count_tiles


@dataclass(frozen=True)
class MatrixProducts(ProductFamily[MatrixTile]):
    instructions: tuple[Instruction, ...]  # the best first
    sizes: tuple[tuple[MatrixTile, ...], ...]  # a device gets the first tile of each size that fits it

    turns_a: ClassVar[bool] = True  # whether it takes an `a` that runs across K

    def tiles(
        self, instruction: Instruction, limits: DeviceLimits, kind: type[Arguments] = Arguments
    ) -> list[MatrixTile]:
        fitting = [[tile for tile in size if tile.fits(instruction, limits, kind)] for size in self.sizes]
        return [size[0] for size in fitting if size]

    def instruction_for(self, problem: Problem) -> Instruction | None:
        if not isinstance(problem, Product) or problem.a_decode or problem.b_decode or problem.group_sum:
            return None
        types = problem.accumulator, problem.dtypes[A], problem.dtypes[B]
        return next((x for x in self.instructions if x.types == types), None)

    def route(self, problem: Product, limits: DeviceLimits, aligned: Sequence[bool]) -> MatrixRoute | None:
        if not (instruction := self.instruction_for(problem)):
            return None
        tiles = self.tiles(instruction, limits, gathering_of(problem).kind)
        return routes.choose(problem, instruction, tiles, limits, aligned)

    def rows_of(self, choice: MatrixTile) -> int:
        return choice.rows

    def multiply(self, machine: Machine, problem: Product, route: MatrixRoute, a: Lines, b: Lines) -> Launch:
        instruction, (tile, shares, _) = self.instruction_for(problem), route
        assert instruction is not None
        along_k = routes.along_k(a, instruction, tile.rows), routes.along_k(b, instruction, tile.columns)
        kind, words, *_ = gathering_of(problem)
        kernel = MatrixKernel(instruction, tile, along_k, problem.epilogue, len(problem.dtypes), kind)
        loaded, grid = machine.load(kernel), Grid(count_tiles(problem, tile) * shares)

        def into(result: Product, share_stride: int) -> Launch:
            fields = a.readable_k, b.readable_k, routes.share_length(problem, shares), share_stride, *words
            name = f"{machine.device} {self.name} {tile.rows}x{tile.columns}"
            return Launch(name, [kernel.block.command(loaded, grid, fields, result.shape, result.strides)])

        return products.in_shares(machine, problem, shares, into)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if not isinstance(problem, Product) or not (instruction := self.instruction_for(problem)):
            return
        kind = gathering_of(problem).kind
        for tile in self.tiles(instruction, machine.limits, kind):
            of_a, of_b = (routes.orders(instruction, lines) for lines in (tile.rows, tile.columns))
            for orders in itertools.product(of_a if self.turns_a and not problem.gathering else [True], of_b):
                machine.load(
                    MatrixKernel(instruction, tile, orders, problem.epilogue, len(problem.dtypes), kind)
                )
        for factor in self.factors(problem):
            machine.load(Repack.of(factor))
