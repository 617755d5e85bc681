"""The native side of a launch: cuts each pass into independent tasks, and has each thread take them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, choose, loop, pointer, repeat_while, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, ValueLike, constant, llvm_type, minimum, select
from numgemm.core.dtypes import INT64
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.machine.native import Piece, call, call_external, stack
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.runtime.job import BATCH, COLUMNS, ROWS, WORD, Frame, Job, Words, stack_words
from numgemm.cpu.runtime.processor_state import ieee_arithmetic
from numgemm.cpu.runtime.teams import LAUNCH

# What the threads of a pass are told.
_JOB, _NUMBERS, _ADDRESSES, _MEMORY, _COUNTERS = range(5)


def run_job(job: Job, addresses: Words, numbers: ValueLike, memory: Value, team: Value) -> Value:
    """Emits a launch, and gives whether it ran. With no `memory`, it allocates what it needs.

    Only a job for several threads needs a `team`.
    """
    size = select(memory == 0, job.memory_bytes, 0)
    allocated = choose(size != 0, lambda: call_external("malloc", size + LINE), lambda: constant(0))
    has_room = (size == 0) | (allocated != 0)
    with when(has_room, likely=True):
        brief, place = Words(stack(LINE)), Variable(job.words.address)
        brief[_NUMBERS], brief[_ADDRESSES] = numbers, addresses.address
        brief[_MEMORY] = memory | round_up(allocated, LINE)
        with repeat_while(lambda: place.value != 0):
            current = Job(place.value)
            _run_pass(current, brief, team)
            place.value = select(current.next_pass != 0, place.value + current.next_pass, 0)
        with when(allocated != 0):
            call_external("free", allocated)
    return has_room


def _run_pass(job: Job, brief: Words, team: Value) -> None:
    threads = job.threads
    counters = stack_words(threads * (LINE // WORD))
    for thread in loop(0, threads):
        counters[thread * (LINE // WORD)] = 0
    brief[_JOB], brief[_COUNTERS] = job.words.address, counters.address
    branch(
        threads > 1,
        lambda: call(Words(team)[LAUNCH], team, job.worker, brief.address, threads),
        lambda: call(job.worker, 0, brief.address),
    )


@dataclass(frozen=True)
class Worker(Piece):
    """A thread takes its own run of tasks, whose data it may still hold from the last call. Then it helps."""

    def emit(self, thread: Value, brief_address: Value) -> None:
        brief = Words(brief_address)
        job = Job(brief[_JOB])
        words = stack_words(job.slots + Frame.ADDRESSES)
        words[Frame.JOB], words[Frame.NUMBERS] = brief[_JOB], brief[_NUMBERS]
        words[Frame.SCRATCH] = brief[_MEMORY] + job.shared_bytes + thread * job.scratch_bytes
        frame = Frame(words.address)

        extents = {ROWS: job.task_rows, COLUMNS: job.task_columns, BATCH: job.task_items}
        counts = {axis: _count(job.size(axis), extent) for axis, extent in extents.items()}
        parts = _count(job.k, job.task_depth)
        total = Variable(counts[COLUMNS] * counts[ROWS] * counts[BATCH] * parts)
        for axis in loop(BATCH + 1, job.axes):
            total.value *= job.size(axis)

        def begin(item: ValueLike, part: Value) -> None:
            for slot in loop(0, job.slots):
                frame.addresses[slot] = Words(brief[_ADDRESSES])[slot] + job.stride(slot, BATCH) * item
            words[Frame.FIRST_K] = part * job.task_depth
            words[Frame.SHARED] = brief[_MEMORY] + part * job.part_bytes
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

        def share() -> None:
            # With a task each, nobody needs help.
            helps, private = total.value > job.threads, Words(stack(WORD))
            for turn in loop(thread, thread + select(helps, job.threads, 1)):
                owner, private[0] = turn % job.threads, 0
                counter = select(helps, brief[_COUNTERS] + owner * LINE, private.address)
                _each_task(counter, owner, job.threads, total.value, run)

        with ieee_arithmetic():
            with when(job.enter != 0):
                call(job.enter)
            branch((job.threads == 1) & (total.value == 1), run_whole, share)
            with when(job.leave != 0):
                call(job.leave)


def _count(size: Value, extent: Value) -> Value:
    return choose(size <= extent, lambda: constant(1), lambda: ceil_div(size, extent))


def _each_task(
    place: Value, owner: Value, threads: Value, total: Value, run: Callable[[Value, Value], None]
) -> None:
    """Run those of an owner's tasks that no other thread has taken. `run` is also told how many follow."""
    first, last = total * owner // threads, total * (owner + 1) // threads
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
        return task.value < last

    with repeat_while(has_next):
        run(task.value, last - task.value - 1)
