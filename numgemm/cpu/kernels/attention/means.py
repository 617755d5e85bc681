"""Turns a panel's weighted sums into means, and works out again any row whose sums overflowed."""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.attention import PlainRow, is_finite
from numgemm.codegen.control import Variable, any_lane, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import BOOL, DType
from numgemm.core.problems import KEYS, MASK, QUERIES, VALUES
from numgemm.cpu.kernels.attention.panel import SUMS, TOTALS, Panel
from numgemm.cpu.kernels.attention.records import MASK_ROW, POSITION, QUERY, AttentionRecord
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.runtime.job import COLUMNS, Frame, Words


@dataclass(frozen=True)
class Divide(Piece):
    """Divides the sums by their rows' totals, and returns whether any mean is not finite.

    A total of 0 gives zeros.
    """

    panel: Panel

    def emit(self, at: Value, state: Value, rows: Value) -> Value:
        panel, plan, working = self.panel, AttentionRecord.of(Frame(at)), self.panel.working
        sums, totals = (state + line * panel.line_bytes for line in (SUMS, TOTALS))
        # `x - x` is NaN for a mean that is not finite, and else has no bit set.
        faults = Variable(constant(0, working, panel.lanes).view(rows.dtype))

        def divide(total: Value, start: Value, size: Value, step: int) -> None:
            share, is_blind = 1.0 / total, total == 0.0
            for place in loop(start, start + size, step):
                mean = select(is_blind, 0.0, load(place, working, panel.lanes) * share)
                faults.value |= (mean - mean).view(rows.dtype)
                store(place, mean)

        if panel.narrow_rows:
            pitch = plan.sum_columns * working.itemsize
            for row in loop(0, rows):
                total = load(totals + row * working.itemsize, working).splat(panel.lanes)
                divide(total, sums + row * pitch, pitch, self.unit.bytes)
        else:
            for offset in loop(0, rows * working.itemsize, self.unit.bytes):
                total = load(totals + offset, working, panel.lanes)
                divide(total, sums + offset, plan.e * panel.line_bytes, panel.line_bytes)
        return cast(any_lane(faults.value != 0), rows.dtype)


@dataclass(frozen=True)
class MendRow(Piece):
    """Replaces a row's `means`, which lie `step` bytes apart, if any is not finite although its total is.

    `entry` is the row's in the panel's table. It sees keys up to its position plus `lead`.
    """

    working: DType
    dtypes: tuple[DType, ...]  # of each slot

    def emit(
        self,
        at: Value,
        entry: Value,
        total: Value,
        means: Value,
        step: Value,
        start: Value,
        stop: Value,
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
                mask=mask if len(self.dtypes) > MASK else None,
                d=plan.d,
                scale=frame.number(0, working),
                start=start,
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
