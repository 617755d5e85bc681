"""What both product kernels share: their key, their fields, and how they read `a` and `b`.

The two factors are treated alike, as lines (rows of `a`, columns of `b`) that run along K.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from numgemm.codegen.control import Variable
from numgemm.codegen.convert import cast
from numgemm.codegen.decoding import Decoder, as_factor
from numgemm.codegen.evaluate import evaluate
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, maximum, minimum, multiply_add, select
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import BY_NAME, INT32, UINT8, DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.core.problems import OUT, A, B
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.gathering import Gathered, Row, load_run
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.runs import (
    assign,
    from_words,
    load_element,
    load_words,
    values_of,
    vector_bytes,
    word_cells,
)
from numgemm.gpu.tiles.picks import Picks
from numgemm.gpu.tiles.schedules import Extent, TilePlace

Indices = Sequence[Value]


class Fields(NamedTuple):
    """Python's integers on the host, and run-time ones in a kernel."""

    k: Any
    group_size: Any
    a_along_k: Any  # whether memory is denser along K than across the lines
    b_along_k: Any
    vectors: Any  # whether the strides and sizes let both factors be read in whole runs
    share: Any  # the part of K that a group sums; the shares are an axis outside all others
    share_stride: Any  # in the result
    # For the direct kernel: each patch of the result has a team of 2**team_shift threads.
    patches: Any = 0
    team_shift: Any = 0
    interleaved: Any = 0  # whether neighbouring threads belong to different teams


@dataclass(frozen=True)
class Arithmetic:
    """All of a product that is compiled in."""

    slots: int
    type_names: tuple[str, str, str]  # of the accumulator, `a` and `b`
    epilogue: Formula
    a_decode: Decoding
    b_decode: Decoding
    group_sum: Formula
    paired: bool  # `b` holds two 4-bit values a byte
    kind: type[Arguments] = Arguments

    @property
    def accumulator(self) -> DType:
        return BY_NAME[self.type_names[0]]

    @property
    def lane(self) -> DType:
        """The type in which elements are multiplied."""
        return INT32 if self.group_sum else self.accumulator

    @property
    def block(self) -> Block:
        return Block(self.slots, len(Fields._fields) + self.kind.words)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.epilogue, *self.a_decode, *self.b_decode, self.group_sum


class FactorReader:
    def __init__(self, work: ThreadProduct, slot: int, matrices: dict[int, Value]) -> None:
        arithmetic, arguments, is_a = work.arithmetic, work.arguments, slot == A
        self._work, self._slot, self._matrices = work, slot, matrices
        self._decode = arithmetic.a_decode if is_a else arithmetic.b_decode
        self.is_encoded = bool(self._decode)
        self.paired = arithmetic.paired and not is_a
        self._dtype = BY_NAME[arithmetic.type_names[slot]]
        self.is_short = arithmetic.lane == INT32 and self._dtype.itemsize == 1 and not self.is_encoded
        self._line_stride = arguments.stride(slot, ROWS if is_a else COLUMNS)
        self._k_stride = arguments.stride(slot, COLUMNS if is_a else ROWS)
        self.lines = work.m if is_a else work.n
        self.along_k = (work.fields.a_along_k if is_a else work.fields.b_along_k) != 0

    def is_aligned(self, lanes: int) -> Value:
        return (self._matrices[self._slot] & (vector_bytes(self._dtype, lanes) - 1)) == 0

    def address(self, line: Value, k: Value) -> Value:
        return self._matrices[self._slot] + self.distance(line, k)

    def distance(self, lines: Value, k: Value) -> Value:
        return lines * self._line_stride + (k >> 1 if self.paired else k * self._k_stride)

    def fetch(self, address: Value, lanes: int) -> list[Value]:
        """A whole run, as words."""
        return load_words(address, *self._stored(lanes))

    def word_cells(self, lanes: int) -> list[Variable]:
        return word_cells(*self._stored(lanes))

    def _stored(self, lanes: int) -> tuple[DType, int]:
        return (UINT8, max(lanes // 2, 1)) if self.paired else (self._dtype, lanes)

    def unpack(self, words: Sequence[Value], lanes: int, k: Value) -> list[Value]:
        """The run that starts at `k`, in the lanes' type."""
        if not self.paired:
            elements = from_words(words, self._dtype)
        elif lanes == 1:
            elements = [(words[0] >> cast((k & 1) << 2, UINT8)).view(self._dtype)]
        else:
            elements = [half.view(self._dtype) for x in from_words(words, UINT8) for half in (x, x >> 4)]
        return [as_factor(element, self._work.arithmetic.lane) for element in elements]

    def decode(self, element: Value, line: Value, k: Value) -> Value:
        """A run lies within one group of scales, so `k` may be its first element's."""
        if not self.is_encoded:
            return element
        arguments = self._work.arguments
        place = (line, k) if self._slot == A else (k // self._work.fields.group_size, line)
        matrix = arguments.rows if self._slot == A else arguments.matrix

        def load(slot: int, dtype: DType) -> Value:
            return load_element(matrix(slot, self._matrices[slot]).at(*place), dtype)

        return Decoder.read(self._decode, load, arguments.number)(element)


class GatheredReader(FactorReader):
    """Reads an `a` whose rows lie in no matrix, in runs along K."""

    def __init__(
        self, work: ThreadProduct, matrices: dict[int, Value], arguments: Gathered, index: Value
    ) -> None:
        super().__init__(work, A, matrices)
        self.arguments, self._index, self._fill = arguments, index, arguments.fill(index, self._dtype)

    def is_aligned(self, lanes: int) -> Value:
        return self.arguments.has_runs(self._dtype.itemsize * lanes)

    def row(self, line: Value) -> Row:
        return self.arguments.row(self._index, line)

    def gather(self, rows: Sequence[Row], k: Value, lanes: int) -> list[list[Value]]:
        """The words of a run of each row."""
        tap = self.arguments.tap(k, cast(self._work.fields.k, k.dtype))
        return [load_run(*tap.find(row), self._fill, lanes) for row in rows]


class ThreadProduct:
    """A product as one thread sees it."""

    def __init__(self, gpu: GpuTarget, arithmetic: Arithmetic) -> None:
        self.arithmetic, self.arguments = arithmetic, arithmetic.kind(gpu, arithmetic.block)
        self.fields = Fields(*self.arguments.fields())
        self.m, self.n = self.arguments.size(ROWS), self.arguments.size(COLUMNS)

    def place(self, index: Value, tile: Extent) -> TilePlace:
        """Places a tile, counting row by row. Call it first, since it sets where the rows end."""
        rest, across = divide(index, ceil_div(self.n, tile.columns))
        downs = self.arguments.downs(tile.rows)
        outer, top, self.m = self.arguments.span(*divide(rest, maximum(downs, 1)), tile.rows)
        if isinstance(self.arguments, Picks):
            # A spare tile gets no rows and no K. PoCL miscompiles the barriers if a branch skips it.
            outer, top, self.m, k = (select(rest < downs, x, 0) for x in (outer, top, self.m, self.fields.k))
            self.fields = self.fields._replace(k=k)
        return TilePlace(self.arguments, outer, top, across * tile.columns, self.m, self.n)

    def inputs(self, index: Value) -> tuple[FactorReader, FactorReader, Value, Value]:
        """The factors at a flat index of the outer axes, and the range of K to sum there."""
        terms = [loaded_slots(f, op) for f in self.arithmetic.formulas[1:] for op in ("load", "load_row")]
        matrices, share = self.arguments.locate(index, [A, B, *(slot for found in terms for slot in found)])
        self._matrices = matrices
        start = minimum(share * self.fields.share, self.fields.k)
        stop = minimum(start + self.fields.share, self.fields.k)
        found = self.arguments
        a = (
            GatheredReader(self, matrices, found, index)
            if isinstance(found, Gathered)
            else FactorReader(self, A, matrices)
        )
        return a, FactorReader(self, B, matrices), start, stop

    def add_group(self, totals: Sums, sums: Sums, group: Value, rows: Indices, columns: Indices) -> None:
        """Moves one group's integer sums to the totals. It follows `inputs`."""
        formula, arguments = self.arithmetic.group_sum, self.arguments

        def read(op: str, *place: Value) -> dict[int, Value]:
            matrix = arguments.rows if op == "load_row" else arguments.matrix
            return {
                slot: load_element(matrix(slot, self._matrices[slot]).at(*place), dtype)
                for slot, dtype in loaded_slots(formula, op).items()
            }

        of_rows = [read("load_row", minimum(row, self.m - 1), group) for row in rows]
        of_columns = [read("load", group, minimum(column, self.n - 1)) for column in columns]
        terms = [left | right for left in of_rows for right in of_columns]
        for total, cell, own in zip(totals.cells, sums.cells, terms, strict=True):
            total.value += evaluate(formula, lambda slot, _: own[slot], arguments.number, cell.value)  # noqa: B023
            cell.value = 0

    def outputs(self, index: Value) -> dict[int, Value]:
        """The addresses of the result's and the epilogue's matrices, at a flat index of the outer axes."""
        matrices, share = self.arguments.locate(index, [OUT, *loaded_slots(self.arithmetic.epilogue)])
        return matrices | {OUT: matrices[OUT] + share * self.fields.share_stride}

    def has_vectors(self, a: FactorReader, b: FactorReader, lanes: int) -> Value:
        return (self.fields.vectors != 0) & a.is_aligned(lanes) & b.is_aligned(lanes)


class Sums:
    """A thread's block of accumulators, row by row."""

    def __init__(self, rows: int, columns: int, dtype: DType) -> None:
        self.cells = [Variable(constant(0, dtype)) for _ in range(rows * columns)]

    @property
    def values(self) -> list[Value]:
        return values_of(self.cells)

    def add_outer_products(self, pairs: Any) -> None:
        """`pairs` gives the elements of `a` and of `b` for each k."""
        sums = self.values
        for left, right in pairs:
            factors = [(x, y) for x in left for y in right]
            sums = [multiply_add(x, y, total) for (x, y), total in zip(factors, sums, strict=True)]
        assign(self.cells, sums)

    def run(self, index: Value, lanes: int) -> list[Value]:
        """The run that a run-time index names. An array would leave the registers; a jump does not."""
        sums, emit = self.values, builder()
        chosen = [Variable(x) for x in sums[:lanes]]
        done = emit.append_basic_block("chosen")
        switch = emit.switch(index.ir, done)
        for run in range(1, len(sums) // lanes):
            emit.position_at_end(emit.append_basic_block("case"))
            switch.add_case(ir.Constant(index.ir.type, run), emit.block)
            assign(chosen, sums[run * lanes : (run + 1) * lanes])
            emit.branch(done)
        emit.position_at_end(done)
        return values_of(chosen)
