"""Finds a block's best one by one: each segment of a row gives a shortlist, and those are merged."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numgemm.core.problems import OUT, Selection
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.commands import Command, Grid, command
from numgemm.gpu.common.family import Machine, floor_power_of_two
from numgemm.gpu.common.kernel import Kernel
from numgemm.gpu.portable.merging import Merges, Scratch, Steps, merge_kernel
from numgemm.gpu.portable.ranking import Lists, Progress, Scores, ShortlistKernel

_ROWS = 1024
_SEGMENT, _SHORT_SEGMENT = 1024, 256  # The second is for long lists, which look at it again and again.
_LONG_LIST = 64


def scattering_hop(count: int) -> int:
    """Hops of this length around a row reach all its parts. In that order, a sorted row is like any other."""
    golden = round(count * (math.sqrt(5) - 1) / 2)
    return next(hop for hop in itertools.count(golden) if math.gcd(hop, count) == 1)


def segment_for(kept: int) -> int:
    return _SHORT_SEGMENT if kept > _LONG_LIST else _SEGMENT


class Shortlisting(NamedTuple):
    """A `Selector` for lists of any length."""

    machine: Machine
    kernel: ShortlistKernel
    kept: int
    most_rows: int = _ROWS

    @staticmethod
    def of(machine: Machine, problem: Selection) -> Shortlisting:
        threads = min(32, floor_power_of_two(machine.limits.threads))
        return Shortlisting(machine, ShortlistKernel(problem.product.dtypes[OUT], threads), problem.kept)

    @property
    def kernels(self) -> list[Kernel]:
        return [self.kernel, merge_kernel(self.kernel.dtype, self.machine.limits)]

    def levels(self, scratch: Scratch, width: int) -> list[Lists]:
        segment = segment_for(self.kept)
        return scratch.levels(ceil_div(width, segment), min(self.kept, segment, width), self.kept)

    def order(self, count: int) -> Sequence[int]:
        hop = scattering_hop(count)
        return [(turn * hop - 1) % count for turn in range(count)]

    def steps(self, scratch: Scratch, levels: Sequence[Lists], earlier: int) -> Steps:
        merged = levels if levels[0].number > 1 or earlier else []
        shortlist = self.machine.load(self.kernel), Grid(scratch.rows * levels[0].number)
        merges = Merges(self.machine, scratch, merged, earlier)

        def commands(scores: Scores, progress: Progress, target: Lists) -> Iterator[Command]:
            lists = [*merged, target]
            yield command(*shortlist, *lists[0], *progress, *scores)
            yield from merges.commands(progress, lists)

        return Steps(1 + len(merged), commands)
