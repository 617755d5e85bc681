"""The attention kernel: a group takes a tile of rows through the keys, with a running softmax.

Both products go through two panels of local memory: first pieces of the queries and keys, then the weights
and pieces of the values.
"""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.attention import is_finite, split_scale
from numgemm.codegen.control import Variable, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.maths.exponentials import exp_of_negative
from numgemm.codegen.maths.floats import clamp
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, multiply_add, select
from numgemm.core.dtypes import BOOL, INT32, INT64, UINT8, UINT32
from numgemm.core.problems import KEYS, MASK, NUMBER_BYTES, QUERIES, SCALE, VALUES, AttentionForm
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import Arguments, Block, Strided, divide
from numgemm.gpu.common.kernel import GpuTarget, Kernel, Needs, spills_easily
from numgemm.gpu.common.runs import (
    VECTOR_BYTES,
    Runs,
    assign,
    from_words,
    load_element,
    scalars,
    values_of,
    vector,
)
from numgemm.gpu.common.teams import Team
from numgemm.gpu.portable.factors import Sums
from numgemm.gpu.tiles.heads import AttentionFields, HeadRows
from numgemm.gpu.tiles.means import MeanSink, raise_peak
from numgemm.gpu.tiles.survey import Chart


class AttentionTile(NamedTuple):
    """A thread has `each` rows, and `lanes` keys or columns of each."""

    down: int
    across: int
    each: int
    lanes: int
    pieces: int = 2  # of the values, each as wide as a step has keys
    resident: int = 2

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return self.down * self.each

    @property
    def side(self) -> int:
        """The keys of a step, and the length of a panel's lines."""
        return self.across * self.lanes

    @property
    def columns(self) -> int:
        return self.pieces * self.side

    @property
    def pitch(self) -> int:
        """The padding spreads neighbouring lines over the banks."""
        return (self.across + 1) * VECTOR_BYTES

    @property
    def flags_start(self) -> int:
        return (self.rows + self.side) * self.pitch

    @property
    def local_bytes(self) -> int:
        return self.flags_start + self.side * self.down


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """The block's last slot is the scratch. With a bool mask, the one before it is for a chart."""

    type_names: tuple[str, ...]  # of each slot
    form: AttentionForm
    tile: AttentionTile

    @property
    def block(self) -> Block:
        return Block(len(self.type_names), len(AttentionFields._fields))

    @property
    def needs(self) -> Needs:
        size = self.block.size([]) + self.form.numbers * NUMBER_BYTES
        return Needs(self.tile.threads, size, (), self.tile.local_bytes, self.tile.resident)

    def emit(self, gpu: GpuTarget) -> None:
        thread = _ThreadRows(self, gpu)
        for key in loop(thread.rows.start, thread.rows.stop, thread.rows.stride):
            with when(thread.sees_any(key)):
                now = thread.anew(key)
                now.add_values(key, now.weigh(key, now.score(key)))
        thread.anew(thread.rows.fields.n).finish()


class _ThreadRows:
    """A thread's rows. Those past the last repeat it, and so do keys."""

    def __init__(self, kernel: AttentionKernel, gpu: GpuTarget) -> None:
        self._gpu, self._tile = gpu, (tile := kernel.tile)
        self.rows = rows = HeadRows(Arguments(gpu, kernel.block), kernel.type_names, kernel.form, tile.rows)
        self._dtype, self._mask = rows.working, rows.mask_type
        self._y, self._x = divide(gpu.thread(), tile.across)
        self._team = Team(gpu, constant(tile.across, INT32), constant(1, INT32))
        self._early_scale, self._late_scale = split_scale(rows.arguments.number(SCALE, self._dtype))

        rest, across = divide(gpu.group(), ceil_div(rows.e, tile.columns))
        rows.place(*divide(rest, rows.tiles), tile.side, has_chart=self._mask == BOOL)
        self._chart = Chart(rows, tile.side) if self._mask == BOOL else None
        self._left = across * tile.columns
        self._places = [rows.query_and_head(self._row(i)) for i in range(tile.each)]

        self._peaks = [Variable(constant(-math.inf, self._dtype)) for _ in range(tile.each)]
        self._totals = [Variable(constant(0, self._dtype)) for _ in range(tile.each)]  # of this thread's keys
        self._sums = [Sums(tile.each, tile.lanes, self._dtype) for _ in range(tile.pieces)]

    def sees_any(self, key: Value) -> Value:
        """Whether the group may see any key of the step."""
        may_see = Variable(constant(True, BOOL))
        if self._chart:
            with when(self._chart.exists):
                may_see.value = self._chart.seen(key) != 0
        return may_see.value

    def anew(self, key: Value) -> _ThreadRows:
        """The same rows, whose many addresses last only for this step."""
        rows, anew = copy.copy(self), functools.partial(self._gpu.anew, counter=key)
        rows._y, rows._x = anew(self._y), anew(self._x)
        rows._places = [(anew(row), anew(head)) for row, head in self._places]
        return rows

    def _row(self, i: ValueLike) -> Value:
        return self.rows.top + cast(self._y + i * self._tile.down, INT64)

    def _line(self, slot: int, i: int) -> Strided:
        return self.rows.line(slot, *self._places[i])

    def _left_panel(self, i: int, column: ValueLike) -> Value:
        return (self._y + i * self._tile.down) * self._tile.pitch + column * self._dtype.itemsize

    def _right_panel(self, line: Value, column: ValueLike) -> Value:
        return (line + self._tile.rows) * self._tile.pitch + column * self._dtype.itemsize

    def _read(self, offset: Value) -> list[Value]:
        return scalars(self._gpu.load_local(offset, self._dtype, self._tile.lanes))

    def _fetch(
        self, slot: int, matrix: Strided, rows: Sequence[Value], first: Value, length: Value
    ) -> list[list[Value]]:
        """This thread's run of each row, in a piece that starts at `first`. Zeros follow the row's end."""
        lanes, dtype = self._tile.lanes, self.rows.types[slot]
        column = first + cast(self._x * lanes, INT64)
        count = cast(maximum(minimum(length - column, lanes), 0), INT32)
        words = Runs(rows, minimum(column, length - 1), count, lanes).load(matrix, dtype)
        found = [cast(x, self._dtype) for x in from_words(words, dtype)]
        return [
            [select(count > lane, found[row * lanes + lane], 0.0) for lane in range(lanes)]
            for row in range(len(rows))
        ]

    def _stage(self, slot: int, key: Value, first: Value, length: Value) -> None:
        """A piece of the keys or values."""
        tile, matrix = self._tile, self.rows.arguments.matrix(slot, self.rows.addresses[slot])
        is_rolled = spills_easily(self._gpu.warp)  # A loop holds only one line's addresses at a time.
        for top in loop(self._y, tile.side, tile.down) if is_rolled else [self._y]:
            lines = [top + line for line in range(0, tile.down if is_rolled else tile.side, tile.down)]
            keys = [minimum(key + cast(line, INT64), self.rows.stop - 1) for line in lines]
            for line, run in zip(lines, self._fetch(slot, matrix, keys, first, length), strict=True):
                if slot == VALUES:  # a weight of 0 would not hide a NaN
                    is_seen = self._is_seen(line) if self._mask == BOOL else line < self._count(key)
                    run = [select(is_seen, x, 0.0) for x in run]
                self._gpu.store_local(self._right_panel(line, self._x * tile.lanes), vector(run))

    def _count(self, key: Value) -> Value:
        """The number of keys in the step that starts at `key`."""
        return cast(minimum(self.rows.stop - key, self._tile.side), INT32)

    def _flags(self, line: Value) -> Value:
        """A byte for each row of threads, which says whether one of its rows sees the key."""
        return line * self._tile.down + self._tile.flags_start

    def _is_seen(self, line: Value) -> Value:
        words = [self._gpu.load_local(self._flags(line) + at, UINT32) for at in range(0, self._tile.down, 4)]
        return functools.reduce(operator.or_, words) != 0

    def _own_keys(self) -> list[Value]:
        return [self._x + lane * self._tile.across for lane in range(self._tile.lanes)]

    def score(self, key: Value) -> list[Value]:
        gpu, tile, d = self._gpu, self._tile, self.rows.fields.d
        scores = Sums(tile.each, tile.lanes, self._dtype)
        for first in loop(0, d, tile.side):
            gpu.barrier()
            for i in range(tile.each):
                (run,) = self._fetch(QUERIES, self._line(QUERIES, i), [constant(0)], first, d)
                scaled = [x * self._early_scale for x in run]
                gpu.store_local(self._left_panel(i, self._x * tile.lanes), vector(scaled))
            self._stage(KEYS, key, first, d)
            gpu.barrier()
            for k in loop(constant(0, INT32), cast(minimum(d - first, tile.side), INT32), tile.lanes):
                queries = [self._read(self._left_panel(i, k)) for i in range(tile.each)]
                keys = [self._read(self._right_panel(line, k)) for line in self._own_keys()]
                scores.add_outer_products(
                    zip(zip(*queries, strict=True), zip(*keys, strict=True), strict=True)
                )
        gpu.barrier()
        return scores.values

    def weigh(self, key: Value, scores: Sequence[Value]) -> list[Value]:
        """Leaves the weights in the left panel, and gives what each row's earlier sums shrink by."""
        gpu, tile, lines = self._gpu, self._tile, self._own_keys()
        scale, masked, seen = self._late_scale, [], []
        for i, (query, _) in enumerate(self._places):
            count = minimum(self.rows.end_of(query) - key, tile.side)
            sees = [line < cast(maximum(count, 0), INT32) for line in lines]
            found = [x * scale for x in scores[i * tile.lanes : (i + 1) * tile.lanes]]
            if self.rows.form.is_windowed:
                unseen = cast(clamp(self.rows.start_of(query) - key, 0, tile.side), INT32)
                sees = [x & (line >= unseen) for x, line in zip(sees, lines, strict=True)]
            if self.rows.cap:
                found = [self.rows.cap(x) for x in found]
            if self._mask is not None:
                keys = [minimum(key + cast(line, INT64), self.rows.stop - 1) for line in lines]
                mask = [load_element(self._line(MASK, i).at(constant(0), x), self._mask) for x in keys]
                if self._mask == BOOL:
                    sees = [x & y for x, y in zip(sees, mask, strict=True)]
                else:
                    found = [x + cast(y, self._dtype) for x, y in zip(found, mask, strict=True)]
            masked.append([select(is_seen, x, -math.inf) for is_seen, x in zip(sees, found, strict=True)])
            seen.append(sees)
        own = [
            functools.reduce(maximum, row, peak.value) for peak, row in zip(self._peaks, masked, strict=True)
        ]
        peaks, factors = self._team.fold(own, lambda x, y: list(map(maximum, x, y))), []
        for i, (peak, row) in enumerate(zip(peaks, masked, strict=True)):
            drop, row = raise_peak(self._peaks[i], [peak], row)
            factors.append(exp_of_negative(drop))
            weights, total = [exp_of_negative(x) for x in row], self._totals[i]
            total.value = multiply_add(total.value, factors[i], functools.reduce(operator.add, weights))
            for line, weight in zip(lines, weights, strict=True):
                gpu.store_local(self._left_panel(i, line), weight)
        if self._mask == BOOL:
            for line, by_row in zip(lines, zip(*seen, strict=True), strict=True):
                gpu.store_local(
                    self._flags(line) + self._y, cast(functools.reduce(operator.or_, by_row), UINT8)
                )
        return factors

    def add_values(self, key: Value, factors: Sequence[Value]) -> None:
        gpu, tile = self._gpu, self._tile
        for piece, sums in enumerate(self._sums):
            with when((first := self._left + piece * tile.side) < self.rows.e):
                gpu.barrier()
                self._stage(VALUES, key, first, self.rows.e)
                gpu.barrier()
                step = Sums(tile.each, tile.lanes, self._dtype)
                for k in loop(constant(0, INT32), self._count(key), tile.lanes):
                    weights = [self._read(self._left_panel(i, k)) for i in range(tile.each)]
                    values = [
                        self._read(self._right_panel(k + j, self._x * tile.lanes)) for j in range(tile.lanes)
                    ]
                    step.add_outer_products(zip(zip(*weights, strict=True), values, strict=True))
                pairs = enumerate(zip(sums.values, step.values, strict=True))
                assign(
                    sums.cells, [multiply_add(old, factors[i // tile.lanes], new) for i, (old, new) in pairs]
                )

    def finish(self) -> None:
        self._gpu.barrier()
        totals = self._team.fold(values_of(self._totals), lambda x, y: list(map(operator.add, x, y)))
        rows, lanes, sink = self.rows, self._tile.lanes, MeanSink(self.rows)
        width = self._tile.pieces * lanes
        faults = constant(
            0, INT32 if len(totals) * width <= 32 else INT64
        )  # a bit marks a mean that is not finite
        for i, of_keys in enumerate(totals):
            peak, total, shrink = sink.with_sink(self._row(i), self._peaks[i].value, of_keys)
            own = [x for sums in self._sums for x in sums.values[i * lanes :][:lanes]]
            means = [select(of_keys == 0.0, 0.0, x * shrink / total) for x in own]
            for index, x in enumerate(means, i * width):
                faults |= cast(is_finite(total) & ~is_finite(x), faults.dtype) << index
            with when(self._row(i) < rows.count):
                runs = [(self._column(first), means[first:][:lanes]) for first in range(0, width, lanes)]
                is_first = (self._left == 0) & (self._x == 0)
                sink.store(self._row(i), runs.copy, (is_first, peak, total))
        if sink.needs_mending:
            for bit in loop(constant(0, INT32), select(faults != 0, constant(len(totals) * width, INT32), 0)):
                with when(faults >> cast(bit, faults.dtype) & 1 != 0):
                    sink.mend(self._row(bit // width), self._column(bit % width))

    def _column(self, index: ValueLike) -> Value:
        """The column of this thread's sum `index` in a row."""
        lanes = self._tile.lanes
        return self._left + cast(self._x * lanes + (index // lanes * self._tile.side + index % lanes), INT64)
