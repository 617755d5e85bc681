"""The sizes of blocks, as pure functions of shapes and caches.

The depth of a block fixes the order of summation, so it never depends on the threads.
"""

from __future__ import annotations

from typing import NamedTuple

from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.inner import inner_rows
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.isa import Core
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning.routes import Route

# More rows of b than this, a power of two apart, evict each other from the first-level cache.
# Zen 3, 4 x 4096 x 4096 in float32: 39 GOP/s with 8, and 24 with 16.
_STREAMED_ROWS = 8

# Up to this many rows, fetching b counts, and it comes fastest in long runs of few of its rows.
# Zen 3, 30 x 14336 x 2048 in float32: 68 GOP/s in blocks 64 deep, and 52 in blocks 512 deep.
_FEW_ROWS = 72

# From here, fewer passes over a beat a block that fits the second-level cache, where the third can feed
# the kernel. Zen 3, 2048 x 2048 x 2048 in float32: 85 GOP/s with blocks of 1 MiB, and 80 with 256 KiB.
_MANY_ROWS = 768

# The most that a thread keeps of sums that wait for the next block of K.
_WAITING_SUMS_BYTES = 2**21


def even_blocks(size: int, most: int, unit: int) -> int:
    """The length, a multiple of `unit`, that cuts `size` into the fewest equal blocks of about `most`."""
    count = max(ceil_div(size, max(most, unit)), 1)
    return round_up(max(ceil_div(size, count), 1), unit)


def greatest_depth(dot: Dot) -> int:
    return 256 if dot.lane.itemsize == 8 else max(512, 256 * dot.group)


class Matrices(NamedTuple):
    """A product's sizes, and how its operands lie."""

    items: int
    m: int
    n: int
    k: int
    itemsizes: tuple[int, int, int]  # of out, a and b
    a_along_k: bool = True
    b_along_k: bool = False
    fixed_depth: int = 0  # what a packed b asks of its blocks
    epilogue_steps: int = 1
    sum_bytes: int = 4
    decodes_b: bool = False
    staging: int = 0  # the cycles that staging takes for 16 elements of b, beyond fetching them

    @property
    def is_b_near(self) -> bool:
        """Whether it is so small that the caches are likely to hold it."""
        return self.items * self.k * self.n * self.itemsizes[2] <= 3 * 2**19


class Blocks(NamedTuple):
    mr: int
    kc: int
    nc: int  # the most that it may be
    spreads_k: bool = False


def choose_blocks(route: Route, dot: Dot, x: Matrices, core: Core) -> Blocks:
    span = dot.lanes * dot.group
    if route is Route.INNER:
        mr, kc = inner_rows(dot.unit), even_blocks(x.k, 2**14 // dot.a.itemsize, span)
        return Blocks(mr, kc, 4096 if x.m <= mr else core.level2_bytes // 4 // (kc * x.itemsizes[2]))
    if route is Route.STREAM:
        return _streamed_blocks(dot, x, core)
    depth = greatest_depth(dot)
    if x.m <= _FEW_ROWS and not x.b_along_k and (row_bytes := x.n * x.itemsizes[2]) >= PAGE // 4:
        depth = dot.group * (128 if dot.uses_tiles or row_bytes < PAGE else 64)
    elif not x.a_along_k:  # wider blocks transpose a less often. Zen 3, x.T @ x: 166 GOP/s against 153
        depth = min(depth, core.level2_bytes // 2 // 384 // dot.b.itemsize)
    kc = x.fixed_depth or even_blocks(x.k, depth, span)
    # With few strips, the next block is on its way for most of the time.
    block_bytes = core.level2_bytes // (4 if x.m <= 24 * dot.mr else 2)
    # Cores with tiles have twice the cache that is counted on.
    if dot.uses_tiles and (x.m > dot.mr or not x.fixed_depth):
        block_bytes *= 2
    if core.is_amd and dot.name == "fma" and dot.unit.bytes == 32 and x.m >= _MANY_ROWS:
        block_bytes = 2**20
    return Blocks(dot.mr, kc, min(block_bytes // (kc * dot.b.itemsize), 4096))


def _streamed_blocks(dot: Dot, x: Matrices, core: Core) -> Blocks:
    if x.fixed_depth or x.n <= 64:  # which is one run anyway
        return Blocks(dot.mr, x.fixed_depth or 64, 4096)
    if x.is_b_near:  # Zen 3, 1 x 256 x 256: 9 us in blocks of 16 rows, and 11 in blocks of 8
        return Blocks(dot.mr, _STREAMED_ROWS * max(2, dot.group), 4096)
    if not core.is_amd:
        return Blocks(dot.mr, _STREAMED_ROWS * dot.group, 4096)
    # Zen 3, 64 of 1 x 2017 x 256: 11 ms spread, and 21 not. Emerald Rapids: 14 ms, and 11.
    return Blocks(dot.mr, _STREAMED_ROWS, 4096, spreads_k=x.n <= 4096 and not x.decodes_b)


def rows_ahead(x: Matrices, blocks: Blocks, nc: int, core: Core) -> int:
    """How far down a plain b a kernel asks for lines, or 0 where it need not ask."""
    row_bytes = nc * x.itemsizes[2]
    # AMD's own prefetcher follows rows that are at least half a page long.
    if x.is_b_near or blocks.spreads_k or (core.is_amd and row_bytes >= PAGE // 2):
        return 0
    return blocks.kc if row_bytes >= 1024 else 2 * blocks.kc


def stream_ahead(core: Core) -> int:
    """AMD's own prefetcher does most of the work, and asking from afar disturbs it."""
    return 512 if core.is_amd else 2048


def lookahead_lines(dot: Dot, x: Matrices) -> int:
    """The lines that one move of the lookahead asks for: enough to keep pace with the kernel."""
    if dot.uses_tiles:
        reuse = min(ceil_div(x.m, dot.mr), ceil_div(x.n, dot.nr))  # a step reads 32 lines of each operand
        if x.m <= dot.mr and not x.fixed_depth and x.items == 1:  # too little to hide the staging behind
            return 2
        return 32 if reuse == 1 else 8 if reuse < 8 else 2
    return max(2, dot.nr * dot.lane.itemsize // LINE)


def waiting_rows(nc: int, sum_bytes: int) -> int:
    return _WAITING_SUMS_BYTES // (nc * sum_bytes)
