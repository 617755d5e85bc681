"""The family of quantised weights: which products it takes, and their launches."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from numgemm.core.dtypes import (
    FLOAT8_E5M2,
    FLOAT8S,
    FLOAT32,
    HALVES,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    NIBBLES,
    SIGNED,
    UINT8,
    DType,
)
from numgemm.core.formula import identity
from numgemm.core.problems import OUT, A, B, Problem, Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.commands import Grid, Launch, by_alignment
from numgemm.gpu.common.family import Machine, first_launch
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.packing import K_MAJOR
from numgemm.gpu.common.repack import Lines, Repack, after_copies, strides_of
from numgemm.gpu.matrix.weights import routes
from numgemm.gpu.matrix.weights.activations import CONVERSIONS, Conversion, ConvertedLines, parts_of
from numgemm.gpu.matrix.weights.design import WeightFields, WeightTile
from numgemm.gpu.matrix.weights.kernel import WeightKernel
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.matrix.weights.scaling import FloatScaling, IntegerScaling, Scaling
from numgemm.gpu.matrix.weights.stages import RATIO_BITS
from numgemm.gpu.matrix.weights.transport import Described, Transport
from numgemm.gpu.matrix.weights.unpacking import Unpacking
from numgemm.gpu.portable import products
from numgemm.gpu.portable.routes import plain_strides
from numgemm.gpu.tiles.schedules import count_tiles

_STORED = NIBBLES | FLOAT8S | {INT8, UINT8}
_LEAST_PIECE, _MOST_PIECE = 16, 128
_MOST_NIBBLE_K = 2**15  # beside 8-bit integers, where 4-bit weights are multiplied as 16 times themselves


@dataclass(frozen=True)
class WeightProducts:
    name: str
    # Each tile, with its transport and a multiplier for each instruction.
    choices: tuple[tuple[WeightTile, Transport, tuple[Multiplier, ...]], ...]
    most_copied: float = math.inf  # bytes of scratch, for factors whose addresses are aligned

    def kernels(self, problem: Problem, limits: DeviceLimits) -> Iterator[WeightKernel]:
        if not isinstance(problem, Product) or not (scaling := _scaling(problem)):
            return
        target, parts = parts_of(problem.dtypes[A])
        as_byte = INT8 if problem.dtypes[B] in SIGNED else UINT8
        types = (FLOAT32, target, target) if target in HALVES else (INT32, as_byte, target)
        fixed = scaling, _piece(problem), parts, problem.epilogue, len(problem.dtypes)
        for tile, transport, multipliers in self.choices:
            multiplier = next((x for x in multipliers if x.instruction.types == types), None)
            if multiplier and (
                kernel := routes.fitted(WeightKernel(multiplier, transport, tile, *fixed), limits)
            ):
                yield kernel

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Product) or not (kernels := [*self.kernels(problem, machine.limits)]):
            return None
        product = plain_strides(problem)
        factors = dict(zip((A, B), Lines.of(product), strict=True))
        if product.dtypes[A] in CONVERSIONS:
            factors[A] = ConvertedLines.of(product)[0]

        def copied(*aligned: bool) -> dict[int, Lines]:
            return {
                slot: x
                for (slot, x), is_aligned in zip(factors.items(), aligned, strict=True)
                if x.dtype != x.copy_type or not (is_aligned and kernels[0].transport.can_read(x))
            }

        @functools.cache
        def choose(*aligned: bool) -> routes.WeightRoute | None:
            return routes.choose(product, kernels, machine.limits, [*copied(*aligned).values()])

        def arrange(*aligned: bool) -> Launch:
            if not (route := choose(*aligned)):
                return first_launch([products], machine, problem)
            copies = copied(*aligned)
            a, b = (x.copied() if slot in copies else x for slot, x in factors.items())
            launch = self._launch(machine, product, route, a, b)
            with_kernels = {slot: (_copy_kernel(slot, x.dtype), x) for slot, x in copies.items()}
            return after_copies(machine, with_kernels, launch)

        scratch = sum(x.copy_bytes for x in copied(True, True).values())
        return by_alignment(arrange) if scratch <= self.most_copied and choose(True, True) else None

    def _launch(
        self, machine: Machine, problem: Product, route: routes.WeightRoute, a: Lines, b: Lines
    ) -> Launch:
        (kernel, shares), shape = route, (*problem.batch, problem.m, problem.n)
        tile, pieces = kernel.tile, problem.group_size // kernel.piece
        share = ceil_div(problem.k, shares * tile.step) * tile.step
        shares = ceil_div(problem.k, share)
        cluster = shares if kernel.transport.clusters else 1
        fields = WeightFields(
            problem.k,
            a_bytes=a.readable_k * a.dtype.itemsize,
            b_bytes=b.readable_k * b.dtype.itemsize,
            shares=shares,
            share=share,
            share_stride=math.prod(shape) * problem.accumulator.itemsize if shares > cluster else 0,
            groups_a_piece=ceil_div(1 << RATIO_BITS, pieces) if problem.group_size < problem.k else 0,
        )

        def into(result: Product) -> Launch:
            own = dataclasses.replace(kernel, epilogue=result.epilogue)
            loaded, grid = machine.load(own), Grid(count_tiles(problem, tile) * shares, cluster)
            strides = result.strides[OUT], *strides_of(a, b), *problem.strides[B + 1 :]
            name = f"{machine.device} {self.name} {tile.rows}x{tile.columns}" + f", K in {shares} parts" * (
                cluster > 1
            )
            described = Described(loaded, grid, own.block, fields, shape, strides)
            return Launch(name, [own.transport.command(described, (a, b), own.layout[:2])])

        return products.in_shares(machine, problem, shares, into) if shares > cluster else into(problem)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if not isinstance(problem, Product):
            return
        for layout in (None, K_MAJOR):
            for kernel in self.kernels(problem._replace(b_layout=layout), machine.limits):
                machine.load(kernel)
                if not kernel.transport.clusters:
                    machine.load(dataclasses.replace(kernel, epilogue=identity(problem.accumulator)))
                    products.load_adding(machine, problem)
                for slot in (A, B):
                    machine.load(_copy_kernel(slot, problem.dtypes[slot]))


def _copy_kernel(slot: int, dtype: DType) -> Repack:
    return Conversion(dtype) if slot == A and dtype in CONVERSIONS else Repack(dtype)


def _piece(problem: Product) -> int:
    """K has no say, since a plan compiles before it knows K."""
    return math.gcd(problem.group_size, _MOST_PIECE)


def _scaling(problem: Product) -> Scaling | None:
    """None for what this family does not take."""
    a, b, piece = problem.dtypes[A], problem.dtypes[B], _piece(problem)
    if b not in _STORED or problem.a_decode or piece < _LEAST_PIECE:
        return None
    target, parts = parts_of(a)
    unpacking = Unpacking(b, b in NIBBLES and problem.b_layout is not None, target)
    if problem.group_sum:
        is_whole = piece == problem.group_size and piece * target.itemsize >= 2 * _LEAST_PIECE
        return IntegerScaling(unpacking, problem.group_sum) if is_whole else None
    if a in (INT8, UINT8):
        is_taken = problem.accumulator == INT32 and b in NIBBLES & INTEGERS and problem.k <= _MOST_NIBBLE_K
    else:
        # An infinite weight times a part that is zero would be NaN.
        is_taken = problem.accumulator == FLOAT32 and a != INT16 and not (parts > 1 and b == FLOAT8_E5M2)
    return FloatScaling(unpacking, problem.b_decode, parts > 1) if is_taken else None
