"""Attention's running softmax, and its sink.

A group stores its rows' means in the result. If the keys are in parts, it leaves them in scratch instead,
with each row's peak and total. It never leaves sums, since adding those up could overflow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence

from numgemm.codegen.attention import PlainRow, can_overflow, is_finite, join_sink
from numgemm.codegen.control import Variable, branch, when
from numgemm.codegen.convert import cast, saturate
from numgemm.codegen.values import Value, constant, maximum, select
from numgemm.core.dtypes import BOOL, INT64, DType
from numgemm.core.problems import KEYS, MASK, OUT, QUERIES, SCALE, VALUES
from numgemm.gpu.common.arguments import Strided
from numgemm.gpu.common.runs import Runs, load_element, store_element, to_words
from numgemm.gpu.tiles.heads import HeadRows

PEAK, TOTAL, FIRST_MEAN = 0, 1, 4  # the columns of a row in scratch

# Gives the first column and the means of each run.
MeanRuns = Callable[[], Iterable[tuple[Value, Sequence[Value]]]]


def raise_peak(peak: Variable, tops: Sequence[Value], scores: Sequence[Value]) -> tuple[Value, list[Value]]:
    """Raises a row's peak to cover `tops`. It gives the old peak and the scores, less the new peak.

    Their exponentials are what the earlier sums shrink by, and the weights. While a row has seen no key, all
    of them are minus infinity, and none is NaN.
    """
    old, peak.value = peak.value, functools.reduce(maximum, tops, peak.value)
    base = select(peak.value == -math.inf, 0.0, peak.value)
    return old - base, [x - base for x in scores]


class MeanSink:
    def __init__(self, rows: HeadRows) -> None:
        self._rows = rows
        self.needs_mending = can_overflow(rows.working, rows.types[VALUES])

    def with_sink(self, row: Value, peak: Value, total: Value) -> tuple[Value, Value, Value]:
        """The row's peak and total once any sink has joined them, and what its sums shrink by."""
        rows = self._rows
        if not rows.form.has_sinks:
            return peak, total, constant(1, rows.working)
        return join_sink(rows.sink(rows.query_and_head(row)[1]), peak, total)

    def store(self, row: Value, runs: MeanRuns, heading: tuple[Value, Value, Value] | None = None) -> None:
        """Stores a row's means. `heading` has whether this thread stores the peak and total, and both."""
        rows, size = self._rows, self._rows.working.itemsize
        place = rows.query_and_head(row, is_inside=True)

        def store_runs(line: Strided, dtype: DType) -> None:
            for column, means in runs():
                run = Runs([constant(0)], column, rows.e - column, len(means))
                run.store(line, to_words([saturate(x, dtype) for x in means]), dtype, [constant(True, BOOL)])

        def store_part() -> None:
            line = rows.line(rows.scratch, *place)
            start = line.address + cast(rows.part, INT64) * cast(rows.fields.part_stride, INT64)
            store_runs(line._replace(address=start + FIRST_MEAN * size), rows.working)
            if heading:
                with when(heading[0]):
                    store_element(start + PEAK * size, heading[1])
                    store_element(start + TOTAL * size, heading[2])

        is_whole = rows.fields.part_stride == 0
        branch(is_whole, lambda: store_runs(rows.line(OUT, *place), rows.types[OUT]), store_part)

    def mend(self, row: Value, column: Value) -> None:
        """Stores one mean again, whose sum may have overflowed."""
        rows, (query, head) = self._rows, self._rows.query_and_head(row, is_inside=True)

        def read(slot: int, line: Value, place: Value) -> Value:
            address = rows.line(slot, line, head).at(constant(0), place)
            element = load_element(address, rows.types[slot])
            return element if element.dtype == BOOL else cast(element, rows.working)

        plain = PlainRow(
            query=functools.partial(read, QUERIES, query),
            key=functools.partial(read, KEYS),
            mask=None if rows.mask_type is None else functools.partial(read, MASK, query),
            d=rows.fields.d,
            scale=rows.arguments.number(SCALE, rows.working),
            cap=rows.cap,
            start=maximum(rows.start, rows.start_of(query)) if rows.form.is_windowed else rows.start,
            stop=rows.end_of(query),
            sink=rows.sink(head) if rows.form.has_sinks else None,
            takes=rows.takes,
        )
        # A value that is not finite explains the mean, and is far quicker to find than the mean itself.
        is_wanted = Variable((row < rows.count) & (column < rows.e))
        with when(is_wanted.value):
            for index, _ in plain.visible_keys():
                is_wanted.value &= is_finite(read(VALUES, index, column))
        with when(is_wanted.value):
            mean = Variable(constant(0, rows.working))
            for key in plain.weighted_keys():
                mean.value = key.blend(mean.value, read(VALUES, key.number, column))
            self.store(row, lambda: [(column, [mean.value])])
