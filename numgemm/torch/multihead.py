"""The layer in place of `nn.MultiheadAttention`, whose own `forward` multiplies by its weights itself."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from numgemm.calls.call import Call
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.layer import Layer, weight_property
from numgemm.torch.linear import linear, linear_calls

_check_ranks = functional._mha_shape_check  # type: ignore[attr-defined]
_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def call_layers(model: nn.Module) -> None:
    """Turns off the fast paths of PyTorch's encoder, which would multiply by dequantised weights."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            if any(isinstance(inner, Layer) for inner in module.modules()):
                is_stack = isinstance(module, nn.TransformerEncoder)
                setattr(module, "use_nested_tensor" if is_stack else "activation_relu_or_gelu", False)


class Multihead(Layer, kind="attention"):
    """`nn.MultiheadAttention`, with frozen projections."""

    _biases = ("in_proj_bias", "bias_k", "bias_v")
    in_proj_weight = weight_property("in_proj_weight")
    q_proj_weight = weight_property("q_proj_weight")
    k_proj_weight = weight_property("k_proj_weight")
    v_proj_weight = weight_property("v_proj_weight")

    @classmethod
    def arrangements(cls, source: Any) -> dict[str, Arrangement]:
        if source._qkv_same_embed_dim:
            return {"in_proj_weight": Arrangement(tuple(source.in_proj_weight.shape), pieces=3)}
        return {name: Arrangement(tuple(getattr(source, name).shape)) for name in _SEPARATE}

    def typical_calls(self) -> Iterator[Call]:
        bias = self._parameters["in_proj_bias"]
        for weight in self._weights.values():
            yield from linear_calls(weight, None if bias is None else bias.chunk(3)[0])

    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:
            return self._of_nested(query, key, value, need_weights, average_attn_weights)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint that attn_mask is causal: pass that mask too")
        is_batched = _check_ranks(query, key, value, key_padding_mask, attn_mask, self.num_heads)
        q, k, v = self._projected(query, key, value)
        if not is_batched:
            q, k, v = q[None], k[None], v[None]
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        if k.shape != v.shape or q.shape[0] != k.shape[0]:
            shapes = ", ".join([str(tuple(x.shape)) for x in (query, key, value)])
            raise ValueError(f"query, key and value, of shapes {shapes}, differ in their batches or keys")
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = self._mask(None if is_causal else attn_mask, key_padding_mask, q, k.shape[1])
        k, v, mask = self._with_added_keys(k, v, mask)
        q, k, v = [x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v)]
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            y, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            y = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        if not is_batched:
            return self.out_proj(y[0].transpose(0, 1).flatten(1)), None if weights is None else weights[0]
        return self.out_proj(
            (y.transpose(1, 2) if self.batch_first else y.permute(2, 0, 1, 3)).flatten(2)
        ), weights

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        bias = self._parameters["in_proj_bias"]
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        factors = [
            (piece, weight.activations) for weight in self._weights.values() for piece in weight.pieces
        ]
        return [linear(inputs[i], factors[i][0], biases[i], factors[i][1]) for i in range(3)]

    def _mask(
        self: Any, of_pairs: Tensor | None, of_keys: Tensor | None, q: Tensor, keys: int
    ) -> Tensor | None:
        """Both as one that is added to the scores, which are `(batch, heads, queries, keys)`."""
        batch, queries, mask = q.shape[0], q.shape[1], None
        if of_pairs is not None:
            shape = (queries, keys) if of_pairs.dim() == 2 else (batch * self.num_heads, queries, keys)
            mask = _additive("attn_mask", of_pairs, shape, q.dtype)
            mask = mask if mask.dim() == 2 else mask.unflatten(0, (batch, self.num_heads))
        if of_keys is not None:
            padding = _additive("key_padding_mask", torch.atleast_2d(of_keys), (batch, keys), q.dtype)
            mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
        return mask

    def _with_added_keys(
        self: Any, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.bias_k is not None:
            k = torch.cat([k, self.bias_k.to(k.dtype).expand(k.shape[0], 1, -1)], 1)
            v = torch.cat([v, self.bias_v.to(v.dtype).expand(v.shape[0], 1, -1)], 1)
        if self.add_zero_attn:
            k, v = functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))
        added = int(self.bias_k is not None) + int(self.add_zero_attn)
        return k, v, functional.pad(mask, (0, added)) if mask is not None and added else mask

    def _of_nested(
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool, average: bool
    ) -> tuple[Tensor, Tensor | None]:
        items = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
        ys, weights = zip(*[self.forward(*x, None, need_weights, None, average) for x in items], strict=True)
        padded = torch.nested.as_nested_tensor(list(weights)).to_padded_tensor(0) if need_weights else None
        return torch.nested.as_nested_tensor(list(ys), layout=query.layout), padded


def _additive(name: str, mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(mask.shape)}")
    if mask.dtype is torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
    if not mask.is_floating_point():
        raise TypeError(f"{name} must hold bools or floats, not {mask.dtype}")
    return mask.to(dtype)
