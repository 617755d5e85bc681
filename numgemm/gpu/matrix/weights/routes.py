"""Chooses the tile and the shares of K. These are pure functions, and need no GPU."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from numgemm.core.dtypes import FLOAT8S, HALVES
from numgemm.core.problems import Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.costs import cheapest, ticks
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import RESERVED_BYTES, DeviceLimits
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.matrix.offers import Route
from numgemm.gpu.matrix.weights.design import WeightTile
from numgemm.gpu.matrix.weights.kernel import WeightKernel
from numgemm.gpu.matrix.weights.scaling import OF_ROWS
from numgemm.gpu.matrix.weights.stages import groups_a_piece
from numgemm.gpu.portable.routes import expected_time
from numgemm.gpu.tiles.picks import Picks
from numgemm.gpu.tiles.schedules import usual_tiles

_MOST_SUMS, _MOST_IN_PASSES = 128, 160  # in a thread's registers
_BURDEN = 32  # the sums that make way for each thing that needs more of those
_PASS_ROWS, _CROWDED_ROWS = 64, 192
_LEAST_OVERLAPPED = 32  # elements of K. Shorter pieces gained nothing
_MOST_STAGES, _ENOUGH_STAGES = 6, 3
_MOST_SHARES, _FEW_ROWS = 8, 16
_MOST = 2**27  # sizes, and the bytes of a line, are int32

# Microseconds on one multiprocessor of an H200, for 128 x 128 weights.
_SQUARE = 128
_BYTES_TIME = 0.5  # of integer bytes beside few rows, which wait for memory alone
_PASS_TIME = 0.06  # for each but the first
_FETCHING_TIME = 0.0015  # of a row of activations once more, for a narrower tile
# For each group, and for each of its results.
_GROUP_TIME, _RESULT_TIME = 2.2, 5e-5
_CLUSTER_TIME, _LAUNCH_TIME = 1.5, 3.0
_COPY_CALL = 10.0  # much of it on the host
_BYTE_TIME = 7e-5  # of scratch, read or written


WeightRoute = Route[WeightKernel]


def fitted(kernel: WeightKernel, limits: DeviceLimits) -> WeightKernel | None:
    """The kernel with as many stages as fit, or None. If few fit, it gets smaller stages or more room."""
    scaling, copies_ahead = kernel.scaling, kernel.multiplier.instruction.copies_ahead
    strip = kernel.multiplier.strip
    strips = kernel.tile.columns // kernel.tile.warps_across // strip
    kernel = dataclasses.replace(kernel, tile=(tile := _in_passes(kernel)))
    running = (strips + scaling.sums_rows) * (1 + tile.overlaps) / tile.passes
    sums = (strips * scaling.by_piece + running) * tile.rows
    sums *= strip / tile.warp
    reads_rows = scaling.word_count(OF_ROWS) > 1 if tile.overlaps else scaling.needs_whole_groups
    burdens = kernel.parts > 1, scaling.sums_rows, reads_rows, not copies_ahead
    sums += _BURDEN // 2 * (scaling.by_piece and kernel.table_bytes > 0)
    if sums + sum(burdens) * _BURDEN > (_MOST_SUMS if tile.passes == 1 else _MOST_IN_PASSES):
        return None
    if tile.warps_deep == 2 and scaling.unpacking.paired:  # Its few warps would decode too slowly.
        return None
    if kernel.kind is Picks and tile.rows == _CROWDED_ROWS and scaling.by_piece:
        return None  # It would spill, and its neighbours in size are as quick.
    most = _MOST_STAGES if copies_ahead else 2
    fitting = [x for x in (_staged(x, limits, most) for x in _variants(kernel)) if x]
    return max(fitting, key=lambda x: min(x.tile.stages, _ENOUGH_STAGES), default=None)


def _in_passes(kernel: WeightKernel) -> WeightTile:
    """Where scaling the sums is much of the work, it runs beside the next pass."""
    tile, scaling = kernel.tile, kernel.scaling
    if not scaling.by_piece:
        return tile._replace(passes=1)
    is_heavy = (
        _LEAST_OVERLAPPED <= kernel.piece < tile.unit or scaling.needs_whole_groups or scaling.sums_rows
    )
    if not (is_heavy and kernel.multiplier.runs_ahead and tile.rows >= 2 * _PASS_ROWS):
        return tile
    return tile._replace(passes=tile.rows // _PASS_ROWS * (1 + scaling.sums_rows), overlaps=True)


def _variants(kernel: WeightKernel) -> Iterator[WeightKernel]:
    tile, unpacking = kernel.tile, kernel.scaling.unpacking
    can_halve = unpacking.target in HALVES and (tile.warps_deep > 1 or not unpacking.paired)
    can_halve &= kernel.piece < tile.unit or not kernel.scaling.needs_whole_groups
    for resident in range(tile.resident, 0, -1):
        for unit in (tile.unit, tile.unit // 2)[: 1 + can_halve]:
            own = tile._replace(resident=resident, unit=unit)
            yield dataclasses.replace(kernel, tile=own, piece=min(kernel.piece, unit))


def _staged(kernel: WeightKernel, limits: DeviceLimits, most: int) -> WeightKernel | None:
    room = (limits.local_bytes + RESERVED_BYTES) // kernel.tile.resident - RESERVED_BYTES
    stages = min((room - kernel.transport.own_bytes - kernel.table_bytes) // kernel.layout.size, most)
    kernel = dataclasses.replace(kernel, tile=kernel.tile._replace(stages=stages))
    return kernel if stages >= 2 and kernel.needs.local_bytes <= room else None


def choose(
    problem: Product, kernels: Sequence[WeightKernel], limits: DeviceLimits, copied: Sequence[Lines]
) -> WeightRoute | None:
    """The quickest route, or None to leave the product to the portable kernels."""
    if problem.m <= _FEW_ROWS:
        kernels = [x for x in kernels if x.tile.rows <= _FEW_ROWS] or kernels
    tiles = [usual_tiles(problem, x.tile) for x in kernels]
    largest = functools.reduce(greatest, [problem.m, problem.n, problem.k, *tiles])
    has_ratio = groups_a_piece(problem, min(x.piece for x in kernels)) is not None
    if not problem.k or largest > _MOST or not has_ratio or any(x.is_broadcast for x in copied):
        return None
    times = [
        time
        for x, count in zip(kernels, tiles, strict=True)
        for time in _times(problem, x, count, limits.units)
    ]
    index, time = cheapest(times)
    call = _LAUNCH_TIME if gathering_of(problem).has_picks else _COPY_CALL  # Picks need scratch in any case.
    time += sum(ticks(call) + x.copy_bytes * ticks(2 * _BYTE_TIME / limits.units) for x in copied)
    if time >= expected_time(problem, limits):
        return None
    return Route(kernels[index // _MOST_SHARES], index % _MOST_SHARES + 1)


def _times(problem: Product, kernel: WeightKernel, tiles: int, units: int) -> Iterator[int]:
    """The time for each number of shares. Where tiles fill the device, more shares count as no gain."""
    tile, (decoding, row), k = kernel.tile, kernel.multiplier.times, int(problem.k)
    row += max(_SQUARE / tile.columns - 1, 0) * _FETCHING_TIME
    square = decoding + (tile.passes - 1) * _PASS_TIME * (not tile.overlaps) + tile.rows * kernel.parts * row
    unpacking = kernel.scaling.unpacking
    if tile.rows <= _FEW_ROWS and not unpacking.paired and unpacking.stored not in FLOAT8S:
        square = _BYTES_TIME
    ending = _GROUP_TIME / tile.resident + tile.rows * tile.columns * _RESULT_TIME
    once = ticks(_GROUP_TIME * (1 - 1 / tile.resident))
    is_full = least(tiles // (units * tile.resident), 1)
    for shares in range(1, _MOST_SHARES + 1):
        group = ceil_div(k, shares * tile.step) * tile.step * tile.columns / _SQUARE**2 * square + ending
        usable, adding = units, 0
        if shares > 1 and kernel.transport.clusters:
            # A cluster lies within one group of multiprocessors, so large ones cannot use them all. Its
            # groups may also share one that has room for several.
            group = group * tile.resident + _CLUSTER_TIME
            usable = max(units if shares == 2 else units * 3 // 4, 1)
        elif shares > 1:
            scratch = math.prod(problem.shape) * (shares * 4)
            adding = ticks(_LAUNCH_TIME) + scratch * ticks(2 * _BYTE_TIME / units)
        busiest = ceil_div(tiles * shares, usable)
        if shares == 1 and tile.rows <= _FEW_ROWS:  # Such a group is no quicker for having fewer neighbours.
            busiest = (greatest if unpacking.paired else round_up)(busiest, tile.resident)
        time = busiest * ticks(group) + adding + once
        if shares == 1:
            whole, ruled_out = time, is_full * time
        if shares == 1 or kernel.transport.clusters or not gathering_of(problem).has_picks:
            yield time if shares == 1 else time + ruled_out
        else:
            yield whole  # Picked rows have no place in the shares' scratch.
