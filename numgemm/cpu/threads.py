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
from numgemm.cpu.job import Header, write_job
from numgemm.cpu.scheduler import Worker
from numgemm.problems import Launch

# The cycles of work that repay a parallel launch, which takes 2 to 5 us on OpenMP and TBB, and
# 100 us on Numba's own workqueue.
_PARALLEL_CYCLES, _WORKQUEUE_CYCLES = 30_000, 1_000_000

_HUGE_PAGE = 2**21

# Numba's workqueue aborts the process if two threads launch on it at once.
_workqueue = threading.Lock()


class _Scratch(threading.local):
    """A calling thread's working memory, which it shares out among the threads of its launches."""

    memory = np.empty(0, np.uint8)

    def reserve(self, size: int) -> HostArray:
        if size > len(self.memory):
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


def launch(implementation: str, divide: Callable[[int], Header], axes: bytes, cycles: int) -> Launch:
    """`divide(threads)` gives the header with tasks for that many threads. `cycles` is a rough total."""
    if cycles >= _PARALLEL_CYCLES:
        return _ParallelLaunch(implementation, divide, axes, cycles)
    # Small work never asks for the thread count, which would start the pool.
    serial = functools.partial(entry(), write_job(divide(1), axes), None)
    serial.implementation = implementation  # type: ignore[attr-defined]
    return cast(Launch, serial)


class _ParallelLaunch:
    """It uses all the threads or one, since GNU OpenMP ends those that a launch leaves out."""

    __slots__ = ("_axes", "_cycles", "_divide", "_jobs", "_run", "implementation")

    def __init__(
        self, implementation: str, divide: Callable[[int], Header], axes: bytes, cycles: int
    ) -> None:
        self.implementation = implementation
        self._divide, self._axes, self._cycles, self._run = divide, axes, cycles, entry()
        self._jobs: dict[int, tuple[bytes, int]] = {}

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        layer, _, thread_count = _pool()
        if layer != "workqueue":
            self._start(1 if layer in cpu.stale_layers else thread_count(), arrays, numbers)
        elif self._cycles >= _WORKQUEUE_CYCLES and _workqueue.acquire(blocking=False):
            try:
                self._start(thread_count(), arrays, numbers)
            finally:
                _workqueue.release()
        else:
            self._start(1, arrays, numbers)

    def _start(self, threads: int, arrays: tuple[Any, ...], numbers: bytes) -> None:
        if threads not in self._jobs:
            header = self._divide(threads)._replace(threads=threads, parallel_for=_pool().parallel_for)
            self._jobs[threads] = write_job(header, self._axes), header.scratch_bytes * threads
        job, scratch = self._jobs[threads]
        self._run(job, _scratch.reserve(scratch), arrays, numbers)
