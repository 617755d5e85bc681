"""How a problem is written down for native code, and the frame through which pieces read it.

A job is one or more passes, which run in turn and may leave each other memory that all threads share.
A pass is an array of int64: a `Header`, then one record for each axis, which holds its size and each
slot's stride. Axis 0 is the columns, axis 1 the rows, and the batch follows, innermost first.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numgemm.codegen.control import load, loop, pointer, store
from numgemm.codegen.target import builder
from numgemm.codegen.values import Operand, Value, as_value, llvm_type
from numgemm.core.dtypes import INT64, DType
from numgemm.core.problems import NUMBER_BYTES, A, B
from numgemm.core.strides import Shape, Strides

WORD = 8
WHOLE = 2**62  # as an extent, all that there is
COLUMNS, ROWS, BATCH = 0, 1, 2


class Header(NamedTuple):
    """Addresses of pieces, and the sizes that steer them. Depths count elements along K."""

    threads: int = 1
    worker: int = 0
    task: int = 0
    epilogue: int = 0  # 0 if sums go straight to the result
    enter: int = 0  # run by each thread before its tasks
    leave: int = 0
    slots: int = 0
    axes: int = 0
    next_pass: int = 0  # the bytes from here to it, or 0
    # The extent of one task.
    task_items: int = 1
    task_rows: int = WHOLE
    task_columns: int = WHOLE
    task_depth: int = WHOLE  # the tasks that have the same stretch of K are a part
    part_bytes: int = 0  # of shared memory, for each part
    shared_slot: int = -1  # the array whose place a part's shared memory takes
    shared_bytes: int = 0  # the threads' scratch follows them
    scratch_bytes: int = 0  # for each thread
    memory_bytes: int = 0  # of both kinds, for the whole job
    streams: int = 0  # whether the arrays are too large to stay in the caches
    # The rest is for products.
    fetches_stack: int = 0  # whether a stack of tiny matrices is asked for ahead
    k: int = 0
    a_slot: int = A
    b_slot: int = B
    group_size: int = WHOLE
    symmetric: int = 0
    sum_bytes: int = 0
    parts: int = 0  # whose sums are gathered
    kc: int = 0  # the most that a block of b has
    nc: int = 0
    spreads_k: int = 0  # whether a block takes rows of b that are evenly spread over its part
    mr: int = 0
    nr: int = 0
    row_unit: int = 1  # the tables of strips have an entry for each multiple of this
    depth_unit: int = 1  # staged operands are padded to a multiple of this
    prefetch_depth: int = 1  # what a strip covers between two moves of the lookahead
    lookahead_rows: int = 0  # the last rows of a task, during which the next block of b is fetched
    lookahead_bytes: int = 0  # the most that one move covers
    rows_ahead: int = 0  # how far down a plain b that is read in place is fetched
    stream_ahead: int = 0  # how many bytes along each long run of b
    fetches_sums: int = 0  # whether a tile asks for the lines of the next one's sums
    fetches_result: int = 0  # whether its rows are one run, and too many for a core's own caches
    a_in_place: int = 0
    a_rows: int = 0  # staged at once
    a_pitch: int = 0
    stage_a: int = 0
    decode_a: int = 0
    b_is_packed: int = 0
    b_depth_unit: int = 1  # blocks of b that are read in place are multiples of these
    b_column_unit: int = 1
    staged_column_bytes: int = 0
    stage_b: int = 0
    decode_b: int = 0
    a_offset: int = 0  # in the scratch, which starts with b
    sums_offset: int = 0
    sums_pitch: int = 0
    staged_strips: int = 0  # the address of a table of pieces
    direct_strips: int = 0  # the same for a b that is read in place, or 0


_HEADER = struct.Struct(f"={len(Header._fields)}q")
HEADER_BYTES = _HEADER.size


class Pass(NamedTuple):
    header: Header
    shape: Shape
    strides: Sequence[Strides]


def write_header(header: Header) -> bytes:
    return _HEADER.pack(*header)


def memory_bytes(passes: Sequence[Pass]) -> int:
    return max(header.shared_bytes + header.scratch_bytes * header.threads for header, _, _ in passes)


def write_job(passes: Sequence[Pass]) -> bytes:
    job, memory = b"", memory_bytes(passes)
    for header, shape, strides in reversed(passes):
        records = list(zip(shape, *strides, strict=True))[::-1]
        records += [(1,) + (0,) * len(strides)] * (BATCH + 1 - len(shape))
        words = [word for record in records for word in record]
        header = header._replace(
            slots=len(strides),
            axes=len(records),
            next_pass=HEADER_BYTES + len(words) * WORD if job else 0,
            memory_bytes=memory,
        )
        job = write_header(header) + struct.pack(f"={len(words)}q", *words) + job
    return job


class Words:
    """An array of int64 at a run-time address."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def __getitem__(self, index: Operand) -> Value:
        return load(self.address + index * WORD, INT64)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        store(self.address + index * WORD, as_value(value))

    # The rest are for words that other threads touch meanwhile.

    def _pointer(self, index: Operand) -> Any:
        return pointer(self.address + index * WORD, llvm_type(INT64))

    def read(self, index: Operand) -> Value:
        return Value(builder().load_atomic(self._pointer(index), "seq_cst", WORD), INT64)

    def publish(self, index: Operand, value: Operand) -> None:
        """Whoever reads it also sees all that this thread wrote before."""
        builder().store_atomic(as_value(value).ir, self._pointer(index), "release", WORD)

    def update(self, index: Operand, op: str, value: Operand) -> Value:
        """One of LLVM's atomic operations. It gives the old word."""
        return Value(builder().atomic_rmw(op, self._pointer(index), as_value(value).ir, "seq_cst"), INT64)


def stack_words(count: Value) -> Words:
    memory = builder().alloca(count.ir.type, count.ir)
    return Words(count.like(builder().ptrtoint(memory, count.ir.type)))


class Job:
    """A pass of a job, from inside a piece. Reading an attribute loads that field of the header."""

    def __init__(self, address: Value) -> None:
        self.words = Words(address)

    def __getattr__(self, field: str) -> Value:
        return self.words[Header._fields.index(field)]

    def _record(self, axis: Operand) -> Words:
        return Words(self.words.address + HEADER_BYTES + (self.slots + 1) * WORD * axis)

    def size(self, axis: Operand) -> Value:
        return self._record(axis)[0]

    def stride(self, slot: Operand, axis: Operand) -> Value:
        return self._record(axis)[slot + 1]


class Frame:
    """One thread's state, which every piece takes first."""

    JOB, NUMBERS, SCRATCH, SHARED, FIRST_K, HAS_SEQUEL, LOOKAHEAD, ADDRESSES = 0, 1, 2, 3, 4, 5, 6, 11

    def __init__(self, address: Value) -> None:
        self.address = address
        self.words = Words(address)
        self.job = Job(self.words[self.JOB])
        # Of each slot's first element in the current item of the batch.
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

    def number(self, slot: int, dtype: DType) -> Value:
        return load(self.words[self.NUMBERS] + slot * NUMBER_BYTES, dtype)

    def element(self, slot: Operand, row: Operand, column: Operand) -> Value:
        job = self.job
        return self.addresses[slot] + job.stride(slot, ROWS) * row + job.stride(slot, COLUMNS) * column

    def advance(self, axis: Operand, by: Operand) -> None:
        for slot in loop(0, self.job.slots):
            self.addresses[slot] = self.addresses[slot] + self.job.stride(slot, axis) * by

    def items(self, count: Value) -> Iterator[Value]:
        """A run-time loop that moves the addresses along the innermost batch axis."""
        for item in loop(0, count):
            yield item
            self.advance(BATCH, 1)
