"""The order in which a formula over rows is computed, for every back end.

A reduction needs its whole row, so a kernel sweeps the row once for each level of reductions that feed
one another, and once more to write its elements. Between sweeps it works out the values that a whole row
shares.
"""

from __future__ import annotations

from collections.abc import Container, Iterable

from numgemm.core.dtypes import BY_NAME, FLOATS, DType, value_range
from numgemm.core.formula import Formula, Reduction, Step


class Sweeps:
    """Terms are the indices of the formula's steps."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.levels: list[int] = []  # of each term: the sweeps that must end before it is known
        self.per_element: set[int] = set()
        self.per_row: set[int] = set()  # the other terms are the same for all rows
        for term, (op, _, arguments, _) in enumerate(formula):
            self.levels.append(max((self.levels[x] for x in arguments), default=0) + (op == "reduce"))
            if op in ("load", "column") or (op != "reduce" and self.per_element.intersection(arguments)):
                self.per_element.add(term)
            elif op in ("load_row", "reduce") or self.per_row.intersection(arguments):
                self.per_row.add(term)
        writes = self.terms("write")
        self.element_writes = [term for term in writes if term in self.per_element]
        self.row_writes = [term for term in writes if term not in self.per_element]
        # Those of each sweep. Elements are all written in one more, after every read of what they replace.
        self.reductions = [
            [term for term in self.terms("reduce") if self.levels[term] == level + 1]
            for level in range(max(self.levels))
        ]

    def terms(self, op: str) -> list[int]:
        return [term for term, step in enumerate(self.formula) if step.op == op]

    def needed(self, wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
        """In order, the terms that computing `wanted` touches. It looks behind none that is `known`."""
        found = set(wanted)
        for term in reversed(range(len(self.formula))):
            if term in found and term not in known:
                found.update(self.formula[term].arguments)
        return sorted(found)


def start_of(step: Step) -> float:
    """What a `reduce` step starts from, as a value of its type."""
    assert isinstance(step.detail, Reduction)
    return _nearest(step.detail.start, BY_NAME[step.dtype])


def neutral(reduction: Reduction, dtype: DType) -> float:
    """What a running total starts from. Unlike a sum's start, it leaves -0.0 as it is."""
    return _nearest(reduction.start or -0.0, dtype)


def _nearest(value: float, dtype: DType) -> float:
    if dtype in FLOATS:
        return value
    least, greatest = value_range(dtype)
    return int(min(max(value, least), greatest))
