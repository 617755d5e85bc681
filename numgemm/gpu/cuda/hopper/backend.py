"""The family of Hopper's tensor cores: it turns a product and its route into launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.core.dtypes import FLOAT32
from numgemm.core.problems import OUT, A, B, Problem, Product
from numgemm.core.sizes import least
from numgemm.gpu.common.commands import Command, Grid, Launch, Place, by_alignment, command
from numgemm.gpu.common.family import Machine, first_launch
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.common.repack import after_copies
from numgemm.gpu.cuda.hopper import groups, parameters, ranges, routes
from numgemm.gpu.cuda.hopper.consumer import variants
from numgemm.gpu.cuda.hopper.kernel import TensorCoreProduct
from numgemm.gpu.cuda.hopper.matrices import Matrix, Tensor, factors, transposed, transposed_slots
from numgemm.gpu.cuda.hopper.ptx import Wgmma
from numgemm.gpu.cuda.hopper.repack import HopperRepack, Split, splitting_both
from numgemm.gpu.cuda.hopper.routes import HopperRoute
from numgemm.gpu.cuda.hopper.tiles import BOX, HopperTile, parts, tiles_for
from numgemm.gpu.cuda.tables import resident_clusters
from numgemm.gpu.cuda.toolchain.driver import Device
from numgemm.gpu.portable import products
from numgemm.gpu.tiles.picks import after_sorting


@dataclass(frozen=True)
class TensorCores:
    gpu: Device

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Product):
            return None
        problem = groups.joined(plain_strides(problem))
        route = routes.choose(problem, machine.limits)
        if route is None:
            return None
        if problem.dtypes[A] == FLOAT32:
            return _in_three_parts(machine, self.gpu, problem, route)
        return by_alignment(functools.partial(_launch, machine, self.gpu, problem, route))

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if isinstance(problem, Product) and routes.has_kernel(problem):
            for width in (0, *groups.widths(problem)):
                for tile in tiles_for(problem.dtypes[A], bool(problem.gathering), width):
                    machine.load(kernel_for(problem, tile))
                    if routes.can_share(problem, tile):
                        machine.load(kernel_for(products.of_one_share(problem), tile))
                        products.adding_up(machine, problem, 2)
            if problem.dtypes[A] == FLOAT32:
                machine.load(ranges.Sample())
                machine.load(Split())
                products.prepare_all(ranges.Standby(machine), problem)
            else:
                for factor in factors(problem):
                    machine.load(HopperRepack.of(factor))


def kernel_for(problem: Product, tile: HopperTile) -> TensorCoreProduct:
    a, b = sorted((problem.dtypes[A], problem.dtypes[B]), key=str)
    slots, kind = len(problem.dtypes), gathering_of(problem).kind
    return TensorCoreProduct(tile, (a, b), problem.dtypes[OUT], problem.epilogue, slots, kind)


def _product(
    machine: Machine,
    gpu: Device,
    problem: Product,
    route: HopperRoute,
    aligned: Sequence[bool],
    share_stride: int = 0,
) -> tuple[Command, dict[int, Matrix]]:
    """The main command, and by their slots the factors that it must be given copies of."""
    order = transposed_slots(problem) if route.transposes else list(range(len(problem.dtypes)))
    problem = transposed(problem) if route.transposes else problem
    copied: dict[int, Matrix] = {}
    tensors: dict[int, Tensor] = {}  # by the kernel's slots
    for slot, matrix in zip((A, B), factors(problem), strict=True):
        if slot == A and (route.gathers or route.tile.finds_rows):
            continue
        tensor = matrix.in_place() if aligned[order[slot] - A] else None
        if tensor is None:
            copied[order[slot]] = matrix
        tensors[slot] = (tensor or matrix.of_copy())._replace(depth=route.tile.joined or BOX)
    maps = [tensor.map(Place(order[slot]), tensor.box) for slot, tensor in tensors.items()]

    kernel, cluster = kernel_for(problem, route.tile), route.pair * route.splits
    room = (
        resident_clusters(gpu, kernel, route.pair)
        if route.pair > 1
        else machine.limits.units * route.residents
    )
    sizes = _sizes(problem, route, kernel, tensors, room)._replace(share_stride=share_stride)
    fixed = parameters.fixed_part(
        problem, sizes, [tensors.get(slot, tensors[B]).batch_steps for slot in (A, B)]
    )
    grid = Grid(
        sizes.clusters * cluster * route.shares,
        cluster,
        route.tile.shared_bytes(problem.dtypes[A], sizes.stages),
    )
    places = map(Place, order)
    return command(
        machine.load(kernel), grid, maps[0], maps[-1], *places, *parameters.MAP_ADDRESSES, fixed
    ), copied


def _launch(machine: Machine, gpu: Device, problem: Product, route: HopperRoute, *aligned: bool) -> Launch:
    copied: dict[int, Matrix] = {}

    def into(result: Product, share_stride: int) -> Launch:
        product, factors = _product(machine, gpu, result, route, aligned, share_stride)
        copied.update(factors)
        return Launch(_name(machine, route), [product])

    launch = products.in_shares(machine, problem, route.shares, into)
    return after_sorting(
        machine, problem, route.tile.rows, after_copies(machine, copied, launch, HopperRepack)
    )


def _in_three_parts(machine: Machine, gpu: Device, problem: Product, route: HopperRoute) -> Launch:
    """The product for the tensor cores, and again for the portable kernels: see `ranges`."""
    product, copied = _product(machine, gpu, problem, route, (False, False))
    standby = first_launch([products], ranges.Standby(machine), problem)
    record = standby.spare
    copies = {A: record + ranges.RECORD_BYTES, B: record + (ranges.RECORD_BYTES + copied[A].copy_bytes)}
    before = ranges.sampling(machine, problem), splitting_both(machine, copied, copies)
    return Launch(
        f"{_name(machine, route)}, a and b split in three",
        [ranges.with_record(x, record) for x in (*before, product.using(copies), *standby.commands)],
        copies[B].offset + copied[B].copy_bytes,
    )


def _name(machine: Machine, route: HopperRoute) -> str:
    return f"{machine.device} sm_90a wgmma {route}"


def _sizes(
    problem: Product, route: HopperRoute, kernel: TensorCoreProduct, tensors: dict[int, Tensor], room: int
) -> parameters.Sizes[int]:
    """`room` is the number of clusters that can be resident."""
    tile, dtype, tiles = route.tile, problem.dtypes[A], route.tiles(problem)
    boxes = {A: tile.rows // BOX, B: tile.columns // BOX}
    orders = A not in tensors or tensors[A].k_major, tensors[B].k_major
    variant = Wgmma(dtype, problem.dtypes[B], *orders, route.gathers)
    return parameters.Sizes(
        problem.m, problem.n, problem.k, tiles, *route.grid(problem),
        clusters=tiles if route.splits * route.shares > 1 else least(tiles, room),
        pair=route.pair,
        splits=route.splits,
        shares=route.shares,
        share_stride=0,
        stages=tile.stages(dtype, route.residents),
        stage_bytes=parts(dtype) * sum(boxes[s] * math.prod(x.box) * x.itemsize for s, x in tensors.items()),
        a_k_major=orders[0],
        b_k_major=orders[1],
        gathers=route.gathers,
        variant=variants(tile, *kernel.factors).index(variant),
    )  # fmt: skip
