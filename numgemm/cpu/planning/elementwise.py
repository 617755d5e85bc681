"""Plans an elementwise problem: one pass, whose tasks each run the formula over a box of its elements."""

from __future__ import annotations

import ctypes
import math

from numgemm.core import cache
from numgemm.core.dtypes import DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import Elementwise
from numgemm.core.sizes import least
from numgemm.core.strides import Shape, ceil_div, round_up
from numgemm.cpu.kernels.boxes import BoxRecord, BoxTask
from numgemm.cpu.kernels.rows import SHORT_FORMULA, ElementwiseRecord, ElementwiseTask, RowKernel
from numgemm.cpu.kernels.strided import PLAIN_STEPS, SMALL_STEPS, StridedTask
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE, InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import PAGE
from numgemm.cpu.planning import boxes
from numgemm.cpu.planning.sizes import odd_lines
from numgemm.cpu.runtime.job import WHOLE, Command, Header, Pass

_FEW_ELEMENTS = 2048  # which repay no staging
_MANY_ELEMENTS = 2**14  # which repay one more kernel
_MOST_STREAMS = 3
_UNITS: Shape = 1, 1, 256  # of the items, rows and columns of a task
_TASKS_PER_THREAD = 4
# Ctrl-C is heard between tasks, and a dear formula may take 100 times its estimate.
_LONGEST_TASK_CYCLES = 2**21


@cache.memoized
def _pieces(isa: InstructionSet, formula: Formula) -> tuple[int, int, str]:
    task, kernel = ElementwiseTask(PORTABLE), RowKernel(isa.unit, formula)
    return native.address(task), native.address(kernel), f"cpu {isa.name} elementwise"


@cache.memoized
def _strided_task(isa: InstructionSet, formula: Formula, input_steps: tuple[int, ...]) -> int:
    return native.address(StridedTask(isa.unit, formula, input_steps))


@cache.memoized
def _box_pieces(isa: InstructionSet, dtypes: tuple[DType, ...]) -> tuple[int, int]:
    return native.address(BoxTask(PORTABLE)), ctypes.addressof(boxes.movers(isa.unit, dtypes))


def compile_for_any_size(isa: InstructionSet, problem: Elementwise) -> None:
    _box_pieces(isa, problem.dtypes)
    for input_steps in (PLAIN_STEPS, SMALL_STEPS) * (len(problem.formula) <= SHORT_FORMULA):
        _strided_task(isa, problem.formula, input_steps)


def _box_record(kernel: int, movers: int, plan: boxes.Boxes, problem: Elementwise) -> BoxRecord:
    staged, read, repeated = (
        sum(1 << slot for slot in slots)
        for slots in (plan.staged, loaded_slots(problem.formula), plan.repeated)
    )
    return BoxRecord(
        kernel=kernel,
        streams=False,
        movers=movers,
        staged=staged,
        read=staged & read,
        repeated=repeated,
        joined=plan.joined,
        box_items=plan.box[0],
        box_rows=plan.box[1],
        box_columns=plan.box[2],
        box_bytes=odd_lines(math.prod(plan.box) * max(dtype.itemsize for dtype in problem.dtypes)),
    )


def cut_into_tasks(header: Header, shape: Shape, cycles: int, units: Shape = _UNITS) -> None:
    *outer, items, rows, columns = (1, 1, *shape)
    if header.threads > 1 or cycles > _LONGEST_TASK_CYCLES:
        wanted = max(header.threads * _TASKS_PER_THREAD, cycles // _LONGEST_TASK_CYCLES)
        wanted = ceil_div(wanted, math.prod(outer))
        header.task_items = round_up(ceil_div(items, wanted), units[0])
        wanted = ceil_div(wanted, ceil_div(items, units[0]))
        header.task_rows = round_up(ceil_div(rows, wanted), units[1])
        wanted = ceil_div(wanted, ceil_div(rows, units[1]))
        header.task_columns = round_up(ceil_div(columns, wanted), units[2])


def prepare(isa: InstructionSet, tuning: Tuning, problem: Elementwise) -> Command:
    shape, dtypes, strides, formula = problem[:4]
    task, kernel, name = _pieces(isa, formula)
    size, traffic = math.prod(shape), 0
    for dtype, steps in zip(dtypes, strides, strict=True):
        traffic += size * dtype.itemsize * all(steps)  # broadcast operands add next to nothing
    # Further inputs are likely to be a stencil's views of one array.
    footprint = least(traffic, _MOST_STREAMS * size * max([dtype.itemsize for dtype in dtypes]))
    record = ElementwiseRecord(kernel=kernel, streams=footprint > tuning.pace.streamed_bytes)
    cycles, scratch_bytes, units = traffic // 24 + size * len(formula) // 32, 0, _UNITS
    sizes, is_short_formula = [dtype.itemsize for dtype in dtypes], len(formula) <= SHORT_FORMULA
    may_branch = is_short_formula and size > _MANY_ELEMENTS
    plan = boxes.choose(shape, sizes, strides, is_short_formula) if size > _FEW_ELEMENTS else None
    joins_cheaply = plan is not None and plan.staged == plan.repeated
    if may_branch and boxes.suits_strided_task(shape, sizes, strides):
        task, name = _strided_task(isa, formula, SMALL_STEPS), name + " strided"
        cycles += size // 2
    elif (
        may_branch
        and not (joins_cheaply or record.streams)
        and boxes.suits_plain_steps(shape, dtypes, strides)
    ):
        task, name = _strided_task(isa, formula, PLAIN_STEPS), name + " by plain steps"
    elif plan:
        task, movers = _box_pieces(isa, dtypes)
        shape, strides, units, name = plan.shape, tuple(plan.strides), plan.box, name + " in boxes"
        record = _box_record(kernel, movers, plan, problem)
        scratch_bytes = round_up(record.box_bytes * (max(plan.staged, default=0) + 1), PAGE)
        cycles += size * (len(plan.staged) - len(plan.repeated)) // 4

    def divide(threads: int) -> list[Pass]:
        header = Header(task=task, threads=threads, task_items=WHOLE, scratch_bytes=scratch_bytes)
        cut_into_tasks(header, shape, cycles, units)
        return [Pass(header, record, shape, strides)]

    return Command(name, divide, cycles, cycles >= tuning.pace.parallel_cycles)
