"""Chooses how a product runs. These are pure functions of its description, and need no GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from numgemm.dtypes import BYTES, FLOAT32, FLOATS, HALVES, INT32
from numgemm.gpu.arguments import ceil_div
from numgemm.gpu.hopper.matrices import MAX_SIZE, factors, transposed
from numgemm.gpu.hopper.tiles import BOX, LINE_BYTES, Tile, depth, tiles_for
from numgemm.problems import OUT, A, B, Product

_MAX_SPLITS = 8  # the largest cluster that every Hopper GPU schedules


class Route(NamedTuple):
    tile: Tile
    pair: int = 1
    splits: int = 1
    residents: int = 1  # blocks on a multiprocessor, which share its memory
    transposes: bool = False

    def grid(self, problem: Product) -> tuple[int, int]:
        """The rows and columns of tiles, or of pairs of them, in each matrix."""
        return ceil_div(problem.m, self.tile.rows * self.pair), ceil_div(problem.n, self.tile.columns)

    def tiles(self, problem: Product) -> int:
        return math.prod((*problem.batch, *self.grid(problem)))

    def __str__(self) -> str:
        notes = {
            ", in pairs": self.pair > 1,
            f", K in {self.splits} parts": self.splits > 1,
            ", transposed": self.transposes,
        }
        return f"{self.tile.rows}x{self.tile.columns}" + "".join(
            note for note, holds in notes.items() if holds
        )


def has_kernel(problem: Product) -> bool:
    """Whether the tensor cores can multiply these types."""
    a, b = problem.dtypes[A], problem.dtypes[B]
    if a in BYTES and b in BYTES:
        return problem.accumulator == INT32
    return a == b and (a in HALVES or a == FLOAT32) and not (problem.a_decode or problem.b_decode)


def choose(problem: Product, units: int) -> Route | None:
    """The route on a GPU with `units` multiprocessors, or None for the portable kernels."""
    if not is_possible(problem) or not _is_worthwhile(problem):
        return None
    # The epilogue stores runs along the rows.
    down, across = problem.strides[OUT][-2:]
    transposes = 0 < abs(down) < abs(across) and problem.b_layout is None
    problem = transposed(problem) if transposes else problem
    best = min(candidates(problem, units), key=lambda route: _cycles(problem, route, units))
    return best._replace(transposes=transposes)


def candidates(problem: Product, units: int) -> Iterator[Route]:
    steps = ceil_div(problem.k, depth(problem.dtypes[A]))
    for tile in tiles_for(problem.dtypes[A]):
        tiles = Route(tile).tiles(problem)
        splits = range(1, min(_MAX_SPLITS, steps) + 1) if tile.can_split and not keeps_order(problem) else [1]
        for count in splits:
            residents = ceil_div(tiles * count, units)
            if count == 1 or residents <= tile.max_residents:
                yield Route(tile, splits=count, residents=min(residents, tile.max_residents))
        if tile.can_pair and problem.m > tile.rows:
            yield Route(tile, pair=2)


def keeps_order(problem: Product) -> bool:
    """With a packed `b`, the order of a float sum must not depend on the number of rows."""
    return problem.b_layout is not None and problem.accumulator in FLOATS


def is_possible(problem: Product) -> bool:
    tiles = math.prod(problem.batch) * ceil_div(problem.m, BOX) * ceil_div(problem.n, BOX)
    # A copy of a float32 line is three times as long, and splits multiply the number of steps.
    return (
        has_kernel(problem)
        and problem.k > 0
        and max(problem.m, problem.n, 3 * problem.k, 2 * tiles) <= MAX_SIZE
    )


def _is_worthwhile(problem: Product) -> bool:
    m, n, k, dtype = problem.m, problem.n, problem.k, problem.dtypes[A]
    if keeps_order(problem):
        return dtype != FLOAT32  # whose parts would be made again for each call, even for one row
    a, b = factors(problem)
    if a.is_broadcast or b.is_broadcast:
        return False
    if dtype == FLOAT32:
        return min(m, n) >= 256 and k >= 256 and math.prod(problem.batch) * m * n >= 768**2
    # A copy triples the traffic of a factor, which is all the cost when few lines meet it.
    if any(x.in_place() is None and other.lines <= 8 and x.lines > 8 for x, other in ((a, b), (b, a))):
        return False
    return m * n * k >= 16**3


def _cycles(problem: Product, route: Route, units: int) -> float:
    """An estimate for the busiest multiprocessor."""
    tile, dtype = route.tile, problem.dtypes[A]
    blocks = route.tiles(problem) * route.pair * route.splits
    steps = ceil_div(ceil_div(problem.k, depth(dtype)), route.splits)
    lines = min(tile.rows, problem.m) + min(tile.columns, problem.n) / route.pair
    step = max(tile.rows * tile.columns / 32, lines * LINE_BYTES / 36, 200)
    finish = tile.rows * tile.columns / 10 + 1500 * (route.splits > 1)
    return ceil_div(blocks, units) * (steps * step + finish)
