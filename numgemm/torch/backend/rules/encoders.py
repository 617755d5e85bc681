"""The fast paths of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`, which are one operator each."""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.api.functions import matmul
from numgemm.api.normalise import layer_norm
from numgemm.capture.recorder import Unsupported
from numgemm.core.dtypes import BOOL
from numgemm.torch.backend.rules.attention import attend
from numgemm.torch.backend.rules.elementwise import gelu
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import as_type

_OF_KEYS = 1  # the `mask_type` of a padding mask


def _self_attention(
    wanted: Wanted, x: Any, heads: int, weights: Any, mask: Any, mask_type: int | None
) -> Any:
    """These operators hide a key wherever the mask is not zero, whatever its type is."""
    inward, inward_bias, outward, outward_bias = weights
    count, length, width = x.shape
    projected = matmul(x, inward.T, bias=inward_bias).reshape(count, length, 3, heads, width // heads)
    if mask is not None:
        mask = ~as_type(mask[:, None, None] if mask_type == _OF_KEYS else mask, BOOL)
    q, k, v = (projected[:, :, i].swapaxes(1, 2) for i in range(3))
    (mixed,) = attend(wanted, q, k, v, mask, False, 0, None)
    return matmul(mixed.swapaxes(1, 2).reshape(x.shape), outward.T, bias=outward_bias)


@rule("_native_multi_head_attention")
def multi_head_attention(
    wanted: Wanted, q: Any, k: Any, v: Any, width: int, heads: int, *options: Any
) -> Any:
    *weights, mask, _, _, mask_type = options
    if not q is k is v:
        raise Unsupported("it is no self-attention")
    return (_self_attention(wanted, q, heads, weights, mask, mask_type),)


@rule("_transformer_encoder_layer_fwd")
def encoder_layer(wanted: Wanted, x: Any, width: int, heads: int, *options: Any) -> Any:
    weights, (uses_gelu, norms_first, eps), norms = options[:4], options[4:7], (options[7:9], options[9:11])
    up, up_bias, down, down_bias, *masking = options[11:]

    def feed_forward(y: Any) -> Any:
        hidden = matmul(y, up.T, bias=up_bias)
        hidden = gelu(wanted, hidden, approximate="none") if uses_gelu else np.maximum(hidden, 0)
        return matmul(hidden, down.T, bias=down_bias)

    for block, norm in zip(
        (lambda y: _self_attention(wanted, y, heads, weights, *masking), feed_forward), norms, strict=True
    ):
        x = (
            x + block(layer_norm(x, *norm, eps=eps))
            if norms_first
            else layer_norm(x + block(x), *norm, eps=eps)
        )
    return x
