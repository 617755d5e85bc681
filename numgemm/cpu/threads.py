"""Starts jobs, on Numba's threads when the work repays it and the pool may be used."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from llvmlite import binding

from numgemm import cpu
from numgemm.arrays import HostArray
from numgemm.cpu import native
from numgemm.cpu.entry import entry
from numgemm.cpu.isa import PORTABLE
from numgemm.cpu.job import Pass, memory_bytes, write_job
from numgemm.cpu.scheduler import Worker
from numgemm.problems import Launch

# The cycles of work that repay a parallel launch, which takes 2 to 5 us on OpenMP and TBB, and
# 100 us on Numba's own workqueue.
PARALLEL_CYCLES, _WORKQUEUE_CYCLES = 30_000, 1_000_000

_HUGE_PAGE = 2**21

# Numba's workqueue aborts the process if two threads launch on it at once.
_workqueue = threading.Lock()


class _Scratch(threading.local):
    """A calling thread's working memory, which it shares out among the threads of its launches."""

    memory = np.empty(0, np.uint8)

    def grow(self, size: int) -> HostArray:
        # On huge pages, which NumPy asks for from 4 MiB, a block of b spreads evenly over the cache.
        memory = np.empty(max(size, _HUGE_PAGE) + _HUGE_PAGE, np.uint8)
        self.memory = memory[-memory.ctypes.data % _HUGE_PAGE :]
        return self.memory


_scratch = _Scratch()


@functools.cache
def worker() -> int:
    return native.address(Worker(PORTABLE))


class _Pool(NamedTuple):
    layer: str
    parallel_for: int
    thread_count: Callable[[], int]


@functools.cache
def _pool() -> _Pool:
    numba.get_num_threads()  # which starts it, and takes two locks each time that it is asked
    thread_count = ctypes.PYFUNCTYPE(ctypes.c_int)(binding.address_of_symbol("get_num_threads"))
    return _Pool(numba.threading_layer(), binding.address_of_symbol("numba_parallel_for"), thread_count)


# Gives a job's passes for a number of threads. Each pass uses all of them or one, since GNU OpenMP
# ends those that a launch leaves out.
Divide = Callable[[int], list[Pass]]


def launch(implementation: str, divide: Divide, cycles: int) -> Launch:
    """`cycles` is a rough total."""
    if cycles >= PARALLEL_CYCLES:
        started = _parallel(divide, cycles)
    else:  # Small work never asks for the thread count, which would start the pool.
        started = functools.partial(entry(), write_job(divide(1)), None)
    started.implementation = implementation  # type: ignore[attr-defined]
    return cast(Launch, started)


def _parallel(divide: Divide, cycles: int) -> Callable[[tuple[Any, ...], bytes], None]:
    jobs: dict[int, tuple[bytes, int]] = {}
    run = entry()

    def run_on(threads: int, arrays: tuple[Any, ...], numbers: bytes) -> None:
        if threads not in jobs:
            passes = divide(threads)
            jobs[threads] = write_job(passes, _pool().parallel_for), memory_bytes(passes)
        (job, size), memory = jobs[threads], _scratch.memory
        run(job, memory if size <= len(memory) else _scratch.grow(size), arrays, numbers)

    def start(arrays: tuple[Any, ...], numbers: bytes) -> None:
        layer, _, thread_count = _pool()
        if layer != "workqueue":
            run_on(1 if layer in cpu.stale_layers else thread_count(), arrays, numbers)
        elif cycles >= _WORKQUEUE_CYCLES and _workqueue.acquire(blocking=False):
            try:
                run_on(thread_count(), arrays, numbers)
            finally:
                _workqueue.release()
        else:
            run_on(1, arrays, numbers)

    return start
