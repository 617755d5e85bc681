"""Turns a panel's weighted sums into means, and works out again any row whose sums overflowed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from numgemm.codegen.attention import PlainRow, SoftCap, is_finite, join_sink, share_of
from numgemm.codegen.control import Variable, any_lane, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import BOOL, DType
from numgemm.core.problems import KEYS, MASK, QUERIES, SCALE, VALUES, AttentionForm
from numgemm.cpu.kernels.attention.panel import FACTORS, MAXIMA, SUMS, TOTALS, Panel, scale_size
from numgemm.cpu.kernels.attention.records import MASK_ROW, POSITION, QUERY, AttentionRecord
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.runtime.job import BATCH, COLUMNS, Frame, Words


def _runs_of_sums(
    panel: Panel, plan: AttentionRecord, state: Value, rows: Value, line: int
) -> Iterator[tuple[Value, Iterator[Value]]]:
    """Run-time loops. Each turn has its rows' elements of a line of the state, and their sums' addresses."""
    working, step = panel.working, panel.unit.bytes
    sums, own = (state + x * panel.line_bytes for x in (SUMS, line))
    if panel.narrow_rows:
        pitch = plan.sum_columns * working.itemsize
        for row in loop(0, rows):
            start = sums + row * pitch
            yield (
                load(own + row * working.itemsize, working).splat(panel.lanes),
                loop(start, start + pitch, step),
            )
    else:
        for offset in loop(0, rows * working.itemsize, step):
            places = loop(sums + offset, sums + offset + plan.e * panel.line_bytes, panel.line_bytes)
            yield load(own + offset, working, panel.lanes), places


@dataclass(frozen=True)
class Divide(Piece):
    """Divides the sums by their rows' totals, and returns whether any mean is not finite.

    A total of 0 gives zeros.
    """

    panel: Panel

    def emit(self, at: Value, state: Value, rows: Value) -> Value:
        panel, plan, working = self.panel, AttentionRecord.of(Frame(at)), self.panel.working
        # `x - x` is NaN for a mean that is not finite, and else has no bit set.
        faults = Variable(constant(0, working, panel.lanes).view(rows.dtype))
        for total, places in _runs_of_sums(panel, plan, state, rows, TOTALS):
            share, is_blind = 1.0 / total, total == 0.0
            for place in places:
                mean = select(is_blind, 0.0, load(place, working, panel.lanes) * share)
                faults.value |= (mean - mean).view(rows.dtype)
                store(place, mean)
        return cast(any_lane(faults.value != 0), rows.dtype)


@dataclass(frozen=True)
class JoinSinks(Piece):
    """Shrinks a panel's finished means to the share of the weight that its sinks leave to the keys."""

    panel: Panel
    slot: int
    dtype: DType

    def emit(self, at: Value, state: Value, first: Value, rows: Value, heads: Value) -> None:
        frame, panel, working = Frame(at), self.panel, self.panel.working
        plan, stride = AttentionRecord.of(frame), frame.job.stride(self.slot, BATCH)
        scale = select(plan.is_scaled != 0, 1.0, scale_size(frame, working))
        for row in loop(0, rows):
            sink = load(frame.addresses[self.slot] + (first + row) % heads * stride, self.dtype)
            own = state + row * working.itemsize
            peak, total = (load(own + line * panel.line_bytes, working) for line in (MAXIMA, TOTALS))
            _, joined, shrink = join_sink(cast(sink, working), peak * scale, total)
            store(own + FACTORS * panel.line_bytes, share_of(total * shrink, joined))
        for share, places in _runs_of_sums(panel, plan, state, rows, FACTORS):
            for place in places:
                store(place, load(place, working, panel.lanes) * share)


@dataclass(frozen=True)
class MendRow(Piece):
    """Replaces a row's `means`, which lie `step` bytes apart, if any is not finite although its total is.

    `entry` is the row's in the panel's table. It sees keys from its position plus `lag` to that plus `lead`.
    """

    working: DType
    dtypes: tuple[DType, ...]  # of each slot
    form: AttentionForm

    def emit(
        self,
        at: Value,
        entry: Value,
        total: Value,
        means: Value,
        step: Value,
        start: Value,
        stop: Value,
        lag: Value,
        lead: Value,
    ) -> None:
        frame, own, working = Frame(at), Words(entry), self.working
        plan, is_sound = AttentionRecord.of(frame), Variable(constant(True, BOOL))

        def read(slot: int, address: Value) -> Value:
            element = load(address, self.dtypes[slot])
            return element if element.dtype == BOOL else cast(element, working)

        def mask(key: Value) -> Value:
            return read(MASK, own[MASK_ROW] + key * frame.job.stride(MASK, COLUMNS))

        for column in loop(0, plan.e):
            is_sound.value &= is_finite(load(means + column * step, working))
        with when(~is_sound.value & is_finite(load(total, working))):
            row = PlainRow(
                query=lambda place: read(QUERIES, own[QUERY] + place * frame.job.stride(QUERIES, COLUMNS)),
                key=lambda key, place: read(KEYS, frame.element(KEYS, key, place)),
                mask=mask if self.form.has_mask else None,
                d=plan.d,
                scale=frame.number(SCALE, working),
                cap=SoftCap.read(frame.number, working) if self.form.is_capped else None,
                start=maximum(start, own[POSITION] + lag),
                stop=minimum(stop, own[POSITION] + lead + 1),
            )
            for column in loop(0, plan.e):
                store(means + column * step, constant(0, working))
            for key in row.weighted_keys():
                for column in loop(0, plan.e):
                    place, value = (
                        means + column * step,
                        read(VALUES, frame.element(VALUES, key.number, column)),
                    )
                    store(place, key.blend(load(place, working), value))
