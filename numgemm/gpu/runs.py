"""Runs: the few neighbouring elements that one thread handles, with one access where memory allows.

A run travels as whole words and is taken apart only where it is used, so that the thread does not
wait for one load before it starts the next.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

from llvmlite import ir

from numgemm.codegen.control import Variable, branch, in_memory, load, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, llvm_type, minimum, select
from numgemm.dtypes import BOOL, INT32, DType, integer, raw_type
from numgemm.formula import Formula, loaded_slots
from numgemm.gpu.arguments import COLUMNS, Arguments
from numgemm.gpu.kernel import GLOBAL

VECTOR_BYTES = 16


def vector_bytes(dtype: DType, lanes: int) -> int:
    """The size of each access to a whole run, and so the alignment that it needs."""
    return min(dtype.itemsize * lanes, VECTOR_BYTES)


def _word_type(dtype: DType, lanes: int) -> DType:
    return integer(8 * max(dtype.itemsize, min(dtype.itemsize * lanes, 4)), signed=False)


def word_cells(dtype: DType, lanes: int) -> list[Variable]:
    """Room for a run's words."""
    word = _word_type(dtype, lanes)
    return [Variable(constant(0, word)) for _ in range(lanes * dtype.itemsize // word.itemsize)]


def vector(scalars: Sequence[Value]) -> Value:
    if len(scalars) == 1:
        return scalars[0]
    joined = ir.Constant(llvm_type(scalars[0].dtype, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        joined = builder().insert_element(joined, scalar.ir, ir.IntType(32)(lane))
    return scalars[0].like(joined)


def scalars(value: Value) -> list[Value]:
    return [value.lane(lane) for lane in range(value.lanes)] or [value]


def load_element(address: Value, dtype: DType) -> Value:
    return load(address, dtype, align=dtype.itemsize, space=GLOBAL)


def load_words(address: Value, dtype: DType, lanes: int) -> list[Value]:
    """A run that is contiguous and aligned."""
    word, size = _word_type(dtype, lanes), vector_bytes(dtype, lanes)
    count = size // word.itemsize if size > word.itemsize else 0
    offsets = range(0, dtype.itemsize * lanes, size)
    return [x for at in offsets for x in scalars(load(address + at, word, count, align=size, space=GLOBAL))]


def store_words(address: Value, words: Sequence[Value]) -> None:
    size = vector_bytes(words[0].dtype, len(words))
    each = size // words[0].dtype.itemsize
    for piece in range(len(words) // each):
        store(
            address + piece * size, vector(words[piece * each : (piece + 1) * each]), align=size, space=GLOBAL
        )


def from_words(words: Sequence[Value], dtype: DType) -> list[Value]:
    shifts = range(0, 8 * words[0].dtype.itemsize, 8 * dtype.itemsize)
    parts = [cast(word >> shift if shift else word, raw_type(dtype)) for word in words for shift in shifts]
    return [part != 0 if dtype == BOOL else part.view(dtype) for part in parts]


def to_words(elements: Sequence[Value]) -> list[Value]:
    size, word = elements[0].dtype.itemsize, _word_type(elements[0].dtype, len(elements))
    each = word.itemsize // size
    parts = [
        cast(in_memory(x).view(raw_type(x.dtype)), word) << 8 * size * (i % each)
        for i, x in enumerate(elements)
    ]
    return [functools.reduce(operator.or_, parts[i : i + each]) for i in range(0, len(parts), each)]


class Run:
    """The `lanes` elements of each slot from a column onward. Those past the row's end repeat its last."""

    def __init__(
        self, arguments: Arguments, matrices: dict[int, Value], row: Value, column: Value, lanes: int
    ) -> None:
        self._arguments, self._lanes = arguments, lanes
        self._starts = {slot: arguments.element(slot, at, row, column) for slot, at in matrices.items()}
        self._count = cast(minimum(arguments.size(COLUMNS) - column, lanes), INT32)

    def addresses(self, slot: int) -> Iterator[Value]:
        """Each follows from the last. Worked out side by side, sixteen of them took 40 more registers."""
        address = self._starts[slot]
        yield address
        for lane in range(1, self._lanes):
            address += select(self._count > lane, self._arguments.stride(slot, COLUMNS), 0)
            yield address

    def _is_vector(self, slot: int, dtype: DType) -> Value:
        aligned = (self._starts[slot] & (vector_bytes(dtype, self._lanes) - 1)) == 0
        contiguous = self._arguments.stride(slot, COLUMNS) == dtype.itemsize
        return aligned & contiguous & (self._count == self._lanes)

    def _load(self, slot: int, dtype: DType) -> list[Value]:
        start, lanes = self._starts[slot], self._lanes
        if lanes == 1:
            return load_words(start, dtype, 1)
        words = word_cells(dtype, lanes)

        def gather() -> list[Value]:
            raw = raw_type(dtype)
            return to_words([load_element(address, raw) for address in self.addresses(slot)])

        branch(
            self._is_vector(slot, dtype),
            lambda: assign(words, load_words(start, dtype, lanes)),
            lambda: assign(words, gather()),
        )
        return [word.value for word in words]

    def evaluate(self, formula: Formula, inputs: Sequence[Value] = ()) -> list[Value]:
        types = loaded_slots(formula)
        words = {slot: self._load(slot, dtype) for slot, dtype in types.items()}
        elements = {slot: from_words(words[slot], dtype) for slot, dtype in types.items()}

        def at(lane: int) -> Value:
            given = inputs[lane] if inputs else None
            return evaluate(formula, lambda slot, _: elements[slot][lane], self._arguments.number, given)

        return [at(lane) for lane in range(self._lanes)]

    def store(self, slot: int, elements: Sequence[Value]) -> None:
        start, dtype = self._starts[slot], elements[0].dtype

        def whole() -> None:
            store_words(start, to_words(elements))

        def scatter() -> None:
            for lane, element in enumerate(elements):
                with when(self._count > lane):
                    address = start + self._arguments.stride(slot, COLUMNS) * lane
                    store(address, element, align=dtype.itemsize, space=GLOBAL)

        if self._lanes == 1:
            whole()
        else:
            branch(self._is_vector(slot, dtype), whole, scatter)


def assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value
