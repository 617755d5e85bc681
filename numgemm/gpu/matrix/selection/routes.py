"""Chooses how a selection runs on matrix instructions. These are pure functions, and need no GPU.

Columns are shared out to fill the device. An entry costs far more than a score that stays out, and each
share must find its own best. But one share of many seldom holds more than a few of a row's best. So a first
pass keeps short lists, and a second returns only to the shares where they proved too short.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from numgemm.core.problems import OUT, A, Selection
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.kernel import RESERVED_BYTES, WORD, DeviceLimits
from numgemm.gpu.matrix.selection.kernel import SelectionTile
from numgemm.gpu.matrix.selection.order import MOST_COLUMNS
from numgemm.gpu.portable.counting import FEW
from numgemm.gpu.portable.merging import FAN
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.panels import STEP_BYTES

TILES = (
    SelectionTile(128, 128, warps=4, stages=2, resident=2),
    SelectionTile(128, 64, warps=8, stages=2, resident=2),
    SelectionTile(64, 64, warps=4, stages=2, resident=4),
    SelectionTile(32, 64, warps=2, stages=3, resident=4),
)

MOST_SCRATCH_BYTES = 64 << 20

_LONGEST_LIST = 128  # of the first pass. Sorting it takes time by the square
_COLUMNS_AN_ENTRY, _DEEP = 1000, 16
_WAVES = 4
_RETURNS = 0.1  # how many lists of a random table may be expected to prove too short

# Times on an H200, in units of one score's at two steps of K.
_ENTRY, _LEVEL, _LAUNCH = 20, 4, 40_000


class SelectionRoute(NamedTuple):
    tile: SelectionTile
    shares: int  # of the columns. Each has at least `room`
    room: int  # of the first pass's lists. With less than `kept`, there is a second pass


def tiles(instruction: Instruction) -> list[SelectionTile]:
    """A step that comes through registers has arrived before the next starts, so two stages do."""
    return [tile if instruction.copies_ahead else tile._replace(stages=2) for tile in TILES]


def bands(problem: Selection, tile: SelectionTile) -> int:
    return math.prod(problem.product.batch) * ceil_div(problem.product.m, tile.rows)


def choose(problem: Selection, instruction: Instruction, limits: DeviceLimits) -> SelectionRoute | None:
    """The cheapest route, or None to leave the selection to products in blocks."""
    product = problem.product
    if not product.k or max(_rows(problem), product.n, product.k) > MOST_COLUMNS or _suits_blocks(problem):
        return None
    fitting = [tile for tile in tiles(instruction) if tile.local_bytes(problem.kept) <= limits.local_bytes]
    filled = [tile for tile in fitting if tile.rows < 2 * product.m] or fitting[-1:]
    routes = [x for tile in filled for x in _routes(problem, tile, limits) if x.room <= _LONGEST_LIST]
    return min(routes, key=lambda route: _cost(problem, route, limits), default=None)


def _suits_blocks(problem: Selection) -> bool:
    """Whether entries are common, or the scores are far fewer than the factors' elements."""
    m, n, k = problem.product[1:4]
    return (problem.kept > FEW and n < _COLUMNS_AN_ENTRY * problem.kept) or _DEEP * m * n <= k * (m + n)


def is_mostly_product(problem: Selection) -> bool:
    """Whether wgmma saves more than it costs to store the scores. They were level at K = 1024 and k = 10."""
    product = problem.product
    return product.m >= 128 and product.k * product.dtypes[A].itemsize > 256 * max(problem.kept, 10)


def _rows(problem: Selection) -> int:
    return math.prod(problem.product.batch) * problem.product.m


def _routes(problem: Selection, tile: SelectionTile, limits: DeviceLimits) -> Iterator[SelectionRoute]:
    product, kept, rows = problem.product, problem.kept, _rows(problem)
    list_bytes = kept * (WORD + product.dtypes[OUT].itemsize) + 2 * WORD
    affordable = MOST_SCRATCH_BYTES // (rows * list_bytes) * 3 // 4 - 1  # merging takes the rest
    count = product.n // tile.columns
    filling = (limits.units * x // bands(problem, tile) for x in range(tile.resident * _WAVES + 1))
    for shares in sorted({max(1, min(x, affordable, count // 2)) for x in filling}):
        for room in {kept, _likely_room(kept, rows, shares)}:
            if shares == 1 or room <= (count // shares - 1) * tile.columns:
                yield SelectionRoute(tile, shares, room)


def _likely_room(kept: int, rows: int, shares: int) -> int:
    """A share holds `x` of a row's best with a chance of at most `comb(kept, x) / shares**x`."""
    too_short = float(rows * shares)
    for room in range(1, kept // 2 + 1):  # a smaller saving would not repay a return
        too_short *= (kept + 1 - room) / (room * shares)
        if too_short < _RETURNS:
            return room
    return kept


def _cost(problem: Selection, route: SelectionRoute, limits: DeviceLimits) -> float:
    product, (tile, shares, room) = problem.product, route
    fitting = (limits.local_bytes + RESERVED_BYTES) // (tile.local_bytes(room) + RESERVED_BYTES)
    each = ceil_div(bands(problem, tile) * shares, limits.units)
    resident = min(tile.resident, fitting, each)
    rows = (
        ceil_div(each, resident) * math.sqrt(resident * tile.resident) * tile.rows
    )  # fewer groups wait more
    columns = ceil_div(product.n, shares * tile.columns) * tile.columns
    steps = ceil_div(product.k * product.dtypes[A].itemsize, STEP_BYTES)
    scores = columns * (1 + steps) / 3 * (0.5 + 32 / tile.rows + 32 / tile.columns)
    # A warp serves several rows' entries at once, but the rarer they become, the fewer of them coincide.
    entries = room * math.log(math.e * columns / room) ** 2 * math.sqrt(min(1, product.m / tile.rows))
    launches = (1 + math.ceil(math.log(shares, FAN))) * (1 if room == problem.kept else 2)
    return rows * (scores + entries * (_ENTRY + _LEVEL * math.log2(room))) + launches * _LAUNCH
