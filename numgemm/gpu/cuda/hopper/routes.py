"""Chooses how a product runs. These are pure functions of its description, and need no GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from numgemm.core.dtypes import BOOL, BYTES, FLOAT8S, FLOAT32, HALVES, INT32
from numgemm.core.problems import OUT, A, B, Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.costs import cheapest, ticks
from numgemm.gpu.common.gathering import gathering_of, usual_rows
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.cuda.hopper.matrices import MAX_SIZE, MAX_STRIDE, Matrix, factors, transposed
from numgemm.gpu.cuda.hopper.tiles import BOX, TERMS, TINY, HopperTile, depth, parts, tiles_for
from numgemm.gpu.portable.routes import adding_time, expected_time
from numgemm.gpu.tiles.schedules import count_tiles

_SHALLOW = 16  # A tile's step is mostly padding for so short a K.
_FEW_ROWS = 4  # of each matrix that rows pick
_LEAST_FLOAT8_PRODUCTS = 34 * 10**6
_LEAST_LINES = 12  # A factor with fewer rows or columns takes as long, since it waits for the other.
_LEAST_SHARE = 4  # steps
_MAX_SPLITS = 8  # the largest cluster that every Hopper GPU schedules

# Fitted to every route's time on 80 shapes, on an H100 and an H200. Rates are per microsecond.
_PRODUCT_RATE = 58_000  # sums that a multiprocessor takes through one step of K
_STORE_RATE, _FLOAT32_STORE_RATE = 12_500, 5500  # sums that it takes through a plain epilogue
_LINE_RATE = 720  # lines that it gets from L2 while all the others do too
_LEAST_STEP, _GATHERED_STEP = 0.1, 0.28
_GATHERING_WAIT = 0.55  # in each step, which the blocks of a multiprocessor spend side by side
_CHUNK_RATE, _ELEMENT_RATE = 450, 42  # gathered rows that a block's copiers take through one step
_PADDING = 0.32  # of a box of `b` that TMA must fill up with zeros, line by line
_FINDING = 1.0  # of a tile's rows
_COPY_RATE = 3.2e6  # bytes read or written
_START = 2.0
_COPY_CALL, _SPLITTING_CALL = 1.5, 3.0  # Splitting float32 takes several more launches.


class HopperRoute(NamedTuple):
    tile: HopperTile
    pair: int = 1
    splits: int = 1
    residents: int = 1  # blocks on a multiprocessor, which share its memory
    gathers: bool = False
    transposes: bool = False
    shares: int = 1  # of K, which meet in scratch. There can be more of them than of `splits`

    def grid(self, problem: Product) -> tuple[int, int]:
        """The rows and columns of tiles, or of pairs of them, in each matrix."""
        return ceil_div(problem.m, self.tile.rows * self.pair), ceil_div(problem.n, self.tile.columns)

    def tiles(self, problem: Product) -> int:
        return count_tiles(problem, self.tile._replace(rows=self.tile.rows * self.pair))

    def __str__(self) -> str:
        notes = {
            ", in pairs": self.pair > 1,
            f", K in {self.splits} parts": self.splits > 1,
            ", gathering": self.gathers,
            ", groups joined": self.tile.joined > 0,
            ", transposed": self.transposes,
        }
        return f"{self.tile.rows}x{self.tile.columns}" + "".join(
            note for note, holds in notes.items() if holds
        )


def has_kernel(problem: Product) -> bool:
    """Whether the tensor cores can multiply these types."""
    a, b = problem.dtypes[A], problem.dtypes[B]
    if problem.gathering and a in (BOOL, FLOAT32):  # which are read only from copies
        return False
    if a in BYTES and b in BYTES:
        return problem.accumulator == INT32
    is_plain = problem.accumulator == FLOAT32 and not (problem.a_decode or problem.b_decode)
    return is_plain and ({a, b} <= FLOAT8S or (a == b and (a in HALVES or a == FLOAT32)))


def choose(problem: Product, limits: DeviceLimits) -> HopperRoute | None:
    """The route, or None for the portable kernels."""
    if not is_possible(problem) or _suits_portable(problem):
        return None
    # fp8 sums keep fewer bits on the tensor cores, which gains nothing where a launch takes longer.
    if problem.dtypes[A] in FLOAT8S and _padded_products(problem) < _LEAST_FLOAT8_PRODUCTS:
        return None
    given, units = problem, limits.units
    # The epilogue stores runs along the rows.
    down, across = problem.strides[OUT][-2:]
    transposes = 0 < abs(down) < abs(across) and problem.b_layout is None and not problem.gathering
    problem = transposed(problem) if transposes else problem
    a, b = map(_copy_time, factors(problem))

    def copies(route: HopperRoute) -> int:
        return b if route.gathers else a + b

    routes = [*candidates(problem, units)]
    index, time = cheapest([copies(route) + _kernel_time(problem, route, units) for route in routes])
    best = routes[index]
    has_few_tiles = best.shares > 1 or best.splits == _MAX_SPLITS > 4 * best.tiles(problem)
    is_mostly_padding = problem.k <= _SHALLOW or usual_rows(problem) <= _FEW_ROWS < problem.m
    is_doubtful = copies(best) or best.gathers or has_few_tiles or is_mostly_padding
    if is_doubtful and expected_time(given, limits) < time + ticks(_START):
        return None
    return best._replace(transposes=transposes)


def _padded_products(problem: Product) -> int:
    """The multiplications, as if each factor had at least `_LEAST_LINES`."""
    rows, columns = (greatest(size, _LEAST_LINES) for size in (problem.m, problem.n))
    return (1 if gathering_of(problem).has_picks else math.prod(problem.batch)) * rows * columns * problem.k


def candidates(problem: Product, units: int) -> Iterator[HopperRoute]:
    steps = ceil_div(problem.k, depth(problem.dtypes[A]))
    for tile in tiles_for(problem.dtypes[A], bool(problem.gathering), gathering_of(problem).joined):
        tiles = HopperRoute(tile).tiles(problem)
        routes = [HopperRoute(tile, residents=least(ceil_div(tiles, units), tile.max_residents))]
        if tile.can_pair and problem.m > tile.rows and not gathering_of(problem).has_picks:
            routes.append(HopperRoute(tile, pair=2))
        if tile.can_split:
            # A cluster lies within one group of multiprocessors, so large ones cannot use them all.
            counts = range(2, least(_MAX_SPLITS, steps) + 1)
            routes += [
                HopperRoute(tile, splits=n) for n in counts if tiles * n <= units * (1 if n == 2 else 0.75)
            ]
        if can_share(problem, tile) and 2 * tiles <= units * tile.max_residents:
            for residents in (1, tile.max_residents):
                shares = greatest(least(units * residents // tiles, steps // _LEAST_SHARE), 1)
                routes.append(HopperRoute(tile, residents=residents, shares=shares))
        yield from routes
        if tile.can_gather and factors(problem)[0].in_place() is None:
            yield from (route._replace(gathers=True) for route in routes)


def can_share(problem: Product, tile: HopperTile) -> bool:
    """Picked rows have no place in the shares' scratch."""
    return tile.can_split and not tile.joined and not gathering_of(problem).has_picks


def is_possible(problem: Product) -> bool:
    """Whether the types have a kernel, and the sizes fit its integers and TMA's."""
    tiles = count_tiles(problem, TINY)
    # Sizes are int32, with room to step past the end. A copy of a float32 line is three times as long.
    fits = all(x <= MAX_SIZE for x in (problem.m, problem.n, 3 * problem.k, 2 * tiles))
    copy_bytes = 6 * greatest(problem.m, problem.n) * (problem.k + BOX)
    return has_kernel(problem) and problem.k > 0 and fits and copy_bytes <= MAX_STRIDE


def _suits_portable(problem: Product) -> bool:
    a, b = factors(problem)
    # A copy triples the traffic of a factor, which is all the cost when few lines meet it. Only in 16 bits
    # can that still be quicker than the direct kernel.
    is_skinny = any(x.needs_copy and y.lines <= 8 < x.lines for x, y in ((a, b), (b, a)))
    wasteful = is_skinny and a.dtype not in HALVES
    # A stack of 20 x 20 matrices ran three times as fast there, and one of 32 x 32 at a quarter of the speed.
    tiny = greatest(usual_rows(problem), problem.n) <= 24 and problem.k <= 64
    return wasteful or tiny or a.is_broadcast or b.is_broadcast or not gathering_of(problem).suits_tiles


def _copy_time(matrix: Matrix) -> int:
    if not matrix.needs_copy:
        return 0
    call = _SPLITTING_CALL if matrix.converts else _COPY_CALL
    return ticks(call) + (matrix.stored_bytes + matrix.copy_bytes) * ticks(1 / _COPY_RATE)


def _kernel_time(problem: Product, route: HopperRoute, units: int) -> int:
    """An estimate without what all routes share."""
    tile, dtype = route.tile, problem.dtypes[A]
    sums, parts_of_k = tile.rows * tile.columns, route.splits * route.shares
    blocks = route.tiles(problem) * route.pair * parts_of_k
    waves, steps = ceil_div(blocks, units), ceil_div(ceil_div(problem.k, depth(dtype)), parts_of_k)
    terms = len(TERMS) if dtype == FLOAT32 else 1
    step = _GATHERED_STEP if route.gathers else max(terms * sums / _PRODUCT_RATE, _LEAST_STEP)
    rows = least(tile.rows, usual_rows(problem))
    lines = parts(dtype) * (rows * route.pair + least(tile.columns, problem.n))
    waiting = ceil_div(waves, route.residents) * ticks(_GATHERING_WAIT * route.gathers)
    multiplying = steps * (waves * ticks(step) + waiting)
    fetching = blocks * steps * lines * ticks(1 / (units * route.pair * _LINE_RATE))
    if tile.finds_rows and problem.n < BOX and not factors(problem)[1].is_along_k:
        fetching = greatest(fetching, blocks * steps * ticks(_PADDING * tile.columns / BOX / units))
    cluster = 0.3 * (route.pair > 1) + (0.7 + 0.25 * route.splits) * (route.splits > 1)
    # The two overlap, but not wholly.
    working = greatest(multiplying, fetching) + least(multiplying, fetching) // 10
    working += waves * ticks(sums / (_FLOAT32_STORE_RATE if dtype == FLOAT32 else _STORE_RATE))
    if tile.finds_rows:  # The copiers of blocks that share a multiprocessor wait side by side.
        rate = _CHUNK_RATE if factors(problem)[0].has_chunks(along_k=True) else _ELEMENT_RATE
        copying = ceil_div(waves, route.residents) * (steps * ticks(tile.rows / rate) + ticks(_FINDING))
        working = greatest(working, copying) + least(working, copying) // 10
    return working + ticks(cluster) + adding_time(problem, route.shares, units)
