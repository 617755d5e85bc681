"""Writes a kernel's formula, with the places and numbers in its slots."""

from __future__ import annotations

import functools
from typing import NamedTuple

from numgemm.core.dtypes import FLOATS, INT64, DType
from numgemm.core.formula import Formula, FormulaBuilder
from numgemm.graph import views
from numgemm.graph.kernels import Kernel, Schedule
from numgemm.graph.nodes import Node, Place
from numgemm.graph.terms import Scalar, identity


class KernelFormula(NamedTuple):
    formula: Formula  # It has `write` steps if it is over rows.
    loads: tuple[Place, ...]  # in the slots after the outputs
    numbers: tuple[tuple[Scalar, DType], ...]
    is_over_rows: bool


def formula_of(kernel: Kernel, schedule: Schedule) -> KernelFormula:
    writer = _Writer(kernel, schedule)
    is_over_rows = kernel.reduces or len(kernel.outputs) > 1
    for slot, (value, target) in enumerate(kernel.outputs):
        term = writer.store(writer.term(value), target.node.dtype)
        if is_over_rows:
            term = writer.spread(term) if writer.varies(target) else term
            term = writer.add("write", target.node.dtype, term, detail=slot)
    numbers = tuple([(x.detail, _passed_as(x.dtype)) for x in writer.numbers])
    return KernelFormula(writer.finish(term), tuple(writer.loads), numbers, is_over_rows)


def _passed_as(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else INT64


class _Writer(FormulaBuilder):
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        super().__init__()
        self.kernel, self.schedule = kernel, schedule
        self.loads: list[Place] = []
        self.numbers: list[Node] = []
        self._known: dict[Place, int] = {}
        self._number_slots: dict[tuple[object, DType], int] = {}
        self._per_element: list[bool] = []

    def varies(self, used: Place) -> bool:
        """Whether it changes along a row. Without folds, any run of elements may be one."""
        return (
            self.kernel.row is None
            and not self.kernel.folded
            or bool(views.axes_in(used.access) & {self.kernel.row, *self.kernel.folded})
        )

    def spread(self, term: int) -> int:
        """A kernel over rows folds, and stores by element, only what depends on the column."""
        if self._is_per_element(term):
            return term
        always = self.test("ge", self.add("column", INT64), self.constant(0, INT64))
        return self.apply("select", always, term, term)

    def _is_per_element(self, term: int) -> bool:
        for known in range(len(self._per_element), term + 1):
            op, _, arguments, _ = self._steps[known]
            is_found = op in ("load", "column") or (
                op != "reduce" and any(self._per_element[x] for x in arguments)
            )
            self._per_element.append(is_found)
        return self._per_element[term]

    def term(self, used: Place) -> int:
        if used not in self._known:
            self._known[used] = self._new_term(used)
        return self._known[used]

    def _new_term(self, used: Place) -> int:
        node, kernel = used.node, self.kernel
        if used == kernel.product:
            return self.add("input", node.dtype)
        is_loaded = node.op == "join" or self.schedule.stored.get(node, kernel) is not kernel
        if is_loaded and node.op not in ("number", "constant"):
            self.loads.append(used)
            slot = len(kernel.outputs) + len(self.loads) - 1
            return self.add("load" if self.varies(used) else "load_row", node.dtype, detail=slot)
        if node.op == "constant":
            return self.constant(node.detail, node.dtype)
        if node.op == "iota":
            return self.add("column", INT64)
        if node.op == "number":
            slot = self._number_slots.setdefault(
                key := (identity(node.detail), node.dtype), len(self.numbers)
            )
            self.numbers += [node] * (slot == len(self.numbers))
            return self.cast(self.add("number", _passed_as(key[1]), detail=slot), node.dtype)
        terms = [*map(self.term, self.schedule.operands[used])]
        if node in self.schedule.unrolled:
            return functools.reduce(functools.partial(self.apply, node.detail[0].combine), terms)
        if node.op == "fold":
            return self.reduce(node.detail[0], self.spread(terms[0]))
        if node.op == "cast":
            return self.cast(terms[0], node.dtype)
        return self.add(node.op, node.dtype, *terms, detail=node.detail)
