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
from numgemm.core.problems import KEYS, MASK, QUERIES, VALUES, A
from numgemm.gpu.common.kernel import Needs
from numgemm.gpu.common.runs import VECTOR_BYTES, rounded_pairs
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.tiles import LINE_BYTES
from numgemm.gpu.cuda.toolchain.assembly import emit, shared_start
from numgemm.gpu.matrix.attention.family import MatrixAttention
from numgemm.gpu.matrix.attention.group import LANES, WarpTile
from numgemm.gpu.matrix.attention.kernel import MatrixAttentionKernel
from numgemm.gpu.matrix.attention.products import SQUARE, RowWords, WarpProducts, across
from numgemm.gpu.tiles.instructions import BLOCK_LINES
from numgemm.gpu.tiles.multipliers import BlockRows, zero_sums
from numgemm.gpu.tiles.sheets import BANK_CHUNKS, Sheet

_ROWS = 64  # of one instruction, which four warps run together


class _BoxSheet(Sheet):
    """A sheet whose planes are as wide as wgmma's boxes, however short the lines."""

    span = BANK_CHUNKS


class _SwizzledTile(WarpTile):
    def sheet(self, start: int, lines: int) -> Sheet:
        return _BoxSheet(start, lines, self.width // LANES)


class _WarpgroupProducts(WarpProducts):
    in_turns = False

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

    def score(self, stage: Value, meanwhile: Callable[[], None]) -> BlockRows:
        group, tile, start = self._group, self._group.tile, stage + self.copiers[KEYS].sheet.start
        scores, span = zero_sums(group.design.scoring, tile.warp_rows, tile.side), 4 * tile.warp_rows
        top = ptx.uniform(group.warp_top // span) * (span * LINE_BYTES)
        slices = [divmod(2 * k, LINE_BYTES) for k in range(0, tile.width, SQUARE)]
        wgmma = ptx.Wgmma(group.types[QUERIES], group.types[KEYS])
        for square in range(tile.warp_rows // SQUARE):
            factors = [
                [
                    self._descriptor(top, (box * tile.rows + square * _ROWS) * LINE_BYTES + at),
                    self._descriptor(start, box * tile.side * LINE_BYTES + at),
                ]
                for box, at in slices
            ]
            ptx.start_block_products(scores[2 * square : 2 * square + 2], wgmma, factors, keep=0)
        meanwhile()
        ptx.wait_for_block_products(scores)
        return scores

    def add_values(self, stage: Value, sums: BlockRows, weights: RowWords, kept: Sequence[Value]) -> None:
        side, dtype = self._group.tile.side, self._group.design.weighing.types[A]
        columns, start = [row[:-2] for row in sums], stage + self.copiers[VALUES].sheet.start
        wgmma = ptx.Wgmma(dtype, dtype, b_k_major=False, gathers=True)
        for first in range(0, len(sums), 2):
            upper, lower = (rounded_pairs(row, dtype) for row in weights[first : first + 2])
            factors = [
                [
                    *(upper[key], lower[key], upper[key + 1], lower[key + 1]),
                    self._descriptor(start, key * BLOCK_LINES * LINE_BYTES, side * LINE_BYTES),
                ]
                for key in range(0, len(upper), 2)
            ]
            ptx.start_block_products(columns[first : first + 2], wgmma, factors, keep=1)
        for row, own in zip(sums, weights, strict=True):
            row[-1].value += functools.reduce(operator.add, own)
        ptx.wait_for_block_products(columns)

    def total(self, sums: Sequence[Variable]) -> Value:
        return across(self._group.gpu, sums[-1].value, self._group.tile.along_row, operator.add)


class WarpgroupAttentionKernel(MatrixAttentionKernel):
    products, clears_in_registers = _WarpgroupProducts, False

    @property
    def needs(self) -> Needs:
        return super().needs._replace(exact_architecture=True)


def _tile(width: int) -> WarpTile:
    """One group's softmax runs beside another's products, if there are the registers for both."""
    if width <= 64:
        return _SwizzledTile(width, 32, 4, 1, 64, 2, 3)
    return _SwizzledTile(width, 16, 8, 1, 64, 2, 2 if width <= 128 else 1)


def _on_warpgroups(kernel: MatrixAttentionKernel) -> MatrixAttentionKernel:
    """What replaces a kernel for many rows of one type. With a mask at each step, it is no quicker."""
    names, form = kernel.type_names, kernel.form
    if (form.has_mask and not kernel.is_surveyed) or len(set(names[:MASK])) > 1:
        return kernel
    return WarpgroupAttentionKernel(kernel.scoring, kernel.weighing, 1, names, form, _tile(kernel.tile.width))


@functools.cache
def family() -> MatrixAttention:
    return MatrixAttention("sm_90", mma.family((9, 0)).instructions, _on_warpgroups)
