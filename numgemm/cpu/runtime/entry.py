"""The way from Python into native code: built-in functions whose bodies are pieces."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numgemm.codegen.control import choose, load, loop, when
from numgemm.codegen.values import Value, constant
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import INT64
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call_external
from numgemm.cpu.runtime.job import WORD, Words, stack_words
from numgemm.cpu.runtime.scheduler import run_job
from numgemm.cpu.runtime.teams import IS_TAKEN

_IS_TUPLE = 1 << 26  # among a type's flags


@dataclass(frozen=True)
class PythonEntry(Piece):
    """A built-in function of `(job, memory, team, stop, arrays, numbers)`. It gives 1 if the team is taken.

    They are bytes, an array or None, an address or 0, an array of one word or None, a list and bytes. Each
    of the `arrays` is NumPy's, or a tuple that starts with its address. It reads the objects' fields itself,
    where ctypes would take a microsecond for each address.
    """

    def emit(self, none: Value, arguments: Value, count: Value) -> Value:
        job, memory, team_object, stop, arrays, numbers = (Words(arguments)[index] for index in range(6))
        team = Words(call_external("PyLong_AsVoidPtr", team_object))

        def data_or_0(array: Value) -> Value:
            return choose(array == none, lambda: constant(0), lambda: _data(array))

        def run() -> Value:
            addresses, items = stack_words(length(arrays) + 1), list_items(arrays)
            for index in loop(0, length(arrays)):
                addresses[index + 1] = _address(items[index])
            places = data_or_0(memory), team.address, data_or_0(stop)
            state = call_external("PyEval_SaveThread")
            ran = run_job(content(job), addresses, content(numbers), *places)
            with when(team.address != 0):
                team.publish(IS_TAKEN, 0)
            call_external("PyEval_RestoreThread", state)
            return choose(ran, lambda: answer(0), lambda: call_external("PyErr_NoMemory"))

        def answer(number: int) -> Value:
            return call_external("PyLong_FromSsize_t", number)

        # The team is taken here, where Ctrl-C cannot come between taking it and giving it back.
        is_taken = choose(team.address != 0, lambda: team.update(IS_TAKEN, "xchg", 1), lambda: constant(0))
        return choose(is_taken != 0, lambda: answer(1), run)


def tuple_items(a_tuple: Value) -> Words:
    return Words(a_tuple + tuple.__basicsize__)


def list_items(a_list: Value) -> Words:
    return Words(Words(a_list + object.__basicsize__)[1])


def length(sequence: Value) -> Value:
    """The length of a tuple, a list or bytes."""
    return load(sequence + object.__basicsize__, INT64)


def content(some_bytes: Value) -> Value:
    return some_bytes + (bytes.__basicsize__ - 1)


def type_of(x: Value) -> Value:
    return load(x + object.__basicsize__ - WORD, INT64)


def _data(array: Value) -> Value:
    return load(array + object.__basicsize__, INT64)


def _address(array: Value) -> Value:
    flags = call_external("PyType_GetFlags", type_of(array))
    return choose(
        flags & _IS_TUPLE != 0,
        lambda: call_external("PyLong_AsVoidPtr", tuple_items(array)[0]),
        lambda: _data(array),
    )


_kept: list[object] = []  # what the functions hold the addresses of


def builtin(piece: Piece, bound: object) -> Callable[..., Any]:
    """The function, whose piece gets `bound`, its arguments and their count."""
    # A PyMethodDef: the name, the function, its flags (METH_FASTCALL) and its docstring.
    name = ctypes.create_string_buffer(type(piece).__name__.encode())
    method = (ctypes.c_size_t * 4)(ctypes.addressof(name), native.address(piece), 0x80, 0)
    _kept.append((name, method))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(method, bound, None)


@functools.cache
def entry() -> Callable[[bytes, HostArray | None, int, HostArray | None, list[Any], bytes], int]:
    return builtin(PythonEntry(PORTABLE), None)
