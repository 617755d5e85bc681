"""Moves a panel's rows between the caller's arrays, where a table finds each, and dense buffers."""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.attention import split_scale
from numgemm.codegen.control import load, loop, store
from numgemm.codegen.convert import cast, saturate
from numgemm.codegen.values import Value, select
from numgemm.core.dtypes import BFLOAT16, FLOAT32, UINT32, DType
from numgemm.core.strides import round_up
from numgemm.cpu.kernels.attention.records import ENTRY_BYTES
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.machine.vectors import from_raw, read, transpose, write
from numgemm.cpu.runtime.job import Frame, Words


@dataclass(frozen=True)
class LoadRows(Piece):
    """Rows of `count` elements, from `offset` bytes past a table's addresses, padded to whole vectors."""

    source: DType
    dtype: DType
    working: DType
    is_query: bool  # if so it takes its part of the scale

    def emit(
        self, at: Value, table: Value, rows: Value, offset: Value, stride: Value, count: Value, target: Value
    ) -> None:
        source, dtype, span = self.source, self.dtype, self.unit.bytes // self.dtype.itemsize
        padded = round_up(count, span)
        whole = select(stride == source.itemsize, count // span * span, 0)
        for row in loop(0, rows):
            start = Words(table + row * ENTRY_BYTES)[0] + offset
            place = target + row * padded * dtype.itemsize
            for k in loop(0, whole, span):
                store(
                    place + k * dtype.itemsize, cast(load(start + k * source.itemsize, source, span), dtype)
                )
            for k in loop(whole, count, span):
                x = from_raw(read(start + k * stride, stride, source, span, count - k), source)
                store(place + k * dtype.itemsize, cast(x, dtype))
        if self.is_query:
            factor, _ = split_scale(Frame(at).number(0, self.working))
            for place in loop(target, target + rows * padded * dtype.itemsize, self.unit.bytes):
                store(place, _times_power(load(place, dtype, span), factor))


def _times_power(x: Value, factor: Value) -> Value:
    """`x` has the factor's type, or is bfloat16. A power of two leaves that nothing to round."""
    if x.dtype == factor.dtype:
        return x * factor
    assert x.dtype == BFLOAT16
    pairs = x.view(UINT32)
    low, high = ((half.view(FLOAT32) * factor).view(UINT32) for half in (pairs << 16, pairs & 0xFFFF0000))
    return low >> 16 | high & 0xFFFF0000


@dataclass(frozen=True)
class Transpose(Piece):
    """Transposes a matrix in whole squares of vectors, so it reads and writes past ragged edges."""

    lane: DType

    def emit(
        self, source: Value, pitch: Value, rows: Value, columns: Value, to: Value, to_pitch: Value
    ) -> None:
        size = self.lane.itemsize
        lanes = self.unit.bytes // size
        for i in loop(0, rows, lanes):
            for j in loop(0, columns, lanes):
                lines = [load(source + (i + r) * pitch + j * size, self.lane, lanes) for r in range(lanes)]
                for r, line in enumerate(transpose(lines)):
                    store(to + (j + r) * to_pitch + i * size, line)


@dataclass(frozen=True)
class StoreRows(Piece):
    """Rounds rows of means to the result's type."""

    working: DType
    dtype: DType
    rounds_natively: bool

    @property
    def extensions(self) -> tuple[str, ...]:
        return ("avx512bf16",) if self.rounds_natively else ()

    def emit(self, table: Value, rows: Value, stride: Value, count: Value, means: Value) -> None:
        working, dtype, lanes = self.working, self.dtype, self.unit.bytes // self.working.itemsize
        whole = select(stride == dtype.itemsize, count // lanes * lanes, 0)
        for row in loop(0, rows):
            start = Words(table + row * ENTRY_BYTES)[0]
            place = means + row * round_up(count, lanes) * working.itemsize

            def result(k: Value, place: Value = place) -> Value:
                return saturate(load(place + k * working.itemsize, working, lanes), dtype)

            for k in loop(0, whole, lanes):
                store(start + k * dtype.itemsize, result(k))
            for k in loop(whole, count, lanes):
                write(start + k * stride, stride, result(k), count - k)
