"""The way from Python into native code: built-in functions whose bodies are pieces."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numgemm.arrays import HostArray
from numgemm.codegen.control import choose, load, loop
from numgemm.codegen.values import Value, constant
from numgemm.cpu import native
from numgemm.cpu.isa import PORTABLE
from numgemm.cpu.job import Job, Words, stack_words
from numgemm.cpu.native import Piece, call_external
from numgemm.cpu.scheduler import run_job
from numgemm.dtypes import INT64


@dataclass(frozen=True)
class PythonEntry(Piece):
    """A built-in function of `(job, scratch, arrays, numbers)`: bytes, an array or None, a tuple and bytes.

    It reads the objects' fields itself, where ctypes would take a microsecond for each address.
    """

    def emit(self, none: Value, arguments: Value, count: Value) -> Value:
        job_bytes, scratch, arrays, numbers = (Words(arguments)[index] for index in range(4))
        content = bytes.__basicsize__ - 1
        job, items = Job(job_bytes + content), Words(arrays + tuple.__basicsize__)

        def data(array: Value) -> Value:
            return load(array + object.__basicsize__, INT64)

        addresses = stack_words(job.slots)
        for slot in loop(0, job.slots):
            addresses[slot] = data(items[slot])
        memory = choose(scratch == none, lambda: constant(0), lambda: data(scratch))
        state = call_external("PyEval_SaveThread")
        ran = run_job(job, addresses, numbers + content, memory)
        call_external("PyEval_RestoreThread", state)

        def succeed() -> Value:
            call_external("Py_IncRef", none)
            return none

        return choose(ran, succeed, lambda: call_external("PyErr_NoMemory"))


_kept: list[object] = []  # what the functions hold the addresses of


@functools.cache
def builtin(piece: Piece, bound: object) -> Callable[..., Any]:
    """The function, whose piece gets `bound`, its arguments and their count."""
    # A PyMethodDef: the name, the function, its flags (METH_FASTCALL) and its docstring.
    name = ctypes.create_string_buffer(type(piece).__name__.encode())
    method = (ctypes.c_size_t * 4)(ctypes.addressof(name), native.address(piece), 0x80, 0)
    _kept.append((name, method))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(method, bound, None)


def entry() -> Callable[[bytes, HostArray | None, tuple[Any, ...], bytes], None]:
    return builtin(PythonEntry(PORTABLE), None)
