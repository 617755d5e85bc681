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
from numgemm.gpu.portable.tiled import Tile
from numgemm.gpu.tiles.gathers import ROW_BYTES
from numgemm.gpu.tiles.schedules import count_tiles, usual_tiles

# At 4096^3, 16 x 8 sums a thread gave 0.86 (0.83 at depth 16), 8 x 8 gave 0.78, 8 x 4 0.75 and 4 x 4 0.60.
LARGE = Tile(8, 16, 4, 2, lanes=4, depth=8, unroll=8, resident=2)
SMALL = Tile(8, 16, 2, 1, lanes=4, depth=16, unroll=16, resident=4)
THIN = Tile(4, 32, 2, 1, lanes=4, depth=16, unroll=16, resident=4)  # 30 x 14336 x 4096: 0.98; SMALL 0.52
TALL = Tile(16, 8, 2, 1, lanes=4, depth=16, unroll=16, resident=4)
CUBE = Tile(8, 8, 1, 1, lanes=4, depth=16, unroll=16, resident=8)  # for small or narrow matrices
# For 64-bit sums. At 4096^3 in float64 they took 6.3 and 8.7 ms.
LARGE_WIDE = Tile(8, 16, 4, 4, lanes=2, depth=8, unroll=8, resident=2)
WIDE = Tile(16, 16, 2, 2, lanes=2, depth=8, unroll=8, resident=2)
SQUARE = Patch(4, 4, depth=4, ahead=4)
TOKEN = Patch(1, 4, depth=16)  # one row times 4096 x 16384 int4 weights: 29 us on an H200

# For Intel's GPUs, whose threads have half the registers. None of these has been timed.
LEAN_LARGE = Tile(16, 16, 2, 2, lanes=4, depth=16, unroll=8, buffers=1)
LEAN_SMALL, LEAN_THIN, LEAN_WIDE = (tile._replace(unroll=4, buffers=1) for tile in (SMALL, THIN, WIDE))
LEAN_SQUARE = Patch(2, 2, depth=2)  # for 64-bit sums
LEAN_TOKEN = TOKEN._replace(columns=2)
_LARGEST = LARGE, LARGE_WIDE, LEAN_LARGE
_UNGROUPED = *_LARGEST, TALL, CUBE  # which do not take groups of integers
# Sub-groups of 16 get twice the sums for each thread, or only two thirds of Max's inner loop would multiply.
_FULLER = {
    t: t._replace(threads_across=t.threads_across // 2, runs_across=2) for t in [LEAN_SMALL, LEAN_THIN]
}

# For a processor, whose compiler makes vectors of neighbouring threads, and for a device with small groups.
NARROW = Tile(8, 8, 4, 4, lanes=1, depth=8, unroll=1)
SINGLE = Patch(1, 1, depth=1)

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


def plain_patch(accumulator: DType, limits: DeviceLimits) -> Patch:
    if not limits.is_gpu:
        return SINGLE
    if limits.is_lean:
        return LEAN_SQUARE if accumulator.itemsize > 4 else SQUARE._replace(ahead=1)
    return SQUARE


def _patch_of(problem: Product, limits: DeviceLimits) -> Patch:
    """Gathered rows and decoded elements take more registers than others."""
    patch = plain_patch(problem.accumulator, limits)
    if problem.a_decode or problem.b_decode or problem.group_sum or gathering_of(problem).has_windows:
        patch = patch._replace(ahead=1)
    return patch._replace(rows=ceil_div(patch.rows, 2)) if limits.is_lean and problem.gathering else patch


def _tiles(accumulator: DType, limits: DeviceLimits) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        return tile.threads <= limits.threads and tile.local_bytes(accumulator) <= limits.local_bytes

    if not limits.is_gpu:
        wanted = []
    elif accumulator.itemsize == 4:
        wanted = [LEAN_LARGE, LEAN_SMALL, LEAN_THIN] if limits.is_lean else [LARGE, SMALL, THIN, TALL, CUBE]
    else:
        wanted = [LEAN_WIDE] if limits.is_lean else [LARGE_WIDE, WIDE]
    return [*filter(fits, wanted)] or [*filter(fits, [NARROW])]


def _tiles_of(problem: Product, limits: DeviceLimits) -> list[Tile]:
    """Groups of integers need twice the registers, and must end where a step does."""
    tiles = _tiles(problem.accumulator, limits)
    if problem.gathering:
        tiles = [
            t for t in tiles if t.local_bytes(problem.accumulator) + t.rows * ROW_BYTES <= limits.local_bytes
        ]
    if problem.group_sum:
        return [t for t in tiles if t not in _UNGROUPED and problem.group_size % t.depth == 0]
    return [_FULLER.get(t, t) for t in tiles] if limits.sub_group == 16 else tiles


def _token(limits: DeviceLimits) -> PortableRoute:
    return PortableRoute(LEAN_TOKEN if limits.is_lean else TOKEN)


def _has_token_kernel(problem: Product, limits: DeviceLimits) -> bool:
    return limits.is_gpu and problem.dtypes[B].itemsize <= 2 and problem.accumulator.itemsize == 4


def reachable(problem: Product, limits: DeviceLimits) -> list[PortableRoute]:
    """A route of each kind that `choose` could give for these types."""
    shapes: list[Tile | Patch] = [*_tiles_of(problem, limits), _patch_of(problem, limits)]
    counts = (1, 2) if _shared_k(problem._replace(k=1)) else (1,)
    routes = [PortableRoute(shape, shares) for shares in counts for shape in shapes]
    return routes + [_token(limits)] * _has_token_kernel(problem, limits)


def _suits_patches(problem: Product) -> bool:
    m, n = usual_rows(problem), problem.n
    is_shallow = problem.k <= _SKINNY and least(m, n) <= 2 * _SKINNY
    is_tall = (
        not next(orders(problem, 1)).along_k and n > SQUARE.columns and least(m, problem.k) >= _LEAST_TALL
    )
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
    return (
        ticks(_DIRECT_START) + usual_tiles(problem, SQUARE) * each + _reading(problem, _DIRECT_BYTES * units)
    )


def _reading(problem: Product, rate: int) -> int:
    """The part of the wait for memory that no work hides."""
    a, b = Lines.of(problem)
    return (0 if problem.gathering else a.stored_bytes + b.stored_bytes) * ticks(1 / rate)


def adding_time(problem: Product, shares: int, units: int) -> int:
    """What it takes to add up so many shares of K."""
    each = math.prod(problem.shape) * ticks(problem.accumulator.itemsize / (_SHARE_RATE * units))
    return least(shares - 1, 1) * (ticks(_ADDING) + shares * each)


def _tiled_time(problem: Product, tile: Tile, units: int) -> tuple[int, int]:
    """The least time, and the shares of K that give it. Those fill the device once or twice, or are one."""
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
    # The count travels in the cost's last digits, so that a tape need not know which of them won.
    best = functools.reduce(least, [time(shares) // (4 * room) * (4 * room) + shares for shares in counts])
    return best, best % (4 * room)


def _quickest_tile(problem: Product, limits: DeviceLimits) -> tuple[PortableRoute, int] | None:
    """With its time, or None if the direct kernel is to be taken."""
    tiles = [
        t for t in _tiles_of(problem, limits) if t not in _LARGEST or not _SKINNY < problem.k < _LEAST_LARGE_K
    ]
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
    patch, shares = _patch_of(problem, limits), 1
    abreast = _abreast(problem, patch)
    if (groups := ceil_div(count_tiles(problem, patch), abreast)) < limits.units:  # The device would be idle.
        longest = _shared_k(problem) * abreast // _LEAST_TEAM_SHARE
        shares = greatest(1, least(_TEAM_GROUPS * limits.units // groups, longest))
    streams = all(map(all, orders(problem, TOKEN.depth))) and _has_token_kernel(problem, limits)
    if usual_rows(problem) == shares == 1 and problem.k >= 16 * TOKEN.depth and streams:
        return _token(limits)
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
