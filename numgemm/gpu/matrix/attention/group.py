"""A group's tile, and where its rows and keys lie."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.attention import can_overflow, split_scale
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, minimum
from numgemm.core.dtypes import BY_NAME, FLOAT32, INT32, INT64
from numgemm.core.problems import KEYS, QUERIES, VALUES
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, Strided, divide
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.matrix.attention.lines import LineSource, pitch
from numgemm.gpu.portable.means import HEADS, AttentionFields
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, Instruction

QUAD = 4  # the neighbouring threads that hold one row of a block
SUM_BYTES = 4


@dataclass(frozen=True)
class WarpTile:
    width: int  # of queries, keys and values: a multiple of 16
    warp_rows: int
    warps_down: int
    shares: int  # the warps that have the same rows
    side: int  # the keys of a step
    stages: int
    resident: int

    @property
    def threads(self) -> int:
        return self.warps_down * self.shares * WARP

    @property
    def rows(self) -> int:
        return self.warps_down * self.warp_rows

    @property
    def sums_pitch(self) -> int:
        """A row's peak and total lie in the padding."""
        return (self.width + BLOCK_LINES) * SUM_BYTES

    @property
    def line_bytes(self) -> int:
        return pitch(self.width)

    @property
    def ends_start(self) -> int:
        """After the lines comes an int32 for each row, which spares registers: the end of its keys."""
        return (self.rows + 2 * self.stages * self.side) * self.line_bytes

    @property
    def scale_start(self) -> int:
        return self.ends_start + self.rows * INT32.itemsize

    @property
    def local_bytes(self) -> int:
        return max(self.scale_start + FLOAT32.itemsize, self.shares * self.rows * self.sums_pitch)


@dataclass(frozen=True)
class Design:
    """All that a kernel is compiled for. The block's last slot is the scratch."""

    scoring: Instruction
    weighing: Instruction
    terms: int  # the 16-bit numbers whose sum stands for a weight
    type_names: tuple[str, ...]  # of each slot
    tile: WarpTile

    @property
    def block(self) -> Block:
        """After the usual fields come the number of matrices, with their parts, and how many make a band."""
        return Block(len(self.type_names), len(AttentionFields._fields) + 2)


class Group:
    """Which rows and keys a group has, and which of them this thread has."""

    def __init__(self, design: Design, gpu: GpuTarget) -> None:
        self.design, self.gpu, self.tile = design, gpu, (tile := design.tile)
        self.types = [BY_NAME[name] for name in design.type_names]
        self.scratch = len(self.types) - 1
        self.arguments = arguments = Arguments(gpu, design.block, INT32)
        *usual, matrices, band = arguments.fields()
        self.fields = fields = AttentionFields(*usual)
        self._heads, self.e = arguments.size(HEADS), arguments.size(COLUMNS)
        self.count = arguments.size(ROWS) * self._heads
        # The scale of the scores, and its part for the queries if their products could overflow.
        self.query_scale, self.scale = None, arguments.number(0, FLOAT32)
        if can_overflow(FLOAT32, self.types[QUERIES], self.types[KEYS]):
            self.query_scale, self.scale = split_scale(self.scale)

        # The last rows see the most keys, so in each band of matrices they start first.
        tiles = ceil_div(self.count, tile.rows)
        first, index = divide(cast(gpu.group(), INT32), tiles * band)
        down, index = divide(index, minimum(matrices - first * band, band))
        self._matrix, self.top = first * band + index, (tiles - 1 - down) * tile.rows
        self.addresses, self.part = self.locate(range(QUERIES, self.scratch))
        self.start = self.part * fields.part_length
        self._end = minimum(self.start + fields.part_length, fields.n)
        self.stop = self.end_of(self.top + (tile.rows - 1))

        down, self.share = divide(gpu.thread() // WARP, tile.shares)
        self.warp_top, self.warp_keys = down * tile.warp_rows, tile.side // tile.shares
        self.row, self.column = design.scoring.place_of_sums(gpu.thread() % WARP)
        self.run = self.warp_keys // QUAD
        self.own_key = self.share * self.warp_keys + self.column // 2 * self.run
        self.own_rows = [self.warp_top + self.row + i for i in range(0, tile.warp_rows, BLOCK_LINES)]

    def locate(self, slots: Iterable[int]) -> tuple[dict[int, Value], Value]:
        return self.arguments.locate(self._matrix, slots, HEADS + 1)

    def end_of(self, row: Value) -> Value:
        """Of the keys that a row sees here. Rows past the last repeat it."""
        return minimum(minimum(row, self.count - 1) // self._heads + self.fields.reach + 1, self._end)

    def line(self, slot: int, address: Value, row: Value) -> Strided:
        matrix, (query, head) = self.arguments.matrix(slot, address), divide(row, self._heads)
        address += cast(query, INT64) * matrix.row_stride
        return matrix._replace(address=address + cast(head, INT64) * self.arguments.stride(slot, HEADS))

    def place_of_key(self, key: Any) -> Any:
        """Keys are dealt so that each thread's scores are those of a run, as a mask holds them."""
        within = key % self.warp_keys
        return key - within + within % self.run // 2 * BLOCK_LINES + within // self.run * 2 + key % 2

    def source(self, slot: int) -> LineSource:
        arguments, length = self.arguments, self.e if slot == VALUES else self.fields.d
        bits = self.addresses[slot] | arguments.stride(slot, ROWS) | arguments.stride(slot, HEADS)
        return LineSource(self.types[slot], length, arguments.stride(slot, COLUMNS), bits)
