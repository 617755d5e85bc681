"""Plans a convolution of depthwise or narrow groups, or of one thin one, as one pass over all of them."""

from __future__ import annotations

import math
import operator
from typing import cast

from numgemm.core.dtypes import BYTES, FLOAT32, FLOATS, raw_type
from numgemm.core.problems import OUT, A, B, Convolution, Product, Slide
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import Strides, ceil_div, round_up
from numgemm.cpu.kernels.channels import WINDOWS, ChannelsRecord, ChannelsTask
from numgemm.cpu.kernels.epilogues import Epilogue, has_plain_rows, suits_registers
from numgemm.cpu.kernels.tiles import MoveTile
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import Dot, choose_dot, sum_type
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning import tasks
from numgemm.cpu.planning.panels import Panels
from numgemm.cpu.planning.sizes import even_blocks, odd_lines
from numgemm.cpu.runtime.job import WORD, Command, Header, Pass

_MOST_CHANNELS = 16  # of each group, where a vector has several
_THIN_VECTORS = 4  # of outputs, for a lone group with fewer channels
_DEEPEST = 2048
_EXACT_DEPTH = 256  # So many products of bytes have an exact sum in float32.
_RUN_TAPS = 7  # Their weights take the registers that a tile's sums leave.
_RUN_WEIGHTS = 24  # With several channels they pass through memory, but each lengthens the code.
_LONGEST_STEP = 3  # of windows that share the loads of their pixels
_MOST_UNITS = 128  # of a block of channels
_STAGED_BYTES = 2**18  # of its b
_STRIP_BYTES = 8 * 1024  # of sums
_LISTING_VECTORS = 2  # that take as long as listing a tile's pixels


def _dot(isa: InstructionSet, problem: Convolution) -> Dot:
    """Bytes take their dot instruction where a group has whole words, and else are multiplied as floats."""
    product, lane = problem.product, sum_type(problem.product.accumulator)
    a, b = product.dtypes[A], product.dtypes[B]
    if lane not in FLOATS and a.itemsize == b.itemsize == 1:
        dot = choose_dot(isa, a, b, product.accumulator, matrix_units=False)
        if b in BYTES and dot.group > 1 and not dot.shift and problem.channels % dot.group == 0:
            return dot
        lane = FLOAT32 if product.k <= _EXACT_DEPTH else lane
    return Dot("fma" if lane in FLOATS else "multiply", isa.unit, lane, lane, lane)


def suits(isa: InstructionSet, problem: Convolution) -> bool:
    """The columns of all groups must be one axis of every array."""
    product = problem.product
    if problem.slides[0].windows == 1:
        return _is_thin(problem, isa.unit.bytes // product.accumulator.itemsize)
    if product.group_sum or not 0 < product.k <= _DEEPEST:
        return False
    lanes = _dot(isa, problem).lanes
    if lanes < product.n != 2 * lanes or (2 * product.n <= lanes and problem.channels > _MOST_CHANNELS):
        return False
    return product.n == 1 or all(
        [x[0] == product.n * x[-1] for slot, x in enumerate(product.strides) if slot != A]
    )


def _is_thin(problem: Convolution, lanes: int) -> bool:
    """Whether a lone group of floats has too few channels to repay staging, or outputs to fill a tile."""
    product, x, dtype = problem.product, problem.slides[-1], problem.product.accumulator
    if not product.dtypes[A] == product.dtypes[B] == dtype in FLOATS or plain_b(product) is None:
        return False
    if not 0 < product.k * round_up(product.n, lanes) * dtype.itemsize <= _STAGED_BYTES:
        return False
    if problem.channels > 1 and problem.channel_stride != dtype.itemsize:
        return False
    if 3 * x.windows < 2 * round_up(x.windows, WINDOWS):
        return False
    if not _shares_pixels(x):
        return product.k <= _MOST_CHANNELS and product.n <= lanes
    if problem.channels < _MOST_CHANNELS:
        return product.n <= _THIN_VECTORS * lanes
    return lanes // 4 < product.n <= lanes  # Fewer do better as inner products.


def _shares_pixels(x: Slide) -> bool:
    return x.dilation == 1 and x.step < x.taps and x.step <= _LONGEST_STEP


def plain_b(product: Product) -> Strides | None:
    """The strides of `b` as a plain array, which a packed one has if it is narrow."""
    layout, size = cast("Panels | None", product.b_layout), product.dtypes[B].itemsize
    if layout is None:
        return product.strides[B][-2:]
    if layout.source is None:
        return layout.strides
    pitch = layout.source.panel * size
    is_one_run = product.n <= layout.source.panel and (pitch == layout.strides[0] or product.k <= layout.slab)
    return (pitch, size) if is_one_run and layout.source.group == 1 else None


def as_one_group(product: Product) -> Product:
    """With a batch axis for its only group, and a plain `b`."""
    strides, b = [(0, *steps) for steps in product.strides], plain_b(product)
    assert b is not None
    strides[B] = (*strides[B][:-2], *b)
    if product.n == 1:  # A lone column is as good as dense.
        strides[OUT] = (*strides[OUT][:-1], product.dtypes[OUT].itemsize)
    return product._replace(batch=(1, *product.batch), strides=tuple(strides), b_layout=None)


def prepare(isa: InstructionSet, tuning: Tuning, problem: Convolution, table: list[int]) -> Command:
    product, (groups, _, z, y, x), unit = problem.product, problem.slides, isa.unit
    if is_lone := groups.windows == 1:
        product = as_one_group(product)
    dot, total = _dot(isa, problem), sum_type(product.accumulator)
    channels, outputs = int(problem.channels), int(round_up(product.n, dot.lanes if is_lone else 1))
    longest = min(_RUN_TAPS, _RUN_WEIGHTS * dot.group // channels) if 2 * outputs <= dot.lanes else _RUN_TAPS
    shares_pixels = _shares_pixels(x) and x.step < longest
    step, taps = (int(x.step), int(least(x.taps, longest))) if shares_pixels else (1, 1)
    a, b = product.dtypes[A], product.dtypes[B]
    sizes = channels, outputs, step, taps, int(x.taps % taps)
    strides = [
        (*s[1:-1], 0 if slot == A else s[0] if outputs == 1 else s[-1])
        for slot, s in enumerate(product.strides)
    ]
    columns, used = groups.windows * product.n, max(dot.lanes // outputs, 1) * outputs
    finishes = used % dot.lanes == 0 and (len(product.epilogue) == 1 or suits_registers(product.epilogue))
    epilogue = product.epilogue if finishes and has_plain_rows(product.epilogue, strides) else ()
    piece = ChannelsTask(
        unit,
        a,
        b,
        dot,
        total,
        *sizes,
        product.a_decode,
        product.b_decode,
        epilogue,
        bool(epilogue and columns % dot.lanes),
    )
    task = native.address(piece)

    # A unit is the fewest whole groups that fill their vectors as far as they can.
    unit_bytes, units = ceil_div(used, dot.lanes) * unit.bytes, ceil_div(columns, used)
    block = even_blocks(units, least(_STAGED_BYTES // (product.k * unit_bytes), _MOST_UNITS), 1)
    pixels = z.taps * y.taps * ceil_div(x.taps, taps) * piece.run_pixels
    pixel_bytes, sums_pitch = (
        block * used // outputs * channels * a.itemsize,
        odd_lines((block * used + unit.bytes) * total.itemsize),
    )
    strip_windows = greatest(_STRIP_BYTES // sums_pitch, 1)
    addresses = round_up(product.k * block * unit_bytes, LINE)
    padding = round_up(addresses + pixels * WORD, LINE)
    sums = round_up(padding + pixel_bytes + unit.bytes, LINE)
    moved = sums + (strip_windows + WINDOWS) * sums_pitch + PAGE
    record = ChannelsRecord(
        group_size=product.group_size,
        epilogue=0 if epilogue else native.address(Epilogue(unit, product.epilogue)),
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
    cycles = (
        items
        * product.m
        * units
        * unit_bytes
        // unit.bytes
        * (product.k // 2 + 4 + len(product.epilogue) // 2)
    )

    def divide(threads: int) -> list[Pass]:
        header = Header(
            task=task, threads=threads, k=product.k, task_columns=block * used, scratch_bytes=scratch_bytes
        )
        if threads > 1:
            wide, header.task_rows = _piece(items, product.m, x.windows, units, block, threads)
            header.task_columns = wide * used
        return [Pass(header, record, shape, strides, table)]

    return Command(f"cpu {isa.name} channels", divide, cycles, cycles >= tuning.pace.parallel_cycles)


def _piece(items: int, rows: int, width: int, units: int, most: int, threads: int) -> tuple[int, int]:
    """The units and rows of a task. An image is cut between its lines, and a lone line between tiles."""
    line, options = width if rows > width else WINDOWS, []
    for down, across in tasks.grids(int(items), threads):
        height, wide = round_up(ceil_div(rows, down), line), least(ceil_div(units, across), most)
        count = items * ceil_div(rows, height) * ceil_div(units, wide)
        options.append(
            (ceil_div(count, threads) * (height * (wide + _LISTING_VECTORS) + WINDOWS * wide), wide, height)
        )
    return min(options, key=operator.itemgetter(0))[1:]
