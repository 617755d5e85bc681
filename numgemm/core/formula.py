"""What to compute for one element, as plain data.

A formula is the one vocabulary of fused work. Epilogues, `binary`, `sum`, `quantize`, copies and
users' functions all become formulas, and every back end compiles them with `codegen.evaluate`.
It holds types and operations, never sizes or values, so it is also the key of its kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from numgemm.core.dtypes import BOOL, BY_NAME, DType

COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
# Each takes about one instruction.
CHEAP_OPERATIONS = frozenset(
    """cast store truncate add sub mul neg abs min max fmin fmax select eq ne lt le gt ge invert floor ceil
    trunc rint copysign signbit bitwise_and bitwise_or bitwise_xor left_shift right_shift""".split()
)


class Step(NamedTuple):
    """One operation on the results of earlier steps.

    The leaves are `input` (the value that the kernel hands in), `load` and `number` (`detail` is
    the array's or the number's slot in the call) and `constant` (`detail` is its hexadecimal form).
    `cast` converts as C does, and `truncate` as NumPy's `astype`; `store` rounds, saturates and maps NaN to
    0; `library` is the function of `math` in `detail`; `traced` only marks the end of a user's function.
    A formula over rows also has `load_row` (an array with one element for each row), `length` and `column`
    (a row's size and an element's index in it, as int64), `reduce` (`detail` is a `Reduction`) and `write`
    (`detail` is a result's slot). Any other `op` names a function in `codegen.operations.OPERATIONS`.
    """

    op: str
    dtype: str
    arguments: tuple[int, ...] = ()
    detail: Hashable = None


# The last step is the result, unless the formula has `write` steps.
Formula = tuple[Step, ...]


class Reduction(NamedTuple):
    """Folds a row with the operation `combine`, in any order. Later steps finish it, as a mean's division."""

    combine: str
    start: float  # which `combine` leaves unchanged; an integer type takes its nearest value


SUM, MAXIMUM, MINIMUM = Reduction("add", 0.0), Reduction("max", -math.inf), Reduction("min", math.inf)
PRODUCT = Reduction("mul", 1.0)


def loaded_slots(formula: Formula, op: str = "load") -> dict[int, DType]:
    """The arrays that a formula reads, and their types."""
    return {s.detail: BY_NAME[s.dtype] for s in formula if s.op == op and isinstance(s.detail, int)}


def number_slots(formula: Formula) -> dict[int, DType]:
    """The run-time numbers that a formula reads, and their types."""
    return loaded_slots(formula, "number")


def is_private(formula: Formula) -> bool:
    """Whether it holds a user's function. Such kernels are never cached on disk."""
    return any(step.op == "traced" for step in formula)


def expanded(formula: Formula, steps_for: Callable[[Step, int], list[Step]]) -> Formula:
    """With each step replaced by `steps_for(step, term)`, which start at `term` and end in its value."""
    steps: list[Step] = []
    terms: list[int] = []
    for step in formula:
        steps += steps_for(step._replace(arguments=tuple([terms[x] for x in step.arguments])), len(steps))
        terms.append(len(steps) - 1)
    return tuple(steps)


class FormulaBuilder:
    """Collects steps. A term is the index of the step that computes it."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._terms: dict[Step, int] = {}

    def add(self, op: str, dtype: DType, *arguments: int, detail: Hashable = None) -> int:
        step = Step(op, _NAMES[dtype], arguments, detail)
        if step not in self._terms:
            self._terms[step] = len(self._steps)
            self._steps.append(step)
        return self._terms[step]

    def dtype(self, term: int) -> DType:
        return BY_NAME[self._steps[term].dtype]

    def constant(self, value: float, dtype: DType) -> int:
        return self.add("constant", dtype, detail=float(value).hex())

    def apply(self, op: str, *arguments: int) -> int:
        """An operation whose result has the type of its last argument."""
        return self.add(op, self.dtype(arguments[-1]), *arguments)

    def test(self, op: str, *arguments: int) -> int:
        return self.add(op, BOOL, *arguments)

    def cast(self, term: int, dtype: DType) -> int:
        return term if self.dtype(term) == dtype else self.add("cast", dtype, term)

    def store(self, term: int, dtype: DType) -> int:
        return term if self.dtype(term) == dtype else self.add("store", dtype, term)

    def reduce(self, reduction: Reduction, term: int) -> int:
        """Of 32- or 64-bit floats, or of integers other than bool."""
        return self.add("reduce", self.dtype(term), term, detail=reduction)

    def finish(self, result: int) -> Formula:
        return tuple(self._steps[: result + 1])


_NAMES = {dtype: name for name, dtype in BY_NAME.items()}  # `dtype.name` takes microseconds


def identity(dtype: DType) -> Formula:
    """The epilogue that stores sums as they are."""
    formula = FormulaBuilder()
    return formula.finish(formula.add("input", dtype))
