"""Shows any array to a vector loop as lines of neighbouring elements, where it lies or in a staged copy."""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import in_memory, load, loop, store, when
from numgemm.codegen.values import Value, ValueLike, maximum, select
from numgemm.core.dtypes import DType, raw_type
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import prefetch

_UNROLL = 4


@dataclass(frozen=True)
class CopyTile(Piece):
    """Copies `lines` of `count` elements. Each side has a pitch between lines and a step along them."""

    raw: DType

    def emit(
        self,
        source: Value,
        source_pitch: Value,
        source_step: Value,
        target: Value,
        target_pitch: Value,
        target_step: Value,
        lines: Value,
        count: Value,
    ) -> None:
        whole = count // _UNROLL * _UNROLL
        for line in loop(0, lines):
            start, end = source + line * source_pitch, target + line * target_pitch
            for first, last, unroll in ((0, whole, _UNROLL), (whole, count, 1)):
                for i in loop(first, last, unroll):
                    elements = [load(start + (i + j) * source_step, self.raw) for j in range(unroll)]
                    for j, element in enumerate(elements):
                        store(end + (i + j) * target_step, element)


class ArrayTile:
    """Lines of one array. One that is strided, or shorter than a vector, passes through `buffer`."""

    def __init__(
        self,
        dtype: DType,
        lanes: int,
        corner: Value,
        strides: tuple[Value, Value],
        shape: tuple[Value, Value],
        buffer: Value,
        copy: Value,
    ) -> None:
        self.dtype, self._lanes, self._shape, self._copy = dtype, lanes, shape, copy
        size, (pitch, step), count = dtype.itemsize, strides, shape[1]
        self._is_staged, self._is_level = (step != size) | (count < lanes), step == 0
        self._count = select(self._is_level, lanes, count)  # a level line is one vector of its element
        self._array, self._buffer = (corner, pitch, step), (buffer, maximum(self._count, lanes) * size, size)
        self._corner = select(self._is_staged, buffer, corner)
        self.pitch = select(self._is_staged, self._buffer[1], pitch)
        self._moves = select(self._is_level, 0, -1)

    def stage(self, is_needed: Value | None = None) -> None:
        with when(self._is_staged if is_needed is None else self._is_staged & is_needed, likely=False):
            call(self._copy, *self._array, *self._buffer, self._shape[0], self._count)

    def unstage(self) -> None:
        with when(self._is_staged, likely=False):
            call(self._copy, *self._buffer, *self._array, *self._shape)

    def _at(self, line: Value, offset: Value) -> Value:
        return self._corner + line * self.pitch + (offset & self._moves) * self.dtype.itemsize

    def load(self, line: Value, offset: Value) -> Value:
        return load(self._at(line, offset), self.dtype, self._lanes)

    def store(self, line: Value, offset: Value, x: Value, mask: Value | None = None) -> None:
        """Lanes outside `mask` are written with what they held."""
        place, raw = self._at(line, offset), raw_type(self.dtype)
        bits = in_memory(x.splat(self._lanes)).view(raw)
        store(place, bits if mask is None else select(mask, bits, load(place, raw, self._lanes)))

    def fetch(self, line: Value, offset: Value, ahead: ValueLike, to_write: bool = False) -> None:
        prefetch(self._at(line, offset) + ahead, 2, self._lanes * self.dtype.itemsize, to_write)
