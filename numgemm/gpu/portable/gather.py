"""The family that gathers rows: each thread moves one element."""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import store, when
from numgemm.codegen.convert import cast
from numgemm.core.dtypes import INT64, DType
from numgemm.core.problems import OUT, Gather, Problem
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, split
from numgemm.gpu.common.commands import Grid, Launch, command, slots
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import GLOBAL, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import load_element
from numgemm.gpu.portable.elementwise import THREADS

_SOURCE, _INDICES = 1, 2
_BLOCK = Block(slots=3, fields=0, axes=2)


@dataclass(frozen=True)
class GatherKernel(Kernel):
    dtype: DType
    threads: int

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, _BLOCK.size(()))

    def emit(self, gpu: GpuTarget) -> None:
        arguments = Arguments(gpu, _BLOCK)
        out, source, indices = (arguments.matrix(s, arguments.address(s)) for s in (OUT, _SOURCE, _INDICES))
        row, column = split(gpu.group() * self.threads + cast(gpu.thread(), INT64), arguments.size(COLUMNS))
        with when(row < arguments.size(ROWS)):
            element = load_element(
                source.at(load_element(indices.at(row, column), INT64), column), self.dtype
            )
            store(out.at(row, column), element, align=self.dtype.itemsize, space=GLOBAL)


def prepare_all(machine: Machine, problem: Problem) -> None:
    prepare(machine, problem)


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Gather):
        return None
    kernel = GatherKernel(problem.dtypes[OUT], min(THREADS, machine.limits.threads))
    grid = Grid(ceil_div(problem.shape[0] * problem.shape[1], kernel.threads))
    fixed = _BLOCK.encode((), problem.shape, problem.strides)
    return Launch(
        f"{machine.device} gather", [command(machine.load(kernel), grid, *slots(_BLOCK.slots), fixed)]
    )
