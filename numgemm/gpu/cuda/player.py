"""The native entry that starts a table of commands: it patches their blocks, and calls the driver by address.

A table never changes, so threads and streams may share it. Its words are a `Header`, a `Condition` for each
array whose alignment matters, and the commands. Each of those is an `Entry`, the words that its block starts
with, its `Fill`s, and the `MapArguments` of its tensor maps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from numgemm.codegen.control import Variable, branch, choose, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant
from numgemm.core.dtypes import BOOL, INT32, INT64
from numgemm.core.script import ARENA
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call_external, stack
from numgemm.cpu.runtime.entry import builtin, content, length, tuple_items
from numgemm.cpu.runtime.job import Words, stack_words
from numgemm.gpu.common.kernel import WORD
from numgemm.gpu.common.runs import VECTOR_BYTES

MISALIGNED = -1  # as a status: a condition failed, and nothing was started
BLOCK_ALIGNMENT = 128  # which the tensor maps at its start need

ADDRESS, NUMBER = 0, 1  # as the kind of a fill

Record = TypeVar("Record", bound=tuple[Any, ...])


class Driver(NamedTuple):
    """The addresses of its functions, and what the bindings say of a `CUlaunchConfig`."""

    cuCtxGetCurrent: Any
    cuCtxPushCurrent: Any
    cuCtxPopCurrent: Any
    cuLaunchKernelEx: Any
    cuTensorMapEncodeTiled: Any
    cuStreamIsCapturing: Any
    cuGraphExecKernelNodeSetParams: Any
    cuGraphLaunch: Any
    configuration_bytes: Any
    groups_at: Any
    stream_at: Any


class Header(NamedTuple):
    arena_bytes: Any
    commands: Any
    block_bytes: Any  # enough for any command
    conditions: Any
    driver: Any  # the address of a `Driver`
    context: Any


class Condition(NamedTuple):
    array: Any
    remainder: Any  # of its address, divided by `VECTOR_BYTES`


class Entry(NamedTuple):
    size: Any  # of the whole command, in bytes
    function: Any
    groups: Any
    configuration: Any  # the address of a `CUlaunchConfig` that lacks only the groups and the stream
    block_bytes: Any
    words: Any
    fills: Any


class Fill(NamedTuple):
    """What a run writes into a command: an array's address plus `offset`, or the number at `offset`."""

    at: Any
    kind: Any  # `ADDRESS`, `NUMBER`, or for a tensor map how far into the command its `MapArguments` are
    array: Any
    offset: Any


class MapArguments(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`. The box and the steps are three 32-bit integers each."""

    element: Any
    width: Any
    height: Any
    depth: Any
    line_stride: Any
    matrix_stride: Any
    box_sides: Any
    box_depth: Any
    steps: Any
    last_step: Any
    interleave: Any
    swizzle: Any
    promotion: Any
    filling: Any


class GraphState(NamedTuple):
    """The start of a graph's writable words. For each command, a `Node` and its fills' last values follow."""

    is_patched: Any  # 0 until each node has been given its block
    executable: Any
    block: Any  # where the nodes' parameters point
    table: Any  # a copy of the one that the nodes were last patched from
    groups_at: Any  # in a node's parameters
    arena: Any  # the graph's own arena, which never moves
    arena_bytes: Any


class Node(NamedTuple):
    handle: Any
    parameters: Any  # the address of a `CUDA_KERNEL_NODE_PARAMS`


def size_of(kind: Any) -> int:
    return len(kind._fields) * WORD


def _read(kind: Callable[..., Record], address: Value) -> Record:
    return kind(*[Words(address)[index] for index in range(size_of(kind) // WORD)])


class _Command:
    def __init__(self, address: Value) -> None:
        self.address, self.entry, self.words = address, _read(Entry, address), address + size_of(Entry)

    def fill(self, index: Value) -> Fill:
        return _read(Fill, self.words + self.entry.words * WORD + index * size_of(Fill))


class _Run:
    """Emits the work of one call. Once the driver has failed, it is asked for nothing more."""

    def __init__(self, table: Value, stream: Value, addresses: Words, numbers: Value) -> None:
        self._header, self._addresses, self._numbers = _read(Header, table), addresses, numbers
        self._table, self._driver, self._stream = table, _read(Driver, self._header.driver), stream
        self._conditions, self.status = table + size_of(Header), Variable(0)

    def _call(self, function: Value, *arguments: ValueLike) -> None:
        with when(self.status.value == 0):
            self.status.value = cast(cast(native.call(function, *arguments), INT32), INT64)

    def check_conditions(self) -> None:
        for index in loop(0, self._header.conditions):
            array, remainder = _read(Condition, self._conditions + index * size_of(Condition))
            with when(self._addresses[array] & (VECTOR_BYTES - 1) != remainder):
                self.status.value = MISALIGNED

    def in_context(self, work: Callable[[], None]) -> None:
        current, context = stack(WORD), self._header.context
        Words(current)[0] = 0
        self._call(self._driver.cuCtxGetCurrent, current)
        with when(is_another := Words(current)[0] != context):
            self._call(self._driver.cuCtxPushCurrent, context)
        with when(self.status.value == 0):
            work()
            with when(is_another):
                native.call(self._driver.cuCtxPopCurrent, current)

    def is_captured(self) -> Value:
        store(answer := stack(WORD), constant(1, INT32))  # which stays if the driver refuses to say
        native.call(self._driver.cuStreamIsCapturing, self._stream, answer)
        return load(answer, INT32) != 0

    def _commands(self) -> Iterator[_Command]:
        cursor = Variable(self._conditions + self._header.conditions * size_of(Condition))
        for _ in loop(0, self._header.commands):
            yield (command := _Command(cursor.value))
            cursor.value += command.entry.size

    def _value(self, fill: Fill) -> Value:
        return choose(
            fill.kind == NUMBER,
            lambda: load(self._numbers + fill.offset, INT64),
            lambda: self._addresses[fill.array] + fill.offset,
        )

    def _write_block(self, block: Value, command: _Command) -> None:
        call_external("memset", block, 0, command.entry.block_bytes)
        call_external("memcpy", block, command.words, command.entry.words * WORD)
        for index in loop(0, command.entry.fills):
            self._fill(block, command, command.fill(index))

    def _fill(self, block: Value, command: _Command, fill: Fill) -> None:
        target, value = block + fill.at, self._value(fill)

        def encode() -> None:
            x, names = _read(MapArguments, start := command.address + fill.kind), MapArguments._fields
            arrays = [
                start + names.index(name) * WORD for name in ("width", "line_stride", "box_sides", "steps")
            ]
            options = x.interleave, x.swizzle, x.promotion, x.filling
            self._call(self._driver.cuTensorMapEncodeTiled, target, x.element, 3, value, *arrays, *options)

        branch((fill.kind == ADDRESS) | (fill.kind == NUMBER), lambda: store(target, value), encode)

    def start_each(self) -> None:
        driver, parameters = self._driver, stack(WORD)
        room = stack_words((self._header.block_bytes + BLOCK_ALIGNMENT) // WORD + 1).address
        Words(parameters)[0] = block = (room + (BLOCK_ALIGNMENT - 1)) & -BLOCK_ALIGNMENT
        configuration = stack_words(driver.configuration_bytes // WORD + 1).address
        for command in self._commands():
            self._write_block(block, command)
            call_external("memcpy", configuration, command.entry.configuration, driver.configuration_bytes)
            store(configuration + driver.groups_at, cast(command.entry.groups, INT32))
            store(configuration + driver.stream_at, self._stream)
            self._call(driver.cuLaunchKernelEx, configuration, command.entry.function, parameters, 0)

    def start_graph(self, address: Value) -> None:
        """Only the nodes whose sizes, addresses or numbers have changed are patched."""
        state, cursor = _read(GraphState, address), Variable(address + size_of(GraphState))
        with when((state.arena != 0) & (self._header.arena_bytes <= state.arena_bytes)):
            self._addresses[ARENA] = state.arena
        for command in self._commands():
            node, last = _read(Node, cursor.value), Words(cursor.value + size_of(Node))
            known, size = state.table + (command.address - self._table), command.entry.size
            is_resized = cast(call_external("memcmp", known, command.address, size), INT32) != 0
            has_changed = Variable((state.is_patched == 0) | is_resized)
            for index in loop(0, command.entry.fills):
                value = self._value(command.fill(index))
                has_changed.value |= value != last[index]
                last[index] = value
            with when(has_changed.value):
                call_external("memcpy", known, command.address, size)
                self._write_block(state.block, command)
                store(node.parameters + state.groups_at, cast(command.entry.groups, INT32))
                self._call(self._driver.cuGraphExecKernelNodeSetParams, state.executable, *node)
            cursor.value = last.address + command.entry.fills * WORD
        Words(address)[0] = cast(self.status.value == 0, INT64)
        self._call(self._driver.cuGraphLaunch, state.executable, self._stream)


@dataclass(frozen=True)
class Player(Piece):
    """A built-in function of `(table, arrays, numbers, stream, arena, graph)`. It gives the driver's status.

    Each of the `arrays` is a tuple that starts with its address. The last two are addresses, or 0. While
    the stream is captured, the commands are started one by one, so that the capture gets them.
    """

    def emit(self, none: Value, arguments: Value, count: Value) -> Value:
        table, arrays, numbers, *others = (Words(arguments)[index] for index in range(6))
        stream, arena, graph = (call_external("PyLong_AsVoidPtr", x) for x in others)
        addresses = Words(stack_words(length(arrays) + 1).address + WORD)
        addresses[-1], items = arena, Words(Words(arrays + object.__basicsize__)[1])
        for index in loop(0, length(arrays)):
            addresses[index] = call_external("PyLong_AsVoidPtr", tuple_items(items[index])[0])
        run = _Run(content(table), stream, addresses, content(numbers))
        run.check_conditions()

        def start() -> None:
            is_direct = choose(graph == 0, lambda: constant(1, BOOL), run.is_captured)
            branch(is_direct, run.start_each, lambda: run.start_graph(graph))

        # A launch blocks while the stream is full, and what empties it may need the interpreter.
        thread = call_external("PyEval_SaveThread")
        run.in_context(start)
        call_external("PyEval_RestoreThread", thread)
        return call_external("PyLong_FromSsize_t", run.status.value)


@functools.cache
def player() -> Callable[[bytes, list[Any], bytes, int, int, int], int]:
    return builtin(Player(PORTABLE), None)
