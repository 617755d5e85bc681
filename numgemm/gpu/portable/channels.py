"""Convolutions in narrow groups, depthwise ones among them, whose threads and vectors run along the channels.

A thread sums a strip: a run of channels, in a few windows that follow one another along the last axis of
space. Those share their weights, and where they overlap also what they read of `a`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.codegen.control import loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, multiply_add, select
from numgemm.core.dtypes import INT32, INT64, UINT32, DType, raw_type
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, A, B, Convolution, Problem, Product, Slide
from numgemm.core.sizes import greatest
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Block, divide
from numgemm.gpu.common.commands import Grid, Launch, by_alignment
from numgemm.gpu.common.family import Machine, floor_power_of_two
from numgemm.gpu.common.gathering import MOST_FOR_TILES, gathering_of, load_run
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.repack import Lines, Repack, after_copies
from numgemm.gpu.common.runs import VECTOR_BYTES, Run, from_words, vector_bytes
from numgemm.gpu.portable.factors import Sums
from numgemm.gpu.tiles.schedules import in_bands
from numgemm.gpu.tiles.windows import FilledWindows, Windows, gathering, is_small

_MOST_OUTPUTS = 32  # of a group. More fill half of a portable tile
_THREADS = 128
_FEW_TAPS, _MANY_TAPS = 3, 7
_MOST_STEP = 2**24  # so that int32 holds the places of a strip's windows past the last
_MOST_ABREAST = 16  # threads along the channels. The others of a group lie below them, and share rows of `a`
_LEAST_ABREAST = 4  # With fewer, the loads of a warp would scatter.


class Strip(NamedTuple):
    windows: int
    lanes: int
    taps: int = 1  # along the last axis, that are taken together
    step: int = 1  # from what one window reads to what the next does, in loads
    is_one_group: bool = False  # whether the lanes are outputs of one group, or else groups
    depth: int = 1  # the channels of that group that are loaded together

    @property
    def loaded(self) -> int:
        """The elements of `a` in one load."""
        return self.depth if self.is_one_group else self.lanes


class _Fields(NamedTuple):
    threads: Any
    abreast: Any
    height: Any  # the threads of a group that lie one below the other
    downs: Any  # lines of windows
    strips: Any  # in each
    blocks: Any  # of threads abreast, in all the channels
    others: Any  # the size of the axis that the lanes do not run along: the outputs, or else the groups
    outer_taps: Any
    channels: Any
    taps: Any  # From here on they describe the last slide.
    step: Any
    dilation: Any
    before: Any
    size: Any
    gap: Any  # between loads
    stride: Any
    gap_stride: Any
    channel_stride: Any
    tap_stride: Any  # in `b`


@dataclass(frozen=True)
class ChannelKernel(Kernel):
    """Rows are one line's windows, and columns are the lanes' axis. `kind` sees each line as a window."""

    kind: type[Windows]
    types: tuple[DType, DType, DType]  # of the sums, `a` and `b`
    epilogue: Formula
    slots: int
    strip: Strip
    threads: int

    @property
    def block(self) -> Block:
        return Block(self.slots, len(_Fields._fields) + self.kind.words)

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, self.block.size([self.epilogue]), (self.epilogue,), starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, strip = self.kind(gpu, self.block, INT32), self.strip
        fields, index = _Fields(*arguments.fields()), cast(gpu.group(), INT32) * self.threads + gpu.thread()
        rest, run = divide(minimum(index, fields.threads - 1), fields.abreast)
        down, across = in_bands(rest, fields.downs, fields.strips * fields.blocks, fields.height)
        across, block = divide(across, fields.blocks)
        other, column = divide((block * fields.abreast + run) * strip.lanes, arguments.size(COLUMNS))
        matrix, first = down * fields.others + other, across * strip.windows
        matrices, _ = arguments.locate(matrix, [OUT, A, B, *loaded_slots(self.epilogue)])
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()
        with when(index < fields.threads):
            sums = self._sum(arguments, matrices, matrix, first, column)
            for row in loop(constant(0, INT32), minimum(arguments.size(ROWS) - first, strip.windows)):
                place = Run(arguments, matrices, first + row, column, strip.lanes)
                place.store_result(self.epilogue, sums.run(row, strip.lanes))

    def _sum(
        self, arguments: Windows, matrices: dict[int, Value], matrix: Value, first: Value, column: Value
    ) -> Sums:
        strip, (dtype, a, b), zero = self.strip, self.types, constant(0, INT32)
        fields, wide = _Fields(*arguments.fields()), _Fields(*self.kind(arguments.gpu, self.block).fields())
        line = arguments.window(arguments.matrix(A, matrices[A]).at(zero, column))
        weights, fill = arguments.matrix(B, matrices[B]), arguments.fill(matrix, a)
        sums = Sums(strip.windows, strip.lanes, dtype)
        last = (strip.windows - 1) * strip.step  # the last window's first load

        def add(address: Value, size: Value, x: Value, k: Value, left: Value) -> None:
            """Some taps of a few channels. Every load starts before any sum waits."""
            inputs, stored, nothing = [], [], constant(0, raw_type(b))
            address += cast(x, INT64) * wide.stride
            for index in range(last + strip.taps):
                is_inside = (x.view(UINT32) < size.view(UINT32)) & (left > max(index - last, 0))
                inputs.append(load_run(address, is_inside, fill, strip.loaded))
                address, x = address + wide.gap_stride, x + fields.gap
            address = weights.at(k, column)
            for tap in range(strip.taps):
                places = (address + weights.row_stride * channel for channel in range(strip.depth))
                stored.append([load_run(at, left > tap, nothing, strip.lanes) for at in places])
                address += wide.tap_stride
            read = functools.cache(lambda index: [cast(x, dtype) for x in from_words(inputs[index], a)])
            with contextlib.ExitStack() as taken:
                for tap, runs in enumerate(stored):
                    taken.enter_context(when(left > tap))
                    for channel, lane in itertools.product(range(strip.depth), range(strip.lanes)):
                        weight = cast(from_words(runs[channel], b)[lane], dtype)
                        for window, cell in enumerate(sums.cells[lane :: strip.lanes]):
                            element = read(window * strip.step + tap)[channel if strip.is_one_group else lane]
                            cell.value = multiply_add(element, weight, cell.value)

        for outer in loop(zero, fields.outer_taps):
            start, is_inside = arguments.tap(outer, fields.outer_taps).find(line)
            for channel in loop(zero, fields.channels, strip.depth):
                for tap in loop(zero, fields.taps, strip.taps):
                    add(
                        start + cast(channel, INT64) * wide.channel_stride,
                        select(is_inside, fields.size, 0),
                        first * fields.step + tap * fields.dilation - fields.before,
                        (outer * fields.taps + tap) * fields.channels + channel,
                        fields.taps - tap,
                    )
        return sums


def _strips(problem: Convolution, limits: DeviceLimits) -> list[Strip]:
    """The best come first, and the last takes everything."""
    product, last, is_roomy = problem.product, problem.slides[-1], limits.is_gpu and not limits.is_lean
    taps, step = (_FEW_TAPS, int(last.step)) if last.dilation == 1 and last.step <= 2 else (1, 1)
    single = Strip((8 if is_roomy else 4) // step, 1, taps, step)
    of_groups = single._replace(lanes=VECTOR_BYTES // product.accumulator.itemsize)
    of_outputs = of_groups._replace(is_one_group=True)
    if not is_roomy:
        return [of_outputs, of_groups, single] if limits.is_gpu else [single]
    is_short = product.dtypes[A].itemsize <= 2 < of_groups.lanes
    widest = of_groups._replace(windows=single.windows // 2, lanes=8) if is_short else of_groups
    longest = widest._replace(taps=_MANY_TAPS) if taps > 1 else widest
    # With few lanes, a longer strip spreads the cost of finding its place.
    narrow = [single._replace(windows=2 * single.windows, lanes=lanes) for lanes in (2, 1)]
    return [of_outputs._replace(depth=of_groups.lanes), of_outputs, longest, widest, of_groups, *narrow]


def _suits(strip: Strip, problem: Convolution, is_aligned: bool) -> bool:
    (groups, *slides), size = problem.slides, problem.product.dtypes[A].itemsize
    axes = (problem.channels, problem.channel_stride), (groups.windows, groups.stride)
    (count, stride), (others, other_stride) = axes if strip.is_one_group else axes[::-1]
    moves = functools.reduce(
        operator.or_, [x.stride for x in slides], other_stride * (others > 1) | count * size
    )
    has_runs = strip.loaded == 1 or (is_aligned and stride == size and moves % (strip.loaded * size) == 0)
    columns = problem.product.n if strip.is_one_group else groups.windows
    return (
        has_runs and columns % strip.lanes == 0 and (strip.taps <= _FEW_TAPS or slides[-1].taps > _FEW_TAPS)
    )


def _kernel(problem: Convolution, strip: Strip, limits: DeviceLimits) -> ChannelKernel:
    product, kind = problem.product, FilledWindows if problem.is_filled else Windows
    types = product.accumulator, product.dtypes[A], product.dtypes[B]
    threads = floor_power_of_two(min(_THREADS, limits.threads))
    return ChannelKernel(kind, types, product.epilogue, len(product.dtypes), strip, threads)


def _in_groups(problem: Problem) -> Convolution | None:
    """If it is a convolution in groups whose elements need no decoding."""
    if not isinstance(problem, Product) or problem.a_decode or problem.b_decode or problem.group_sum:
        return None
    return problem.gathering.origin if gathering_of(problem).has_groups else None


def prepare_all(machine: Machine, problem: Problem) -> None:
    if convolution := _in_groups(problem):
        machine.load(Repack(convolution.product.dtypes[B]))
        for strip in _strips(convolution, machine.limits):
            machine.load(_kernel(convolution, strip, machine.limits))


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not (convolution := _in_groups(problem)):
        return None
    product, (_, *others, last) = convolution.product, convolution.slides
    if product.n > _MOST_OUTPUTS or product.m % last.windows or not product.k:
        return None
    # Threads and coordinates are counted in int32.
    strips = ceil_div(last.windows, _strips(convolution, machine.limits)[-1].windows)
    threads, one_group = math.prod(product.shape) // last.windows * strips, (Slide(1, 1, 0), *others, last)
    if (
        threads >= MOST_FOR_TILES
        or last.step > _MOST_STEP
        or not is_small(convolution._replace(slides=one_group))
    ):
        return None
    return by_alignment(functools.partial(_launch, machine, convolution))


def _launch(machine: Machine, problem: Convolution, is_a_aligned: bool, is_b_aligned: bool) -> Launch:
    product, (*outer, last), channels = problem.product, problem.slides, problem.channels
    (groups, *batch), n, b = product.batch, product.n, product.dtypes[B]
    strip = next(x for x in _strips(problem, machine.limits) if _suits(x, problem, is_a_aligned))
    others, columns = (groups, n) if strip.is_one_group else (n, groups)

    strides = []
    for slot, (of_group, *steps, row, column) in enumerate(product.strides):
        line = 0 if slot == B else row * last.windows
        if slot == A:  # It counts lines here.
            of_group, *steps = (x // last.windows for x in (of_group, *steps))
            line, row, column = 1, 0, 0
        other, along = (of_group, column) if strip.is_one_group else (column, of_group)
        strides.append((*steps, line, other, row, along))
    # The weights are few. Unless their lanes lie side by side, they are copied so.
    *_, other, row, along = strides[B]
    weights = Lines(b, (others,), product.k, columns, (other,), row, along)
    is_whole = along == b.itemsize and (other | row) % vector_bytes(b, strip.lanes) == 0
    copies = {} if is_whole and (is_b_aligned or strip.lanes == 1) else {B: weights}
    if copies:
        copy = weights.copied()
        strides[B] = (*strides[B][:-3], *copy.batch_strides, copy.line_stride, copy.k_stride)

    kernel, runs = _kernel(problem, strip, machine.limits), others * columns // strip.lanes
    is_dense = abs(problem.channel_stride) <= abs(last.stride) and abs(outer[0].stride) <= abs(last.stride)
    abreast = math.gcd(runs, min(_MOST_ABREAST, kernel.threads)) if is_dense or not last.stride else 1
    if is_dense and abreast < _LEAST_ABREAST:
        abreast = runs
    shape = (*batch, product.m // last.windows, others, last.windows, columns)
    downs, strips = math.prod(shape[:-3]), ceil_div(last.windows, strip.windows)
    gap, height = 1 if strip.taps > 1 else last.step, greatest(kernel.threads // abreast, 1)
    fields = _Fields(
        downs * strips * runs, abreast, height, downs, strips, runs // abreast, others,
        math.prod(x.taps for x in outer), channels, last.taps, last.step, last.dilation, last.before,
        last.size, gap, last.stride, gap * last.stride, problem.channel_stride, channels * strides[B][-2],
    )  # fmt: skip
    lines = gathering(problem._replace(slides=(*outer, Slide(1, 1, 0)), channels=1))
    grid = Grid(ceil_div(fields.threads, kernel.threads))
    command = kernel.block.command(machine.load(kernel), grid, (*fields, *lines.words), shape, strides)
    name = f"{machine.device} portable channels {strip.windows}x{strip.lanes}"
    return after_copies(machine, copies, Launch(name, [command]))
