"""Shows any array to a vector loop as lines of neighbouring elements, where it lies or in a staged copy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from numgemm.codegen.control import in_memory, load, loop, store, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, select
from numgemm.core.dtypes import DType, raw_type
from numgemm.cpu.machine.native import Piece, call
from numgemm.cpu.machine.vectors import ALIASING_BYTES, picked, prefetch, spaced, transpose

_UNROLL = 4
_AHEAD = 2048  # bytes
_SHORT_LINE = 16  # elements, which do not repay a loop along them
NEAR_STEPS = 6  # fewer elements than this are woven together, or picked apart, in whole vectors


class _Lines(NamedTuple):
    corner: Value
    pitch: Value
    step: Value

    def turned(self, turns: Value) -> _Lines:
        return _Lines(self.corner, *_swapped(turns, self.pitch, self.step))


def _swapped(swaps: Value, x: Value, y: Value) -> tuple[Value, Value]:
    return select(swaps, y, x), select(swaps, x, y)


@dataclass(frozen=True)
class MoveTile(Piece):
    """Copies `lines` of `count` elements, by vectors wherever the layouts allow.

    Each side has a pitch between lines and a step along them.
    """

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
        size = self.raw.itemsize
        turns = (target_pitch == size) & ((target_step != size) | (count == 1))
        old, new = _Lines(source, source_pitch, source_step), _Lines(target, target_pitch, target_step)
        old, new, (lines, count) = old.turned(turns), new.turned(turns), _swapped(turns, lines, count)
        tile, least, most = (old, new, lines, count), 16 // size, self.unit.bytes // size
        # Narrow elements cross the halves of a wide vector slowly.
        near, mixed = (NEAR_STEPS, most) if size >= 4 else (NEAR_STEPS - 1, least)
        ways = [
            ((old.step == step * size) & (count >= lanes), partial(self._by_vectors, *tile, step, lanes))
            for step in range(-1, near)
            for lanes in (sorted({most, least}, reverse=True) if 0 <= step < 3 else [mixed])
        ]
        weaves = (old.pitch == size) & (new.pitch == count * size) & (lines >= mixed)
        ways[:0] = [
            (weaves & (count == n), partial(self._weave, old, new, lines, n, mixed)) for n in range(2, near)
        ]
        ways += [
            ((old.pitch == size) & (minimum(lines, count) >= side), partial(self._by_squares, *tile, side))
            for side in (16, 8, 4, 2)
            if least <= side <= max(least, min(most, 8))
        ]
        for suits, way in ways:
            with when((new.step == size) & suits):
                way()
                builder().ret(constant(0).ir)
        # Elements that lie a page apart would evict each other's lines before those are used up.
        is_aliased = (
            (old.step % ALIASING_BYTES == 0) & (old.pitch == size) & (new.pitch % ALIASING_BYTES != 0)
        )
        turns = ((count < _SHORT_LINE) & (count < lines)) | (
            is_aliased & (old.step != 0) & (lines >= _SHORT_LINE)
        )
        self._by_elements(old.turned(turns), new.turned(turns), *_swapped(turns, lines, count))

    def _by_vectors(
        self, old: _Lines, new: _Lines, lines: Value, count: Value, step: int, lanes: int
    ) -> None:
        size = self.raw.itemsize
        for i in loop(0, lines):
            for j in _overlapping(count, lanes):
                place = old.corner + i * old.pitch + j * (step * size)
                if step > 1:
                    prefetch(place + _AHEAD, level=1, size=lanes * step * size)
                x = spaced(place, self.raw, lanes, step)
                store(new.corner + i * new.pitch + j * size, x)

    def _weave(self, old: _Lines, new: _Lines, lines: Value, count: int, lanes: int) -> None:
        """Few dense columns become one run."""
        size = self.raw.itemsize
        for i in _overlapping(lines, lanes):
            columns = [load(old.corner + i * size + old.step * j, self.raw, lanes) for j in range(count)]
            for first in range(0, count * lanes, lanes):
                x = picked(columns, [(n % count, n // count) for n in range(first, first + lanes)])
                store(new.corner + (i * count + first) * size, x)

    def _by_squares(self, old: _Lines, new: _Lines, lines: Value, count: Value, side: int) -> None:
        size = self.raw.itemsize
        for j in _overlapping(count, side):
            for i in _overlapping(lines, side):
                corner = old.corner + i * size + j * old.step
                square = transpose([load(corner + old.step * n, self.raw, side) for n in range(side)])
                for n, line in enumerate(square):
                    store(new.corner + (i + n) * new.pitch + j * size, line)

    def _by_elements(self, old: _Lines, new: _Lines, lines: Value, count: Value) -> None:
        whole = count // _UNROLL * _UNROLL
        for line in loop(0, lines):
            start, end = old.corner + line * old.pitch, new.corner + line * new.pitch
            for first, last, unroll in ((0, whole, _UNROLL), (whole, count, 1)):
                for i in loop(first, last, unroll):
                    elements = [load(start + (i + j) * old.step, self.raw) for j in range(unroll)]
                    for j, element in enumerate(elements):
                        store(end + (i + j) * new.step, element)


def _overlapping(size: Value, side: int) -> Iterator[Value]:
    """The last block steps back, so as to end at the edge."""
    for first in loop(0, size, side):
        yield minimum(first, size - side)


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
        self._lines = select(pitch == 0, 1, shape[0])  # One serves for all that are the same.
        line_bytes = select(pitch == 0, 0, maximum(self._count, lanes) * size)
        self._array, self._buffer = (corner, pitch, step), (buffer, line_bytes, size)
        self._corner = select(self._is_staged, buffer, corner)
        self.pitch = select(self._is_staged, self._buffer[1], pitch)
        self._moves = select(self._is_level, 0, -1)

    def stage(self, is_needed: Value | None = None) -> None:
        with when(self._is_staged if is_needed is None else self._is_staged & is_needed, likely=False):
            call(self._copy, *self._array, *self._buffer, self._lines, self._count)

    def unstage(self) -> None:
        with when(self._is_staged, likely=False):
            call(self._copy, *self._buffer, *self._array, *self._shape)

    def unstage_with(self, other: ArrayTile) -> None:
        """Where the two are a complex array's parts, their lines are woven together."""
        (corner, pitch, step), (buffer, line_bytes, size) = self._array, self._buffer
        (lines, count), gap = self._shape, other._buffer[0] - buffer
        is_pair = (step == 2 * size) & (count >= self._lanes)
        for own, wanted in zip(other._array, (corner + size, pitch, step), strict=True):
            is_pair &= own == wanted
        for i in loop(0, select(is_pair, lines, 0)):
            call(self._copy, buffer + i * line_bytes, size, gap, corner + i * pitch, step, size, count, 2)
        with when(~is_pair):
            self.unstage()
            other.unstage()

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


def unstage_all(tiles: list[ArrayTile]) -> None:
    while tiles:
        first, *tiles = tiles
        if tiles and tiles[0].dtype == first.dtype:
            first.unstage_with(tiles.pop(0))
        else:
            first.unstage()
