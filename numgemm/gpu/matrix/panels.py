"""One factor's way from global memory, through its panel of a stage in local memory, to fragments.

A panel keeps the order of the factor's memory: its rows are lines if that runs along K, and else each holds
one k of all lines. Rows are cut into chunks of 16 bytes, whose places are mixed with the row's number so
that a block lies in all the banks. What is outside the factor is staged as zeros.
"""

from __future__ import annotations

from typing import Any

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import INT32, INT64, UINT32, DType, integer
from numgemm.core.problems import B
from numgemm.gpu.common.arguments import Strided
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import (
    VECTOR_BYTES,
    assign,
    gather_words,
    load_words,
    vector,
    word_cells,
)
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, WORDS, Instruction

STEP_BYTES = 128  # of each line, in one stage
SLICES = 4  # of a step
SLICE_BYTES = STEP_BYTES // SLICES


class Panel:
    """`matrix` starts at the tile's first line, has lines for rows, and has `sizes` from there."""

    def __init__(
        self,
        gpu: GpuTarget,
        instruction: Instruction,
        dtype: DType,
        matrix: Strided,
        sizes: tuple[Value, Value],
        *,
        along_k: bool,
        lines: int,
        threads: int,
        start: int,
        slot: int = B,
    ) -> None:
        self._gpu, self._instruction, self._dtype, self._along_k = gpu, instruction, dtype, along_k
        self._threads, self._start, self._lanes = threads, start, VECTOR_BYTES // dtype.itemsize
        self._depth, self._spread = STEP_BYTES // dtype.itemsize, instruction.spreads[slot]
        self._rows, width = (lines, self._depth) if along_k else (self._depth, lines)
        self._chunks = width // self._lanes
        self._row_stride, self._stride = matrix[1:] if along_k else matrix[:0:-1]
        self._lines, self._k_left = sizes[0], Variable(sizes[1])
        self._address, self._step = Variable(matrix.address), matrix.column_stride * self._depth

        aligned = ((matrix.address | self._row_stride) & (VECTOR_BYTES - 1)) == 0
        whole = self._left()[1] % self._lanes == 0
        self._has_vectors = aligned & whole & (self._stride == dtype.itemsize)
        self._row, self._chunk = gpu.thread() // self._chunks, gpu.thread() % self._chunks
        self._gap = threads // self._chunks  # rows between a thread's chunks, which are all mixed alike
        runs = 0 if instruction.copies_ahead else self._rows // self._gap
        self._held = [word_cells(dtype, self._lanes) for _ in range(runs)]

    def _left(self) -> tuple[Value, Value]:
        """The rows, and the elements of each, from this step's corner to the factor's end."""
        return (self._lines, self._k_left.value) if self._along_k else (self._k_left.value, self._lines)

    def _offset(self, row: Any, chunk: Any) -> Any:
        """Of values, or of Python's integers."""
        period = min(self._spread.lines, STEP_BYTES // self._spread.line_bytes)
        mixed = chunk ^ (row % period * (self._spread.line_bytes // VECTOR_BYTES))
        return (row * self._chunks + mixed) * VECTOR_BYTES

    def _own_offset(self, stage: Value, run: int) -> Value:
        first = stage + self._offset(self._row, self._chunk)
        return first + (self._start + run * self._threads * VECTOR_BYTES)

    def gather(self, stage: Value) -> None:
        """Stages a step element by element, if the factor cannot be read in chunks."""
        with when(~self._has_vectors, likely=False):
            across, (rows, width) = abs(self._row_stride) < abs(self._stride), self._left()
            for index in loop(self._gpu.thread(), self._rows * self._chunks, self._threads):
                row = select(across, index % self._rows, index // self._chunks)
                chunk = select(across, index // self._rows, index % self._chunks)
                count, words = width - chunk * self._lanes, word_cells(self._dtype, self._lanes)
                with when((row < rows) & (count > 0)):
                    matrix = Strided(self._address.value, self._row_stride, self._stride)
                    address = matrix.at(row, chunk * self._lanes)
                    assign(words, gather_words(address, self._stride, count, self._dtype, self._lanes))
                offset = stage + self._offset(row, chunk) + self._start
                self._gpu.store_local(offset, vector([word.value for word in words]))

    def fetch(self, stage: Value, part: int = 0, parts: int = 1) -> None:
        """Starts one part of a step's chunks on their way, if the factor can be read in chunks."""
        (rows, width), runs = self._left(), self._rows // self._gap
        rows = select(self._chunk * self._lanes < width, rows - self._row, 0)
        own = cast(self._row, INT64) * self._row_stride + cast(self._chunk * VECTOR_BYTES, INT64)
        first = part * runs // parts
        address = self._address.value + own + self._row_stride * (first * self._gap)
        for run in range(first, (part + 1) * runs // parts):
            inside = rows > run * self._gap
            if self._instruction.copies_ahead:
                size, offset = select(inside, constant(VECTOR_BYTES, INT32), 0), self._own_offset(stage, run)
                self._instruction.start_copy(self._gpu, offset, address, size, self._has_vectors)
            else:
                assign(self._held[run], [constant(0, word.value.dtype) for word in self._held[run]])
                with when(inside & self._has_vectors):
                    assign(self._held[run], load_words(address, self._dtype, self._lanes))
            address += self._row_stride * self._gap

    def end_step(self, stage: Value) -> None:
        """Stores the chunks that came through registers, and moves on."""
        for run, words in enumerate(self._held):
            with when(self._has_vectors):
                self._gpu.store_local(self._own_offset(stage, run), vector([word.value for word in words]))
        self._address.value += self._step
        self._k_left.value -= self._depth

    def blocks(self, stage: Value, first: Value, lines: int, slice_: int, lines_first: bool) -> list[Value]:
        """A slice of a warp's lines: for each block of lines, its blocks of K.

        `lines_first` is the order in which the instruction wants them in neighbouring registers.
        """
        if self._spread != WORDS:
            return self._pieces(stage, first, lines, slice_)
        lane = self._gpu.thread() % WARP
        row, minor, major = lane % BLOCK_LINES, lane // BLOCK_LINES % 2, lane // (2 * BLOCK_LINES)
        line, k = (minor, major) if lines_first else (major, minor)
        line += first // BLOCK_LINES
        down, chunk = (line, k) if self._along_k else (k, line)
        corner, words = self._offset(down * BLOCK_LINES + row, chunk), []
        for pair in range(lines // (2 * BLOCK_LINES)):
            rows, chunks = (pair, slice_) if self._along_k else (slice_, pair)
            below = self._start + rows * 2 * BLOCK_LINES * self._chunks * VECTOR_BYTES
            offset = stage + (corner ^ (chunks * 2 * VECTOR_BYTES)) + below
            four = self._instruction.load_blocks(self._gpu, offset, not self._along_k)
            words += [four[i] for i in (0, 2, 1, 3)] if lines_first else four
        return words

    def _pieces(self, stage: Value, first: Value, lines: int, slice_: int) -> list[Value]:
        """`blocks`, where each thread reads its own pieces."""
        spread, size, pieces = self._spread, self._dtype.itemsize, []

        def offset(line: Any, byte: Any) -> Any:
            row, byte = (line, byte) if self._along_k else (byte // size, line * size)
            return self._offset(row, byte // VECTOR_BYTES) + byte % VECTOR_BYTES

        own_line, own_byte = spread.place(self._gpu.thread() % self._instruction.warp)
        corner = offset(first + own_line, own_byte)
        for line in range(0, lines, spread.lines):
            for byte in range(slice_ * SLICE_BYTES, (slice_ + 1) * SLICE_BYTES, spread.line_bytes):
                # Offsets combine by xor, which is an addition beyond the bits that are mixed.
                far, near = divmod(offset(line, byte), STEP_BYTES)
                at = stage + (corner ^ near) + (self._start + far * STEP_BYTES)
                pieces.append(self._gpu.load_local(at, *self._piece_type()))
        return pieces

    def _piece_type(self) -> tuple[DType, int]:
        """With its lanes. A piece is one element, or raw bits."""
        size = self._spread.piece_bytes
        if size > max(self._dtype.itemsize, UINT32.itemsize):
            return UINT32, size // UINT32.itemsize
        return self._dtype if size == self._dtype.itemsize else integer(8 * size, signed=False), 0
