"""The family of attention. With few rows, groups share the keys, and a second kernel joins their parts."""

from __future__ import annotations

import math
from typing import Any

from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT, Attention, Problem
from numgemm.core.strides import ceil_div, dense, round_up
from numgemm.gpu.common.commands import SCRATCH, Grid, Launch, Place, command, slots
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.portable.joining import JOINED, JoinKernel
from numgemm.gpu.portable.softmax_tiles import AttentionKernel, AttentionTile
from numgemm.gpu.tiles.heads import AttentionFields
from numgemm.gpu.tiles.means import FIRST_MEAN

_FEW_ROWS = 24  # up to which the thin tile wastes less
_GROUPS_A_UNIT = 4
_LEAST_STEPS = 2  # of a part


def _tiles(working: DType, limits: DeviceLimits) -> list[AttentionTile]:
    """For many rows, and for few. One more row for each thread would spill."""
    lanes = VECTOR_BYTES // working.itemsize
    tiles = [AttentionTile(16, 16, 3, lanes), AttentionTile(8, 16, 1, lanes)]
    if limits.is_lean:
        tiles = [AttentionTile(16, 16, 2, lanes), AttentionTile(16, 16, 1, lanes)]
    fitting = [x for x in tiles if x.threads <= limits.threads and x.local_bytes <= limits.local_bytes]
    return fitting if fitting and limits.is_gpu else [AttentionTile(8, 8, 2, lanes)]


def _kernel(problem: Attention, tile: AttentionTile) -> AttentionKernel:
    return AttentionKernel(tuple(dtype.name for dtype in (*problem.dtypes, problem.working)), tile)


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Attention):
        for tile in _tiles(problem.working, machine.limits):
            machine.load(_kernel(problem, tile))
        machine.load(JoinKernel(problem.working, problem.dtypes[OUT]))


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Attention):
        return None
    n, count, limits = max(problem.n, 1), problem.heads * problem.m, machine.limits
    tile = _tiles(problem.working, limits)[-1 if count <= _FEW_ROWS else 0]
    groups = math.prod(problem.batch) * ceil_div(count, tile.rows) * ceil_div(problem.e, tile.columns)
    if 2 * groups <= _GROUPS_A_UNIT * limits.units:  # so that a cache that grows compiles nothing
        machine.load(JoinKernel(problem.working, problem.dtypes[OUT]))
    wanted = min(_GROUPS_A_UNIT * limits.units // groups, n // (_LEAST_STEPS * tile.side))
    length = round_up(ceil_div(n, max(wanted, 1)), tile.side)
    name = f"portable attention {tile.rows}x{tile.side}"
    kernel, grid = _kernel(problem, tile), Grid(groups * ceil_div(n, length))
    return launch(machine, problem, name, kernel, grid, length)


def launch(
    machine: Machine, problem: Attention, name: str, kernel: Any, grid: Grid, length: int, *more_fields: int
) -> Launch:
    """Of a kernel whose groups each take a part of the keys of that length."""
    n, shape = problem.n, (*problem.batch, problem.heads, problem.m, problem.e)
    parts, reach = ceil_div(max(n, 1), length), n - problem.m if problem.causal else n
    row = FIRST_MEAN + round_up(problem.e, JOINED)
    part_stride, *scratch = dense((parts, *shape[:-1], row), problem.working.itemsize)
    fields = AttentionFields(n, problem.d, reach, length, part_stride if parts > 1 else 0)
    fixed = kernel.block.encode((*fields, *more_fields), shape, (*problem.strides, tuple(scratch)))
    places = *slots(len(problem.dtypes)), SCRATCH if parts > 1 else Place(OUT)
    first = command(machine.load(kernel), grid, *places, fixed)
    if parts == 1:
        return Launch(f"{machine.device} {name}", [first])
    joining, runs = JoinKernel(problem.working, problem.dtypes[OUT]), ceil_div(problem.e, JOINED)
    grid = Grid(ceil_div(math.prod(shape[:-1]) * runs, joining.needs.threads))
    fixed = joining.block.encode((parts, part_stride), shape, (problem.strides[OUT], tuple(scratch)))
    join = command(machine.load(joining), grid, Place(OUT), SCRATCH, fixed)
    return Launch(f"{machine.device} {name}, keys in {parts} parts", [first, join], parts * part_stride)
