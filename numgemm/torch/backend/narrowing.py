"""Finds attention that lies between layers with 8-bit activations, which then runs in bfloat16.

Those layers round each input to a 254th of its row's range. bfloat16 rounds less, and multiplies sooner.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from numgemm.torch.backend.rules import rule_for

_aten = torch.ops.aten
_SCALINGS = _aten.mul.Tensor, _aten.mul.Scalar, _aten.div.Tensor, _aten.div.Scalar
_ACTIVATIONS = 4  # The place of that argument of `numgemm::linear`.


def narrowed(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose float32 results become bfloat16. Nothing but those layers and attention reads them."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if (rule := rule_for(node.target)) and rule.attends:
            found |= _around(node)
    return found


def _around(attention: Any) -> set[fx.Node]:
    operands, others = attention.args[:3], (attention.args[3:], attention.kwargs)
    sources = {*map(_source_of, operands)}
    if not all(_quantizes(x) and x.meta["val"].dtype is torch.float32 for x in sources):
        return set()
    before, after = _carried(sources), _carried([attention])
    reads_more: list[fx.Node] = []
    fx.node.map_arg(others, reads_more.append)
    if _readers(before) != {attention} or before.intersection(reads_more):
        return set()
    is_quantized = all(_quantizes(x) and after.isdisjoint(x.all_input_nodes[1:]) for x in _readers(after))
    # A scaling joins its layer's epilogue only if nothing is rounded between them.
    scaled = {x for x in sources if all(user.target in _SCALINGS for user in x.users)}
    return before - scaled | after if is_quantized else set()


def _quantizes(node: fx.Node) -> bool:
    return node.target is torch.ops.numgemm.linear.default and node.args[_ACTIVATIONS] is not None


def _carries(node: fx.Node) -> bool:
    """Whether it only moves or scales its first argument's elements."""
    if node.target in _SCALINGS:
        return isinstance(node.args[1], int | float)
    rule = rule_for(node.target)
    return node.target in (operator.getitem, _aten.clone.default) or bool(rule and rule.is_view)


def _source_of(node: Any) -> fx.Node:
    return _source_of(node.args[0]) if _carries(node) else node


def _carried(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """They, and all that carry their elements on."""
    return {y for x in nodes for y in (x, *_carried(filter(_carries, x.users)))}


def _readers(nodes: set[fx.Node]) -> set[fx.Node]:
    return {user for x in nodes for user in x.users} - nodes
