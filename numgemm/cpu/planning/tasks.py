"""How threads divide a product: by the batch, rows, columns or K, whichever a rough count of cycles favours.

The search takes far longer than a small product. So it runs on sizes that are rounded to a few bits,
once for each such class, and its answer is then fitted to the real sizes.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from operator import itemgetter
from typing import NamedTuple

from numgemm.core.cache import MEMO_SIZE
from numgemm.core.dtypes import FLOATS, DType
from numgemm.core.sizes import size_class
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.planning.sizes import Blocks, Matrices

_BYTES_PER_CYCLE = 10  # from beyond a core's own caches
_RUN_BYTES = 512  # what starting on a piece of a row of b costs, before the processor follows it
# What a line of the result costs that two threads write, in ordinary ones.
# Sapphire Rapids, 784 x 128 x 512 in 8 bits on 16 threads: 40 us cut into rows, and up to 70 cut both ways.
_CUT_LINES = 16
_HELPING_CYCLES = 200  # for a look at another thread's tasks
_FROM_ANOTHER_CORE = 3  # the cost of a line that it has just written, in ordinary ones
# Shorter shares lose about a tenth in smaller tasks, since a helper lacks their data in its cache.
_LEAST_FOR_FINER = 10**5  # cycles

# Parts of K change the order in which floats are added, so they are cut for these, whatever the real ones.
_USUAL_THREADS, _USUAL_BLOCK_BYTES = 16, 2**18
# The parts' sums are at most this share of the operands, which bounds what they cost one thread.
_PARTS_SHARE = 5
_PART_UNIT = 64  # a multiple of every kernel's step along K
_EACH_BLOCK = 0  # as a number of parts

Extent = tuple[int, int, int]  # the items, rows and columns of a task
Grid = tuple[int, int]  # the pieces down and across a matrix


class Division(NamedTuple):
    extent: Extent
    depth: int  # of a part of K, whose sums wait for those of the others
    shares_b: bool  # whether all of b is staged first, for every thread


def cycles(x: Matrices, dot: Dot, rows: int, columns: int, nc: int) -> int:
    """Roughly what one core needs for so many rows and columns of one matrix."""
    (out, a, b), k, rate = x.itemsizes, x.k, dot.products_per_cycle
    traffic = rows * (columns * out - k * a * (-columns // nc)) + columns * k * b
    if columns < x.n:  # a cut splits a line of the result, and each row of a plain b
        run = 0 if x.b_along_k or x.fixed_depth else LINE if x.is_b_near else min(_RUN_BYTES, x.n * b // 4)
        traffic += _CUT_LINES * LINE * rows + run * k
    products = rows * columns * (k + x.epilogue_steps * rate // 32) // rate
    return products + columns * k * x.staging // 16 + traffic // _BYTES_PER_CYCLE + 20


def is_by_items(items: int, threads: int) -> bool:
    return items >= 4 * threads or items % threads == 0


@functools.cache
def grids(items: int, threads: int) -> tuple[Grid, ...]:
    """For each number of pieces down, the most that fit across."""
    counts = max(threads // items, 1), threads // math.gcd(threads, items)
    return tuple({(c // across, c // (c // across)): None for c in counts for across in range(1, c + 1)})


class Divider:
    """Cuts matrices into tasks, in whole `units` of rows and columns."""

    def __init__(self, dot: Dot, total: DType, units: tuple[int, int], tuning: Tuning) -> None:
        self.dot, self.total, self.units, self.order, self.pace = dot, total, units, tuning.order, tuning.pace
        self._choice = functools.lru_cache(MEMO_SIZE)(self._choose)

    def divide(self, x: Matrices, blocks: Blocks, threads: int) -> Division:
        """The quickest way that has the same bits for any number of threads."""
        items, m, n, k, kc = x.items, x.m, x.n, x.k, blocks.kc
        if items > 1 and is_by_items(items, threads):
            return Division((items if threads == 1 else items // (8 * threads) or 1, m, n), k, False)
        if threads == 1 and not self._most_parts(x, kc):
            return Division((1, m, n), k, False)
        grid, parts, shares_b = self._choice(
            (int(items), size_class(m, 3), size_class(n, 3), size_class(k, 2), x.itemsizes, True, x.b_along_k,
             x.is_b_near, int(x.fixed_depth > 0), x.epilogue_steps, x.sum_bytes, False, x.staging),
            size_class(kc, 1), size_class(blocks.nc, 1), bool(self._most_parts(x, kc)), blocks.spreads_k,
            threads,
        )  # fmt: skip
        depth = k if parts == 1 else min(self._depth(x, kc, parts), k)
        return Division((1, *self.piece(x, grid)) if threads > 1 else (1, m, n), depth, shares_b)

    def _most_parts(self, x: Matrices, kc: int) -> int:
        """Or 0, if K stays whole."""
        if x.k <= kc or x.items > 1:
            return 0
        operands = x.k * (x.m * x.itemsizes[1] + x.n * x.itemsizes[2])
        most = min(operands // _PARTS_SHARE, self.order.parts_bytes) // (x.m * max(x.n * x.sum_bytes, LINE))
        return most if most > 1 and cycles(x, self.dot, x.m, x.n, x.n) >= 4 * self.order.pass_cycles else 0

    @staticmethod
    def _depth(x: Matrices, kc: int, parts: int) -> int:
        if parts == _EACH_BLOCK:
            return kc
        return x.k if parts == 1 else round_up(ceil_div(x.k, parts), kc if x.fixed_depth else _PART_UNIT)

    def piece(self, x: Matrices, grid: Grid) -> tuple[int, int]:
        rows, columns = self.units
        return -(-x.m // (grid[0] * rows)) * rows, -(-x.n // (grid[1] * columns)) * columns

    def _choose(
        self, fields: tuple, kc: int, nc: int, may_split: bool, spreads_k: bool, threads: int
    ) -> tuple[Grid, int, bool]:
        """For a class of sizes: the grid, the number of parts of K, and whether b is shared."""
        x, splits = Matrices(*fields), [1]
        if may_split:
            most = self._most_parts(x, kc)
            splits += [
                p for p in (2, 4, 8, 16, _EACH_BLOCK) if 1 < ceil_div(x.k, self._depth(x, kc, p)) <= most
            ]
        if len(splits) > 1 and self.total in FLOATS:
            # Blocks are added one by one anyway, so parts of one block each change nothing.
            same_bits = [p for p in splits if p == 1 or (p == _EACH_BLOCK and not spreads_k)]
            usual_nc = ceil_div(_USUAL_BLOCK_BYTES, kc * self.dot.b.itemsize)
            usual = 1 if x.fixed_depth else self._quickest(x, kc, usual_nc, splits, _USUAL_THREADS)[1]
            splits = same_bits if usual in same_bits else [usual]
        if threads == 1:
            return (1, 1), splits[0], False
        return self._quickest(x, kc, max(nc, self.units[1]), splits, threads)

    def _quickest(
        self, x: Matrices, kc: int, nc: int, splits: list[int], threads: int
    ) -> tuple[Grid, int, bool]:
        options = []

        def consider(main: Matrices, other_pass: int | None, parts: int = 1, shares_b: bool = False) -> None:
            ways = ((1, 1),) if is_by_items(main.items, threads) else grids(main.items, threads)
            duration, grid = min([(self._duration(main, nc, g, threads), g) for g in ways], key=itemgetter(0))
            total = duration
            if other_pass is not None:  # The counts are rough, so a second pass must promise a clear gain.
                total = (duration + self.order.pass_cycles + other_pass // threads) * 11 // 10
            options.append((total, main, duration, grid, parts, shares_b))

        for parts in splits:
            if parts == 1:
                consider(x, None)
                continue
            depth, itemsizes = self._depth(x, kc, parts), (x.sum_bytes, *x.itemsizes[1:])
            split = dataclasses.replace(x, items=ceil_div(x.k, depth), k=depth, itemsizes=itemsizes)
            traffic = 2 * _FROM_ANOTHER_CORE * split.items * x.m * x.n * x.sum_bytes  # there and back
            consider(split, traffic // _BYTES_PER_CYCLE, parts)
        size = self.dot.b.itemsize
        staged_bytes = x.k * round_up(x.n, self.units[1]) * size
        if (
            1 in splits
            and x.staging
            and x.items == 1
            and 0 < staged_bytes <= threads * self.order.pooled_bytes
        ):
            itemsizes = (*x.itemsizes[:2], _FROM_ANOTHER_CORE * size)
            staged = dataclasses.replace(x, itemsizes=itemsizes, fixed_depth=1, staging=0)
            writing = _FROM_ANOTHER_CORE * staged_bytes // _BYTES_PER_CYCLE
            consider(staged, cycles(x, self.dot, 0, x.n, x.n) + writing, shares_b=True)
        _, main, duration, grid, parts, shares_b = min(options, key=itemgetter(0))
        return self._finer(main, nc, grid, duration, threads), parts, shares_b

    def _finer(self, x: Matrices, nc: int, grid: Grid, duration: int, threads: int) -> Grid:
        """Among many threads one is sure to be slow.

        Emerald Rapids, 2048 x 2048 x 2048 on 16 threads: 14 ms in 64 tasks, and 17 in 16.
        """
        if is_by_items(x.items, threads) or duration < _LEAST_FOR_FINER:
            return grid
        limit, (rows, columns) = (
            duration * (1 + min(threads / _USUAL_THREADS, 1) * self.pace.finer_percent / 100),
            self.piece(x, grid),
        )
        down, across = ceil_div(x.m, rows), ceil_div(x.n, columns)
        finer = ((down * i, across * j) for i, j in ((1, 4), (4, 1), (1, 2), (2, 1)))
        return next((g for g in finer if self._duration(x, nc, g, threads) < limit), grid)

    def _duration(self, x: Matrices, nc: int, grid: Grid, threads: int) -> int:
        m, n, (rows, columns) = x.m, x.n, self.piece(x, grid)
        count = x.items * (-m // rows) * (-n // columns)
        each = cycles(x, self.dot, rows if rows < m else m, columns if columns < n else n, nc)
        return -(-count // threads) * each + (count > threads) * threads * _HELPING_CYCLES
