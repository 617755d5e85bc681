"""Runs: the few neighbouring elements that one thread handles, with one access where memory allows.

A run travels as whole words and is taken apart only where it is used, so that the thread does not
wait for one load before it starts the next.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

from llvmlite import ir

from numgemm.codegen.control import Variable, branch, in_memory, load, store, when
from numgemm.codegen.convert import cast
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.maths.floats import clamp
from numgemm.codegen.target import builder, current
from numgemm.codegen.values import Value, ValueLike, constant, llvm_type, minimum, select
from numgemm.core.dtypes import BOOL, BY_NAME, FLOAT32, HALVES, INT32, INT64, UINT32, DType, integer, raw_type
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT
from numgemm.gpu.common.arguments import COLUMNS, Arguments, Strided
from numgemm.gpu.common.kernel import GLOBAL

VECTOR_BYTES = 16  # the widest access, and what TMA needs addresses and strides to be multiples of


def vector_bytes(dtype: DType, lanes: int) -> int:
    """The size of each access to a whole run, and so the alignment that it needs."""
    return min(dtype.itemsize * lanes, VECTOR_BYTES)


def lies_in_vectors(dtype: DType, lanes: int, *strides: int) -> bool:
    """Whether the lines along the last stride are broadcast, or dense and aligned if the first is."""
    *outer, step = strides
    return not step or (step == dtype.itemsize and math.gcd(*outer) % vector_bytes(dtype, lanes) == 0)


def _word_type(dtype: DType, lanes: int) -> DType:
    return integer(8 * max(dtype.itemsize, min(dtype.itemsize * lanes, 4)), signed=False)


def word_cells(dtype: DType, lanes: int, runs: int = 1) -> list[Variable]:
    """Room for the words of some runs."""
    word = _word_type(dtype, lanes)
    return [Variable(constant(0, word)) for _ in range(runs * lanes * dtype.itemsize // word.itemsize)]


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


def store_element(address: Value, value: Value) -> None:
    store(address, value, align=value.dtype.itemsize, space=GLOBAL)


def load_words(address: Value, dtype: DType, lanes: int) -> list[Value]:
    """A run that is contiguous and aligned."""
    word, size = _word_type(dtype, lanes), vector_bytes(dtype, lanes)
    count = size // word.itemsize if size > word.itemsize else 0
    offsets = range(0, dtype.itemsize * lanes, size)
    return [x for at in offsets for x in scalars(load(address + at, word, count, align=size, space=GLOBAL))]


def gather_words(address: Value, stride: Value, count: Value, dtype: DType, lanes: int) -> list[Value]:
    """A run with any stride, of which the first `count`, at least one, are read. The rest are zeros.

    `count` is an int32. No address depends on a comparison, since those made attention's loop spill.
    """
    places = (cast(minimum(count - 1, lane).view(UINT32), INT64) for lane in range(lanes))
    elements = [load_element(address + place * stride, raw_type(dtype)) for place in places]
    return to_words([select(count > lane, x, 0) for lane, x in enumerate(elements)])


def store_words(address: Value, words: Sequence[Value]) -> None:
    size = vector_bytes(words[0].dtype, len(words))
    each = size // words[0].dtype.itemsize
    for piece in range(len(words) // each):
        store(
            address + piece * size, vector(words[piece * each : (piece + 1) * each]), align=size, space=GLOBAL
        )


def rounded_pairs(floats: Sequence[Value], dtype: DType) -> list[Value]:
    """Words that each hold two float32 values in a 16-bit type."""
    words = []
    for low, high in zip(floats[::2], floats[1::2], strict=True):
        word = current().round_pair(low, high, dtype)
        words += to_words([cast(low, dtype), cast(high, dtype)]) if word is None else [word]
    return words


def split_floats(
    floats: Sequence[Value], dtype: DType, count: int, most: ValueLike | None = None
) -> list[list[Value]]:
    """The words of `count` parts in a 16-bit type, the largest first. Three of bfloat16 add up exactly.

    No part but the last exceeds `most`. So none is rounded up to infinity, and an infinity is in the last.
    """
    parts = []
    for left in reversed(range(count)):
        kept = [clamp(x, -most, most) for x in floats] if left and most is not None else floats
        parts.append(rounded_pairs(kept, dtype))
        floats = [x - cast(y, FLOAT32) for x, y in zip(floats, from_words(parts[-1], dtype), strict=True)]
    return parts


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


class Runs:
    """`lanes` elements of some rows, from one column onward, of which `count` lie before the rows' end."""

    def __init__(self, rows: Sequence[Value], column: Value, count: Value, lanes: int) -> None:
        self._rows, self._column, self._count, self._lanes = rows, column, count, lanes

    def _starts(self, matrix: Strided) -> list[Value]:
        return [matrix.at(row, self._column) for row in self._rows]

    def _are_vectors(self, matrix: Strided, starts: Sequence[Value], dtype: DType) -> Value:
        bits = starts[0] | matrix.row_stride if len(starts) > 1 else starts[0]
        aligned = (bits & (vector_bytes(dtype, self._lanes) - 1)) == 0
        return aligned & (matrix.column_stride == dtype.itemsize) & (self._count >= self._lanes)

    def _step(self, matrix: Strided) -> Value:
        """The bytes from one element to the next, where elements are handled one by one."""
        return matrix.column_stride

    def _addresses(self, start: Value, step: Value) -> Iterator[Value]:
        """Each follows from the last. Worked out side by side, sixteen of them took 40 more registers."""
        yield start
        for lane in range(1, self._lanes):
            start += select(self._count > lane, step, 0)
            yield start

    def _gather(self, matrix: Strided, starts: Sequence[Value], dtype: DType) -> list[Value]:
        step, raw = self._step(matrix), raw_type(dtype)
        runs = [[load_element(address, raw) for address in self._addresses(x, step)] for x in starts]
        return [word for run in runs for word in to_words(run)]

    def load(self, matrix: Strided, dtype: DType) -> list[Value]:
        """The words of the runs, row by row. Elements past a row's end repeat its last."""
        starts = self._starts(matrix)

        def whole() -> list[Value]:
            return [word for start in starts for word in load_words(start, dtype, self._lanes)]

        if self._lanes == 1:
            return whole()
        words = word_cells(dtype, self._lanes, len(starts))
        branch(
            self._are_vectors(matrix, starts, dtype),
            lambda: assign(words, whole()),
            lambda: assign(words, self._gather(matrix, starts, dtype)),
        )
        return values_of(words)

    def store(self, matrix: Strided, words: Sequence[Value], dtype: DType, wanted: Sequence[Value]) -> None:
        """`wanted` says which of the rows to write."""
        starts, each = self._starts(matrix), len(words) // len(self._rows)
        runs = [words[first : first + each] for first in range(0, len(words), each)]

        def whole() -> None:
            for is_wanted, start, run in zip(wanted, starts, runs, strict=True):
                with when(is_wanted):
                    store_words(start, run)

        def scatter() -> None:
            step = self._step(matrix)
            for is_wanted, start, run in zip(wanted, starts, runs, strict=True):
                for lane, x in enumerate(from_words(run, raw_type(dtype))):
                    with when(is_wanted & (self._count > lane)):
                        store_element(start + step * lane, x)

        if self._lanes == 1:
            whole()
        else:
            branch(self._are_vectors(matrix, starts, dtype), whole, scatter)


class SpacedRun(Runs):
    """A run in a matrix's first row, whose elements lie `gap` columns apart.

    Where memory allows no vectors, neighbouring threads then read neighbouring elements.
    """

    def __init__(self, column: Value, count: Value, lanes: int, gap: Value) -> None:
        super().__init__([constant(0)], column, count, lanes)
        self.column, self.count, self._gap = column, count, gap

    def _are_vectors(self, matrix: Strided, starts: Sequence[Value], dtype: DType) -> Value:
        # This asks about the row and not the run, so that it is worked out once.
        is_aligned = (matrix.address & (vector_bytes(dtype, self._lanes) - 1)) == 0
        is_dense = (matrix.column_stride == dtype.itemsize) & (self._gap == 1)
        return is_aligned & is_dense & (self.count >= self._lanes)

    def _step(self, matrix: Strided) -> Value:
        return matrix.column_stride * cast(self._gap, INT64)


def evaluate_runs(
    formula: Formula, words: dict[int, list[Value]], arguments: Arguments, inputs: Sequence[Value | None]
) -> list[Value]:
    """The formula's result for each of `inputs`, given the words of the slots that it loads."""
    elements = {slot: from_words(words[slot], dtype) for slot, dtype in loaded_slots(formula).items()}

    def reader(index: int) -> Callable[[int, DType], Value]:
        return lambda slot, _: elements[slot][index]

    return [evaluate(formula, reader(i), arguments.number, x) for i, x in enumerate(inputs)]


def result_words(
    formula: Formula, words: dict[int, list[Value]], arguments: Arguments, inputs: Sequence[Value | None]
) -> list[Value]:
    """The words of those results. One instruction rounds two of them to 16 bits."""
    last, dtype = formula[-1], BY_NAME[formula[-1].dtype]
    is_rounded = last.op in ("store", "cast") and formula[last.arguments[0]].dtype == "float32"
    if is_rounded and dtype in HALVES and len(inputs) % 2 == 0:
        return rounded_pairs(evaluate_runs(formula[: last.arguments[0] + 1], words, arguments, inputs), dtype)
    return to_words(evaluate_runs(formula, words, arguments, inputs))


class Run(Runs):
    """One run of each slot, which starts inside the result."""

    def __init__(
        self, arguments: Arguments, matrices: dict[int, Value], row: Value, column: Value, lanes: int
    ) -> None:
        super().__init__([row], column, cast(minimum(arguments.size(COLUMNS) - column, lanes), INT32), lanes)
        self._arguments = arguments
        self._matrices = {slot: arguments.rows(slot, address) for slot, address in matrices.items()}

    def store_result(self, formula: Formula, inputs: Sequence[Value] = ()) -> None:
        words = {slot: self.load(self._matrices[slot], x) for slot, x in loaded_slots(formula).items()}
        results = result_words(formula, words, self._arguments, inputs or [None] * self._lanes)
        self.store(self._matrices[OUT], results, BY_NAME[formula[-1].dtype], [constant(True, BOOL)])


def assign(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value


def values_of(variables: Iterable[Variable]) -> list[Value]:
    return [variable.value for variable in variables]
