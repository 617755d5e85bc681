"""Teams of threads, written in the kernel language.

Numba's pools change other libraries' settings when they start, spin for milliseconds when idle, and
do not survive a fork. So numgemm has its own. The caller conducts a whole job: it runs the small passes
itself, and posts a ticket for each of the others, which has one share for each thread. It runs share 0, then
any share whose thread has not yet claimed it, and then waits for the rest, which is the barrier between
passes. It thus never waits for a thread that is asleep, has lost its core or could not be started.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, loop, repeat_while, when
from numgemm.codegen.values import Value, ValueLike, constant, minimum, select
from numgemm.core.cache import exclusively
from numgemm.core.dtypes import BOOL
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call, call_external
from numgemm.cpu.runtime.job import WORD, Brief, Words
from numgemm.cpu.runtime.processor_state import current_core, leave_core, pause
from numgemm.cpu.runtime.thread_count import MOST_THREADS

# Every kind of team starts with these words: the piece that takes (team, brief) and runs the job, and whether
# a job has the team. Those up to `TICKET` are that piece's own.
LAUNCH, IS_TAKEN = range(2)

# Words that different threads write lie two cache lines apart, since processors fetch lines in pairs.
_APART = 16
TICKET, _WORKER, _BRIEF, _PASS, _CALLERS_CORE = range(_APART, _APART + 5)
# The words of a member's record.
_CLAIMED, _DONE = range(2)
_IS_ASLEEP, _LOCK, _TEAM, _INDEX = range(_APART, _APART + 4)
_RECORD_WORDS = 2 * _APART

# From its lowest bits, a ticket has the number of threads, two flags and a count.
_IS_LAST, _IS_LONG, _NEXT_TICKET = (MOST_THREADS << bit for bit in (1, 2, 3))

# A thread that waits spins for about 150 us, which bridges the Python between a model's calls, and then
# sleeps. Yielding instead lost a fifth beside OpenBLAS, whose idle threads keep a core that they are offered.
_PAUSES = 6000
# Where jobs keep coming later than that, the gap is probably another library's turn, which spinning would
# delay. So after a few vain waits in a row a thread hardly spins, but for a retrial now and then.
_FEW_PAUSES, _VAIN_WAITS, _RETRIAL = 400, 3, 8

# Waking a thread takes the waker microseconds, so each wakes only this many.
_FAN_OUT = 8


def _member(team: Words, index: Value) -> Words:
    return Words(team.address + (index + 1) * (_RECORD_WORDS * WORD))


def _wait(member: Words, is_over: Callable[[], Value], pauses: ValueLike) -> Value:
    """Whoever makes `is_over` true then calls `_wake`. It gives whether spinning was in vain."""
    turns, has_slept = Variable(0), Variable(constant(0, BOOL))

    def sleep() -> None:
        member.update(_IS_ASLEEP, "xchg", 1)
        sleeps = Variable(~is_over())
        with when(~sleeps.value):  # a waker that has seen the flag will release the lock all the same
            sleeps.value = member.update(_IS_ASLEEP, "xchg", 0) == 0
        with when(sleeps.value):
            call_external("PyThread_acquire_lock", member[_LOCK], 1)
        turns.value, has_slept.value = constant(0), constant(1, BOOL)

    with repeat_while(lambda: ~is_over()):
        turns.value += 1
        branch(turns.value < pauses, pause, sleep)
    return has_slept.value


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
        call(team[_WORKER], index, team[_BRIEF], team[_PASS])
        member.update(_DONE, "xchg", ticket)
        _wake(_member(team, constant(0)))


@dataclass(frozen=True)
class Conductor(Piece):
    def emit(self, address: Value, brief_address: Value) -> None:
        team, brief = Words(address), Brief(brief_address)
        worker, threads, caller = brief.prologue.worker, brief.prologue.threads, constant(0)
        team[_WORKER], team[_BRIEF], team[_CALLERS_CORE] = worker, brief_address, current_core()
        for each in brief.passes():
            ticket = (team[TICKET] // _NEXT_TICKET + 1) * _NEXT_TICKET + threads
            ticket += select(each.later_team_passes == 0, _IS_LAST, 0) + each.is_long * _IS_LONG
            is_shared = each.threads > 1
            with when(is_shared):
                team[_PASS] = each.words.address
                team.update(TICKET, "xchg", ticket)
                _wake_followers(team, caller, threads)
            call(worker, caller, brief_address, each.words.address)
            with when(is_shared):
                _finish_pass(team, threads, ticket)


def _take_late_shares(team: Words, own: Value, ticket: Value) -> None:
    threads = ticket % _IS_LAST
    for turn in loop(own + 1, own + threads):
        index = select(turn < threads, turn, turn - threads)
        with when((index != 0) & (_member(team, index).read(_CLAIMED) < ticket)):
            _try_share(team, index, ticket)


def _finish_pass(team: Words, threads: Value, ticket: Value) -> None:
    _take_late_shares(team, constant(0), ticket)
    for index in loop(1, threads):
        member = _member(team, index)
        _wait(_member(team, constant(0)), lambda: member.read(_DONE) >= ticket, 4 * _PAUSES)  # noqa: B023


def serve(team: Words, index: Value, seen: Value, for_one_job: bool) -> None:
    """Emits a member's loop over the tickets after the one that it has `seen`."""
    last, ticket, vain, goes_on = Variable(seen), Variable(0), Variable(0), Variable(index > 0)

    def is_wanted() -> Value:
        ticket.value = team.read(TICKET)
        return (ticket.value != last.value) & (index < ticket.value % _IS_LAST)

    with repeat_while(lambda: goes_on.value):
        is_brief = (last.value & _IS_LAST != 0) & (vain.value >= _VAIN_WAITS) & (vain.value % _RETRIAL != 0)
        has_slept = _wait(_member(team, index), is_wanted, select(is_brief, _FEW_PAUSES, _PAUSES))
        vain.value = select(has_slept, vain.value + 1, 0)
        _wake_followers(team, index, ticket.value % _IS_LAST)
        leave_core(team.read(_CALLERS_CORE))
        _try_share(team, index, ticket.value)
        with when(
            ticket.value & _IS_LONG != 0
        ):  # Beside another library's spinning threads, several are late.
            _take_late_shares(team, index, ticket.value)
        last.value = ticket.value
        if for_one_job:
            goes_on.value = ticket.value & _IS_LAST == 0


@dataclass(frozen=True)
class MemberLoop(Piece):
    """The body of a thread, which has no Python state and never ends."""

    def emit(self, address: Value) -> None:
        member = Words(address)
        serve(Words(member[_TEAM]), member[_INDEX], constant(0), for_one_job=False)


def _python(name: str, *arguments: int) -> int:
    """Python's own threads and locks are the same on every system."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * len(arguments))
    return signature((name, ctypes.pythonapi))(*arguments)


def _lasting_words(count: int) -> ctypes.Array[ctypes.c_size_t]:
    """Zeros that are never freed, since threads may still read them while Python shuts down."""
    if not (address := _python("PyMem_RawCalloc", count + _APART, WORD)):
        raise MemoryError("there is no memory left for a team of threads")
    return (ctypes.c_size_t * count).from_address(address + -address % (_APART * WORD))


class Team:
    """The calling thread is member 0."""

    def __init__(self) -> None:
        self.words = _lasting_words((MOST_THREADS + 1) * _RECORD_WORDS)
        self.words[LAUNCH] = native.address(Conductor(PORTABLE))
        self.address, self.size = ctypes.addressof(self.words), 0
        self.grow(1)

    def grow(self, size: int) -> None:
        """Adds members exclusively, so that no job and no interrupt meets one that is half enrolled."""
        body = native.address(MemberLoop(PORTABLE))

        def add_members() -> None:
            for index in range(self.size, min(size, MOST_THREADS)):
                member = self._enrol(index)
                if index:
                    self.start(body, member)
                self.size = index + 1

        exclusively(add_members)

    def start(self, body: int, member: int) -> None:
        _python("PyThread_start_new_thread", body, member)

    def _enrol(self, index: int) -> int:
        """Gives the member's address."""
        if not (lock := _python("PyThread_allocate_lock")):
            raise MemoryError("there is no memory left for a thread")
        _python("PyThread_acquire_lock", lock, 0)
        start = (index + 1) * _RECORD_WORDS
        for word, value in ((_LOCK, lock), (_TEAM, self.address), (_INDEX, index)):
            self.words[start + word] = value
        return self.address + start * WORD
