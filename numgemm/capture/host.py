"""Work that NumPy does on the host: once on constants, and otherwise before each call's first kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numgemm.calls import complex_views
from numgemm.capture import leaves
from numgemm.capture.compounds import Complex, plain_arrays_in
from numgemm.capture.leaves import Numbers, is_leaf
from numgemm.capture.recipes import Plan, Recipe, items_in, mapped, protected
from numgemm.capture.recorder import CONSTANT, DERIVED, Pool, Unsupported, current
from numgemm.capture.symbols import Array, Block, Number, Symbol, term_of
from numgemm.core.errors import Stale
from numgemm.core.tensors import is_tensor
from numgemm.graph.terms import Term, apply

_MOST_FOLDED = 2**16  # elements of a constant that is worked out while tracing
_DEEPEST_FOLDED = 64  # Each fold starts from the first step, which in a loop would take quadratic time.


def recipe_of(function: Any, arguments: Any, keywords: Any = None) -> Recipe | None:
    """None if it needs the elements of an argument."""
    after, is_host = [], True

    def reference(x: Any) -> Any:
        nonlocal is_host
        if (kind := type(x)) is Number:
            return term_of(x)
        if kind is Array or kind is Block:
            root = x._storage.root
            is_host &= x._recipe is not None and root.is_host
            after.extend([root.last_write] if root.last_write else [])
            return x._recipe
        if kind is Complex:
            mapped(reference, plain_arrays_in(x))
            return x._recipe
        if issubclass(kind, Symbol):
            is_host &= kind is Numbers and x._recipe is not None
            return getattr(x, "_recipe", None)
        if isinstance(x, tuple | list):  # a named tuple, or a stand-in for a list from outside
            return mapped(reference, tuple(x) if isinstance(x, tuple) else [*x])
        return x.copy() if kind is np.ndarray else x

    arguments, keywords = mapped(reference, (arguments, keywords))
    return Recipe(function, arguments, keywords, after) if is_host else None


def comes_of_tensors(x: Any) -> bool:
    """Whether `x` is made of closed-over arrays alone, among which is one of PyTorch's tensors."""
    recorder = current()
    if recorder.is_inside or (recipe := getattr(x, "_recipe", None)) is None:
        return False
    closed_over = [y for y in Plan(recipe, recorder.owners).leaves if not y.is_argument]
    return any(is_tensor(recorder.pool[y.source][y.place]) for y in closed_over)


def give_recipes(result: Any, recipe: Recipe) -> None:
    if type(result) in (Array, Block, Complex):
        leaves.give_recipe(result, recipe)
    elif type(result) is tuple or type(result) is list:
        for index, item in enumerate(result):
            give_recipes(item, Recipe(operator.getitem, (recipe, index)))


def fold(x: Array) -> None:
    """Has a small array that was computed from constants become one, so that no kernel computes it."""
    root = x._storage.root
    if root.origin is None or not root.is_host or not root.origin.is_constant or root.node.base.op == "input":
        return
    if root.reshapes and root.last_write:  # One that is a copy must keep the values from before that write.
        return
    sizes, is_filled = root.node.shape, not root.node.base.shape and not root.node.base.arguments
    if is_filled or any(type(size) is Term for size in sizes) or np.prod(sizes, dtype=float) > _MOST_FOLDED:
        return
    recipe = Recipe(np.asarray, (root.origin,), after=[root.last_write] if root.last_write else [])
    is_narrow = x._dtype != root.node.dtype  # Those floats keep their rule on rounding.
    if recipe.is_constant and not is_narrow and recipe.depth <= _DEEPEST_FOLDED:
        recorder = current()
        value = Plan(recipe, recorder.owners).run(recorder.pool)
        if value.dtype == x._dtype and value.shape == sizes:  # NumPy 1 has other types.
            root.rebind(leaves.constant(value)._node)


class Step(NamedTuple):
    """It adds the leaves of its result to a call's pool. All else in that result must stay as it was."""

    plan: Plan
    outline: Any  # or the type of the error that it raised, which the function caught

    def run(self, pool: Pool) -> None:
        try:
            is_alike = _outline(self.plan.run(pool), pool.derived) == self.outline
        except Exception as error:  # A new trace raises it again, where the function may catch it.
            is_alike = type(error) is self.outline
        if not is_alike:
            raise Stale


def _outline(value: Any, found: list[Any]) -> Any:
    if isinstance(value, tuple | list):
        return type(value), [_outline(x, found) for x in value]
    if is_leaf(value):
        found.append(value)
        return type(value)
    if value is not None and not isinstance(value, bool | str | np.dtype):
        raise Unsupported(f"NumPy gives it a {type(value).__name__}, which it cannot follow")
    return type(value), value


def _rebuilt(value: Any, symbol_for: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        items = [_rebuilt(x, symbol_for) for x in value]
        return items if isinstance(value, list) else tuple.__new__(type(value), items)
    return symbol_for(value) if is_leaf(value) else value


def _on_protected(function: Any, shares: list[bool], /, *arguments: Any, **keywords: Any) -> Any:
    """The graph would not see what it wrote to an argument."""
    result = function(*mapped(protected, arguments), **mapped(protected, keywords))
    if not shares:
        given, made = (
            [x for x in items_in(tree) if type(x) is np.ndarray] for tree in ((arguments, keywords), result)
        )
        shares.append(any(np.may_share_memory(x, y) for x in given for y in made))
    return result


def derive(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """The function's result, with symbols for its arrays and for the numbers that may change."""
    recorder, shares = current(), list[bool]()
    recipe = recipe_of(functools.partial(_on_protected, function, shares), arguments, keywords)
    if recipe is None:
        raise Unsupported("it needs the values of an array's elements")
    given = items_in((arguments, keywords))
    if not recipe.is_constant and any(callable(x) and not isinstance(x, type | np.ufunc) for x in given):
        raise Unsupported("it hands NumPy a function of its own")
    try:
        value = (plan := Plan(recipe, recorder.owners)).run(recorder.pool)
    except Exception as error:
        recorder.host_steps += [] if recipe.is_constant else [Step(plan, type(error))]
        raise
    if recipe.is_constant:
        result = _rebuilt(value, _constant_or_itself)
    else:
        recorder.host_steps.append(Step(plan, _outline(value, [])))
        result = _rebuilt(value, _derived)
    for x in given + items_in(result) if shares[0] else ():
        for array in plain_arrays_in(x):
            array._storage.root.is_detached = True
    return result


def symbol_for(value: Any, name: str, source: int, is_argument: bool = False) -> Any:
    """A complex scalar is taken apart on the host, so that its parts enter as two numbers."""
    if not complex_views.is_complex(value):
        return leaves.symbol_for(value, name, source, is_argument)
    if not isinstance(value, complex | np.generic):
        return leaves.complex_array(value, name, source, is_argument)
    whole = numbers_symbol(value, name, source)
    real, imag = derive(operator.attrgetter("real", "imag"), whole)
    if type(real) is Number:
        return Number(apply(complex, term_of(real), term_of(imag)))
    (symbol := Complex(real, imag))._recipe = whole._recipe
    return symbol


def _derived(value: Any) -> Any:
    try:
        return symbol_for(value, "a result of NumPy's", DERIVED)
    except TypeError as error:
        raise Unsupported(str(error)) from None


def _constant_or_itself(value: Any) -> Any:
    """An array that no kernel can hold stays NumPy's."""
    try:
        return leaves.constant(value) if type(value) is np.ndarray else value
    except Unsupported:
        return value


def numbers_symbol(value: Any, name: str, source: int) -> Numbers:
    leaf = current().add_leaf(name, source, value, source != CONSTANT, ())
    symbol: Numbers = Numbers(
        type(value),
        functools.cache(lambda: derive(functools.partial(_as_array, name), symbol)),
        functools.cache(lambda: derive(_as_items, symbol)),
        Recipe.of_leaf(leaf, is_array=False),
    )
    return symbol


def _as_array(name: str, items: Any) -> Any:
    return np.array(items) if complex_views.is_complex(items) else leaves.view_as_stored(name, items)[1]


def _as_items(items: Any) -> Any:
    return items if type(items) is tuple else list(items)
