"""Plans a formula over rows: which way its vectors run, its blocks, and whether rows are cut into segments.

Those choices order a float sum, so they depend on shapes and strides alone.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from numgemm.core import cache
from numgemm.core.dtypes import integer
from numgemm.core.formula import Formula
from numgemm.core.problems import Rows
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.sweep_layout import SweepLayout
from numgemm.cpu.kernels.sweeps import SweepRecord, SweepTask
from numgemm.cpu.kernels.tiles import MoveTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import KIB, Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.runtime.job import WHOLE, WORD, Command, Header, Pass

# A block of short rows stays in the first-level cache. Up to the second size, one stays in the second.
_NEAR_BYTES, _BLOCK_BYTES = 8 * KIB, 256 * KIB
# A lane adds so many elements before its sum joins the row's total. Across rows, each is a stream of memory.
_ALONG_DEPTH, _ACROSS_DEPTH = 128, 16
_ACROSS_BYTES = 4 * KIB  # of each stream
_MOST_SEGMENTS = 64
_TASKS_PER_THREAD = 4


class _Kernels(NamedTuple):
    layout: SweepLayout
    tasks: list[int]  # along, and across
    copies: dict[str, int]
    slots: list[tuple[int, int]]  # of the arrays with elements, and their sizes
    steps: int


@cache.memoized
def _kernels(isa: InstructionSet, formula: Formula) -> _Kernels:
    layout = SweepLayout(formula, isa.unit)
    sizes = {layout.dtype(term).itemsize for term in (*layout.tiles, *layout.row_arrays)}
    sizes |= {layout.held(term).itemsize for term in layout.terms("reduce")}
    return _Kernels(
        layout,
        [native.address(SweepTask(isa.unit, formula, across)) for across in (False, True)],
        {f"copy_{size}": native.address(MoveTile(isa.unit, integer(8 * size, False))) for size in sizes},
        [(layout.slot(term), layout.dtype(term).itemsize) for term in layout.tiles],
        sum(sweep.steps for sweep in layout.sweeps),
    )


def _runs_across(problem: Rows, kernels: _Kernels) -> bool:
    *_, rows, n = problem.shape
    if min(rows, n) < kernels.layout.lanes:
        return rows > n
    staged = 0  # along the rows, less across them
    for slot, size in kernels.slots:
        *_, down, along = problem.strides[slot]
        staged += (along not in (0, size)) - (down not in (0, size))
    return staged > 0


def prepare(isa: InstructionSet, tuning: Tuning, problem: Rows) -> Command:
    kernels = _kernels(isa, problem.formula)
    layout, across = kernels.layout, _runs_across(problem, kernels)
    (*outer, items, rows, n), lanes, size = (1, *problem.shape), layout.lanes, layout.widest
    row_bytes = max(n, 1) * size
    if across:
        fitting = (_NEAR_BYTES if n <= _ACROSS_DEPTH else _BLOCK_BYTES) // row_bytes // lanes * lanes
        block_rows = min(
            fitting if fitting >= 2 * lanes else WHOLE, _ACROSS_BYTES // size, round_up(rows, lanes)
        )
        chunk = _ACROSS_DEPTH
    else:
        block_rows, chunk = min(max(_NEAR_BYTES // row_bytes, 1), rows), _ALONG_DEPTH * lanes
    is_cached = block_rows * row_bytes <= _BLOCK_BYTES
    tile = block_rows * (min(chunk, n) + lanes) if not across else block_rows * chunk
    record = SweepRecord(
        **kernels.copies,
        block_rows=block_rows,
        chunk=chunk,
        row_bytes=round_up((block_rows + lanes) * WORD, LINE),
        tile_bytes=round_up(tile * size, LINE) | LINE,
        kept_bytes=(round_up(block_rows * (n + lanes) * size, LINE) | LINE) if is_cached else 0,
    )
    scratch = record.row_bytes * len(layout.row_arrays) + record.tile_bytes * len(layout.tiles)
    scratch = round_up(scratch + record.kept_bytes * len(layout.kept), PAGE)
    blocks, task = ceil_div(rows, block_rows), kernels.tasks[across]
    # Few rows that no cache would hold between sweeps lose nothing by a pass for each.
    segments = 1
    if layout.reductions and not is_cached and len(problem.shape) == 2:
        segments = min(
            _MOST_SEGMENTS // blocks,
            block_rows * row_bytes // (_BLOCK_BYTES // 4),
            n // (16 * chunk if across else chunk),
        )

    def divide(threads: int) -> list[Pass]:
        header = Header(task=task, threads=threads, task_items=WHOLE, scratch_bytes=scratch)
        if threads > 1:
            wanted = ceil_div(threads * _TASKS_PER_THREAD, math.prod(outer))
            header.task_items, wanted = ceil_div(items, wanted), ceil_div(wanted, items)
            header.task_rows = round_up(ceil_div(rows, wanted), lanes if across else 1)
            if not layout.reductions:
                header.task_columns = round_up(ceil_div(max(n, 1), ceil_div(wanted, rows)), chunk)
        if segments < 2:
            return [Pass(header, record, problem.shape, problem.strides)]
        header.task_rows, header.task_columns = block_rows, round_up(ceil_div(n, segments), chunk)
        record.segments = ceil_div(n, header.task_columns)
        totals = len(layout.terms("reduce")) * record.segments * (rows + lanes) * WORD
        header.shared_bytes = round_up(totals, PAGE)
        return [
            Pass(
                dataclasses.replace(header),
                dataclasses.replace(record, sweep=sweep),
                problem.shape,
                problem.strides,
            )
            for sweep in range(len(layout.reductions) + 1)
        ]

    elements = math.prod(problem.shape)
    cycles = (
        elements * (len(kernels.slots) * size + kernels.steps * 32 // lanes) // 24 + elements // max(n, 1) * 8
    )
    return Command(f"cpu {isa.name} rows", divide, cycles, cycles >= tuning.pace.parallel_cycles)
