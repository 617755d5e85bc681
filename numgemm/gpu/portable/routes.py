"""Chooses a product's portable kernel. It is a pure function of the problem and the device's limits.

The figures are ratios to cuBLAS in float32 on an H100 or H200, for M x K x N.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from numgemm.core.dtypes import NIBBLES, DType
from numgemm.core.problems import A, B, Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.costs import cheapest, ticks
from numgemm.gpu.common.family import floor_power_of_two
from numgemm.gpu.common.gathering import gathering_of, usual_rows
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import COPYING_THREADS, Lines
from numgemm.gpu.common.runs import vector_bytes
from numgemm.gpu.portable.direct import Patch
from numgemm.gpu.portable.shapes import LARGEST, SQUARE, TOKEN, has_token_kernel, patch_of, tiles_of, token
from numgemm.gpu.portable.tiled import Tile
from numgemm.gpu.tiles.schedules import count_tiles, usual_tiles

# Patches take a side up to the first, or both sides up to the second. They gave 1.3 at 8 x 4096 x 4096,
# and 1.7 and 0.9 on stacks of 16^3 and 24^3.
_SKINNY, _TINY = 8, 24
_LEAST_LARGE_K = 128  # below it the epilogue dominates, which suits more and smaller groups
_LEAST_TILE_SHARE, _LEAST_TEAM_SHARE = 32, 2048  # of K
_TEAM_THREADS = 256
_LEAST_ABREAST, _MOST_ABREAST, _LONG_K = 4, 16, 1024
_TEAM_GROUPS = 2  # on a multiprocessor. 8 x 4096 x 4096 gave 1.3 with two, 0.9 with one and 0.8 with four
_LEAST_TALL = 256  # rows and K of an `a` that runs down its columns, which a tile reads in longer stretches
_LARGER, _LEAST_HELPED_BYTES = 8, 2**23

# Fitted to 1100 random products on an H200. Times are microseconds, and rates are a multiprocessor's.
_DIRECT_START, _DIRECT_RATE, _PATCH = 3.0, 32_000, 0.0048
_DIRECT_BYTES, _TILED_BYTES = 70_000, 110_000
_WINDOW_SLOWDOWN = 4  # of the direct kernel, whose threads each find their own taps
_TILED_START, _TILED_RATE, _STORE_RATE = 1.75, 183_000, 6700
_WAIT, _SCALAR_WAIT = 0.023, 0.04  # for each element of K, which resident groups spend side by side
_WAVE, _ADDING, _SHARE_RATE = 0.38, 3.3, 70_000


class PortableRoute(NamedTuple):
    """With several `shares`, groups sum parts of K and a second kernel adds those up."""

    shape: Tile | Patch
    shares: int = 1


class FactorOrder(NamedTuple):
    """How a factor lies in memory."""

    along_k: bool
    vectors: bool


def orders(problem: Product, lanes: int) -> Iterator[FactorOrder]:
    """Of `a` and `b`. `vectors` says whether the strides and sizes allow runs of `lanes`."""
    for slot, x in enumerate(Lines.of(problem), A):
        if x.gathering:
            is_along_k = x.gathering.is_along_k
            yield FactorOrder(is_along_k, is_along_k and x.gathering.grain % (lanes * x.dtype.itemsize) == 0)
            continue
        near, far = (x.k_stride, x.line_stride) if x.is_along_k else (x.line_stride, x.k_stride)
        whole = (x.is_along_k or x.lines % lanes == 0) and (problem.group_size % lanes == 0 or slot == A)
        is_aligned = near == x.dtype.itemsize and far % vector_bytes(x.dtype, lanes) == 0
        yield FactorOrder(x.is_along_k, whole and is_aligned)


def reachable(problem: Product, limits: DeviceLimits) -> list[PortableRoute]:
    """A route of each kind that `choose` could give for these types."""
    shapes: list[Tile | Patch] = [*tiles_of(problem, limits), patch_of(problem, limits)]
    counts = (1, 2) if _shared_k(problem._replace(k=1)) else (1,)
    routes = [PortableRoute(shape, shares) for shares in counts for shape in shapes]
    return routes + [PortableRoute(token(limits))] * has_token_kernel(problem, limits)


def _suits_patches(problem: Product) -> bool:
    m, n = usual_rows(problem), problem.n
    is_shallow = problem.k <= _SKINNY and least(m, n) <= 2 * _SKINNY
    a, _ = orders(problem, 1)
    is_tall = not a.along_k and n > SQUARE.columns and least(m, problem.k) >= _LEAST_TALL
    is_small = (least(m, n) <= _SKINNY and not is_tall) or greatest(m, n) <= _TINY or is_shallow
    return is_small or not gathering_of(problem).suits_tiles


def may_copy(problem: Product, limits: DeviceLimits) -> bool:
    is_plain = not (problem.gathering or problem.a_decode or problem.b_decode or problem.group_sum)
    return (
        limits.is_gpu
        and limits.threads >= COPYING_THREADS
        and is_plain
        and not NIBBLES & {problem.dtypes[A], problem.dtypes[B]}
    )


def worth_copying(problem: Product, limits: DeviceLimits) -> dict[int, Lines]:
    """A small factor, by its slot, if only that keeps a large one from being read in vectors."""
    if may_copy(problem, limits) and problem.b_layout is None:
        sides = [*zip((A, B), Lines.of(problem), orders(problem, SQUARE.lanes), strict=True)]
        for (slot, small, own), (_, large, other) in (sides, sides[::-1]):
            is_small = other.vectors and not own.vectors and _LARGER * small.copy_bytes <= large.stored_bytes
            if is_small and large.stored_bytes >= _LEAST_HELPED_BYTES and not small.is_broadcast:
                return {slot: small}
    return {}


def _shared_k(problem: Product) -> int:
    """What shares may divide. One could cut a group, and picked rows have no place in their scratch."""
    return 0 if problem.group_sum or gathering_of(problem).has_picks else problem.k


def _direct_time(problem: Product, units: int) -> int:
    rate = _DIRECT_RATE // (_WINDOW_SLOWDOWN if gathering_of(problem).has_windows else 1)
    each = problem.k * ticks(SQUARE.rows * SQUARE.columns / (rate * units)) + ticks(_PATCH / units)
    reading = _reading(problem, _DIRECT_BYTES * units)
    return ticks(_DIRECT_START) + usual_tiles(problem, SQUARE) * each + reading


def _reading(problem: Product, rate: int) -> int:
    """The part of the wait for memory that no work hides."""
    a, b = Lines.of(problem)
    return (0 if problem.gathering else a.stored_bytes + b.stored_bytes) * ticks(1 / rate)


def adding_time(problem: Product, shares: int, units: int) -> int:
    """What it takes to add up so many shares of K."""
    each = math.prod(problem.shape) * ticks(problem.accumulator.itemsize / (_SHARE_RATE * units))
    return least(shares - 1, 1) * (ticks(_ADDING) + shares * each)


def _tiled_time(problem: Product, tile: Tile, units: int) -> tuple[int, int]:
    """The least time, and its number of shares of K: 1, or as many as fill the device once or twice."""
    tiles, sums, size = usual_tiles(problem, tile), tile.rows * tile.columns, problem.accumulator.itemsize
    has_vectors = all(x.vectors for x in orders(problem, tile.lanes)) and not problem.b_decode
    working, waiting = ticks(sums * size / 4 / _TILED_RATE), ticks(_WAIT if has_vectors else _SCALAR_WAIT)
    room, longest = units * tile.resident, _shared_k(problem) // _LEAST_TILE_SHARE

    def time(shares: int) -> int:
        groups = ceil_div(tiles * shares, units)
        waves, k = ceil_div(groups, tile.resident), round_up(ceil_div(problem.k, shares), tile.depth)
        summing = k * (groups * working + waves * waiting)
        ending = groups * ticks(sums / _STORE_RATE) + waves * ticks(_WAVE)
        return ticks(_TILED_START) + summing + ending + adding_time(problem, shares, units)

    counts = 1, *(greatest(least(waves * room // tiles, longest), 1) for waves in (1, 2))
    # Each time carries its count as a remainder, so that one tape serves whichever of them wins.
    bound = 2 * room + 1
    best = functools.reduce(least, [time(shares) // bound * bound + shares for shares in counts])
    return best, best % bound


def _quickest_tile(problem: Product, limits: DeviceLimits) -> tuple[PortableRoute, int] | None:
    """With its time, or None if the direct kernel is to be taken."""
    is_shallow = _SKINNY < problem.k < _LEAST_LARGE_K
    tiles = [t for t in tiles_of(problem, limits) if not (is_shallow and t in LARGEST)]
    if not tiles or _suits_patches(problem):
        return None
    times, shares = zip(*[_tiled_time(problem, tile, limits.units) for tile in tiles], strict=True)
    index, time = cheapest(times)
    time += _reading(problem, _TILED_BYTES * limits.units)
    # Picked rows cannot share K among groups, but the direct kernel shares it within one.
    if gathering_of(problem).has_picks and _direct_time(problem, limits.units) < time:
        return None
    return PortableRoute(tiles[index], shares[index]), time


def expected_time(problem: Product, limits: DeviceLimits) -> int:
    """What the other families must beat, in ticks."""
    tiled = _quickest_tile(problem, limits)
    return tiled[1] if tiled else _direct_time(problem, limits.units)


def choose(problem: Product, limits: DeviceLimits) -> PortableRoute:
    if tiled := _quickest_tile(problem, limits):
        return tiled[0]
    patch, shares = patch_of(problem, limits), 1
    abreast = _abreast(problem, patch)
    if (groups := ceil_div(count_tiles(problem, patch), abreast)) < limits.units:  # The device would be idle.
        longest = _shared_k(problem) * abreast // _LEAST_TEAM_SHARE
        shares = greatest(1, least(_TEAM_GROUPS * limits.units // groups, longest))
    streams = all(map(all, orders(problem, TOKEN.depth))) and has_token_kernel(problem, limits)
    if usual_rows(problem) == shares == 1 and problem.k >= 16 * TOKEN.depth and streams:
        return PortableRoute(token(limits))
    return PortableRoute(patch, shares)


def patch_threads(patch: Patch, accumulator: DType, limits: DeviceLimits) -> int:
    sums = patch.rows * patch.columns * accumulator.itemsize
    return floor_power_of_two(min(_TEAM_THREADS, limits.threads, limits.local_bytes // sums))


def is_larger_along_k(problem: Product) -> bool:
    a, b = orders(problem, 1)
    return (a if usual_rows(problem) > problem.n else b).along_k


def _abreast(problem: Product, patch: Patch) -> int:
    """The least teams of a group. Where the larger factor runs across K, they read neighbouring patches."""
    patches = ceil_div(greatest(usual_rows(problem), problem.n), patch.columns)
    most = _MOST_ABREAST if _shared_k(problem) > _LONG_K else _LEAST_ABREAST
    return 1 if is_larger_along_k(problem) else least(patches, most)


def team_size(problem: Product, patch: Patch, shares: int, limits: DeviceLimits) -> int:
    """Enough threads for each patch to fill the device, and to read whole stretches of memory together."""
    threads, steps = patch_threads(patch, problem.accumulator, limits), problem.k // (shares * patch.depth)
    wanted = min(_TEAM_GROUPS * limits.units * threads // (shares * count_tiles(problem, patch)), steps)
    if is_larger_along_k(problem):
        wanted = max(wanted, min(8, steps // 4))
    return floor_power_of_two(max(1, min(wanted, threads // _abreast(problem, patch))))
