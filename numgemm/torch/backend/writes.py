"""Gives a write into a few rows of an input, such as a cache of keys, back its cost."""

from __future__ import annotations

import operator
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
