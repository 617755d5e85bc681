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
from numgemm.cpu.runtime.job import WORD, Job, Words, stack_words
from numgemm.cpu.runtime.scheduler import run_job
from numgemm.cpu.runtime.teams import IS_TAKEN

_IS_TUPLE = 1 << 26  # among a type's flags


@dataclass(frozen=True)
class PythonEntry(Piece):
    """A built-in function of `(job, scratch, team, arrays, numbers)`, which gives 1 if the team is taken.

    They are bytes, an array or None, an address or 0, a tuple and bytes. Each of the `arrays` is
    NumPy's, or a tuple that starts with its address. It reads the objects' fields itself, where ctypes
    would take a microsecond for each address.
    """

    def emit(self, none: Value, arguments: Value, count: Value) -> Value:
        job_bytes, scratch, team_object, arrays, numbers = (Words(arguments)[index] for index in range(5))
        content = bytes.__basicsize__ - 1
        job, team = Job(job_bytes + content), Words(call_external("PyLong_AsVoidPtr", team_object))

        def run() -> Value:
            addresses = stack_words(job.slots)
            for slot in loop(0, job.slots):
                addresses[slot] = _address(tuple_items(arrays)[slot])
            memory = choose(scratch == none, lambda: constant(0), lambda: _data(scratch))
            state = call_external("PyEval_SaveThread")
            ran = run_job(job, addresses, numbers + content, memory, team.address)
            with when(team.address != 0):
                team.publish(IS_TAKEN, 0)
            call_external("PyEval_RestoreThread", state)
            return choose(ran, lambda: answer(0), lambda: call_external("PyErr_NoMemory"))

        def answer(number: int) -> Value:
            return call_external("PyLong_FromSsize_t", number)

        # Taken here, where Ctrl-C cannot come between taking it and giving it back.
        is_taken = choose(team.address != 0, lambda: team.update(IS_TAKEN, "xchg", 1), lambda: constant(0))
        return choose(is_taken != 0, lambda: answer(1), run)


def tuple_items(a_tuple: Value) -> Words:
    return Words(a_tuple + tuple.__basicsize__)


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
def entry() -> Callable[[bytes, HostArray | None, int, tuple[Any, ...], bytes], int]:
    return builtin(PythonEntry(PORTABLE), None)
