"""How threads divide a product, as pure functions of shapes and of a rough count of cycles."""

from __future__ import annotations

import math
from typing import NamedTuple

from numgemm.cpu.dots import Dot
from numgemm.cpu.sizes import Blocks, Matrices
from numgemm.cpu.vectors import LINE
from numgemm.dtypes import FLOATS
from numgemm.strides import ceil_div, round_up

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


def cycles(x: Matrices, dot: Dot, rows: int, columns: int, nc: int) -> int:
    """Roughly what one core needs for a piece of one matrix."""
    out, a, b = x.itemsizes
    # A cut between columns splits a line of the result, and each row of a plain b.
    run = 0 if x.b_along_k or x.fixed_depth else LINE if x.is_b_near else _RUN_BYTES
    cut = (columns < x.n) * (4 * LINE * rows + run * x.k)
    traffic = rows * columns * out + rows * x.k * a * ceil_div(columns, nc) + columns * x.k * b + cut
    arithmetic = (
        rows * columns * (x.k + x.epilogue_steps * dot.products_per_cycle // 32) // dot.products_per_cycle
    )
    staging = columns * x.k * x.staging // 16
    return arithmetic + staging + traffic // _BYTES_PER_CYCLE + 20


class Extent(NamedTuple):
    items: int
    rows: int
    columns: int


class Division(NamedTuple):
    extent: Extent  # of a task
    depth: int  # of a part of K, whose sums wait for those of the others
    shares_b: bool  # whether all of b is staged first, for every thread


class Divider(NamedTuple):
    dot: Dot
    units: tuple[int, int]  # of a task's rows and columns
    nc: int

    def divide(self, x: Matrices, blocks: Blocks, threads: int) -> Division:
        """The quickest way that has the same bits for any number of threads."""
        depths = self._depths(x, blocks.kc)
        if len(depths) > 1 and self.dot.lane in FLOATS:
            # Blocks are added one by one anyway, so parts of one block each change nothing.
            same_bits = [
                depth for depth in depths if depth == x.k or (depth == blocks.kc and not blocks.spreads_k)
            ]
            usual = x.k if x.fixed_depth else self._quickest(x, depths, _USUAL_THREADS).depth
            depths = same_bits if usual in same_bits else [usual]
        if threads == 1:
            return Division(Extent(x.items, x.m, x.n), depths[0], False)
        return self._quickest(x, depths, threads)

    def extent(self, x: Matrices, threads: int) -> Extent:
        if threads == 1:
            return Extent(x.items, x.m, x.n)
        if x.items >= 4 * threads or x.items % threads == 0:
            return Extent(max(x.items // (8 * threads), 1), x.m, x.n)

        def cut(down: int, across: int) -> Extent:
            rows, columns = ceil_div(x.m, down), ceil_div(x.n, across)
            return Extent(1, round_up(rows, self.units[0]), round_up(columns, self.units[1]))

        counts = {threads // math.gcd(threads, x.items), max(threads // x.items, 1)}
        cuts = dict.fromkeys(cut(c // across, across) for c in sorted(counts) for across in range(1, c + 1))
        best = min(cuts, key=lambda extent: self._duration(x, extent, threads))
        # Smaller tasks let a quick thread relieve a slow one. Take them where they cost little.
        down, across = ceil_div(x.m, best.rows), ceil_div(x.n, best.columns)
        finer = (cut(down * i, across * j) for i, j in ((1, 4), (4, 1), (1, 2), (2, 1)))
        limit = 1.08 * self._duration(x, best, threads)
        return next((extent for extent in finer if self._duration(x, extent, threads) < limit), best)

    def _duration(self, x: Matrices, extent: Extent, threads: int) -> int:
        count = ceil_div(x.items, extent.items) * ceil_div(x.m, extent.rows) * ceil_div(x.n, extent.columns)
        each = extent.items * cycles(x, self.dot, min(extent.rows, x.m), min(extent.columns, x.n), self.nc)
        return ceil_div(count, threads) * each + (count > threads) * threads * _HELPING_CYCLES

    def _depths(self, x: Matrices, kc: int) -> list[int]:
        """What a part may have of K, in whole blocks. All of it comes first."""
        operands = x.k * (x.m * x.itemsizes[1] + x.n * x.itemsizes[2])
        most = min(operands // _PARTS_SHARE, _PARTS_BYTES) // (x.m * max(x.n * x.sum_bytes, LINE))
        if x.items > 1 or x.k <= kc or most < 2 or cycles(x, self.dot, x.m, x.n, x.n) < 4 * _PASS_CYCLES:
            return [x.k]
        depths = [round_up(ceil_div(x.k, parts), kc) for parts in (2, 4, 8, 16)] + [kc]
        return [x.k, *dict.fromkeys(depth for depth in depths if 1 < ceil_div(x.k, depth) <= most)]

    def _quickest(self, x: Matrices, depths: list[int], threads: int) -> Division:
        def option(left: Matrices, other_pass: int, depth: int, shares_b: bool) -> tuple[int, Division]:
            extent = self.extent(left, threads)
            duration = self._duration(left, extent, threads) + other_pass
            # The counts are rough, so a second pass must promise a clear gain.
            return duration + duration // 10 * bool(other_pass), Division(extent, depth, shares_b)

        options = []
        for depth in depths:
            if depth == x.k:
                options.append(option(x, 0, depth, False))
                continue
            parts = x._replace(items=ceil_div(x.k, depth), k=depth, itemsizes=(x.sum_bytes, *x.itemsizes[1:]))
            gathering = 2 * parts.items * x.m * x.n * x.sum_bytes // _BYTES_PER_CYCLE // threads
            options.append(option(parts, _PASS_CYCLES + gathering, depth, False))
        staged_bytes = x.k * round_up(x.n, self.units[1]) * self.dot.b.itemsize
        if x.k in depths and x.staging and x.items == 1 and 0 < staged_bytes <= threads * _POOLED_BYTES:
            fetched = _FROM_ANOTHER_CORE * self.dot.b.itemsize
            staged = x._replace(itemsizes=(*x.itemsizes[:2], fetched), fixed_depth=1, staging=0)
            staging = cycles(x, self.dot, 0, x.n, x.n) + _FROM_ANOTHER_CORE * staged_bytes // _BYTES_PER_CYCLE
            options.append(option(staged, _PASS_CYCLES + staging // threads, x.k, True))
        return min(options, key=lambda option: option[0])[1]
