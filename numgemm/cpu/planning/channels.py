"""Plans a convolution of depthwise or narrow groups, which is one pass over all of them."""

from __future__ import annotations

import math

from numgemm.core.dtypes import FLOAT32, FLOATS, DType, raw_type
from numgemm.core.problems import A, B, Convolution
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.channels import PIXEL_BYTES, PIXEL_PITCH, PIXELS, ChannelsRecord, ChannelsTask
from numgemm.cpu.kernels.rows import RowKernel
from numgemm.cpu.kernels.tiles import MoveTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import sum_type
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning.sizes import even_blocks
from numgemm.cpu.runtime.job import WORD, Command, Header, Pass

_MOST_CHANNELS = 16  # of a group
_DEEPEST = 2048
_EXACT_DEPTH = 256  # So many products of bytes have an exact sum in float32.
_LONGEST_STEP = 4  # Windows that lie further apart are staged tap by tap.
_BLOCK_BYTES = 512  # of a staged pixel, unless one vector takes more
_LINES_BYTES = 24 * 1024  # of a tile's staged lines, which stay in the first-level cache
_WIDEST_TILE = 64
_TASKS_A_THREAD = 2


def _working_type(problem: Convolution) -> tuple[DType, DType]:
    """In registers, and in memory."""
    product = problem.product
    total = sum_type(product.accumulator)
    are_bytes = product.dtypes[A].itemsize == product.dtypes[B].itemsize == 1
    return FLOAT32 if total not in FLOATS and are_bytes and product.k <= _EXACT_DEPTH else total, total


def suits(isa: InstructionSet, problem: Convolution) -> bool:
    """The columns of all groups must be one axis of every array."""
    product, lanes = problem.product, isa.unit.bytes // _working_type(problem)[0].itemsize
    if problem.slides[0].windows == 1 or product.group_sum or not 0 < product.k <= _DEEPEST:
        return False
    if product.n > lanes or problem.channels > _MOST_CHANNELS:
        return False
    return product.n == 1 or all(
        [x[0] == product.n * x[-1] for slot, x in enumerate(product.strides) if slot != A]
    )


def prepare(isa: InstructionSet, tuning: Tuning, problem: Convolution, table: list[int]) -> Command:
    product, (groups, _, z, y, x), unit = problem.product, problem.slides, isa.unit
    (working, total), channels, outputs = _working_type(problem), int(problem.channels), int(product.n)
    reach = (x.taps - 1) * x.dilation + 1
    is_one_run = x.step <= least(x.taps, _LONGEST_STEP) and reach <= x.taps * PIXELS
    step, runs = (int(x.step), 1) if is_one_run else (1, x.taps)
    a, b = product.dtypes[A], product.dtypes[B]
    task = native.address(
        ChannelsTask(unit, a, b, working, total, channels, outputs, step, product.a_decode, product.b_decode)
    )
    pieces = native.address(RowKernel(unit, product.epilogue)), native.address(MoveTile(unit, raw_type(a)))

    columns, used = groups.windows * outputs, unit.bytes // working.itemsize // outputs * outputs
    vector_bytes = channels * unit.bytes
    most = min(max(_BLOCK_BYTES // vector_bytes, 2), PIXEL_BYTES // vector_bytes)
    vectors = even_blocks(ceil_div(columns, used), most, 1)
    fitting = _LINES_BYTES // (z.taps * y.taps * runs * step * vectors * vector_bytes)
    width = even_blocks(x.windows, least(greatest(fitting // PIXELS, 1) * PIXELS, _WIDEST_TILE), PIXELS)
    pixels = (width - 1) * step + (reach if is_one_run else 1)
    common = math.gcd(int(y.step), int(y.dilation))
    offsets = product.k * vectors * unit.bytes
    lines = round_up(offsets + product.k * WORD, LINE)
    sums = lines + z.taps * y.taps * runs * pixels * PIXEL_PITCH
    moved = sums + width * PIXEL_PITCH * total.itemsize // working.itemsize + PIXEL_PITCH
    record = ChannelsRecord(
        group_size=product.group_size,
        epilogue=pieces[0],
        mover=pieces[1],
        tile_width=width,
        runs=runs,
        run_pixels=pixels,
        period=y.dilation // common,
        shift=least(y.step // common, y.taps),
        offsets=offsets,
        lines=lines,
        sums=sums,
        moved=moved,
    )
    scratch_bytes = round_up(moved + pixels * vectors * used * channels * a.itemsize + LINE, PAGE)
    shape, items = (*product.batch[1:], product.m, columns), math.prod(product.batch[1:])
    strides = [
        (*s[1:-1], 0 if slot == A else s[0] if outputs == 1 else s[-1])
        for slot, s in enumerate(product.strides)
    ]
    cycles = items * product.m * ceil_div(columns, used) * (product.k // 2 + 4 + len(product.epilogue) // 2)

    def divide(threads: int) -> list[Pass]:
        header = Header(
            task=task, threads=threads, k=product.k, task_columns=vectors * used, scratch_bytes=scratch_bytes
        )
        if threads > 1:
            across = items * ceil_div(columns, vectors * used)
            down = threads // math.gcd(threads, int(across)) if across < _TASKS_A_THREAD * threads else 1
            line = x.windows if product.m >= down * x.windows else PIXELS
            header.task_rows = round_up(ceil_div(product.m, down), line)
        return [Pass(header, record, shape, strides, table)]

    return Command(f"cpu {isa.name} channels", divide, cycles, cycles >= tuning.pace.parallel_cycles)
