"""Schedules give each group its place: which part of which matrix it computes."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, minimum
from numgemm.core.dtypes import INT64
from numgemm.core.problems import A, Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Strided, divide


class Extent(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...


def count_tiles(problem: Product, tile: Extent) -> int:
    return math.prod(problem.batch) * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns)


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
        first, end, axes = (
            (self.top, self.m, (ROWS, COLUMNS)) if side == A else (self.left, self.n, (COLUMNS, ROWS))
        )
        line_stride, stride = (self.arguments.stride(slot, axis) for axis in axes)
        return Strided(address + cast(first, INT64) * line_stride, line_stride, stride), end - first


def banded_place(arguments: Arguments, index: Value, tile: Extent, height: int) -> TilePlace:
    """The usual schedule: each group has one tile, matrix after matrix."""
    m, n = arguments.size(ROWS), arguments.size(COLUMNS)
    downs, acrosses = ceil_div(m, tile.rows), ceil_div(n, tile.columns)
    matrix, index = divide(index, downs * acrosses)
    down, across = in_bands(index, downs, acrosses, height)
    return TilePlace(arguments, matrix, down * tile.rows, across * tile.columns, m, n)
