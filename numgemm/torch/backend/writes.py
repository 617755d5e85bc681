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
# A program copies fewer bytes than these in less time than it takes to stop for PyTorch's operator.
_LEAST_CPU_BYTES, _LEAST_GPU_BYTES = 2**18, 2**25


def _stays_in_the_program(scatter: Any) -> bool:
    x = scatter.meta["val"]
    if scatter.target is not _aten.index_copy.default or hint_of(scatter.args[2].meta["val"].numel()) != 1:
        return False
    return hint_of(x.numel()) * x.itemsize < (_LEAST_GPU_BYTES if x.is_cuda else _LEAST_CPU_BYTES)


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
        if target not in tree_leaves(scatter.args[1:]) and not _stays_in_the_program(scatter):
            scatter.target = _IN_PLACE[scatter.target]
            write.replace_all_uses_with(scatter)
            graph.erase_node(write)


def join_copies(graph: fx.Graph) -> None:
    """The last writes of a partitioned graph become one, if each copies a program's result to an input."""
    writes: list[Any] = []
    for node in [*graph.nodes][-2::-1]:
        if node.target is not _aten.copy_.default or node.users or not _is_from_a_program(node):
            break
        writes.insert(0, node)
    if len(writes) > 1:
        with graph.inserting_before(writes[0]):
            graph.call_function(
                _aten._foreach_copy_.default, tuple([[x.args[i] for x in writes] for i in range(2)])
            )
        for node in writes:
            graph.erase_node(node)


def _is_from_a_program(write: Any) -> bool:
    """Such a source is a new tensor, which no other write can change."""
    target, source = write.args[:2]
    is_item = source.target is operator.getitem and isinstance(source.args[0].target, types.FunctionType)
    return target.op == "placeholder" and is_item
