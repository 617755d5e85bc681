"""What the sum over one piece of K adds to a total.

The terms of each column and of each row are worked out once, as they are staged, and lie there as words.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from numgemm.codegen.decoding import Decoder
from numgemm.codegen.evaluate import Reader, evaluate_terms
from numgemm.codegen.values import Value, multiply_add
from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import BY_NAME, FLOAT32, DType
from numgemm.core.formula import Formula, loaded_slots
from numgemm.gpu.matrix.weights.unpacking import Unpacking

OF_COLUMNS, OF_ROWS = "load", "load_row"  # the sides, by the step that reads them

Words = list[Value]


class Scaling(ABC):
    unpacking: Unpacking
    needs_whole_groups: ClassVar[bool] = False

    @property
    @abstractmethod
    def formulas(self) -> tuple[Formula, ...]: ...

    @property
    def by_piece(self) -> bool:
        """Whether each piece is summed on its own, or straight into the totals."""
        return True

    @property
    def sums_rows(self) -> bool:
        """Whether it needs the sum of the activations over each piece."""
        return False

    def slots(self, side: str) -> dict[int, DType]:
        return {slot: dtype for x in self.formulas for slot, dtype in loaded_slots(x, side).items()}

    @abstractmethod
    def word_count(self, side: str) -> int: ...

    @abstractmethod
    def words(self, side: str, number: Reader, elements: dict[int, Value]) -> Words: ...

    @property
    def has_addend(self) -> bool:
        """Whether a column's first word is for `Unpacking.decode`."""
        return False

    @abstractmethod
    def add(self, total: Value, piece: Value, column: Words, row: Words, number: Reader) -> Value:
        """If it `sums_rows`, the row's one word is that sum."""

    def finished(self, total: Value) -> Value:
        return self.unpacking.restored(total)


@dataclass(frozen=True)
class FloatScaling(Scaling):
    """Zero points come off the weights, exactly. Scales and offsets apply to float32 sums."""

    unpacking: Unpacking
    decoding: Decoding
    is_careful: bool = False  # ordinary additions collect the pieces, since the instruction truncates

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return tuple(self.decoding)

    @property
    def by_piece(self) -> bool:
        return self.is_careful or bool(self.decoding.scale)

    @property
    def sums_rows(self) -> bool:
        return bool(self.decoding.offset)

    def word_count(self, side: str) -> int:
        return sum(map(bool, self.decoding)) if side == OF_COLUMNS else 0

    def words(self, side: str, number: Reader, elements: dict[int, Value]) -> Words:
        zero_point, *others = Decoder.read(self.decoding, lambda slot, _: elements[slot], number)
        addend = None if zero_point is None else self.unpacking.addend(zero_point)
        return [x for x in (addend, *others) if x is not None]

    @property
    def has_addend(self) -> bool:
        return bool(self.decoding.zero_point)

    def add(self, total: Value, piece: Value, column: Words, row: Words, number: Reader) -> Value:
        factors = column[self.has_addend :]
        if not factors:
            return total + piece
        for factor, sum_ in zip(factors, (piece, *row), strict=True):
            total = multiply_add(sum_, factor.view(FLOAT32), total)
        return total


@dataclass(frozen=True)
class IntegerScaling(Scaling):
    """Each piece is a whole group, whose exact sum a product's `group_sum` takes."""

    unpacking: Unpacking
    group_sum: Formula
    needs_whole_groups: ClassVar[bool] = True

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.group_sum,)

    def word_count(self, side: str) -> int:
        return len(_staged(self.group_sum, side))

    def words(self, side: str, number: Reader, elements: dict[int, Value]) -> Words:
        values: dict[int, Value] = {}
        terms = [i for i, read in enumerate(_reads(self.group_sum)) if read <= {side}]
        evaluate_terms(self.group_sum, terms, values, lambda slot, _: elements[slot], number)
        return [values[term] for term in _staged(self.group_sum, side)]

    def add(self, total: Value, piece: Value, column: Words, row: Words, number: Reader) -> Value:
        formula = self.group_sum
        values = {
            term: word.view(BY_NAME[formula[term].dtype])
            for side, words in ((OF_COLUMNS, column), (OF_ROWS, row))
            for term, word in zip(_staged(formula, side), words, strict=True)
        }
        terms = [i for i, read in enumerate(_reads(formula)) if read not in ({OF_COLUMNS}, {OF_ROWS})]
        piece, last = self.unpacking.restored(piece), formula[-1]
        if piece.is_float:  # It is a whole number already, and need not pass through an integer.
            values |= {
                i: piece
                for i in terms
                if formula[i].op == "cast" and formula[formula[i].arguments[0]].op == "input"
            }
        evaluate_terms(formula, terms, values, number, number, piece)
        if last.op == "mul":
            return multiply_add(values[last.arguments[0]], values[last.arguments[1]], total)
        return total + values[len(formula) - 1]

    def finished(self, total: Value) -> Value:
        return total


@functools.cache
def _reads(formula: Formula) -> list[set[str]]:
    """For each term, which of the sides and the input it depends on."""
    reads: list[set[str]] = []
    for step in formula:
        reads.append(({step.op} & {OF_COLUMNS, OF_ROWS, "input"}).union(*(reads[i] for i in step.arguments)))
    return reads


@functools.cache
def _staged(formula: Formula, side: str) -> list[int]:
    """The last terms that depend on one side alone."""
    reads = _reads(formula)
    used = {i for step, read in zip(formula, reads, strict=True) if read != {side} for i in step.arguments}
    return sorted(i for i in used if reads[i] == {side})
