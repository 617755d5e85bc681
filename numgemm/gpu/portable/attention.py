"""The family of attention. With few rows, groups share the keys, and a formula joins their parts."""

from __future__ import annotations

import math
from typing import Any

from numgemm.core.arrays import shifted
from numgemm.core.dtypes import DType
from numgemm.core.formula import MAXIMUM, SUM, Formula, FormulaBuilder
from numgemm.core.problems import OUT, Attention, Launch, Problem, Rows
from numgemm.core.strides import Shape, ceil_div, dense, round_up
from numgemm.gpu.common.arguments import KernelLaunch, ScratchLaunch
from numgemm.gpu.common.family import Grid, Machine
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.portable import rows
from numgemm.gpu.portable.softmax_tiles import (
    PEAK,
    STATISTICS,
    TOTAL,
    AttentionFields,
    AttentionKernel,
    AttentionTile,
)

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


def _joining_formula(working: DType, result: DType) -> Formula:
    """Over the parts of one element. It loads their sums, peaks and totals."""
    recipe = FormulaBuilder()
    sums, peaks, totals = (recipe.add("load", working, detail=slot) for slot in (1, 2, 3))
    zero, peak = recipe.constant(0, working), recipe.reduce(MAXIMUM, peaks)
    base = recipe.apply("select", recipe.test("eq", peak, recipe.constant(-math.inf, working)), zero, peak)
    weights = recipe.apply("exp_of_negative", recipe.apply("sub", peaks, base))
    weighted, total = (recipe.reduce(SUM, recipe.apply("mul", x, weights)) for x in (sums, totals))
    mean = recipe.apply("select", recipe.test("eq", total, zero), zero, recipe.apply("div", weighted, total))
    return recipe.finish(recipe.add("write", result, recipe.store(mean, result), detail=OUT))


def _scratch_shape(problem: Attention, parts: int) -> Shape:
    return parts, *problem.batch, problem.heads, problem.m, problem.e + STATISTICS


def _joining(problem: Attention, parts: int) -> Rows:
    part, *outer, column = dense(_scratch_shape(problem, parts), problem.working.itemsize)
    strides = (*problem.strides[OUT], 0), (*outer, column, part), (*outer, 0, part), (*outer, 0, part)
    shape, result = (*problem.batch, problem.heads, problem.m, problem.e, parts), problem.dtypes[OUT]
    return Rows(shape, (result, *[problem.working] * 3), strides, _joining_formula(problem.working, result))


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Attention):
        for tile in _tiles(problem.working, machine.limits):
            machine.load(_kernel(problem, tile))
        rows.prepare_all(machine, _joining(problem, 2))


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Attention):
        return None
    n, count, limits = problem.n, problem.heads * problem.m, machine.limits
    tile = _tiles(problem.working, limits)[-1 if count <= _FEW_ROWS else 0]
    groups = math.prod(problem.batch) * ceil_div(count, tile.rows) * ceil_div(problem.e, tile.columns)
    if 2 * groups <= _GROUPS_A_UNIT * limits.units:  # so that a cache that grows compiles nothing
        rows.prepare_all(machine, _joining(problem, 2))
    wanted = min(_GROUPS_A_UNIT * limits.units // groups, n // (_LEAST_STEPS * tile.side))
    length = round_up(ceil_div(max(n, 1), max(wanted, 1)), tile.side)
    parts, kernel = ceil_div(max(n, 1), length), _kernel(problem, tile)
    part_stride, *scratch = dense(_scratch_shape(problem, parts), problem.working.itemsize)
    reach = n - problem.m if problem.causal else n
    fields = AttentionFields(n, problem.d, reach, length, part_stride if parts > 1 else 0)
    shape = (*problem.batch, problem.heads, problem.m, problem.e)
    fixed = kernel.block.encode(fields, shape, (*problem.strides, tuple(scratch)))
    name = f"{machine.device} portable attention {tile.rows}x{tile.side}"
    launch = KernelLaunch(name, machine.starter(kernel, Grid(groups * parts)), kernel.block, fixed)
    return (
        ScratchLaunch(machine, [launch], 0) if parts == 1 else _SplitLaunch(machine, problem, parts, launch)
    )


class _SplitLaunch:
    def __init__(self, machine: Machine, problem: Attention, parts: int, launch: KernelLaunch) -> None:
        self.implementation = f"{launch.implementation}, keys in {parts} parts"
        self._machine, self._launch = machine, launch
        self._join = rows.launch(machine, _joining(problem, parts))
        self._scratch = _scratch_shape(problem, parts), problem.working
        self._offsets = [(problem.e + column) * problem.working.itemsize for column in (PEAK, TOTAL)]

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        scratch = self._machine.empty(*self._scratch)
        self._launch((*arrays, scratch), numbers)
        self._join((arrays[OUT], scratch, *[shifted(scratch, offset) for offset in self._offsets]), b"")
