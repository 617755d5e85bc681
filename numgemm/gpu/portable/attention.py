"""The family of attention. With few rows, groups share the keys, and a second kernel joins their parts."""

from __future__ import annotations

import math

from numgemm.core.dtypes import DType
from numgemm.core.problems import OUT, Attention, Problem
from numgemm.core.strides import Shape, Strides, ceil_div, dense, round_up
from numgemm.gpu.common.arguments import Block
from numgemm.gpu.common.commands import SCRATCH, Command, Grid, Launch, Loaded, Place, command, slots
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


def _joining(machine: Machine, shape: Shape, parts: int, kernel: JoinKernel, strides: Strides) -> Command:
    """Into a result of that shape and those strides."""
    part_stride, *scratch = _scratch_strides(shape, parts, kernel.working)
    runs = math.prod(shape[:-1]) * ceil_div(shape[-1], JOINED)
    fixed = kernel.block.encode((parts, part_stride), shape, (strides, tuple(scratch)))
    return command(
        machine.load(kernel), Grid(ceil_div(runs, kernel.needs.threads)), Place(OUT), SCRATCH, fixed
    )


def _scratch_strides(shape: Shape, parts: int, working: DType) -> Strides:
    return dense((parts, *shape[:-1], FIRST_MEAN + round_up(shape[-1], JOINED)), working.itemsize)


def load_joining(machine: Machine, working: DType, result: DType) -> None:
    machine.load(JoinKernel(working, result))


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Attention):
        for tile in _tiles(problem.working, machine.limits):
            machine.load(_kernel(problem, tile))
        load_joining(machine, problem.working, problem.dtypes[OUT])


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Attention):
        return None
    n, count, limits = max(problem.n, 1), problem.heads * problem.m, machine.limits
    tile = _tiles(problem.working, limits)[-1 if count <= _FEW_ROWS else 0]
    groups = math.prod(problem.batch) * ceil_div(count, tile.rows) * ceil_div(problem.e, tile.columns)
    if 2 * groups <= _GROUPS_A_UNIT * limits.units:  # so that a cache that grows compiles nothing
        load_joining(machine, problem.working, problem.dtypes[OUT])
    wanted = min(_GROUPS_A_UNIT * limits.units // groups, n // (_LEAST_STEPS * tile.side))
    length = round_up(ceil_div(n, max(wanted, 1)), tile.side)
    name = f"portable attention {tile.rows}x{tile.side}"
    kernel, grid = _kernel(problem, tile), Grid(groups * ceil_div(n, length))
    return launch(machine, problem, name, machine.load(kernel), grid, kernel.block, length)


def launch(
    machine: Machine,
    problem: Attention,
    name: str,
    loaded: Loaded,
    grid: Grid,
    block: Block,
    length: int,
    *more_fields: int,
) -> Launch:
    """Of a kernel whose groups each take a part of the keys of that length."""
    n, shape = problem.n, (*problem.batch, problem.heads, problem.m, problem.e)
    parts, reach = ceil_div(max(n, 1), length), n - problem.m if problem.causal else n
    part_stride, *scratch = _scratch_strides(shape, parts, problem.working)
    fields = AttentionFields(n, problem.d, reach, length, part_stride if parts > 1 else 0)
    fixed = block.encode((*fields, *more_fields), shape, (*problem.strides, tuple(scratch)))
    first = command(loaded, grid, *slots(block.slots - 1), SCRATCH if parts > 1 else Place(OUT), fixed)
    if parts == 1:
        return Launch(f"{machine.device} {name}", [first])
    join = _joining(
        machine, shape, parts, JoinKernel(problem.working, problem.dtypes[OUT]), problem.strides[OUT]
    )
    return Launch(f"{machine.device} {name}, keys in {parts} parts", [first, join], parts * part_stride)
