"""The running softmax of a warp's rows, with their masks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.maths.exponentials import LOG2_E, quick_exp2
from numgemm.codegen.values import Value, constant, minimum, multiply_add, select
from numgemm.core.dtypes import BOOL, FLOAT32, INT32, UINT16
from numgemm.core.problems import MASK
from numgemm.gpu.common.runs import (
    Runs,
    assign,
    from_words,
    to_words,
)
from numgemm.gpu.matrix.attention.group import WarpRows
from numgemm.gpu.matrix.attention.products import ALONG_COLUMN, ALONG_ROW, RowWords, across
from numgemm.gpu.tiles.instructions import BLOCK_LINES
from numgemm.gpu.tiles.means import raise_peak
from numgemm.gpu.tiles.multipliers import BlockRows, zero_sums

# In powers of two. A weight may grow this far above 1 before its row's peak is raised and its sums shrink.
_HEADROOM = 8.0
# Up to this size, a peak that is scaled apart from its scores is rounded by too little to matter.
_MODEST_PEAK = 256.0
_MODEST_SCALES = 2.0**-60, 2.0**60


class WarpSoftmax:
    """A warp's running sums. Their last block of columns holds the totals, as if its values were 1."""

    def __init__(self, group: WarpRows) -> None:
        self._group, self._gpu, self._tile = group, group.gpu, group.tile
        self._mask = group.mask_type
        self.sums = zero_sums(group.design.weighing, group.tile.warp_rows, group.tile.width + BLOCK_LINES)
        self.peaks = [Variable(constant(-math.inf, FLOAT32)) for _ in group.own_rows]

        # A positive scale keeps the order of scores, so it can wait and join the exponential's own factor.
        scale, (least, most) = group.scale, _MODEST_SCALES
        self._waits = (scale > least) & (scale < most) & constant(self._mask in (None, BOOL), BOOL)
        self._early_scale, self._late_scale = select(self._waits, 1.0, scale), select(self._waits, scale, 1.0)
        if group.query_scale is not None and self._mask in (None, BOOL):
            # Only a huge scale is then early, and that is whole. As a parameter, it takes no register.
            self._early_scale = select(self._waits, 1.0, abs(group.arguments.number(0, FLOAT32)))

        for row in loop(self._gpu.thread(), self._tile.rows, self._tile.threads):
            self._gpu.store_local(self._end_offset(row), group.end_of_row(group.top + row))

        if group.query_scale is not None:
            self._gpu.store_local(self._tile.scale_start, self._late_scale)

    def late_scale(self) -> Value:
        """One that had to be worked out lies in local memory, since a register for it would spill."""
        is_stored = self._group.query_scale is not None
        return self._gpu.load_local(self._tile.scale_start, FLOAT32) if is_stored else self._late_scale

    def _end_offset(self, row: Value) -> Value:
        return row * INT32.itemsize + self._tile.ends_start

    def load_mask(self, key: Value) -> RowWords:
        """The words of each row."""
        if self._mask is None:
            return []
        group, first = self._group, key + self._group.own_key
        runs = Runs([constant(0)], minimum(first, group.stop - 1), group.stop - first, group.run)
        rows = [group.query_and_head(group.top + row) for row in group.own_rows]
        return [runs.load(group.line(MASK, *row), self._mask) for row in rows]

    def add_step(
        self, scores: BlockRows, key: Value, mask: RowWords, add_values: Callable[..., None]
    ) -> None:
        is_seen, kept = constant(True, BOOL), []
        if self._mask == BOOL:
            own = [functools.reduce(operator.or_, words) for words in zip(*mask, strict=True)]
            words = [across(self._gpu, x, ALONG_COLUMN, operator.or_) for x in own]
            is_seen = self._gpu.any_in_warp(functools.reduce(operator.or_, own) != 0)
            # A weight of 0 would not hide a NaN, so the values that no row of the warp sees are cleared.
            kept = to_words([select(x, constant(-1, UINT16), 0) for x in from_words(words, BOOL)])
        with when(is_seen):
            self._hide(scores, key, mask)
            add_values(self.sums, self._weigh(scores), kept)

    def _hide(self, scores: BlockRows, key: Value, mask: RowWords) -> None:
        group = self._group
        if is_scaled := self._mask not in (None, BOOL):
            for row, words in zip(scores, mask, strict=True):
                for cell, x in zip(row, from_words(words, group.types[MASK]), strict=True):
                    cell.value = multiply_add(cell.value, self._early_scale, cast(x, FLOAT32))
        last_whole = group.end_of_row(group.top) - self._tile.side  # the last step whose keys all rows see
        with when(key > (last_whole if is_scaled else select(self._waits, last_whole, -1)), likely=False):
            for row, own in zip(scores, group.own_rows, strict=True):
                count = self._gpu.load_local(self._end_offset(own), INT32) - key - group.own_key
                for index, cell in enumerate(row):
                    scaled = cell.value if is_scaled else cell.value * self._early_scale
                    cell.value = select(count > index, scaled, -math.inf)
        if self._mask == BOOL:
            for row, words in zip(scores, mask, strict=True):
                for cell, x in zip(row, from_words(words, BOOL), strict=True):
                    cell.value = select(x, cell.value, -math.inf)

    def _weigh(self, scores: BlockRows) -> RowWords:
        gpu, factor = self._gpu, self.late_scale() * LOG2_E
        greater = functools.partial(gpu.combine, "max")
        tops = [
            across(gpu, functools.reduce(greater, [x.value for x in row]), ALONG_ROW, greater)
            for row in scores
        ]
        shifts = [Variable(peak.value * -factor) for peak in self.peaks]
        moves = [
            (multiply_add(top, factor, shift.value) > _HEADROOM) | (abs(shift.value) > _MODEST_PEAK)
            for top, shift in zip(tops, shifts, strict=True)
        ]
        with when(functools.reduce(operator.or_, moves), likely=False):
            for row, sums, peak, top, shift in zip(scores, self.sums, self.peaks, tops, shifts, strict=True):
                (drop, lowered), shift.value = raise_peak(peak, [top], [cell.value for cell in row]), 0.0
                shrink = quick_exp2(drop * factor)
                assign(sums, [cell.value * shrink for cell in sums])
                assign(row, lowered)
        return [
            [quick_exp2(multiply_add(cell.value, factor, shift.value)) for cell in row]
            for row, shift in zip(scores, shifts, strict=True)
        ]
