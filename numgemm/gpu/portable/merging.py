"""Lays out each row's lists in scratch, and merges them, level by level, into one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numgemm.core.dtypes import DType
from numgemm.core.strides import ceil_div, round_up
from numgemm.gpu.common.commands import SCRATCH, Command, Grid, Loaded, command
from numgemm.gpu.common.family import Machine, floor_power_of_two
from numgemm.gpu.common.kernel import WORD, DeviceLimits
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.portable.ranking import Lists, Merge, MergeKernel, Progress, Scores

FAN = 16


class Scratch:
    """Hands out room for lists in a launch's scratch, and counts the bytes in `size`."""

    def __init__(self, rows: int, dtype: DType, size: int = 0) -> None:
        self.rows, self.dtype, self.size = rows, dtype, size

    def lists(self, number: int, room: int) -> Lists:
        starts = []
        for size in (room * self.dtype.itemsize, room * WORD, WORD):
            starts.append(SCRATCH + self.size)
            self.size = round_up(self.size + self.rows * number * size, VECTOR_BYTES)
        values, columns, lengths = starts
        return Lists(values, columns, lengths, number, room)

    def levels(self, number: int, room: int, kept: int) -> list[Lists]:
        """Room for `number` lists, and for what each merge but the last makes of them."""
        levels = [self.lists(number, room)]
        while levels[-1].number > FAN:
            levels.append(self.lists(ceil_div(levels[-1].number, FAN), min(kept, levels[-1].room * FAN)))
        return levels


class Steps(NamedTuple):
    """What takes a block of scores and the best before it to the best after it."""

    launches: int
    commands: Callable[[Scores, Progress, Lists], Iterator[Command]]


def merge_kernel(dtype: DType, limits: DeviceLimits) -> MergeKernel:
    return MergeKernel(dtype, min(128, floor_power_of_two(limits.threads)))


class Merges:
    """The last also takes in the best of earlier work, of which there may be `earlier`."""

    def __init__(self, machine: Machine, scratch: Scratch, levels: Sequence[Lists], earlier: int = 0) -> None:
        kernel = merge_kernel(scratch.dtype, machine.limits)
        self._steps: list[tuple[Loaded, Grid, Merge]] = []
        for level in levels:
            fan, count = min(level.number, FAN), ceil_div(level.number, FAN)
            span = fan * level.room + (earlier if count == 1 else 0)
            grid = Grid(ceil_div(scratch.rows * count * span, kernel.threads))
            self._steps.append((machine.load(kernel), grid, Merge(scratch.rows, fan, span)))

    def commands(self, progress: Progress, lists: Sequence[Lists]) -> Iterator[Command]:
        """`lists` are the levels, and then the result."""
        pairs = itertools.pairwise(lists)
        for (loaded, grid, merge), (source, target) in zip(self._steps, pairs, strict=True):
            earlier = progress if target is lists[-1] else progress._replace(length=0)
            yield command(loaded, grid, *target, *earlier, *source, *merge)
