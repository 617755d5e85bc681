"""A warp's product of fragments, on any instruction of the tables. All indices here count blocks."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from numgemm.codegen.control import Variable
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import UINT32, DType, integer
from numgemm.core.problems import OUT, A, B
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import VECTOR_BYTES, assign, values_of
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, WORDS, Instruction
from numgemm.gpu.tiles.sheets import Sheet

# For each block of rows, a thread's own sums in one block of columns after another.
BlockRows = list[list[Variable]]
# Takes a block of lines and a block of K, and gives a thread's piece of it.
Factor = Callable[[int, int], Value]


def zero_sums(instruction: Instruction, rows: int, columns: int, dtype: DType | None = None) -> BlockRows:
    """Zeroed sums for a warp's part of a tile, which has `rows` by `columns` elements."""
    spread, zero = instruction.spreads[OUT], constant(0, instruction.types[OUT] if dtype is None else dtype)
    return [[Variable(zero) for _ in range(columns // spread.threads)] for _ in range(rows // spread.lines)]


def multiply(instruction: Instruction, sums: BlockRows, a: Factor, b: Factor, line_bytes: int) -> None:
    """Adds the products over so many bytes of each line. It asks for each piece as late as it can."""
    (height, width, depth), each = instruction.extent, instruction.sums_in_block
    a_bytes, b_bytes = (instruction.spreads[slot].line_bytes for slot in (A, B))
    corners = range(0, len(sums[0]) // each, width), range(0, len(sums), height)
    for k, column, row in itertools.product(range(0, line_bytes // a_bytes, depth), *corners):
        cells = [x for i, j in instruction.sum_blocks for x in sums[row + i][(column + j) * each :][:each]]
        right = [b(column + i, k * a_bytes // b_bytes + j) for i, j in instruction.b_blocks]
        left = [a(row + i, k + j) for i, j in instruction.a_blocks]
        assign(cells, instruction.multiply(values_of(cells), left, right))


class Fragments:
    """The `Factor` of `slot` that lies in a stage, from a warp's `first` line on. It reads each piece once.

    Unless `along_k`, each line of the sheet holds one k of all the factor's lines. With a `first_chunk`,
    which K then counts from, it reads four blocks of K at once, and so serves as few as 8 lines.
    """

    def __init__(
        self,
        gpu: GpuTarget,
        instruction: Instruction,
        slot: int,
        sheet: Sheet,
        stage: Value,
        first: Value,
        *,
        along_k: bool = True,
        first_chunk: Value | None = None,
    ) -> None:
        self._gpu, self._instruction, self._sheet, self._stage = gpu, instruction, sheet, stage
        self._spread, self._dtype, self._along_k = instruction.spreads[slot], instruction.types[slot], along_k
        self._pieces: dict[tuple[int, int], Value] = {}
        lane = gpu.thread() % instruction.warp
        if self._spread != WORDS:
            line, byte = self._spread.place(lane)
            self._corner = self._offset(first + line, byte)
            return
        # Four blocks are loaded together, in the order in which the instruction wants their registers.
        self._shape = lines, depth = (2, 2) if first_chunk is None else (1, 4)
        self._order = lambda i: (i % lines, i // lines) if slot == A else (i // depth, i % depth)
        line, k = self._order(lane // BLOCK_LINES % (WARP // BLOCK_LINES))
        line, k = line + first // BLOCK_LINES, k if first_chunk is None else k + first_chunk
        self._corner = self._block_offset(line, k, lane % BLOCK_LINES)

    def _block_offset(self, line: Any, k: Any, row: Any = 0) -> Any:
        down, chunk = (line, k) if self._along_k else (k, line)
        return self._sheet.corner(down * BLOCK_LINES + row, chunk)

    def _offset(self, line: Any, byte: Any) -> Any:
        size = self._dtype.itemsize
        row, byte = (line, byte) if self._along_k else (byte // size, line * size)
        return self._sheet.corner(row, byte // VECTOR_BYTES) + byte % VECTOR_BYTES

    def __call__(self, line: int, k: int) -> Value:
        if (line, k) not in self._pieces:
            (self._read_four if self._spread == WORDS else self._read_one)(line, k)
        return self._pieces[line, k]

    def _read_four(self, line: int, k: int) -> None:
        line, k = line - line % self._shape[0], k - k % self._shape[1]
        offset = self._stage + self._sheet.beyond(self._corner, self._block_offset(line, k))
        words = self._instruction.load_blocks(self._gpu, offset, not self._along_k)
        for (i, j), word in zip(map(self._order, range(len(words))), words, strict=True):
            self._pieces[line + i, k + j] = word

    def _read_one(self, line: int, k: int) -> None:
        """A piece is one element, or raw bits."""
        spread, size = self._spread, self._spread.piece_bytes
        offset = self._sheet.beyond(self._corner, self._offset(line * spread.lines, k * spread.line_bytes))
        if size > max(self._dtype.itemsize, UINT32.itemsize):
            dtype, lanes = UINT32, size // UINT32.itemsize
        else:
            dtype, lanes = self._dtype if size == self._dtype.itemsize else integer(8 * size, signed=False), 0
        self._pieces[line, k] = self._gpu.load_local(self._stage + offset, dtype, lanes)
