"""The table of operators, and what a rule is told."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from numgemm.core.dtypes import BY_NAME, DType

Function = TypeVar("Function", bound=Callable[..., Any])

_TYPE_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
TYPES: dict[torch.dtype, DType] = {getattr(torch, name): BY_NAME[name] for name in _TYPE_NAMES.split()}


class Wanted(NamedTuple):
    """An operator's first result, as PyTorch has worked it out."""

    shape: tuple[Any, ...]
    dtype: DType
    order: list[int]  # of its axes in memory
    conditions: list[Any] | None  # On a GPU, which raises nothing, a rule adds what its indices must meet.


class Rule(NamedTuple):
    """`function` takes a `Wanted`, and then all the operator's arguments, with symbols for the tensors.

    It raises for those that it does not take. Of several results, it may give only the first ones.
    """

    function: Callable[..., Any]
    is_view: bool = False
    takes_reshapes: bool = False  # that have been put off
    attends: bool = False  # Its first arguments are then queries, keys and values.
    # For a swapped layer, it takes the packed matrix and the operator's arguments. What it gives then stands
    # in place of `weight` and `form`.
    matrix: Callable[..., Any] | None = None


def as_packed(matrix: Any, arguments: Any) -> Any:
    return matrix


_RULES: dict[str, Rule] = {}


def rule(names: str, **options: Any) -> Callable[[Function], Function]:
    """A name is ATen's unless it has a namespace. One with no overload stands for all that write nothing."""

    def register(function: Function) -> Function:
        for name in names.split():
            _RULES[name if "::" in name else f"aten::{name}"] = Rule(function, **options)
        return function

    return register


def rule_for(target: Any) -> Rule | None:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    name = target._schema.name
    return _RULES.get(f"{name}.{target._overloadname}") or (
        None if target._schema.is_mutable else _RULES.get(name)
    )
