"""Lowers a trace: to one launch, or to one for each reduction and result where the shapes share no rows."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from numgemm.core.dtypes import BY_NAME, DType
from numgemm.core.formula import Formula
from numgemm.core.sweeps import Sweeps
from numgemm.lowering import elementwise, rows
from numgemm.lowering.operands import Argument, BoundFormula, Operand, Recipe, Slots
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination
from numgemm.lowering.traces import Result, Scalars, Trace, common_shape, shapes_of


class Request(NamedTuple):
    trace: Trace
    arguments: tuple[Argument | None, ...]
    outs: tuple[Operand | None, ...]
    dtypes: tuple[DType, ...]


class Role(IntEnum):
    """How a term's axes line up with those of the rows."""

    ELEMENT = 0
    KEPT = 1  # its last axis has size 1
    DROPPED = 2  # it has only the outer axes


Use = tuple[int, Role]


def uses(steps: Formula, wanted: Iterable[Use], known: Container[int] = ()) -> list[Use]:
    """In order, all that a kernel computes for `wanted`. It looks behind no term that is `known`."""
    found = set(wanted)
    waiting = list(found)
    while waiting:
        term, role = waiting.pop()
        if term not in known:
            behind = set(_operands(steps, term, role)) - found
            found |= behind
            waiting += behind
    return sorted(found)


def _operands(steps: Formula, term: int, role: Role) -> list[Use]:
    op, _, operands, _ = steps[term]
    role = Role.ELEMENT if op == "reduce" else Role.KEPT if op == "drop" else role
    return [(x, role) for x in operands[: {"number": 0, "into": 1}.get(op)]]


def natural_use(result: Result) -> Use:
    return result.term, Role.DROPPED if result.is_reduced else Role.ELEMENT


def lower(program: Program, request: Request) -> None:
    lowering = _Lowering(program, request)
    if not lowering.in_one_launch():
        lowering.step_by_step()


class _Lowering:
    def __init__(self, program: Program, request: Request) -> None:
        trace, self.arguments, self.outs, self.dtypes = request
        self.program, self.steps, self.results = program, trace.steps, trace.results
        self.shapes = shapes_of(trace, [() if x is None else program.shape(x) for x in self.arguments])
        self.scalars = Scalars(trace, self.shapes, self.arguments)
        program.lengths = self.scalars.lengths
        self.natural = [*map(natural_use, self.results)]
        self.reductions = [use for use in uses(self.steps, self.natural) if self.steps[use[0]].op == "reduce"]
        self.stored: dict[int, Operand] = {}  # reductions that an earlier launch has left in memory
        self.read_by_row: set[Operand] = set()

    def in_one_launch(self) -> bool:
        frames = [self.shapes[x.term] + (1,) * x.is_reduced for x in self.results]
        swept = [self.shapes[self.steps[term].arguments[0]] for term, _ in self.reductions]
        shape = common_shape(frames + swept)
        if shape is None or any(x[-1] != shape[-1] for x in swept):
            return False
        if any(role is Role.DROPPED for _, role in self.reductions):
            return False
        wanted = []
        for (term, role), frame in zip(self.natural, frames, strict=True):
            frame = (1,) * (len(shape) - len(frame)) + frame
            if frame != shape and not (swept and frame == (*shape[:-1], 1)):
                return False
            wanted.append((term, Role.KEPT if frame != shape and role is Role.ELEMENT else role))

        if not swept and len(wanted) == 1:
            fused = self._fused(wanted, self.dtypes, over_rows=False)
            elementwise.store(self.program, self._destination(0, ()), fused)
            return True
        fused = self._fused(wanted, self.dtypes, over_rows=True)
        sweeps = Sweeps(fused.formula)
        if any(fused.formula[x].arguments[0] not in sweeps.per_element for x in sweeps.terms("reduce")):
            return False
        by_row = {fused.formula[term].detail for term in sweeps.row_writes}
        targets = [
            self._destination(slot, self.arguments if slot in by_row else self.read_by_row)
            for slot in range(len(wanted))
        ]
        rows.store(self.program, shape, targets, fused, -1 if swept else None)
        return True

    def step_by_step(self) -> None:
        targets = [self._destination(slot, self.arguments) for slot in range(len(self.results))]
        filled = [use for use in self.natural if 0 not in self.shapes[use[0]]]
        for term in sorted({term for term, _ in uses(self.steps, filled) if self.steps[term].op == "reduce"}):
            step = self.steps[term]
            kept = self.program.new(self.shapes[term], BY_NAME[step.dtype])
            fused = self._fused([(term, Role.KEPT)], [kept.dtype], over_rows=True)
            rows.store(self.program, self.shapes[step.arguments[0]], [kept], fused)
            self.stored[term] = kept
        for use, target in zip(self.natural, targets, strict=True):
            if use in filled:
                elementwise.store(self.program, target, self._fused([use], [target.dtype], over_rows=False))

    def _destination(self, slot: int, exclusive: Container[object]) -> Operand:
        result, out = self.results[slot], self.outs[slot]
        target = destination(self.program, out, self.shapes[result.term], self.dtypes[slot], None, exclusive)
        return self._view(target, Role.DROPPED) if result.is_reduced else target

    def _view(self, x: Operand, role: Role) -> Operand:
        added = role is Role.DROPPED
        shape, strides = self.program.shapes[x.place], self.program.strides[x.place]
        return self.program.view(x, shape + (1,) * added, strides + (0,) * added)

    def _fused(self, wanted: Sequence[Use], dtypes: Sequence[DType], over_rows: bool) -> BoundFormula:
        recipe = Recipe(Slots(results=len(wanted)))
        terms: dict[Use, int] = {}
        for use in uses(self.steps, wanted, self.stored):
            term, role = use
            op, name, operands, detail = self.steps[term]
            if op == "load" or term in self.stored:
                x = self.stored.get(term) or self.arguments[detail]  # type: ignore[call-overload]
                if role is not Role.ELEMENT:  # its view has a slot of its own
                    self.read_by_row.add(x)
                    x = self._view(x, role)
                terms[use] = recipe.read(x, x.dtype, per_row=over_rows and role is not Role.ELEMENT)
            elif op == "number":
                terms[use] = recipe.read(self.scalars.numbers[operands[0]], BY_NAME[name])
            else:
                given = [terms[x] for x in _operands(self.steps, term, role)]
                is_alias = op in ("drop", "into")
                terms[use] = given[0] if is_alias else recipe.add(op, BY_NAME[name], *given, detail=detail)
        results = [(terms[use], dtype) for use, dtype in zip(wanted, dtypes, strict=True)]
        fused = recipe.fused_rows(*results) if over_rows else recipe.fused(*results[0])
        return fused._replace(packer=self.scalars.packer(list(recipe.slots.numbers)))
