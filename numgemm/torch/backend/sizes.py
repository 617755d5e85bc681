"""PyTorch's symbolic sizes, as a trace's terms."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy import functions

from numgemm.core.sizes import greatest, least
from numgemm.graph.terms import Scalar, apply, on_sizes

_COMBINERS: dict[type, Any] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    **dict.fromkeys((functions.FloorDiv, functions.CleanDiv), functools.partial(apply, operator.floordiv)),
    **dict.fromkeys((functions.Mod, functions.PythonMod), functools.partial(apply, operator.mod)),
    **dict.fromkeys((sympy.Max, functions.Max), functools.partial(apply, on_sizes(greatest))),
    **dict.fromkeys((sympy.Min, functions.Min), functools.partial(apply, on_sizes(least))),
}


def expression_of(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def hint_of(size: int | torch.SymInt) -> int:
    """Its value in the call that PyTorch traced, or 2 if it depends on elements."""
    found = size.node.hint if isinstance(size, torch.SymInt) else size
    return 2 if found is None else int(found)


def symbols_in(graph: fx.Graph) -> dict[Any, fx.Node]:
    """The input that gives each symbol's value."""
    inputs = [x for x in graph.find_nodes(op="placeholder") if isinstance(x.meta.get("val"), torch.SymInt)]
    return {found: x for x in inputs if (found := expression_of(x.meta["val"])).is_Symbol}


def _operands(x: Any) -> tuple[Any, tuple[Any, ...]]:
    if x.is_Pow and x.exp.is_Integer and x.exp > 0:
        return operator.mul, (x.base,) * int(x.exp)
    return _COMBINERS.get(type(x)), x.args


def follows_from(x: Any, symbols: Container[Any]) -> bool:
    if type(x) is int or x.is_Integer or x in symbols:
        return True
    combine, operands = _operands(x)
    return combine is not None and all(follows_from(y, symbols) for y in operands)


def evaluator(x: Any, symbols: Sequence[Any]) -> Callable[[Sequence[Scalar]], Scalar]:
    """It takes the symbols' values, as integers or as terms."""
    if type(x) is int or x.is_Integer:
        value = int(x)
        return lambda values: value
    if x in symbols:
        return operator.itemgetter(symbols.index(x))
    combine, operands = _operands(x)
    parts = [evaluator(y, symbols) for y in operands]
    return lambda values: functools.reduce(combine, [part(values) for part in parts])


def computed(graph: fx.Graph, size: int | torch.SymInt, symbols: Mapping[Any, fx.Node]) -> fx.Node:
    """A new node that works it out from the symbols alone, so that no tensor is stored for its size."""
    evaluate = evaluator(expression_of(size), [*symbols])

    def size_from(*values: int) -> int:
        return evaluate(values)

    node = graph.call_function(size_from, tuple(symbols.values()))
    node.meta["val"] = size
    return node
