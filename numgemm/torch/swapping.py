"""`accelerate`: puts numgemm's layers in the places of a model's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from numgemm.api.signatures import Activations, DTypeLike
from numgemm.torch import meta_buffers, multihead, preparing, reporting
from numgemm.torch.choosing import Choice, choose
from numgemm.torch.layer import Layer
from numgemm.torch.options import checked_options
from numgemm.torch.weight import Weight

Model = TypeVar("Model", bound=nn.Module)


def accelerate(
    model: Model,
    *,
    weights: DTypeLike = None,
    activations: Activations = None,
    group_size: int | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Swap, in place, the linear layers, convolutions, attention's projections and stacked experts.

    `skip` holds `fnmatch` patterns of the qualified names of modules to leave alone, with all that is
    in them. The other options are `Linear.from_torch`'s, but a language model's output layer keeps float
    activations, and is quantised no further than to int8 in groups of 32. Convolutions take 8 bits where 4
    are asked. It compiles the layers' kernels, and returns the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    choices = choose(model, checked_options(weights, activations, group_size), skip)
    meta_buffers.guard(model)
    swap(model, choices, {})
    return model


def swap(model: nn.Module, choices: list[Choice], packed: dict[tuple[nn.Module, str], Weight]) -> None:
    """Some weights may have been `packed` already, by their modules and names."""
    holders = Counter(id(x) for module in model.modules() for x in module._parameters.values())
    # Layers are swapped one at a time, so that each old weight is freed before the next is packed.
    for names, kind, options in choices:
        old = model.get_submodule(names[0])
        if isinstance(old, Layer):
            for weight in old._weights.values():
                if not weight.form.is_quantized:
                    weight.quantize(options)
            continue
        new = _heir(kind, old)
        new._take_weights(
            old, options, {name: x for name in old._parameters if (x := packed.get((old, name)))}
        )
        _keep_ties(new, old, holders)
        if old is model:  # no parent holds it, so it becomes the new layer
            model.__class__, model.__dict__ = type(new), vars(new)
            continue
        for name in names:
            parent, _, child = name.rpartition(".")
            model.get_submodule(parent)._modules[child] = new
    multihead.call_layers(model)
    reporting.warn_if_mostly_left(model)
    preparing.prepare(model)


def _heir(kind: type[Layer], old: nn.Module) -> Layer:
    """It has all that was attached. The tables of hooks are shared, so that their handles still remove."""
    new = object.__new__(kind.class_for(type(old)))
    vars(new).update(vars(old), _parameters=dict(old._parameters), _modules=dict(old._modules))
    vars(new).pop("_compiled_call_impl", None)
    return new


def _keep_ties(new: Layer, old: Any, holders: Counter[int]) -> None:
    """A weight or bias that another module holds too stays one with it."""
    for name, weight in new._weights.items():
        if holders[id(table := getattr(old, name))] > 1:
            weight.tie_to(table)
    for name in new._biases:
        if (bias := old._parameters.get(name)) is not None and holders[id(bias)] > 1:
            new._parameters[name] = bias.requires_grad_(False)
            new._shared_biases += (name,)
