"""Makes the writes into inputs, such as caches of keys, cheap: they touch few rows, or run as one call."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from numgemm.torch.backend.sizes import hint_of

_aten = torch.ops.aten
_IN_PLACE = {
    _aten.index_copy.default: _aten.index_copy_.default,
    _aten.index_put.default: _aten.index_put_.default,
}
# A GPU's program copies fewer bytes than these in less time than it takes to stop for PyTorch's operator.
_LEAST_GPU_BYTES = 2**25


def writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_at_one_place(scatter: Any) -> bool:
    return [*map(hint_of, scatter.args[2].meta["val"].shape)] == [1]


def _copies_whole(scatter: Any) -> bool:
    x = scatter.meta["val"]
    is_small = x.is_cuda and hint_of(x.numel()) * x.itemsize < _LEAST_GPU_BYTES
    return is_small and scatter.target is _aten.index_copy.default and _is_at_one_place(scatter)


def is_for_a_program(write: Any) -> bool:
    """A program on the CPU writes one slice itself."""
    if write.target is not _aten.index_copy_.default or not _is_at_one_place(write):
        return False
    return (x := write.meta["val"]).is_cpu and x.dim() == write.args[3].meta["val"].dim() > 0


def _base_of(node: Any) -> fx.Node:
    is_view = node.target in (operator.getitem, _aten._unsafe_view.default) or getattr(
        node.target, "is_view", False
    )
    return _base_of(node.args[0]) if is_view else node


def scatter_in_place(graph: fx.Graph) -> None:
    """AOTAutograd scatters into a copy, and copies that back. That matters only if both arrays are seen."""
    returned = {*map(_base_of, graph.output_node().all_input_nodes)}
    for write in graph.find_nodes(op="call_function", target=_aten.copy_.default):
        target, scatter = write.args[:2]
        if scatter.target not in _IN_PLACE or scatter in returned or {*target.users} != {scatter, write}:
            continue
        if target not in tree_leaves(scatter.args[1:]) and not _copies_whole(scatter):
            scatter.target = _IN_PLACE[scatter.target]
            write.replace_all_uses_with(scatter)
            graph.erase_node(write)


def join_copies(graph: fx.Graph) -> None:
    """The last writes of a partitioned graph become one, if each copies a program's result to an input."""
    copies: list[Any] = []
    for node in [*graph.nodes][-2::-1]:
        if node.target is not _aten.copy_.default or node.users or not _is_from_a_program(node):
            break
        copies.insert(0, node)
    if len(copies) > 1:
        with graph.inserting_before(copies[0]):
            graph.call_function(
                _aten._foreach_copy_.default, tuple([[x.args[i] for x in copies] for i in range(2)])
            )
        for node in copies:
            graph.erase_node(node)


def _is_from_a_program(write: Any) -> bool:
    """Such a source is a new tensor, which no other write can change."""
    target, source = write.args[:2]
    is_item = source.target is operator.getitem and isinstance(source.args[0].target, types.FunctionType)
    return target.op == "placeholder" and is_item
