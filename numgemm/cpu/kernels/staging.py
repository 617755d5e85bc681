"""Copies a block of an operand into scratch memory, in the order and type that a kernel reads.

Staging absorbs strides, conversion and padding. `a` becomes rows of words, and `b` panels of
`[word][nr]`. An outer index is a row of `a` or a column of `b`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.decoding import Decoder
from numgemm.codegen.values import Value, ValueLike, minimum, select
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import DType, bits, raw_type
from numgemm.cpu.kernels.sources import Source, StepReader, decoder, interleaving
from numgemm.cpu.machine.dots import Dot
from numgemm.cpu.machine.native import Piece, stack
from numgemm.cpu.machine.vectors import blocks, from_raw, interleave, read, transpose
from numgemm.cpu.runtime.job import Frame, Record, record

# Words of K that are copied across all panels before the next: enough for whole lines on both sides.
_BAND = 8


@record
class GroupRecord(Record):
    """The start of the record of any task whose pieces decode."""

    group_size: int  # the elements along K that share their scales


@dataclass(frozen=True)
class Copy:
    """A block where it lies, and where it goes."""

    address: Value
    outer_stride: Value
    k_stride: Value
    outers: Value
    depth: Value
    padded_depth: Value  # zeros fill the difference
    target: Value
    target_stride: Value  # bytes for each outer index

    def at(self, outer: ValueLike, k: ValueLike) -> Value:
        return self.address + self.outer_stride * outer + self.k_stride * k


@dataclass(frozen=True)
class Stager(Piece):
    dot: Dot
    source: Source
    is_b: bool
    along_k: bool  # whether the source is densest along K

    def emit(
        self,
        address: Value,
        outer_stride: Value,
        k_stride: Value,
        outers: Value,
        depth: Value,
        padded_depth: Value,
        target: Value,
        target_stride: Value,
    ) -> None:
        block = Copy(address, outer_stride, k_stride, outers, depth, padded_depth, target, target_stride)
        if self.is_b:
            self._transpose_to_panels(block) if self.along_k else self._copy_to_panels(block)
        else:
            self._copy_to_rows(block) if self.along_k else self._transpose_to_rows(block)

    def _words(self, raw: Value) -> Value:
        x = from_raw(raw, self.source.dtype)
        return self.dot.b_words(x, self.source.shift) if self.is_b else self.dot.a_words(x)

    def _in_panel(self, block: Copy, column: Value, k: Value) -> Value:
        dot, within = self.dot, column % self.dot.nr
        start = block.target + (column - within) * block.target_stride
        return start + k * (dot.nr * dot.b.itemsize) + within * dot.lane.itemsize

    def _copy_to_rows(self, block: Copy) -> None:
        dtype, span = self.source.dtype, self.dot.lanes * self.dot.group
        whole = select(block.k_stride == dtype.itemsize, block.depth // span * span, 0)

        def put(i: Value, k: Value, raw: Value) -> None:
            store(block.target + i * block.target_stride + k * self.dot.a.itemsize, self._words(raw))

        for i in loop(0, block.outers):
            for k in loop(0, whole, span):
                put(i, k, load(block.at(i, 0) + k * dtype.itemsize, raw_type(dtype), span))
        # Where no mask is fine enough for a ragged end, a vector that ends with the row is quickest.
        overlaps = (whole > 0) & (whole < block.depth) & (not self.unit.has_free_masks)
        for k in loop(whole, block.padded_depth, span):
            count = select(overlaps, 0, block.depth - k)
            for i in loop(0, block.outers):
                put(i, k, read(block.at(i, k), block.k_stride, dtype, span, count))
        with when(overlaps):
            for i in loop(0, block.outers):
                put(i, block.depth - span, load(block.at(i, block.depth - span), raw_type(dtype), span))

    def _copy_to_panels(self, block: Copy) -> None:
        dot, source = self.dot, self.source
        step, k_stride = source.step(dot), source.k_stride(block.k_stride)

        def copy(column: Value, start: Value, depth: Value, words_at: Callable[[Value], StepReader]) -> None:
            for k in loop(start, start + depth, step):
                words = words_at(k)
                for word in range(step // dot.group):
                    place = self._in_panel(block, column, k + word * dot.group)
                    for v in range(dot.nr // dot.lanes):
                        store(place + v * dot.unit.bytes, words(word, v))

        def whole(column: Value, start: Value, depth: Value) -> None:
            within = column % (source.panel or 1)  # a stored panel may be wider than the kernel's
            corner = block.at(column - within, 0) + within * (source.group * bits(source.dtype) // 8)
            copy(
                column,
                start,
                depth,
                lambda k: source.words(dot, corner + k * k_stride, k_stride, block.outer_stride, dot.nr),
            )

        def ragged(column: Value, start: Value, depth: Value) -> None:
            def row(k: Value, offset: int, lanes: int) -> Value:
                count = select(k < block.depth, block.outers - column - offset, 0)
                return read(block.at(column + offset, k), block.outer_stride, source.dtype, lanes, count)

            copy(
                column,
                start,
                depth,
                lambda k: interleaving(dot, source, dot.nr, lambda i, *span: row(k + i, *span)),
            )

        if source.panel:  # which is padded already
            for column in loop(0, block.outers, dot.nr):
                whole(column, block.depth * 0, block.padded_depth)
            return
        is_dense = block.outer_stride == source.dtype.itemsize
        for start, depth in blocks(0, block.padded_depth, _BAND * dot.group):
            for column, width in blocks(0, block.outers, dot.nr):
                band = (column, start, depth)
                is_whole = is_dense & (width == dot.nr) & (start + depth <= block.depth)
                branch(is_whole, lambda: whole(*band), lambda: ragged(*band))  # noqa: B023

    def _transpose_to_panels(self, block: Copy) -> None:
        dot, span = self.dot, self.dot.lanes * self.dot.group
        for column in loop(0, block.outers, dot.lanes):
            for k in loop(0, block.padded_depth, span):
                strides, counts = (
                    (block.outer_stride, block.k_stride),
                    (block.outers - column, block.depth - k),
                )
                lines = read_tile(block.at(column, k), strides, counts, (dot.lanes, span), self.source.dtype)
                place = self._in_panel(block, column, k)
                for word, vector in enumerate(transpose([self._words(line) for line in lines])):
                    store(place + word * dot.nr * dot.lane.itemsize, vector)

    def _transpose_to_rows(self, block: Copy) -> None:
        dot, span = self.dot, self.dot.lanes * self.dot.group
        for k in loop(0, block.padded_depth, span):
            for row in loop(0, block.outers, dot.lanes):
                strides, counts = (block.k_stride, block.outer_stride), (block.depth - k, block.outers - row)
                lines = read_tile(block.at(row, k), strides, counts, (span, dot.lanes), self.source.dtype)
                words = [self._words(interleave(lines[i : i + dot.group])) for i in range(0, span, dot.group)]
                for i, vector in enumerate(transpose(words)):
                    store(block.target + (row + i) * block.target_stride + k * dot.a.itemsize, vector)


def read_tile(
    corner: Value,
    strides: tuple[Value, Value],
    counts: tuple[Value, Value],
    shape: tuple[int, int],
    dtype: DType,
) -> list[Value]:
    """The lines of a tile, as raw vectors. A ragged or strided one is first copied, with zeros around it."""
    (lines, lanes), pitch = shape, shape[1] * dtype.itemsize
    buffer = stack(lines * pitch)
    is_whole = (strides[1] == dtype.itemsize) & (counts[0] >= lines) & (counts[1] >= lanes)
    with when(~is_whole, likely=False):
        for line in loop(0, lines):
            count = select(line < counts[0], counts[1], 0)
            store(buffer + line * pitch, read(corner + line * strides[0], strides[1], dtype, lanes, count))
    first, step = select(is_whole, corner, buffer), select(is_whole, strides[0], pitch)
    return [load(first + step * line, raw_type(dtype), lanes) for line in range(lines)]


def each_group(frame: Frame, start: Value, depth: Value, body: Callable[[Value, Value, Value], None]) -> None:
    """Calls `body(group, first, last)` for each run of a block's K that shares its scales."""
    size = GroupRecord.of(frame).group_size
    group, first = Variable(start // size), Variable(0)
    with repeat_while(lambda: first.value < depth):
        last = minimum((group.value + 1) * size - start, depth)
        body(group.value, first.value, last)
        group.value, first.value = group.value + 1, last


@dataclass(frozen=True)
class Decode(Piece):
    """Decodes a staged block of floats in place, but for what applies to the sums of long groups."""

    dot: Dot
    decode: Decoding
    is_b: bool

    def emit(
        self, at: Value, outer: Value, outers: Value, start: Value, depth: Value, target: Value, stride: Value
    ) -> None:
        frame, dot, size = Frame(at), self.dot, self.dot.lane.itemsize

        def apply(decode: Decoder, place: Value) -> None:
            store(place, decode(load(place, dot.lane, dot.lanes)))

        def decode_group(group: Value, first: Value, last: Value) -> None:
            for j in loop(0, outers, dot.lanes):
                decode = decoder(frame, self.decode, group, outer + j, dot.lanes, outers - j)
                for k in loop(first, last):
                    apply(decode, target + (j - j % dot.nr) * stride + (k * dot.nr + j % dot.nr) * size)

        if self.is_b:
            each_group(frame, start, depth, decode_group)
            return
        for i in loop(0, outers):
            decode = decoder(frame, self.decode, outer + i, start, 0, depth)
            for k in loop(0, depth, dot.lanes):
                apply(decode, target + i * stride + k * size)
