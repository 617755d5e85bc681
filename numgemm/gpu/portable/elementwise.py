"""The elementwise family: each thread computes one run, or a few of narrow elements.

Where rows are dense and aligned, a run is a vector. Otherwise its elements lie far apart along the longest
axis, and neighbouring threads take neighbouring elements.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, choose, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BOOL, BY_NAME, INT32, INT64, DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, Elementwise, Problem
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.arguments import COLUMNS, ROWS, USUAL_AXES, Arguments, Block, split
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import (
    VECTOR_BYTES,
    SpacedRun,
    assign,
    lies_in_vectors,
    result_words,
)
from numgemm.gpu.tiles.instructions import WARP

THREADS = 256  # With 128, arrays in an H200's cache waited for groups to start.

# Past this many steps a formula is bound by arithmetic, and more lanes only take longer to compile.
_LONG_FORMULA = 100
# With so many lanes, instructions and not memory can be the limit. So a thread takes several runs.
_NARROW_LANES, _TURNS = 8, 3
_LEAST_FOR_TURNS = 2**17  # elements for each unit
_LONG_ROW = 2048  # Its runs' elements lie so far apart that warps still read whole lines.


class _Fields(NamedTuple):
    """Runs lie along the block's last axis. In the order of the threads, it comes before `inner` others."""

    inner: Any  # 0 if there is no other axis, which spares a short formula half of its work
    runs: Any  # along that axis
    step: Any  # from one run's first element to the next's
    gap: Any  # between a run's elements
    whole: Any  # the first column whose run lacks an element, if there are gaps
    count: Any  # the elements of the runs before it
    leap: Any  # from a thread's run to its next


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    block: Block
    formula: Formula
    lanes: int
    threads: int

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, self.block.size([self.formula]), (self.formula,), starts_early=True)

    @property
    def takes_turns(self) -> bool:
        return self.lanes >= _NARROW_LANES

    def emit(self, gpu: GpuTarget) -> None:
        arguments, inputs = Arguments(gpu, self.block), loaded_slots(self.formula)
        fields = _Fields(*arguments.fields())
        index = gpu.group() * self.threads + cast(gpu.thread(), INT64)
        place, is_inside = Variable(index), Variable(index < fields.runs)
        starts = {slot: Variable(arguments.address(slot)) for slot in (OUT, *inputs)}
        with when(fields.inner > 0):
            rest = choose(fields.inner == 1, lambda: index, lambda: index // fields.inner)
            inside = index - rest * fields.inner
            rest, place.value = split(rest, fields.runs)
            addresses, excess = arguments.locate(rest * fields.inner + inside, starts, ROWS)
            assign([*starts.values(), is_inside], [*addresses.values(), excess == 0])
        rows = {slot: arguments.matrix(slot, start.value) for slot, start in starts.items()}
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()

        def compute(column: Value) -> None:
            left = minimum(arguments.size(COLUMNS) - column, self.lanes)
            count = select(fields.gap == 1, left, fields.count - cast(column >= fields.whole, INT64))
            run = SpacedRun(column, cast(count, INT32), self.lanes, fields.gap)
            words = {slot: run.load(rows[slot], dtype) for slot, dtype in inputs.items()}
            results = result_words(self.formula, words, arguments, [None] * self.lanes)
            run.store(rows[OUT], results, BY_NAME[self.formula[-1].dtype], [constant(True, BOOL)])

        with when(is_inside.value):
            first = place.value * fields.step
            for column in loop(first, arguments.size(COLUMNS), fields.leap) if self.takes_turns else [first]:
                compute(column)


def _lanes(dtypes: tuple[DType, ...], formula: Formula, limits: DeviceLimits) -> int:
    if not limits.is_gpu:
        return 1  # a processor's compiler makes vectors of neighbouring threads
    widest = max(dtype.itemsize for dtype in dtypes)
    return 2 if len(formula) > _LONG_FORMULA else VECTOR_BYTES // widest


def kernel_for(problem: Elementwise, limits: DeviceLimits) -> ElementwiseKernel:
    block = Block(len(problem.dtypes), len(_Fields._fields), max(USUAL_AXES, len(problem.shape)))
    lanes = _lanes(problem.dtypes, problem.formula, limits)
    return ElementwiseKernel(block, problem.formula, lanes, min(THREADS, limits.threads))


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Elementwise):
        machine.load(kernel_for(problem, machine.limits))  # one kernel serves every shape and alignment


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Elementwise):
        return None
    kernel = kernel_for(problem, machine.limits)
    shape, lanes, last = problem.shape, kernel.lanes, len(problem.shape) - 1
    if _has_vectors(problem, lanes):
        runs = ceil_div(shape[last], lanes)
        is_large = math.prod(shape) >= _LEAST_FOR_TURNS * machine.limits.units
        if kernel.takes_turns and is_large and runs >= _TURNS * WARP:
            runs = round_up(ceil_div(runs, _TURNS), WARP)
        axis, fields = last, _Fields(min(last, 1), runs, lanes, 1, 0, 0, runs * lanes)
    else:
        axis = last if shape[last] >= _LONG_ROW else max(range(last + 1), key=shape.__getitem__)
        gap = ceil_div(shape[axis], lanes)
        count = ceil_div(shape[axis], gap)
        fields = _Fields(
            math.prod(shape[axis + 1 :]), gap, 1, gap, shape[axis] - (count - 1) * gap, count, shape[axis]
        )
    # An axis of size 1 stands in for the rows of a problem that has none.
    axes = [*zip(shape, *problem.strides, strict=True)] + [(1,) + (0,) * len(problem.strides)] * (not last)
    sizes, *strides = zip(*axes[:axis], *axes[axis + 1 :], axes[axis], strict=True)
    grid = Grid(ceil_div(math.prod(sizes[:-1]) * fields.runs, kernel.threads))
    command = kernel.block.command(machine.load(kernel), grid, fields, sizes, strides)
    return Launch(f"{machine.device} elementwise", [command])


def _has_vectors(problem: Elementwise, lanes: int) -> bool:
    arrays = zip(problem.dtypes, problem.strides, strict=True)
    if lanes > 1 and not all(lies_in_vectors(dtype, lanes, *strides) for dtype, strides in arrays):
        return False
    return problem.shape[-1] >= lanes
