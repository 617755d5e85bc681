"""The native side of a run: cuts each pass into independent tasks, and has each thread take them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, choose, loop, pointer, repeat_while, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, ValueLike, constant, llvm_type, minimum, select
from numgemm.core.dtypes import INT64
from numgemm.core.script import ARENA
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.machine.native import Piece, call, call_external, stack
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.runtime.job import (
    BATCH,
    COLUMNS,
    ROWS,
    WORD,
    Brief,
    Frame,
    Job,
    Words,
    prologue_of,
    stack_words,
)
from numgemm.cpu.runtime.processor_state import ieee_arithmetic
from numgemm.cpu.runtime.teams import LAUNCH

_OWN_STOP = Brief.COUNTERS + 1  # a word of the brief, for a run that only a fault can stop


def run_job(job: Value, addresses: Words, numbers: Value, memory: Value, team: Value, stop: Value) -> Value:
    """Emits a run, and gives whether there was memory for it. The last three arguments may be 0.

    The arrays' `addresses` start at word 1, and word 0 gets the arena's. With no `memory` the run allocates
    its own, and with no `team` the calling thread takes every share. It ends once the word at `stop` is set.
    """
    prologue = prologue_of(job)
    size = select(memory == 0, prologue.memory_bytes, 0)
    allocated = choose(size != 0, lambda: call_external("malloc", size + LINE), lambda: constant(0))
    has_room = (size == 0) | (allocated != 0)
    with when(has_room, likely=True):
        brief, start = Brief(stack(2 * LINE)), memory | round_up(allocated, LINE)
        addresses[0] = start + prologue.memory_bytes - prologue.arena_bytes
        brief[_OWN_STOP], brief[Brief.STOP] = 0, select(stop == 0, brief.address + _OWN_STOP * WORD, stop)
        brief[Brief.JOB], brief[Brief.NUMBERS], brief[Brief.MEMORY] = job, numbers, start
        brief[Brief.ARRAYS] = addresses.address - ARENA * WORD

        def alone() -> None:
            for each in brief.passes():
                for share in loop(0, each.threads):
                    call(prologue.worker, share, brief.address, each.words.address)

        def on_the_team() -> None:
            counters = stack_words(2 * prologue.threads * (LINE // WORD))
            for line in loop(0, 2 * prologue.threads):
                counters[line * (LINE // WORD)] = 0
            brief[Brief.COUNTERS] = counters.address
            call(Words(team)[LAUNCH], team, brief.address)

        brief[Brief.COUNTERS] = 0
        branch((team == 0) | (prologue.threads == 1), alone, on_the_team)
        with when(allocated != 0):
            call_external("free", allocated)
    return has_room


@dataclass(frozen=True)
class Worker(Piece):
    """A thread takes its own run of tasks, whose data it may still hold from the last call. Then it helps."""

    def emit(self, thread: Value, brief_address: Value, pass_address: Value) -> None:
        brief, job = Brief(brief_address), Job(pass_address)
        words, memory = stack_words(job.slots + Frame.ADDRESSES), brief[Brief.MEMORY]
        words[Frame.JOB], words[Frame.STOP], words[Frame.ARRAYS] = (
            pass_address,
            brief[Brief.STOP],
            brief[Brief.ARRAYS],
        )
        words[Frame.NUMBERS] = brief[Brief.NUMBERS] + job.numbers_offset
        words[Frame.SCRATCH] = memory + job.shared_bytes + thread * job.scratch_bytes
        frame = Frame(words.address)

        extents = {ROWS: job.task_rows, COLUMNS: job.task_columns, BATCH: job.task_items}
        counts = {axis: _count(job.size(axis), extent) for axis, extent in extents.items()}
        parts = _count(job.k, job.task_depth)
        total = Variable(counts[COLUMNS] * counts[ROWS] * counts[BATCH] * parts)
        for axis in loop(BATCH + 1, job.axes):
            total.value *= job.size(axis)

        def begin(item: ValueLike, part: Value) -> None:
            for slot in loop(0, job.slots):
                frame.addresses[slot] = frame.origin(slot) + job.stride(slot, BATCH) * item
            words[Frame.FIRST_K] = part * job.task_depth
            words[Frame.SHARED] = memory + part * job.part_bytes
            with when(job.shared_slot >= 0):
                frame.addresses[job.shared_slot] = frame.shared + job.stride(job.shared_slot, BATCH) * item

        def run(task: Value, following: Value) -> None:
            words[Frame.HAS_SEQUEL] = following
            rest, spans = Variable(task), {}
            for axis in (COLUMNS, ROWS, BATCH):
                corner = rest.value % counts[axis] * extents[axis]
                spans[axis] = corner, minimum(job.size(axis) - corner, extents[axis])
                rest.value //= counts[axis]
            begin(spans[BATCH][0], select(parts > 1, rest.value, 0))  # only a lone matrix has parts
            for outer in loop(BATCH + 1, job.axes):
                frame.advance(outer, rest.value % job.size(outer))
                rest.value //= job.size(outer)
            call(job.task, frame.address, spans[BATCH][1], *spans[ROWS], *spans[COLUMNS])

        def run_whole() -> None:  # spares a small product a dozen divisions
            words[Frame.HAS_SEQUEL] = 0
            begin(0, constant(0))
            call(job.task, frame.address, job.size(BATCH), 0, job.size(ROWS), 0, job.size(COLUMNS))

        def counter_of(owner: Value, turn: Value) -> Value:
            return brief[Brief.COUNTERS] + (2 * owner + turn % 2) * LINE

        def share() -> None:
            in_a_team, private = (job.threads > 1) & (brief[Brief.COUNTERS] != 0), Words(stack(WORD))
            with when(in_a_team):  # Passes take turns at two counters, so each thread can clear its next.
                Words(counter_of(thread, job.later_team_passes + 1))[0] = 0
            helps = in_a_team & (total.value > job.threads)  # With a task each, nobody needs help.
            for turn in loop(thread, thread + select(helps, job.threads, 1)):
                owner, private[0] = turn % job.threads, 0
                counter = select(helps, counter_of(owner, job.later_team_passes), private.address)
                _each_task(frame, counter, owner, total.value, run)

        with ieee_arithmetic():
            with when(job.enter != 0):
                call(job.enter)
            branch((job.threads == 1) & (total.value == 1) & ~frame.is_stopped, run_whole, share)
            with when(job.leave != 0):
                call(job.leave)


def _count(size: Value, extent: Value) -> Value:
    return choose(size <= extent, lambda: constant(1), lambda: ceil_div(size, extent))


def _each_task(
    frame: Frame, place: Value, owner: Value, total: Value, run: Callable[[Value, Value], None]
) -> None:
    """Run those of an owner's tasks that no other thread has taken. `run` is also told how many follow."""
    first, last = (total * share // frame.job.threads for share in (owner, owner + 1))
    counter, task = pointer(place, llvm_type(INT64)), Variable(first)

    def take() -> Value:
        taken = Value(builder().load_atomic(counter, "monotonic", WORD), INT64)
        return choose(
            first + taken < last,
            lambda: taken.like(builder().atomic_rmw("add", counter, constant(1).ir, "monotonic")),
            lambda: taken,
        )

    def has_next() -> Value:
        task.value = first + take()
        return (task.value < last) & ~frame.is_stopped

    with repeat_while(has_next):
        run(task.value, last - task.value - 1)
