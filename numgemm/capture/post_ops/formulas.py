"""Writes a post-op's nodes as a formula, whose floats all take the type of the epilogue that it joins."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from numgemm.capture import host
from numgemm.capture.recipes import Recipe, items_in, mapped
from numgemm.capture.recorder import current
from numgemm.capture.symbols import Array, term_of
from numgemm.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from numgemm.core.formula import FormulaBuilder
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, apply, hint, identity, settle

Element = tuple[Node, tuple[int, ...]]

NOT_ELEMENTWISE = "it does not treat each element by itself"
_MOST_UNROLLED = 256  # elements of a reduction


class Writer(FormulaBuilder):
    """It takes small arrays apart, such as a polynomial's coefficients."""

    def __init__(self, argument: Node) -> None:
        super().__init__()
        self.numbers: dict[int, Scalar] = {}  # of each `constant` step
        self._argument = argument
        self._known: dict[Element, int] = {_at(argument, (0,)): self.add("input", FLOAT64)}
        self._recipes: dict[Node, Recipe] = {}
        self._derived: dict[Any, Scalar] = {}

    def note(self, operand: Array) -> None:
        """The host works out what does not depend on the argument, unless a write may change it."""
        if operand._recipe and (node := operand._node).root.op not in ("number", "constant", "own"):
            if not self._is_along_argument(node) and (recipe := host.recipe_of(np.asarray, (operand,))):
                self._recipes[node] = recipe

    def _is_along_argument(self, node: Node) -> bool:
        """The argument of a fused function is a vector, whose length is a term of its own."""
        return any(size in node.shape for size in self._argument.shape)

    def number(self, x: Scalar, dtype: DType) -> int:
        kind = float if dtype in FLOATS else int
        x = x if type(hint(x)) is kind else apply(kind, x)
        self.numbers[step := self.add("constant", dtype, detail=identity(x))] = x
        return step

    def step_of(self, x: Array) -> int:
        self.note(x)
        node = x._value.term
        if node.shape != self._argument.shape and any(settle(size) != 1 for size in node.shape):
            current().refuse(f"it has an array of shape {node.shape} where one number is needed")
        waiting = [first := (node, (0,) * len(node.shape))]
        while waiting:  # A long function would be too deep for recursion.
            if waiting[-1] in self._known:
                waiting.pop()
            elif unknown := [x for x in self._parts(*waiting[-1]) if x not in self._known]:
                waiting += reversed(unknown)
            else:
                self._known[waiting[-1]] = self._new_step(*waiting[-1])
        return self._known[first]

    def _parts(self, node: Node, index: tuple[int, ...]) -> list[Element]:
        if node in self._recipes or node.op in ("input", "iota") and not self._is_along_argument(node):
            return []
        if node.is_map and node.op != "argument":
            return [_at(x, index) for x in node.arguments]
        if node.op == "iota" or any(map(self._is_along_argument, node.arguments)):
            current().refuse(NOT_ELEMENTWISE)
        if node.op == "view":
            places = [start + sum([n * index[axis] for axis, n in steps]) for start, steps in node.detail]
            return [(node.arguments[0], tuple(map(settle, places)))]
        sizes = [[*map(settle, x.shape)] for x in node.arguments]
        if node.op == "reshape":
            flat = np.ravel_multi_index(index, [*map(settle, node.shape)]) if index else 0
            return [(node.arguments[0], tuple(map(int, np.unravel_index(flat, sizes[0]))))]
        if node.op == "join":
            axis, place = node.detail, [*index]
            for part, shape in zip(node.arguments, sizes, strict=True):
                if place[axis] < shape[axis]:
                    return [_at(part, tuple(place))]
                place[axis] -= shape[axis]
        if node.op == "fold" and 0 < math.prod(sizes[0]) <= _MOST_UNROLLED:
            spans = [range(n) if axis in node.detail[1] else [index[axis]] for axis, n in enumerate(sizes[0])]
            return [(node.arguments[0], place) for place in itertools.product(*spans)]
        current().refuse("it has a product, a long reduction or a write, which a post-op cannot hold")

    def _new_step(self, node: Node, index: tuple[int, ...]) -> int:
        dtype = FLOAT64 if node.dtype == FLOAT32 else node.dtype
        if node in self._recipes or node.op == "input":
            return self.number(self._on_the_host(node, index), dtype)
        if node.op in ("number", "constant", "iota"):
            return self.number(index[0] if node.op == "iota" else node.detail, dtype)
        steps = [self._known[x] for x in self._parts(node, index)]
        if node.op == "fold":
            return functools.reduce(functools.partial(self.apply, node.detail[0].combine), steps)
        if node.op == "cast" and dtype == FLOAT64 and steps[0] in self.numbers:
            return self.number(self.numbers[steps[0]], dtype)
        if node.op == "cast" or not node.is_map:
            return self.cast(steps[0], dtype)
        op = "python_power" if node.op == "numpy_power" and dtype == FLOAT64 else node.op
        return self.add(op, dtype, *steps, detail=node.detail)

    def _on_the_host(self, node: Node, index: tuple[int, ...]) -> Scalar:
        recorder = current()
        if (recipe := self._recipes.get(node)) is None:
            leaf = recorder.owners[node.detail]
            is_written = any(x.target is not None and x.target.root is node for x in recorder.nodes)
            if leaf.is_argument or leaf.format or is_written:
                recorder.refuse(f"a post-op's function reads {leaf.name}: pass that as ng.Binary's operand")
            recipe = Recipe.of_leaf(leaf, is_array=True)
        # Each path makes recipes of its own, which must give the same terms.
        if (key := (_outline(recipe), index)) not in self._derived:
            self._derived[key] = term_of(host.derive(_element, recipe, index))
        return self._derived[key]


def _at(node: Node, index: tuple[int, ...]) -> Element:
    """The element that broadcasts to the index."""
    own = index[len(index) - len(node.shape) :]
    return node, tuple([i if i and settle(size) != 1 else 0 for i, size in zip(own, node.shape, strict=True)])


def _element(x: Any, index: tuple[int, ...]) -> float | int:
    return (float if x.dtype in FLOATS else int)(x[index])


def _outline(x: Any) -> Any:
    if type(x) is not Recipe:
        return (x.dtype, x.shape, x.tobytes()) if type(x) is np.ndarray else identity(x)
    if (leaf := x.leaf) is not None:
        return _outline(current().pool.constant[leaf.place]) if x.is_constant else leaf
    given = (x.arguments, x.keywords)
    layout = repr(mapped(lambda _: 0, given))
    used = items_in(given)
    return x.function, layout, *map(_outline, used), *[y for y in x.needs if not any(y is z for z in used)]
