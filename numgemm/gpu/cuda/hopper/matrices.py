"""A product's factors as TMA sees them: where they lie, or in a copy if it cannot address that."""

from __future__ import annotations

import math
from typing import NamedTuple

from numgemm.core.dtypes import BOOL, HALVES, DType
from numgemm.core.problems import A, B, Product
from numgemm.core.strides import Shape, Strides, dense, round_up, stretch
from numgemm.gpu.cuda.hopper.tiles import BOX, LINE_BYTES, VECTOR_BYTES, depth, part_type, parts

MAX_SIZE = 2**31 - 1024  # coordinates are int32, and tiles reach past the edge
MAX_STRIDE = 2**40 - 1

COPY_UNIT = 32  # elements of K that neighbouring threads copy, and so whole sectors of memory


class Tensor(NamedTuple):
    """Three axes, the contiguous one first. The last serves all batch axes, in steps of `batch_steps`."""

    itemsize: int
    k_major: bool
    sizes: Shape
    strides: Strides  # of the last two
    batch_steps: Strides

    @property
    def box(self) -> Shape:
        # The lines that a short box leaves stale only reach sums that are never stored.
        return LINE_BYTES // self.itemsize, min(self.sizes[1], BOX) if self.k_major else BOX, 1


class Matrix(NamedTuple):
    """`a`, whose lines are its rows, or `b`, whose lines are its columns."""

    dtype: DType
    batch: Shape
    lines: int
    k: int
    batch_strides: Strides
    line_stride: int
    k_stride: int
    is_packed: bool = False

    @property
    def stored_batch(self) -> Shape:
        """`batch`, with 1 where the matrix is broadcast."""
        return tuple(n if stride else 1 for n, stride in zip(self.batch, self.batch_strides, strict=True))

    @property
    def is_broadcast(self) -> bool:
        return (self.lines > 1 and not self.line_stride) or (self.k > 1 and not self.k_stride)

    @property
    def copy_shape(self) -> Shape:
        """Lines are padded with zeros. With parts, each step of K holds all of them, one after the other."""
        unit = COPY_UNIT if parts(self.dtype) == 1 else depth(self.dtype)
        return (*self.stored_batch, self.lines, parts(self.dtype) * round_up(self.k, unit))

    @property
    def copy_bytes(self) -> int:
        return math.prod(self.copy_shape) * part_type(self.dtype).itemsize

    def of_copy(self) -> Tensor:
        dtype, shape = part_type(self.dtype), self.copy_shape
        *batch_strides, line, k = stretch(shape, dense(shape, dtype.itemsize), len(shape))
        tensor = Matrix(dtype, self.batch, self.lines, shape[-1], tuple(batch_strides), line, k)._tensor(True)
        assert tensor is not None
        return tensor

    def in_place(self) -> Tensor | None:
        """None if it needs a copy even when its address is aligned."""
        # A caller's bool may be any byte.
        if parts(self.dtype) > 1 or (self.dtype == BOOL and not self.is_packed):
            return None
        # wgmma transposes 16-bit operands only.
        return self._tensor(True) or (self._tensor(False) if self.dtype in HALVES else None)

    def _tensor(self, k_major: bool) -> Tensor | None:
        axes = [(self.k, self.k_stride), (self.lines, self.line_stride)]
        (width, step), (height, pitch) = axes if k_major else axes[::-1]
        size = self.dtype.itemsize
        if height == 1:
            pitch = round_up(width * size, VECTOR_BYTES)
        if (width > 1 and step != size) or pitch < width * size or min(self.batch_strides, default=0) < 0:
            return None
        unit = math.gcd(*self.batch_strides) or pitch
        steps = tuple(stride // unit for stride in self.batch_strides)
        sizes = width, height, 1 + sum((n - 1) * step for n, step in zip(self.batch, steps, strict=True))
        if (pitch | unit) % VECTOR_BYTES or max(pitch, unit) > MAX_STRIDE or max(sizes) > MAX_SIZE:
            return None
        return Tensor(size, k_major, sizes, (pitch, unit), steps)


def factors(problem: Product) -> tuple[Matrix, Matrix]:
    *a_batch, a_line, a_k = problem.strides[A]
    *b_batch, b_k, b_line = problem.strides[B]
    packed = problem.b_layout is not None
    return (
        Matrix(problem.dtypes[A], problem.batch, problem.m, problem.k, tuple(a_batch), a_line, a_k),
        Matrix(problem.dtypes[B], problem.batch, problem.n, problem.k, tuple(b_batch), b_line, b_k, packed),
    )


def transposed_slots(problem: Product) -> list[int]:
    return [{A: B, B: A}.get(slot, slot) for slot in range(len(problem.dtypes))]


def transposed(problem: Product) -> Product:
    """The product `b.T @ a.T`, into `out.T`, whose arrays are in `transposed_slots`."""
    order = transposed_slots(problem)
    return problem._replace(
        b_layout=None,
        dtypes=tuple(problem.dtypes[slot] for slot in order),
        strides=tuple(problem.strides[slot] for slot in order),
    ).transposed()
