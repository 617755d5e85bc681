"""Plans an elementwise problem."""

from __future__ import annotations

import math

from numgemm.core.problems import OUT, Elementwise, Launch
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.rows import ElementwiseTask, RowKernel
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE, InstructionSet, core
from numgemm.cpu.runtime.job import Header, Pass
from numgemm.cpu.runtime.threads import Limit, launch, worker

# An operand that runs down the columns is read in strips whose lines stay in the first-level cache.
_STRIP_COLUMNS = 128
_TASKS_PER_THREAD = 4


def prepare(isa: InstructionSet, problem: Elementwise, limit: Limit) -> Launch:
    *outer, items, rows, columns = (1, 1, *problem.shape)
    # Broadcast operands add next to nothing.
    size = math.prod(problem.shape)
    traffic = size * sum(t.itemsize for t, s in zip(problem.dtypes, problem.strides, strict=True) if all(s))
    header = Header(
        worker=worker(),
        task=native.address(ElementwiseTask(PORTABLE)),
        epilogue=native.address(RowKernel(isa.unit, problem.formula, problem.maximum)),
        streams=traffic > 1.5 * core().level3_bytes,  # Zen 3, adding 51 MB arrays: 9 ms against 13
    )
    is_crosswise = rows > 1 and any(0 < abs(s[-2]) < abs(s[-1]) for s in problem.strides)
    # Threads may share the greatest of a row, which is raised atomically, but not that of a column.
    out = problem.strides[OUT]
    is_shared = problem.maximum and out[-1] != 0 and 0 in out

    def divide(threads: int) -> list[Pass]:
        wanted = 1 if threads == 1 else threads * _TASKS_PER_THREAD
        extents: list[int] = []
        for size in (math.prod(outer), items, rows, columns):
            pieces = 1 if is_shared and len(extents) < 3 else min(size, wanted)
            extents.append(ceil_div(size, pieces))
            wanted = ceil_div(wanted, pieces if extents[1:] else size)
        width = min(round_up(extents[3], 256), _STRIP_COLUMNS if is_crosswise else columns)
        divided = header._replace(
            threads=threads, task_items=extents[1], task_rows=extents[2], task_columns=width
        )
        return [Pass(divided, problem.shape, problem.strides)]

    cycles = traffic // 24 + size * len(problem.formula) // 32
    is_serial = is_shared and 0 in out[:-3]
    return launch(f"cpu {isa.name} elementwise", divide, 0 if is_serial else cycles, limit)
