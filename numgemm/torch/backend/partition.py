"""Cuts a graph into segments that the table covers, and the operators that PyTorch runs between them.

Views and sizes belong to neither side: each side that needs one makes it again. So a program gives only new
arrays, and whatever PyTorch sees of them has the strides and aliases that it would have had.
A segment writes to no input, but for single slices of caches whose old elements the graph never reads.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from numgemm.torch.backend import sizes
from numgemm.torch.backend.rules import TYPES, rule_for
from numgemm.torch.backend.writes import is_for_a_program, join_copies, writes

REFUSED = "numgemm_refused"  # the key, in a node's `meta`, that leaves it to PyTorch

Step = fx.Node | list[fx.Node]


def partitioned(module: fx.GraphModule, program_for: Callable[[fx.Graph], Any]) -> fx.GraphModule:
    """`program_for` takes a segment's graph, and gives what is called in its place."""
    join_copies(graph := _Partition(module.graph).rewritten(program_for))
    return fx.GraphModule(module, graph)


def _tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


class _Partition:
    def __init__(self, graph: fx.Graph) -> None:
        self._nodes, self._symbols = [*graph.nodes], sizes.symbols_in(graph)
        self._places = {node: place for place, node in enumerate(self._nodes)}
        devices = (x.device for node in self._nodes for x in _tensors_of(node))
        self._device = next((x for x in devices if x.type == "cuda"), torch.device("cpu"))
        self._sizes = {x for x in self._nodes if x.op == "call_function" and self._is_size(x.meta.get("val"))}
        self._views: set[fx.Node] = set()
        self._steps = self._in_steps()

    def _is_size(self, value: Any) -> bool:
        is_integer = isinstance(value, torch.SymInt) or type(value) is int
        return is_integer and sizes.follows_from(sizes.expression_of(value), self._symbols)

    def _is_plain(self, x: Tensor) -> bool:
        """A tensor on the host with no axes is a number, which any device takes."""
        return (
            x.dtype in TYPES
            and x.layout is torch.strided
            and (x.device == self._device or (x.device.type == "cpu" and not x.dim()))
            and all(map(self._is_size, x.shape))
        )

    def _is_covered(self, node: fx.Node) -> bool:
        if node.op != "call_function" or rule_for(node.target) is None or REFUSED in node.meta:
            return False
        if writes(node) and not is_for_a_program(node):
            return False
        results = [x for item in _items_of(node) or [node] for x in _tensors_of(item)]
        operands = [x for given in node.all_input_nodes for x in _tensors_of(given)]
        return bool(results) and all(map(self._is_plain, results + operands))

    def _in_steps(self) -> list[Step]:
        """PyTorch's operators keep their order. One that needs nothing of the open segment goes before it."""
        steps: list[Step] = []
        members: list[fx.Node] = []
        waiting: set[fx.Node] = set()  # for the open segment to run
        placed = set(self._sizes)
        for node in self._nodes:
            if node in placed:
                continue
            must_wait = not waiting.isdisjoint(node.all_input_nodes)
            if self._is_covered(node):
                placed.update(together := [node, *_items_of(node)])
                if rule_for(node.target).is_view:  # type: ignore[union-attr]
                    self._views.update(together)
                    waiting.update(together if must_wait else ())
                else:
                    members += together
                    waiting.update(together)
                continue
            if members and (must_wait or node.op == "output" or writes(node)):
                steps.append(members)
                members, waiting = [], set()
            steps.append(node)
        return steps

    def _behind(self, users: Iterable[fx.Node]) -> set[fx.Node]:
        """Their arguments, and those of each view that is found."""
        waiting, found = [*users], set[fx.Node]()
        while waiting:
            for x in {*waiting.pop().all_input_nodes} - found:
                found.add(x)
                waiting += [x] * (x in self._views)
        return found

    def _in_order(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=self._places.__getitem__)

    def _copy(self, graph: fx.Graph, nodes: Iterable[fx.Node], copies: dict[fx.Node, fx.Node]) -> None:
        for node in self._in_order([x for x in nodes if x not in copies]):
            if node in self._sizes:
                symbols = {name: copies[x] for name, x in self._symbols.items()}
                copies[node] = sizes.computed(graph, node.meta["val"], symbols)
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)

    def rewritten(self, program_for: Callable[[fx.Graph], Any]) -> fx.Graph:
        needs = [self._behind(x) - {*x} if isinstance(x, list) else self._behind([x]) for x in self._steps]
        wanted = set[fx.Node]().union(*needs)
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for step, needed in zip(self._steps, needs, strict=True):
            if not isinstance(step, list):
                self._copy(graph, [*needed, step], copies)
                continue
            in_place = [*filter(writes, step)]
            if (results := [x for x in step if x in wanted and x not in in_place]) or in_place:
                inputs = self._in_order(needed - self._views - self._sizes | {*self._symbols.values()})
                segment = self._subgraph(inputs, [*needed, *step], results)
                call = graph.call_function(program_for(segment), tuple([copies[x] for x in inputs]))
                for place, node in enumerate(results):
                    copies[node] = graph.call_function(operator.getitem, (call, place))
                copies.update({x: copies[x.all_input_nodes[0]] for x in in_place})
        return graph

    def _subgraph(
        self, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node]
    ) -> fx.Graph:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        self._copy(graph, nodes, copies)
        graph.output(tuple([copies[x] for x in results]))
        return graph


def _items_of(node: fx.Node) -> list[fx.Node]:
    """Those that pick one of an operator's several results."""
    return [x for x in node.users if x.target is operator.getitem]
