"""The running softmax of a warp's rows, with their masks."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.maths.exponentials import LOG2_E, quick_exp2
from numgemm.codegen.values import Value, ValueLike, constant, minimum, multiply_add, select
from numgemm.core.dtypes import BOOL, FLOAT32, INT32, UINT16
from numgemm.core.problems import MASK, SCALE
from numgemm.gpu.common.runs import (
    Runs,
    assign,
    from_words,
    to_words,
)
from numgemm.gpu.matrix.attention.group import WarpRows
from numgemm.gpu.matrix.attention.products import RowWords, across
from numgemm.gpu.tiles.means import raise_peak
from numgemm.gpu.tiles.multipliers import BlockRows

# In powers of two. A weight may grow this far above 1 before its row's peak is raised and its sums shrink.
_HEADROOM = 8.0
# Up to this size, a peak that is scaled apart from its scores is rounded by too little to matter.
_MODEST_PEAK = 256.0
_MODEST_SCALES = 2.0**-60, 2.0**60


class WarpSoftmax:
    def __init__(self, group: WarpRows, sums: BlockRows) -> None:
        self._group, self._gpu, self._tile = group, group.gpu, group.tile
        self._mask = group.mask_type
        self._is_scaled = self._mask not in (None, BOOL) or group.form.is_capped  # at each step
        self.sums = sums
        self.peaks = [Variable(constant(-math.inf, FLOAT32)) for _ in group.own_rows]

        # A positive scale keeps the order of scores, so it can wait and join the exponential's own factor.
        scale, (least, most) = group.scale, _MODEST_SCALES
        self._waits = (scale > least) & (scale < most) & constant(not self._is_scaled, BOOL)
        self._early_scale, late_scale = select(self._waits, 1.0, scale), select(self._waits, scale, 1.0)
        if group.query_scale is not None and not self._is_scaled:
            # Only a huge scale is then early, and that is whole. As a parameter, it takes no register.
            self._early_scale = select(self._waits, 1.0, abs(group.arguments.number(SCALE, FLOAT32)))

        self.late_scale = (lambda: late_scale) if group.query_scale is None else group.put_aside(late_scale)

        # A row's border is the end of its keys, or with a window their start, from which the end follows.
        for row in loop(self._gpu.thread(), self._tile.rows, self._tile.threads):
            query = group.query_and_head(group.top + row)[0]
            border = query + group.lag if group.form.is_windowed else group.end_of(query)
            self._gpu.store_local(self._border_offset(row), border)
        if group.form.is_windowed:
            self._window_keys = group.put_aside(group.lead - group.lag + 1)
        if group.mask_guide:  # Few steps read the mask, so no register holds a row's place in it.
            self._corner = [group.put_aside(x) for x in (group.top, group.addresses[MASK])]

    def _border_offset(self, row: ValueLike) -> ValueLike:
        return row * INT32.itemsize + self._tile.borders_start

    def _keys_of(self, row: ValueLike) -> tuple[Value, Value]:
        """Where the keys that a row sees start and end."""
        border = self._gpu.load_local(self._border_offset(row), INT32)
        if not self._group.form.is_windowed:
            return constant(0, INT32), border
        return border, minimum(border + self._window_keys(), self._group.stop)

    def load_mask(self, key: Value) -> RowWords:
        """The words of each row, unless a chart leaves that to the few steps that need them."""
        return [] if self._mask is None or self._group.mask_guide else self._mask_words(key)

    def _mask_words(self, key: Value) -> RowWords:
        group, first = self._group, key + self._group.own_key
        runs = Runs([constant(0)], minimum(first, group.stop - 1), group.stop - first, group.run)
        top, address = [x() for x in self._corner] if group.mask_guide else (group.top, None)
        lines = [group.line(MASK, *group.query_and_head(top + row), address) for row in group.own_rows]
        return [runs.load(line, group.types[MASK]) for line in lines]

    def add_step(
        self, scores: BlockRows, key: Value, mask: RowWords, add_values: Callable[..., None]
    ) -> None:
        is_seen, kept, chart = constant(True, BOOL), [], self._group.mask_guide
        if self._mask == BOOL and not chart:
            own = [functools.reduce(operator.or_, words) for words in zip(*mask, strict=True)]
            words = [across(self._gpu, x, self._tile.along_column, operator.or_) for x in own]
            is_seen = self._gpu.any_in_warp(functools.reduce(operator.or_, own) != 0)
            kept = to_words([select(x, constant(-1, UINT16), 0) for x in from_words(words, BOOL)])
        with when(is_seen):
            self._scale(scores, mask)
            self._hide_ends(scores, key)
            if self._mask == BOOL:
                with when(chart.needs_mask(key) if chart else is_seen):
                    for row, words in zip(scores, mask or self._mask_words(key), strict=True):
                        for cell, x in zip(row, from_words(words, BOOL), strict=True):
                            cell.value = select(x, cell.value, -math.inf)
            add_values(self.sums, self._weigh(scores), kept)

    def _scale(self, scores: BlockRows, mask: RowWords) -> None:
        """Caps the scores, and adds a float mask."""
        scale, cap = self._early_scale, self._group.cap
        if cap:
            for row in scores:
                assign(row, [cap(cell.value * scale) for cell in row])
        if self._mask not in (None, BOOL):
            for row, words in zip(scores, mask, strict=True):
                for cell, x in zip(row, from_words(words, self._group.types[MASK]), strict=True):
                    cell.value = multiply_add(cell.value, 1.0 if cap else scale, cast(x, FLOAT32))

    def _hide_ends(self, scores: BlockRows, key: Value) -> None:
        """Hides the keys before each row's first, and past its last."""
        group, is_windowed = self._group, self._group.form.is_windowed
        first_end = self._keys_of(0)[1] if is_windowed else group.end_of_row(group.top)
        last_whole = first_end - self._tile.side  # the last step whose keys all rows see
        is_ragged = key > (last_whole if self._is_scaled else select(self._waits, last_whole, -1))
        if is_windowed:
            is_ragged |= key < self._keys_of(self._tile.rows - 1)[0]
        with when(is_ragged, likely=False):
            for row, own in zip(scores, group.own_rows, strict=True):
                start, end = (x - key - group.own_key for x in self._keys_of(own))
                for index, cell in enumerate(row):
                    scaled = cell.value if self._is_scaled else cell.value * self._early_scale
                    is_seen = (end > index) & (start <= index) if is_windowed else end > index
                    cell.value = select(is_seen, scaled, -math.inf)

    def _weigh(self, scores: BlockRows) -> RowWords:
        gpu, factor = self._gpu, self.late_scale() * LOG2_E
        greater = functools.partial(gpu.combine, "max")
        tops = [
            across(gpu, functools.reduce(greater, [x.value for x in row]), self._tile.along_row, greater)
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
