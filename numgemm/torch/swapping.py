"""`accelerate`: finds a model's linear layers, and puts numgemm's in their places."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from numgemm.api.signatures import Activations, DTypeLike
from numgemm.torch.linear import Linear, check_weight, checked_options, source_types

Model = TypeVar("Model", bound=nn.Module)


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
    in them. The other options are `Linear.from_torch`'s. Returns the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    options = checked_options(weights, activations, group_size)
    places = _places(model, [skip] if isinstance(skip, str) else list(skip))
    for names in places:
        _check_layer(names[0] or "model", model.get_submodule(names[0]), options.weights)
    for names in places:  # one at a time, so that each old weight is freed before the next is packed
        old = model.get_submodule(names[0])
        new = Linear.from_torch(old, **options._asdict())
        _inherit(new, old)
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
