"""Hopper's copies of factors, which start early."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numgemm.codegen.control import branch
from numgemm.codegen.values import Value
from numgemm.core.dtypes import FLOAT32, DType
from numgemm.core.problems import A, B
from numgemm.gpu.common.arguments import Arguments
from numgemm.gpu.common.commands import Command, Grid, Place, command
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import WORD, GpuTarget, Needs
from numgemm.gpu.common.repack import BLOCK, Repack, store_parts
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.cuda.hopper import splitting
from numgemm.gpu.cuda.hopper.matrices import Matrix
from numgemm.gpu.cuda.hopper.ranges import Record
from numgemm.gpu.cuda.hopper.tiles import part_type


@dataclass(frozen=True)
class HopperRepack(Repack):
    @property
    def needs(self) -> Needs:
        return super().needs._replace(resident=6, starts_early=True)


@dataclass(frozen=True)
class Split(HopperRepack):
    """Makes the parts of both float32 factors, since a second launch would cost the host as much again.

    Its parameters are those of each copy, the number of groups for `a`, and the record's address.
    """

    dtype: DType = FLOAT32

    @property
    def needs(self) -> Needs:
        return super().needs._replace(parameter_bytes=2 * BLOCK.size([]) + 2 * WORD)

    @property
    def run_length(self) -> int:
        return VECTOR_BYTES // part_type(self.dtype).itemsize

    def emit(self, gpu: GpuTarget) -> None:
        record, size = Record(gpu, self.needs), BLOCK.size([])

        def store(slot: int, line: Value, first: Value, elements: Sequence[Value]) -> None:
            store_parts(line, first, splitting.split(elements, record, slot))

        def copy(slot: int, group: Value) -> None:
            arguments = Arguments(gpu, BLOCK._replace(head=(slot - A) * size // WORD))
            self.copy(arguments, group, functools.partial(store, slot))

        group, of_a = gpu.group(), gpu.parameter(2 * size)
        branch(group < of_a, lambda: copy(A, group), lambda: copy(B, group - of_a))


def splitting_both(machine: Machine, factors: Mapping[int, Matrix], copies: Mapping[int, Place]) -> Command:
    """The matrices and the places of their copies are by slot. It needs a record."""
    (of_a, a), (of_b, b) = Split().describe(factors[A]), Split().describe(factors[B])
    parts = copies[A], Place(A), a, copies[B], Place(B), b, of_a
    return command(machine.load(Split()), Grid(of_a + of_b), *parts)
