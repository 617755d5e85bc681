"""The product kernel's block of parameters: how the host writes it and how the kernel reads it.

    two tensor maps | `Sizes` | batch sizes | a row of strides for each slot | addresses | numbers

Two more rows of strides, after the slots', hold the batch steps of the tensor maps.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from numgemm.codegen.control import Variable, loop
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant
from numgemm.dtypes import INT32, INT64, DType
from numgemm.gpu.kernel import WORD, GpuTarget
from numgemm.problems import NUMBER_BYTES, A
from numgemm.strides import MAX_DIMENSIONS, Shape, Strides

MAP_BYTES = 128
BATCH_AXES = MAX_DIMENSIONS - 2

Integer = TypeVar("Integer", int, Value)


class Sizes(NamedTuple, Generic[Integer]):
    """Everything about a route that is not compiled in."""

    m: Integer
    n: Integer
    k: Integer
    batch_axes: Integer
    tiles: Integer  # here and in the next two, the tiles of a pair count as one
    tile_rows: Integer
    tile_columns: Integer
    clusters: Integer
    pair: Integer  # 1 or 2 blocks
    splits: Integer
    stages: Integer
    stage_bytes: Integer  # that arrive in each
    a_k_major: Integer
    b_k_major: Integer
    gathers: Integer
    variant: Integer  # of the wgmma instruction


_SIZES = 2 * MAP_BYTES
_BATCH = _SIZES + WORD * len(Sizes._fields)
_STRIDES = _BATCH + WORD * BATCH_AXES
_ROW = WORD * MAX_DIMENSIONS


def _addresses(slots: int) -> int:
    return _STRIDES + (slots + 2) * _ROW


def block_bytes(slots: int, numbers: int) -> int:
    return _addresses(slots) + slots * WORD + numbers * NUMBER_BYTES


def padded(batch: Sequence[int]) -> tuple[int, ...]:
    """Values for the batch axes as kernels read them: the last axis first."""
    return (*reversed(batch), *[0] * (BATCH_AXES - len(batch)))


def fixed_part(
    sizes: Sizes[int], batch: Shape, strides: Sequence[Strides], steps: Sequence[Strides]
) -> bytes:
    """What lies between the tensor maps and the addresses."""
    rows = [*strides, *((*batch_steps, 0, 0) for batch_steps in steps)]
    words = [*sizes, *padded(batch), *(word for row in rows for word in (*row[-2:], *padded(row[:-2])))]
    return struct.pack(f"={len(words)}q", *words)


def batch_offsets(
    gpu: GpuTarget, index: Value, axes: Value, sizes: int, strides: Sequence[int]
) -> list[Value]:
    """The offsets of matrix `index` in some arrays. `sizes` and `strides` locate `padded` parameters."""
    rest, totals = Variable(index), [Variable(0) for _ in strides]
    for axis in loop(0, axes):
        size = gpu.parameter(axis * WORD + sizes, INT32)
        digit, rest.value = cast(rest.value % size, INT64), rest.value // size
        for total, start in zip(totals, strides, strict=True):
            total.value += digit * gpu.parameter(axis * WORD + start)
    return [total.value for total in totals]


class Strided(NamedTuple):
    """One matrix of a slot."""

    address: Value
    row_stride: Value
    column_stride: Value

    def at(self, row: Value, column: Value) -> Value:
        return self.address + cast(row, INT64) * self.row_stride + cast(column, INT64) * self.column_stride


class Parameters:
    def __init__(self, gpu: GpuTarget, slots: int) -> None:
        self.gpu, self._slots = gpu, slots
        self.sizes = Sizes(*(gpu.parameter(_SIZES + WORD * i, INT32) for i in range(len(Sizes._fields))))

    def tensor_map(self, slot: int) -> Value:
        start = self.gpu.builder.ptrtoint(self.gpu.parameters, constant(0).ir.type)
        return Value(start, INT64) + (slot - A) * MAP_BYTES

    def number(self, slot: int, dtype: DType) -> Value:
        return self.gpu.parameter(block_bytes(self._slots, slot), dtype)

    def matrices(self, batch: Value, slots: Sequence[int]) -> list[Strided]:
        read = self.gpu.parameter
        return [
            Strided(
                read(slot * WORD + _addresses(self._slots)) + offset,
                read(slot * _ROW + _STRIDES),
                read(slot * _ROW + (_STRIDES + WORD)),
            )
            for slot, offset in zip(slots, self._offsets(batch, slots), strict=True)
        ]

    def batch_coordinates(self, batch: Value) -> list[Value]:
        """The last coordinate of a matrix in each tensor map."""
        return [cast(offset, INT32) for offset in self._offsets(batch, [self._slots, self._slots + 1])]

    def _offsets(self, batch: Value, rows: Sequence[int]) -> list[Value]:
        starts = [row * _ROW + (_STRIDES + 2 * WORD) for row in rows]
        return batch_offsets(self.gpu, batch, self.sizes.batch_axes, _BATCH, starts)
