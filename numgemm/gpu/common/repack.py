"""Copies a factor with any strides into scratch, where its lines are aligned and run along K.

A copy can also convert elements that no instruction takes into 16-bit floats, whose sum they are. Those parts
take turns, a plane at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from numgemm.codegen.control import when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, minimum, select
from numgemm.core.arena import ALIGNMENT
from numgemm.core.dtypes import (
    BFLOAT16,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    DType,
    largest,
)
from numgemm.core.problems import OUT, A, B, Product
from numgemm.core.strides import MAX_DIMENSIONS, Shape, Strides, ceil_div, dense, round_up, stretch
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.commands import Grid, Launch, Place, Section, command
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.gathering import Gathering, gathering_of
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, load_element, split_floats, store_words, to_words

UNIT = 32  # elements of K that neighbouring threads copy, and so whole sectors of memory
PLANE = 64  # elements of K, which in 16 bits fill the width of a sheet's plane

# The type of the parts, and their number. Beside groups, an int16 is a byte less its zero point.
CONVERSIONS = {FLOAT32: (BFLOAT16, 3), **dict.fromkeys((INT8, UINT8, INT16, *FLOAT8S), (FLOAT16, 1))}

COPYING_THREADS = 256
_COPY, _SOURCE = 0, 1
# In a copy's block, the rows are the factor's lines and the columns run along K.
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
    converts: bool = False  # whether it is read only from a copy in parts
    gathering: Gathering | None = None  # if so, its strides say nothing of where its lines lie
    table: Place | None = None  # that a copy consults, for picked rows or for the matrices that they pick

    @classmethod
    def of(cls, problem: Product, converted: Container[int] = ()) -> tuple[Self, Self]:
        """The lines of `a` and of `b`. A factor whose slot is in `converted` is read from a copy in parts."""
        *a_batch, a_line, a_k = problem.strides[A]
        *b_batch, b_k, b_line = problem.strides[B]
        a = problem.dtypes[A], problem.batch, problem.m, problem.k, tuple(a_batch), a_line, a_k
        b = problem.dtypes[B], problem.batch, problem.n, problem.k, tuple(b_batch), b_line, b_k
        rows, matrices = gathering_of(problem).tables
        return (
            cls(*a, False, A in converted, problem.gathering, rows),
            cls(*b, problem.b_layout is not None, B in converted, None, matrices),
        )

    @property
    def stored_batch(self) -> Shape:
        """`batch`, with 1 where the matrix is broadcast."""
        return tuple(n if stride else 1 for n, stride in zip(self.batch, self.batch_strides, strict=True))

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.stored_batch) * self.lines * self.k * self.dtype.itemsize

    @property
    def is_along_k(self) -> bool:
        """Whether its memory is denser along K than across the lines. Gathered lines are staged so."""
        return (
            bool(self.gathering) or self.line_stride == 0 or 0 < abs(self.k_stride) <= abs(self.line_stride)
        )

    @property
    def is_broadcast(self) -> bool:
        is_repeated = (self.lines > 1 and not self.line_stride) or (self.k > 1 and not self.k_stride)
        return is_repeated and not self.gathering

    @property
    def readable_k(self) -> int:
        """A packed matrix has zeros up to the end of a chunk."""
        return self.line_stride // self.dtype.itemsize if self.is_packed else self.k

    def has_chunks(self, along_k: bool) -> bool:
        """Whether it can be read 16 bytes at a time in that direction, if its address is aligned."""
        if self.gathering:
            return self.gathering.grain % VECTOR_BYTES == 0
        axes = (self.readable_k, self.k_stride), (self.lines, self.line_stride)
        (width, step), (_, pitch) = axes if along_k else axes[::-1]
        is_whole = not math.gcd(width * step, pitch, *self.batch_strides) % VECTOR_BYTES
        return step == self.dtype.itemsize and is_whole

    @property
    def padded_k(self) -> int:
        """A copy's lines are padded with zeros."""
        return round_up(self.k, PLANE if self.converts else UNIT)

    @property
    def copy_bytes(self) -> int:
        return self.copied().stored_bytes

    def copied(self) -> Self:
        dtype, parts = CONVERSIONS[self.dtype] if self.converts else (self.dtype, 1)
        shape = (*self.stored_batch, self.lines, self.padded_k * parts)
        *batch_strides, line, k = stretch(shape, dense(shape, dtype.itemsize), len(shape))
        return type(self)(dtype, self.batch, self.lines, shape[-1], tuple(batch_strides), line, k)


@dataclass(frozen=True)
class Repack(Kernel):
    dtype: DType
    converts: bool = False
    picked: int | None = None  # `A` or `B`, if it copies only what is picked. Its table follows its block

    @classmethod
    def of(cls, factor: Lines) -> Self:
        return cls(factor.dtype, factor.converts, factor.table and (A if factor.gathering else B))

    @property
    def needs(self) -> Needs:
        return Needs(COPYING_THREADS, BLOCK.size([]) + WORD * bool(self.picked), resident=4)

    @property
    def run_length(self) -> int:
        """The elements that one thread copies."""
        return VECTOR_BYTES // self.dtype.itemsize

    def describe(self, matrix: Lines) -> tuple[int, Section]:
        """The number of groups, and the parameters that follow the addresses of the copy and the source."""
        # Units follow the source through memory: along K, or across bands of 2**shift lines.
        across = matrix.k == 1 or (
            not matrix.gathering and 0 < abs(matrix.line_stride) < abs(matrix.k_stride)
        )
        shift = min((matrix.lines - 1).bit_length(), 6) if across else 0
        units, bands = matrix.padded_k // UNIT, ceil_div(matrix.lines, 1 << shift)
        count = math.prod(matrix.stored_batch) * bands * units << shift
        shape = (*matrix.stored_batch, matrix.lines, matrix.k)
        strides = [(*x.batch_strides, x.line_stride, x.k_stride) for x in (matrix.copied(), matrix)]
        groups = ceil_div(count * UNIT // self.run_length, COPYING_THREADS)
        return groups, BLOCK.encode((count, shift, units, bands), shape, strides)

    def emit(self, gpu: GpuTarget) -> None:
        self.copy(Arguments(gpu, BLOCK), gpu.group(), self._parts)

    def _parts(self, elements: Sequence[Value]) -> list[list[Value]]:
        if not self.converts:
            return [to_words(elements)]
        dtype, count = CONVERSIONS[self.dtype]
        return split_floats([cast(x, FLOAT32) for x in elements], dtype, count, largest(dtype))

    def copy(self, arguments: Arguments, group: Value, encode: Callable[..., list[list[Value]]]) -> None:
        """`encode` takes a run's elements, and gives the words of each part."""
        count, shift, units, bands = arguments.fields()
        lines, k = arguments.size(ROWS), arguments.size(COLUMNS)
        line_stride, k_stride = arguments.stride(_SOURCE, ROWS), arguments.stride(_SOURCE, COLUMNS)
        unit, inside_unit = divide(
            (group * COPYING_THREADS + cast(arguments.gpu.thread(), INT64)) * self.run_length, UNIT
        )
        band, along = divide(unit >> shift, units)
        matrix, band = divide(band, bands)
        line, first = (band << shift) + (unit - (unit >> shift << shift)), along * UNIT + inside_unit
        if self.needs.starts_early:
            arguments.gpu.let_next_kernel_start()
            arguments.gpu.await_earlier_kernels()

        def look_up(index: Value) -> Value:
            return load_element(arguments.gpu.parameter(BLOCK.size([])) + index * WORD, INT64)

        is_wanted = (unit < count) & (line < lines)
        if self.picked == B:  # A stack that repeats one matrix is copied once, for all its rows.
            is_picked = look_up(select(is_wanted, matrix, 0)) > 0
            is_wanted &= is_picked | (arguments.stride(_SOURCE, ROWS + 1) == 0)
        with when(is_wanted):
            copy, source = arguments.locate(cast(matrix, INT32), [_COPY, _SOURCE])[0].values()
            start = source + (look_up(line) if self.picked == A else line * line_stride)
            start += minimum(first, k - 1) * k_stride
            left, elements = cast(k - first, INT32), []
            for place in range(self.run_length):
                x = load_element(select(left > place, start + k_stride * place, start), self.dtype)
                elements.append(select(left > place, x, 0))
            parts, size = encode(elements), 2 if self.converts else self.dtype.itemsize
            at = first + (first - first % PLANE) * (len(parts) - 1)
            for part, words in enumerate(parts):
                store_words(copy + line * arguments.stride(_COPY, ROWS) + (at + part * PLANE) * size, words)


def reading_copies(problem: Product, factors: Sequence[Lines], copied: Container[int]) -> Product:
    """The problem with the strides of the factors, or of their copies for the slots in `copied`."""
    a, b = (x.copied() if slot in copied else x for slot, x in enumerate(factors, A))
    own = (*a.batch_strides, a.line_stride, a.k_stride), (*b.batch_strides, b.k_stride, b.line_stride)
    return problem._replace(strides=(problem.strides[OUT], *own, *problem.strides[B + 1 :]))


def after_copies(
    machine: Machine, copies: Mapping[int, Lines], launch: Launch, kind: type[Repack] = Repack
) -> Launch:
    """`launch` reads a copy of the factor in each of those slots."""
    if not copies:
        return launch
    commands, places, end = [], {}, launch.spare
    for slot, matrix in copies.items():
        kernel, table = kind.of(matrix), [matrix.table] if matrix.table else []
        groups, fixed = kernel.describe(matrix)
        commands.append(command(machine.load(kernel), Grid(groups), end, Place(slot), fixed, *table))
        places[slot], end = end, end + round_up(matrix.copy_bytes, ALIGNMENT)
    copied = " and ".join("a" if slot == A else "b" for slot in sorted(copies))
    name = f"{launch.implementation}, {copied} repacked"
    whole = Launch(name, commands + launch.using(places), end.offset)
    if not (of_others := launch.realign):
        return whole

    def realign(a: bool, b: bool) -> Launch:
        return after_copies(machine, copies, of_others(a or A in copies, b or B in copies), kind)

    return whole._replace(realign=realign)
