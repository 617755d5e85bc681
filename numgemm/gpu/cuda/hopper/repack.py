"""Hopper's copies of factors, which start early. Those of float32 give bfloat16 products its accuracy.

A float32 is the exact sum of three bfloat16 parts. Six of the nine products of parts reach its last
bit. The tensor cores truncate as they add, so each step of K starts from zero with the smallest
terms, and ordinary additions collect the steps.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numgemm.codegen.control import branch, when
from numgemm.codegen.values import Value
from numgemm.core.dtypes import BFLOAT16, FLOAT32, DType
from numgemm.core.problems import A, B
from numgemm.gpu.common.arguments import Arguments
from numgemm.gpu.common.commands import Command, Grid, Place, command
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import WORD, GpuTarget, Needs
from numgemm.gpu.common.repack import BLOCK, Repack
from numgemm.gpu.common.runs import VECTOR_BYTES, split_floats
from numgemm.gpu.cuda.hopper.matrices import Matrix
from numgemm.gpu.cuda.hopper.ranges import Record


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
    converts: bool = True

    @property
    def needs(self) -> Needs:
        return super().needs._replace(parameter_bytes=2 * BLOCK.size([]) + 2 * WORD)

    @property
    def run_length(self) -> int:
        return VECTOR_BYTES // BFLOAT16.itemsize

    def emit(self, gpu: GpuTarget) -> None:
        record, size = Record(gpu, self.needs), BLOCK.size([])

        def copy(slot: int, group: Value) -> None:
            arguments = Arguments(gpu, BLOCK._replace(head=(slot - A) * size // WORD))
            self.copy(arguments, group, functools.partial(_split, record, slot))

        group, of_a = gpu.group(), gpu.parameter(2 * size)
        branch(group < of_a, lambda: copy(A, group), lambda: copy(B, group - of_a))


def _split(record: Record, slot: int, elements: Sequence[Value]) -> list[list[Value]]:
    """The words of each part.

    Only the last part of an infinity is infinite. It meets only the other factor's first part, which has
    that element's sign and is zero only if the element is. So the tensor cores give IEEE's result.
    """
    lift, least, most = record.lift(slot), record.least, record.most
    rest = [x * lift for x in elements]
    strays = [
        ((abs(lifted) > most) & (abs(x) < math.inf)) | ((abs(lifted) < least) & (x != 0))
        for x, lifted in zip(elements, rest, strict=True)
    ]
    with when(functools.reduce(operator.or_, strays), likely=False):
        record.mark_out_of_range()
    return split_floats(rest, BFLOAT16, 3, most)


def splitting_both(machine: Machine, factors: Mapping[int, Matrix], copies: Mapping[int, Place]) -> Command:
    """The matrices and the places of their copies are by slot. It needs a record."""
    (of_a, a), (of_b, b) = Split().describe(factors[A]), Split().describe(factors[B])
    parts = copies[A], Place(A), a, copies[B], Place(B), b, of_a
    return command(machine.load(Split()), Grid(of_a + of_b), *parts)
