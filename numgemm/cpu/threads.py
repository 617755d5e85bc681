"""Starts jobs, on Numba's threads when the work repays it and the pool may be used."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding

from numgemm import cpu
from numgemm.cpu import native
from numgemm.cpu.isa import PORTABLE
from numgemm.cpu.job import Header, write_job
from numgemm.cpu.scheduler import Entry, Worker

# The cycles of work that repay one more thread. A launch takes 2 to 5 us on OpenMP and TBB, and
# 100 us on Numba's own workqueue.
_GRAIN, _WORKQUEUE_GRAIN = 20_000, 500_000

_HUGE_PAGE = 2**21

# Numba's workqueue aborts the process if two threads launch on it at once.
_workqueue = threading.Lock()


class _Scratch(threading.local):
    """A calling thread's working memory, which it shares out among the threads of its launches."""

    size = address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            # On huge pages, which NumPy asks for from 4 MiB, a block of b spreads evenly over the cache.
            self.memory = np.empty(max(size, _HUGE_PAGE) + _HUGE_PAGE, np.uint8)
            self.address = round_up(self.memory.ctypes.data, _HUGE_PAGE)
            self.size = self.memory.size - _HUGE_PAGE
        return self.address


_scratch = _Scratch()


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@functools.cache
def _entry() -> Any:
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(
        None, ctypes.c_char_p, ctypes.py_object, ctypes.c_char_p, pointer, integer, pointer
    )
    return signature(native.address(Entry(PORTABLE, from_tuple=True)))


@functools.cache
def worker() -> int:
    _entry()  # plans compile everything up front
    return native.address(Worker(PORTABLE))


@functools.cache
def _pool() -> tuple[str, int]:
    """The threading layer's name and its parallel loop. The pool must have been started."""
    return numba.threading_layer(), binding.address_of_symbol("numba_parallel_for")


class CpuLaunch:
    """`divide(threads)` gives the header with tasks for that many threads. `cycles` is a rough total."""

    __slots__ = ("_axes", "_cycles", "_divide", "_jobs", "_run", "implementation")

    def __init__(
        self, implementation: str, divide: Callable[[int], Header], axes: bytes, cycles: int
    ) -> None:
        self.implementation = implementation
        self._divide, self._axes, self._cycles, self._run = divide, axes, cycles, _entry()
        self._jobs: dict[int, tuple[bytes, int]] = {}

    def __call__(self, arrays: tuple[Any, ...], numbers: bytes) -> None:
        if self._cycles < 2 * _GRAIN:  # even asking for the thread count would start the pool
            job, scratch = self._jobs.get(1) or self._job(1)
            self._run(job, arrays, numbers, _scratch.reserve(scratch) if scratch else None, 1, None)
            return
        threads = min(numba.get_num_threads(), self._cycles // _GRAIN)
        layer, parallel_for = _pool()
        if layer != "workqueue":
            self._start(
                arrays, numbers, 1 if layer == "omp" and cpu.openmp_is_stale else threads, parallel_for
            )
        elif self._cycles >= 2 * _WORKQUEUE_GRAIN and _workqueue.acquire(blocking=False):
            try:
                self._start(arrays, numbers, threads, parallel_for)
            finally:
                _workqueue.release()
        else:
            self._start(arrays, numbers, 1, parallel_for)

    def _start(self, arrays: tuple[Any, ...], numbers: bytes, threads: int, parallel_for: int) -> None:
        job, scratch = self._jobs.get(threads) or self._job(threads)
        self._run(job, arrays, numbers, _scratch.reserve(scratch), threads, parallel_for)

    def _job(self, threads: int) -> tuple[bytes, int]:
        header = self._divide(threads)
        self._jobs[threads] = write_job(header, self._axes), header.scratch_bytes * threads
        return self._jobs[threads]
