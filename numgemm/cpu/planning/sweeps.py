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
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.sweep_layout import SweepLayout
from numgemm.cpu.kernels.sweeps import SweepRecord, SweepTask
from numgemm.cpu.kernels.tiles import NEAR_STEPS, MoveTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import KIB, Tuning
from numgemm.cpu.machine.vectors import ALIASING_BYTES, LINE, PAGE
from numgemm.cpu.runtime.job import WHOLE, WORD, Command, Header, Pass

# A block of short rows stays in the first-level cache. Up to the second size, one stays in the second.
_NEAR_BYTES, _BLOCK_BYTES = 8 * KIB, 256 * KIB
# A lane adds so many elements before its sum joins the row's total. Across rows, each is a stream of memory.
_ALONG_DEPTH, _ACROSS_DEPTH = 128, 16
_ACROSS_BYTES = 4 * KIB  # of each stream
_STRIP_BYTES = 1 * KIB
_CACHE_WAYS = 8
_LEAST_TURNED = 8  # rows, which fill a square of registers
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


def _staging(size: int, step: int, pitch: int) -> int:
    """Roughly what it costs to bring an array's elements side by side, where they lie `step` bytes apart."""
    if step in (0, size):
        return 0
    if -size <= step < NEAR_STEPS * size:
        return 1
    return 2 if pitch == size else 4


def _runs_across(problem: Rows, kernels: _Kernels) -> bool:
    (*_, rows, n), lanes = problem.shape, kernels.layout.lanes
    if n < lanes or rows < lanes * 3 // 8:
        return rows > n
    staged = 0  # along the rows, less across them
    for slot, size in kernels.slots:
        *_, down, along = problem.strides[slot]
        # Rows too few to fill a vector are staged anyway.
        staged += _staging(size, along, down) - max(_staging(size, down, along), rows < lanes)
    return staged > 0


def _with_better_rows(problem: Rows, kernels: _Kernels) -> Rows:
    """An earlier axis serves as the rows if it fills vectors that neither of the last two would.

    So does one along which an array is dense, whose lines of memory a block would otherwise waste.
    """
    shape, lanes, last = problem.shape, kernels.layout.lanes, len(problem.shape) - 1
    if last < 2:
        return problem
    dense = [
        axis
        for axis in range(last)
        if any([problem.strides[slot][axis] == size for slot, size in kernels.slots])
        and shape[axis] >= _LEAST_TURNED
    ]
    are_columns_apart = all([abs(problem.strides[slot][-1]) >= LINE for slot, _ in kernels.slots])
    # So few rows are staged by elements, and would use little of each line of memory.
    is_sliver = are_columns_apart and shape[-2] <= max(3, kernels.layout.widest // 2)
    is_small = is_sliver or max(shape[-2:]) < lanes
    rows = last - 2 if is_small and lanes <= shape[-3] else max(dense, default=last - 1)
    if rows == last - 1:
        return problem
    shape, *strides = [(*x[:rows], *x[rows + 1 : last], x[rows], x[last]) for x in (shape, *problem.strides)]
    return problem._replace(shape=shape, strides=tuple(strides))


def _block(problem: Rows, kernels: _Kernels, across: bool) -> tuple[int, int]:
    """Its rows, and the columns of a chunk."""
    layout, (*_, rows, n) = kernels.layout, problem.shape
    lanes, size, steps = (
        layout.lanes,
        layout.widest,
        [problem.strides[slot][-2:] for slot, _ in kernels.slots],
    )
    row_bytes = max(n, 1) * size
    if across:
        fitting = (_NEAR_BYTES if n <= _ACROSS_DEPTH else _BLOCK_BYTES) // row_bytes // lanes * lanes
        # Memory gives narrow strips slowly, so those pay only where they spare computing again.
        is_worth = fitting >= (2 * lanes if layout.kept or n <= _ACROSS_DEPTH else _STRIP_BYTES // size)
        shares_sets = any([along != 0 and along % ALIASING_BYTES == 0 for _, along in steps])
        block_rows = min(fitting if is_worth else WHOLE, _ACROSS_BYTES // size, round_up(rows, lanes))
        return block_rows, _ACROSS_DEPTH // (1 + shares_sets)
    block_rows, chunk = max(_NEAR_BYTES // row_bytes, 1), _ALONG_DEPTH * lanes
    if rows < lanes and any([0 < abs(down) < abs(along) for down, along in steps]):
        # They share their lines of memory. More staged rows, a page apart, would evict each other.
        block_rows, chunk = rows, chunk // (4 if rows <= _CACHE_WAYS else 16)
    elif turned := [
        size
        for slot, size in kernels.slots
        if 0 < abs(problem.strides[slot][-2]) < abs(problem.strides[slot][-1])
    ]:
        # A tile of such an array has whole lines of memory, and is turned in squares.
        block_rows, chunk = max(block_rows, 2 * LINE // min(turned)), chunk // 16
    elif all(
        [0 in each for each in steps]
    ):  # All rows read the same elements, which are staged once for them.
        block_rows = max(block_rows, min(_BLOCK_BYTES // row_bytes, lanes) if layout.kept else lanes)
    return min(block_rows, rows), chunk


def prepare(isa: InstructionSet, tuning: Tuning, given: Rows) -> Command:
    kernels = _kernels(isa, given.formula)
    problem = _with_better_rows(given, kernels)
    layout, across = kernels.layout, _runs_across(problem, kernels)
    (*outer, items, rows, n), lanes, size = (1, *problem.shape), layout.lanes, layout.widest
    row_bytes, (block_rows, chunk) = max(n, 1) * size, _block(problem, kernels, across)
    is_cached = block_rows * row_bytes <= _BLOCK_BYTES
    tile = block_rows * (min(chunk, n) + lanes) if not across else block_rows * chunk
    record = SweepRecord(
        **kernels.copies,
        band_rows=WHOLE if problem is given else block_rows,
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
            # Each segment of a later sweep adds up the totals of all, which is much work across rows.
            least(n // (16 * _ACROSS_DEPTH), 16 + n // 1024) if across else n // chunk,
        )

    def divide(threads: int) -> list[Pass]:
        header = Header(task=task, threads=threads, task_items=WHOLE, scratch_bytes=scratch)
        if threads > 1:
            wanted = ceil_div(threads * _TASKS_PER_THREAD, math.prod(outer))
            if problem is given:
                header.task_items, wanted = ceil_div(items, wanted), ceil_div(wanted, items)
            header.task_rows = ceil_div(rows, wanted)
            if across:  # in wide strips, while each thread still has one
                wide = least(_STRIP_BYTES // size, header.task_rows * _TASKS_PER_THREAD)
                header.task_rows = round_up(greatest(header.task_rows, wide), lanes)
            if not layout.reductions:
                header.task_columns = round_up(ceil_div(max(n, 1), ceil_div(wanted, rows)), chunk)
        if segments < 2:
            return [Pass(header, record, problem.shape, problem.strides)]
        shared_out = round_up(ceil_div(rows, ceil_div(threads, segments)), lanes if across else 1)
        header.task_rows = least(block_rows, shared_out)
        header.task_columns = round_up(ceil_div(n, segments), chunk)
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
