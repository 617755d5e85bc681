"""The tiles and patches of the portable products, and which of them a device and a problem can use.

The figures are ratios to cuBLAS in float32 on an H100 or H200, for M x K x N.
"""

from __future__ import annotations

from numgemm.core.dtypes import DType
from numgemm.core.problems import B, Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.portable.direct import Patch
from numgemm.gpu.portable.tiled import Tile
from numgemm.gpu.tiles.gathers import ROW_BYTES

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
LARGEST = LARGE, LARGE_WIDE, LEAN_LARGE
_UNGROUPED = *LARGEST, TALL, CUBE  # which do not take groups of integers
# Sub-groups of 16 get twice the sums for each thread, or only two thirds of Max's inner loop would multiply.
_FULLER = {
    t: t._replace(threads_across=t.threads_across // 2, runs_across=2) for t in [LEAN_SMALL, LEAN_THIN]
}

# For a processor, whose compiler makes vectors of neighbouring threads, and for a device with small groups.
NARROW = Tile(8, 8, 4, 4, lanes=1, depth=8, unroll=1)
SINGLE = Patch(1, 1, depth=1)


def plain_patch(accumulator: DType, limits: DeviceLimits) -> Patch:
    if not limits.is_gpu:
        return SINGLE
    if limits.is_lean:
        return LEAN_SQUARE if accumulator.itemsize > 4 else SQUARE._replace(ahead=1)
    return SQUARE


def patch_of(problem: Product, limits: DeviceLimits) -> Patch:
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


def tiles_of(problem: Product, limits: DeviceLimits) -> list[Tile]:
    """Groups of integers need twice the registers, and must end where a step does."""
    tiles = _tiles(problem.accumulator, limits)
    if problem.gathering:
        tiles = [
            t for t in tiles if t.local_bytes(problem.accumulator) + t.rows * ROW_BYTES <= limits.local_bytes
        ]
    if problem.group_sum:
        return [t for t in tiles if t not in _UNGROUPED and problem.group_size % t.depth == 0]
    return [_FULLER.get(t, t) for t in tiles] if limits.sub_group == 16 else tiles


def token(limits: DeviceLimits) -> Patch:
    return LEAN_TOKEN if limits.is_lean else TOKEN


def has_token_kernel(problem: Product, limits: DeviceLimits) -> bool:
    return limits.is_gpu and problem.dtypes[B].itemsize <= 2 and problem.accumulator.itemsize == 4
