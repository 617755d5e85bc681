"""The shapes that the kernel and the host agree on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from numgemm.core.formula import Formula
from numgemm.core.strides import round_up
from numgemm.gpu.common.arguments import Arguments, Block
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.matrix.weights.multiplier import Multiplier
from numgemm.gpu.matrix.weights.scaling import OF_COLUMNS, OF_ROWS, Scaling
from numgemm.gpu.matrix.weights.stages import Table
from numgemm.gpu.matrix.weights.transport import Transport
from numgemm.gpu.tiles.gathers import ROW_BYTES
from numgemm.gpu.tiles.instructions import WARP
from numgemm.gpu.tiles.sheets import Sheet
from numgemm.gpu.tiles.windows import Windows

_STAGE_ALIGNMENT = 1024  # the period of a sheet's mixing


class WeightTile(NamedTuple):
    """Sizes are powers of two, but for rows where TMA fetches them."""

    rows: int
    columns: int
    warps_across: int
    warps_deep: int = 1
    resident: int = 1
    stages: int = 2
    unit: int = 128  # elements of K
    passes: int = 1  # over parts of the rows, each with sums of its own, which join the totals in turn
    overlaps: bool = False  # whether a pass runs while the last one's sums are scaled, in a second set
    warp: int = WARP
    doubles_registers: bool = False

    @property
    def threads(self) -> int:
        return self.warps_across * self.warps_deep * self.warp

    @property
    def step(self) -> int:
        return self.warps_deep * self.unit


class WeightFields(NamedTuple):
    """Python's integers on the host, and run-time ones in the kernel."""

    k: Any
    a_bytes: Any  # that may be read of each line
    b_bytes: Any
    shares: Any
    share: Any  # the part of K that a group sums
    share_stride: Any  # in the result
    groups_a_piece: Any


class Layout(NamedTuple):
    """Where the factors and their tables lie in a stage."""

    a: Sheet
    b: Sheet
    of_columns: Table
    of_rows: Table

    @property
    def size(self) -> int:
        return round_up(self.of_rows.end, _STAGE_ALIGNMENT)


@dataclass(frozen=True)
class Design:
    """All that a kernel is compiled for."""

    multiplier: Multiplier
    transport: Transport
    tile: WeightTile
    scaling: Scaling
    piece: int  # elements of K
    parts: int  # whose sum is each activation. They take turns, plane by plane
    epilogue: Formula
    slots: int
    kind: type[Arguments] = Arguments

    @property
    def block(self) -> Block:
        return Block(self.slots, len(WeightFields._fields) + self.kind.words, head=self.transport.head)

    @property
    def table_bytes(self) -> int:
        """The bytes of the table of a tile's windows, which lies after the stages."""
        return self.tile.rows * ROW_BYTES * issubclass(self.kind, Windows)

    @property
    def layout(self) -> Layout:
        tile, unpacking, pieces = self.tile, self.scaling.unpacking, self.tile.step // self.piece
        blocks = tile.step * unpacking.target.itemsize // VECTOR_BYTES
        a = Sheet(0, tile.rows, blocks * self.parts, self.multiplier.staged)
        b = Sheet(a.end, tile.columns, blocks // unpacking.chunk_blocks)
        of_columns = Table(b.end, tile.columns, pieces, self.scaling.word_count(OF_COLUMNS))
        of_rows = Table(of_columns.end, tile.rows, pieces, self.scaling.word_count(OF_ROWS))
        return Layout(a, b, of_columns, of_rows)
