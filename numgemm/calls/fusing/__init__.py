"""Turns a function of NumPy arrays into a trace, by running it once on symbols with a type and a rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numgemm.calls.fusing.graph import Graph, working
from numgemm.calls.fusing.scope import with_traced_math
from numgemm.calls.fusing.symbols import Symbol, symbol, tracing, value_of
from numgemm.calls.fusing.ufuncs import parse_type
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import DType, require_use
from numgemm.lowering.traces import Result, Trace


class Kind(NamedTuple):
    """All that a trace knows of an argument."""

    dtype: DType
    rank: int | None  # None for a scalar on the host
    weak: type | None = None


class Traced(NamedTuple):
    trace: Trace
    captured: tuple[HostArray, ...]  # copies of the arrays that it closes over, which follow its arguments
    container: type | None  # of its results, if that is a tuple

    def collect(self, *results: Any) -> Any:
        """The results, as the function returns them."""
        return results[0] if self.container is None else tuple.__new__(self.container, results)


def _call(function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str]) -> Any:
    """The last of the arguments have the `names`."""
    count = len(arguments) - len(names)
    return with_traced_math(function)(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))


def _argument(graph: Graph, index: int, kind: Kind | None) -> Symbol | None:
    if kind is None:
        return None
    dtype, rank, weak = kind
    require_use("an argument", dtype)
    value = graph.scalar(index, dtype, weak) if rank is None else graph.array(index, dtype, rank)
    return symbol(graph, value, is_argument=True)


def _results(graph: Graph, returned: Any) -> list[Result]:
    listed = returned if isinstance(returned, tuple) else (returned,)
    if not listed or any(x is None or isinstance(x, list | tuple | dict) for x in listed):
        graph.refuse(f"it returns {returned!r}, not an array or a tuple of arrays")
    values = [graph.strong(value_of(graph, x)) for x in listed]
    return [Result(x.term, x.dtype, x.is_reduced) for x in values]


def trace(function: Callable[..., Any], kinds: Sequence[Kind | None], names: Sequence[str]) -> Traced:
    graph = Graph(getattr(function, "__qualname__", repr(function)), len(kinds))
    token = tracing.set(graph)
    try:
        with np.errstate(all="ignore"):
            returned = _call(function, [_argument(graph, *pair) for pair in enumerate(kinds)], names)
        results = _results(graph, returned)
    except Exception:
        if graph.refusal is None:
            raise
    finally:
        tracing.reset(token)
    if graph.refusal is not None:
        raise graph.refusal
    container = type(returned) if isinstance(returned, tuple) else None
    return Traced(Trace(graph.steps(), tuple(results)), tuple(graph.captured), container)


def is_traced(arguments: Sequence[Any]) -> bool:
    return any(isinstance(x, Symbol) for x in arguments)


def for_each_result(out_dtype: Any, count: int) -> tuple[Any, ...]:
    if type(out_dtype) is not tuple:
        return (out_dtype,) * count
    if len(out_dtype) != count:
        raise ValueError(f"out_dtype has {len(out_dtype)} types, but there are {count} results")
    return out_dtype


def inline(
    function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str], out_dtype: Any, placed: bool
) -> Any:
    """A fused function that another one calls."""
    if (graph := tracing.get()) is None:
        raise TypeError("an argument was kept from inside a fused function after that had been traced")
    if placed:
        graph.refuse("it calls a fused function with out= or device=")
    own = functools.partial(symbol, graph, is_argument=True)
    returned = _call(
        function, [own(value_of(graph, x)) if isinstance(x, Symbol) else x for x in arguments], names
    )
    listed = returned if isinstance(returned, tuple) else (returned,)
    results = []
    for result, wanted in zip(listed, for_each_result(out_dtype, len(listed)), strict=True):
        x = graph.strong(value_of(graph, result))
        if wanted is not None:
            dtype = parse_type(graph, "out_dtype", wanted)
            x = x._replace(term=graph.cast(graph.store(x.term, dtype), working(dtype)), dtype=dtype)
        results.append(symbol(graph, x))
    return tuple.__new__(type(returned), results) if isinstance(returned, tuple) else results[0]
