"""Plans a `Scan`. Its segments order a float sum, so they depend on shapes and strides alone."""

from __future__ import annotations

import dataclasses
import math

from numgemm.core.problems import OUT, SOURCE, Scan
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.scans import ScanRecord, ScanTask, keeps_order
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import KIB, Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.runtime.job import WHOLE, Command, Header, Pass

# The columns of a segment. Where rows lie side by side, it stays in cache or is a few streams of memory.
_ALONG, _NARROW, _WIDE = 4096, 256, 4
_NARROW_BYTES = 1 * KIB
_TASKS_PER_THREAD = 4


def prepare(isa: InstructionSet, tuning: Tuning, problem: Scan) -> Command:
    shape, dtypes, strides, reduction = problem
    (*outer, items, rows, n), size = (1, *shape), dtypes[OUT].itemsize
    task, lanes = native.address(ScanTask(isa.unit, dtypes[SOURCE], reduction)), LINE // size
    across = rows >= lanes and all([steps[-2] == size for steps in strides])
    side_by_side = rows > 1 and any([0 < abs(steps[-2]) < abs(steps[-1]) for steps in strides])
    segment = _ALONG if not side_by_side else _NARROW if rows * size <= _NARROW_BYTES else _WIDE
    record, unit = ScanRecord(across=across, segment=segment), lanes if side_by_side or across else 1
    cycles = math.prod(shape) * (size if across else 18) // 12
    may_split = len(shape) == 2 and segment != _WIDE and not keeps_order(dtypes[OUT], reduction)

    def divide(threads: int) -> list[Pass]:
        header = Header(task=task, threads=threads, task_items=WHOLE)
        if threads == 1:
            return [Pass(header, record, shape, strides)]
        # Sharing rows takes twice the work, and tasks of rows that lie side by side should be wide.
        if may_split and threads > 2 * ceil_div(rows, _NARROW_BYTES // size if side_by_side else 1):
            header.task_columns = round_up(ceil_div(n, threads * _TASKS_PER_THREAD), segment)
            header.shared_bytes = round_up(ceil_div(n, segment) * rows * size, PAGE)
            totals = Pass(
                dataclasses.replace(header), dataclasses.replace(record, totals_only=1), shape, strides
            )
            return [totals, Pass(header, record, shape, strides)]
        wanted = ceil_div(threads * (1 if side_by_side else _TASKS_PER_THREAD), math.prod(outer))
        header.task_items = ceil_div(items, wanted)
        header.task_rows = round_up(ceil_div(rows, ceil_div(wanted, items)), unit)
        return [Pass(header, record, shape, strides)]

    return Command(f"cpu {isa.name} scan", divide, cycles, cycles >= tuning.pace.parallel_cycles)
