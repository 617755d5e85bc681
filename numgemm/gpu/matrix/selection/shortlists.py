"""The best so far of a group's rows, in local memory. A row's worst is the bar that a score must beat.

The neighbouring threads that hold a row's scores also share its list. Each keeps its own places as a heap,
with the worst first, and until the end touches no others.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from numgemm.codegen.control import Variable, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.kernel import WORD, GpuTarget
from numgemm.gpu.common.runs import assign, load_element, store_element
from numgemm.gpu.common.teams import Team
from numgemm.gpu.matrix.selection.order import Order, empty_below, is_empty
from numgemm.gpu.portable.ranking import Lists, Progress, read_words
from numgemm.gpu.tiles.instructions import BLOCK_LINES, WARP

SHARERS = WARP // BLOCK_LINES
HEAD = Lists, Lists, Progress
"""The block starts with the lists to write. In a second pass, the first's lists and their merger follow."""


class Band(NamedTuple):
    """A group's rows, and its share of their columns."""

    first: Value  # among all of the result's rows
    rows: Value
    room: int
    share: Value


def column_of(first: Value, index: Any) -> Value:
    """The column of a thread's sum `index` in a row, given the column of its first sum."""
    return first + (index // 2 * BLOCK_LINES + index % 2)


class Shortlists:
    """A band's shortlists, which lie in local memory from `start`. This thread has scores of `rows`."""

    def __init__(self, gpu: GpuTarget, dtype: DType, band: Band, rows: Sequence[Value], start: int) -> None:
        self._gpu, self._band, self._rows, self._start = gpu, band, rows, start
        self._target, self._earlier, self._progress = read_words(gpu, *HEAD)
        self.order = Order(dtype, self._progress.largest)
        self._room = cast(self._earlier.room + self._target.room, INT32)
        self._team = Team(gpu, constant(SHARERS, INT32), constant(1, INT32))
        self._root = gpu.thread() % SHARERS
        self._bars = [Variable(constant(0, UINT64)) for _ in rows]

    def _offset(self, row: Value, place: Value) -> Value:
        """Entries that a warp reads together are neighbours."""
        return ((place // SHARERS * self._band.room + row) * SHARERS + place % SHARERS) * WORD + self._start

    def _list(self, row: Value) -> Value:
        return (self._band.first + cast(row, INT64)) * self._target.number + cast(self._band.share, INT64)

    def _entry_before(self, lists: Lists | Progress, end: Value) -> Value:
        dtype = self.order.dtype
        score = self.order.score(load_element(lists.values + (end - 1) * dtype.itemsize, dtype))
        return self.order.entry(score, load_element(lists.columns + (end - 1) * WORD, INT32))

    def _last_kept(self, row: Value) -> Value:
        return self._entry_before(
            self._progress, (self._band.first + cast(row, INT64) + 1) * self._progress.kept
        )

    def are_wanted(self) -> Value:
        """A second pass returns to a share only if one of its lists was too short. All threads agree."""
        wanted = Variable(self._earlier.room == 0)
        with when(~wanted.value):
            for row in loop(self._gpu.thread() % WARP, self._band.rows, WARP):
                last = self._entry_before(self._earlier, (self._list(row) + 1) * self._earlier.room)
                wanted.value |= last > self._last_kept(row)
        return self._gpu.any_in_warp(wanted.value)

    def clear_lengths(self) -> None:
        with when((self._gpu.thread() < self._band.rows) & (self._target.number > 1)):
            store_element(self._target.lengths + self._list(self._gpu.thread()) * WORD, constant(0))

    def begin(self) -> None:
        """Nothing beats the bar of a row that is outside the product."""
        for row, bar in zip(self._rows, self._bars, strict=True):
            is_inside = row < self._band.rows
            bar.value = select(is_inside, constant(0, UINT64), -1)
            with when(is_inside & (self._earlier.room > 0)):
                bar.value = empty_below(self._last_kept(row))
            for place in loop(self._root, self._room, SHARERS):
                self._gpu.store_local(self._offset(row, place), bar.value | cast(place, UINT64))

    def offer(self, scores: Sequence[Sequence[Value]], first: Value, n: Value) -> None:
        """Each row's, of which the first has that column. The best enter first, so that few do."""
        gpu, order = self._gpu, self.order
        for row, bar, line in zip(self._rows, self._bars, scores, strict=True):
            least, is_open = order.least(bar.value, first)
            with when(gpu.any_in_warp(functools.reduce(operator.or_, [x >= least for x in line], is_open))):
                bits = [select(x < least, 0, constant(1 << i, UINT32)) for i, x in enumerate(line)]
                span = maximum(n - first, 0)
                inside = minimum(span // BLOCK_LINES * 2 + minimum(span % BLOCK_LINES, 2), len(line))
                allowed = cast((constant(1, UINT64) << cast(inside, UINT64)) - 1, UINT32)
                self._admit(row, bar, line, first, functools.reduce(operator.or_, bits) & allowed)

    def _admit(self, row: Value, bar: Variable, scores: Sequence[Value], first: Value, bits: Value) -> None:
        """Lets scores into a row's list, best first. `bits` has a bit for each score that may enter."""
        waiting = Variable(bits)
        with repeat_while(lambda: self._gpu.any_in_warp(waiting.value != 0)):
            score, index = _best(scores, waiting.value)
            own = select(waiting.value != 0, self.order.entry(score, column_of(first, index)), 0)
            best = self._team.reduce("max", own)
            self._replace_worst(row, bar, best)
            others = waiting.value ^ select(own == best, constant(1, UINT32) << index.view(UINT32), 0)
            waiting.value = select(own > bar.value, others, 0)

    def _replace_worst(self, row: Value, bar: Variable, entry: Value) -> None:
        def own(place: Value) -> Value:
            found = self._gpu.load_local(
                self._offset(row, select(place < self._room, place, self._root)), UINT64
            )
            return select(place < self._room, found, -1)

        place, sinks = Variable(self._root), Variable((own(self._root) == bar.value) & (entry > bar.value))
        with repeat_while(lambda: sinks.value):
            child = 2 * place.value - self._root + SHARERS
            left, right = own(child), own(child + SHARERS)
            self._gpu.store_local(self._offset(row, place.value), minimum(entry, minimum(left, right)))
            assign(
                (place, sinks), (select(left < right, child, child + SHARERS), minimum(left, right) < entry)
            )
        bar.value = maximum(self._team.reduce("min", own(self._root)), bar.value)

    def finish(self, threads: int) -> None:
        """An entry's place in its list is the number that beat it, less those that the first pass gave."""
        gpu, target, zero = self._gpu, self._target, constant(0, INT32)
        gpu.barrier()
        for index in loop(gpu.thread(), self._band.rows * self._room, threads):
            row, own = divide(index, self._room)
            entry = gpu.load_local(self._offset(row, own), UINT64)
            with when(~is_empty(entry)):
                rank, is_last = Variable(zero), Variable(constant(True, BOOL))
                for place in loop(zero, self._room):
                    other = gpu.load_local(self._offset(row, place), UINT64)
                    rank.value += cast(other > entry, INT32)
                    is_last.value &= is_empty(other) | (other >= entry)
                place, which = cast(rank.value, INT64) - self._earlier.room, self._list(row)
                with when(place >= 0):
                    value, column = self.order.value(entry), cast(self.order.column(entry), INT64)
                    target.put(which * target.room + place, value, column)
                    with when(is_last.value & (target.number > 1)):
                        store_element(target.lengths + which * WORD, place + 1)


def _best(scores: Sequence[Value], waiting: Value) -> tuple[Value, Value]:
    """The first of the greatest among those whose bit is set, and its index."""
    best, index = constant(float("nan") if scores[0].is_float else 0, scores[0].dtype), constant(0, INT32)
    for i, score in reversed(list(enumerate(scores))):
        wins = ((waiting & (1 << i)) != 0) & ((score >= best) | (best != best))
        best, index = select(wins, score, best), select(wins, i, index)
    return best, index
