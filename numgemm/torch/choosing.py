"""Which of a model's layers are swapped, with what options, and why each of the others is left."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from numgemm.torch import adapters, convolution, linear
from numgemm.torch.experts import Experts, are_experts
from numgemm.torch.layer import Layer
from numgemm.torch.linear import AnyLinear
from numgemm.torch.multihead import Multihead
from numgemm.torch.options import Options, check_weight, checked_patterns

_OUTPUT_GROUP = 32
_Projection = nn.modules.linear.NonDynamicallyQuantizableLinear


class Choice(NamedTuple):
    """One layer, under all its names."""

    names: list[str]
    kind: type[Layer]
    options: Options


def kind_of(module: nn.Module) -> type[Layer] | None:
    own = type(module)
    if own in linear.source_types() or linear.is_linear_of_transformers(own):
        return AnyLinear
    if own in convolution.SOURCE_TYPES:
        return convolution.Convolution
    if own is nn.MultiheadAttention:
        return Multihead
    return Experts if are_experts(module) else None


def choose(model: nn.Module, options: Options, skip: Iterable[str]) -> list[Choice]:
    """The layers to swap or to quantise. A layer that is skipped under one name is skipped under all."""
    left = adapters.modules_of_peft(model)
    for pattern in checked_patterns(skip):
        if not (matches := matching(model, pattern)):
            raise ValueError(f"skip's pattern {pattern!r} matches no name in model.named_modules()")
        left += matches
    skipped = {id(inner) for module in left for inner in module.modules()}
    outputs, floats, choices = _output_layers(model), _saved_by_their_owners(model), dict[int, Choice]()
    projections: set[int] = set()  # which only a swapped attention calls
    for name, module in model.named_modules(remove_duplicate=False):
        if id(module) in choices:
            choices[id(module)].names.append(name)
        elif id(module) not in skipped and (
            kind := _kind_to_take(module, options, id(module) in projections)
        ):
            own = _for_output(options) if id(module) in outputs else kind.options_for(options)
            own = own._replace(weights=None, group_size=None) if id(module) in floats else own
            try:
                _check_layer(name or "model", module, kind, own)
            except (TypeError, ValueError):
                if type(module) in linear.source_types() or isinstance(module, Layer):
                    raise
                continue
            choices[id(module)] = Choice([name], kind, own)
            if kind is Multihead:
                projections.add(id(module.out_proj))
    return list(choices.values())


def reasons_to_leave(model: nn.Module) -> dict[int, str]:
    """By the id of each module that is, or derives from, a kind that is swapped."""
    reasons, bases = {}, (*linear.source_types(), *convolution.SOURCE_TYPES, nn.MultiheadAttention)
    for module in model.modules():
        if kind := kind_of(module):
            try:
                _check_layer("it", module, kind, Options(None, None, None))
                reasons[id(module)] = "it was skipped, or never accelerated"
            except (TypeError, ValueError) as error:
                reasons[id(module)] = str(error).partition(":")[0]
        elif type(module) is _Projection:
            reasons[id(module)] = "its attention was left"
        elif isinstance(module, bases):
            reasons[id(module)] = "a subclass may compute something else"
    return reasons | {
        id(inner): "it is peft's" for x in adapters.modules_of_peft(model) for inner in x.modules()
    }


def matching(model: nn.Module, pattern: str) -> list[nn.Module]:
    return [x for name, x in model.named_modules(remove_duplicate=False) if fnmatchcase(name, pattern)]


def _saved_by_their_owners(model: nn.Module) -> set[int]:
    """sentence-transformers loads its `Dense` modules by itself, and could not read quantised weights."""
    owners = [x for x in model.modules() if type(x).__module__.startswith("sentence_transformers.")]
    return {id(child) for owner in owners for child in owner.children()}


def _kind_to_take(module: nn.Module, options: Options, is_projection: bool) -> type[Layer] | None:
    if isinstance(module, Layer):
        is_float = any(not weight.form.is_quantized for weight in module._weights.values())
        return type(module) if is_float and options.weights is not None else None
    if is_projection and type(module) is _Projection:
        return AnyLinear
    return kind_of(module)


def _check_layer(name: str, layer: Any, kind: type[Layer], options: Options) -> None:
    if "forward" in vars(layer) and not isinstance(layer, Layer):
        raise ValueError(f"{name} has had its forward replaced, which would be lost: name it in skip")
    weights = kind.arrangements(layer)
    if any(vars(layer).get(own) is not None for own in (*weights, *kind._biases)):
        raise ValueError(
            f"{name} has a weight or bias that is no parameter, as after pruning or weight_norm: "
            f"make that permanent, or name it in skip"
        )
    for own in weights:
        weight = getattr(layer, own)
        check_weight(
            f"the {own} of {name}",
            layer._weights[own].sample() if isinstance(layer, Layer) else weight,
            options.weights,
        )


def _output_layers(model: nn.Module) -> set[int]:
    """The ids of the layers that score a vocabulary. Their errors reach the result undamped.

    A `transformers` model names its own. In any other, it is the last layer, if that has an output for
    each row of the largest embedding. A layer that is tied to an embedding, or named `lm_head`, is one too.
    """
    kinds = linear.source_types()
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
