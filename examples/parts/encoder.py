"""A BERT encoder twice over: in plain NumPy, and with numgemm's packed weights, attention and norms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from scipy.special import erf

import numgemm as ng
from parts.arrays import mover

HEADS = 12
EPSILON = 1e-12


class Affine(NamedTuple):
    """`x @ weight + bias` in a dense layer, and `x * weight + bias` after a normalisation."""

    weight: Any
    bias: np.ndarray


class Layer(NamedTuple):
    query_key_value: Affine
    attention_out: Affine
    up: Affine
    down: Affine
    attention_norm: Affine
    out_norm: Affine


def split_heads(x: np.ndarray, sentences: int, parts: int) -> np.ndarray:
    """A view of (sentence * token, part * head * feature) as (part, sentence, head, token, feature)."""
    return x.reshape(sentences, len(x) // sentences, parts, HEADS, -1).transpose(2, 0, 3, 1, 4)


def padding_penalty(mask: np.ndarray) -> np.ndarray:
    """What to add to attention scores so that no token attends to padding."""
    return np.where(mask, np.float32(0), np.float32(-np.inf))[:, None, None, :]


def normalise(x: np.ndarray, norm: Affine) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + EPSILON) * norm.weight + norm.bias


def numpy_encoder(layers: list[Layer], x: np.ndarray, first_norm: Affine, mask: np.ndarray) -> np.ndarray:
    """`x` has a row for each token of each sentence, and `mask` says which of them are not padding."""

    def dense(x: np.ndarray, affine: Affine) -> np.ndarray:
        return x @ affine.weight + affine.bias

    x = normalise(x, first_norm)
    for layer in layers:
        query, key, value = split_heads(dense(x, layer.query_key_value), len(mask), 3)
        scores = query @ key.swapaxes(-1, -2) / math.sqrt(key.shape[-1]) + padding_penalty(mask)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        context = (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(1, 2).reshape(x.shape)
        x = normalise(dense(context, layer.attention_out) + x, layer.attention_norm)
        hidden = dense(x, layer.up)
        hidden = 0.5 * hidden * (1 + erf(hidden / math.sqrt(2)))
        x = normalise(dense(hidden, layer.down) + x, layer.out_norm)
    return x


class Mode(NamedTuple):
    """How a dense layer's weights are converted, once, and what its input becomes."""

    weights: Callable[[np.ndarray], Any] = np.asarray
    activations: str = "float32"
    a_quantize: str | None = None


int8_columns = partial(ng.quantize, dtype="int8", per="column")
MODES = {
    "float32": Mode(),
    "bfloat16": Mode(lambda w: w.astype(ml_dtypes.bfloat16), "bfloat16"),
    "int8-weights": Mode(int8_columns),
    "int8": Mode(int8_columns, a_quantize="uint8"),
}


class PackedEncoder:
    """Its weights stay on `device`."""

    def __init__(self, layers: list[Layer], mode: Mode, device: str = "cpu") -> None:
        def pack(dense: Affine) -> Affine:
            return Affine(ng.pack(mode.weights(dense.weight), device=device), move(dense.bias))

        move = mover(device)
        self.layers = [
            Layer(*map(pack, x[:4]), *(Affine(*map(move, norm)) for norm in x[4:])) for x in layers
        ]
        self.activations, self.a_quantize = mode.activations, mode.a_quantize

    def __call__(self, x: np.ndarray, first_norm: Affine, mask: np.ndarray) -> np.ndarray:
        x = self.normalise(x, first_norm)
        for layer in self.layers:
            query, key, value = split_heads(self.dense(x, layer.query_key_value), len(mask), 3)
            # Storing through a view joins the heads at no cost.
            context = np.empty(query.swapaxes(1, 2).shape, x.dtype)
            ng.attention(query, key, value, mask=mask[:, None, None], out=context.swapaxes(1, 2))
            x = self.dense(context.reshape(x.shape), layer.attention_out, dtype="float32") + x
            x = self.normalise(x, layer.attention_norm)
            x = self.dense(self.dense(x, layer.up, "gelu"), layer.down, dtype="float32") + x
            x = self.normalise(x, layer.out_norm)
        return x

    def dense(self, x: np.ndarray, affine: Affine, *post_ops: str, dtype: str | None = None) -> np.ndarray:
        weight, bias = affine
        return ng.matmul(x, weight, bias=bias, a_quantize=self.a_quantize, post_ops=post_ops, out_dtype=dtype)

    def normalise(self, x: np.ndarray, norm: Affine) -> np.ndarray:
        return ng.layer_norm(x, *norm, eps=EPSILON, out_dtype=self.activations)
