"""The family of quantised weights: which products it takes, and their launches."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from numgemm.core.dtypes import (
    FLOAT4,
    FLOAT8_E5M2,
    FLOAT8S,
    FLOAT32,
    HALVES,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    NIBBLES,
    UINT4,
    UINT8,
    DType,
)
from numgemm.core.problems import A, B, Problem, Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.packing import LAYOUTS, plain_strides
from numgemm.gpu.common.repack import CONVERSIONS, Lines, Repack
from numgemm.gpu.matrix.offers import ProductFamily
from numgemm.gpu.matrix.weights import routes
from numgemm.gpu.matrix.weights.design import WeightFields, WeightTile
from numgemm.gpu.matrix.weights.kernel import WeightKernel
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.matrix.weights.routes import WeightRoute
from numgemm.gpu.matrix.weights.scaling import FloatScaling, IntegerScaling, Scaling
from numgemm.gpu.matrix.weights.stages import groups_a_piece
from numgemm.gpu.matrix.weights.transport import Transport
from numgemm.gpu.matrix.weights.unpacking import Unpacking
from numgemm.gpu.portable import products
from numgemm.gpu.tiles.schedules import count_tiles

_STORED = NIBBLES | FLOAT8S | {INT8, UINT8}
_LEAST_PIECE, _MOST_PIECE = 16, 128
_MOST_NIBBLE_K = 2**15  # beside 8-bit integers, where 4-bit weights are multiplied as 16 times themselves
_MANY_ROWS = 32  # From here, dividing each sum by 16 costs more than decoding nibbles without that factor.

# Each tile, with its transport and a multiplier for each instruction.
Choices = tuple[tuple[WeightTile, Transport, tuple[Multiplier, ...]], ...]


@dataclass(frozen=True)
class WeightProducts(ProductFamily[WeightKernel]):
    choices: Choices
    for_windows: Choices = ()  # whose threads copy

    def kernels(self, problem: Problem, limits: DeviceLimits) -> Iterator[WeightKernel]:
        if not isinstance(problem, Product):
            return
        target, parts = _parts_of(problem)
        as_byte = UINT8 if problem.dtypes[B] in (UINT4, UINT8) else INT8
        types = (FLOAT32, target, target) if target in HALVES else (INT32, as_byte, target)
        gathering, choices = gathering_of(problem), self.choices
        fixed = _piece(problem), parts, problem.epilogue, len(problem.dtypes), gathering.kind
        if gathering.has_windows:  # which are never copied, and so never converted
            choices = () if _converts(problem) else self.for_windows
        for tile, transport, multipliers in choices:
            multiplier = next((x for x in multipliers if x.types == types), None)
            if not multiplier or not (scaling := _scaling(problem, tile)):
                continue
            if kernel := routes.fitted(WeightKernel(multiplier, transport, tile, scaling, *fixed), limits):
                yield kernel

    def factors(self, problem: Product) -> tuple[Lines, Lines]:
        return Lines.of(problem, [A] if _converts(problem) else [])

    def route(self, problem: Product, limits: DeviceLimits, aligned: Sequence[bool]) -> WeightRoute | None:
        if not (kernels := [*self.kernels(problem, limits)]):
            return None
        factors, can_read = self.factors(problem), kernels[0].transport.can_read
        copies = [x.converts or not (y and can_read(x)) for x, y in zip(factors, aligned, strict=True)]
        if problem.gathering:  # Picked rows are copied in their tiles' order.
            copies[0] = gathering_of(problem).has_picks
        route = routes.choose(problem, kernels, limits, [*itertools.compress(factors, copies)])
        return route._replace(copies=copies) if route else None

    def rows_of(self, choice: WeightKernel) -> int:
        return choice.tile.rows

    def multiply(self, machine: Machine, problem: Product, route: WeightRoute, a: Lines, b: Lines) -> Launch:
        kernel, tile, k = route.choice, route.choice.tile, problem.k
        share = ceil_div(k, route.shares * tile.step) * tile.step
        shares, sizes = ceil_div(k, share), [x.readable_k * x.dtype.itemsize for x in (a, b)]
        cluster, in_scratch = (shares, 1) if kernel.transport.clusters else (1, shares)
        grid = Grid(count_tiles(problem, tile) * shares, cluster)
        ratio = groups_a_piece(problem, kernel.piece)
        name = f"{machine.device} {self.name} {tile.rows}x{tile.columns}"

        def into(result: Product, share_stride: int) -> Launch:
            loaded = machine.load(dataclasses.replace(kernel, epilogue=result.epilogue))
            own = WeightFields(k, sizes[0], sizes[1], shares, share, share_stride, ratio)
            fields = *own, *gathering_of(problem).words
            sides = [(a, kernel.layout.a), (b, kernel.layout.b)]
            command = kernel.transport.command(loaded, grid, kernel.block, fields, result, sides)
            return Launch(name + f", K in {shares} parts" * (cluster > 1), [command])

        return products.in_shares(machine, problem, in_scratch, into)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if not isinstance(problem, Product):
            return
        problem = plain_strides(problem)
        for layout in LAYOUTS:
            for kernel in self.kernels(problem._replace(b_layout=layout), machine.limits):
                machine.load(kernel)
                if not kernel.transport.clusters and not gathering_of(problem).has_picks:
                    # A K of two steps has two shares, which load their own kernels.
                    halves = problem._replace(k=2 * kernel.tile.step)
                    self.launch(machine, halves, WeightRoute(kernel, 2))
                for x in self.factors(problem):
                    machine.load(Repack.of(x))


def _converts(problem: Product) -> bool:
    """Bytes are multiplied as floats only in groups that are shorter than their instruction."""
    if problem.dtypes[A] in (INT8, UINT8):
        return bool(problem.group_sum) and problem.group_size == _LEAST_PIECE
    return problem.dtypes[A] in CONVERSIONS


def _parts_of(problem: Product) -> tuple[DType, int]:
    return CONVERSIONS[problem.dtypes[A]] if _converts(problem) else (problem.dtypes[A], 1)


def _piece(problem: Product) -> int:
    """K has no say, since a plan compiles before it knows K."""
    return math.gcd(problem.group_size, _MOST_PIECE)


def _scaling(problem: Product, tile: WeightTile) -> Scaling | None:
    """How the problem's weights are scaled, or None if this family does not take the problem."""
    a, b, piece = problem.dtypes[A], problem.dtypes[B], _piece(problem)
    if b not in _STORED or problem.a_decode or piece < _LEAST_PIECE:
        return None
    target, parts = _parts_of(problem)
    counts_halves = b == FLOAT4 and a in INTEGERS
    unpacking = Unpacking(b, b in NIBBLES and problem.b_layout is not None, target, counts_halves)
    if problem.group_sum:
        is_whole = piece == problem.group_size and piece * target.itemsize >= 2 * _LEAST_PIECE
        unpacking = unpacking._replace(is_unscaled=target in HALVES or tile.rows >= _MANY_ROWS)
        return IntegerScaling(unpacking, problem.group_sum) if is_whole else None
    if a in (INT8, UINT8):
        is_taken = problem.accumulator == INT32 and b in NIBBLES and problem.k <= _MOST_NIBBLE_K
    else:
        # An infinite weight times a part that is zero would be NaN.
        is_taken = problem.accumulator == FLOAT32 and a != INT16 and not (parts > 1 and b == FLOAT8_E5M2)
    return FloatScaling(unpacking, problem.b_decode, parts > 1) if is_taken else None
