"""The family of attention. With few rows, groups share the keys, and a second kernel joins their parts."""

from __future__ import annotations

import math
from typing import Any

from numgemm.core.dtypes import BOOL, UINT8, DType
from numgemm.core.problems import MASK, OUT, Attention, Problem
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import Strides, ceil_div, dense, round_up
from numgemm.gpu.common.commands import SCRATCH, Command, Grid, Launch, Place, command, slots
from numgemm.gpu.common.costs import cheapest
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.portable.joining import JOINED, JoinKernel
from numgemm.gpu.portable.softmax_tiles import AttentionKernel, AttentionTile
from numgemm.gpu.tiles.heads import AttentionFields
from numgemm.gpu.tiles.means import FIRST_MEAN
from numgemm.gpu.tiles.survey import GROUP_KEYS, SurveyKernel, line_bytes

_FEW_ROWS = 24  # up to which the thin tile wastes less
_LEAST_STEPS = 2  # of a part
_MOST_ROUNDS, _FEW_ROWS_ROUNDS = 3, 2  # how often the keys' parts may fill the device
_FULL_ENOUGH = 0.6  # this share of the multiprocessors draws all that memory gives
_START_STEPS, _JOIN_STEPS = 1, 2  # what a group's start and end cost, and the joining of parts
_COUNTED_ROWS = 64  # Fewer rows take about as long, since they wait for their keys.
_SURVEYED_SCORES = 2**15


def _tiles(problem: Attention, limits: DeviceLimits) -> list[AttentionTile]:
    """The tiles for many rows and for few. Each tile of the values' columns makes the scores anew."""
    lanes = VECTOR_BYTES // problem.working.itemsize
    tall = AttentionTile(8, 16, 8, lanes)
    if problem.e > tall.columns:
        tall = tall._replace(each=4, pieces=4)
    elif 4 * problem.e <= tall.columns:
        tall = tall._replace(across=8, resident=4)
    tiles = [tall, AttentionTile(8, 16, 1, lanes)]
    if limits.is_lean:
        tiles = [AttentionTile(16, 16, 2, lanes), AttentionTile(16, 16, 1, lanes)]
        tiles = tiles[all(problem.form) :]  # With every option, two rows a thread would spill too.
    fitting = [x for x in tiles if x.threads <= limits.threads and x.local_bytes <= limits.local_bytes]
    return fitting if fitting and limits.is_gpu else [AttentionTile(8, 8, 2, lanes)]


def slot_names(dtypes: tuple[DType, ...], working: DType, has_chart: bool) -> tuple[str, ...]:
    return tuple(dtype.name for dtype in (*dtypes, *[UINT8] * has_chart, working))


def _kernel(problem: Attention, tile: AttentionTile) -> AttentionKernel:
    names = slot_names(problem.dtypes, problem.working, problem.mask_type == BOOL)
    return AttentionKernel(names, problem.form, tile)


def is_worth_a_survey(problem: Attention, units: int, least_scores: int) -> bool:
    """Whether each unit has so many scores to work out that one more kernel costs little beside them."""
    rows = math.prod(problem.batch) * round_up(problem.heads * problem.m, _COUNTED_ROWS)
    return problem.mask_type == BOOL and rows * problem.n >= units * least_scores


def fewest_parts(groups: int, steps: int, slots: int, most_rounds: int) -> int:
    """The fewest parts of the keys that keep that many slots about equally busy."""

    def cost(parts: int) -> int:
        rounds = ceil_div(groups * parts, slots)
        return rounds * (ceil_div(steps, parts) + _START_STEPS) + _JOIN_STEPS * least(parts - 1, 1)

    rounds = [1] if slots // groups * groups >= _FULL_ENOUGH * slots else range(1, most_rounds + 1)
    choices = [1, *[least(greatest(x * slots // groups, 1), steps) for x in rounds]]
    return choices[cheapest([*map(cost, choices)])[0]]


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Attention):
        for tile in _tiles(problem, machine.limits):
            machine.load(_kernel(problem, tile))
        machine.load(JoinKernel(problem.working, problem.dtypes[OUT]))
        if problem.mask_type == BOOL:
            machine.load(SurveyKernel(problem.form.is_windowed))


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Attention):
        return None
    n, count, limits = max(problem.n, 1), problem.heads * problem.m, machine.limits
    tile = _tiles(problem, limits)[-1 if count <= _FEW_ROWS else 0]
    groups = math.prod(problem.batch) * ceil_div(count, tile.rows) * ceil_div(problem.e, tile.columns)
    room = limits.units * tile.resident
    if 2 * groups <= _MOST_ROUNDS * room:  # so that a cache that grows compiles nothing
        machine.load(JoinKernel(problem.working, problem.dtypes[OUT]))
    if problem.mask_type == BOOL:
        machine.load(SurveyKernel(problem.form.is_windowed))
    if count <= _FEW_ROWS:
        wanted = min(_FEW_ROWS_ROUNDS * room // groups, n // (_LEAST_STEPS * tile.side))
    else:
        wanted = fewest_parts(groups, ceil_div(n, tile.side), room, _MOST_ROUNDS)
    length = round_up(ceil_div(n, max(wanted, 1)), tile.side)
    name = f"portable attention {tile.rows}x{tile.side}"
    kernel, grid = _kernel(problem, tile), Grid(groups * ceil_div(n, length))
    is_surveyed = is_worth_a_survey(problem, limits.units, _SURVEYED_SCORES)
    return launch(machine, problem, name, kernel, grid, length, is_surveyed)


def launch(
    machine: Machine,
    problem: Attention,
    name: str,
    kernel: Any,
    grid: Grid,
    length: int,
    is_surveyed: bool,
    *more_fields: int,
) -> Launch:
    """The launch of a kernel whose groups each take a part of `length` keys."""
    n, shape = problem.n, (*problem.batch, problem.heads, problem.m, problem.e)
    parts, reach = ceil_div(max(n, 1), length), n - problem.m if problem.causal else n
    row = FIRST_MEAN + round_up(problem.e, JOINED)
    part_stride, *scratch = dense((parts, *shape[:-1], row), problem.working.itemsize)
    fields = AttentionFields(n, problem.d, reach, parts, length, part_stride if parts > 1 else 0)
    places, strides, commands, spare = [*slots(len(problem.dtypes))], [*problem.strides], [], 0
    if is_surveyed:
        survey, chart, spare = _survey(machine, problem, reach, kernel.tile.rows)
        places, strides, commands, name = [*places, SCRATCH], [*strides, chart], [survey], f"{name}, surveyed"
    elif kernel.block.slots > len(places) + 1:  # The kernel finds by its strides that there is no chart.
        places, strides = [*places, Place(OUT)], [*strides, (0,) * len(shape)]
    fixed = kernel.block.encode((*fields, *more_fields), shape, (*strides, tuple(scratch)))
    commands.append(
        command(machine.load(kernel), grid, *places, SCRATCH + spare if parts > 1 else Place(OUT), fixed)
    )
    if parts == 1:
        return Launch(f"{machine.device} {name}", commands, spare)
    joining, runs = JoinKernel(problem.working, problem.dtypes[OUT]), ceil_div(problem.e, JOINED)
    grid = Grid(ceil_div(math.prod(shape[:-1]) * runs, joining.needs.threads))
    fixed = joining.block.encode((parts, part_stride), shape, (problem.strides[OUT], tuple(scratch)))
    commands.append(command(machine.load(joining), grid, Place(OUT), SCRATCH + spare, fixed))
    return Launch(f"{machine.device} {name}, keys in {parts} parts", commands, spare + parts * part_stride)


def _survey(machine: Machine, problem: Attention, reach: int, height: int) -> tuple[Command, Strides, int]:
    """The survey's command, and the strides and the bytes of its chart, which starts the scratch."""
    kernel, n, mask = SurveyKernel(problem.form.is_windowed), problem.n, problem.strides[MASK]
    batch = [size if stride else 1 for size, stride in zip(problem.batch, mask, strict=False)]
    tiles, line = ceil_div(problem.heads * problem.m, height), line_bytes(n)
    size, outer = 2 * line * tiles, list[int]()
    for count, stride in zip(batch[::-1], mask[-4::-1], strict=True):
        outer.insert(0, size if stride else 0)
        size *= count
    chart, shape = (*outer, 0, 2 * line, line), (*batch, problem.heads, problem.m, problem.e)
    fields = *AttentionFields(n, problem.d, reach, 1, n, 0), height
    fixed = kernel.block.encode(fields, shape, (*problem.strides[: MASK + 1], chart, chart))
    grid = Grid(math.prod(batch) * tiles * ceil_div(n, GROUP_KEYS))
    return command(machine.load(kernel), grid, *slots(MASK + 1), SCRATCH, SCRATCH, fixed), chart, size
