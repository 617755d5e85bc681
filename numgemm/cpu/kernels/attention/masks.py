"""Finds which keys of a block a bool mask lets a panel see, and applies any mask to scores."""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, store, when
from numgemm.codegen.values import Value, constant, minimum, multiply_add, select
from numgemm.core.dtypes import UINT8, DType
from numgemm.core.strides import round_up
from numgemm.cpu.kernels.attention.panel import scale_size
from numgemm.cpu.kernels.attention.records import ENTRY_BYTES, AttentionRecord
from numgemm.cpu.machine.native import Piece
from numgemm.cpu.machine.vectors import count_bits, highest_bit, lane_bits, lowest_bit, read
from numgemm.cpu.runtime.job import Frame, Words

# What a survey finds: the range of the keys that some row sees, how many those are, and how many all see.
FIRST, END, SEEN_BY_ANY, SEEN_BY_ALL = range(4)


@dataclass(frozen=True)
class Survey(Piece):
    """Surveys a bool mask, and leaves a byte for each key in `seen`, which is 0 if no row sees the key."""

    def emit(
        self, table: Value, rows: Value, offset: Value, stride: Value, count: Value, seen: Value, into: Value
    ) -> None:
        lanes, found = self.unit.bytes, Words(into)
        found[FIRST], found[END], found[SEEN_BY_ANY], found[SEEN_BY_ALL] = count, 0, 0, 0
        for key in loop(0, count, lanes):
            by_any, by_all = Variable(constant(0, UINT8, lanes)), Variable(constant(1, UINT8, lanes))
            for row in loop(0, rows):
                start = Words(table + row * ENTRY_BYTES)[0] + offset + key * stride
                flags = read(start, stride, UINT8, lanes, count - key)
                by_any.value, by_all.value = by_any.value | flags, minimum(by_all.value, flags)
            store(seen + key, by_any.value)
            bits = lane_bits(by_any.value != 0)
            with when(bits != 0):
                found[FIRST] = minimum(found[FIRST], key + lowest_bit(bits))
                found[END] = key + highest_bit(bits) + 1
                found[SEEN_BY_ANY] += count_bits(bits)
                found[SEEN_BY_ALL] += count_bits(lane_bits(by_all.value != 0))


@dataclass(frozen=True)
class ApplyMask(Piece):
    """The mask is in the working type. It is one row that all share, or else in a wide panel's layout.

    For a narrow panel it is in rows, as it was loaded.
    """

    working: DType
    is_bool: bool
    is_wide: bool

    def emit(self, at: Value, mask: Value, rows: Value, count: Value) -> None:
        frame, working, size = Frame(at), self.working, self.working.itemsize
        plan, lanes = AttentionRecord.of(frame), self.unit.bytes // size
        scale = select(plan.cap != 0, 1.0, scale_size(frame, working))
        pitch, scores, step = plan.panel_rows * size, frame.scratch, lanes if self.is_wide else 0

        def apply(is_shared: bool) -> None:
            for row in loop(0, rows, step or 1):
                for key in loop(0, count):
                    offset = key * pitch + row * size
                    if is_shared:
                        term = load(mask + key * size, working).splat(step)
                    elif self.is_wide:
                        term = load(mask + offset, working, lanes)
                    else:
                        term = load(mask + (row * round_up(count, lanes) + key) * size, working)
                    x = load(scores + offset, working, step)
                    x = (
                        select(term != 0.0, x, float("-inf"))
                        if self.is_bool
                        else multiply_add(x, scale, term)
                    )
                    store(scores + offset, x)

        branch(plan.is_mask_shared != 0, lambda: apply(True), lambda: apply(False))
