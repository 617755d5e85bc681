"""Plans an elementwise problem: one pass, whose tasks each run the formula over a box of its elements."""

from __future__ import annotations

import math

from numgemm.core import cache
from numgemm.core.formula import Formula
from numgemm.core.problems import Elementwise, Launch
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.rows import ElementwiseRecord, ElementwiseTask, RowKernel
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE, InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.runtime.job import WHOLE, Header, Pass
from numgemm.cpu.runtime.threads import ThreadLimit, launch

# An operand that runs down the columns is read in strips whose lines stay in the first-level cache.
_STRIP_COLUMNS = 128
_COLUMN_UNIT = 256
_TASKS_PER_THREAD = 4


@cache.memoized
def _pieces(isa: InstructionSet, formula: Formula) -> tuple[int, int, str]:
    task, kernel = ElementwiseTask(PORTABLE), RowKernel(isa.unit, formula)
    return native.address(task), native.address(kernel), f"cpu {isa.name} elementwise"


def prepare(isa: InstructionSet, tuning: Tuning, problem: Elementwise, limit: ThreadLimit) -> Launch:
    shape, dtypes, strides, formula = problem[:4]
    task, kernel, name = _pieces(isa, formula)
    *outer, items, rows, columns = (1, 1, *shape)
    size, traffic, is_crosswise = math.prod(shape), 0, False
    for dtype, steps in zip(dtypes, strides, strict=True):
        traffic += size * dtype.itemsize * all(steps)  # broadcast operands add next to nothing
        is_crosswise |= rows > 1 and 0 < abs(steps[-2]) < abs(steps[-1])
    record = ElementwiseRecord(kernel=kernel, streams=traffic > tuning.pace.streamed_bytes)

    def divide(threads: int) -> list[Pass]:
        header = Header(task=task, threads=threads, task_items=WHOLE)
        if threads > 1:
            wanted = threads * _TASKS_PER_THREAD
            wanted = ceil_div(wanted, math.prod(outer))
            header.task_items, wanted = ceil_div(items, wanted), ceil_div(wanted, items)
            header.task_rows, wanted = ceil_div(rows, wanted), ceil_div(wanted, rows)
            header.task_columns = round_up(ceil_div(columns, wanted), _COLUMN_UNIT)
        if is_crosswise:
            header.task_columns = _STRIP_COLUMNS
        return [Pass(header, record, shape, strides)]

    cycles = traffic // 24 + size * len(formula) // 32
    is_parallel = cycles >= tuning.pace.parallel_cycles
    return launch(name, divide, is_parallel, limit)
