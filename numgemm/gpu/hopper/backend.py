"""Turns a product and its route into launches. The CUDA site asks here first on compute capability 9.0."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numgemm.dtypes import FLOAT32
from numgemm.gpu.hopper import parameters, repack, routes
from numgemm.gpu.hopper.consumer import Variant, variants
from numgemm.gpu.hopper.kernel import TensorCoreProduct
from numgemm.gpu.hopper.launching import CALLS_KEPT, Starter, as_parameter, encoder, resident_pairs
from numgemm.gpu.hopper.matrices import Matrix, Tensor, factors, transposed, transposed_slots
from numgemm.gpu.hopper.routes import Route
from numgemm.gpu.hopper.tiles import BOX, VECTOR_BYTES, Tile, part_type, parts, tiles_for
from numgemm.gpu.routes import plain_strides
from numgemm.problems import OUT, A, B, Launch, Product

if TYPE_CHECKING:
    from numgemm.gpu.cuda.sites import CudaSite

_address = operator.attrgetter("address")


def prepare(site: CudaSite, problem: Product) -> Launch | None:
    """None leaves the product to the portable kernels."""
    problem = plain_strides(problem)
    route = routes.choose(problem, site.limits.units)
    return None if route is None else TensorCoreLaunch(site, problem, route)


def prepare_all(site: CudaSite, problem: Product) -> None:
    if routes.has_kernel(problem):
        for tile in tiles_for(problem.dtypes[A]):
            site.gpu.function(kernel_for(problem, tile))
        for slot in (A, B):
            site.gpu.function(repack.Repack(problem.dtypes[slot]))


def kernel_for(problem: Product, tile: Tile) -> TensorCoreProduct:
    a, b = sorted((problem.dtypes[A], problem.dtypes[B]), key=str)
    return TensorCoreProduct(tile, (a, b), problem.dtypes[OUT], problem.epilogue, len(problem.dtypes))


class _Copier:
    """Makes the copy of a factor that TMA reads in its place."""

    def __init__(self, site: CudaSite, matrix: Matrix) -> None:
        blocks, self._described = repack.describe(matrix)
        self._start = Starter(site, repack.Repack(matrix.dtype), blocks)
        self._allocate = functools.partial(site.allocate, matrix.copy_shape, part_type(matrix.dtype))

    def __call__(self, source: int) -> tuple[int, Any]:
        """The copy's address and owner."""
        address, owner = self._allocate()
        self._start(as_parameter(struct.pack("=2Q", address, source) + self._described))
        return address, owner


class _Arrangement:
    """A route, for one answer to which of the factors' addresses are aligned."""

    def __init__(self, site: CudaSite, problem: Product, route: Route, *aligned: bool) -> None:
        self._order = transposed_slots(problem) if route.transposes else list(range(len(problem.dtypes)))
        problem = transposed(problem) if route.transposes else problem
        self.copiers: dict[int, _Copier] = {}  # by the caller's slot
        tensors: dict[int, Tensor] = {}  # by the kernel's
        for slot, matrix in zip((A, B), factors(problem), strict=True):
            if slot == A and route.gathers:
                continue
            tensor = matrix.in_place() if aligned[self._order[slot] - A] else None
            if tensor is None:
                self.copiers[self._order[slot]] = _Copier(site, matrix)
            tensors[slot] = tensor or matrix.of_copy()
        self._encoders = {slot: encoder(site.gpu, tensor) for slot, tensor in tensors.items()}

        kernel, cluster = kernel_for(problem, route.tile), route.pair * route.splits
        room = resident_pairs(site.gpu, kernel) if route.pair > 1 else site.limits.units * route.residents
        sizes = _sizes(problem, route, kernel, tensors, room)
        steps = [tensors.get(slot, tensors[B]).batch_steps for slot in (A, B)]
        self._fixed = parameters.fixed_part(sizes, problem.batch, problem.strides, steps)
        shared_bytes = route.tile.shared_bytes(problem.dtypes[A], sizes.stages)
        self.start = Starter(site, kernel, sizes.clusters * cluster, cluster, shared_bytes)

    def block(self, addresses: Sequence[int], copies: dict[int, int], numbers: bytes) -> Any:
        ordered = [addresses[slot] for slot in self._order]
        maps = [encode(copies.get(self._order[s], ordered[s])) for s, encode in self._encoders.items()]
        packed = struct.pack(f"={len(ordered)}Q", *ordered)
        return as_parameter(b"".join((maps[0], maps[-1], self._fixed, packed, numbers)))

    def copy_and_start(self, addresses: Sequence[int], numbers: bytes) -> None:
        # The owners live until the product is in the stream.
        made = {slot: copier(addresses[slot]) for slot, copier in self.copiers.items()}
        self.start(self.block(addresses, {slot: address for slot, (address, _) in made.items()}, numbers))


class TensorCoreLaunch:
    def __init__(self, site: CudaSite, problem: Product, route: Route) -> None:
        arrange = functools.cache(functools.partial(_Arrangement, site, problem, route))

        @functools.lru_cache(CALLS_KEPT)
        def bind(numbers: bytes, *addresses: int) -> Callable[[], None]:
            arranged = arrange(addresses[A] % VECTOR_BYTES == 0, addresses[B] % VECTOR_BYTES == 0)
            if arranged.copiers:
                return functools.partial(arranged.copy_and_start, addresses, numbers)
            return functools.partial(arranged.start, arranged.block(addresses, {}, numbers))

        self._bind = bind
        copied = " and ".join("a" if slot == A else "b" for slot in sorted(arrange(True, True).copiers))
        how = "split in three" if problem.dtypes[A] == FLOAT32 else "repacked"
        self.implementation = f"{site.device} sm_90a wgmma {route}" + (f", {copied} {how}" if copied else "")

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        self._bind(numbers, *map(_address, arrays))()


def _sizes(
    problem: Product, route: Route, kernel: TensorCoreProduct, tensors: dict[int, Tensor], room: int
) -> parameters.Sizes[int]:
    """`room` is the number of clusters that can be resident."""
    tile, dtype, tiles = route.tile, problem.dtypes[A], route.tiles(problem)
    boxes = {A: tile.rows // BOX, B: tile.columns // BOX}
    orders = route.gathers or tensors[A].k_major, tensors[B].k_major
    variant = Variant(dtype, problem.dtypes[B], *orders, route.gathers)
    return parameters.Sizes(
        problem.m, problem.n, problem.k, len(problem.batch), tiles, *route.grid(problem),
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
