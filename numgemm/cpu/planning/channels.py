"""Plans a convolution of depthwise or narrow groups, which is one pass over all of them."""

from __future__ import annotations

import math

from numgemm.core.dtypes import FLOAT32, FLOATS, DType, raw_type
from numgemm.core.problems import A, B, Convolution
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.channels import WINDOWS, ChannelsRecord, ChannelsTask
from numgemm.cpu.kernels.epilogues import Epilogue
from numgemm.cpu.kernels.tiles import MoveTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import sum_type
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning.sizes import even_blocks, odd_lines
from numgemm.cpu.runtime.job import WORD, Command, Header, Pass

_MOST_CHANNELS = 16  # of a group. With a whole vector of outputs too, a product reads it in place.
_DEEPEST = 2048
_EXACT_DEPTH = 256  # So many products of bytes have an exact sum in float32.
_RUN_TAPS = 7  # Their weights take the registers that a tile's sums leave.
_RUN_WEIGHTS = 24  # With several channels they pass through memory, but each lengthens the code.
_LONGEST_STEP = 3  # of windows that share the loads of their pixels
_MOST_VECTORS = 128  # of a block of channels
_STAGED_BYTES = 2**18  # of its b
_STRIP_BYTES = 8 * 1024  # of sums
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
    if product.n > lanes or problem.channels > _MOST_CHANNELS - (product.n == lanes):
        return False
    return product.n == 1 or all(
        [x[0] == product.n * x[-1] for slot, x in enumerate(product.strides) if slot != A]
    )


def prepare(isa: InstructionSet, tuning: Tuning, problem: Convolution, table: list[int]) -> Command:
    product, (groups, _, z, y, x), unit = problem.product, problem.slides, isa.unit
    (working, total), channels, outputs = _working_type(problem), int(problem.channels), int(product.n)
    shares_pixels = x.dilation == 1 and x.step < x.taps and x.step <= _LONGEST_STEP
    longest = min(_RUN_TAPS, _RUN_WEIGHTS // channels)
    shares_pixels = shares_pixels and x.step < longest
    step, taps = (int(x.step), int(least(x.taps, longest))) if shares_pixels else (1, 1)
    a, b = product.dtypes[A], product.dtypes[B]
    piece = ChannelsTask(
        unit,
        a,
        b,
        working,
        total,
        channels,
        outputs,
        step,
        taps,
        int(x.taps % taps),
        product.a_decode,
        product.b_decode,
    )
    task = native.address(piece)

    columns, used = groups.windows * outputs, unit.bytes // working.itemsize // outputs * outputs
    vectors = even_blocks(
        ceil_div(columns, used), least(_STAGED_BYTES // (product.k * unit.bytes), _MOST_VECTORS), 1
    )
    pixels = z.taps * y.taps * ceil_div(x.taps, taps) * piece.run_pixels
    pixel_bytes, sums_pitch = (
        vectors * used // outputs * channels * a.itemsize,
        odd_lines((vectors * used + unit.bytes) * total.itemsize),
    )
    strip_windows = greatest(_STRIP_BYTES // sums_pitch, 1)
    addresses = round_up(product.k * vectors * unit.bytes, LINE)
    padding = round_up(addresses + pixels * WORD, LINE)
    sums = round_up(padding + pixel_bytes + unit.bytes, LINE)
    moved = sums + (strip_windows + WINDOWS) * sums_pitch + PAGE
    record = ChannelsRecord(
        group_size=product.group_size,
        epilogue=native.address(Epilogue(unit, product.epilogue)),
        mover=native.address(MoveTile(unit, raw_type(a))),
        strip_windows=strip_windows,
        sums_pitch=sums_pitch,
        addresses=addresses,
        padding=padding,
        sums=sums,
        moved=moved,
    )
    scratch_bytes = round_up(moved + pixels * pixel_bytes, PAGE)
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
            line = x.windows if product.m >= down * x.windows else WINDOWS
            header.task_rows = round_up(ceil_div(product.m, down), line)
        return [Pass(header, record, shape, strides, table)]

    return Command(f"cpu {isa.name} channels", divide, cycles, cycles >= tuning.pace.parallel_cycles)
