"""The elementwise family: each thread computes one run of a row, or the maximum of several."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum
from numgemm.core.dtypes import INT64, UINT32, DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, Elementwise, Problem
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, USUAL_AXES, Arguments, Block, KernelLaunch, split
from numgemm.gpu.common.family import Grid, Machine
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, Run, assign, load_element

THREADS = 128  # up to 4 % quicker than 256 on an H200, for 8-bit types

# The runs that a thread reduces before it touches the shared maximum.
_RUNS_PER_MAXIMUM = 16
_WARP = 32

# Past this many steps a formula is bound by arithmetic, and more lanes only take longer to compile.
_LONG_FORMULA = 100


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    """Its fields count the threads along a row and along a column."""

    block: Block
    formula: Formula
    is_maximum: bool
    lanes: int
    threads: int

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, self.block.size([self.formula]), (self.formula,))

    def emit(self, gpu: GpuTarget) -> None:
        arguments = Arguments(gpu, self.block)
        across, down = arguments.fields()
        rest, run = split(gpu.group() * self.threads + cast(gpu.thread(), INT64), across)
        rest, row = split(rest, down)
        matrices, excess = arguments.locate(rest, [OUT, *loaded_slots(self.formula)])
        with when(excess == 0):
            first = Run(arguments, matrices, row, run * self.lanes, self.lanes)
            if not self.is_maximum:
                first.store_result(self.formula)
                return
            peaks = [Variable(constant(0, UINT32)) for _ in range(self.lanes)]
            for i in loop(row, arguments.size(ROWS), down):
                for j in loop(run * self.lanes, arguments.size(COLUMNS), across * self.lanes):
                    sizes = Run(arguments, matrices, i, j, self.lanes).evaluate(self.formula)
                    assign(
                        peaks, [maximum(p.value, x.view(UINT32)) for p, x in zip(peaks, sizes, strict=True)]
                    )
            found = [peak.value for peak in peaks]
            branch(
                arguments.stride(OUT, COLUMNS) == 0,
                lambda: _raise(gpu, first, [functools.reduce(maximum, found)]),
                lambda: _raise(gpu, first, found),
            )


def _raise(gpu: GpuTarget, run: Run, peaks: list[Value]) -> None:
    for peak, address in zip(peaks, run.result_addresses(), strict=False):
        # A maximum only grows, so a stale read is safe, and it spares most threads the contended atomic.
        with when(peak > load_element(address, UINT32)):
            gpu.atomic_maximum(address, peak)


def _lanes(dtypes: tuple[DType, ...], formula: Formula, limits: DeviceLimits) -> int:
    if not limits.is_gpu:
        return 1  # a processor's compiler makes vectors of neighbouring threads
    widest = max(dtype.itemsize for dtype in dtypes)
    return 2 if len(formula) > _LONG_FORMULA else VECTOR_BYTES // widest


def kernel_for(problem: Elementwise, limits: DeviceLimits) -> ElementwiseKernel:
    block = Block(len(problem.dtypes), 2, max(USUAL_AXES, len(problem.shape)))
    lanes = _lanes(problem.dtypes, problem.formula, limits)
    return ElementwiseKernel(block, problem.formula, problem.maximum, lanes, min(THREADS, limits.threads))


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Elementwise):
        machine.load(kernel_for(problem, machine.limits))  # one kernel serves every shape and alignment


def prepare(machine: Machine, problem: Problem) -> KernelLaunch | None:
    if not isinstance(problem, Elementwise):
        return None
    kernel = kernel_for(problem, machine.limits)
    *outer, last = zip(problem.shape, *problem.strides, strict=True)
    outer = outer or [(1,) + (0,) * len(problem.strides)]
    if problem.maximum:  # the longest axis that is reduced becomes the rows
        outer.sort(key=lambda axis: 0 if axis[1 + OUT] else axis[0])
    shape, *strides = zip(*outer, last, strict=True)
    down, across = shape[-2], ceil_div(shape[-1], kernel.lanes)
    if problem.maximum and not strides[OUT][-1] and across > _WARP:
        across = _WARP * ceil_div(across, _WARP * _RUNS_PER_MAXIMUM)
    elif problem.maximum and not strides[OUT][-2]:
        down = ceil_div(down, _RUNS_PER_MAXIMUM)
    groups = ceil_div(math.prod(shape[:-2]) * down * across, kernel.threads)
    fixed = kernel.block.encode((across, down), shape, strides)
    return KernelLaunch(
        f"{machine.device} elementwise", machine.starter(kernel, Grid(groups)), kernel.block, fixed
    )
