"""The family of Hopper's tensor cores: it turns a product and its route into launches."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numgemm.core.dtypes import FLOAT32, UINT8
from numgemm.core.problems import OUT, A, B, Launch, Problem, Product
from numgemm.gpu.common.family import Grid, Machine, first_launch
from numgemm.gpu.common.repack import Copier
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.cuda.hopper import parameters, ranges, routes
from numgemm.gpu.cuda.hopper.consumer import Variant, variants
from numgemm.gpu.cuda.hopper.kernel import TensorCoreProduct
from numgemm.gpu.cuda.hopper.matrices import Matrix, Tensor, factors, transposed, transposed_slots
from numgemm.gpu.cuda.hopper.repack import HopperRepack, Split, Splitter
from numgemm.gpu.cuda.hopper.routes import HopperRoute
from numgemm.gpu.cuda.hopper.tensor_maps import CALLS_KEPT, encoder
from numgemm.gpu.cuda.hopper.tiles import BOX, HopperTile, parts, tiles_for
from numgemm.gpu.cuda.launcher import resident_clusters
from numgemm.gpu.cuda.toolchain.driver import Device
from numgemm.gpu.portable import products
from numgemm.gpu.portable.routes import plain_strides

_address = operator.attrgetter("address")


@dataclass(frozen=True)
class TensorCores:
    gpu: Device
    most_copied: float = math.inf  # bytes of scratch, for factors whose addresses are aligned

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Product):
            return None
        problem = plain_strides(problem)
        route = routes.choose(problem, machine.limits.units)
        if (
            route is None
            or sum(x.copy_bytes for x in factors(problem) if not x.in_place()) > self.most_copied
        ):
            return None
        launch = _Float32Launch if problem.dtypes[A] == FLOAT32 else TensorCoreLaunch
        return launch(machine, self.gpu, problem, route)

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if isinstance(problem, Product) and routes.has_kernel(problem):
            for tile in tiles_for(problem.dtypes[A]):
                machine.load(kernel_for(problem, tile))
            if problem.dtypes[A] == FLOAT32:
                machine.load(ranges.Sample())
                machine.load(Split())
                products.prepare_all(ranges.Standby(machine), problem)
            else:
                for slot in (A, B):
                    machine.load(HopperRepack(problem.dtypes[slot]))


def kernel_for(problem: Product, tile: HopperTile) -> TensorCoreProduct:
    a, b = sorted((problem.dtypes[A], problem.dtypes[B]), key=str)
    return TensorCoreProduct(tile, (a, b), problem.dtypes[OUT], problem.epilogue, len(problem.dtypes))


class _Arrangement:
    """A route, for one answer to which of the factors' addresses are aligned."""

    def __init__(
        self, machine: Machine, gpu: Device, problem: Product, route: HopperRoute, *aligned: bool
    ) -> None:
        self._order = transposed_slots(problem) if route.transposes else list(range(len(problem.dtypes)))
        problem = transposed(problem) if route.transposes else problem
        self._machine = machine
        self.copied: dict[int, Matrix] = {}  # by the caller's slot
        tensors: dict[int, Tensor] = {}  # by the kernel's
        for slot, matrix in zip((A, B), factors(problem), strict=True):
            if slot == A and route.gathers:
                continue
            tensor = matrix.in_place() if aligned[self._order[slot] - A] else None
            if tensor is None:
                self.copied[self._order[slot]] = matrix
            tensors[slot] = tensor or matrix.of_copy()
        self._encoders = {slot: encoder(gpu, tensor, tensor.box) for slot, tensor in tensors.items()}

        kernel, cluster = kernel_for(problem, route.tile), route.pair * route.splits
        room = (
            resident_clusters(gpu, kernel, route.pair)
            if route.pair > 1
            else machine.limits.units * route.residents
        )
        sizes = _sizes(problem, route, kernel, tensors, room)
        steps = [tensors.get(slot, tensors[B]).batch_steps for slot in (A, B)]
        self._fixed = parameters.fixed_part(problem, sizes, steps)
        self._pack = parameters.block_for(kernel.slots).pack_addresses
        shared_bytes = route.tile.shared_bytes(problem.dtypes[A], sizes.stages)
        grid = Grid(sizes.clusters * cluster, cluster, shared_bytes)
        is_split = problem.dtypes[A] == FLOAT32
        self.start = (
            ranges.recorded_starter(machine, kernel, grid) if is_split else machine.starter(kernel, grid)
        )

    def block(self, addresses: Sequence[int], copies: dict[int, int], numbers: bytes) -> bytes:
        ordered = [addresses[slot] for slot in self._order]
        maps = [encode(copies.get(self._order[s], ordered[s])) for s, encode in self._encoders.items()]
        packed = self._pack(*ordered, *parameters.MAP_ADDRESSES)
        return b"".join((maps[0], maps[-1], packed, self._fixed, numbers))

    @functools.cached_property
    def _copiers(self) -> dict[int, Copier]:
        return {slot: Copier(self._machine, HopperRepack(x.dtype), x) for slot, x in self.copied.items()}

    def copy_and_start(self, addresses: Sequence[int], numbers: bytes) -> None:
        # The copies live until the product is in the stream.
        made = {slot: copier(addresses[slot]) for slot, copier in self._copiers.items()}
        self.start(self.block(addresses, {slot: copy.address for slot, copy in made.items()}, numbers))


class TensorCoreLaunch:
    def __init__(self, machine: Machine, gpu: Device, problem: Product, route: HopperRoute) -> None:
        arrange = functools.cache(functools.partial(_Arrangement, machine, gpu, problem, route))

        @functools.lru_cache(CALLS_KEPT)
        def bind(numbers: bytes, *addresses: int) -> Callable[[], None]:
            arranged = arrange(addresses[A] % VECTOR_BYTES == 0, addresses[B] % VECTOR_BYTES == 0)
            if arranged.copied:
                return functools.partial(arranged.copy_and_start, addresses, numbers)
            return functools.partial(arranged.start, arranged.block(addresses, {}, numbers))

        self._bind = bind
        copied = " and ".join("a" if slot == A else "b" for slot in sorted(arrange(True, True).copied))
        self.implementation = _name(machine, route) + (f", {copied} repacked" if copied else "")

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        self._bind(numbers, *map(_address, arrays))()


class _Float32Launch:
    """Launches the product for the tensor cores and for the portable kernels: see `ranges`.

    The host's time bounds a product of middling size, so one allocation holds the record and both copies.
    """

    def __init__(self, machine: Machine, gpu: Device, problem: Product, route: HopperRoute) -> None:
        self._product = _Arrangement(machine, gpu, problem, route, False, False)
        a, b = self._product.copied[A], self._product.copied[B]
        self._sample, self._split = ranges.Sampler(machine, problem), Splitter(machine, a, b)
        self._standby = first_launch([products], ranges.Standby(machine), problem)
        self._b_offset = ranges.RECORD_BYTES + a.copy_bytes
        self._allocate = functools.partial(machine.empty, (self._b_offset + b.copy_bytes,), UINT8)
        self.implementation = f"{_name(machine, route)}, a and b split in three"

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        scratch, addresses = self._allocate(), [*map(_address, arrays)]
        record = struct.pack("=Q", scratch.address)
        copies = {A: scratch.address + ranges.RECORD_BYTES, B: scratch.address + self._b_offset}
        self._sample(addresses[A], addresses[B], record)
        self._split(copies, addresses, record)
        self._product.start(self._product.block(addresses, copies, numbers + record))
        self._standby(arrays, numbers + record)


def _name(machine: Machine, route: HopperRoute) -> str:
    return f"{machine.device} sm_90a wgmma {route}"


def _sizes(
    problem: Product, route: HopperRoute, kernel: TensorCoreProduct, tensors: dict[int, Tensor], room: int
) -> parameters.Sizes[int]:
    """`room` is the number of clusters that can be resident."""
    tile, dtype, tiles = route.tile, problem.dtypes[A], route.tiles(problem)
    boxes = {A: tile.rows // BOX, B: tile.columns // BOX}
    orders = route.gathers or tensors[A].k_major, tensors[B].k_major
    variant = Variant(dtype, problem.dtypes[B], *orders, route.gathers)
    return parameters.Sizes(
        problem.m, problem.n, problem.k, tiles, *route.grid(problem),
        clusters=tiles if route.splits > 1 else min(tiles, room),
        pair=route.pair,
        splits=route.splits,
        stages=tile.stages(dtype, route.residents),
        stage_bytes=parts(dtype) * sum(boxes[s] * math.prod(x.box) * x.itemsize for s, x in tensors.items()),
        a_k_major=orders[0],
        b_k_major=orders[1],
        gathers=route.gathers,
        variant=variants(tile, *kernel.factors).index(variant),
    )  # fmt: skip
