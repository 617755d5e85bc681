"""The custom operators that PyTorch's compiler, exporter and autograd see in place of numgemm's kernels.

A layer's operator begins with `(x, weight, form, bias, activations)`. `handles.matrix_for(weight, form)`
gives its `PackedMatrix`, and the result has `x`'s type. `derivatives.py` has their rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numgemm.api.functions import matmul
from numgemm.api.products import indexed_matmul
from numgemm.containers.quantized import Quantized
from numgemm.torch import stored, windows
from numgemm.torch.handles import matrix_for
from numgemm.torch.options import INPUT_TYPES


def _check_operands(x: Tensor, device: torch.device, bias: Tensor | None) -> None:
    if x.dtype not in INPUT_TYPES:
        raise TypeError(f"the input must be float32, bfloat16, float16 or float64, not {x.dtype}")
    if x.device != device:
        raise ValueError(f"the input is on {x.device}, but the layer is on {device}")
    if bias is not None and bias.device != device:
        raise ValueError(f"the layer's bias is on {bias.device}, but its weight is on {device}")


def _check_rows(x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None) -> stored.Format:
    sizes = stored.read_format(form)
    _check_operands(x, weight[0].device, bias)
    if not x.dim() or x.shape[-1] != sizes.in_features:
        raise ValueError(f"the input, of shape {tuple(x.shape)}, must end in in_features={sizes.in_features}")
    return sizes


def _new_rows(x: Tensor, index: Tensor | None, features: int) -> Tensor:
    outer = x.shape[:-1] if index is None else torch.broadcast_shapes(x.shape[:-1], index.shape)
    return x.new_empty((*outer, features))


@torch.library.custom_op("numgemm::linear", mutates_args=())
def linear(
    x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: str | None
) -> Tensor:
    """`x @ weight.T + bias`."""
    _check_rows(x, weight, form, bias)
    options: dict[str, Any] = {"a_quantize": activations, "out_dtype": x.dtype}
    with matrix_for(weight, form) as matrix:
        return matmul(x, matrix, bias=bias, **options)


@linear.register_fake
def _(x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: str | None) -> Tensor:
    return _new_rows(x, None, _check_rows(x, weight, form, bias).out_features)


@torch.library.custom_op("numgemm::indexed_linear", mutates_args=())
def indexed_linear(
    x: Tensor,
    weight: Sequence[Tensor],
    form: str,
    bias: Tensor | None,
    activations: str | None,
    index: Tensor,
) -> Tensor:
    """`indexed_matmul` by a packed stack."""
    _check_rows(x, weight, form, bias)
    options: dict[str, Any] = {"a_quantize": activations, "out_dtype": x.dtype}
    with matrix_for(weight, form) as matrix:
        return indexed_matmul(x, matrix, index, bias=bias, **options)


@indexed_linear.register_fake
def _(
    x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: Any, index: Tensor
) -> Tensor:
    return _new_rows(x, index, _check_rows(x, weight, form, bias).out_features)


def _check_images(
    x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, window: Sequence[int], groups: int
) -> stored.Format:
    sizes = stored.read_format(form)
    _check_operands(x, weight[0].device, bias)
    channels = sizes.in_features // torch.Size(window).numel() * groups
    if x.dim() != len(window) + 2 or x.shape[1] != channels:
        raise ValueError(
            f"the input, of shape {tuple(x.shape)}, must have a batch, in_channels={channels} "
            f"and {len(window)} more axes"
        )
    return sizes


@torch.library.custom_op("numgemm::conv", mutates_args=())
def conv(
    x: Tensor,
    weight: Sequence[Tensor],
    form: str,
    bias: Tensor | None,
    activations: str | None,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
) -> Tensor:
    """`x` is `(N, C, *spatial)`, and `padding` has the zeros before and after each axis in turn.

    The result is `channels_last` if that is true, or if `x` is.
    """
    _check_images(x, weight, form, bias, window, groups)
    with matrix_for(weight, form) as matrix:
        return windows.convolve(
            x, matrix, bias, activations, window, stride, padding, dilation, groups, channels_last
        )


@conv.register_fake
def _(
    x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: Any, *sliding: Any
) -> Tensor:
    window, stride, padding, dilation, groups, channels_last = sliding
    outputs = _check_images(x, weight, form, bias, window, groups).out_features
    return windows.new_result(x, outputs, window, stride, padding, dilation, channels_last)


@torch.library.custom_op("numgemm::transposed_conv", mutates_args=())
def transposed_conv(
    x: Tensor,
    weight: Sequence[Tensor],
    form: str,
    shape: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """The gradient of `conv`'s input, which had that `shape`, from the gradient `x` of its result."""
    rows = _dequantized(weight, form, x.dtype)
    return windows.spread(x, rows, shape[2:], window, stride, padding, dilation, groups)


@transposed_conv.register_fake
def _(x: Tensor, weight: Sequence[Tensor], form: str, shape: Sequence[int], *sliding: Any) -> Tensor:
    return x.new_empty(shape)


@torch.library.custom_op("numgemm::product", mutates_args=())
def product(x: Tensor, b: Tensor, bias: Tensor | None, index: Tensor | None) -> Tensor:
    """`matmul`, or with an index `indexed_matmul`, by a plain `b` that gets no gradient."""
    options: dict[str, Any] = {"bias": bias, "out_dtype": x.dtype}
    return matmul(x, b, **options) if index is None else indexed_matmul(x, b, index, **options)


@product.register_fake
def _(x: Tensor, b: Tensor, bias: Tensor | None, index: Tensor | None) -> Tensor:
    return _new_rows(x, index, b.shape[-1])


def _dequantized(weight: Sequence[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    with matrix_for(weight, form) as matrix:
        if matrix.device == "cpu" and len(matrix.shape) == 2 and matrix.dtype.itemsize < 8:
            # `take` writes rows straight from the panels, in an eighth of the time.
            return torch.as_tensor(matrix.take(np.arange(matrix.shape[1])), dtype=dtype, device="cpu")
        b = matrix.unpack()
    rows = torch.as_tensor(b.dequantize() if isinstance(b, Quantized) else b, device=weight[0].device).mT
    return rows.new_empty(rows.shape, dtype=dtype).copy_(rows)


@torch.library.custom_op("numgemm::dequantize", mutates_args=())
def dequantize(weight: Sequence[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    """The matrix of shape `(out_features, in_features)`, or the stack of them, that `weight` stands for."""
    return _dequantized(weight, form, dtype)


@dequantize.register_fake
def _(weight: Sequence[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    return weight[0].new_empty(stored.read_format(form).shape, dtype=dtype)
