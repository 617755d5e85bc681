"""The family of matrix instructions: it turns a product and its route into launches."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import KW_ONLY, dataclass

from numgemm.core.problems import OUT, A, B, Problem, Product
from numgemm.gpu.common.commands import Grid, Launch, by_alignment
from numgemm.gpu.common.family import Machine, first_launch
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import Lines, Repack, after_copies, strides_of
from numgemm.gpu.matrix import routes
from numgemm.gpu.matrix.kernel import MatrixKernel, MatrixTile
from numgemm.gpu.matrix.routes import MatrixRoute
from numgemm.gpu.portable import products
from numgemm.gpu.portable.routes import plain_strides
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.schedules import count_tiles


@dataclass(frozen=True)
class MatrixProducts:
    name: str
    instructions: tuple[Instruction, ...]  # the best first
    sizes: tuple[tuple[MatrixTile, ...], ...]  # a device gets the first tile of each size that fits it
    _: KW_ONLY
    most_copied: float = math.inf  # bytes of scratch, for factors whose addresses are aligned

    def tiles(self, instruction: Instruction, limits: DeviceLimits) -> list[MatrixTile]:
        fitting = [[tile for tile in size if tile.fits(instruction, limits)] for size in self.sizes]
        return [size[0] for size in fitting if size]

    def instruction_for(self, problem: Problem) -> Instruction | None:
        if not isinstance(problem, Product) or problem.a_decode or problem.b_decode or problem.group_sum:
            return None
        types = problem.accumulator, problem.dtypes[A], problem.dtypes[B]
        return next((x for x in self.instructions if x.types == types), None)

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Product) or not (instruction := self.instruction_for(problem)):
            return None
        product, tiles = plain_strides(problem), self.tiles(instruction, machine.limits)

        @functools.cache
        def choose(*aligned: bool) -> MatrixRoute | None:
            return routes.choose(product, instruction, tiles, machine.limits, aligned)

        def arrange(*aligned: bool) -> Launch:
            route = choose(*aligned)
            return (
                self.launch(machine, product, route) if route else first_launch([products], machine, problem)
            )

        if not (usual := choose(True, True)):
            return None
        copied = sum(x.copy_bytes for x in itertools.compress(Lines.of(product), usual.copies))
        return by_alignment(arrange) if copied <= self.most_copied else None

    def launch(self, machine: Machine, problem: Product, route: MatrixRoute) -> Launch:
        """`problem` has plain strides."""
        instruction, (tile, shares, copies) = self.instruction_for(problem), route
        assert instruction is not None
        factors = Lines.of(problem)
        a, b = (x.copied() if is_copied else x for x, is_copied in zip(factors, copies, strict=True))
        along_k = routes.along_k(a, instruction, tile.rows), routes.along_k(b, instruction, tile.columns)
        kernel = MatrixKernel(instruction, tile, along_k, problem.epilogue, len(problem.dtypes))
        loaded, grid = machine.load(kernel), Grid(count_tiles(problem, tile) * shares)
        shape = (*problem.batch, problem.m, problem.n)
        share_stride = math.prod(shape) * problem.accumulator.itemsize if shares > 1 else 0
        fields = a.readable_k, b.readable_k, routes.share_length(problem, shares), share_stride

        def into(result: Product) -> Launch:
            strides = result.strides[OUT], *strides_of(a, b), *problem.strides[B + 1 :]
            name = f"{machine.device} {self.name} {tile.rows}x{tile.columns}"
            return Launch(name, [kernel.block.command(loaded, grid, fields, shape, strides)])

        launch = products.in_shares(machine, problem, shares, into) if shares > 1 else into(problem)
        copied = itertools.compress(zip((A, B), factors, strict=True), copies)
        return after_copies(machine, {slot: (Repack(x.dtype), x) for slot, x in copied}, launch)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if not isinstance(problem, Product) or not (instruction := self.instruction_for(problem)):
            return
        for tile in self.tiles(instruction, machine.limits):
            for a, b in itertools.product(
                *(routes.orders(instruction, x) for x in (tile.rows, tile.columns))
            ):
                machine.load(MatrixKernel(instruction, tile, (a, b), problem.epilogue, len(problem.dtypes)))
        for slot in (A, B):
            machine.load(Repack(problem.dtypes[slot]))
