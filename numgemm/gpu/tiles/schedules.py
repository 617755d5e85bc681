"""How tiles cover a product's result, and the order in which groups take them."""

from __future__ import annotations

import math
from typing import Protocol

from numgemm.codegen.values import Value, minimum
from numgemm.core.problems import Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import divide


class Extent(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...


def count_tiles(problem: Product, tile: Extent) -> int:
    return math.prod(problem.batch) * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns)


def banded_corner(
    index: Value, downs: Value, acrosses: Value, tile: Extent, height: int
) -> tuple[Value, Value]:
    """The first row and column of one of a matrix's `downs` by `acrosses` tiles.

    Bands of `height` rows of tiles run together, and so share their columns of `b` in the cache.
    """
    band, index = divide(index, acrosses * height)
    across, down = divide(index, minimum(downs - band * height, height))
    return (band * height + down) * tile.rows, across * tile.columns
