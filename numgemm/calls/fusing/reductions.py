"""NumPy's reductions over the last axis, on traced values. Each keeps that axis, with size 1."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from numgemm.calls.fusing import ufuncs
from numgemm.calls.fusing.graph import Graph, Node, working
from numgemm.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT8, UINT64, DType
from numgemm.core.formula import MAXIMUM, MINIMUM, SUM, Reduction

Reduced = tuple[int, DType]


def _sum(graph: Graph, x: Node, dtype: Any = None) -> Reduced:
    if dtype is not None:
        x = ufuncs.astype(graph, x, dtype)
    wide = x.dtype if x.dtype in FLOATS else UINT64 if x.dtype.kind == "u" else INT64
    result = wide if dtype is None else x.dtype
    return graph.cast(graph.reduce(SUM, graph.convert(x, wide)), working(result)), result


def _as_floats(graph: Graph, x: Node, given: Any) -> Reduced:
    usual = x.dtype if x.dtype in FLOATS else FLOAT64
    dtype = usual if given is None else ufuncs.parse_type(graph, "dtype", given)
    if dtype not in FLOATS:
        graph.refuse(f"it takes a mean or a variance with dtype={dtype}, which is no float")
    return graph.convert(x, dtype), dtype


def _average(graph: Graph, term: int, count: int) -> int:
    return graph.apply("div", graph.reduce(SUM, term), graph.number(count, graph.dtype(term)))


def _mean(graph: Graph, x: Node, dtype: Any = None) -> Reduced:
    term, result = _as_floats(graph, x, dtype)
    return _average(graph, term, graph.length(x)), result


def _var(graph: Graph, x: Node, dtype: Any = None, ddof: Node | None = None) -> Reduced:
    (term, result), count = _as_floats(graph, x, dtype), graph.length(x)
    deviation = graph.apply("sub", term, _average(graph, term, count))
    if ddof is not None:
        if not ddof.weak:
            graph.refuse("its ddof is not a Python number")
        count = graph.python(max, graph.python(operator.sub, count, ddof.term), graph.python_constant(0))
    return _average(graph, graph.apply("mul", deviation, deviation), count), result


def _std(graph: Graph, x: Node, **options: Any) -> Reduced:
    term, dtype = _var(graph, x, **options)
    return graph.apply("sqrt", term), dtype


def _comparable(graph: Graph, x: Node) -> int:
    return graph.convert(x, UINT8 if x.dtype == BOOL else x.dtype)


def _extreme(reduction: Reduction) -> Callable[[Graph, Node], Reduced]:
    return lambda graph, x: (
        graph.cast(graph.reduce(reduction, _comparable(graph, x)), working(x.dtype)),
        x.dtype,
    )


def _place_of(reduction: Reduction) -> Callable[[Graph, Node], Reduced]:
    def first_place(graph: Graph, x: Node) -> Reduced:
        term = _comparable(graph, x)
        wins = graph.test("eq", term, graph.reduce(reduction, term))
        if x.dtype in FLOATS:  # a row with a NaN has it as its extreme, which equals nothing
            wins = graph.apply("bitwise_or", wins, graph.test("ne", term, term))
        places = graph.apply("select", wins, graph.add("column", INT64), graph.constant(2**62, INT64))
        return graph.reduce(MINIMUM, places), INT64

    return first_place


# Each with NumPy's parameters after the array, in order.
REDUCTIONS: dict[str, tuple[Callable[..., Reduced], str]] = {
    "sum": (_sum, "axis dtype out keepdims"),
    "mean": (_mean, "axis dtype out keepdims"),
    "var": (_var, "axis dtype out ddof keepdims"),
    "std": (_std, "axis dtype out ddof keepdims"),
    "max": (_extreme(MAXIMUM), "axis out keepdims"),
    "min": (_extreme(MINIMUM), "axis out keepdims"),
    "argmax": (_place_of(MAXIMUM), "axis out keepdims"),
    "argmin": (_place_of(MINIMUM), "axis out keepdims"),
}


def reduce(graph: Graph, name: str, x: Node, axis: Any = None, keepdims: Any = False, **options: Any) -> Node:
    axes = range(x.rank) if axis is None else axis if type(axis) is tuple else [axis]
    if not x.rank or [*map(operator.index, axes)] not in ([-1], [x.rank - 1]):
        graph.refuse(
            f"it takes the {name} of {x.rank} dimensions with axis={axis}, not over the last axis alone"
        )
    if x.is_reduced:
        graph.refuse(f"it takes the {name} over another axis than the last, which a reduction has taken away")
    term, dtype = REDUCTIONS[name][0](graph, x, **options)
    if keepdims:
        return Node(term, dtype, x.rank)
    return Node(graph.apply("drop", term), dtype, x.rank - 1, is_reduced=True)
