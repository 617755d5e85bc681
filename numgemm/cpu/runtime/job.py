"""How a program is written down for native code, and the frame through which pieces read it.

A job is a `Prologue` and one or more passes, which run in turn and may leave each other memory that all
threads share. A pass is a set of independent tasks of one kind, written as an array of int64 in five parts:

- the `Header`, which tells the scheduler how to cut the pass into tasks;
- the `Record` of that kind of task, which only its own pieces read;
- for each axis, its size and each slot's stride. Axis 0 is the columns, axis 1 the rows, and the batch
  follows, innermost first;
- each slot's `Binding`;
- a table of any length, for what its pieces need beyond the record.

A new kind of task is a piece that takes `(frame, items, row, rows, column, columns)`, and a record.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, dataclass_transform

from numgemm.codegen.control import Variable, load, loop, pointer, repeat_while, store, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, ValueLike, as_value, constant, llvm_type, minimum, select
from numgemm.core.arena import ALIGNMENT
from numgemm.core.dtypes import INT64, DType
from numgemm.core.problems import NUMBER_BYTES
from numgemm.core.script import Binding
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import Shape, Strides, round_up

WORD = 8
WHOLE = 2**62  # as an extent, all that there is
COLUMNS, ROWS, BATCH = 0, 1, 2

_LONG_SHARE_CYCLES = 50_000


Fields = TypeVar("Fields")


@dataclass_transform(kw_only_default=True, eq_default=False)
def record(cls: type[Fields]) -> type[Fields]:
    """Makes a subclass of `Record`."""
    return dataclass(slots=True, kw_only=True, eq=False)(cls)


@record
class Record:
    """Integers that a planner writes and pieces read.

    A subclass's fields follow those of its base, so a piece that knows only the base can read either.
    """

    @classmethod
    def of(cls, frame: Frame) -> Any:
        """The record of the running pass, from inside a piece. Reading an attribute loads that field."""
        return _Fields(cls, frame.job.words.address + HEADER_BYTES)


@record
class Header(Record):
    task: int  # the address of a piece
    threads: int = 1
    enter: int = 0  # a piece that each thread runs before its tasks
    leave: int = 0
    k: int = 0  # the length of the sums
    # The extent of one task.
    task_items: int = 1
    task_rows: int = WHOLE
    task_columns: int = WHOLE
    task_depth: int = WHOLE  # the tasks that have the same stretch of K are a part
    part_bytes: int = 0  # of shared memory, for each part
    shared_slot: int = -1  # the array whose place a part's shared memory takes
    shared_bytes: int = 0  # the threads' scratch follows them
    scratch_bytes: int = 0  # for each thread
    # `job_words` fills in the rest.
    numbers_offset: int = 0
    slots: int = 0
    axes: int = 0
    axes_offset: int = 0  # in bytes from the header
    next_pass: int = 0  # in bytes from the header, or 0 in the last pass
    is_long: int = 0  # whether a look at all the other threads costs next to nothing beside a share
    later_team_passes: int = 0  # of those that have several threads


@record
class Prologue(Record):
    memory_bytes: int  # The passes' shared memory and scratch come first, and then the arena.
    arena_bytes: int
    cycles: int  # roughly, on one thread
    threads: int  # of the passes that have more than one
    worker: int  # the address of a piece
    first_pass: int  # in bytes from here, or 0


@functools.cache
def _names(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


@functools.cache
def _getter(cls: type) -> Callable[[Record], Sequence[int]]:
    names = _names(cls)
    return operator.attrgetter(*names) if len(names) > 1 else dataclasses.astuple


def extended(base: Record, cls: type[Fields], **fields: int) -> Fields:
    """A copy of `base` as its subclass `cls`, with the `fields` that the subclass adds."""
    kind: type = type(base)
    return cls(**dict(zip(_names(kind), _getter(kind)(base), strict=True)), **fields)


HEADER_BYTES, PROLOGUE_BYTES = (len(_names(cls)) * WORD for cls in (Header, Prologue))

# Gives a job's `memory_bytes`, `arena_bytes` and `cycles`.
read_needs = struct.Struct("=3q").unpack_from


@dataclass(slots=True)
class Pass:
    header: Header
    record: Record
    shape: Shape
    strides: Sequence[Strides]
    table: Sequence[int] = ()


class Command(NamedTuple):
    """A problem once it is planned and its pieces are compiled."""

    implementation: str
    divide: Callable[[int], list[Pass]]  # for a number of threads
    cycles: int
    is_parallel: bool
    joins_a_team: bool = False  # It gains from threads that its job's other commands keep awake.


class BoundCommand(NamedTuple):
    command: Command
    bindings: Sequence[Binding]
    numbers_offset: int


def pass_words(each: Pass, bindings: Sequence[Binding], has_next: bool = False) -> list[int]:
    header, slots, rank = each.header, len(each.strides), len(each.shape)
    kind: type = type(each.record)
    body = [*_getter(kind)(each.record)]
    header.axes_offset = HEADER_BYTES + len(body) * WORD
    for axis in reversed([*zip(each.shape, *each.strides, strict=True)]):
        body += axis
    body += ([1] + [0] * slots) * (BATCH + 1 - rank)
    for binding in bindings[:slots]:
        body += binding
    body += each.table
    header.slots, header.axes = slots, max(rank, BATCH + 1)
    header.next_pass = HEADER_BYTES + len(body) * WORD if has_next else 0
    return [*_getter(Header)(header), *body]


def job_words(commands: Sequence[BoundCommand], arena_bytes: int, threads: int, worker: int) -> list[int]:
    distinct = {id(x.command): x.command for x in commands}
    has_team = any([x.is_parallel for x in distinct.values()])
    divided = {
        key: x.divide(threads if x.is_parallel or (has_team and x.joins_a_team) else 1)
        for key, x in distinct.items()
    }
    passes = [(each, x) for x in commands for each in divided[id(x.command)]]
    team_passes = sum([each.header.threads > 1 for each, _ in passes])
    words: list[int] = []
    working_bytes, threads = 0, threads if team_passes else 1
    for index, (each, bound) in enumerate(passes, 1):
        header = each.header
        team_passes -= header.threads > 1
        header.numbers_offset, header.later_team_passes = bound.numbers_offset, team_passes
        header.is_long = header.threads > 2 and bound.command.cycles > _LONG_SHARE_CYCLES * threads
        working_bytes = greatest(working_bytes, header.shared_bytes + header.scratch_bytes * header.threads)
        words += pass_words(each, bound.bindings, index < len(passes))
    memory_bytes = round_up(working_bytes, ALIGNMENT) + arena_bytes
    cycles = least(sum([x.command.cycles for x in commands]), WHOLE)
    return [memory_bytes, arena_bytes, cycles, threads, worker, PROLOGUE_BYTES * bool(passes), *words]


class Words:
    """An array of int64 at a run-time address."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def __getitem__(self, index: ValueLike) -> Value:
        return load(self.address + index * WORD, INT64)

    def __setitem__(self, index: ValueLike, value: ValueLike) -> None:
        store(self.address + index * WORD, as_value(value))

    # The rest are for words that other threads touch meanwhile.

    def _pointer(self, index: ValueLike) -> Any:
        return pointer(self.address + index * WORD, llvm_type(INT64))

    def read(self, index: ValueLike) -> Value:
        return Value(builder().load_atomic(self._pointer(index), "seq_cst", WORD), INT64)

    def publish(self, index: ValueLike, value: ValueLike) -> None:
        """Whoever reads it also sees all that this thread wrote before."""
        builder().store_atomic(as_value(value).ir, self._pointer(index), "release", WORD)

    def update(self, index: ValueLike, op: str, value: ValueLike) -> Value:
        """One of LLVM's atomic operations. It gives the old word."""
        return Value(builder().atomic_rmw(op, self._pointer(index), as_value(value).ir, "seq_cst"), INT64)


def stack_words(count: Value) -> Words:
    memory = builder().alloca(count.ir.type, count.ir)
    return Words(count.like(builder().ptrtoint(memory, count.ir.type)))


class _Fields:
    def __init__(self, cls: type, address: Value) -> None:
        self._names, self.words = _names(cls), Words(address)

    def __getattr__(self, field: str) -> Value:
        return self.words[self._names.index(field)]

    def set(self, field: str, value: ValueLike) -> None:
        self.words[self._names.index(field)] = value


class Job(_Fields):
    """A pass of a job, from inside a piece. Reading an attribute loads that field of the header."""

    def __init__(self, address: Value) -> None:
        super().__init__(Header, address)

    def axis(self, axis: ValueLike) -> Words:
        return Words(self.words.address + self.axes_offset + (self.slots + 1) * WORD * axis)

    def size(self, axis: ValueLike) -> Value:
        return self.axis(axis)[0]

    def stride(self, slot: ValueLike, axis: ValueLike) -> Value:
        return self.axis(axis)[slot + 1]

    def address(self, slot: ValueLike, arrays: Words) -> Value:
        """The address of a slot's first element, given the addresses of a run's arrays."""
        bindings = self.axis(self.axes)
        return arrays[bindings[2 * slot]] + bindings[2 * slot + 1]

    @property
    def table(self) -> Words:
        return Words(self.axis(self.axes).address + self.slots * (2 * WORD))


def prologue_of(job: Value) -> Any:
    """A job's prologue, as a piece sees it: reading an attribute loads that field."""
    return _Fields(Prologue, job)


class Brief(Words):
    """What every thread of one run is told."""

    JOB, NUMBERS, ARRAYS, MEMORY, STOP, COUNTERS = range(6)

    @property
    def prologue(self) -> Any:
        return prologue_of(self[self.JOB])

    def passes(self) -> Iterator[Job]:
        """A run-time loop. Borrowed threads wait for the last pass, so a run that is stopped visits all."""
        place = Variable(select(self.prologue.first_pass != 0, self[self.JOB] + self.prologue.first_pass, 0))
        with repeat_while(lambda: place.value != 0):
            yield (current := Job(place.value))
            place.value = select(current.next_pass != 0, place.value + current.next_pass, 0)


class Frame:
    """One thread's state, which every piece takes first."""

    JOB, NUMBERS, SCRATCH, SHARED, FIRST_K, HAS_SEQUEL, STRIP_ROW, STOP, ARRAYS, LOOKAHEAD = range(10)
    ADDRESSES = LOOKAHEAD + 5

    def __init__(self, address: Value) -> None:
        self.address = address
        self.words = Words(address)
        self.job = Job(self.words[self.JOB])
        # The address of each slot's first element in the current item of the batch.
        self.addresses = Words(address + self.ADDRESSES * WORD)

    @property
    def scratch(self) -> Value:
        return self.words[self.SCRATCH]

    @property
    def shared(self) -> Value:
        """The shared memory of the task's part."""
        return self.words[self.SHARED]

    @property
    def first_k(self) -> Value:
        return self.words[self.FIRST_K]

    @property
    def has_sequel(self) -> Value:
        """Whether the next task is in the same run, and so likely to fall to this thread."""
        return self.words[self.HAS_SEQUEL] != 0

    @property
    def is_stopped(self) -> Value:
        """Whether Ctrl-C or a fault has ended the run, whose results then do not matter."""
        return Words(self.words[self.STOP]).read(0) != 0

    def stop(self) -> None:
        Words(self.words[self.STOP]).publish(0, 1)

    def return_if_stopped(self) -> None:
        """A task does this in every loop that a large problem could keep busy for long."""
        with when(self.is_stopped, likely=False):
            builder().ret(constant(0).ir)

    def blocks(self, start: ValueLike, stop: Value, size: ValueLike) -> Iterator[tuple[Value, Value]]:
        """Loops over the start and length of each block, and returns from the task if the run is stopped."""
        for first in loop(start, stop, size):
            self.return_if_stopped()
            yield first, minimum(stop - first, size)

    def number(self, slot: int, dtype: DType) -> Value:
        return load(self.words[self.NUMBERS] + slot * NUMBER_BYTES, dtype)

    def origin(self, slot: ValueLike) -> Value:
        """The address of a slot's first element in the whole batch."""
        return self.job.address(slot, Words(self.words[self.ARRAYS]))

    def element(self, slot: ValueLike, row: ValueLike, column: ValueLike) -> Value:
        job = self.job
        return self.addresses[slot] + job.stride(slot, ROWS) * row + job.stride(slot, COLUMNS) * column

    def advance(self, axis: ValueLike, by: ValueLike) -> None:
        for slot in loop(0, self.job.slots):
            self.addresses[slot] = self.addresses[slot] + self.job.stride(slot, axis) * by

    def items(self, count: Value) -> Iterator[Value]:
        """A run-time loop that moves the addresses along the innermost batch axis."""
        for item in loop(0, count):
            self.return_if_stopped()
            yield item
            self.advance(BATCH, 1)
