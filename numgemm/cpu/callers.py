"""Serves `matmul` to compiled callers, from the tapes that serve Python's calls with new sizes.

A caller asks `state_for` once. It then calls the address in the state's first word, with the state and the
`jitted.Stack`s of out, a, b, bias, a_scale, b_scale and out_scale, and gets one of the `statuses`. Python
runs only to record a tape, for sizes that take a new way through the planner.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numgemm.codegen.control import Variable, choose, repeat_while, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, select
from numgemm.core import cache
from numgemm.core.dtypes import BOOL, DType
from numgemm.core.sizes import Tape
from numgemm.cpu import backend
from numgemm.cpu.machine import isa, native
from numgemm.cpu.machine.native import Piece, call_external, stack
from numgemm.cpu.runtime import thread_count
from numgemm.cpu.runtime.job import WORD, Words, stack_words
from numgemm.cpu.runtime.scheduler import run_job
from numgemm.cpu.runtime.tapes import Evaluation, TapeTree
from numgemm.cpu.statuses import DONE, NO_MEMORY, RAISED, TOO_DEEP
from numgemm.lowering import product
from numgemm.lowering.operands import Operand
from numgemm.lowering.product_request import Factor, Request
from numgemm.lowering.program import Inputs
from numgemm.lowering.results import lower
from numgemm.lowering.scripts import write_script
from numgemm.lowering.stages import Stage

_STACK_WORDS, _RANK = 8, 3

_DISPATCH, _RECORD, _ROOT, _RECENT = range(4)  # the words of a state
_STATUS, _JOB, _NUMBERS = range(3)  # of a tape's output, whose second word says where the job starts
_MOST_OUTPUT, _MOST_REGISTERS = 448, 4096  # The longest that a product has are under half of these.

# Running a tape takes longer than a tiny product, so slots keep recent outputs, by a hash of the sizes.
_SLOT_BITS, _SLOT_WORDS = 10, 512
_VERSION, _OUTPUT_WORDS, _SIZES = range(3)  # of a slot. The output follows the sizes.
_MIXER = 0x9E3779B97F4A7C15


class Signature(NamedTuple):
    """What is known of a call when its caller compiles."""

    out: DType | None
    inputs: tuple[DType | None, ...]  # in the order of their stacks
    stages: tuple[Stage, ...] = ()

    def request(self) -> Request:
        """The result has place 0. A scalar is an array whose strides are 0."""
        places = iter(range(1, len(self.inputs) + 1))
        a, b, bias, a_scale, b_scale, out_scale = (
            None if dtype is None else Operand(next(places), dtype) for dtype in self.inputs
        )
        assert a is not None and b is not None
        return Request(Factor(a, a_scale), Factor(b, b_scale), bias, self.stages, out_scale, dtype=self.out)


def result_type(signature: Signature, k: int = 2) -> DType:
    request = signature.request()
    return request.result_type(request.accumulator(k)[0])


def _output(signature: Signature, sizes: Sequence[Any]) -> list[Any]:
    """`sizes` has each array's three sizes, and then its three strides."""
    shapes, strides = (
        tuple([tuple(sizes[at : at + _RANK]) for at in range(first, len(sizes), 2 * _RANK)])
        for first in (0, _RANK)
    )
    if (dtype := result_type(signature)) != result_type(signature, shapes[1][-1]):
        return [TOO_DEEP]
    request = signature.request()._replace(out=Operand(0, dtype))
    script, numbers = write_script(lower(product.lower, request, Inputs(shapes, strides)))
    assert isinstance(numbers, bytes)
    with thread_count.one_thread():
        job = backend.template(script, on_tensors=False).words
    return [DONE, _NUMBERS + len(numbers) // WORD, *array.array("q", numbers), *job]


class _State:
    def __init__(self, signature: Signature) -> None:
        places = (0, *(place for place, dtype in enumerate(signature.inputs, 1) if dtype is not None))
        self._signature, self._inputs = signature, 2 * _RANK * len(places)
        self._tree, self._recent = TapeTree(self._inputs), np.zeros((1 << _SLOT_BITS, _SLOT_WORDS), np.int64)
        self._recorder: Callable[[int], None] = lambda sizes: cache.exclusively(
            functools.partial(self._record, array.array("q", ctypes.string_at(sizes, self._inputs * WORD)))
        )
        dispatch = native.address(Dispatch(isa.PORTABLE, places))
        self.words = array.array(
            "q", [dispatch, id(self._recorder), self._tree.root, self._recent.ctypes.data]
        )

    def _record(self, sizes: Sequence[int]) -> None:
        words = _output(self._signature, (tape := Tape(sizes)).inputs)
        assert len(words) <= _MOST_OUTPUT and len(sizes) + len(tape.instructions) < _MOST_REGISTERS
        self._tree.add(tape, words)


def state_for(signature: Signature) -> int:
    return cache.once(signature, lambda: _State(signature)).words.buffer_info()[0]


@dataclass(frozen=True)
class Dispatch(Piece):
    places: tuple[int, ...]  # of the call's arrays, among the stacks

    def emit(self, state_address: Value, stacks: Value) -> Value:
        state, arrays = Words(state_address), [Words(stacks + p * _STACK_WORDS * WORD) for p in self.places]
        sizes = [x[1 + word] for x in arrays for word in range(2 * _RANK)]
        slot, output = _Slot(state[_RECENT], sizes), Words(stack(_MOST_OUTPUT * WORD))
        with when(~slot.read(output), likely=False):
            count = _evaluate(state, sizes, output)
            with when(count != 0):
                slot.write(output, count)

        def run() -> Value:
            addresses = Words(stack((len(arrays) + 1) * WORD))
            for index, x in enumerate(arrays, 1):
                addresses[index] = x[0]
            job, numbers = (output.address + word * WORD for word in (output[_JOB], _NUMBERS))
            return select(run_job(job, addresses, numbers, *[constant(0)] * 3), DONE, NO_MEMORY)

        return choose(output[_STATUS] == DONE, run, lambda: output[_STATUS])


def _evaluate(state: Words, sizes: Sequence[Value], output: Words) -> Value:
    """Gives the count of the output's words, or 0 if recording a tape raised."""
    inputs, registers = Words(stack(len(sizes) * WORD)), stack_words(constant(_MOST_REGISTERS))
    for index, size in enumerate(sizes):
        inputs[index] = size
    count, goes_on = Variable(0), Variable(constant(1, BOOL))
    output[_STATUS] = RAISED
    with repeat_while(lambda: goes_on.value):
        run = Evaluation(state[_ROOT], inputs, constant(len(sizes)), registers)
        goes_on.value = choose(run.has_ended, lambda: constant(0, BOOL), lambda: _call_python(state, inputs))
        with when(run.has_ended):
            run.write(output)
            count.value = run.words
    return count.value


def _call_python(state: Words, inputs: Words) -> Value:
    """Gives whether the recorder returned."""
    held = call_external("PyGILState_Ensure")
    result, address = Variable(0), call_external("PyLong_FromSsize_t", inputs.address)
    with when(address != 0):
        result.value = call_external("PyObject_CallOneArg", state[_RECORD], address)
    for each in (address, result.value):
        call_external("Py_DecRef", each)
    call_external("PyGILState_Release", held)
    return result.value != 0


class _Slot:
    """A cached output. Its version is odd during a write, so a reader copies it and checks the version."""

    def __init__(self, slots: Value, sizes: Sequence[Value]) -> None:
        mixed = sum((size * pow(_MIXER, index, 2**64) for index, size in enumerate(sizes, 1)), constant(0))
        index = mixed >> 64 - _SLOT_BITS & (1 << _SLOT_BITS) - 1
        self._words, self._sizes = Words(slots + index * (_SLOT_WORDS * WORD)), sizes
        self._output = self._words.address + (_SIZES + len(sizes)) * WORD

    def read(self, output: Words) -> Value:
        """Gives whether it held the output for these sizes."""
        words, version = self._words, self._words.read(_VERSION)
        matches = (version != 0) & (version & 1 == 0)
        for index, size in enumerate(self._sizes, _SIZES):
            matches &= words[index] == size
        with when(matches, likely=True):
            call_external("memcpy", output.address, self._output, words.read(_OUTPUT_WORDS) * WORD)
        builder().fence("acquire")
        return matches & (words.read(_VERSION) == version)

    def write(self, output: Words, count: Value) -> None:
        words = self._words
        with when((version := words.update(_VERSION, "or", 1)) & 1 == 0):
            for index, size in enumerate(self._sizes, _SIZES):
                words[index] = size
            words.publish(_OUTPUT_WORDS, count)
            call_external("memcpy", self._output, output.address, count * WORD)
            words.publish(_VERSION, version + 2)
