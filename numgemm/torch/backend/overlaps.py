"""AOTAutograd builds into a graph how its written inputs overlap others, and later calls are not checked."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from numgemm.torch.backend.segments import log
from numgemm.torch.ties import version_of


def written_inputs(module: fx.GraphModule, example_inputs: Sequence[Any]) -> set[int]:
    inputs = zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
    return {
        place
        for place, (node, x) in enumerate(inputs)
        if isinstance(x, Tensor) and version_of(node.meta.get("example_value", x)) != 0
    }


def checking_overlaps(
    compiled: Callable[..., Any], module: fx.GraphModule, example_inputs: Sequence[Any], written: set[int]
) -> Callable[..., Any]:
    """PyTorch runs a call whose inputs overlap otherwise. Parameters and buffers are too many to look at."""
    inputs = module.graph.find_nodes(op="placeholder")
    places = [
        place
        for place, (node, x) in enumerate(zip(inputs, example_inputs, strict=True))
        if type(x) is Tensor and x.layout is torch.strided and not (x.is_nested or _is_static(node))
    ]
    if written.isdisjoint(places) or len(places) < 2:
        return compiled
    traced = _overlaps(example_inputs, places, written)

    def call(*arguments: Any) -> Any:
        if _overlaps(arguments, places, written) == traced:
            return compiled(*arguments)
        log.info("a call runs in PyTorch, since its inputs do not overlap as those of the first call did")
        return module.forward(*arguments)

    return call


def _is_static(node: fx.Node) -> bool:
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def _overlaps(arguments: Sequence[Any], places: list[int], written: set[int]) -> list[tuple[int, int, int]]:
    """Each pair of inputs whose spans of memory meet, if either is written, and the bytes between them."""
    if len({arguments[place].untyped_storage().data_ptr() for place in places}) == len(places):
        return []
    spans = [(place, *_span(arguments[place])) for place in places if arguments[place].numel()]
    return [
        (first, second, other_start - start)
        for (first, start, end), (second, other_start, other_end) in itertools.combinations(spans, 2)
        if start < other_end and other_start < end and (first in written or second in written)
    ]


def _span(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize
