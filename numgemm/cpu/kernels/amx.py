"""The microkernel for Intel's AMX: up to 2 x 2 tile registers of sums, each 16 x 16.

The instructions are inline assembly, so LLVM never allocates a tile register itself.
"""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, repeat_while, store, when
from numgemm.codegen.values import Value, ValueLike, as_value, constant, maximum, minimum
from numgemm.core.dtypes import UINT8, UINT16
from numgemm.cpu.kernels.strips import Lookahead, Strip, StripArguments
from numgemm.cpu.machine.dots import TILE_ROWS
from numgemm.cpu.machine.native import Piece, stack, target
from numgemm.cpu.machine.vectors import LINE, prefetch

_A, _B = 4, 6  # the first registers of each operand's pair; the sums take 0 to 3

Tiles = list[tuple[int, int]]  # the registers of sums that are in use, by their row and column


def load_tile(register: int, address: Value, pitch: ValueLike, is_reused: bool) -> None:
    instruction = "tileloadd" if is_reused else "tileloaddt1"
    target().assembly(f"{instruction} ($0,$1), %tmm{register}", address, as_value(pitch))


def store_tile(register: int, address: Value, pitch: ValueLike) -> None:
    target().assembly(f"tilestored %tmm{register}, ($0,$1)", address, as_value(pitch))


def _top(x: StripArguments, tile: int) -> Value:
    return (x.rows - TILE_ROWS) * tile


@dataclass(frozen=True)
class TileState(Piece):
    """Shapes all eight registers as 16 rows of 64 bytes, or frees them, for cheap context switches."""

    is_release: bool
    depth_bytes: int = LINE  # along K in the operands' tiles, which short groups of scales make less

    @property
    def extensions(self) -> tuple[str, ...]:
        return ("amx-tile",)

    def emit(self) -> None:
        if self.is_release:
            target().assembly("tilerelease")
            return
        configuration = stack(64)
        store(configuration, constant(0, UINT8, 64))
        store(configuration, constant(1, UINT8))  # the palette
        store(configuration + 16, constant(LINE, UINT16, 8))
        store(configuration + 48, constant(TILE_ROWS, UINT8, 8))
        store(configuration + 16 + 2 * _A, constant(self.depth_bytes, UINT16, 2))
        store(configuration + 48 + _B, constant(self.depth_bytes // 4, UINT8, 2))
        target().assembly("ldtilecfg ($0)", configuration)


class Backlog:
    """Sums that wait on the stack, and go to their places a few rows at a time while the tiles multiply."""

    def __init__(self, strip: TileStrip, x: StripArguments) -> None:
        self._strip, self._x, self.buffer = strip, x, stack(strip.rows * 2 * LINE)
        self._row, self._column = Variable(x.rows), Variable(0)
        self.share = x.rows * strip.dot.depth_unit // maximum(x.depth, 1) + 1  # of each step along K

    def take(self, column: Value) -> None:
        """The buffer now holds the tile from this column. A ragged one is written at once."""
        x, count = self._x, self._x.columns - column

        def keep() -> None:
            self._row.value, self._column.value = 0, column

        branch(
            count >= self._strip.dot.nr,
            keep,
            lambda: self._strip.store_buffered(x, self.buffer, column, count),
        )

    def write(self, rows: Value) -> None:
        strip, x, first = self._strip, self._x, self._row.value
        self._row.value = last = minimum(first + rows, x.rows)
        for i in loop(first, last):
            sums = load(self.buffer + i * 2 * LINE, strip.lane, strip.dot.nr)
            strip.store_whole(x, [(strip.sum_at(x, i, self._column.value), sums)])


@dataclass(frozen=True)
class TileStrip(Strip):
    """`rows` is 16 or 32, and `a` holds at least 16. With under 32, the second tile overlaps the first."""

    lookahead_lines: int

    def multiply(self, x: StripArguments) -> None:
        lookahead, done = Lookahead(x.frame, self.lookahead_lines), Variable(0)
        backlog = Backlog(self, x)
        for width in (2, 1):
            with repeat_while(lambda: x.columns - done.value > (width - 1) * TILE_ROWS):  # noqa: B023
                tiles = [(i, v) for v in range(width) for i in range(self.rows // TILE_ROWS)]
                self._tile(x, done.value, tiles, lookahead, backlog)
                done.value += width * TILE_ROWS
        backlog.write(x.rows)
        lookahead.save()

    def _tile(
        self, x: StripArguments, j: Value, tiles: Tiles, lookahead: Lookahead, backlog: Backlog
    ) -> None:
        self._compute(x, j, tiles, lookahead, backlog)
        self._store(x, j, tiles, backlog)

    def _compute(
        self, x: StripArguments, j: Value, tiles: Tiles, lookahead: Lookahead, backlog: Backlog
    ) -> None:
        dot = self.dot
        self._zero(tiles)
        following, row, size = self.sums_after(x, j, dot.nr), Variable(0), dot.nr * self.total.itemsize

        def claim(i: Value) -> None:
            """Stores fetch their lines one by one, so ask for the next tile's while this one is busy."""
            prefetch(following + i * x.sums_pitch + (LINE - 1), level=1, size=size, to_write=True)

        for k in loop(0, x.depth, dot.depth_unit):
            self._add(x, j, k, tiles)
            lookahead.move()
            for i in range(2):
                claim(minimum(row.value + i, x.rows - 1))
            row.value += 2
            backlog.write(backlog.share)
        for first in loop(row.value, x.rows, 2):
            claim(first)
            claim(first + 1)
        backlog.write(x.rows)
        with when(x.hints.fetches_result != 0):  # this tile's share of the next strip, which is one run
            for offset in loop(0, self.rows * size, LINE):
                prefetch(self.sum_at(x, x.rows, j * self.rows) + offset, level=2)

    def _zero(self, tiles: Tiles) -> None:
        for i, v in tiles:
            target().assembly(f"tilezero %tmm{2 * i + v}")

    def _add(self, x: StripArguments, j: Value, k: Value, tiles: Tiles) -> None:
        dot = self.dot
        for i, v in tiles:
            if i == 0:
                b = x.b + j * x.b_column_stride + k * (dot.nr * dot.b.itemsize) + v * LINE
                load_tile(_B + v, b, 2 * LINE, is_reused=False)
            if v == 0:
                load_tile(_A + i, x.a + x.a_pitch * _top(x, i) + k * dot.a.itemsize, x.a_pitch, True)
            target().assembly(f"{dot.name} %tmm{_B + v}, %tmm{_A + i}, %tmm{2 * i + v}")

    def _copy_out(self, x: StripArguments, tiles: Tiles, corner: Value, pitch: ValueLike) -> None:
        for i, v in tiles:
            store_tile(2 * i + v, corner + _top(x, i) * pitch + v * LINE, pitch)

    def _store(self, x: StripArguments, j: Value, tiles: Tiles, backlog: Backlog) -> None:
        def by_way_of_buffer() -> None:
            self._copy_out(x, tiles, backlog.buffer, 2 * LINE)
            backlog.take(j)

        if self.total != self.lane:
            by_way_of_buffer()
            return
        is_whole = (x.rows >= TILE_ROWS) & (x.columns - j >= (tiles[-1][1] + 1) * TILE_ROWS)
        branch(
            is_whole & ~x.accumulates,
            lambda: self._copy_out(x, tiles, self.sum_at(x, 0, j), x.sums_pitch),
            by_way_of_buffer,
        )
