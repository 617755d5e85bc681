"""The choices behind a product, as pure functions of shapes, strides, caches and threads.

The route and the depth of a block fix the order of summation, so neither depends on the threads.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from numba.extending import register_jitable

from numgemm.cpu.dots import Dot
from numgemm.cpu.threads import round_up

NARROW = 4  # columns of a packed b that is kept transposed

# The most that a thread keeps of sums that wait for the next block of K.
_WAITING_SUMS_BYTES = 2**21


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
    return Limits(2**14 if dot.group == 1 else 2**9, dot.unit.registers * 3 // 8, 6)


@register_jitable
def choose_route(
    m: int, n: int, k: int, a_is_dense: tuple[bool, bool], b_is_dense: tuple[bool, bool], limits: Limits
) -> tuple[Route, bool]:
    """The route for plain operands, and whether it solves the transposed problem.

    `a_is_dense` is for the axes (M, K), and `b_is_dense` for (K, N).
    """
    products = limits.tiny_products if b_is_dense[1] else limits.tiny_products // 32
    if k <= 32 and n <= 32 and (m * n * k <= products or n * k <= 32):
        return Route.TINY, False
    is_swapped = n < m
    rows, along_k, along_n = (n, a_is_dense[1], a_is_dense[0]) if is_swapped else (m, *b_is_dense)
    if rows <= limits.inner_rows and along_k and k >= 8 * rows:
        return Route.INNER, is_swapped
    if rows <= limits.stream_rows and along_n:
        return Route.STREAM, is_swapped
    return Route.BLOCKED, False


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
        return 8 * dot.group
    return even_blocks(k, greatest_depth(dot), dot.lanes * dot.group)


def block_width(route: Route, dot: Dot, m: int, kc: int, level2_bytes: int) -> int:
    """The most that nc may be."""
    if route is Route.STREAM or (route is Route.INNER and m <= 3):
        return 4096
    return min(level2_bytes // 2 // (kc * dot.b.itemsize), 4096)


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
