"""Arrays whose axes have labels. Transposing, broadcasting and diagonals are then only strides."""

from __future__ import annotations

import math
import string
from collections.abc import Iterable
from typing import NamedTuple

from numgemm.core.dtypes import DType
from numgemm.lowering import elementwise
from numgemm.lowering.operands import Operand, Recipe
from numgemm.lowering.program import Program

LETTERS = string.ascii_uppercase + string.ascii_lowercase  # as NumPy numbers them


class Tensor(NamedTuple):
    """A label is one character. Axes of size 1 are left out."""

    operand: Operand
    strides: dict[str, int]

    @property
    def order(self) -> str:
        """Its labels, with the densest last. An axis that never moves is the least dense."""
        return "".join(sorted(self.strides, key=lambda label: -abs(self.strides[label] or math.inf)))


def among(labels: Iterable[str], others: Iterable[str]) -> str:
    return "".join([label for label in labels if label in others])


def without(labels: Iterable[str], others: Iterable[str]) -> str:
    return "".join([label for label in labels if label not in others])


class Space(NamedTuple):
    """What the steps of one contraction share. Intermediates have the accumulator's type."""

    program: Program
    sizes: dict[str, int]
    accumulator: DType

    def count(self, labels: Iterable[str]) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def labelled(self, operand: Operand, labels: str) -> Tensor:
        strides: dict[str, int] = {}
        shape, steps = self.program.shapes[operand.place], self.program.strides[operand.place]
        for label, size, step in zip(labels, shape, steps, strict=True):
            if size != 1:
                strides[label] = strides.get(label, 0) + step
        return Tensor(operand, strides)

    def new(self, labels: str, dtype: DType | None = None) -> Tensor:
        shape = tuple([self.sizes[label] for label in labels])
        return self.labelled(self.program.new(shape, self.accumulator if dtype is None else dtype), labels)

    def runs(self, labels: str, *holders: Tensor | None) -> list[str]:
        """Groups the labels into runs that are one axis in every holder, the first holder's densest last."""
        held, runs = [x for x in holders if x], [""]
        for label in among(held[0].order, labels) if held else labels:
            if runs[-1] and any(
                x.strides[runs[-1][-1]] != x.strides[label] * self.sizes[label] for x in held
            ):
                runs.append("")
            runs[-1] += label
        return runs

    def view(self, x: Tensor, runs: Iterable[str]) -> Operand:
        """With an axis for each run, along which `x` is broadcast if it lacks it."""
        axes = [(self.count(run), x.strides.get(run[-1:], 0)) for run in runs]
        return self.program.view(x.operand, tuple([n for n, _ in axes]), tuple([step for _, step in axes]))

    def at(self, x: Tensor, label: str, index: int) -> Tensor:
        strides = dict(x.strides)
        return Tensor(self.program.view(x.operand, (), (), index * strides.pop(label)), strides)

    def copy(self, x: Tensor, target: Tensor, negated: bool = False) -> Tensor:
        recipe, dtype = Recipe(), target.operand.dtype
        working = dtype if dtype == x.operand.dtype else self.accumulator
        term = recipe.read(self.view(x, target.strides), working)
        term = recipe.apply("mul", recipe.constant(-1, working), term) if negated else term
        elementwise.store(self.program, self.view(target, target.strides), recipe.fused(term, dtype))
        return target

    def combine(self, op: str, x: Tensor, y: Tensor, target: Tensor) -> Tensor:
        recipe = Recipe()
        terms = [recipe.read(self.view(each, target.strides), self.accumulator) for each in (x, y)]
        fused = recipe.fused(recipe.apply(op, *terms), target.operand.dtype)
        elementwise.store(self.program, self.view(target, target.strides), fused)
        return target
