"""`attention` as an operator, and the same in PyTorch's operations for calls that record derivatives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from numgemm.api import functions
from numgemm.core.tensors import are_watched, has_tangent
from numgemm.torch.layer import autocast


def _new_result(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`attention` of `(batch, heads, rows, features)`, whose result is `(batch, rows, heads, features)`."""
    y = _new_result(q, k, v)
    functions.attention(
        q, k, v, mask=mask, causal=causal, scale=scale, softcap=softcap, sinks=sinks, out=y.transpose(1, 2)
    )
    return y


_operator = torch.library.custom_op("numgemm::attention", _attend, mutates_args=())
_operator.register_fake(_new_result)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    """As the operator. With `dropout` it runs in PyTorch too."""
    if not q.dtype is k.dtype is v.dtype:  # as after a rotation in float32, under autocast
        q, k, v = autocast(q), autocast(k), autocast(v)
    arguments, tensors = (q, k, v, mask, causal, scale, softcap, sinks), (q, k, v, mask, sinks)
    if dropout or (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)):
        return _in_pytorch(*arguments, dropout)
    if is_dynamo_compiling():
        return torch.ops.numgemm.attention(*arguments)
    if type(q) is Tensor and not (q.is_meta or are_watched()):
        return _attend(*arguments)
    if torch._C._are_functorch_transforms_active() or any(x is not None and has_tangent(x) for x in tensors):
        return _in_pytorch(*arguments, dropout)
    return torch.ops.numgemm.attention(*arguments)


def _in_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout: float,
) -> Tensor:
    k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)]
    rows, keys = q.shape[2], k.shape[2]
    is_plain = softcap is None and sinks is None
    if causal and not (is_plain and mask is None and rows == keys):
        seen = torch.ones(rows, keys, dtype=torch.bool, device=q.device).tril(keys - rows)
        unseen = False if mask is None or mask.dtype is torch.bool else -torch.inf
        mask, causal = seen if mask is None else mask.where(seen, unseen), False
    if is_plain:
        y = functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale)
        return y.transpose(1, 2).contiguous()
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * (
        q.shape[-1] ** -0.5 if scale is None else scale
    )
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    # The least sink takes all of a row that sees no key, and nothing of any other.
    sink = (
        scores.new_full((), torch.finfo(scores.dtype).min)
        if sinks is None
        else sinks.to(scores.dtype)[:, None, None]
    )
    weights = torch.cat([scores, sink.expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1]
    return (functional.dropout(weights, dropout).to(v.dtype) @ v).transpose(1, 2).contiguous()
