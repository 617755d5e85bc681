"""How NumPy would make a value before the first kernel, from constants, numbers and closed-over arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgemm.calls.call import view
from numgemm.calls.complex_views import as_parts, is_complex
from numgemm.capture.recorder import CONSTANT, READ, Leaf, Pool
from numgemm.graph.terms import Term, Values, ancestors

_order = itertools.count()


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """With the function applied to all in it that is no tuple, list, dict or slice."""
    if (kind := type(tree)) is tuple or kind is list:
        return kind([mapped(function, x) for x in tree])
    if kind is dict:
        return {key: mapped(function, x) for key, x in tree.items()}
    if kind is slice:
        return slice(*[mapped(function, x) for x in (tree.start, tree.stop, tree.step)])
    return function(tree)


def items_in(tree: Any) -> list[Any]:
    mapped((found := list[Any]()).append, tree)
    return found


class Recipe:
    """One call of NumPy's. Recipes and terms stand for values among its arguments.

    It comes `after` the last writes to what it reads, and replaying those in order repeats their effect.
    """

    __slots__ = (
        "arguments",
        "depth",
        "function",
        "is_constant",
        "keywords",
        "leaf",
        "needs",
        "order",
        "terms",
    )

    def __init__(
        self, function: Any, arguments: Any = (), keywords: Any = None, after: Sequence[Recipe] = ()
    ) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords or {}
        used = items_in((arguments, keywords))
        self.needs: list[Recipe] = [*[x for x in used if type(x) is Recipe], *after]
        self.terms = [x for x in used if type(x) is Term]
        self.is_constant: bool = not self.terms and all([x.is_constant for x in self.needs])
        self.depth: int = max([x.depth for x in self.needs], default=0) + 1
        self.order = next(_order)
        self.leaf: Leaf | None = None

    @staticmethod
    def of_leaf(leaf: Leaf, is_array: bool) -> Recipe:
        recipe = Recipe(None if not is_array else _read_only if leaf.source == READ else np.array)
        recipe.leaf, recipe.is_constant = leaf, leaf.source == CONSTANT
        return recipe


def _read_only(value: Any) -> Any:
    name = "an array that it closes over"
    site, array = view(name, as_parts(name, value) if is_complex(value) else value)
    found = protected(site.download(array))
    if is_complex(value):
        parts = found if found.strides[-1] == found.itemsize else found.copy()
        return parts.view(f"c{2 * found.itemsize}")[..., 0]
    return found


def protected(x: Any) -> Any:
    if type(x) is np.ndarray:
        (x := x.view()).flags.writeable = False
    return x


class Plan:
    """Works out one recipe, from a call's pool."""

    def __init__(self, last: Recipe, owners: Sequence[Leaf]) -> None:
        found, waiting = {last}, [last]
        while waiting:
            waiting += (new := {*waiting.pop().needs} - found)
            found |= new
        self._recipes = sorted(found, key=lambda x: x.order)
        self._terms, self._owners = ancestors([term for x in found for term in x.terms]), owners
        self.leaves = [x.leaf for x in found if x.leaf is not None]

    def run(self, pool: Pool) -> Any:
        made: dict[Any, Any] = {}
        if self._terms:
            values = Values(functools.partial(pool.value_of, self._owners))
            made = {term: values[term] for term in self._terms}

        def value_of(x: Any) -> Any:
            return made[x] if type(x) is Recipe or type(x) is Term else x

        with np.errstate(all="ignore"):
            for recipe in self._recipes:
                if (leaf := recipe.leaf) is not None:
                    result = pool[leaf.source][leaf.place]
                    result = result if recipe.function is None else recipe.function(result)
                else:
                    arguments, keywords = mapped(value_of, (recipe.arguments, recipe.keywords))
                    result = recipe.function(*arguments, **keywords)
                made[recipe] = result
        return result
