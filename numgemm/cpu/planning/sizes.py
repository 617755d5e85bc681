"""The sizes of a product's blocks, as pure functions of its shape and of the machine's record.

A block of b is kc deep and nc wide, and meets strips of mr rows of a. Its depth fixes the order of
summation, so that never depends on the threads, nor on a choice that may be timed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from numgemm.core.sizes import greatest, least
from numgemm.core.strides import round_up
from numgemm.cpu.kernels.inner import inner_rows
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.tuning import Order, Pace, Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning.routes import INNER, STREAM, CpuRoute

_WIDEST = 4096  # columns of a block
_INNER_ROW_BYTES = 2**14  # of a, which stays in the first-level cache
_ONE_RUN = 64  # a streamed b with so few columns is one run anyway, and its blocks are this deep
_SCATTERED_ROWS = 32  # short ones, which the caches hold even if they lie a power of two apart
_LONG_ROW_BYTES = PAGE // 4
_WAITING_SUMS_BYTES = 2**21  # the most that a thread keeps of sums that wait for the next block of K


def even_blocks(size: int, most: int, unit: int) -> int:
    """The length, a multiple of `unit`, that cuts `size` into the fewest equal blocks of about `most`."""
    size = greatest(size, 1)
    count = -(-size // greatest(most, unit))
    return -(-size // (count * unit)) * unit


def greatest_depth(dot: Dot) -> int:
    return 256 * dot.group if dot.group > 1 or dot.lane.itemsize == 8 else 512


def whole_groups(k: int, most: int, group_size: int) -> int:
    """A depth of blocks that cut no group of scales, and that any kernel's padding fits."""
    return min(even_blocks(k, most, math.lcm(group_size, 32)), round_up(max(k, 1), 64))


@dataclass(slots=True)
class Matrices:
    """A product's sizes, and how its operands lie."""

    items: int
    m: int
    n: int
    k: int
    itemsizes: tuple[int, int, int]  # of out, a and b
    a_along_k: bool = True
    b_along_k: bool = False
    is_b_near: bool = False  # whether it is so small that the caches are likely to hold it
    fixed_depth: int = 0  # what a packed b, or groups of integers, ask of the blocks
    epilogue_steps: int = 1
    sum_bytes: int = 4
    decodes_b: bool = False
    staging: int = 0  # the cycles that staging takes for 16 elements of b, beyond fetching them
    is_b_one_run: bool = False  # whether each of its rows follows on from the last


@dataclass(slots=True)
class Blocks:
    mr: int
    kc: int
    nc: int  # the most that it may be
    spreads_k: bool = False


def choose_blocks(route: CpuRoute, dot: Dot, x: Matrices, tuning: Tuning) -> Blocks:
    order, pace = tuning.order, tuning.pace
    if route is INNER:
        mr, kc = inner_rows(dot.unit), even_blocks(x.k, _INNER_ROW_BYTES // dot.a.itemsize, dot.span)
        return Blocks(mr, kc, _WIDEST if x.m <= mr else pace.few_strips_block_bytes // (kc * x.itemsizes[2]))
    if route is STREAM:
        return _streamed_blocks(dot, x, order)
    depth = greatest_depth(dot)
    if x.m <= order.few_rows and not x.b_along_k and (row_bytes := x.n * x.itemsizes[2]) >= _LONG_ROW_BYTES:
        depth = dot.group * order.few_rows_depth * (2 if dot.uses_tiles or row_bytes < PAGE else 1)
    elif not x.a_along_k:
        depth = min(depth, order.transposed_column_bytes // dot.b.itemsize)
    kc = x.fixed_depth or even_blocks(x.k, depth, dot.span)
    block_bytes = pace.few_strips_block_bytes if x.m <= pace.few_strips * dot.mr else pace.block_bytes
    # Cores with tiles have twice the cache that is counted on. One strip needs it only for longer runs of b.
    if dot.uses_tiles and (x.m > dot.mr or not (x.fixed_depth or x.b_along_k)):
        block_bytes *= 2
    if x.m >= pace.many_rows and dot.name == "fma":
        block_bytes = pace.many_rows_block_bytes
    return Blocks(dot.mr, kc, least(block_bytes // (kc * dot.b.itemsize), _WIDEST))


def _streamed_blocks(dot: Dot, x: Matrices, order: Order) -> Blocks:
    if x.fixed_depth or x.n <= _ONE_RUN:
        return Blocks(dot.mr, x.fixed_depth or _ONE_RUN, _WIDEST)
    if (row_bytes := x.n * x.itemsizes[2]) <= order.short_row_bytes:
        depth = order.short_rows_block_bytes // row_bytes if x.is_b_one_run else _SCATTERED_ROWS
        return Blocks(dot.mr, even_blocks(x.k, depth, order.stream_depth), _WIDEST)
    if x.is_b_near:  # Zen 3, 1 x 256 x 256: 9 us in blocks of 16 rows, and 11 in blocks of 8
        return Blocks(dot.mr, order.stream_depth * max(2, dot.group), _WIDEST)
    if not order.spread_columns:
        return Blocks(dot.mr, order.stream_depth * dot.group, _WIDEST)
    return Blocks(dot.mr, order.stream_depth, _WIDEST, x.n <= order.spread_columns and not x.decodes_b)


def rows_ahead(x: Matrices, blocks: Blocks, nc: int, pace: Pace) -> int:
    """How far down a plain b a kernel asks for lines, or 0 where it need not ask."""
    row_bytes = nc * x.itemsizes[2]
    if x.is_b_near or blocks.spreads_k or row_bytes >= pace.followed_row_bytes:
        return 0
    return blocks.kc if blocks.kc * row_bytes >= 2 * PAGE else 2 * blocks.kc


def lookahead_lines(dot: Dot, x: Matrices) -> int:
    """The lines that one move of the lookahead asks for: enough to keep pace with the kernel."""
    if dot.uses_tiles:
        reuse = min(-(-x.m // dot.mr), -(-x.n // dot.nr))  # a step reads 32 lines of each operand
        if x.m <= dot.mr and not x.fixed_depth and x.items == 1:  # too little to hide the staging behind
            return 2
        return 32 if reuse == 1 else 8 if reuse < 8 else 2
    return max(2, dot.nr * dot.lane.itemsize // LINE)


def waiting_rows(nc: int, sum_bytes: int) -> int:
    return _WAITING_SUMS_BYTES // (nc * sum_bytes)


def odd_lines(size: int) -> int:
    """A pitch at which rows do not compete for the same sets of a cache."""
    return (size + LINE - 1) & -LINE | LINE
