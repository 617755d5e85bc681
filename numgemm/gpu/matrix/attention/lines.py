"""Whole queries, keys or values on their way from global memory to local memory, and from there to fragments.

A line holds one of them in the 16-bit type of the instruction. Zeros fill it up, and fill the lines that
nothing is left for. An odd number of 16-byte chunks lies between lines, which spreads a block over the banks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numgemm.codegen.control import loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import FLOAT32, INT32, INT64, UINT32, DType
from numgemm.core.problems import A
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.family import ceil_power_of_two
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import (
    VECTOR_BYTES,
    assign,
    from_words,
    gather_words,
    load_words,
    rounded_pairs,
    scalars,
    vector,
    word_cells,
)
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, Instruction

LANES = 8  # the elements of a chunk
SQUARE = 2 * BLOCK_LINES  # the side of the four blocks that are loaded together
_TEAM = 8  # the threads that copy one line


def pitch(width: int) -> int:
    return (width // LANES + 1) * VECTOR_BYTES


class LineSource(NamedTuple):
    dtype: DType
    length: Value  # of each line, in elements
    stride: Value  # between them
    address_bits: Value  # every line's address is a sum of the numbers that were or-ed into this


class StagedLines:
    """`place` permutes the bits of a line's number, and so says where in local memory it lies."""

    def __init__(
        self,
        gpu: GpuTarget,
        instruction: Instruction,
        source: LineSource,
        *,
        shape: tuple[int, int],
        threads: int,
        place: Callable[[Any], Any],
    ) -> None:
        self._gpu, self._instruction, self._source, self._place = gpu, instruction, source, place
        self._lines, self._chunks, self._pitch = shape[0], shape[1] // LANES, pitch(shape[1])
        self._threads, self._size = threads, source.dtype.itemsize
        team = max(min(_TEAM, ceil_power_of_two(self._chunks)), threads // self._lines)
        self._line, self._chunk = divide(gpu.thread(), team)
        self._downs, self._acrosses = range(0, self._lines, threads // team), range(0, self._chunks, team)
        aligned = (source.address_bits & (LANES * self._size - 1)) == 0
        self._has_vectors = aligned & (source.length % LANES == 0) & (source.stride == self._size)
        self._is_direct = instruction.copies_ahead and source.dtype == instruction.types[A]
        room = 0 if self._is_direct else 8 if shape[1] <= 128 else 4  # beside the sums, in registers
        self._cells = [word_cells(source.dtype, LANES) for _ in range(room)]
        self._held: list[tuple[int, int]] = []  # which chunks are in those cells

    def _offset(self, line: Any, chunk: Any) -> Any:
        return self._place(line) * self._pitch + chunk * VECTOR_BYTES

    def _own_offset(self, start: Value, down: int, across: int) -> Value:
        return start + self._offset(self._line, self._chunk) + self._offset(down, across)

    def _wants(self, across: int) -> Value:
        is_whole = across + self._acrosses.step <= self._chunks
        return self._has_vectors if is_whole else self._has_vectors & (self._chunk < self._chunks - across)

    def _store(self, offset: Value, words: Sequence[Value]) -> None:
        if (dtype := self._source.dtype) != (wanted := self._instruction.types[A]):
            words = rounded_pairs([cast(x, FLOAT32) for x in from_words(words, dtype)], wanted)
        self._gpu.store_local(offset, vector(words))

    def fetch(self, start: Value, count: Value, address: Callable[[Value, int], Value]) -> None:
        """Sends `count` lines to `start`. `address` takes a line's number in two terms."""
        dtype, length, _, _ = self._source
        with when(~self._has_vectors, likely=False):
            self._gather(start, count, address)
        self._held = []
        for down in self._downs:
            first = address(self._line, down) + cast(self._chunk * (LANES * self._size), INT64)
            for across in self._acrosses:
                inside = (count - self._line > down) & (length - self._chunk * LANES > across * LANES)
                source = first + across * LANES * self._size
                if self._is_direct:
                    size = select(inside, constant(VECTOR_BYTES, INT32), 0)
                    offset = self._own_offset(start, down, across)
                    self._instruction.start_copy(self._gpu, offset, source, size, self._wants(across))
                    continue
                if len(self._held) == len(self._cells):
                    self.land(start)
                    self._held = []
                cells = self._cells[len(self._held)]
                self._held.append((down, across))
                assign(cells, [constant(0, cell.value.dtype) for cell in cells])
                with when(inside & self._has_vectors):
                    assign(cells, load_words(source, dtype, LANES))

    def _gather(self, start: Value, count: Value, address: Callable[[Value, int], Value]) -> None:
        dtype, length, stride, _ = self._source
        for index in loop(self._gpu.thread(), self._lines * self._chunks, self._threads):
            (chunk, line), words = divide(index, self._lines), word_cells(dtype, LANES)
            left = minimum(length - chunk * LANES, LANES)
            with when((line < count) & (left > 0)):
                at = address(line, 0) + cast(chunk * LANES, INT64) * stride
                assign(words, gather_words(at, stride, left, dtype, LANES))
            self._store(start + self._offset(line, chunk), [word.value for word in words])

    def land(self, start: Value) -> None:
        """Stores what `fetch` brought through registers."""
        for (down, across), cells in zip(self._held, self._cells, strict=False):
            with when(self._wants(across)):
                self._store(self._own_offset(start, down, across), [cell.value for cell in cells])

    def scale(self, size: int, power_of_two: Value) -> None:
        """Multiplies the first `size` bytes of local memory, once all threads' chunks are there."""
        gpu, instruction = self._gpu, self._instruction
        (factor,) = rounded_pairs([power_of_two] * 2, instruction.types[A])
        for first in range(0, size, self._threads * VECTOR_BYTES):
            with when((offset := gpu.thread() % self._threads * VECTOR_BYTES + first) < size):
                words = scalars(gpu.load_local(offset, UINT32, 4))
                scaled = [instruction.multiply_add_pairs(x, factor, constant(0, UINT32)) for x in words]
                gpu.store_local(offset, vector(scaled))

    def square(self, start: Value, line: int, column: int, order: str) -> dict[tuple[int, int], Value]:
        """Four blocks, by their block of lines and of columns, in the order that the instruction wants.

        `order` is "a" or "b" for that factor, or "transposed" for a `b` whose K runs across the lines.
        """
        row, block = self._gpu.thread() % BLOCK_LINES, self._gpu.thread() % WARP // BLOCK_LINES

        def place(block: Any) -> tuple[Any, Any]:
            return (block // 2, block % 2) if order == "b" else (block % 2, block // 2)

        down, across = place(block)
        own = start + (down * BLOCK_LINES + row) * self._pitch + across * VECTOR_BYTES
        offset = own + (line * self._pitch + column // LANES * VECTOR_BYTES)
        words = self._instruction.load_blocks(self._gpu, offset, order == "transposed")
        return {place(block): word for block, word in enumerate(words)}
