"""The native side of a launch: cuts a job into independent tasks, and has each thread take them."""

from __future__ import annotations

from dataclasses import dataclass

from numgemm.codegen.control import Variable, branch, load, loop, pointer, repeat_while, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, llvm_type, minimum, select
from numgemm.cpu.job import BATCH, COLUMNS, ROWS, WORD, Frame, Job, Words
from numgemm.cpu.native import Piece, call, stack
from numgemm.cpu.vectors import ceiling
from numgemm.dtypes import INT64

# What the threads of a launch share. The counter has a cache line to itself.
_JOB, _NUMBERS, _ADDRESSES, _SCRATCH, _THREADS, _NEXT_TASK = 0, 1, 2, 3, 4, 8


def _words(count: Value) -> Words:
    return Words(Value(builder().ptrtoint(builder().alloca(count.ir.type, count.ir), count.ir.type), INT64))


@dataclass(frozen=True)
class Entry(Piece):
    """Runs a job on the arrays in a Python tuple, or on a table of their addresses."""

    from_tuple: bool

    def emit(
        self, job: Value, arrays: Value, numbers: Value, scratch: Value, threads: Value, parallel_for: Value
    ) -> None:
        header = Job(job)
        if self.from_tuple:  # `array.ctypes.data` would cost a microsecond for each
            items, addresses = Words(arrays + tuple.__basicsize__), _words(header.slots)
            for slot in loop(0, header.slots):
                addresses[slot] = load(items[slot] + object.__basicsize__, INT64)
            arrays = addresses.address
        shared = Words(stack(16 * WORD))
        for index, value in enumerate((job, numbers, arrays, scratch, threads)):
            shared[index] = value
        shared[_NEXT_TASK] = threads
        # Numba's pools run a ufunc loop. This one has an element for each thread, at the address of its index.
        start, count, step = (Words(stack(WORD)) for _ in range(3))
        start[0], count[0], step[0] = 0, threads, 1
        ufunc = (start.address, count.address, step.address, shared.address)
        branch(
            threads > 1,
            lambda: call(parallel_for, header.worker, *ufunc, 0, 1, threads),
            lambda: call(header.worker, *ufunc),
        )


@dataclass(frozen=True)
class Worker(Piece):
    """A thread starts with the task of its own index, whose data it may still hold from the last call."""

    def emit(self, start: Value, count: Value, step: Value, shared_address: Value) -> None:
        shared, first = Words(shared_address), Words(start)[0]
        job, last = Job(shared[_JOB]), first + Words(count)[0] - 1
        words = _words(job.slots + Frame.ADDRESSES)
        words[Frame.JOB], words[Frame.NUMBERS] = shared[_JOB], shared[_NUMBERS]
        words[Frame.SCRATCH] = shared[_SCRATCH] + first * job.scratch_bytes
        frame = Frame(words.address)

        extents = {COLUMNS: job.task_columns, ROWS: job.task_rows, BATCH: job.task_items}
        counts = {axis: ceiling(job.size(axis), extent) for axis, extent in extents.items()}
        total = Variable(counts[COLUMNS] * counts[ROWS] * counts[BATCH])
        for axis in loop(BATCH + 1, job.axes):
            total.value *= job.size(axis)

        with when(job.enter != 0):
            call(job.enter)
        task, taken = Variable(first), Variable(first)
        with repeat_while(lambda: task.value < total.value):
            # The tasks of a symmetric product grow toward the right, and the largest should go first.
            rest = Variable(select(job.symmetric != 0, total.value - 1 - task.value, task.value))
            spans = {}
            for axis, extent in extents.items():
                corner = rest.value % counts[axis] * extent
                spans[axis] = corner, minimum(job.size(axis) - corner, extent)
                rest.value //= counts[axis]
            for slot in loop(0, job.slots):
                offset = job.stride(slot, BATCH) * spans[BATCH][0]
                frame.addresses[slot] = Words(shared[_ADDRESSES])[slot] + offset
            for axis in loop(BATCH + 1, job.axes):
                frame.advance(axis, rest.value % job.size(axis))
                rest.value //= job.size(axis)
            call(job.task, frame.address, spans[BATCH][1], *spans[ROWS], *spans[COLUMNS])
            taken.value += 1
            task.value = taken.value
            with when((taken.value > last) & (shared[_THREADS] > 1)):
                counter = pointer(shared_address + _NEXT_TASK * WORD, llvm_type(INT64))
                task.value = Value(builder().atomic_rmw("add", counter, constant(1).ir, "monotonic"), INT64)
        with when(job.leave != 0):
            call(job.leave)
