"""The native side of a launch: cuts a job into independent tasks, and has each thread take them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, choose, loop, pointer, repeat_while, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Operand, Value, constant, llvm_type, minimum, select
from numgemm.cpu.job import BATCH, COLUMNS, ROWS, WORD, Frame, Job, Words, stack_words
from numgemm.cpu.native import Piece, call, call_external, stack
from numgemm.cpu.vectors import LINE
from numgemm.dtypes import INT64
from numgemm.strides import ceil_div, round_up

# What the threads of a launch share.
_JOB, _NUMBERS, _ADDRESSES, _SCRATCH, _COUNTERS = range(5)


def run_job(job: Job, addresses: Words, numbers: Operand, scratch: Value) -> Value:
    """Emits a launch, and gives whether it ran. With no `scratch`, it allocates what it needs."""
    threads, size = job.threads, select(scratch == 0, job.scratch_bytes * job.threads, 0)
    memory = choose(size != 0, lambda: call_external("malloc", size + LINE), lambda: constant(0))
    has_room = (size == 0) | (memory != 0)
    with when(has_room, likely=True):
        shared, counters = Words(stack(LINE)), stack_words(threads * (LINE // WORD))
        for thread in loop(0, threads):
            counters[thread * (LINE // WORD)] = 0
        scratch = scratch | round_up(memory, LINE)
        for index, value in enumerate(
            (job.words.address, numbers, addresses.address, scratch, counters.address)
        ):
            shared[index] = value
        # Numba's pools run a ufunc loop. This one has an element for each thread, whose address is its index.
        start, count, step = (Words(stack(WORD)) for _ in range(3))
        start[0], count[0], step[0] = 0, threads, 1
        ufunc = (start.address, count.address, step.address, shared.address)
        branch(
            threads > 1,
            lambda: call(job.parallel_for, job.worker, *ufunc, 0, 1, threads),
            lambda: call(job.worker, *ufunc),
        )
        with when(memory != 0):
            call_external("free", memory)
    return has_room


@dataclass(frozen=True)
class Worker(Piece):
    """A thread takes its own run of tasks, whose data it may still hold from the last call. Then it helps."""

    def emit(self, start: Value, count: Value, step: Value, shared_address: Value) -> None:
        shared, thread = Words(shared_address), Words(start)[0]
        job = Job(shared[_JOB])
        words = stack_words(job.slots + Frame.ADDRESSES)
        words[Frame.JOB], words[Frame.NUMBERS] = shared[_JOB], shared[_NUMBERS]
        words[Frame.SCRATCH] = shared[_SCRATCH] + thread * job.scratch_bytes
        frame = Frame(words.address)

        extents = {ROWS: job.task_rows, COLUMNS: job.task_columns, BATCH: job.task_items}
        counts = {axis: _count(job.size(axis), extent) for axis, extent in extents.items()}
        total = Variable(counts[COLUMNS] * counts[ROWS] * counts[BATCH])
        for axis in loop(BATCH + 1, job.axes):
            total.value *= job.size(axis)

        def run(task: Value) -> None:
            rest, spans = Variable(task), {}
            for axis in (COLUMNS, ROWS, BATCH):
                corner = rest.value % counts[axis] * extents[axis]
                spans[axis] = corner, minimum(job.size(axis) - corner, extents[axis])
                rest.value //= counts[axis]
            for slot in loop(0, job.slots):
                frame.addresses[slot] = (
                    Words(shared[_ADDRESSES])[slot] + job.stride(slot, BATCH) * spans[BATCH][0]
                )
            for outer in loop(BATCH + 1, job.axes):
                frame.advance(outer, rest.value % job.size(outer))
                rest.value //= job.size(outer)
            call(job.task, frame.address, spans[BATCH][1], *spans[ROWS], *spans[COLUMNS])

        def run_whole() -> None:  # spares a small product a dozen divisions
            for slot in loop(0, job.slots):
                frame.addresses[slot] = Words(shared[_ADDRESSES])[slot]
            call(job.task, frame.address, job.size(BATCH), 0, job.size(ROWS), 0, job.size(COLUMNS))

        def share() -> None:
            # A pool may hand one thread several elements of the loop. With a task each, nobody needs help.
            owners = select(total.value > job.threads, job.threads, Words(count)[0])
            for turn in loop(thread, thread + owners):
                _each_task(shared[_COUNTERS], turn % job.threads, job.threads, total.value, run)

        with when(job.enter != 0):
            call(job.enter)
        branch((job.threads == 1) & (total.value == 1), run_whole, share)
        with when(job.leave != 0):
            call(job.leave)


def _count(size: Value, extent: Value) -> Value:
    return choose(size <= extent, lambda: constant(1), lambda: ceil_div(size, extent))


def _each_task(
    counters: Value, owner: Value, threads: Value, total: Value, run: Callable[[Value], None]
) -> None:
    """Run those of an owner's tasks that no other thread has taken."""
    first, last = total * owner // threads, total * (owner + 1) // threads
    counter, task = pointer(counters + owner * LINE, llvm_type(INT64)), Variable(first)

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
        run(task.value)
