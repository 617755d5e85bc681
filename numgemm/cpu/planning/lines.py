"""Plans a depthwise convolution of few channels, such as a filter on each colour of an image."""

from __future__ import annotations

import math

from numgemm.core.dtypes import FLOATS, raw_type
from numgemm.core.problems import OUT, A, B, Convolution
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.epilogues import Epilogue
from numgemm.cpu.kernels.lines import VECTORS, LinesRecord, LinesTask
from numgemm.cpu.kernels.tiles import MoveTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import KIB, Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning import channels
from numgemm.cpu.planning.sizes import odd_lines
from numgemm.cpu.runtime.job import Command, Header, Pass

_STRETCH_BYTES = 2 * KIB
_MOST_TAPS, _WIDEST_WINDOW, _LONGEST_STEP = 256, 128, 2
_LEAST_VECTORS = 4  # of a line's results
_TASKS_PER_THREAD = 4


def suits(isa: InstructionSet, problem: Convolution) -> bool:
    product, groups, x = problem.product, problem.slides[0].windows, problem.slides[-1]
    dtype = product.accumulator
    if not product.dtypes[A] == product.dtypes[B] == dtype in FLOATS or product.a_decode or product.b_decode:
        return False
    if problem.channels != 1 or product.n != 1 or 2 * groups * dtype.itemsize > isa.unit.bytes:
        return False
    if (
        not 0 < product.k <= _MOST_TAPS
        or (x.taps - 1) * x.dilation > _WIDEST_WINDOW
        or x.step > _LONGEST_STEP
    ):
        return False
    is_long = x.windows * groups * dtype.itemsize >= _LEAST_VECTORS * isa.unit.bytes
    return is_long and channels.plain_b(product) is not None


def prepare(isa: InstructionSet, tuning: Tuning, problem: Convolution, table: list[int]) -> Command:
    product, (groups, _, z, y, x), unit = problem.product, problem.slides, isa.unit
    if groups.windows == 1:
        product = channels.as_one_group(product)
    dtype, pixel = product.accumulator, groups.windows * product.accumulator.itemsize
    strides = [(*s[1:-1], 0 if slot == A else s[0]) for slot, s in enumerate(product.strides)]
    shape, items = (*product.batch[1:], product.m, groups.windows), math.prod(product.batch[1:])
    is_bare = len(product.epilogue) == 1 and product.dtypes[OUT] == dtype
    spare = (VECTORS + 1) * unit.bytes
    line_bytes = odd_lines(_STRETCH_BYTES + (x.taps - 1) * x.dilation * pixel + spare)
    lines = round_up(product.k * unit.bytes, LINE)
    record = LinesRecord(
        epilogue=0 if is_bare else native.address(Epilogue(unit, product.epilogue)),
        mover=native.address(MoveTile(unit, raw_type(dtype))),
        stretch=_STRETCH_BYTES // (x.step * pixel),
        lines=lines,
        line_bytes=line_bytes,
        sums=lines + z.taps * y.taps * line_bytes,
    )
    task, scratch_bytes = (
        native.address(LinesTask(unit, dtype)),
        round_up(record.sums + _STRETCH_BYTES + spare, PAGE),
    )
    cycles = items * product.m * (x.step * pixel * (product.k + 4) // unit.bytes + 8 * (not is_bare))

    def divide(threads: int) -> list[Pass]:
        header = Header(task=task, threads=threads, k=product.k, scratch_bytes=scratch_bytes)
        if threads > 1:
            header.task_rows = ceil_div(product.m, ceil_div(threads * _TASKS_PER_THREAD, items))
        return [Pass(header, record, shape, strides, table)]

    return Command(f"cpu {isa.name} lines", divide, cycles, cycles >= tuning.pace.parallel_cycles)
