"""Plans a convolution: a product whose `a` is staged from windows, or vectors along few outputs."""

from __future__ import annotations

from numgemm.core.problems import A, Convolution
from numgemm.core.strides import extent
from numgemm.cpu.kernels.windows import WindowTable
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.planning import channels, lines, products
from numgemm.cpu.planning.passes import BlockedPasses, Gathering
from numgemm.cpu.runtime.job import Command

_JOINED_BYTES = 128  # Taps that are shorter are copied together, though their padding then costs more.
_LEAST_WORDS = 16  # of a tap that a microkernel reads in place


def prepare(isa: InstructionSet, tuning: Tuning, problem: Convolution, any_size: bool = False) -> Command:
    for way in (lines, channels):
        if way.suits(isa, problem):
            return way.prepare(isa, tuning, problem, _table(problem).words(problem.slides))
    product, x = problem.product, problem.slides[-1]
    planner, size = products.planner_for(isa, tuning, product), product.dtypes[A].itemsize
    along_k = x.size == 1 or abs(problem.channel_stride) <= abs(x.stride) or _has_joined_taps(problem)
    # The planner is shown rows that lie as the staged ones would be read.
    strides = [*product.strides]
    strides[A] = (*strides[A][:-2], *((product.k * size, size) if along_k else (size, product.m * size)))
    shown = product._replace(strides=tuple(strides))
    kit, sizes, shape, steps = planner.describe(shown, planner.choose_unswapped(shown), False)
    table = _table(problem)._replace(joins_taps=along_k and _has_joined_taps(problem)).words(problem.slides)
    strides = [*steps[:A], product.strides[A], *steps[A + 1 :]]
    is_in_place = kit.may_read_windows and problem.channel_stride == size
    is_in_place = (
        is_in_place
        and problem.channels >= _LEAST_WORDS * kit.dot.group
        and problem.channels % kit.dot.group == 0
    )
    passes = BlockedPasses(
        kit, sizes, shape, strides, False, any_size, Gathering(along_k, problem.channels * is_in_place, table)
    )
    passes.finish_in_registers(any_size)
    if any_size:
        _ = kit.staging_task, kit.gathering_task
    return products.command(passes, f"{kit.name} windows" + " in place" * is_in_place)


def prepare_all(isa: InstructionSet, tuning: Tuning, problem: Convolution) -> None:
    """Only the number of rows and the length of an image's lines change its kernels."""
    *outer, last = problem.slides
    for m, windows in (1, 1), (2**12, 1), (2**12, 6), (2**12, 2**12):
        product, slides = problem.product._replace(m=m), (*outer, last._replace(windows=windows))
        prepare(isa, tuning, problem._replace(product=product, slides=slides), any_size=True)


def _table(problem: Convolution) -> WindowTable:
    product, slides, count, channel_stride, is_filled = problem
    shape, strides = (*[x.size for x in slides], count), (*[x.stride for x in slides], channel_stride)
    ends = extent(shape, strides, product.dtypes[A].itemsize)
    stride = channel_stride if count > 1 else product.dtypes[A].itemsize
    return WindowTable(count, stride, (len(product.dtypes) - 1) * is_filled, *ends)


def _has_joined_taps(problem: Convolution) -> bool:
    x, count, size = problem.slides[-1], problem.channels, problem.product.dtypes[A].itemsize
    is_dense = count == 1 or problem.channel_stride == size
    return is_dense and x.taps > 1 == x.dilation and x.stride == count * size <= _JOINED_BYTES
