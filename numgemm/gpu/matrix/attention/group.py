"""A group's tile, how its lines lie in local memory, and which rows and keys each warp has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from numgemm.codegen.attention import can_overflow, split_scale
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import FLOAT32, INT32, DType
from numgemm.core.problems import KEYS, QUERIES, SCALE, VALUES, AttentionForm
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.kernel import WORD, GpuTarget
from numgemm.gpu.tiles.heads import HEADS, AttentionFields, HeadRows, KeySource, QuerySource
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP, Instruction
from numgemm.gpu.tiles.schedules import in_bands
from numgemm.gpu.tiles.sheets import PaddedSheet, Sheet
from numgemm.gpu.tiles.sources import has_vectors
from numgemm.gpu.tiles.survey import Chart

LANES = 8  # the elements of a chunk, in the instruction's 16-bit type
QUAD = 4  # the neighbouring threads that hold one row of a block
SUM_BYTES = 4
_WORDS_ASIDE = 6


@dataclass(frozen=True)
class WarpTile:
    width: int  # of values, and of queries and keys unless they are `wider`: a multiple of 16
    warp_rows: int
    warps_down: int
    shares: int  # the warps that have the same rows
    side: int  # the keys of a step
    stages: int
    resident: int
    warp: int = WARP
    quad: int = QUAD  # or 1, where a thread holds whole rows
    slices: int = 1  # the warps that have the same rows and keys, each for some columns of the values
    wider: int = 0

    @property
    def key_width(self) -> int:
        return self.wider or self.width

    @property
    def threads(self) -> int:
        return self.warps_down * self.slices * self.shares * self.warp

    @property
    def warp_columns(self) -> int:
        return self.width // self.slices

    @property
    def along_row(self) -> list[int]:
        """The distances between the threads that hold one row."""
        return [1 << bit for bit in range(self.quad.bit_length() - 1)]

    @property
    def along_column(self) -> list[int]:
        return [1 << bit for bit in range(self.quad.bit_length() - 1, self.warp.bit_length() - 1)]

    @property
    def rows(self) -> int:
        return self.warps_down * self.warp_rows

    @property
    def sums_pitch(self) -> int:
        """A row's peak and total lie in the padding."""
        return (self.width + BLOCK_LINES) * SUM_BYTES

    def sheet(self, start: int, lines: int) -> Sheet:
        """Each line holds a whole query or key. Zeros fill it up."""
        return PaddedSheet(start, lines, self.key_width // LANES)

    def value_sheet(self, start: int) -> Sheet:
        return replace(self.sheet(start, self.side), chunks=self.width // LANES)

    @property
    def stage_bytes(self) -> int:
        """The bytes that a step's keys take, or its values."""
        return self.sheet(0, self.side).end

    @property
    def borders_start(self) -> int:
        """The offset of each row's border of keys, an int32. They lie after the lines, to spare registers."""
        return self.sheet(0, self.rows).end + 2 * self.stages * self.stage_bytes

    @property
    def aside_start(self) -> int:
        """The offset, after the borders, of a few words that hold for the whole group."""
        return self.borders_start + self.rows * INT32.itemsize

    @property
    def local_bytes(self) -> int:
        return max(self.aside_start + _WORDS_ASIDE * WORD, self.shares * self.rows * self.sums_pitch)


@dataclass(frozen=True)
class AttentionDesign:
    """All that a kernel is compiled for. The block's last slot is the scratch, after any chart."""

    scoring: Instruction
    weighing: Instruction
    terms: int  # the 16-bit numbers whose sum stands for a weight
    type_names: tuple[str, ...]  # of each slot
    form: AttentionForm
    tile: WarpTile

    # A weight of 0 would not hide a NaN, so the values that no row sees become zeros. If they pass through
    # registers, each step's mask clears them there. If not, a chart does so as they are fetched.
    clears_in_registers: ClassVar[bool] = True

    @property
    def is_surveyed(self) -> bool:
        return len(self.type_names) > self.form.sinks_slot + self.form.has_sinks + 1

    @property
    def block(self) -> Block:
        """After the usual fields come the number of matrices, with their parts, and how many make a band."""
        return Block(len(self.type_names), len(AttentionFields._fields) + 2)


class WarpRows(HeadRows):
    """Which of a group's rows and keys this thread has."""

    def __init__(self, design: AttentionDesign, gpu: GpuTarget) -> None:
        self.design, self.gpu, self.tile = design, gpu, (tile := design.tile)
        arguments = Arguments(gpu, design.block, INT32)
        super().__init__(arguments, design.type_names, design.form, tile.rows)
        # The scale of the scores, and its part for the queries if their products could overflow.
        self.query_scale, self.scale = None, arguments.number(SCALE, FLOAT32)
        if can_overflow(FLOAT32, self.types[QUERIES], self.types[KEYS]):
            self.query_scale, self.scale = split_scale(self.scale)

        self.schedule()
        self._free_words = iter(range(_WORDS_ASIDE))
        self.chart = Chart(self, tile.side, self.put_aside) if design.is_surveyed else None
        # The chart stands in for most steps' masks.
        self.mask_guide = None if design.clears_in_registers else self.chart
        self._traits = {slot: self._traits_of(slot) for slot in (QUERIES, KEYS, VALUES)}

        warp, lane = divide(gpu.thread(), tile.warp)
        rest, self.share = divide(warp, tile.shares)
        down, across = divide(rest, tile.slices)
        self.warp_top, self.warp_left = down * tile.warp_rows, across * tile.warp_columns
        self.row, member = divide(lane, tile.quad)
        self.column, self.warp_keys = 2 * member, tile.side // tile.shares
        self.run = self.warp_keys // tile.quad
        self.own_key = self.share * self.warp_keys + member * self.run
        lines = range(0, tile.warp_rows, tile.warp // tile.quad)
        self.own_rows = [self.warp_top + self.row + i for i in lines]

    def schedule(self) -> None:
        *_, matrices, band = self.arguments.fields()
        place = in_bands(cast(self.gpu.group(), INT32), matrices, self.tiles, band)
        self.place(*place, self.tile.side, self.design.is_surveyed)

    def put_aside(self, x: Value) -> Callable[[], Value]:
        """Keeps what all threads share in local memory, since a register for it would spill."""
        offset = self.tile.aside_start + next(self._free_words) * WORD
        self.gpu.store_local(offset, x)
        return lambda: self.gpu.load_local(offset, x.dtype)

    def end_of_row(self, row: Value) -> Value:
        return self.end_of(self.query_and_head(row)[0])

    def place_of_key(self, key: Any) -> Any:
        """Keys are dealt so that each thread's scores are those of a run, as a mask holds them."""
        within, block = key % self.warp_keys, 2 * self.tile.quad
        return key - within + within % self.run // 2 * block + within // self.run * 2 + key % 2

    def _traits_of(self, slot: int) -> tuple[DType, Value, Value, Value]:
        """The fields that every source has."""
        dtype, length = self.types[slot], self.e if slot == VALUES else self.fields.d
        stride, *outer = (self.arguments.stride(slot, axis) for axis in (COLUMNS, ROWS, HEADS))
        bits = self.addresses[slot] | outer[0] | outer[1]
        return dtype, length, stride, has_vectors(dtype, length, stride, bits, LANES)

    def queries(self) -> QuerySource:
        return QuerySource(*self._traits[QUERIES], self)

    def keys(self, slot: int, first: Value) -> KeySource:
        """The source of the keys or the values, as `slot` says, from the key `first` on."""
        matrix = self.arguments.matrix(slot, self.addresses[slot])
        seen = self.mask_guide.seen(first) if self.mask_guide and slot == VALUES else None
        return KeySource(*self._traits[slot], matrix, first, self.stop, seen)
