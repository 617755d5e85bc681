"""The sums pass through local memory, where the warps' shares meet and rows become runs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from numgemm.codegen.attention import is_finite
from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.maths.exponentials import LOG2_E, quick_exp2
from numgemm.codegen.values import Value, ValueLike, constant, minimum, multiply_add, select
from numgemm.core.dtypes import FLOAT32
from numgemm.gpu.common.runs import scalars, vector
from numgemm.gpu.matrix.attention.group import LANES, SUM_BYTES, WarpRows
from numgemm.gpu.matrix.attention.products import WarpProducts
from numgemm.gpu.matrix.attention.softmax import WarpSoftmax
from numgemm.gpu.tiles.instructions import BLOCK_LINES
from numgemm.gpu.tiles.means import MeanSink, raise_peak

_TEAM = 8  # the threads that store one row


def store_rows(group: WarpRows, softmax: WarpSoftmax, products: WarpProducts) -> None:
    gpu, tile, scale = group.gpu, group.tile, softmax.late_scale()
    gpu.barrier()
    corner = (group.share * tile.rows + group.own_rows[0]) * tile.sums_pitch + group.column * SUM_BYTES
    for index, (sums, peak) in enumerate(zip(softmax.sums, softmax.peaks, strict=True)):
        floats = [x for cell in sums[:-2] for x in scalars(cell.value)] + [peak.value, products.total(sums)]
        for first in range(0, len(floats), 2):
            column = group.warp_left + first * tile.quad if first < len(floats) - 2 else tile.width
            offset = index * BLOCK_LINES * tile.sums_pitch + column * SUM_BYTES
            gpu.store_local(corner + offset, vector(floats[first : first + 2]))
    gpu.barrier()

    group.schedule()  # again, so that no register holds the result's place during the sweep
    sink, rows = MeanSink(group), minimum(group.count - group.top, tile.rows)
    for own in loop(gpu.thread() // _TEAM, rows, tile.threads // _TEAM):
        _JoinedRow(group, own, scale, sink).store()


class _JoinedRow:
    def __init__(self, group: WarpRows, index: Value, scale: Value, sink: MeanSink) -> None:
        self._group, self._sink, self._row, tile = group, sink, group.top + index, group.tile
        self._starts = [(index + share * tile.rows) * tile.sums_pitch for share in range(tile.shares)]
        (peaks, totals), peak = self._read(tile.width, 2), Variable(constant(-math.inf, FLOAT32))
        _, lowered = raise_peak(peak, peaks, peaks)
        self._factors = [quick_exp2(x * (scale * LOG2_E)) if tile.shares > 1 else 1 for x in lowered]
        self._of_keys = self._joined(totals)
        self._peak, self._total, shrink = sink.with_sink(self._row, peak.value * scale, self._of_keys)
        self._inverse = shrink / self._total

    def _read(self, column: ValueLike, lanes: int) -> list[tuple[Value, ...]]:
        """For each column, what each share found."""
        runs = [self._group.gpu.load_local(x + column * SUM_BYTES, FLOAT32, lanes) for x in self._starts]
        return list(zip(*map(scalars, runs), strict=True))

    def _joined(self, shares: Sequence[Value]) -> Value:
        return functools.reduce(operator.add, map(operator.mul, shares, self._factors))

    def _means(self, column: Value, lanes: int) -> list[Value]:
        return [
            select(self._of_keys == 0.0, 0.0, self._joined(x) * self._inverse)
            for x in self._read(column, lanes)
        ]

    def store(self) -> None:
        group, sink, half, member = self._group, self._sink, LANES // 2, self._group.gpu.thread() % _TEAM
        probe = Variable(constant(0, FLOAT32))  # it becomes NaN once a stored mean is not finite

        def runs() -> Iterator[tuple[Value, list[Value]]]:
            for column in loop(member * LANES, group.e, _TEAM * LANES):
                means = self._means(column, half) + self._means(column + half, half)
                probe.value = functools.reduce(lambda seen, x: multiply_add(x, 0.0, seen), means, probe.value)
                yield column, means

        sink.store(self._row, runs, (member == 0, self._peak, self._total))
        if sink.needs_mending:
            with when(~is_finite(probe.value) & is_finite(self._total), likely=False):
                for first in loop(member * LANES, group.e, _TEAM * LANES):
                    for column in loop(first, first + LANES):
                        with when(~is_finite(*self._means(column, 0))):
                            sink.mend(self._row, column)
