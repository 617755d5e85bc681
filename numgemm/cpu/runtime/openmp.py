"""Borrows PyTorch's OpenMP threads, for calls on its tensors.

They spin for milliseconds after each of PyTorch's own loops. Other threads would have to fight them for
the cores, so a job for just their number runs on them instead. They would spin after that job too, and slow
NumPy's next product tenfold, so calls on other arrays leave them asleep.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import branch
from numgemm.codegen.values import Value
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call, stack
from numgemm.cpu.runtime.job import WORD, Brief, Words
from numgemm.cpu.runtime.teams import IS_TAKEN, LAUNCH, TICKET, Team, serve

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num")
_CONDUCTOR, _MEMBER, _PARALLEL, _THREAD = range(IS_TAKEN + 1, IS_TAKEN + 5)
_PAUSE_SOFT = 1


@dataclass(frozen=True)
class OpenMpLaunch(Piece):
    """One parallel region serves a whole job."""

    def emit(self, address: Value, brief: Value) -> None:
        team, launch = Words(address), Words(stack(3 * WORD))
        for index, word in enumerate((address, brief, team[TICKET])):
            launch[index] = word
        call(team[_PARALLEL], team[_MEMBER], launch.address, Brief(brief).prologue.threads, 0)


@dataclass(frozen=True)
class OpenMpMember(Piece):
    def emit(self, launch: Value) -> None:
        address, brief, seen = (Words(launch)[index] for index in range(3))
        team = Words(address)
        index = call(team[_THREAD]) & 0xFFFFFFFF
        branch(
            index == 0,
            lambda: call(team[_CONDUCTOR], address, brief),
            lambda: serve(team, index, seen, for_one_job=True),
        )


class _BorrowedTeam(Team):
    def __init__(self, functions: list[int], lent_threads: Callable[[], int]) -> None:
        super().__init__()
        self.lent_threads = lent_threads  # in the calling thread's next region
        self.words[_CONDUCTOR] = self.words[LAUNCH]
        self.words[LAUNCH], self.words[_MEMBER] = compile_pieces()
        self.words[_PARALLEL], self.words[_THREAD] = functions

    def start(self, body: int, member: int) -> None:
        """OpenMP starts its own threads."""


def team_of(threads: int) -> int:
    """The address of a team, or 0. A region of another size would make OpenMP end or start threads."""
    if not (team := _team()) or team.lent_threads() != threads:
        return 0
    if team.size < threads:
        team.grow(threads)
    return team.address


def compile_pieces() -> tuple[int, int]:
    return native.address(OpenMpLaunch(PORTABLE)), native.address(OpenMpMember(PORTABLE))


@functools.cache
def _team() -> _BorrowedTeam | None:
    if not _is_original_process():  # in a forked one, GNU OpenMP waits for ever for its parent's threads
        return None
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        functions = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
        end_threads = library.omp_pause_resource_all
    except (AttributeError, OSError):  # a build without OpenMP 5
        return None
    # Unless they end before a fork, the threads that numgemm started would hang PyTorch in the child.
    os.register_at_fork(before=lambda: end_threads(_PAUSE_SOFT), after_in_child=_team.cache_clear)
    return _BorrowedTeam(functions, ctypes.PYFUNCTYPE(ctypes.c_int)(("omp_get_max_threads", library)))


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
