"""Teams of threads, written in the kernel language.

Numba's pools change other libraries' settings when they start, spin for milliseconds when idle, and
do not survive a fork. So numgemm has its own. A launch has one share for each thread. The caller
posts a ticket and runs share 0; then it runs any share whose thread has not yet claimed it. It thus
never waits for a thread that is asleep, has lost its core or could not be started.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, loop, repeat_while, when
from numgemm.codegen.values import Value, constant, minimum
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call, call_external
from numgemm.cpu.runtime.job import WORD, Words
from numgemm.cpu.runtime.processor_state import current_core, leave_core, pause
from numgemm.cpu.runtime.thread_count import MOST_THREADS

# Every kind of team starts with these words: the piece that takes (team, worker, brief, threads) and
# has each share run `worker(share, brief)`, and whether a job has the team.
LAUNCH, IS_TAKEN = range(2)

# Words that different threads write lie two cache lines apart, since processors fetch lines in pairs.
_APART = 16
_TICKET, _WORKER, _BRIEF, _CALLERS_CORE = range(_APART, _APART + 4)
# Of a member.
_CLAIMED, _DONE = range(2)
_IS_ASLEEP, _LOCK, _TEAM, _INDEX = range(_APART, _APART + 4)
_RECORD_WORDS = 2 * _APART

# A ticket counts the launches, above the bits that hold the number of threads.
_NEXT_TICKET = 2 * MOST_THREADS

# A thread that waits spins for about 150 us, which bridges the Python between a model's calls, and then
# sleeps. Yielding instead lost a fifth beside OpenBLAS, whose idle threads keep a core that they are offered.
_PAUSES = 6000

# Waking a thread takes the waker microseconds, so each wakes only this many.
_FAN_OUT = 8


def _member(team: Words, index: Value) -> Words:
    return Words(team.address + (index + 1) * (_RECORD_WORDS * WORD))


def _wait(member: Words, is_over: Callable[[], Value], pauses: int = _PAUSES) -> None:
    """Whoever makes `is_over` true then calls `_wake`."""
    turns = Variable(0)

    def sleep() -> None:
        member.update(_IS_ASLEEP, "xchg", 1)
        sleeps = Variable(~is_over())
        with when(~sleeps.value):  # a waker that has seen the flag will release the lock all the same
            sleeps.value = member.update(_IS_ASLEEP, "xchg", 0) == 0
        with when(sleeps.value):
            call_external("PyThread_acquire_lock", member[_LOCK], 1)
        turns.value = 0

    with repeat_while(lambda: ~is_over()):
        turns.value += 1
        branch(turns.value < pauses, pause, sleep)


def _wake(member: Words) -> None:
    with when(member.read(_IS_ASLEEP) != 0), when(member.update(_IS_ASLEEP, "xchg", 0) != 0):
        call_external("PyThread_release_lock", member[_LOCK])


def _wake_followers(team: Words, index: Value, threads: Value) -> None:
    first = index * _FAN_OUT + 1
    for follower in loop(first, minimum(first + _FAN_OUT, threads)):
        _wake(_member(team, follower))


def _try_share(team: Words, index: Value, ticket: Value) -> None:
    member = _member(team, index)
    with when(member.update(_CLAIMED, "max", ticket) < ticket):
        call(team[_WORKER], index, team[_BRIEF])
        member.update(_DONE, "xchg", ticket)
        _wake(_member(team, constant(0)))


@dataclass(frozen=True)
class TeamLaunch(Piece):
    def emit(self, address: Value, worker: Value, brief: Value, threads: Value) -> None:
        team, caller = Words(address), constant(0)
        ticket = (team[_TICKET] // _NEXT_TICKET + 1) * _NEXT_TICKET + threads
        team[_WORKER], team[_BRIEF], team[_CALLERS_CORE] = worker, brief, current_core()
        team.update(_TICKET, "xchg", ticket)
        _wake_followers(team, caller, threads)
        call(worker, caller, brief)
        for index in loop(1, threads):
            with when(_member(team, index).read(_CLAIMED) < ticket):
                _try_share(team, index, ticket)
        for index in loop(1, threads):
            member = _member(team, index)
            _wait(_member(team, caller), lambda: member.read(_DONE) >= ticket, 4 * _PAUSES)  # noqa: B023


@dataclass(frozen=True)
class MemberLoop(Piece):
    """The body of a thread, which has no Python state and never ends."""

    def emit(self, address: Value) -> None:
        member = Words(address)
        team, index = Words(member[_TEAM]), member[_INDEX]
        seen, ticket = Variable(0), Variable(0)

        def is_wanted() -> Value:
            ticket.value = team.read(_TICKET)
            return (ticket.value != seen.value) & (index < ticket.value % _NEXT_TICKET)

        with repeat_while(lambda: index > 0):
            _wait(member, is_wanted)
            _wake_followers(team, index, ticket.value % _NEXT_TICKET)
            leave_core(team.read(_CALLERS_CORE))
            _try_share(team, index, ticket.value)
            seen.value = ticket.value


def _python(name: str, *arguments: int) -> int:
    """Python's own threads and locks are the same on every system."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * len(arguments))
    return signature((name, ctypes.pythonapi))(*arguments)


def lasting_words(count: int) -> ctypes.Array[ctypes.c_size_t]:
    """Zeros that are never freed, since threads may still read them while Python shuts down."""
    if not (address := _python("PyMem_RawCalloc", count + _APART, WORD)):
        raise MemoryError("there is no memory left for a team of threads")
    return (ctypes.c_size_t * count).from_address(address + -address % (_APART * WORD))


class Team:
    """The calling thread is member 0."""

    def __init__(self) -> None:
        self._words = lasting_words((MOST_THREADS + 1) * _RECORD_WORDS)
        self._words[LAUNCH] = native.address(TeamLaunch(PORTABLE))
        self._vacancies = iter(range(1, MOST_THREADS))  # which hands each to one Python thread only
        self.address, self.size = ctypes.addressof(self._words), 1
        self._enrol(0)

    def grow(self, size: int) -> None:
        body = native.address(MemberLoop(PORTABLE))
        while self.size < size and (index := next(self._vacancies, 0)):
            self.size = max(self.size, index + 1)
            _python("PyThread_start_new_thread", body, self._enrol(index))

    def _enrol(self, index: int) -> int:
        """Gives the member's address."""
        if not (lock := _python("PyThread_allocate_lock")):
            raise MemoryError("there is no memory left for a thread")
        _python("PyThread_acquire_lock", lock, 0)
        start = (index + 1) * _RECORD_WORDS
        for word, value in ((_LOCK, lock), (_TEAM, self.address), (_INDEX, index)):
            self._words[start + word] = value
        return self.address + start * WORD
