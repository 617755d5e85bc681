"""Builds the key of a call natively, straight from Python's and NumPy's structures.

Reading an array's attributes in Python takes longer than a small kernel runs. This walks a call's
arguments once, in order, and sorts what it meets into three:

- the key: types, names, how each array lies against `out`, and last of all the sizes and strides;
- the arrays, of which a launch needs only the addresses;
- Python's numbers. The key has no float's value, and only the length in bits of a small integer.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numgemm.codegen.control import Variable, branch, choose, load, loop, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, ValueLike, constant, maximum, minimum, select
from numgemm.core.arrays import Bundle, Integers, Label, Sketch
from numgemm.core.dtypes import BOOL, INT32, INT64
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call, call_external, stack, target
from numgemm.cpu.runtime import tapes
from numgemm.cpu.runtime.entry import builtin, length, list_items, tuple_items, type_of
from numgemm.cpu.runtime.job import WORD, Words

# What the walk is told, in a tuple: the types that it knows, the readers of all others, and its own address.
_KNOWN = (type(None), np.ndarray, Bundle, float, int, bool, str, Label, tuple, list, Sketch, Integers)
_READERS, _ADDRESS = len(_KNOWN), len(_KNOWN) + 1

_LEAST_WORDS, _WORDS_PER_ARGUMENT, _DEEPEST = 1024, 64, 7  # of the key, and as many for its sizes
_SMALL_BITS = 31
_read_word = struct.Struct("=q").unpack_from

# The words of a walk's state.
(
    _TOLD,
    _ITSELF,
    _ARRAYS,
    _NUMBERS,
    _LABELS,
    _LENGTH,
    _SIZES_LENGTH,
    _HAS_FAILED,
    _IN_OUT,
    _LAST_START,
    _OUTS,
    _ROOM,  # the words that the key has, and so its sizes and the extents have each
    _EXTENTS,  # the address of the start, the lowest byte and the end of each `out`
    _KEY,
    _SIZES,  # They wait here until they join the key.
    _STATE_WORDS,
) = range(16)

# The words of NumPy's PyArrayObject, after those that every object has. Its ABI fixes them.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_TYPE_CODES = 1  # the word of a dtype that has its kind, byte order and number
_WRITEABLE = 0x400


def _int32(address: Value) -> Value:
    return cast(load(address, INT32), INT64)


class _State(Words):
    def fail_if(self, condition: Value) -> None:
        self[_HAS_FAILED] = self[_HAS_FAILED] | cast(condition, INT64)

    def note(self, word: ValueLike, start: int = _KEY, counter: int = _LENGTH) -> None:
        """The last word of a full key is written again and again, and the walk fails."""
        used = self[counter]
        Words(self[start])[used] = word
        self[counter] = minimum(used + 1, self[_ROOM])
        self.fail_if(used == self[_ROOM])

    def collect(self, which: int, x: Value) -> None:
        self.fail_if(call_external("PyList_Append", self[which], x) & 1 != 0)

    def integer(self, x: Value) -> Value:
        overflow = stack(WORD)
        value = call_external("PyLong_AsLongLongAndOverflow", x, overflow)
        self.fail_if(_int32(overflow) != 0)
        return value

    def walk(self, x: Value, depth: Value) -> None:
        with when(self[_HAS_FAILED] == 0):
            call(self[_ITSELF], self.address, x, depth)

    def walk_and_release(self, x: Value, depth: Value) -> None:
        """`x` is a new reference, or 0 if making it raised."""
        self.fail_if(x == 0)
        self.walk(x, depth)
        call_external("Py_DecRef", x)

    def note_array(
        self,
        x: Value,
        start: Value,
        rank: Value,
        axis: Callable[[Value], tuple[Value, Value]],
        itemsize: Value,
    ) -> Value:
        """Gives the address at which it ends."""
        low, high, is_empty = Variable(start), Variable(start + itemsize), Variable(constant(0, BOOL))
        for index in loop(0, rank):
            size, stride = axis(index)
            self.note(size, _SIZES, _SIZES_LENGTH)
            self.note(stride, _SIZES, _SIZES_LENGTH)
            low.value += minimum((size - 1) * stride, 0)
            high.value += maximum((size - 1) * stride, 0)
            is_empty.value |= size == 0
        low.value, high.value = select(is_empty.value, 0, low.value), select(is_empty.value, 0, high.value)
        extents, outs = Words(self[_EXTENTS]), self[_OUTS]
        for out in loop(0, outs):
            with when((low.value < extents[3 * out + 2]) & (extents[3 * out + 1] < high.value), likely=False):
                self.note(~(out * 2 + cast(start == extents[3 * out], INT64)))
        self.note(rank * 2 + cast(start == self[_LAST_START], INT64))
        self[_LAST_START] = start
        has_room = 3 * outs + 3 <= self[_ROOM]
        self.fail_if((self[_IN_OUT] != 0) & ~has_room)
        with when((self[_IN_OUT] != 0) & has_room):
            for i, word in enumerate((start, low.value, high.value)):
                extents[3 * outs + i] = word
            self[_OUTS] += 1
        self.collect(_ARRAYS, x)
        return high.value


@dataclass(frozen=True)
class WalkValue(Piece):
    itemsize_word: int  # of a dtype, which NumPy 2 moved

    def emit(self, address: Value, x: Value, depth: Value) -> None:
        state, kind = _State(address), type_of(x)
        told, fields = tuple_items(state[_TOLD]), Words(x + object.__basicsize__)
        state.note(kind)
        state.fail_if(depth > _DEEPEST)

        def numpy_array() -> None:
            dtype, rank = Words(fields[_DTYPE] + object.__basicsize__), _int32(fields.address + _RANK * WORD)
            state.note(dtype[_TYPE_CODES])
            state.note(rank)
            state.fail_if((state[_IN_OUT] != 0) & (_int32(fields.address + _FLAGS * WORD) & _WRITEABLE == 0))
            itemsize, shape, strides = (
                _int32(dtype.address + self.itemsize_word * WORD),
                *map(Words, (fields[_SHAPE], fields[_STRIDES])),
            )
            state.note_array(x, fields[_DATA], rank, lambda axis: (shape[axis], strides[axis]), itemsize)

        def sketch() -> None:
            start, shape, strides, unit, itemsize, room, label = (tuple_items(x)[i] for i in range(7))
            start, unit, itemsize, room = map(state.integer, (start, unit, itemsize, room))

            def axis(index: Value) -> tuple[Value, Value]:
                size, stride = (state.integer(tuple_items(sizes)[index]) for sizes in (shape, strides))
                return size, stride * unit

            state.note(length(shape) * WORD + start % WORD)  # a GPU needs aligned elements
            state.fail_if(state.note_array(x, start, length(shape), axis, itemsize) - start > room)
            state.collect(_LABELS, label)

        def bundle() -> None:
            state.collect(_LABELS, list_items(x)[0])
            for index in loop(1, length(x)):
                state.collect(_ARRAYS, list_items(x)[index])

        def integer() -> None:
            value = state.integer(x)
            size = select(value < 0, ~value, value)
            bits = 64 - size.like(target().call("llvm.ctlz.i64", size.ir.type, size.ir, constant(0, BOOL).ir))
            state.note(select(bits > _SMALL_BITS, value, select(value < 0, ~bits, bits)))
            state.collect(_NUMBERS, x)

        def integers() -> None:
            for index in loop(0, length(x)):
                state.note(state.integer(tuple_items(x)[index]), _SIZES, _SIZES_LENGTH)
                state.collect(_NUMBERS, tuple_items(x)[index])

        def items() -> None:
            state.note(length(x))
            for index in loop(0, length(x)):
                state.walk(tuple_items(x)[index], depth + 1)

        def by_its_reader() -> None:
            reader = call_external("PyObject_GetItem", told[_READERS], kind)
            state.fail_if(reader == 0)
            with when(reader != 0):
                simpler = choose(
                    type_of(reader) == told[_KNOWN.index(str)],
                    lambda: call_external("PyObject_GetAttr", x, reader),
                    lambda: call_external("PyObject_CallOneArg", reader, x),
                )
                state.walk_and_release(simpler, depth + 1)
                call_external("Py_DecRef", reader)

        actions: dict[type, Callable[[], object]] = {
            type(None): lambda: None,
            np.ndarray: lambda: branch(
                (_int32(fields.address + _RANK * WORD) > 0) | (state[_IN_OUT] != 0),
                numpy_array,
                by_its_reader,
            ),
            int: integer,
            tuple: items,
            list: lambda: state.walk_and_release(call_external("PyList_AsTuple", x), depth),
            Sketch: sketch,
            Bundle: bundle,
            Integers: integers,
            **dict.fromkeys((float, bool), lambda: state.collect(_NUMBERS, x)),
            **dict.fromkeys((str, Label), lambda: state.collect(_LABELS, x)),
        }

        def dispatch(index: int) -> None:
            if index == len(_KNOWN):
                return by_its_reader()
            branch(kind == told[index], actions[_KNOWN[index]], lambda: dispatch(index + 1))

        dispatch(0)


@dataclass(frozen=True)
class WalkArguments(Piece):
    def emit(self, told: Value, arguments: Value, count: Value) -> Value:
        state, values = _State(stack(_STATE_WORDS * WORD)), Words(arguments)[0]
        store(state.address, constant(0, INT64, _ROOM))
        items = Variable(length(values))
        for index in loop(0, length(values)):
            with when(type_of(x := tuple_items(values)[index]) == tuple_items(told)[_KNOWN.index(tuple)]):
                items.value += length(x)
        state[_ROOM] = room = _LEAST_WORDS + _WORDS_PER_ARGUMENT * items.value
        state[_EXTENTS] = memory = call_external("PyMem_RawMalloc", (4 * room + 4) * WORD)
        state[_KEY], state[_SIZES] = memory + room * WORD, memory + (3 * room + 2) * WORD
        state.fail_if(memory == 0)
        state[_TOLD], state[_ITSELF] = told, state.integer(tuple_items(told)[_ADDRESS])
        for which in (_ARRAYS, _NUMBERS, _LABELS):
            state[which] = call_external("PyList_New", 0)
            state.fail_if(state[which] == 0)
        for index in loop(0, length(values)):
            state[_IN_OUT] = cast(index == 0, INT64)
            state.walk(tuple_items(values)[index], constant(0))

        result = Variable(0)
        with when(state[_HAS_FAILED] == 0):
            end, sizes = state[_KEY] + state[_LENGTH] * WORD, state[_SIZES_LENGTH] * WORD
            call_external("memcpy", end, state[_SIZES], sizes)
            store(end + sizes, sizes)
            key = Variable(
                call_external(
                    "PyBytes_FromStringAndSize",
                    state[_KEY],
                    (state[_LENGTH] + 1) * WORD + sizes,
                )
            )
            with when((key.value != 0) & (length(state[_LABELS]) > 0)):
                state.collect(_LABELS, key.value)
                call_external("Py_DecRef", key.value)
                key.value = call_external("PyList_AsTuple", state[_LABELS])
            with when((key.value != 0) & (state[_HAS_FAILED] == 0)):
                result.value = call_external("PyTuple_New", 3)
                with when(result.value != 0):
                    for place, item in enumerate((key.value, state[_ARRAYS], state[_NUMBERS])):
                        call_external("Py_IncRef", item)
                        tuple_items(result.value)[place] = item
            call_external("Py_DecRef", key.value)
        for which in (_ARRAYS, _NUMBERS, _LABELS):
            call_external("Py_DecRef", state[which])
        call_external("PyMem_RawFree", memory)
        with when((result.value == 0) & (call_external("PyErr_Occurred") == 0)):
            result.value = call_external("PyTuple_New", 0)
        return result.value


Walked = tuple[Hashable, list[Any], list[Any]] | tuple[()]


def walker(readers: Mapping[type, Callable[[Any], Any] | str]) -> Callable[[tuple[Any, ...]], Walked]:
    """A function from a call's arguments, with `out` first, to (key, arrays, numbers), or to () if it cannot.

    A value of any other type, and a 0-D input, is walked as whatever its reader returns, or as the attribute
    that it names. What a reader raises passes through.
    """
    tapes.evaluator()  # It is compiled with the first call, so that no later size waits for it.
    address = native.address(WalkValue(PORTABLE, 2 if np.__version__.startswith("1.") else 3))
    return builtin(WalkArguments(PORTABLE), (*_KNOWN, readers, address))


def split_key(key: Any) -> tuple[Hashable, bytes]:
    """The key without its sizes and strides, and those, as an int64 of each for every axis of every array."""
    words = key if type(key) is bytes else key[-1]
    start = -WORD - _read_word(words, -WORD)[0]
    return words[:start] if words is key else (key[:-1], words[:start]), words[start:-WORD]
