"""The choices behind a product, as pure functions of shapes, strides, caches and threads.

The route and the depth of a block fix the order of summation, so neither depends on the threads.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

from numgemm.cpu.dots import Dot
from numgemm.cpu.threads import round_up

NARROW = 4  # columns of a packed b that is kept transposed

# The most that a thread keeps of sums that wait for the next block of K.
_WAITING_SUMS_BYTES = 2**21

# More rows of b than this, a power of two apart, evict each other from the first-level cache.
# Zen 3, 4 x 4096 x 4096 in float32: 39 GOP/s with 8, and 24 with 16.
_STREAMED_ROWS = 8

# Up to here, fetching b counts, and it comes fastest in long runs of few rows.
# Zen 3, 30 x 14336 x 2048 in float32: 68 GOP/s in blocks 64 deep, and 52 in blocks 512 deep.
_FEW_STRIPS = 12


class Route(IntEnum):
    TINY = 0  # a small b, read in place by narrow vectors
    INNER = 1  # few rows; b is dense along K and is read in place
    STREAM = 2  # few rows; b is dense along N, or packed, and is converted in registers
    BLOCKED = 3  # blocks of b are staged, unless they were packed as the kernel reads them


class Limits(NamedTuple):
    """The sizes up to which each route wins for a dot instruction."""

    tiny_products: int
    inner_rows: int
    stream_rows: int


def limits(dot: Dot) -> Limits:
    return Limits(2**14 if dot.group == 1 else 2**9, 12 if dot.group == 1 else dot.mr, 6)


def rules(
    m: Any, n: Any, k: Any, a_is_dense: Any, b_is_dense: Any, limits: Any
) -> list[tuple[Any, Route, bool]]:
    """For plain operands: (condition, route, whether it solves the transposed problem). The first that holds wins.

    `a_is_dense` is for the axes (M, K), and `b_is_dense` for (K, N). The arguments are Python's
    numbers, or the run-time values of a call from `@njit`.
    """
    products = m * n * k
    is_little = (n * k <= 32) | (32 * products <= limits.tiny_products)
    is_little |= b_is_dense[1] & (products <= limits.tiny_products)
    return [
        ((k <= 32) & (n <= 32) & is_little, Route.TINY, False),
        ((m <= n) & (m <= limits.inner_rows) & b_is_dense[0] & (k >= 8 * m), Route.INNER, False),
        ((n < m) & (n <= limits.inner_rows) & a_is_dense[1] & (k >= 8 * n), Route.INNER, True),
        ((m <= n) & (m <= limits.stream_rows) & b_is_dense[1], Route.STREAM, False),
        ((n < m) & (n <= limits.stream_rows) & a_is_dense[0], Route.STREAM, True),
        (k >= 0, Route.BLOCKED, False),
    ]


def even_blocks(size: int, most: int, unit: int) -> int:
    """The length, a multiple of `unit`, that cuts `size` into the fewest equal blocks of about `most`."""
    count = max(-(-size // max(most, unit)), 1)
    return round_up(max(-(-size // count), 1), unit)


def greatest_depth(dot: Dot) -> int:
    return 256 if dot.lane.itemsize == 8 else max(512, 256 * dot.group)


def block_depth(route: Route, dot: Dot, m: int, k: int, b_along_k: bool) -> int:
    """kc, for a plain b."""
    if route is Route.INNER:
        return even_blocks(k, 2**14 // dot.a.itemsize, dot.lanes * dot.group)
    if route is Route.STREAM:
        return _STREAMED_ROWS
    is_shallow = m <= _FEW_STRIPS * dot.mr and not b_along_k
    return even_blocks(k, 64 * dot.group if is_shallow else greatest_depth(dot), dot.lanes * dot.group)


def block_width(route: Route, dot: Dot, m: int, kc: int, level2_bytes: int) -> int:
    """The most that nc may be."""
    if route is Route.STREAM or (route is Route.INNER and m <= 3):
        return 4096
    share = 4 if m <= _FEW_STRIPS * dot.mr else 2  # the next block is then on its way for most of the time
    return min(level2_bytes // share // (kc * dot.b.itemsize), 4096)


def waiting_rows(nc: int, sum_bytes: int) -> int:
    return _WAITING_SUMS_BYTES // (nc * sum_bytes)


class Tasks(NamedTuple):
    items: int
    rows: int
    columns: int


def divide(sizes: Tasks, units: Tasks, nc: int, staging_rows: int, threads: int) -> Tasks:
    """The extent of a task. Staging a block of b costs as much as multiplying `staging_rows` rows by it."""
    if threads == 1:
        return sizes
    if sizes.items >= 4 * threads or sizes.items % threads == 0:
        return sizes._replace(items=max(sizes.items // (4 * threads), 1))

    def extent(across: int) -> Tasks:
        down = -(-threads // across)
        return Tasks(
            1,
            round_up(-(-sizes.rows // down), units.rows),
            round_up(-(-sizes.columns // across), units.columns),
        )

    def duration(task: Tasks) -> int:
        count = sizes.items * -(-sizes.rows // task.rows) * -(-sizes.columns // task.columns)
        passes_over_a = -(-task.columns // nc)
        work = (task.rows + staging_rows) * task.columns + task.rows * passes_over_a * staging_rows
        return -(-count // threads) * work

    best = min((extent(across) for across in range(threads, 0, -1)), key=duration)
    # Whole blocks make smaller tasks at no cost, and let a quick thread relieve a slow one.
    return best._replace(columns=even_blocks(best.columns, max(nc, best.columns // 4), units.columns))
