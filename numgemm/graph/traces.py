"""A finished graph, with its terms sorted by when a call needs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numgemm.core.dtypes import DType
from numgemm.graph.nodes import Graph, Node
from numgemm.graph.terms import Scalar, Term, ancestors


class Result(NamedTuple):
    node: Node
    dtype: DType  # NumPy's. The node may have float32 in place of a narrower float
    is_complex: bool = False  # Its last axis then has the two parts.


class Trace:
    """Lowering works out the `geometry` for each set of sizes, and a run works out the `arithmetic`.

    An integer that reaches a shape or an index is `steering`: lowering takes it as one more size.
    """

    def __init__(self, graph: Graph, results: Sequence[Result]) -> None:
        self.results = tuple(results)
        self.nodes = _live(graph.nodes, self.results)
        self.guards = graph.terms.guards
        self.terms = list(graph.terms.made.values())
        shaping = set(ancestors([*graph.checks, *_sizes_in(self.nodes)]))
        self.steering = [x.source.input for x in self.terms if x in shaping and _is_number(x)]
        for term in self.terms:
            is_size = term.function is None and not _is_number(term)
            if is_size or (
                term.keeps_sizes and all([x in shaping for x in term.arguments if type(x) is Term])
            ):
                shaping.add(term)
        self.geometry = [x for x in self.terms if x in shaping]
        numbers = [x.detail for x in self.nodes if x.op == "number"]
        numbers += [number for x in self.nodes if x.op == "call" for number in x.detail.numbers]
        unchecked = [x for x in self.terms if x not in shaping and (x.function or x in self.guards)]
        self.arithmetic = ancestors([*numbers, *unchecked])
        targets = [x.target.root for x in self.nodes if x.target is not None]
        self.written = sorted({x.detail for x in targets if x.op == "input"})
        reshapes = [x for x in self.nodes if x.op == "reshape" and x.root.op == "input"]
        self.reshaped_and_written = {x.root.detail: x.line for x in reshapes if x.root.detail in self.written}
        self.schedules: dict[Any, list[Any]] = {}  # which `graph/fusion.py` has made for it


def _is_number(x: Term) -> bool:
    return x.function is None and x.source.axis is None


def _sizes_in(nodes: Sequence[Node]) -> Iterator[Scalar]:
    for node in nodes:
        yield from node.shape
        for start, steps in node.detail if node.op == "view" else ():
            yield from (start, *[step for _, step in steps])


def _live(nodes: Sequence[Node], results: Sequence[Result]) -> list[Node]:
    """Those that lead to a result, or to a write that the caller or a later node sees."""
    needed = {x.node for x in results}
    read = {x.node.root for x in results}
    for node in reversed(nodes):
        target = node.target
        if node in needed or (target is not None and (target.root.op == "input" or target.root in read)):
            needed.update((node, *node.arguments))
            read.update([x.root for x in node.arguments])
    return [x for x in nodes if x in needed]
