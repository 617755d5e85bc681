"""Turns a product and its route into launches. The CUDA site asks here first on compute capability 9.0."""

from __future__ import annotations

import functools
import math
import struct
from typing import TYPE_CHECKING, Any

from numgemm.dtypes import FLOAT32
from numgemm.formula import loaded_slots
from numgemm.gpu.hopper import parameters, repack, routes
from numgemm.gpu.hopper.kernel import TensorCoreProduct, Variant
from numgemm.gpu.hopper.launching import Encoder, Starter, resident_pairs
from numgemm.gpu.hopper.matrices import Matrix, Tensor, factors, transposed
from numgemm.gpu.hopper.routes import Route
from numgemm.gpu.hopper.tiles import BOX, VECTOR_BYTES, Tile, part_type, parts, tiles_for
from numgemm.gpu.routes import plain_strides
from numgemm.problems import OUT, A, B, Launch, Product

if TYPE_CHECKING:
    from numgemm.gpu.cuda.sites import CudaSite

_MAPS_KEPT = 64  # for each factor: a model's layers share a launch, and differ in their weights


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


class _Factor:
    """What TMA reads for `a` or `b`: the array itself, or a copy that each call makes."""

    def __init__(self, site: CudaSite, matrix: Matrix, is_aligned: bool) -> None:
        in_place = matrix.in_place() if is_aligned else None
        tensor = in_place or matrix.copied().tensor()
        assert tensor is not None
        self.tensor, self.is_copied = tensor, in_place is None
        self.tensor_map = functools.lru_cache(_MAPS_KEPT)(Encoder(site.gpu, tensor))
        if self.is_copied:
            blocks, self._described = repack.describe(matrix)
            self._start = Starter(site, repack.Repack(matrix.dtype), blocks)
            self._allocate = functools.partial(site.allocate, matrix.copy_shape, part_type(matrix.dtype))

    def copy(self, source: int) -> tuple[int, Any]:
        """The copy's address and owner."""
        address, owner = self._allocate()
        self._start(struct.pack("=2Q", address, source) + self._described)
        return address, owner


class TensorCoreLaunch:
    def __init__(
        self, site: CudaSite, problem: Product, route: Route, aligned: tuple[bool, ...] = (True, True)
    ) -> None:
        self._realigned = functools.cache(functools.partial(TensorCoreLaunch, site, problem, route))
        self._transposes, self._slots = route.transposes, len(problem.dtypes)
        problem = transposed(problem) if route.transposes else problem
        self._a, self._b = (_Factor(site, *pair) for pair in zip(factors(problem), aligned, strict=True))
        self._expects_aligned = aligned
        self._pack = struct.Struct(f"={self._slots}Q").pack

        kernel, tensors = kernel_for(problem, route.tile), (self._a.tensor, self._b.tensor)
        room = resident_pairs(site.gpu, kernel) if route.pair > 1 else site.limits.units * route.residents
        sizes = _sizes(problem, route, kernel, *tensors, room)
        self._fixed = parameters.fixed_part(
            sizes, problem.batch, problem.strides, [x.batch_steps for x in tensors]
        )
        cluster, shared_bytes = (
            route.pair * route.splits,
            route.tile.shared_bytes(problem.dtypes[A], sizes.stages),
        )
        self._start = Starter(site, kernel, sizes.clusters * cluster, cluster, shared_bytes)

        names = "ba" if route.transposes else "ab"
        copied = sorted(name for name, x in zip(names, (self._a, self._b), strict=True) if x.is_copied)
        note = f", {' and '.join(copied)} repacked" if copied else ""
        note = ", three bfloat16 parts" if problem.dtypes[A] == FLOAT32 else note
        self.implementation = f"{site.device} sm_90a wgmma {route}{note}"

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        addresses = [array.address for array in arrays[: self._slots]]
        if self._transposes:
            addresses[A], addresses[B] = addresses[B], addresses[A]
        a, b = addresses[A], addresses[B]
        aligned = not a % VECTOR_BYTES, not b % VECTOR_BYTES
        if aligned != self._expects_aligned:
            return self._realigned(aligned)(arrays, numbers)
        # The copies' owners must live until the product is in the stream.
        a, _a_owner = self._a.copy(a) if self._a.is_copied else (a, None)
        b, _b_owner = self._b.copy(b) if self._b.is_copied else (b, None)
        maps = self._a.tensor_map(a), self._b.tensor_map(b)
        self._start(b"".join((*maps, self._fixed, self._pack(*addresses), numbers)))


def _sizes(
    problem: Product, route: Route, kernel: TensorCoreProduct, a: Tensor, b: Tensor, room: int
) -> parameters.Sizes[int]:
    """`room` is the number of clusters that can be resident."""
    tile, dtype, tiles = route.tile, problem.dtypes[A], route.tiles(problem)
    boxes = (tile.rows * math.prod(a.box) + tile.columns * math.prod(b.box)) // BOX
    whole = [slot for slot in loaded_slots(problem.epilogue) if all(problem.strides[slot][-2:])]
    return parameters.Sizes(
        problem.m, problem.n, problem.k, len(problem.batch), tiles, *route.grid(problem),
        clusters=tiles if route.splits > 1 else min(tiles, room),
        pair=route.pair,
        splits=route.splits,
        stages=tile.stages(dtype, route.residents),
        stage_bytes=parts(dtype) * boxes * a.itemsize,
        a_k_major=a.k_major,
        b_k_major=b.k_major,
        variant=kernel.variants.index(Variant(dtype, problem.dtypes[B], a.k_major, b.k_major)),
        prefetched_slot=whole[0] if whole else 0,
    )  # fmt: skip
