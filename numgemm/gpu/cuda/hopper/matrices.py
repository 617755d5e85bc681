"""A product's factors as TMA sees them: where they lie, or in a copy if it cannot address that."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from numgemm.core.dtypes import BOOL, FLOAT32, HALVES
from numgemm.core.problems import A, B, Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import Shape, Strides, round_up
from numgemm.gpu.common.commands import Place, TensorMap, Tiling
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.repack import Lines
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.cuda.hopper.tiles import BOX, LINE_BYTES

MAX_SIZE = 2**31 - 1024  # coordinates are int32, and tiles reach past the edge
MAX_STRIDE = 2**40 - 1
# TMA pads a short line so slowly that a copy repays once the other factor has this many elements.
_LEAST_BESIDE_NARROW = 2**22


class Tensor(NamedTuple):
    """Three axes, the contiguous one first. The last serves all batch axes, in steps of `batch_steps`."""

    itemsize: int
    k_major: bool
    sizes: Shape
    strides: Strides  # of the last two
    batch_steps: Strides
    depth: int = BOX  # of a box whose lines each hold one k

    @property
    def box(self) -> Shape:
        # The lines that a short box leaves stale only reach sums that are never stored.
        return LINE_BYTES // self.itemsize, least(self.sizes[1], BOX) if self.k_major else self.depth, 1

    def map(self, place: Place, box: Shape) -> TensorMap:
        return TensorMap(place, Tiling(self.itemsize, self.sizes, self.strides, box))


@dataclass(frozen=True)
class Matrix(Lines):
    is_narrow: bool = False  # whether its lines are so few, and read so often, that they must run along K

    def of_copy(self) -> Tensor:
        tensor = self.copied()._tensor(True)
        assert tensor is not None
        return tensor

    @property
    def needs_copy(self) -> bool:
        return not self.gathering and self.in_place() is None

    def in_place(self) -> Tensor | None:
        """The tensor that TMA reads in place, or None if even an aligned matrix needs a copy."""
        # A caller's bool may be any byte.
        if self.converts or self.gathering or (self.dtype == BOOL and not self.is_packed):
            return None
        # wgmma transposes 16-bit operands only.
        return self._tensor(True) or (
            self._tensor(False) if self.dtype in HALVES and not self.is_narrow else None
        )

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
        if (
            (pitch | unit) % VECTOR_BYTES
            or greatest(pitch, unit) > MAX_STRIDE
            or any(x > MAX_SIZE for x in sizes)
        ):
            return None
        return Tensor(size, k_major, sizes, (pitch, unit), steps)


def factors(problem: Product) -> tuple[Matrix, Matrix]:
    a, b = Matrix.of(problem, (A, B) if problem.dtypes[A] == FLOAT32 else ())
    if not problem.gathering:
        return _beside(a, b), _beside(b, a)
    return a, replace(b, k=b.k // BOX * width) if (width := gathering_of(problem).joined) else b


def _beside(own: Matrix, other: Matrix) -> Matrix:
    is_narrow = own.dtype in HALVES and own.k_stride != own.dtype.itemsize and own.lines < BOX
    return replace(own, is_narrow=is_narrow and other.lines * other.k >= _LEAST_BESIDE_NARROW)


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
