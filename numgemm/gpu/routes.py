"""Chooses a product's portable kernel from its shape and the device's limits, and prepares its launch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from numgemm.dtypes import NIBBLES, DType
from numgemm.formula import FormulaBuilder
from numgemm.gpu import packing
from numgemm.gpu.arguments import KernelLaunch, ceil_div
from numgemm.gpu.direct import DirectKernel
from numgemm.gpu.factors import Arithmetic, Fields
from numgemm.gpu.kernel import Limits
from numgemm.gpu.runs import vector_bytes
from numgemm.gpu.tiled import Tile, TiledKernel
from numgemm.problems import OUT, A, B, Launch, Product
from numgemm.strides import Strides, dense

if TYPE_CHECKING:
    from numgemm.gpu.site import GpuSite

ProductKernel = TiledKernel | DirectKernel

LARGE = Tile(16, 16, 2, 2, lanes=4, depth=8, unroll=8, resident=2)
SMALL = Tile(16, 16, 1, 1, lanes=4, depth=16, unroll=16, resident=2)
WIDE = Tile(16, 16, 2, 2, lanes=2, depth=8, unroll=8, resident=2)  # for 64-bit sums
# For a processor, whose compiler makes vectors of neighbouring threads, and for a device with small groups.
NARROW = Tile(8, 8, 4, 4, lanes=1, depth=8, unroll=1)

_DIRECT_THREADS = 256
_SKINNY, _TINY = 8, 24  # the direct kernel takes a side up to the first, or both up to the second
_LEAST_SHARE = 256  # of K, when it is split between groups
_SHARE_MULTIPLE = 16  # keeps every share's runs aligned


class Route(NamedTuple):
    """`tile` is None for the direct kernel."""

    tile: Tile | None
    shares: int = 1


def tiles_for(accumulator: DType, limits: Limits) -> list[Tile]:
    """Those that the device can run, largest first."""
    wanted = [] if not limits.is_gpu else [LARGE, SMALL] if accumulator.itemsize == 4 else [WIDE]

    def fits(tile: Tile) -> bool:
        return tile.threads <= limits.threads and 2 * tile.buffer_bytes(accumulator) <= limits.local_bytes

    return [*filter(fits, wanted)] or [*filter(fits, [NARROW])]


def choose(problem: Product, limits: Limits) -> Route:
    m, n, k, batches = problem.m, problem.n, problem.k, math.prod(problem.batch)
    tiles = tiles_for(problem.accumulator, limits)
    if not tiles or min(m, n) <= _SKINNY or max(m, n) <= _TINY:
        blocks = batches * ceil_div(m, 4) * ceil_div(n, 4)
        return Route(None, _shares(blocks, k // _DIRECT_THREADS * 16, limits))

    def count(tile: Tile) -> int:
        return batches * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)

    def cost(tile: Tile) -> float:
        speed = 1.0 if tile == LARGE else 0.65
        return ceil_div(count(tile), limits.units) * tile.rows * tile.columns / speed

    tile = min(tiles, key=cost)
    return Route(tile, _shares(count(tile), k, limits) if tile == tiles[-1] else 1)


def _shares(groups: int, k: int, limits: Limits) -> int:
    """Split K when the result alone would leave the device idle."""
    return max(1, min(3 * limits.units // groups, k // _LEAST_SHARE)) if groups < limits.units else 1


def kernel_for(problem: Product, tile: Tile | None, limits: Limits) -> ProductKernel:
    names = problem.accumulator.name, problem.dtypes[A].name, problem.dtypes[B].name
    paired = problem.b_layout is not None and problem.dtypes[B] in NIBBLES
    formulas = problem.epilogue, problem.a_decode, problem.b_decode
    arithmetic = Arithmetic(len(problem.dtypes), names, *formulas, paired)
    if tile is not None:
        return TiledKernel(arithmetic, tile)
    lanes = 4 if limits.is_gpu else 1
    most = min(
        _DIRECT_THREADS, limits.threads, limits.local_bytes // (lanes**2 * problem.accumulator.itemsize)
    )
    return DirectKernel(arithmetic, lanes, lanes, _floor_power_of_two(most))


def prepare(site: GpuSite, problem: Product) -> Launch:
    problem = plain_strides(problem)
    route = choose(problem, site.limits)
    if route.shares > 1:
        return _SplitLaunch(site, problem, route)
    return launch(site, problem, kernel_for(problem, route.tile, site.limits))


def prepare_all(site: GpuSite, problem: Product) -> None:
    tiles = tiles_for(problem.accumulator, site.limits)
    for layout in (None, packing.K_MAJOR):
        whole = problem._replace(b_layout=layout)
        partial, total = _split(whole, 2)
        steps = [(whole, tile) for tile in (*tiles, None)] + [(partial, tile) for tile in (*tiles[-1:], None)]
        for step, tile in (*steps, (total, None)):
            site.starter(kernel_for(step, tile, site.limits))


def plain_strides(problem: Product) -> Product:
    """The problem with the strides of its packed `b`, if it has one."""
    if problem.b_layout is None:
        return problem
    dtype = problem.dtypes[B]
    strides = (0,) * len(problem.batch) + (dtype.itemsize, packing.pitch(problem.k, dtype))
    return problem._replace(strides=_with(problem.strides, {B: strides}))


def launch(site: GpuSite, problem: Product, kernel: ProductKernel, shares: int = 1) -> KernelLaunch:
    """With `shares`, the results for each part of K lie back to back."""
    m, n, k = problem.m, problem.n, problem.k
    share = ceil_div(k, shares * _SHARE_MULTIPLE) * _SHARE_MULTIPLE
    matrices = shares * math.prod(problem.batch)
    lanes = kernel.tile.lanes if isinstance(kernel, TiledKernel) else kernel.lanes
    a = _order(problem.strides[A][-2:], m, problem.dtypes[A], lanes)
    b = _order(problem.strides[B][:-3:-1], n, problem.dtypes[B], lanes)
    group_size = min(problem.group_size, shares * share)
    vectors = a.vectors and b.vectors and group_size % lanes == 0
    share_stride = math.prod(problem.batch) * m * n * problem.accumulator.itemsize
    fields = Fields(k, group_size, a.along_k, b.along_k, vectors, share, share_stride if shares > 1 else 0)
    if isinstance(kernel, TiledKernel):
        name = f"tiled {kernel.tile.rows}x{kernel.tile.columns}"
        groups = matrices * ceil_div(m, kernel.tile.rows) * ceil_div(n, kernel.tile.columns)
    else:
        blocks = matrices * ceil_div(m, kernel.rows) * ceil_div(n, lanes)
        along_k = (a if m > n else b).along_k
        lines = ceil_div(max(m, n), lanes)
        members = _team_size(blocks, lines, share // lanes, along_k, kernel.threads, site.limits)
        fields = fields._replace(
            blocks=blocks, team_shift=members.bit_length() - 1, teams_interleave=not along_k
        )
        name, groups = f"direct {kernel.rows}x{lanes}", ceil_div(blocks * members, kernel.threads)
    block = kernel.arithmetic.block
    fixed = block.encode(fields, (*problem.batch, m, n), problem.strides)
    return KernelLaunch(f"{site.device} portable {name}", site.starter(kernel), groups, block, fixed)


class _Order(NamedTuple):
    along_k: bool
    vectors: bool


def _order(strides: Strides, lines: int, dtype: DType, lanes: int) -> _Order:
    line, k = strides
    along_k = line == 0 or 0 < abs(k) <= abs(line)
    near, far = (k, line) if along_k else (line, k)
    whole = along_k or lines % lanes == 0
    return _Order(along_k, whole and near == dtype.itemsize and far % vector_bytes(dtype, lanes) == 0)


def _team_size(blocks: int, lines: int, steps: int, along_k: bool, threads: int, limits: Limits) -> int:
    """Enough threads to fill the device, and to read whole stretches of memory together."""
    wanted = ceil_div(limits.units * 4 * threads, blocks)
    if along_k:
        wanted = max(wanted, 8)
    else:
        threads //= min(lines, 4)
    return _floor_power_of_two(max(1, min(wanted, threads, steps // 4)))


def _floor_power_of_two(x: int) -> int:
    return 1 << (x.bit_length() - 1)


def _with(items: tuple[Any, ...], changes: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(changes.get(slot, item) for slot, item in enumerate(items))


def _split(problem: Product, shares: int) -> tuple[Product, Product]:
    """Sums over parts of K into scratch, and then ones times that scratch, row by row, with the epilogue."""
    dtype, rows = problem.accumulator, (*problem.batch, problem.m)
    share_stride, *scratch = dense((shares, *rows, problem.n), dtype.itemsize)
    identity, one = FormulaBuilder(), FormulaBuilder()
    partial = problem._replace(
        dtypes=_with(problem.dtypes, {OUT: dtype}),
        strides=_with(problem.strides, {OUT: tuple(scratch)}),
        epilogue=identity.finish(identity.add("input", dtype)),
    )
    by_row = tuple((*strides[:-1], 0, strides[-1]) for strides in problem.strides)
    strides = _with(by_row, {A: (0,) * (len(rows) + 2), B: (*scratch[:-1], share_stride, scratch[-1])})
    dtypes, ones = _with(problem.dtypes, {A: dtype, B: dtype}), one.finish(one.constant(1, dtype))
    return partial, Product(rows, 1, problem.n, shares, dtype, dtypes, strides, problem.epilogue, ones)


class _SplitLaunch:
    def __init__(self, site: GpuSite, problem: Product, route: Route) -> None:
        partial, total = _split(problem, route.shares)
        self._partial = launch(site, partial, kernel_for(partial, route.tile, site.limits), route.shares)
        self._total = launch(site, total, kernel_for(total, None, site.limits))
        self._site, self._scratch = site, ((route.shares, *total.batch, total.n), total.accumulator)
        self.implementation = f"{self._partial.implementation}, K in {route.shares} parts"

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        scratch = self._site.empty(*self._scratch)
        self._partial((scratch, *arrays[A:]), numbers)
        self._total((arrays[OUT], scratch, scratch, *arrays[B + 1 :]), numbers)
