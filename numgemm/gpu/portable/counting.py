"""Starts the kernel for long lists on a block of scores: once, or on segments and then on their lists."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numgemm.core.problems import OUT, Selection
from numgemm.gpu.common.commands import Command, Grid, command
from numgemm.gpu.common.family import Machine, ceil_power_of_two, floor_power_of_two
from numgemm.gpu.common.kernel import Kernel
from numgemm.gpu.portable.long_lists import Candidates, Crew, LongListKernel, entry_bytes
from numgemm.gpu.portable.merging import Scratch, Steps
from numgemm.gpu.portable.ranking import Lists, Progress, Scores

FEW = 16  # So many are found sooner one by one than by counting.
_FEW_OF_SHORT, _SORTED_ROW = 4, 256

_ROWS = 256
# A SYCL kernel always takes its whole local memory, so more would leave no room for a second group.
_LOCAL_BYTES, _LEAN_LOCAL_BYTES = 64 << 10, 32 << 10
_SHORT_DIGIT, _LONG_DIGIT, _SHORT_ROW = 8, 11, 4096  # A short row does not repay clearing many bins.
_LEAST_THREADS, _THREAD_SHARE = 32, 24
_LEAST_SEGMENTS, _LEAST_SEGMENT = 4, 2048


class Counting(NamedTuple):
    """A `Selector` for long lists."""

    machine: Machine
    kernel: LongListKernel
    kept: int
    most_rows: int = _ROWS

    @staticmethod
    def of(machine: Machine, problem: Selection) -> Counting | None:
        """None unless the lists are long, and fit local memory."""
        limits = machine.limits
        threads = floor_power_of_two(min(limits.threads, 1024 if limits.is_gpu else 64))
        local_bytes = min(limits.local_bytes, _LEAN_LOCAL_BYTES if limits.is_lean else _LOCAL_BYTES)
        kernel = LongListKernel(problem.product.dtypes[OUT], threads, local_bytes)
        counting = Counting(machine, kernel, problem.kept)
        fewest = _FEW_OF_SHORT if problem.product.n <= _SORTED_ROW else FEW
        return counting if fewest < problem.kept <= counting._crew(threads, _LONG_DIGIT).capacity else None

    def _crew(self, threads: int, digit_bits: int) -> Crew:
        crew = Crew(threads, digit_bits, 1 << digit_bits, 0)
        room = (self.kernel.local_bytes - crew.entries) // entry_bytes(self.kernel.dtype)
        return crew._replace(capacity=min(room, 2 * self.kept + 64))

    @property
    def kernels(self) -> list[Kernel]:
        return [self.kernel]

    def levels(self, scratch: Scratch, width: int) -> list[Lists]:
        """A row's segments fill the device, unless their lists would then be longer than they are."""
        number = min(
            self.machine.limits.units // scratch.rows, math.isqrt(width // self.kept), width // _LEAST_SEGMENT
        )
        return [scratch.lists(number, self.kept) if number >= _LEAST_SEGMENTS else scratch.lists(1, 0)]

    def order(self, count: int) -> Sequence[int]:
        """The kernel breaks ties by an entry's place, so it needs the columns in order."""
        return range(count)

    def steps(self, scratch: Scratch, levels: Sequence[Lists], earlier: int) -> Steps:
        return Steps(1 + (levels[0].number > 1), functools.partial(self._commands, scratch.rows, levels[0]))

    def _commands(
        self, rows: int, parts: Lists, scores: Scores, progress: Progress, target: Lists
    ) -> Iterator[Command]:
        size, width = self.kernel.dtype.itemsize, scores.width - scores.seen
        first = scores.address + scores.seen * size
        source = Candidates(first, scores.pitch // size, width, 0, scores.first_column + scores.seen)
        if parts.number > 1:
            # The last block may have fewer new columns than a list has room for.
            parts = parts._replace(number=max(min(parts.number, width // self.kept), 1))
            yield self._command(rows, source, progress._replace(length=0), parts)
            pitch = parts.number * self.kept
            source = Candidates(parts.values, pitch, min(pitch, width), parts.columns, -1)
        yield self._command(rows, source, progress, target)

    def _command(self, rows: int, source: Candidates, progress: Progress, lists: Lists) -> Command:
        length = source.width // lists.number + progress.length
        wanted = ceil_power_of_two(max(length // _THREAD_SHARE, self.kept // 4, _LEAST_THREADS))
        if rows * lists.number <= self.machine.limits.units:
            wanted *= 4
        crew = self._crew(
            min(wanted, self.kernel.threads), _SHORT_DIGIT if length <= _SHORT_ROW else _LONG_DIGIT
        )
        local_bytes = crew.entries + crew.capacity * entry_bytes(self.kernel.dtype)
        grid = Grid(rows * lists.number, local_bytes=local_bytes, threads=crew.threads)
        return command(self.machine.load(self.kernel), grid, *lists, *progress, *source, *crew)
