"""Teams of threads, written in the kernel language.

Numba's pools change other libraries' settings when they start, spin for milliseconds when idle, and
do not survive a fork. So numgemm has its own. A launch has one share for each thread. The caller
posts a ticket and runs share 0; then it runs any share whose thread has not yet claimed it. It thus
never waits for a thread that is asleep, has lost its core or could not be started.
"""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, loop, repeat_while, when
from numgemm.codegen.values import Value, constant, minimum
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call, call_external
from numgemm.cpu.runtime.job import WORD, Words
from numgemm.cpu.runtime.processor_state import pause
from numgemm.cpu.runtime.thread_count import MOST_THREADS

# Every kind of team starts with these words: the piece that takes (team, worker, brief, threads) and
# has each share run `worker(share, brief)`, and whether a job has the team.
LAUNCH, IS_TAKEN = range(2)

# Words that different threads write lie two cache lines apart, since processors fetch lines in pairs.
_APART = 16
_YIELD = 2
_TICKET, _WORKER, _BRIEF = range(_APART, _APART + 3)
# Of a member.
_CLAIMED, _DONE = range(2)
_IS_ASLEEP, _LOCK, _TEAM, _INDEX = range(_APART, _APART + 4)
_RECORD_WORDS = 2 * _APART

# A ticket counts the launches, above the bits that hold the number of threads.
_NEXT_TICKET = 2 * MOST_THREADS

# An idle thread spins for some tens of microseconds, then offers its core to any other thread for about
# half a millisecond, which bridges the Python between a model's calls. Then it sleeps.
_PAUSES, _YIELDS = 1000, 1500

# Waking a thread takes the waker microseconds, so each wakes only this many.
_FAN_OUT = 8


def _member(team: Words, index: Value) -> Words:
    return Words(team.address + (index + 1) * (_RECORD_WORDS * WORD))


def _idle(team: Words, turns: Variable) -> None:
    branch(turns.value < _PAUSES, pause, lambda: call(team[_YIELD]))
    turns.value += 1


def _wake_followers(team: Words, index: Value, threads: Value) -> None:
    first = index * _FAN_OUT + 1
    for follower in loop(first, minimum(first + _FAN_OUT, threads)):
        member = _member(team, follower)
        with when(member.read(_IS_ASLEEP) != 0), when(member.update(_IS_ASLEEP, "xchg", 0) != 0):
            call_external("PyThread_release_lock", member[_LOCK])


def _try_share(team: Words, index: Value, ticket: Value) -> None:
    member = _member(team, index)
    with when(member.update(_CLAIMED, "max", ticket) < ticket):
        call(team[_WORKER], index, team[_BRIEF])
        member.publish(_DONE, ticket)


@dataclass(frozen=True)
class TeamLaunch(Piece):
    def emit(self, address: Value, worker: Value, brief: Value, threads: Value) -> None:
        team = Words(address)
        ticket = (team[_TICKET] // _NEXT_TICKET + 1) * _NEXT_TICKET + threads
        team[_WORKER], team[_BRIEF] = worker, brief
        team.update(_TICKET, "xchg", ticket)
        _wake_followers(team, constant(0), threads)
        call(worker, 0, brief)
        for index in loop(1, threads):
            with when(_member(team, index).read(_CLAIMED) < ticket):
                _try_share(team, index, ticket)
        turns = Variable(0)
        for index in loop(1, threads):
            with repeat_while(lambda: _member(team, index).read(_DONE) < ticket):  # noqa: B023
                _idle(team, turns)


@dataclass(frozen=True)
class MemberLoop(Piece):
    """The body of a thread, which has no Python state and never ends."""

    def emit(self, address: Value) -> None:
        member = Words(address)
        team, index = Words(member[_TEAM]), member[_INDEX]
        seen, turns = Variable(0), Variable(0)

        def is_wanted(ticket: Value) -> Value:
            return (ticket != seen.value) & (index < ticket % _NEXT_TICKET)

        def work() -> None:
            _wake_followers(team, index, ticket % _NEXT_TICKET)
            _try_share(team, index, ticket)
            seen.value, turns.value = ticket, 0

        def sleep() -> None:
            member.update(_IS_ASLEEP, "xchg", 1)
            sleeps = Variable(~is_wanted(team.read(_TICKET)))
            with when(~sleeps.value):  # a waker that has seen the flag will release the lock all the same
                sleeps.value = member.update(_IS_ASLEEP, "xchg", 0) == 0
            with when(sleeps.value):
                call_external("PyThread_acquire_lock", member[_LOCK], 1)
            turns.value = 0

        with repeat_while(lambda: index > 0):
            ticket = team.read(_TICKET)
            branch(
                is_wanted(ticket),
                work,
                lambda: branch(turns.value < _PAUSES + _YIELDS, lambda: _idle(team, turns), sleep),
            )


def _python(name: str, *arguments: int) -> int:
    """Python's own threads and locks are the same on every system."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * len(arguments))
    return signature((name, ctypes.pythonapi))(*arguments)


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def _yield_function() -> int:
    library, name = ("kernel32", "SwitchToThread") if sys.platform == "win32" else (None, "sched_yield")
    return function_address(ctypes.CDLL(library), name)


def lasting_words(count: int) -> ctypes.Array[ctypes.c_size_t]:
    """Zeros that are never freed, since threads may still read them while Python shuts down."""
    if not (address := _python("PyMem_RawCalloc", count + _APART, WORD)):
        raise MemoryError("there is no memory left for a team of threads")
    return (ctypes.c_size_t * count).from_address(address + -address % (_APART * WORD))


class Team:
    """The calling thread is member 0."""

    def __init__(self) -> None:
        self._words = lasting_words((MOST_THREADS + 1) * _RECORD_WORDS)
        self._words[LAUNCH], self._words[_YIELD] = native.address(TeamLaunch(PORTABLE)), _yield_function()
        self._vacancies = iter(range(1, MOST_THREADS))  # which hands each to one Python thread only
        self.address, self.size = ctypes.addressof(self._words), 1

    def grow(self, size: int) -> None:
        body = native.address(MemberLoop(PORTABLE))
        while self.size < size and (index := next(self._vacancies, 0)):
            self.size, start = max(self.size, index + 1), (index + 1) * _RECORD_WORDS
            if lock := _python("PyThread_allocate_lock"):
                _python("PyThread_acquire_lock", lock, 0)
                for word, value in ((_LOCK, lock), (_TEAM, self.address), (_INDEX, index)):
                    self._words[start + word] = value
                _python("PyThread_start_new_thread", body, self.address + start * WORD)
