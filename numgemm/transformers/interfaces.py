"""`attn_implementation="numgemm"` and `experts_implementation="numgemm"`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from numgemm.torch import experts, operators
from numgemm.torch.attention import attend
from numgemm.torch.layer import autocast
from numgemm.torch.pretrained import METHOD


def _derived_from(base: Any) -> Iterator[Any]:
    for kind in base.__subclasses__():
        yield kind
        yield from _derived_from(kind)


@functools.cache
def _family_supports_sdpa(package: str) -> bool:
    models: list[Any] = [
        x for x in _derived_from(PreTrainedModel) if x.__module__.rpartition(".")[0] == package
    ]
    return bool(models) and all(model._supports_sdpa for model in models)


@torch.compiler.assume_constant_result
def _supports_sdpa(module_name: str) -> bool:
    """Whether the models beside that module take masks of bools, and None for a causal one.

    The others may add the mask to their scores themselves, whatever attention was asked for.
    """
    return _family_supports_sdpa(module_name.rpartition(".")[0])


def _mask(*, q_length: int, kv_length: int, config: Any = None, **options: Any) -> Tensor | None:
    if not _supports_sdpa(type(config).__module__):
        return eager_mask(q_length=q_length, kv_length=kv_length, **options)
    if q_length != 1 and q_length != kv_length:  # `sdpa` would then put the rows at the first keys
        options["allow_is_causal_skip"] = False
    return sdpa_mask(q_length=q_length, kv_length=kv_length, **options)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The mask holds any sliding window. Without one, a causal model's rows stand at the last keys."""
    if kwargs.get("block_indices") is not None:
        raise ValueError(f"{type(module).__name__} attends to chosen blocks: use attn_implementation='sdpa'")
    mask, causal = attention_mask, False
    if mask is None and query.shape[2] > 1:
        causal = (
            getattr(module, "is_causal", _supports_sdpa(type(module).__module__))
            if is_causal is None
            else is_causal
        )
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    sinks = s_aux if sinks is None else sinks
    return attend(query, key, value, mask, bool(causal), scaling, softcap, sinks, dropout), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype is torch.bool else bias + mask


def _project(module: Any, stack: str, x: Tensor, index: Tensor) -> Tensor:
    b = getattr(module, stack)
    return operators.product(
        autocast(x), b if module.is_transposed else b.mT, experts.bias_of(module, stack), index
    )


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For stacks that were not swapped, which are read where they lie. transformers runs those that train."""
    trains = torch.is_grad_enabled() and any(
        x.requires_grad for x in (module.down_proj, *module.parameters())
    )
    if trains or getattr(module, "_is_expert_parallel", False):
        return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    return experts.mix(module, _project, hidden_states, top_k_index, top_k_weights)


AttentionInterface.register(METHOD, _attention)
AttentionMaskInterface.register(METHOD, _mask)
ExpertsInterface.register(METHOD, _experts)
