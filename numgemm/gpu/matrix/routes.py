"""Chooses how the matrix kernel runs a product. These are pure functions, and need no GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numgemm.core.problems import A, Product
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.costs import ticks
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.matrix.kernel import MatrixTile
from numgemm.gpu.matrix.offers import Route
from numgemm.gpu.portable import routes as portable
from numgemm.gpu.tiles.instructions import Instruction
from numgemm.gpu.tiles.panels import STEP_BYTES
from numgemm.gpu.tiles.schedules import count_tiles

_MOST = 2**30  # sizes and indices are int32
_LEAST_ACROSS = 64  # lines that must lie side by side to fill the banks of local memory
_SHARES = (1, 2, 3, 4, 8, 16, 32, 64, 128)

# Fitted to every route's time on 80 shapes, on an H200. Times are microseconds, and rates are for one
# multiprocessor and microsecond.
_PRODUCT_RATE, _WIDE_RATE = 47_000, 22_000  # sums through one step of K, and the same in float64
_LINE_RATE = 1100  # lines through one step
_GATHER_RATE = 7400  # elements that are read one by one
_STORE_RATE = 10_000  # sums through a plain epilogue
_MEMORY_RATE, _COPY_RATE, _SHARE_RATE = 34_000, 11_000, 15_000  # bytes
_START, _LATENCY, _GATHER_WAIT = 1.2, 0.83, 0.079  # of a group; of a step; of each line that a warp gathers
_LAUNCH = 6.0  # of a further kernel: 3.2 on the device, and a little for what it costs the host


MatrixRoute = Route[MatrixTile]


def orders(instruction: Instruction, lines: int) -> list[bool]:
    """Whether a panel of so many lines runs along K: the answers that have a kernel."""
    return [True, False] if instruction.transposes and lines >= _LEAST_ACROSS else [True]


def along_k(factor: Lines, instruction: Instruction, lines: int) -> bool:
    return factor.is_along_k or False not in orders(instruction, lines)


def share_length(problem: Product, shares: int) -> int:
    depth = STEP_BYTES // problem.dtypes[A].itemsize
    return ceil_div(problem.k, shares * depth) * depth


def choose(
    problem: Product,
    instruction: Instruction,
    tiles: Sequence[MatrixTile],
    limits: DeviceLimits,
    aligned: Sequence[bool],
) -> MatrixRoute | None:
    """The quickest route, or None if the portable kernels win. `aligned` is for the factors' addresses."""
    largest = max(problem.m, problem.n, problem.k, *(count_tiles(problem, x) for x in tiles))
    if not problem.k or largest > _MOST:
        return None
    times: dict[MatrixRoute | None, float] = {None: _portable_time(problem, limits)}
    for tile in tiles:
        times |= _estimates(problem, instruction, tile, limits, aligned)
    return min(times, key=times.__getitem__)


def _estimates(
    problem: Product,
    instruction: Instruction,
    tile: MatrixTile,
    limits: DeviceLimits,
    aligned: Sequence[bool],
) -> Iterator[tuple[MatrixRoute, float]]:
    """The routes on one tile, each with its time."""
    sides = zip(Lines.of(problem), (tile.rows, tile.columns), aligned, strict=True)
    ways = [_ways(factor, instruction, lines, is_aligned, limits) for factor, lines, is_aligned in sides]
    tiles, memory = count_tiles(problem, tile), _memory_time(problem, limits)
    room = 0 if gathering_of(problem).has_picks else 2 * limits.units * tile.resident
    wanted = [n for n in _SHARES if n == 1 or n * tiles <= room]
    for shares in sorted({ceil_div(problem.k, share_length(problem, n)) for n in wanted}):
        busiest, summing = ceil_div(tiles * shares, limits.units), _sum_time(problem, shares, limits)
        for a, b in itertools.product(*ways):
            kernel = math.hypot(_group_time(problem, tile, shares, busiest, a.gathered + b.gathered), memory)
            yield Route(tile, shares, (a.copies, b.copies)), a.time + b.time + kernel + summing


class _Way(NamedTuple):
    """How a factor reaches its panel."""

    gathered: int = 0  # the lines that are read element by element
    copies: bool = False
    time: float = 0.0


def _ways(
    factor: Lines, instruction: Instruction, lines: int, aligned: bool, limits: DeviceLimits
) -> list[_Way]:
    if aligned and factor.has_chunks(along_k(factor, instruction, lines)):
        return [_Way()]
    copy = _Way(copies=True, time=_LAUNCH + factor.copy_bytes / (_COPY_RATE * limits.units))
    return [_Way(gathered=lines), *[copy] * (not (factor.is_broadcast or factor.gathering))]


def _group_time(problem: Product, tile: MatrixTile, shares: int, groups: int, gathered: int) -> float:
    """The time of one multiprocessor's groups, which share its work and wait for memory side by side."""
    size, sums = problem.dtypes[A].itemsize, tile.rows * tile.columns
    steps = share_length(problem, shares) * size // STEP_BYTES
    step = sums / (_WIDE_RATE if size == 8 else _PRODUCT_RATE) + (tile.rows + tile.columns) / _LINE_RATE
    working = groups * (steps * (step + gathered * STEP_BYTES / size / _GATHER_RATE) + sums / _STORE_RATE)
    wait = _LATENCY / tile.stages + gathered / tile.warps * _GATHER_WAIT
    return math.hypot(working, ceil_div(groups, tile.resident) * (steps * wait + _START))


def _memory_time(problem: Product, limits: DeviceLimits) -> float:
    return sum(x.stored_bytes for x in Lines.of(problem)) / (_MEMORY_RATE * limits.units)


def _sum_time(problem: Product, shares: int, limits: DeviceLimits) -> float:
    written = shares * math.prod(problem.shape) * problem.accumulator.itemsize
    return _LAUNCH + written / (_SHARE_RATE * limits.units) if shares > 1 else 0


def _portable_time(problem: Product, limits: DeviceLimits) -> float:
    return math.hypot(portable.expected_time(problem, limits) / ticks(1), _memory_time(problem, limits))
