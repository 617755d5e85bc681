"""Starts a job from Python: on the calling thread alone, or on a team of threads.

The number of threads may change from call to call, so a parallel replay keeps a job for each.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.core.arrays import HostArray
from numgemm.core.interrupts import run_aside
from numgemm.core.script import Replay
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.runtime import openmp, thread_count
from numgemm.cpu.runtime.entry import entry
from numgemm.cpu.runtime.job import read_needs
from numgemm.cpu.runtime.scheduler import Worker
from numgemm.cpu.runtime.teams import Team

# So many Python threads at once get a team each. Further ones work alone, as the cores are busy by then.
_MOST_TEAMS = 4

_HUGE_PAGE = 2**21
_KEPT_ARENA_BYTES = 2**24  # A larger arena is freed after its run.
# A job that is estimated to take so long listens for Ctrl-C, which costs it about 100 us.
_LONG_CYCLES = 50_000_000


def _aligned_memory(size: int) -> HostArray:
    # On huge pages, which NumPy asks for from 4 MiB, a block of b spreads evenly over the cache.
    memory = np.empty(max(size, _HUGE_PAGE) + _HUGE_PAGE, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :]


_NO_MEMORY = np.empty(0, np.uint8)


class _Kept(threading.local):
    """A calling thread's working memory, which it shares out among the threads of its jobs."""

    memory = _NO_MEMORY


_kept = _Kept()


@functools.cache
def worker() -> int:
    return native.address(Worker(PORTABLE))


@functools.cache
def _team(index: int) -> Team:
    return Team()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_team.cache_clear)


def compile_runtime() -> None:
    _ = entry(), worker(), _team(0)
    openmp.compile_pieces()


def serial(job: bytes) -> Replay:
    return functools.partial(entry(), job, None, 0, None)


def parallel(write_job: Callable[[int], bytes], on_tensors: bool) -> Replay:
    """`write_job` takes a number of threads."""
    jobs: dict[int, tuple[Any, ...]] = {}
    run = entry()

    def replay(arrays: list[Any], numbers: bytes) -> None:
        threads = thread_count.for_this_call(on_tensors)
        if threads not in jobs:
            jobs[threads] = (job := write_job(threads)), *read_needs(job)
        job, size, arena_bytes, cycles = jobs[threads]
        if size > len(memory := _kept.memory):
            memory = _aligned_memory(size)
            if arena_bytes <= _KEPT_ARENA_BYTES:
                _kept.memory = memory
        if cycles >= _LONG_CYCLES * threads:
            _run_until_interrupted(job, memory, threads, arrays, numbers)
        elif threads == 1:
            run(job, memory, 0, None, arrays, numbers)
        elif not (on_tensors and (team := openmp.team_of(threads))) or run(
            job, memory, team, None, arrays, numbers
        ):
            _run_on_a_team(job, memory, threads, None, arrays, numbers)

    return replay


def _run_on_a_team(
    job: bytes, memory: HostArray, threads: int, stop: HostArray | None, arrays: list[Any], numbers: bytes
) -> None:
    for index in range(_MOST_TEAMS * (threads > 1)):
        if (team := _team(index)).size < threads:
            team.grow(threads)
        if not entry()(job, memory, team.address, stop, arrays, numbers):
            return
    entry()(job, memory, 0, stop, arrays, numbers)


def _run_until_interrupted(
    job: bytes, memory: HostArray, threads: int, arrays: list[Any], numbers: bytes
) -> None:
    stop = np.zeros(1, np.int64)
    # A signal's handler may make a call of its own meanwhile, which must not get this memory.
    kept, _kept.memory = _kept.memory, _NO_MEMORY
    run_aside(lambda: _run_on_a_team(job, memory, threads, stop, arrays, numbers), lambda: stop.fill(1))
    _kept.memory = kept
