"""How threads divide a product, as pure functions of shapes and of a rough count of cycles."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

from numgemm.core.dtypes import FLOATS
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.planning.sizes import Blocks, Matrices

_BYTES_PER_CYCLE = 10  # from beyond a core's own caches
_RUN_BYTES = 512  # what starting on a piece of a row of b costs, before the processor follows it
_PASS_CYCLES = 20_000
_HELPING_CYCLES = 200  # for a look at another thread's tasks

# Parts of K change the order in which floats are added, so they are cut for this many threads, always.
_USUAL_THREADS = 16
# The parts' sums are at most this share of the operands, which bounds what they cost one thread.
_PARTS_SHARE, _PARTS_BYTES = 5, 2**22

# Threads stage all of b together if it takes no more than this for each, as a block of their own may.
_POOLED_BYTES = 2**20
_FROM_ANOTHER_CORE = 3  # the cost of a line that it has just written, in ordinary ones


def cycles(x: Matrices, dot: Dot, nc: int) -> Callable[[int, int], int]:
    """Gives roughly what one core needs for so many rows and columns of one matrix."""
    (out, a, b), n, k, rate = x.itemsizes, x.n, x.k, dot.products_per_cycle
    run = 0 if x.b_along_k or x.fixed_depth else LINE if x.is_b_near else _RUN_BYTES
    products, staging = k + x.epilogue_steps * rate // 32, k * x.staging // 16

    def of(rows: int, columns: int) -> int:
        # A cut between columns splits a line of the result, and each row of a plain b.
        cut = (columns < n) * (4 * LINE * rows + run * k)
        traffic = rows * columns * out + rows * k * a * ceil_div(columns, nc) + columns * k * b + cut
        return rows * columns * products // rate + columns * staging + traffic // _BYTES_PER_CYCLE + 20

    return of


class Extent(NamedTuple):
    items: int
    rows: int
    columns: int


class Division(NamedTuple):
    extent: Extent  # of a task
    depth: int  # of a part of K, whose sums wait for those of the others
    shares_b: bool  # whether all of b is staged first, for every thread


class Cutting:
    """The ways to cut matrices into tasks, in whole `units` of rows and columns."""

    def __init__(self, x: Matrices, dot: Dot, units: tuple[int, int], nc: int, threads: int) -> None:
        self.x, self.units, self.threads, self._cycles = x, units, threads, cycles(x, dot, nc)
        self._is_by_items = threads == 1 or x.items >= 4 * threads or x.items % threads == 0
        counts = (
            [1] if self._is_by_items else [max(threads // x.items, 1), threads // math.gcd(threads, x.items)]
        )
        # For each number of pieces down, the most that fit across.
        grids = {(c // across, c // (c // across)): None for c in counts for across in range(1, c + 1)}
        self.duration, self._grid = min(((self._duration(*grid), grid) for grid in grids), key=itemgetter(0))

    def extent(self) -> Extent:
        x, (rows, columns) = self.x, self._piece(*self._grid)
        if self._is_by_items:
            return Extent(x.items if self.threads == 1 else max(x.items // (8 * self.threads), 1), x.m, x.n)
        # Smaller tasks let a quick thread relieve a slow one, and among more threads one is sure to be slow.
        # Emerald Rapids, 2048 x 2048 x 2048 on 16 threads: 14 ms in 64 tasks, and 17 in 16.
        limit = self.duration * (1 + min(self.threads, 16) / 200)
        down, across = ceil_div(x.m, rows), ceil_div(x.n, columns)
        finer = ((down * i, across * j) for i, j in ((1, 4), (4, 1), (1, 2), (2, 1)))
        grid = next((grid for grid in finer if self._duration(*grid) < limit), self._grid)
        return Extent(1, *self._piece(*grid))

    def _piece(self, down: int, across: int) -> tuple[int, int]:
        rows, columns = self.units
        return ceil_div(self.x.m, down * rows) * rows, ceil_div(self.x.n, across * columns) * columns

    def _duration(self, down: int, across: int) -> int:
        (items, m, n), threads, (rows, columns) = self.x[:3], self.threads, self._piece(down, across)
        count = items * ceil_div(m, rows) * ceil_div(n, columns)
        helping = (count > threads) * threads * _HELPING_CYCLES
        return ceil_div(count, threads) * self._cycles(min(rows, m), min(columns, n)) + helping


class Divider(NamedTuple):
    dot: Dot
    units: tuple[int, int]
    nc: int

    def divide(self, x: Matrices, blocks: Blocks, threads: int) -> Division:
        """The quickest way that has the same bits for any number of threads."""
        depths = self._depths(x, blocks.kc)
        if len(depths) > 1 and self.dot.lane in FLOATS:
            # Blocks are added one by one anyway, so parts of one block each change nothing.
            same_bits = [d for d in depths if d == x.k or (d == blocks.kc and not blocks.spreads_k)]
            usual = x.k if x.fixed_depth else self._quickest(x, depths, _USUAL_THREADS)[1]
            depths = same_bits if usual in same_bits else [usual]
        if threads == 1:
            return Division(Extent(x.items, x.m, x.n), depths[0], False)
        cutting, depth, shares_b = self._quickest(x, depths, threads)
        return Division(cutting.extent(), depth, shares_b)

    def _depths(self, x: Matrices, kc: int) -> list[int]:
        """What a part may have of K. All of it comes first."""
        operands = x.k * (x.m * x.itemsizes[1] + x.n * x.itemsizes[2])
        most = min(operands // _PARTS_SHARE, _PARTS_BYTES) // (x.m * max(x.n * x.sum_bytes, LINE))
        if x.items > 1 or x.k <= kc or most < 2 or cycles(x, self.dot, x.n)(x.m, x.n) < 4 * _PASS_CYCLES:
            return [x.k]
        unit = kc if x.fixed_depth else 64  # a multiple of every kernel's step
        depths = [round_up(ceil_div(x.k, parts), unit) for parts in (2, 4, 8, 16)] + [kc]
        return [x.k, *dict.fromkeys(depth for depth in depths if 1 < ceil_div(x.k, depth) <= most)]

    def _quickest(self, x: Matrices, depths: list[int], threads: int) -> tuple[Cutting, int, bool]:
        """The cutting of the main pass, the depth of a part, and whether b is shared."""
        options = []

        def consider(main: Matrices, other_pass: int | None, shares_b: bool = False) -> None:
            cutting = Cutting(main, *self, threads)
            duration = cutting.duration
            if other_pass is not None:  # The counts are rough, so a second pass must promise a clear gain.
                duration = (duration + _PASS_CYCLES + other_pass // threads) * 11 // 10
            options.append((duration, (cutting, main.k, shares_b)))

        for depth in depths:
            if depth == x.k:
                consider(x, None)
                continue
            parts = x._replace(items=ceil_div(x.k, depth), k=depth, itemsizes=(x.sum_bytes, *x.itemsizes[1:]))
            consider(parts, 2 * parts.items * x.m * x.n * x.sum_bytes // _BYTES_PER_CYCLE)
        size = self.dot.b.itemsize
        staged_bytes = x.k * round_up(x.n, self.units[1]) * size
        if x.k in depths and x.staging and x.items == 1 and 0 < staged_bytes <= threads * _POOLED_BYTES:
            staged = x._replace(
                itemsizes=(*x.itemsizes[:2], _FROM_ANOTHER_CORE * size), fixed_depth=1, staging=0
            )
            writing = _FROM_ANOTHER_CORE * staged_bytes // _BYTES_PER_CYCLE
            consider(staged, cycles(x, self.dot, x.n)(0, x.n) + writing, shares_b=True)
        return min(options, key=itemgetter(0))[1]
