"""Borrows the OpenMP threads of PyTorch, or of Numba's `prange`.

They spin for milliseconds after each of their own loops. Other threads would have to fight them for
the cores, so a launch of just their number runs on them instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.codegen.control import loop
from numgemm.codegen.values import Value
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call, stack
from numgemm.cpu.runtime.job import WORD, Words
from numgemm.cpu.runtime.teams import IS_TAKEN, LAUNCH, lasting_words

# Extension modules that link an OpenMP runtime.
_LENDERS = ("torch._C", "numba.np.ufunc.omppool")

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_MEMBER, _PARALLEL, _THREAD, _THREADS = range(IS_TAKEN + 1, IS_TAKEN + 5)
_PAUSE_SOFT = 1


@dataclass(frozen=True)
class OpenMpLaunch(Piece):
    def emit(self, team: Value, worker: Value, brief: Value, threads: Value) -> None:
        launch = Words(stack(4 * WORD))
        for index, word in enumerate((team, worker, brief, threads)):
            launch[index] = word
        call(Words(team)[_PARALLEL], Words(team)[_MEMBER], launch.address, threads, 0)


@dataclass(frozen=True)
class OpenMpMember(Piece):
    def emit(self, launch: Value) -> None:
        team, worker, brief, threads = (Words(launch)[index] for index in range(4))
        thread, granted = (call(Words(team)[function]) & 0xFFFFFFFF for function in (_THREAD, _THREADS))
        for share in loop(thread, threads, granted):
            call(worker, share, brief)


class _LentThreads(NamedTuple):
    team: int
    size: Callable[[], int]  # of the calling thread's next team


def team_of(threads: int) -> int:
    """The address of a team, or 0. A launch of another size would make OpenMP end or start threads."""
    for name in _LENDERS:
        if name in sys.modules and (runtime := _runtime(name)) and runtime.size() == threads:
            return runtime.team
    return 0


def compile_pieces() -> tuple[int, int]:
    return native.address(OpenMpLaunch(PORTABLE)), native.address(OpenMpMember(PORTABLE))


@functools.cache
def _runtime(lender: str) -> _LentThreads | None:
    if not _is_original_process():  # in a forked one, GNU OpenMP waits for ever for its parent's threads
        return None
    try:
        library = ctypes.CDLL(sys.modules[lender].__file__)
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
        end_threads = library.omp_pause_resource_all
    except (AttributeError, OSError):  # a build without OpenMP 5
        return None
    # Or the threads that numgemm started would hang the lender in a child.
    os.register_at_fork(before=lambda: end_threads(_PAUSE_SOFT), after_in_child=_runtime.cache_clear)
    words = lasting_words(_THREADS + 1)
    words[LAUNCH], words[_MEMBER] = compile_pieces()
    words[_PARALLEL:] = [*functions]
    return _LentThreads(
        ctypes.addressof(words), ctypes.PYFUNCTYPE(ctypes.c_int)(("omp_get_max_threads", library))
    )


def _is_original_process() -> bool:
    """False after any fork, one before this import too, and wherever that cannot be told.

    glibc counts forks, and marks a `pthread_once` that is running with `4 * forks + 1`.
    """
    control, marks = ctypes.c_int(), []
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if os.confstr("CS_GNU_LIBC_VERSION"):
            note = ctypes.CFUNCTYPE(None)(lambda: marks.append(control.value))
            ctypes.CDLL(None).pthread_once(ctypes.byref(control), note)
    return marks == [1]
