"""Finds attention that lies between layers with 8-bit activations, which then runs in bfloat16.

Those layers round each input to a 254th of its row's range, which costs more than bfloat16 does. The keys'
bias is the exception: however large, softmax cancels it, but not its rounding. So it is left out.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from numgemm.torch.backend.rules import rule_for

_aten = torch.ops.aten
_SCALINGS = _aten.mul.Tensor, _aten.mul.Scalar, _aten.div.Tensor, _aten.div.Scalar
_COPIES = _aten.clone.default, *_SCALINGS
BIAS, _ACTIVATIONS = 3, 4  # The places of those arguments of `numgemm::linear`.
_CAP_AND_SINKS = slice(6, 8)  # Likewise of `numgemm::attention`.


class Narrowing(NamedTuple):
    narrow: set[fx.Node]  # Their float32 becomes bfloat16, which only those layers and attention read.
    unbiased: set[fx.Node]  # The layers that give keys.


def narrowing_of(graph: fx.Graph) -> Narrowing:
    found = Narrowing(set(), set())
    for node in graph.nodes:
        if (rule := rule_for(node.target)) and rule.attends and (nodes := _around(node)):
            layer = _source_of(node.args[1])
            if layer.args[BIAS] is None or _cancels_bias(node):
                found.narrow.update(nodes)
                found.unbiased.add(layer)
    return found


def _cancels_bias(attention: Any) -> bool:
    """Whether the bias of the keys' layer only moves all the scores of a row alike, which changes nothing."""
    q, keys, v = attention.args[:3]
    layer, is_own = _source_of(keys), attention.target.namespace == "numgemm"
    if layer in (_source_of(q), _source_of(v)):
        return False
    if is_own and any(x is not None for x in attention.args[_CAP_AND_SINKS]):
        return False
    while keys.target in _COPIES:
        keys = keys.args[0]
    step, features = keys.meta["val"].stride(-2), layer.meta["val"].shape[-1]
    # If only views lie between, that step shows whether all the keys have the same features.
    while keys.target not in _COPIES and keys is not layer:
        keys = keys.args[0]
    return keys is layer and statically_known_true(step % features == 0)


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
    return (before - scaled) | after if is_quantized else set()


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
