"""Makes a launch from a planner's passes: on the calling thread alone, or on a team of threads.

The number of threads may change from call to call, so a parallel launch keeps a job for each.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from numgemm.core.arrays import HostArray
from numgemm.core.problems import Launch
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.runtime import openmp, thread_count
from numgemm.cpu.runtime.entry import entry
from numgemm.cpu.runtime.job import Pass, write_job
from numgemm.cpu.runtime.scheduler import Worker
from numgemm.cpu.runtime.teams import Team

# So many Python threads at once get a team each. Further ones work alone, as the cores are busy by then.
_MOST_TEAMS = 4

_HUGE_PAGE = 2**21


class _Scratch(threading.local):
    """A calling thread's working memory, which it shares out among the threads of its launches."""

    memory = np.empty(0, np.uint8)

    def grow(self, size: int) -> HostArray:
        # On huge pages, which NumPy asks for from 4 MiB, a block of b spreads evenly over the cache.
        memory = np.empty(max(size, _HUGE_PAGE) + _HUGE_PAGE, np.uint8)
        self.memory = memory[-memory.ctypes.data % _HUGE_PAGE :]
        return self.memory


_scratch = _Scratch()
_entry = functools.cache(entry)


@functools.cache
def worker() -> int:
    return native.address(Worker(PORTABLE))


@functools.cache
def _team(index: int) -> Team:
    return Team()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_team.cache_clear)

# Gives a job's passes for a number of threads.
Divide = Callable[[int], list[Pass]]

# The limit that the operands' library puts on threads.
ThreadLimit = Callable[[], int] | None


def launch(implementation: str, divide: Divide, is_parallel: bool, limit: ThreadLimit) -> Launch:
    if is_parallel:
        started = _parallel(divide, limit)
    else:
        started = functools.partial(_entry(), write_job(divide(1), worker())[0], None, 0)
    started.implementation = implementation  # type: ignore[attr-defined]
    return cast("Launch", started)


def compile_teams() -> None:
    _team(0).grow(1)
    openmp.compile_pieces()


def _parallel(divide: Divide, limit: ThreadLimit) -> Callable[[tuple[Any, ...], bytes], object]:
    jobs: dict[int, tuple[bytes, int]] = {}
    run = _entry()

    def job_for(threads: int) -> tuple[bytes, HostArray]:
        if threads not in jobs:
            jobs[threads] = write_job(divide(threads), worker())
        (job, size), memory = jobs[threads], _scratch.memory
        return job, memory if size <= len(memory) else _scratch.grow(size)

    def start(arrays: tuple[Any, ...], numbers: bytes) -> None:
        threads = thread_count.for_this_call()
        if threads > 1 and (threads := min(threads, limit()) if limit else threads) > 1:
            job, memory = job_for(threads)
            if (borrowed := openmp.team_of(threads)) and not run(job, memory, borrowed, arrays, numbers):
                return
            for index in range(_MOST_TEAMS):
                if (team := _team(index)).size < threads:
                    team.grow(threads)
                if not run(job, memory, team.address, arrays, numbers):
                    return
        job, memory = job_for(1)
        run(job, memory, 0, arrays, numbers)

    return start
