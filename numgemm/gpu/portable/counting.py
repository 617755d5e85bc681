"""Starts the kernel for long lists on a block of scores: once, or on segments and then on their lists."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from numgemm.core.problems import OUT, Selection
from numgemm.gpu.common.commands import Command, Grid, command
from numgemm.gpu.common.family import Machine, ceil_power_of_two, floor_power_of_two
from numgemm.gpu.portable.long_lists import Candidates, Crew, LongListKernel, entry_bytes
from numgemm.gpu.portable.ranking import Lists, Progress, Scores

FEW = 16  # So many are found sooner one by one than by counting.
_FEW_OF_SHORT, _SORTED_ROW = 4, 256

_LOCAL_BYTES = 64 << 10
_SHORT_DIGIT, _LONG_DIGIT, _SHORT_ROW = 8, 11, 4096  # A short row does not repay clearing many bins.
_LEAST_THREADS, _THREAD_SHARE = 32, 24
_LEAST_SEGMENTS, _LEAST_SEGMENT = 4, 2048


class Counting(NamedTuple):
    machine: Machine
    kernel: LongListKernel
    kept: int

    @staticmethod
    def of(machine: Machine, problem: Selection) -> Counting | None:
        """None unless the lists are long, and fit local memory."""
        limits = machine.limits
        threads = floor_power_of_two(min(limits.threads, 1024 if limits.is_gpu else 64))
        kernel = LongListKernel(problem.product.dtypes[OUT], threads, min(limits.local_bytes, _LOCAL_BYTES))
        counting = Counting(machine, kernel, problem.kept)
        fewest = _FEW_OF_SHORT if problem.product.n <= _SORTED_ROW else FEW
        return counting if fewest < problem.kept <= counting._crew(threads, _LONG_DIGIT).capacity else None

    def _crew(self, threads: int, digit_bits: int) -> Crew:
        crew = Crew(threads, digit_bits, 1 << digit_bits, 0)
        room = (self.kernel.local_bytes - crew.entries) // entry_bytes(self.kernel.dtype)
        return crew._replace(capacity=min(room, 2 * self.kept + 64))

    def segments(self, rows: int, width: int) -> int:
        """Of each row. They fill the device, unless their lists would then be longer than they are."""
        number = min(
            self.machine.limits.units // rows, math.isqrt(width // self.kept), width // _LEAST_SEGMENT
        )
        return number if number >= _LEAST_SEGMENTS else 1

    def commands(
        self, rows: int, scores: Scores, progress: Progress, parts: Lists, target: Lists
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
