"""The kernel that joins what attention found in each part of the keys."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

from numgemm.codegen.attention import share_of
from numgemm.codegen.control import Variable, loop
from numgemm.codegen.convert import cast, saturate
from numgemm.codegen.maths.exponentials import exp_of_negative
from numgemm.codegen.values import constant, minimum, multiply_add, select
from numgemm.core.dtypes import INT32, DType
from numgemm.core.problems import OUT
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import Runs, assign, load_words, to_words
from numgemm.gpu.tiles.means import FIRST_MEAN, PEAK, TOTAL, raise_peak

JOINED = 4  # the means that a thread takes, to a multiple of which the rows in scratch are padded

_SCRATCH = 1
_THREADS = 64
_AHEAD = 8  # the parts that are loaded together


@dataclass(frozen=True)
class JoinKernel(Kernel):
    working: DType
    result: DType

    @property
    def block(self) -> Block:
        """The fields are the number of parts, and their stride in scratch."""
        return Block(2, 2)

    @property
    def needs(self) -> Needs:
        return Needs(_THREADS, self.block.size([]), starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments, dtype = Arguments(gpu, self.block), self.working
        (parts, stride), e = arguments.fields(), arguments.size(COLUMNS)
        row, run = divide(gpu.group() * _THREADS + cast(gpu.thread(), e.dtype), ceil_div(e, JOINED))
        addresses, excess = arguments.locate(row, [OUT, _SCRATCH], ROWS)
        column, peak = run * JOINED, Variable(constant(-math.inf, dtype))
        total, *means = (Variable(constant(0, dtype)) for _ in range(1 + JOINED))
        gpu.await_earlier_kernels()
        gpu.let_next_kernel_start()

        for first in loop(0, parts, _AHEAD):
            peaks, totals, found = [], [], []
            for part in (first + index for index in range(_AHEAD)):
                start = addresses[_SCRATCH] + minimum(part, parts - 1) * stride
                head = [x.view(dtype) for x in load_words(start, dtype, 2)]
                words = load_words(start + (column + FIRST_MEAN) * dtype.itemsize, dtype, JOINED)
                peaks.append(select(part < parts, head[PEAK], -math.inf))
                totals.append(head[TOTAL])
                found.append([x.view(dtype) for x in words])
            drop, peaks = raise_peak(peak, peaks, peaks)
            earlier = total.value * exp_of_negative(drop)
            weights = [x * exp_of_negative(own) for x, own in zip(totals, peaks, strict=True)]
            total.value = functools.reduce(operator.add, weights, earlier)
            inverse = share_of(constant(1, dtype), total.value)
            assign(means, [cell.value * (earlier * inverse) for cell in means])
            for weight, terms in zip(weights, found, strict=True):
                pairs = zip(terms, means, strict=True)
                assign(means, [multiply_add(x, weight * inverse, cell.value) for x, cell in pairs])

        results = [saturate(cell.value, self.result) for cell in means]
        runs = Runs([constant(0)], column, cast(minimum(e - column, JOINED), INT32), JOINED)
        runs.store(arguments.matrix(OUT, addresses[OUT]), to_words(results), self.result, [excess == 0])
