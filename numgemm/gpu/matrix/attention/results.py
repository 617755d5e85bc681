"""The sums pass through local memory, where the warps' shares meet and rows become runs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from numgemm.codegen.attention import is_finite
from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.convert import cast, saturate
from numgemm.codegen.maths.exponentials import LOG2_E, quick_exp2
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, multiply_add, select
from numgemm.core.dtypes import BOOL, FLOAT32, INT64, DType
from numgemm.core.problems import OUT
from numgemm.gpu.common.arguments import Arguments, Strided
from numgemm.gpu.common.runs import (
    Runs,
    scalars,
    store_element,
    to_words,
    vector,
)
from numgemm.gpu.matrix.attention.group import SUM_BYTES, Group
from numgemm.gpu.matrix.attention.lines import LANES
from numgemm.gpu.matrix.attention.products import Products
from numgemm.gpu.matrix.attention.softmax import Softmax
from numgemm.gpu.portable.joining import FIRST_MEAN, PEAK, TOTAL
from numgemm.gpu.portable.means import mend, needs_mending
from numgemm.gpu.tiles.instructions import BLOCK_LINES

_TEAM = 8  # the threads that store one row


def store_rows(group: Group, softmax: Softmax, products: Products) -> None:
    gpu, tile, scale = group.gpu, group.tile, softmax.late_scale()
    gpu.barrier()
    corner = (group.share * tile.rows + group.own_rows[0]) * tile.sums_pitch + group.column * SUM_BYTES
    for index, (sums, peak) in enumerate(zip(softmax.sums, softmax.peaks, strict=True)):
        floats = [cell.value for cell in sums[:-2]] + [peak.value, products.total(sums)]
        for pair in range(len(floats) // 2):
            offset = (index * tile.sums_pitch + pair * SUM_BYTES) * BLOCK_LINES
            gpu.store_local(corner + offset, vector(floats[2 * pair : 2 * pair + 2]))
    gpu.barrier()

    addresses, rows = group.locate([OUT, group.scratch])[0], minimum(group.count - group.top, tile.rows)
    for own in loop(gpu.thread() // _TEAM, rows, tile.threads // _TEAM):
        row = _Row(group, own, scale)
        branch(
            group.fields.part_stride == 0,
            functools.partial(row.store_result, addresses[OUT]),
            functools.partial(row.store_part, addresses[group.scratch]),
        )
        if needs_mending(group.types):
            row.mend_overflows()


class _Row:
    def __init__(self, group: Group, index: Value, scale: Value) -> None:
        self._group, self._row, tile = group, group.top + index, group.tile
        self._starts = [(index + share * tile.rows) * tile.sums_pitch for share in range(tile.shares)]
        peaks, totals = self._read(tile.width, 2)
        peak = functools.reduce(maximum, peaks)
        base = select(peak == -math.inf, 0.0, peak)
        self._factors = [quick_exp2((x - base) * (scale * LOG2_E)) if tile.shares > 1 else 1 for x in peaks]
        self._peak, self._total = peak * scale, self._joined(totals)
        self._inverse = 1.0 / self._total
        self._probe = Variable(constant(0, FLOAT32))  # it becomes NaN once a stored mean is not finite

    def _read(self, column: ValueLike, lanes: int) -> list[tuple[Value, ...]]:
        """For each column, what each share found."""
        runs = [self._group.gpu.load_local(x + column * SUM_BYTES, FLOAT32, lanes) for x in self._starts]
        return list(zip(*map(scalars, runs), strict=True))

    def _joined(self, shares: Sequence[Value]) -> Value:
        return functools.reduce(operator.add, map(operator.mul, shares, self._factors))

    def _means(self, column: Value, lanes: int) -> list[Value]:
        return [
            select(self._total == 0.0, 0.0, self._joined(x) * self._inverse)
            for x in self._read(column, lanes)
        ]

    def _own_runs(self) -> Iterator[Value]:
        """A run-time loop over the first columns of this thread's runs."""
        return loop(self._group.gpu.thread() % _TEAM * LANES, self._group.e, _TEAM * LANES)

    def _store(self, line: Strided, dtype: DType) -> None:
        half = LANES // 2
        for column in self._own_runs():
            means = self._means(column, half) + self._means(column + half, half)
            runs = Runs([constant(0)], column, self._group.e - column, LANES)
            runs.store(line, to_words([saturate(x, dtype) for x in means]), dtype, [constant(True, BOOL)])
            for x in means:
                self._probe.value = multiply_add(x, 0.0, self._probe.value)

    def store_result(self, address: Value) -> None:
        self._store(self._group.line(OUT, address, self._row), self._group.types[OUT])

    def store_part(self, address: Value) -> None:
        group = self._group
        address += cast(group.part, INT64) * cast(group.fields.part_stride, INT64)
        line = group.line(group.scratch, address, self._row)
        self._store(line._replace(address=line.address + FIRST_MEAN * SUM_BYTES), FLOAT32)
        with when(group.gpu.thread() % _TEAM == 0):
            store_element(line.address + PEAK * SUM_BYTES, self._peak)
            store_element(line.address + TOTAL * SUM_BYTES, self._total)

    def mend_overflows(self) -> None:
        group = self._group
        with when(~is_finite(self._probe.value) & is_finite(self._total), likely=False):
            arguments, found = Arguments(group.gpu, group.design.block), group.locate(range(len(group.types)))
            for first in self._own_runs():
                for column in loop(first, first + LANES):
                    with when(~is_finite(*self._means(column, 0))):
                        mend(arguments, group.types, *found, self._row, column)
