"""Gives each pass over a product or a broadcast its own copy, so that slabs can serve them all.

The variance of a whole product needs the mean first. Each pass could run in slabs, but not both in the same.
"""

from __future__ import annotations

import copy
from collections.abc import Container

from numgemm.graph.nodes import Node
from numgemm.graph.traces import Trace

_MOST_PASSES = 3


def for_each_pass(trace: Trace, inflated: Container[Node]) -> Trace | None:
    """None if there is one pass, or there are many, or a write comes between them."""
    passes: dict[Node, int] = {}  # how many must end before each node is known
    repeated: set[Node] = set()
    for node in trace.nodes:
        is_pure = node.is_map or node.op == "fold" or (node.op == "call" and node.target is None)
        if is_pure and node in inflated or node.op == "view" and node.base in repeated:
            repeated.add(node)
        ends_pass = node.op == "fold" and node not in repeated and node.arguments[0] in repeated
        passes[node] = max([passes[x] for x in node.arguments], default=0) + ends_pass
    if not 1 < max(passes.values(), default=0) <= _MOST_PASSES:
        return None

    made, last_write, copies = copy.copy(trace), -1, dict[tuple[Node, int | None], Node]()
    made.nodes = []

    def key(node: Node, own_pass: int) -> tuple[Node, int | None]:
        return node, own_pass if node in repeated else None

    def add(last: Node, own_pass: int) -> bool:
        """With all that it needs and this pass still lacks."""
        waiting, lacking = [last], set[Node]()
        while waiting:
            if (node := waiting.pop()) not in lacking and key(node, own_pass) not in copies:
                lacking.add(node)
                waiting += node.arguments
        for node in sorted(lacking, key=lambda x: x.position):
            new = copies[key(node, own_pass)] = copy.copy(node)
            new.arguments, new.position = (
                tuple([copies[key(x, own_pass)] for x in node.arguments]),
                len(made.nodes),
            )
            made.nodes.append(new)
        return all([x.position > last_write for x in lacking])

    results = {x.node for x in trace.results}
    for node in trace.nodes:
        if node not in repeated or node in results:
            if not add(node, max([passes[x] for x in node.arguments], default=0)):
                return None
            last_write = last_write if node.target is None else node.position
    made.results = tuple([x._replace(node=copies[key(x.node, passes[x.node])]) for x in trace.results])
    return made
