"""The elementwise family: each thread computes one run of a row."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.control import when
from numgemm.codegen.convert import cast
from numgemm.core.dtypes import INT64, DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, Elementwise, Gather, Problem
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import USUAL_AXES, Arguments, Block, split
from numgemm.gpu.common.commands import Command, Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, Run

THREADS = 128  # up to 4 % quicker than 256 on an H200, for 8-bit types

# Past this many steps a formula is bound by arithmetic, and more lanes only take longer to compile.
_LONG_FORMULA = 100


@dataclass(frozen=True)
class ElementwiseKernel(Kernel):
    """Its fields count the threads along a row and along a column."""

    block: Block
    formula: Formula
    lanes: int
    threads: int

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, self.block.size([self.formula]), (self.formula,), starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments = Arguments(gpu, self.block)
        across, down = arguments.fields()
        rest, run = split(gpu.group() * self.threads + cast(gpu.thread(), INT64), across)
        rest, row = split(rest, down)
        matrices, excess = arguments.locate(rest, [OUT, *loaded_slots(self.formula)])
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()
        with when(excess == 0):
            Run(arguments, matrices, row, run * self.lanes, self.lanes).store_result(self.formula)


def _lanes(dtypes: tuple[DType, ...], formula: Formula, limits: DeviceLimits) -> int:
    if not limits.is_gpu:
        return 1  # a processor's compiler makes vectors of neighbouring threads
    widest = max(dtype.itemsize for dtype in dtypes)
    return 2 if len(formula) > _LONG_FORMULA else VECTOR_BYTES // widest


def kernel_for(problem: Elementwise, limits: DeviceLimits) -> ElementwiseKernel:
    block = Block(len(problem.dtypes), 2, max(USUAL_AXES, len(problem.shape)))
    lanes = _lanes(problem.dtypes, problem.formula, limits)
    return ElementwiseKernel(block, problem.formula, lanes, min(THREADS, limits.threads))


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Elementwise):
        machine.load(kernel_for(problem, machine.limits))  # one kernel serves every shape and alignment


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Elementwise):
        return None
    return Launch(
        f"{machine.device} elementwise", [by_runs(machine, kernel_for(problem, machine.limits), problem)]
    )


def by_runs(machine: Machine, kernel: Any, problem: Elementwise | Gather, *fields: int) -> Command:
    """A thread for each run. The kernel has a `block`, `lanes` and `threads`, and maybe more `fields`."""
    *outer, last = zip(problem.shape, *problem.strides, strict=True)
    outer = outer or [(1,) + (0,) * len(problem.strides)]
    shape, *strides = zip(*outer, last, strict=True)
    down, across = shape[-2], ceil_div(shape[-1], kernel.lanes)
    groups = ceil_div(math.prod(shape[:-2]) * down * across, kernel.threads)
    return kernel.block.command(machine.load(kernel), Grid(groups), (across, down, *fields), shape, strides)
