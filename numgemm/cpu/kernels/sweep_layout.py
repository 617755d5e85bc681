"""What each sweep of a formula over rows reads and leaves, and so what its task holds in scratch memory."""

from __future__ import annotations

from typing import NamedTuple

from numgemm.core.dtypes import BY_NAME, FLOAT32, FLOAT64, DType
from numgemm.core.formula import MINIMUM, SUM, Formula
from numgemm.core.strides import MAX_ELEMENTS
from numgemm.core.sweeps import Sweeps
from numgemm.cpu.machine.isa import VectorUnit

# Computing a few of these again is quicker than keeping their result for a later sweep.
_CHEAP_OPS = frozenset(
    "load column cast add sub mul neg abs min max square select multiply_add eq ne lt gt".split()
)
_CHEAP_STEPS = 8


class Sweep(NamedTuple):
    """One pass over a row. Each list holds terms of the formula."""

    targets: list[int]  # reductions, or writes of elements
    sources: list[int]  # their arguments, or the conditions of searches
    loads: list[int]
    row_terms: list[int]  # the values of whole rows that it reads
    saved: list[int]  # for later sweeps
    recalled: list[int]
    steps: int  # roughly what an element costs


class Search(NamedTuple):
    """A reduction that finds the first column where a condition holds. Its lanes can count in 32 bits."""

    condition: int
    otherwise: int


class SweepLayout(Sweeps):
    """`row_arrays`, `tiles` and `kept` number the terms that have each kind of buffer."""

    def __init__(self, formula: Formula, unit: VectorUnit) -> None:
        super().__init__(formula)
        self.searches = {term: found for term in self.terms("reduce") if (found := self._search(term))}
        used = self.needed([self._source(term) for term in self.terms("reduce")], self.per_row)
        used = [*self.per_element.intersection(used + self.needed(self.element_writes, self.per_row))]
        self.widest = max((self.dtype(term).itemsize for term in used), default=4)
        self.lanes = min(2 * unit.bytes // self.widest, 64)
        self.row_lanes = self.lanes // 2
        self.row_leaves = {*self.terms("reduce"), *self.terms("load_row")}
        self.sweeps: list[Sweep] = []
        self.kept: dict[int, int] = {}
        computed: dict[int, Sweep] = {}  # by the first sweep that does
        for targets in self.reductions + [self.element_writes] * bool(self.element_writes):
            sources = [self._source(term) for term in targets]
            touched = self.needed(sources, self.per_row)
            recalled = [x for x in self.needed(sources, {*self.per_row, *computed}) if x in computed]
            recalled = [
                term for term in recalled if self._cost(self.needed([term], self.per_row)) > _CHEAP_STEPS
            ]
            for term in recalled:
                if term not in self.kept:
                    self.kept[term] = len(self.kept)
                    computed[term].saved.append(term)
            loads = [term for term in touched if formula[term].op == "load"]
            row_terms = [term for term in touched if term in self.per_row]
            self.sweeps.append(
                sweep := Sweep(targets, sources, loads, row_terms, [], recalled, self._cost(touched))
            )
            fresh = self.needed(sources, {*self.per_row, *recalled})
            computed = {term: sweep for term in fresh if term in self.per_element} | computed
        shared = (term for sweep in self.sweeps for term in sweep.row_terms)
        with_arrays = dict.fromkeys([*self.terms("reduce"), *self.row_leaves, *shared, *self.row_writes])
        self.row_arrays = {term: index for index, term in enumerate(with_arrays)}
        self.tiles = {term: index for index, term in enumerate(self.terms("load") + self.element_writes)}

    def _search(self, term: int) -> Search | None:
        step = self.formula[term]
        op, _, arguments, _ = self.formula[step.arguments[0]]
        if step.detail != MINIMUM or op != "select" or self.formula[arguments[1]].op != "column":
            return None
        op, _, _, detail = self.formula[arguments[2]]
        is_past_all = op == "length" or (op == "constant" and float.fromhex(str(detail)) >= MAX_ELEMENTS)
        return Search(arguments[0], arguments[2]) if is_past_all else None

    def _source(self, term: int) -> int:
        return self.searches[term].condition if term in self.searches else self.formula[term].arguments[0]

    def dtype(self, term: int) -> DType:
        return BY_NAME[self.formula[term].dtype]

    def held(self, term: int) -> DType:
        """The type of a term's array. The sums of a row's chunks are added in float64."""
        dtype = self.dtype(term)
        return FLOAT64 if self.formula[term].detail == SUM and dtype == FLOAT32 else dtype

    def slot(self, term: int) -> int:
        slot = self.formula[term].detail
        assert isinstance(slot, int)
        return slot

    def _cost(self, terms: list[int]) -> int:
        ops = (self.formula[term].op for term in terms if term in self.per_element)
        return sum(1 if op in _CHEAP_OPS else _CHEAP_STEPS + 1 for op in ops)
