"""Turns a segment's arguments into the values that its program reads, in little time for each."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from numgemm.core.arrays import picker
from numgemm.cpu.sites import TORCH
from numgemm.torch.backend.rules import rule_for
from numgemm.torch.backend.writes import writes
from numgemm.torch.handles import matrix_for, matrix_of

STEADY = "numgemm_steady"  # the key, in a node's `meta`, that marks a parameter or a buffer


class Packed(NamedTuple):
    """A swapped layer's matrix. All the uses of its inputs are equal, and share one."""

    nodes: tuple[fx.Node, ...]
    form: str


def packed_in(node: fx.Node) -> Packed | None:
    rule = rule_for(node.target)
    return Packed(tuple(node.args[1]), node.args[2]) if rule and rule.matrix else None  # type: ignore[arg-type]


def _is_array(node: fx.Node) -> bool:
    return isinstance(value := node.meta["val"], Tensor) and value.dim() > 0


def _is_steady(node: fx.Node) -> bool:
    """Such a tensor is looked at again only when its address or strides change."""
    x, is_written = node.meta["val"], any(writes(user) and user.args[0] is node for user in node.users)
    return (
        STEADY in node.meta
        and not is_written
        and x.is_cpu
        and all(type(n) is int for n in (*x.shape, *x.stride()))
    )


def _without_owner(x: Tensor) -> Any:
    """NumPy's view of a tensor's memory, which a call reads natively. It must not keep a model alive."""
    view = TORCH.view("a parameter", x)
    described = view.view(f"u{view.itemsize}").__array_interface__
    return np.asarray(types.SimpleNamespace(__array_interface__=described)).view(view.dtype)


class Inputs:
    """`keys` says what each value stands for."""

    def __init__(self, graph: fx.Graph) -> None:
        places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
        packed = {found: node for node in graph.nodes if (found := packed_in(node))}
        handles = {node for x in packed for node in x.nodes}
        arrays = sorted([x for x in places if x not in handles and _is_array(x)], key=_is_steady)
        sizes = [x for x in places if not isinstance(x.meta["val"], Tensor)]
        # Sizes come first, since shapes name them. The first tensor says where the program runs.
        first, steady = arrays[:1], [*filter(_is_steady, arrays[1:])]
        rest = places.keys() - {*sizes, *first, *steady, *handles}
        others = [*sizes, *first, *sorted(rest, key=places.__getitem__)]
        self.keys: list[fx.Node | Packed] = [*others, *steady, *packed]
        self.has_arrays = bool(arrays)
        self._is_on_cuda = any(x.meta["val"].is_cuda for x in arrays)
        self._pick_others, self._pick_steady = (picker([places[x] for x in own]) for own in (others, steady))
        self._packed: list[Any] = [
            (picker([places[node] for node in x.nodes]), x.form, rule_for(user.target).matrix, user.args)  # type: ignore[union-attr]
            for x, user in packed.items()
        ]
        self._last: tuple[list[Any], list[Any]] = [], []  # where the steady tensors lay, and their views

    def call(self, function: Callable[[tuple[Any, ...]], Any], arguments: tuple[Any, ...]) -> Any:
        steady, (places, views) = self._pick_steady(arguments), self._last
        if (now := [*map(Tensor.data_ptr, steady), *map(Tensor.stride, steady)]) != places:
            self._last = now, (views := [*map(_without_owner, steady)])
        plain = (*self._pick_others(arguments), *views)
        if not (self._is_on_cuda and torch.cuda.is_current_stream_capturing()):
            matrices = [use(matrix_of(pick(arguments), form), rest) for pick, form, use, rest in self._packed]
            return function((*plain, *matrices))
        with contextlib.ExitStack() as held:
            matrices = [
                use(held.enter_context(matrix_for(pick(arguments), form)), rest)
                for pick, form, use, rest in self._packed
            ]
            return function((*plain, *matrices))
