"""The loops around attention's kernels. They know no type and no instruction set.

A task's panels take turns at each block of keys, which is so read or staged once for them all. What a
panel computes depends only on its own rows and on where blocks start, never on the rest of its task.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import Variable, branch, load, loop, store, when
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import INT64, UINT8, UINT16
from numgemm.core.problems import KEYS, LEFT, MASK, OUT, QUERIES, RIGHT, VALUES
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.attention import masks
from numgemm.cpu.kernels.attention.fetching import Queue
from numgemm.cpu.kernels.attention.panel import FACTORS, SUMS, TOTALS
from numgemm.cpu.kernels.attention.records import (
    ENTRY_BYTES,
    MASK_ROW,
    POSITION,
    QUERY,
    RESULT,
    AttentionRecord,
)
from numgemm.cpu.machine.native import Piece, call, call_external, stack
from numgemm.cpu.machine.vectors import LINE, blocks
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WHOLE, WORD, Frame, Words


class _Place(NamedTuple):
    """Where a panel keeps its things."""

    first: Value
    rows: Value
    table: Value
    queries: Value
    state: Value


class _Task:
    def __init__(self, frame: Frame, heads: Value, row: Value, rows: Value) -> None:
        self.frame, self.job, self.plan = frame, frame.job, AttentionRecord.of(frame)
        self.heads, self.row, self.rows = heads, row, rows
        self.spare = frame.scratch + self.plan.spare

    def panels(self, shared: Value) -> Iterator[_Place]:
        """A run-time loop. `shared` has the states of all the group's panels, if the keys are split."""
        plan, index = self.plan, Variable(0)
        earlier = self.row // plan.panel_rows
        for first, rows in blocks(self.row, self.row + self.rows, plan.panel_rows):
            table = self.frame.scratch + plan.panels + index.value * plan.panel_bytes
            own = table + plan.panel_bytes - plan.state_bytes
            state = select(plan.is_split != 0, shared + (earlier + index.value) * plan.state_bytes, own)
            yield _Place(first, rows, table, table + round_up(plan.panel_rows * ENTRY_BYTES, LINE), state)
            index.value += 1

    def filled(self, panel: _Place) -> Value:
        """The rows that kernels compute. The last one stands in for those that are missing."""
        return minimum(round_up(panel.rows, self.plan.lanes), self.plan.panel_rows)

    def write_table(self, panel: _Place) -> None:
        frame, job = self.frame, self.job
        slots = {QUERY: constant(QUERIES), RESULT: constant(OUT), MASK_ROW: minimum(job.slots - 1, MASK)}
        steps = {w: (frame.addresses[s], job.stride(s, ROWS), job.stride(s, BATCH)) for w, s in slots.items()}
        position, head = Variable(panel.first // self.heads), Variable(panel.first % self.heads)
        for row in loop(0, self.filled(panel)):
            entry = Words(panel.table + row * ENTRY_BYTES)
            for word, (start, by_position, by_head) in steps.items():
                entry[word] = start + position.value * by_position + head.value * by_head
            entry[POSITION] = position.value
            with when(row + 1 < panel.rows):
                wraps = head.value + 1 == self.heads
                position.value += select(wraps, 1, 0)
                head.value = select(wraps, 0, head.value + 1)

    def finish(self, panel: _Place) -> None:
        plan = self.plan
        with when(plan.join_sinks != 0):
            call(plan.join_sinks, self.frame.address, panel.state, panel.first, panel.rows, self.heads)
        means = panel.state + SUMS * plan.line_bytes
        with when(plan.transpose != 0):
            pitch = plan.sum_columns * plan.lane_bytes
            call(plan.transpose, means, plan.line_bytes, plan.e, panel.rows, self.spare, pitch)
        row = self.job.stride(OUT, COLUMNS), plan.e, select(plan.transpose != 0, self.spare, means)
        call(plan.store_rows, panel.table + RESULT * WORD, panel.rows, *row)


class _Staged:
    """Which keys a buffer holds."""

    def __init__(self) -> None:
        self.first, self.count = Variable(-1), Variable(0)

    def lacks(self, first: Value, count: Value) -> Value:
        lacks = (self.first.value != first) | (self.count.value != count)
        self.first.value, self.count.value = first, count
        return lacks


class _Attending(_Task):
    def run(self, start: Value, stop: Value) -> None:
        frame, job, plan = self.frame, self.job, self.plan
        self.keys, self.values = _Staged(), _Staged()
        shared = frame.addresses[OUT] + start // job.task_columns * job.part_bytes
        start, stop = self._find_keys(start, stop)
        for panel in self.panels(shared):
            self._begin(panel)
        for first, count in frame.blocks(start, stop, plan.block_keys):
            Queue(frame).clear(frame.scratch + plan.queue)
            with when(plan.fetches != 0):
                self._queue_lines(first == start, first + count, stop)
            for panel in self.panels(shared):
                self._meet(panel, first, count)
        for panel in self.panels(shared):
            has_faults = call(plan.divide, frame.address, panel.state, panel.rows) != 0
            with when(has_faults & (plan.mend_row != 0), likely=False):
                self._mend(panel, start, stop)
            with when(plan.is_split == 0):
                self.finish(panel)

    def _find_keys(self, start: Value, stop: Value) -> tuple[Value, Value]:
        """The task's keys. A row sees the keys from its position plus `lag` to its position plus `lead`."""
        frame, job, plan, n = self.frame, self.job, self.plan, self.job.size(COLUMNS)
        shift, first, end = n - job.size(ROWS) // self.heads, Variable(start), Variable(stop)
        lag, lead = Variable(-WHOLE), Variable(select(plan.causal != 0, shift, WHOLE))
        with when(plan.is_windowed != 0):
            lag.value = shift - frame.number(LEFT, INT64)
            lead.value = minimum(lead.value, shift + frame.number(RIGHT, INT64))
            # The parts share only the keys that some row sees.
            hidden, parts = maximum(lag.value, 0), maximum(ceil_div(n, job.task_columns), 1)
            length = ceil_div(n - hidden, parts)
            own = hidden + start // job.task_columns * length
            unseen = maximum(self.row // self.heads + lag.value - own, 0)
            first.value, end.value = (
                own + unseen // plan.block_keys * plan.block_keys,
                minimum(own + length, n),
            )
        self.lag, self.lead = lag.value, lead.value
        return first.value, minimum(end.value, (self.row + self.rows - 1) // self.heads + self.lead + 1)

    def _mend(self, panel: _Place, start: Value, stop: Value) -> None:
        plan, is_wide = self.plan, self.plan.transpose != 0
        means, totals = (panel.state + line * plan.line_bytes for line in (SUMS, TOTALS))
        pitch = select(is_wide, 1, plan.sum_columns) * plan.lane_bytes
        step = select(is_wide, plan.line_bytes, plan.lane_bytes)
        for row in loop(0, panel.rows):
            own = panel.table + row * ENTRY_BYTES, totals + row * plan.lane_bytes, means + row * pitch
            call(plan.mend_row, self.frame.address, *own, step, start, stop, self.lag, self.lead)

    def _begin(self, panel: _Place) -> None:
        plan, rows, is_wide = self.plan, self.filled(panel), self.plan.transpose != 0
        self.write_table(panel)
        call(plan.start, panel.state, plan.state_bytes)
        row = 0, self.job.stride(QUERIES, COLUMNS), plan.d, select(is_wide, self.spare, panel.queries)
        call(plan.load_queries, self.frame.address, panel.table + QUERY * WORD, rows, *row)
        with when(is_wide):
            words, pitch = plan.query_words, plan.query_words * plan.lane_bytes
            call(plan.transpose, self.spare, pitch, rows, words, panel.queries, plan.line_bytes)

    def _queue_lines(self, is_first: Value, following: Value, stop: Value) -> None:
        """The next block. A task that has all of its group's rows also knows what the next task reads."""
        frame, job, plan = self.frame, self.job, self.plan
        is_last, is_whole = following == stop, (self.rows == job.size(ROWS)) & (plan.is_split == 0)
        moves_on = is_whole & frame.has_sequel

        def add(slot: int, first: Value, rows: Value, size: Value, is_next: Value) -> None:
            corner = frame.element(slot, first, 0) + select(is_next, job.stride(slot, BATCH + 1), 0)
            Queue(frame).add(frame.scratch + plan.queue, corner, rows, job.stride(slot, ROWS), size)

        with when(~is_last | moves_on):
            first = select(is_last, maximum(self.lag, 0), following)
            count = minimum(stop - first, plan.block_keys)
            add(KEYS, first, count, plan.d * plan.key_bytes, is_last)
            add(VALUES, first, count, plan.e * plan.value_bytes, is_last)
        with when(is_whole & (self.heads == 1)):
            for slot, now, size in ((OUT, is_last, plan.e), (QUERIES, is_first & moves_on, plan.d)):
                with when(now):
                    size = maximum(size * job.stride(slot, COLUMNS), 0)
                    add(slot, constant(0), self.rows, size, constant(slot) == QUERIES)

    def _meet(self, panel: _Place, first: Value, count: Value) -> None:
        """Leaves out the keys at either end of the block that none of the panel's rows sees."""
        plan, found = self.plan, Words(stack(4 * WORD))
        last_position = Words(panel.table + (panel.rows - 1) * ENTRY_BYTES)[POSITION]
        end = minimum(first + count, last_position + self.lead + 1)
        first = maximum(first, Words(panel.table)[POSITION] + self.lag)
        count = end - first
        found[masks.FIRST] = 0
        found[masks.END] = found[masks.SEEN_BY_ANY] = found[masks.SEEN_BY_ALL] = count
        seen = self.frame.scratch + plan.seen
        with when((plan.survey_mask != 0) & (count > 0)):
            call(plan.survey_mask, *self._mask_rows(panel, first), count, seen, found.address)
        skipped, count = found[masks.FIRST], found[masks.END] - found[masks.FIRST]
        with when(count > 0):
            is_masked = (plan.adds_mask != 0) | (found[masks.SEEN_BY_ALL] != count)
            self._score(panel, first + skipped, count, is_masked)
            self._weigh(panel, first + skipped, count, found[masks.SEEN_BY_ANY] != count, seen + skipped)

    def _mask_rows(self, panel: _Place, key: Value) -> tuple[Value, ...]:
        stride = self.job.stride(MASK, COLUMNS)
        rows = select(self.plan.is_mask_shared != 0, 1, self.filled(panel))
        return panel.table + MASK_ROW * WORD, rows, key * stride, stride

    def _score(self, panel: _Place, first: Value, count: Value, is_masked: Value) -> None:
        frame, job, plan = self.frame, self.job, self.plan
        source = frame.element(KEYS, first, 0), job.stride(KEYS, ROWS), job.stride(KEYS, COLUMNS)
        staged, in_place = frame.scratch + plan.keys, plan.keys_in_place != 0
        with when(~in_place & self.keys.lacks(first, count)):
            call(plan.stage_keys, *source, count, plan.d, plan.score_depth, staged, plan.key_pitch)
        keys = select(in_place, source[0], staged), select(in_place, source[1], plan.key_pitch)
        sizes = count, plan.score_depth, panel.rows
        call(plan.score, frame.address, *keys, plan.staged_key_bytes, panel.queries, frame.scratch, *sizes, 0)
        with when(plan.cap != 0):
            call(plan.cap, frame.address, panel.rows, count)
        with when(is_masked):
            call(plan.load_mask, frame.address, *self._mask_rows(panel, first), count, self.spare)
            turns, turned = (plan.transpose != 0) & (plan.is_mask_shared == 0), frame.scratch + plan.mask
            with when(turns):
                pitch = round_up(count, plan.lanes) * plan.lane_bytes
                call(plan.transpose, self.spare, pitch, panel.rows, count, turned, plan.line_bytes)
            call(plan.apply_mask, frame.address, select(turns, turned, self.spare), self.filled(panel), count)
        seen = self.lag - first, self.lead - first
        call(plan.softmax, frame.address, panel.state, panel.table, panel.rows, count, *seen)

    def _weigh(self, panel: _Place, first: Value, count: Value, has_holes: Value, seen: Value) -> None:
        """A hole is a key that no row sees. Its value may be NaN, which a weight of 0 would not cancel."""
        frame, job, plan = self.frame, self.job, self.plan
        source = frame.element(VALUES, first, 0), job.stride(VALUES, ROWS), job.stride(VALUES, COLUMNS)
        staged, pitch, size = frame.scratch + plan.values, plan.value_pitch, plan.staged_value_bytes
        depth, is_turned = round_up(count, plan.weight_unit), plan.transposes_values != 0
        in_place = (plan.values_in_place != 0) & ~has_holes
        with when(~in_place):
            with when(self.values.lacks(first, count) | has_holes):
                as_rows = *source[1:], count, plan.e, plan.value_columns
                as_columns = *source[:0:-1], plan.e, count, depth
                block = [select(is_turned, *pair) for pair in zip(as_columns, as_rows, strict=True)]
                call(plan.stage_values, source[0], *block, staged, pitch)
        with when(has_holes):
            self.values.first.value = constant(-1)
            for key in loop(0, count):
                with when(load(seen + key, UINT8) == 0):
                    self._clear_value(staged, key)
        by_key = select(in_place, source[1], select(is_turned, size, pitch))
        values = select(in_place, source[0], staged), select(is_turned, pitch, size), by_key
        sums, factors = (panel.state + line * plan.line_bytes for line in (SUMS, FACTORS))
        sizes = plan.value_columns, depth, panel.rows
        call(plan.weigh, frame.address, *values, frame.scratch, sums, *sizes, factors)

    def _clear_value(self, staged: Value, key: Value) -> None:
        plan = self.plan

        def column() -> None:  # only 16-bit values are transposed
            for index in loop(0, plan.e):
                store(staged + index * plan.value_pitch + key * UINT16.itemsize, constant(0, UINT16))

        def row() -> None:
            call_external("memset", staged + key * plan.value_pitch, 0, plan.e * plan.staged_value_bytes)

        branch(plan.transposes_values != 0, column, row)


@dataclass(frozen=True)
class AttentionTask(Piece):
    """If the keys are split, the group's shared memory is in the result's slot."""

    def emit(self, at: Value, heads: Value, row: Value, rows: Value, key: Value, keys: Value) -> None:
        frame = Frame(at)
        job = frame.job
        # Under a causal mask the last rows take longest, so they go first.
        row = (job.size(ROWS) - 1) // job.task_rows * job.task_rows - row
        _Attending(frame, heads, row, minimum(job.size(ROWS) - row, job.task_rows)).run(key, key + keys)


@dataclass(frozen=True)
class MergeTask(Piece):
    """Merges the states of the parts of the keys, in order. They are in the queries' slot."""

    def emit(self, at: Value, heads: Value, row: Value, rows: Value, _: Value, parts: Value) -> None:
        task = _Task(frame := Frame(at), heads, row, rows)
        for panel in task.panels(frame.addresses[QUERIES]):
            for part in loop(1, parts):
                call(task.plan.merge, at, panel.state, panel.state + part * task.job.part_bytes, panel.rows)
            task.write_table(panel)
            task.finish(panel)
