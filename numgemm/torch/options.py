"""The options of a layer, and the checks on a tensor that is to be packed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from numgemm.api.signatures import Activations, DTypeLike
from numgemm.core.dtypes import BY_NAME, INTEGERS, NIBBLES
from numgemm.core.strides import as_index
from numgemm.core.tensors import check_tensor, has_tangent
from numgemm.torch import stored

INPUT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Options(NamedTuple):
    weights: str | None
    activations: Activations
    group_size: int | None


def checked_options(weights: DTypeLike, activations: Activations, group_size: int | None) -> Options:
    name = None if weights is None else stored.type_name("weights", weights)
    if name is not None:
        try:
            stored.quantized_types(name)
        except TypeError as error:
            raise TypeError(f"weights must be None or a type that quantize takes: {error}") from None
    if activations is not None:
        if not isinstance(activations, str) or activations not in ("int8", "uint8"):
            raise ValueError(f"activations must be None, 'int8' or 'uint8', not {activations!r}")
        if name is None or BY_NAME[name] not in INTEGERS:
            raise ValueError(f"activations={activations!r} needs integer weights, not weights={name!r}")
    if group_size is not None:
        group_size = as_index("group_size", group_size, least=1)
        if name is None:
            raise ValueError(f"group_size={group_size} needs quantised weights, not weights=None")
    return Options(name, activations, group_size)


def checked_patterns(skip: Iterable[str]) -> list[str]:
    for pattern in (patterns := [skip] if isinstance(skip, str) else list(skip)):
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold strings, not this {type(pattern).__name__}")
    return patterns


def check_weight(name: str, weight: Any, stored_as: str | None = None) -> None:
    if not isinstance(weight, Tensor) or nn.parameter.is_lazy(weight):
        raise TypeError(f"{name} must be an initialised tensor, not this {type(weight).__name__}")
    if weight.dtype not in INPUT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {weight.dtype}")
    if weight.dtype is torch.float64 and stored_as is not None and BY_NAME[stored_as] in NIBBLES:
        raise TypeError(
            f"{name} is float64, but {stored_as} weights need a layer of at most 32 bits: "
            f"call .float() first, or choose 8-bit weights"
        )
    check_device(name, weight.device)
    if not weight.is_meta:
        check_tensor(name, weight if has_tangent(weight) else weight.detach())


def check_device(name: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on the CPU or on CUDA, not on {device}")
