"""The program of a block: how it travels, and how a worker makes a trace of it, once.

Its terms travel apart, as numbers. So other sizes and scalars find the same trace on the worker.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from numgemm.api.variants import Variant
from numgemm.capture import Traced
from numgemm.capture.recorder import DEFAULT_TYPES, READ, Kind, Recorder
from numgemm.core.dtypes import FLOATS, DType, native
from numgemm.core.formula import MAXIMUM, MINIMUM, SUM
from numgemm.graph import views
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Source, Term, Values
from numgemm.graph.traces import Result, Trace
from numgemm.graph.views import Sizes

_MOST_PROGRAMS = 256

# For each axis of an array: the axis of the grid of blocks that it is split along, or None if it is whole.
Labels = tuple[int | None, ...]


class Instruction(NamedTuple):
    op: str
    dtype: DType
    shape: Sizes  # A block's own size stands in wherever there is a label.
    labels: Labels
    arguments: tuple[int, ...]
    detail: Any


def task(
    instructions: list[Instruction], outputs: list[int], loads: list[Labels], values: Values, device: Any
) -> Callable[..., Any]:
    """It takes a block of each load."""
    places: dict[Term, int] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, x: Any) -> Any:
            return places.setdefault(x, len(places)) if type(x) is Term else None

    Pickler(file := io.BytesIO()).dump((instructions, outputs))
    # Kernels trust the sizes that they are given, so a task checks those of its blocks.
    expected = {
        x.detail: (x.dtype, [values[size] for size in x.shape]) for x in instructions if x.op == "input"
    }
    described = [
        (labels, *expected.get(place, (None, [None] * len(labels)))) for place, labels in enumerate(loads)
    ]
    return functools.partial(_run, file.getvalue(), tuple([values[x] for x in places]), described, device)


# The rest runs on the workers.


def pick(place: int, further_axes: int, results: tuple[Any, ...]) -> Any:
    return np.asarray(results[place])[(..., *[None] * further_axes)]


def _run(code: bytes, numbers: tuple[Any, ...], described: list[Any], device: Any, *blocks: Any) -> Any:
    arrays, lengths = [], dict[int, int]()
    for block, (labels, dtype, sizes) in zip(blocks, described, strict=True):
        while type(block) is list:  # An axis that the grid lacks comes as a list of its one block.
            (block,) = block
        array = np.asarray(block)
        wanted = [
            size if label is None else lengths.setdefault(label, own)
            for label, size, own in zip(labels, sizes, (*array.shape, *sizes), strict=False)
        ]
        if dtype is not None and (native(array.dtype), [*array.shape]) != (dtype, wanted):
            raise ValueError(
                f"a block has the type {array.dtype} and the shape {array.shape}, "
                f"but its Dask array declares {dtype} and {tuple(wanted)}"
            )
        arrays.append(array[()] if array.dtype == object else array)
    numbers = (*[lengths[label] for label in range(len(lengths))], *numbers)
    variant, read = _variant(code, len(lengths), tuple(map(type, numbers)))
    return variant.run(None, None, device, *numbers, *[arrays[place] for place in read])


@functools.lru_cache(_MOST_PROGRAMS)
def _variant(code: bytes, grid_rank: int, types: tuple[type, ...]) -> tuple[Variant, list[int]]:
    """With the places of the blocks that it takes, after the numbers."""
    graph, terms = Recorder("a block", True), []
    for kind in types:
        leaf = graph.add_leaf("a number", READ, None, True, (Kind(DEFAULT_TYPES[kind], None, kind),))
        terms.append(graph.terms.source(Source(leaf.first_input, None), kind(2)))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Term:
            return terms[grid_rank + place]

    instructions, outputs = Unpickler(io.BytesIO(code)).load()
    nodes: list[Node] = []
    first_inputs: dict[int, int] = {}
    for op, dtype, sizes, labels, arguments, detail in instructions:
        shape = tuple([size if x is None else terms[x] for size, x in zip(sizes, labels, strict=True)])
        if op in ("input", "weights"):
            place, original, part = detail if op == "weights" else (detail, None, 0)
            if place not in first_inputs:
                kinds, form = (
                    (original.kinds, original.format) if original else ((Kind(dtype, len(shape)),), None)
                )
                first_inputs[place] = graph.add_leaf("a block", READ, None, True, kinds, form).first_input
            op, detail = "input", first_inputs[place] + part
        nodes.append(_node(graph, op, dtype, shape, detail, *[nodes[x] for x in arguments]))
    trace = Trace(graph, [Result(nodes[x], nodes[x].dtype) for x in outputs])
    traced = Traced(trace, None, tuple(graph.leaves), (), [], tuple, tuple, {})  # type: ignore[arg-type]
    return Variant(traced), [*first_inputs]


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
