"""Compiles the kernels that a model's layers can reach, so that no request waits for one."""

from __future__ import annotations

import torch
from torch import nn
from tqdm import tqdm

from numgemm.torch.layer import Layer


def prepare(model: nn.Module) -> None:
    """For inputs of each layer's own type. Layers that look the same share their kernels."""
    layers = {_looks(x): x for x in model.modules() if isinstance(x, Layer) and not _is_meta(x)}
    with torch.no_grad():
        for layer in tqdm(layers.values(), "Compiling kernels", leave=False, disable=None, unit="layer"):
            for call in layer.typical_calls():
                for work in call.program().work:
                    call.site.prepare_all(work.problem)
                    call.site.implementation(work.problem)  # which compiles what only these sizes need
                call.compute()


def _is_meta(layer: Layer) -> bool:
    tensors = *(weight.sample() for weight in layer._weights.values()), *layer.parameters(recurse=False)
    return any(x.is_meta for x in tensors)


def _looks(layer: Layer) -> object:
    weights = [
        (x.form, x.activations, x.pieces[0].dtype, x.pieces[0].device) for x in layer._weights.values()
    ]
    return (
        type(layer),
        layer.extra_repr(),
        *weights,
        *[name for name, _ in layer.named_parameters(recurse=False)],
    )
