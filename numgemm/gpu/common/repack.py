"""Copies a factor with any strides into scratch, where its lines are aligned and run along K."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from numgemm.codegen.control import when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, minimum, select
from numgemm.core.arena import ALIGNMENT
from numgemm.core.dtypes import INT32, INT64, DType
from numgemm.core.problems import A, B, Product
from numgemm.core.strides import MAX_DIMENSIONS, Shape, Strides, ceil_div, dense, round_up, stretch
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.commands import Grid, Launch, Place, Section, command
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, load_element, store_words, to_words

UNIT = 32  # elements of K that neighbouring threads copy, and so whole sectors of memory
PLANE = 64  # elements of K, which in 16 bits fill the width of a sheet's plane

_THREADS = 256
_COPY, _SOURCE = 0, 1
# Its rows are the lines, and its columns run along K.
BLOCK = Block(slots=2, fields=4, axes=MAX_DIMENSIONS)


@dataclass(frozen=True)
class Lines:
    """`a`, whose lines are its rows, or `b`, whose lines are its columns."""

    dtype: DType
    batch: Shape
    lines: int
    k: int
    batch_strides: Strides
    line_stride: int
    k_stride: int
    is_packed: bool = False

    @classmethod
    def of(cls, problem: Product) -> tuple[Self, Self]:
        *a_batch, a_line, a_k = problem.strides[A]
        *b_batch, b_k, b_line = problem.strides[B]
        packed = problem.b_layout is not None
        return (
            cls(problem.dtypes[A], problem.batch, problem.m, problem.k, tuple(a_batch), a_line, a_k),
            cls(problem.dtypes[B], problem.batch, problem.n, problem.k, tuple(b_batch), b_line, b_k, packed),
        )

    @property
    def stored_batch(self) -> Shape:
        """`batch`, with 1 where the matrix is broadcast."""
        return tuple(n if stride else 1 for n, stride in zip(self.batch, self.batch_strides, strict=True))

    @property
    def is_broadcast(self) -> bool:
        return (self.lines > 1 and not self.line_stride) or (self.k > 1 and not self.k_stride)

    @property
    def readable_k(self) -> int:
        """A packed matrix has zeros up to the end of a chunk."""
        return self.line_stride // self.dtype.itemsize if self.is_packed else self.k

    @property
    def padded_k(self) -> int:
        """A copy's lines are padded with zeros."""
        return round_up(self.k, UNIT)

    @property
    def copy_type(self) -> DType:
        return self.dtype

    @property
    def copy_shape(self) -> Shape:
        return (*self.stored_batch, self.lines, self.padded_k)

    @property
    def copy_bytes(self) -> int:
        return math.prod(self.copy_shape) * self.copy_type.itemsize

    def copied(self) -> Self:
        dtype, shape = self.copy_type, self.copy_shape
        *batch_strides, line, k = stretch(shape, dense(shape, dtype.itemsize), len(shape))
        return type(self)(dtype, self.batch, self.lines, shape[-1], tuple(batch_strides), line, k)


def strides_of(a: Lines, b: Lines) -> tuple[Strides, Strides]:
    """As a product lists them."""
    return (*a.batch_strides, a.line_stride, a.k_stride), (*b.batch_strides, b.k_stride, b.line_stride)


@dataclass(frozen=True)
class Repack(Kernel):
    dtype: DType

    @property
    def needs(self) -> Needs:
        return Needs(_THREADS, BLOCK.size([]), resident=4)

    @property
    def run_length(self) -> int:
        """The elements that one thread copies."""
        return VECTOR_BYTES // self.dtype.itemsize

    def describe(self, matrix: Lines) -> tuple[int, Section]:
        """The number of groups, and the parameters that follow the addresses of the copy and the source."""
        # Units follow the source through memory: along K, or across bands of 2**shift lines.
        across = matrix.k == 1 or 0 < abs(matrix.line_stride) < abs(matrix.k_stride)
        shift = min((matrix.lines - 1).bit_length(), 6) if across else 0
        units, bands = matrix.padded_k // UNIT, ceil_div(matrix.lines, 1 << shift)
        count = math.prod(matrix.stored_batch) * bands * units << shift
        shape = (*matrix.stored_batch, matrix.lines, matrix.k)
        source = (*matrix.batch_strides, matrix.line_stride, matrix.k_stride)
        strides = dense(matrix.copy_shape, matrix.copy_type.itemsize), source
        groups = ceil_div(count * UNIT // self.run_length, _THREADS)
        return groups, BLOCK.encode((count, shift, units, bands), shape, strides)

    def emit(self, gpu: GpuTarget) -> None:
        def store(line: Value, first: Value, elements: Sequence[Value]) -> None:
            store_words(line + first * self.dtype.itemsize, to_words(elements))

        self.copy(Arguments(gpu, BLOCK), gpu.group(), store)

    def copy(
        self, arguments: Arguments, group: Value, store: Callable[[Value, Value, list[Value]], None]
    ) -> None:
        """`store` takes the address of a line in the copy, the place of a run in it, and that run."""
        count, shift, units, bands = arguments.fields()
        lines, k = arguments.size(ROWS), arguments.size(COLUMNS)
        line_stride, k_stride = arguments.stride(_SOURCE, ROWS), arguments.stride(_SOURCE, COLUMNS)
        unit, inside_unit = divide(
            (group * _THREADS + cast(arguments.gpu.thread(), INT64)) * self.run_length, UNIT
        )
        band, along = divide(unit >> shift, units)
        matrix, band = divide(band, bands)
        line, first = (band << shift) + (unit - (unit >> shift << shift)), along * UNIT + inside_unit
        if self.needs.starts_early:
            arguments.gpu.let_next_kernel_start()
            arguments.gpu.await_earlier_kernels()
        with when((unit < count) & (line < lines)):
            copy, source = arguments.locate(cast(matrix, INT32), [_COPY, _SOURCE])[0].values()
            start = source + line * line_stride + minimum(first, k - 1) * k_stride
            left, elements = cast(k - first, INT32), []
            for place in range(self.run_length):
                x = load_element(select(left > place, start + k_stride * place, start), self.dtype)
                elements.append(select(left > place, x, 0))
            store(copy + line * arguments.stride(_COPY, ROWS), first, elements)


def store_parts(line: Value, first: Value, parts: Sequence[Sequence[Value]]) -> None:
    """A run of a copy whose elements are sums of 16-bit parts. Those take turns, a plane at a time."""
    inside = first % PLANE
    start = line + ((first - inside) * len(parts) + inside) * 2
    for part, words in enumerate(parts):
        store_words(start + part * PLANE * 2, words)


def after_copies(machine: Machine, copies: Mapping[int, tuple[Repack, Lines]], launch: Launch) -> Launch:
    """`launch` reads a copy of the factor in each of those slots."""
    if not copies:
        return launch
    commands, places, end = [], {}, launch.spare
    for slot, (kernel, matrix) in copies.items():
        groups, fixed = kernel.describe(matrix)
        commands.append(command(machine.load(kernel), Grid(groups), end, Place(slot), fixed))
        places[slot], end = end, end + round_up(matrix.copy_bytes, ALIGNMENT)
    copied = " and ".join("a" if slot == A else "b" for slot in sorted(copies))
    name = f"{launch.implementation}, {copied} repacked"
    return Launch(name, commands + launch.using(places), end.offset)
