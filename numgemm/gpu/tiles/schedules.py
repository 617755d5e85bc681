"""Schedules give each group its place: which part of which matrix it computes."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

from numgemm.codegen.values import Value, ValueLike, minimum
from numgemm.core.problems import A, Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Strided, divide
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.tiles.picks import count_downs


class Extent(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...


def count_tiles(problem: Product, tile: Extent) -> int:
    if gathering_of(problem).has_picks:
        return count_downs(problem, tile.rows) * ceil_div(problem.n, tile.columns)
    return math.prod(problem.batch) * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns)


def usual_tiles(problem: Product, tile: Extent) -> int:
    """An estimate of the tiles. Each matrix that rows pick needs one, and leaves half a tile empty."""
    if not gathering_of(problem).has_picks:
        return count_tiles(problem, tile)
    picked = least(problem.batch[0], problem.m)
    return greatest(picked, problem.m // tile.rows + picked // 2) * ceil_div(problem.n, tile.columns)


def in_bands(index: Value, downs: Value, acrosses: Value, height: ValueLike) -> tuple[Value, Value]:
    """The row and column of one of `downs` by `acrosses` tiles, which are counted down bands of that height.

    The tiles of a band run together, and so share what they read in the cache.
    """
    band, index = divide(index, acrosses * height)
    across, down = divide(index, minimum(downs - band * height, height))
    return band * height + down, across


class TilePlace(NamedTuple):
    """Where a tile of a product lies. Sources and sinks know a schedule only by this."""

    arguments: Arguments
    matrix: Value  # a flat index of the outer axes
    top: Value
    left: Value
    m: Value  # where the rows end
    n: Value

    def lines(self, side: int, slot: int, address: Value) -> tuple[Strided, Value]:
        """The tile's rows of a slot on the side `A`, or its columns on the side `B`, and how many exist.

        They are the rows of the matrix that it gives.
        """
        if side == A:
            return self.arguments.rows(slot, address).below(self.top), self.m - self.top
        matrix = Strided(address, self.arguments.stride(slot, COLUMNS), self.arguments.stride(slot, ROWS))
        return matrix.below(self.left), self.n - self.left


def banded_place(arguments: Arguments, index: Value, tile: Extent, height: int) -> TilePlace:
    """The usual schedule: each group has one tile, matrix after matrix."""
    n = arguments.size(COLUMNS)
    downs, acrosses = arguments.downs(tile.rows), ceil_div(n, tile.columns)
    matrix, index = divide(index, downs * acrosses)
    down, across = in_bands(index, downs, acrosses, height)
    matrix, top, m = arguments.span(matrix, down, tile.rows)
    return TilePlace(arguments, matrix, top, across * tile.columns, m, n)
