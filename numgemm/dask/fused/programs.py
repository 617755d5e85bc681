"""The program of a block: how it travels, and how a worker makes a trace of it, once.

Its terms travel apart, as numbers. So other sizes and scalars find the same trace on the worker.
"""

from __future__ import annotations

import functools
import io
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from numgemm.api.variants import Variant
from numgemm.capture import Traced
from numgemm.capture.leaves import Format, describe_weights
from numgemm.capture.recorder import DEFAULT_TYPES, READ, Kind, Leaf, Recorder
from numgemm.containers.packed import sum_columns
from numgemm.core.dtypes import FLOATS, DType, native
from numgemm.core.formula import MAXIMUM, MINIMUM, SUM
from numgemm.core.strides import Shape
from numgemm.graph import views
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Source, Term, Values
from numgemm.graph.traces import Result, Trace
from numgemm.graph.views import Sizes

_MOST_PROGRAMS = 256
_lock = threading.Lock()

# For each axis of an array: the axis of the grid of blocks that it is split along, or None if it is whole.
Labels = tuple[int | None, ...]
Kinds = tuple[tuple[Kind | None, ...], Format | None]  # of a leaf


class Instruction(NamedTuple):
    op: str
    dtype: DType
    shape: Sizes  # A block's own size stands in wherever there is a label.
    labels: Labels
    arguments: tuple[int, ...]
    detail: Any  # An input's is the place of its load, and which part of that it is.


class Load(NamedTuple):
    """What a task expects of one of its blocks."""

    labels: Labels
    sizes: Shape = ()
    dtype: DType | None = None
    weights: Leaf | None = None


def task(
    instructions: list[Instruction], outputs: list[int], loads: list[Load], values: Values, device: Any
) -> Callable[..., Any]:
    """It takes a block of each load."""
    terms: dict[Term, int] = {}
    formats = {id(x.weights.format): place for place, x in enumerate(loads) if x.weights}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, x: Any) -> Any:
            if type(x) is Term:
                return "term", terms.setdefault(x, len(terms))
            return ("format", formats[id(x)]) if id(x) in formats else None

    Pickler(file := io.BytesIO()).dump((instructions, outputs))
    numbers = [x.item() if isinstance(x := values[term], np.generic) else x for term in terms]
    return functools.partial(_run, file.getvalue(), tuple(numbers), tuple(loads), device)


# The rest runs on the workers.


def pick(place: int, further_axes: int, results: tuple[Any, ...]) -> Any:
    return np.asarray(results[place])[(..., *[None] * further_axes)]


def _run(code: bytes, numbers: tuple[Any, ...], loads: Sequence[Load], device: Any, *blocks: Any) -> Any:
    lengths: dict[int, int] = {}
    given, kinds = zip(*[_opened(*pair, lengths) for pair in zip(loads, blocks, strict=True)], strict=True)
    numbers = (*numbers, *[lengths[label] for label in reversed(range(len(lengths)))])
    with _lock:
        known = _variants(code)
        if (variant := known.get(key := (kinds, *map(type, numbers)))) is None:
            variant = known[key] = Variant(_traced(code, numbers, kinds))
    return variant.run(None, None, device, (*numbers, *given))


@functools.lru_cache(_MOST_PROGRAMS)
def _variants(code: bytes) -> dict[Any, Variant]:
    return {}


def _opened(load: Load, block: Any, lengths: dict[int, int]) -> tuple[Any, Kinds]:
    """It adds the block's length along each label. Kernels trust sizes, so it checks them."""
    while type(block) is list:  # An axis that the grid lacks comes as a list of its one block.
        (block,) = block
    if load.weights:  # A worker packs them anew, in the layout that suits it, and without their sums.
        if load.weights.kinds[1] is not None:
            sum_columns(block[()])
        found, parts = describe_weights("weights", block[()])
        return block[()], (tuple([x and x[0] for x in parts]), found)
    array = np.asanyarray(block)
    axes = zip(load.labels, load.sizes, array.shape, strict=False)
    sizes = tuple([size if label is None else lengths.setdefault(label, own) for label, size, own in axes])
    if (native(array.dtype), array.ndim, array.shape) != (load.dtype, len(load.sizes), sizes):
        raise ValueError(
            f"a block has the type {array.dtype} and the shape {array.shape}, "
            f"which is not what its Dask array of {load.dtype} declares"
        )
    return array, ((Kind(native(array.dtype), array.ndim),), None)


def _traced(code: bytes, numbers: Sequence[Any], kinds: Sequence[Kinds]) -> Traced:
    """The numbers end with the block's lengths, that of the first label last."""
    graph, terms = Recorder("a block", True), []
    for x in numbers:
        leaf = graph.add_leaf("a number", READ, None, True, (Kind(DEFAULT_TYPES[type(x)], None, type(x)),))
        terms.append(graph.terms.source(Source(leaf.first_input, None), x))
    leaves = [graph.add_leaf("a block", READ, None, True, *own) for own in kinds]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: tuple[str, int]) -> Any:
            return terms[key[1]] if key[0] == "term" else leaves[key[1]].format

    instructions, outputs = Unpickler(io.BytesIO(code)).load()
    nodes: list[Node] = []
    for op, dtype, sizes, labels, arguments, detail in instructions:
        shape = tuple([size if x is None else terms[~x] for size, x in zip(sizes, labels, strict=True)])
        detail = leaves[detail[0]].first_input + detail[1] if op == "input" else detail
        nodes.append(_node(graph, op, dtype, shape, detail, *[nodes[x] for x in arguments]))
    trace = Trace(graph, [Result(nodes[x], nodes[x].dtype) for x in outputs])
    return Traced(trace, None, tuple(graph.leaves), (), [], tuple, tuple, {})  # type: ignore[arg-type]


def _node(graph: Recorder, op: str, dtype: DType, shape: Sizes, detail: Any, *arguments: Node) -> Node:
    match op:
        case "view":
            return graph.view(arguments[0], shape, detail)
        case "write":
            own = graph.append(Node("own", dtype, shape, arguments[:1]))
            graph.append(
                Node("write", dtype, (), (graph.view(own, arguments[1].shape, detail), arguments[1]))
            )
            return own
        case "call":
            routine, which, first_type = detail
            first = graph.call(routine, first_type, shape, *arguments)
            return graph.make("extra", dtype, shape, first, detail=which) if which else first
        case "count" | "pivot" | "deviations" | "squares":
            return _moments(graph, arguments[0], detail, shape)[op]
        case "powers":
            distances = graph.apply("sub", arguments[0], graph.fold(MAXIMUM, arguments[0], detail))
            return graph.fold(SUM, graph.apply("exp", distances), detail)
        case "place":
            (x, places, nowhere), axes = arguments, detail[1]
            wins = graph.test("eq", x, graph.fold(detail[0], x, axes))
            wins = graph.apply("bitwise_or", wins, graph.test("ne", x, x)) if x.dtype in FLOATS else wins
            return graph.fold(MINIMUM, graph.make("select", dtype, x.shape, wins, places, nowhere), axes)
    return graph.make(op, dtype, shape, *arguments, detail=detail)


def _moments(graph: Recorder, x: Node, axes: Sequence[int], shape: Sizes) -> dict[str, Node]:
    count = graph.number(views.count([x.shape[axis] for axis in axes]), x.dtype)
    pivot = graph.apply("div", graph.fold(SUM, x, axes), count)
    deviation = graph.apply("sub", x, pivot)
    return {
        "count": graph.view(count, shape, ()),
        "pivot": pivot,
        "deviations": graph.fold(SUM, deviation, axes),
        "squares": graph.fold(SUM, graph.apply("mul", deviation, deviation), axes),
    }
