"""The family of gathers: each thread fills one run of a row, with one load if that has one index."""

from __future__ import annotations

import math
from dataclasses import dataclass

from numgemm.codegen import gathering
from numgemm.codegen.control import Variable, branch, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import constant, minimum
from numgemm.core.dtypes import BOOL, INT64, DType
from numgemm.core.problems import INDICES, OUT, SOURCE, Gather, Problem, Spacing
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, USUAL_AXES, Arguments, Block, split
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import DeviceLimits, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, Run, assign, from_words, load_element, to_words, word_cells
from numgemm.gpu.portable.elementwise import THREADS

_MOST_LANES = 8  # each may have an index of its own


@dataclass(frozen=True)
class GatherKernel(Kernel):
    """The block's fields are the runs of a row, the rows, what a missing element reads, and the spacing."""

    block: Block
    raw: DType
    index: DType
    lanes: int
    threads: int

    @property
    def needs(self) -> Needs:
        return Needs(self.threads, self.block.size(()))

    def emit(self, gpu: GpuTarget) -> None:
        arguments, raw, lanes = Arguments(gpu, self.block), self.raw, self.lanes
        across, down, missing, *rest = arguments.fields()
        spacing, missing = Spacing(*rest), cast(missing, raw)
        outer, column = split(gpu.group() * self.threads + cast(gpu.thread(), INT64), across)
        (outer, row), column = split(outer, down), column * lanes
        matrices, excess = arguments.locate(outer, (OUT, SOURCE, INDICES))
        out, source, indices = (arguments.matrix(slot, address) for slot, address in matrices.items())
        run, words = Run(arguments, matrices, row, column, lanes), word_cells(raw, lanes)

        def whole() -> None:
            assign(words, to_words([missing] * lanes))
            place = gathering.position(load_element(indices.at(row, column), self.index), spacing)
            with when(gathering.is_below(place, spacing.length)):
                found = source._replace(address=source.address + gathering.offset(place, spacing))
                assign(words, run.load(found, raw))

        def one_by_one() -> None:
            elements = [Variable(missing) for _ in range(lanes)]
            for lane, index in enumerate(from_words(run.load(indices, self.index), self.index)):
                place = gathering.position(index, spacing)
                with when(gathering.is_below(place, spacing.length)):
                    start = source.at(row, minimum(column + lane, arguments.size(COLUMNS) - 1))
                    elements[lane].value = load_element(start + gathering.offset(place, spacing), raw)
            assign(words, to_words([x.value for x in elements]))

        with when(excess == 0):
            branch(indices.column_stride == 0, whole, one_by_one)
            run.store(out, [word.value for word in words], raw, [constant(True, BOOL)])


def kernel_for(problem: Gather, limits: DeviceLimits) -> GatherKernel:
    block = Block(len(problem.dtypes), 3 + len(Spacing._fields), max(USUAL_AXES, len(problem.shape)))
    raw, _, index = problem.dtypes
    lanes = min(VECTOR_BYTES // raw.itemsize, _MOST_LANES // (1 + limits.is_lean)) if limits.is_gpu else 1
    return GatherKernel(block, raw, index, lanes, min(THREADS, limits.threads))


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Gather):
        machine.load(kernel_for(problem, machine.limits))


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Gather):
        return None
    kernel, (*outer, last) = (
        kernel_for(problem, machine.limits),
        zip(problem.shape, *problem.strides, strict=True),
    )
    shape, *strides = zip(*outer or [(1,) + (0,) * len(problem.strides)], last, strict=True)
    across = ceil_div(shape[-1], kernel.lanes)
    grid, fields = (
        Grid(ceil_div(math.prod(shape[:-1]) * across, kernel.threads)),
        (across, shape[-2], problem.missing),
    )
    only = kernel.block.command(machine.load(kernel), grid, (*fields, *problem.spacing), shape, strides)
    return Launch(f"{machine.device} gather", [only])
