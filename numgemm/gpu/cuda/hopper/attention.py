"""Attention's two products on wgmma, which reads queries, keys and values straight from shared memory.

Its sums and its `a` lie in a warp's registers as those of `mma` do, so the rest of the kernel is the same.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numgemm.codegen.control import Variable
from numgemm.codegen.values import Value
from numgemm.core.problems import MASK, A
from numgemm.core.strides import round_up
from numgemm.gpu.common.kernel import Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, assign, rounded_pairs
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.tiles import LINE_BYTES
from numgemm.gpu.cuda.toolchain.assembly import PTX_TYPES, emit, shared_start
from numgemm.gpu.matrix.attention.family import MatrixAttention
from numgemm.gpu.matrix.attention.group import WarpTile
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from numgemm.gpu.matrix.attention.lines import SQUARE, StagedLines
from numgemm.gpu.matrix.attention.products import ALONG_ROW, Pairs, Products, Rows, across, zeros
from numgemm.gpu.tiles.instructions import BLOCK_LINES

_CHUNKS = LINE_BYTES // VECTOR_BYTES
_ROWS = 64  # of one instruction, which four warps run together


class _SwizzledTile(WarpTile):
    @property
    def line_bytes(self) -> int:
        return round_up(2 * self.width, LINE_BYTES)


class _SwizzledLines(StagedLines):
    """In boxes that hold 128 bytes of every line, whose chunks are mixed with the line's number."""

    def _offset(self, line: Any, chunk: Any) -> Any:
        line = self._place(line)
        corner = (chunk // _CHUNKS * self._lines + line) * LINE_BYTES
        return corner + ((chunk ^ line) % _CHUNKS) * VECTOR_BYTES

    def _own_offset(self, start: Value, down: int, across: int) -> Value:
        further = self._offset(down, across)
        own = self._offset(self._line, self._chunk) ^ further % LINE_BYTES
        return start + own + (further - further % LINE_BYTES)


def _in_order(rows: Pairs) -> list[Variable]:
    """Two blocks of rows, as the instruction lists its sums."""
    return [row[pair + i] for pair in range(0, len(rows[0]), 2) for row in rows for i in range(2)]


class _Products(Products):
    layout, in_turns = _SwizzledLines, False

    def _place_of_row(self, row: Any) -> Any:
        """A warp's squares of rows belong to different instructions."""
        each = self._group.tile.warp_rows
        within = row % (4 * each)
        return row - within + within % each // SQUARE * _ROWS + within // each * SQUARE + row % SQUARE

    def share_lines(self) -> None:
        emit("fence.proxy.async.shared::cta;")
        super().share_lines()

    def _descriptor(self, start: Value, offset: int, between_boxes: int = VECTOR_BYTES) -> Value:
        return ptx.descriptor((shared_start(self._group.gpu) + start) >> 4, offset, between_boxes)

    def _start(
        self, cells: Sequence[Variable], options: str, factors: Sequence[Sequence[Value]], keep: int
    ) -> None:
        name = PTX_TYPES[self._group.design.scoring.types[A].name]
        sums = [cell.value for cell in cells]
        assign(cells, ptx.start_products(sums, f"k16.f32.{name}.{name}", options, factors, keep))

    def _finish(self, rows: Pairs) -> None:
        cells = [cell for row in rows for cell in row]
        assign(cells, ptx.wait_for_products([cell.value for cell in cells]))

    def score(self, start: Value, meanwhile: Callable[[], None]) -> Pairs:
        group, tile = self._group, self._group.tile
        scores, span = zeros(len(group.own_rows), group.run), 4 * tile.warp_rows
        top = ptx.uniform(group.warp_top // span) * (span * LINE_BYTES)
        slices = [divmod(2 * k, LINE_BYTES) for k in range(0, tile.width, SQUARE)]
        for square in range(tile.warp_rows // SQUARE):
            factors = [
                [
                    self._descriptor(top, (box * tile.rows + square * _ROWS) * LINE_BYTES + at),
                    self._descriptor(start, box * tile.side * LINE_BYTES + at),
                ]
                for box, at in slices
            ]
            self._start(_in_order(scores[2 * square : 2 * square + 2]), ", 1, 1, 0, 0", factors, keep=0)
        meanwhile()
        self._finish(scores)
        return scores

    def add_values(self, start: Value, sums: Pairs, weights: Rows, kept: Sequence[Value]) -> None:
        side, dtype = self._group.tile.side, self._group.design.weighing.types[A]
        columns = [row[:-2] for row in sums]
        for first in range(0, len(sums), 2):
            upper, lower = (rounded_pairs(row, dtype) for row in weights[first : first + 2])
            factors = [
                [
                    *(upper[key], lower[key], upper[key + 1], lower[key + 1]),
                    self._descriptor(start, key * BLOCK_LINES * LINE_BYTES, side * LINE_BYTES),
                ]
                for key in range(0, len(upper), 2)
            ]
            self._start(_in_order(columns[first : first + 2]), ", 1, 1, 1", factors, keep=1)
        for row, own in zip(sums, weights, strict=True):
            row[-1].value += functools.reduce(operator.add, own)
        self._finish(columns)

    def total(self, sums: Sequence[Variable]) -> Value:
        return across(self._group.gpu, sums[-1].value, ALONG_ROW, operator.add)


class WarpgroupAttentionKernel(MatrixAttentionKernel):
    products = _Products

    @property
    def needs(self) -> Needs:
        return super().needs._replace(exact_architecture=True)


def _tile(width: int) -> WarpTile:
    """One group's softmax runs beside another's products, if there are the registers for both."""
    if width <= 64:
        return _SwizzledTile(width, 32, 4, 1, 64, 2, 3)
    return _SwizzledTile(width, 16, 8, 1, 64, 2, 2 if width <= 128 else 1)


def _on_warpgroups(kernel: MatrixAttentionKernel) -> MatrixAttentionKernel:
    """What replaces a kernel for many rows of one type. With a mask it would be no quicker."""
    *arrays, _ = names = kernel.type_names
    if len(arrays) > MASK or len(set(arrays)) > 1:
        return kernel
    return WarpgroupAttentionKernel(kernel.scoring, kernel.weighing, 1, names, _tile(kernel.tile.width))


@functools.cache
def family() -> MatrixAttention:
    return MatrixAttention("sm_90", mma.family((9, 0)).instructions, _on_warpgroups)
