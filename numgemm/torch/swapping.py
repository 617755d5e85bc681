"""`accelerate`: finds a model's linear layers, and puts numgemm's in their places."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from numgemm.api.signatures import Activations, DTypeLike
from numgemm.torch import meta_buffers
from numgemm.torch.linear import Linear, Options, check_weight, checked_options, source_types

Model = TypeVar("Model", bound=nn.Module)

_OUTPUT_GROUP = 32


def accelerate(
    model: Model,
    *,
    weights: DTypeLike = None,
    activations: Activations = None,
    group_size: int | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Swap, in place, each module whose type is exactly `nn.Linear` or `transformers`' `Conv1D`.

    `skip` holds `fnmatch` patterns of the qualified names of modules to leave alone, with all that is
    in them. The other options are `Linear.from_torch`'s, but a language model's output layer keeps float
    activations, and is quantised no further than to int8 in groups of 32. Returns the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    options = checked_options(weights, activations, group_size)
    places = _places(model, [skip] if isinstance(skip, str) else list(skip))
    outputs = _output_layers(model)
    chosen = [_for_output(options) if id(model.get_submodule(x[0])) in outputs else options for x in places]
    for names, own in zip(places, chosen, strict=True):
        _check_layer(names[0] or "model", model.get_submodule(names[0]), own.weights)
    holders = Counter(id(x) for module in model.modules() for x in module._parameters.values())
    meta_buffers.provide_for(model)
    # Layers are swapped one at a time, so that each old weight is freed before the next is packed.
    for names, own in zip(places, chosen, strict=True):
        old = model.get_submodule(names[0])
        new = Linear.from_torch(old, **own._asdict())
        _inherit(new, old)
        _keep_ties(new, old, holders)
        if old is model:  # no parent holds it, so it becomes the new layer
            model.__class__, model.__dict__ = Linear, vars(new)  # type: ignore[assignment]
            break
        for name in names:
            parent, _, child = name.rpartition(".")
            model.get_submodule(parent)._modules[child] = new
    return model


def _places(model: nn.Module, patterns: list[str]) -> list[list[str]]:
    """All the names of each layer to swap. A layer that is skipped under one name is skipped under all."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped: set[int] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold strings, not this {type(pattern).__name__}")
        if not (matches := [module for name, module in modules.items() if fnmatchcase(name, pattern)]):
            raise ValueError(f"skip's pattern {pattern!r} matches no name in model.named_modules()")
        skipped.update(id(inner) for module in matches for inner in module.modules())
    places: dict[int, list[str]] = {}
    for name, module in modules.items():
        if type(module) in source_types() and id(module) not in skipped:
            places.setdefault(id(module), []).append(name)
    return list(places.values())


def _output_layers(model: nn.Module) -> set[int]:
    """The ids of the layers that score a vocabulary. Their errors reach the result undamped.

    A `transformers` model names its own. In any other, it is the last layer, if that has an output for
    each row of the largest embedding. A layer that is tied to an embedding, or named `lm_head`, is one too.
    """
    kinds: Any = Linear, *source_types()
    layers: dict[str, Any] = {name: x for name, x in model.named_modules() if isinstance(x, kinds)}
    tables = [x.weight for x in model.modules() if isinstance(x, nn.Embedding)]
    found: list[Any] = [
        layer
        for name, layer in layers.items()
        if name.rpartition(".")[2] == "lm_head" or id(layer._parameters.get("weight")) in map(id, tables)
    ]
    askable: list[Any] = [x for x in model.modules() if hasattr(type(x), "get_output_embeddings")]
    for module in askable:
        with contextlib.suppress(AttributeError, NotImplementedError):
            found.append(module.get_output_embeddings())
    if layers and tables:
        last = [*layers.values()][-1]
        is_named = any(last is inner for module in askable for inner in module.modules())
        if not is_named and getattr(last, "out_features", None) == max(len(table) for table in tables):
            found.append(last)
    return {id(inner) for x in found if isinstance(x, nn.Module) for inner in x.modules()}


def _for_output(options: Options) -> Options:
    if options.weights is None:
        return options
    is_finer = options.weights in ("int8", "uint8") and (options.group_size or math.inf) <= _OUTPUT_GROUP
    return options._replace(activations=None) if is_finer else Options("int8", None, _OUTPUT_GROUP)


def _keep_ties(new: Linear, old: Any, holders: Counter[int]) -> None:
    """A weight or bias that another module holds too stays one with it."""
    if holders[id(old.weight)] > 1:
        new._packed.contents.tie_to(old.weight, new._is_transposed)
    if old.bias is not None and holders[id(old.bias)] > 1:
        new.bias, new._shares_bias = old.bias.requires_grad_(False), True


def _check_layer(name: str, layer: Any, weights: str | None) -> None:
    if "forward" in vars(layer):
        raise ValueError(f"{name} has had its forward replaced, which would be lost: name it in skip")
    if "weight" in vars(layer) or "bias" in vars(layer):
        raise ValueError(
            f"{name} has a weight or bias that is no parameter, as after pruning or weight_norm: "
            f"make that permanent, or name it in skip"
        )
    check_weight(f"the weight of {name}", layer.weight, weights)


def _inherit(new: Linear, old: nn.Module) -> None:
    """Hooks and all else that was attached. The tables of hooks are shared, so that handles still remove."""
    own = {"_parameters", "_compiled_call_impl"}
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})
    new._parameters.update({key: x for key, x in old._parameters.items() if key not in ("weight", "bias")})
