"""Places a program's temporaries in one block of memory, where those that never live together may overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from numgemm.core.strides import round_up

ALIGNMENT = 256  # as that of a GPU's own allocations


class Lifetime(NamedTuple):
    size: int
    first: int  # the first launch that uses it
    last: int


class _FreeSpace:
    def __init__(self) -> None:
        self.end = 0
        self._gaps: list[tuple[int, int]] = []  # the start and end of each, in order

    def take(self, size: int) -> int:
        for index, (start, end) in enumerate(self._gaps):
            if start + size <= end or end == self.end:  # The last gap can grow.
                self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
                self.end = max(self.end, start + size)
                return start
        self.end += size
        return self.end - size

    def give_back(self, start: int, end: int) -> None:
        before = [gap for gap in self._gaps if gap[0] < start]
        after = self._gaps[len(before) :]
        if before and before[-1][1] == start:
            start = before.pop()[0]
        if after and after[0][0] == end:
            end = after.pop(0)[1]
        self._gaps = [*before, (start, end), *after]


def place(blocks: Sequence[Lifetime]) -> tuple[list[int], int]:
    """The offset of each block, and the size of the arena."""
    sizes = [round_up(block.size or 1, ALIGNMENT) for block in blocks]
    # A launch takes its new blocks before it gives any back.
    events = [(block.first, False, index) for index, block in enumerate(blocks)]
    events += [(block.last, True, index) for index, block in enumerate(blocks)]
    space, offsets = _FreeSpace(), [0] * len(blocks)
    for _, is_over, index in sorted(events):
        if is_over:
            space.give_back(offsets[index], offsets[index] + sizes[index])
        else:
            offsets[index] = space.take(sizes[index])
    return offsets, space.end
