"""The custom operators that PyTorch's compiler, exporter and autograd see in place of numgemm's kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from numgemm.api.functions import matmul
from numgemm.containers.quantized import Quantized
from numgemm.torch import stored
from numgemm.torch.handles import matrix_for

INPUT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_input(x: Tensor, in_features: int, device: torch.device, bias: Tensor | None) -> None:
    if x.dtype not in INPUT_TYPES:
        raise TypeError(f"the input must be float32, bfloat16, float16 or float64, not {x.dtype}")
    if not x.dim() or x.shape[-1] != in_features:
        raise ValueError(f"the input, of shape {tuple(x.shape)}, must end in in_features={in_features}")
    if x.device != device:
        raise ValueError(f"the input is on {x.device}, but the layer is on {device}")
    if bias is not None and bias.device != device:
        raise ValueError(f"the layer's bias is on {bias.device}, but its weight is on {device}")


@torch.library.custom_op("numgemm::linear", mutates_args=())
def linear(
    x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: str | None
) -> Tensor:
    """`x @ weight.T + bias`, in `x`'s type."""
    check_input(x, stored.read_format(form).in_features, weight[0].device, bias)
    options: dict[str, Any] = {"a_quantize": activations, "out_dtype": x.dtype}
    with matrix_for(weight, form) as matrix:
        return matmul(x, matrix, bias=bias, **options)


@linear.register_fake
def _(x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: str | None) -> Tensor:
    sizes = stored.read_format(form)
    check_input(x, sizes.in_features, weight[0].device, bias)
    return x.new_empty((*x.shape[:-1], sizes.out_features))


@torch.library.custom_op("numgemm::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor, features: int) -> Tensor:
    """An operator, because the compiler traces the backward pass whether or not it will ever run."""
    raise RuntimeError(
        "a backward pass reached a numgemm.torch.Linear, which is for inference only: "
        "detach its result, or keep the original layer with accelerate's skip="
    )


@_refuse_backward.register_fake
def _(gradient: Tensor, features: int) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], features))


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, form, bias, _ = inputs
    ctx.sizes, ctx.parts, ctx.has_bias = stored.read_format(form), len(weight), bias is not None


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    of_x = _refuse_backward(gradient, ctx.sizes.in_features)
    of_bias = _refuse_backward(gradient, ctx.sizes.out_features).sum_to_size(ctx.sizes.out_features)
    return of_x, [None] * ctx.parts, None, of_bias if ctx.has_bias else None, None


linear.register_autograd(_backward, setup_context=_note_inputs)


def _with_tangents(
    plain: Any, keys: Any, x: Tensor, weight: Any, form: str, bias: Any, activations: Any
) -> Tensor:
    """Forward-mode derivatives, which the `plain` autograd kernel of a custom operator silently drops."""
    of_x, of_bias = (forward_ad.unpack_dual(t, level=0) if t is not None else (None, None) for t in (x, bias))
    if of_x[1] is None and of_bias[1] is None:
        return plain.call_boxed(keys, x, weight, form, bias, activations)
    y = linear(of_x[0], weight, form, of_bias[0], activations)
    tangent = torch.zeros_like(y) if of_x[1] is None else linear(of_x[1], weight, form, None, None)
    return forward_ad.make_dual(y, tangent if of_bias[1] is None else tangent + of_bias[1].to(y), level=0)


_library = torch.library.Library("numgemm", "IMPL")
for _key in ("AutogradCPU", "AutogradCUDA"):
    _kernel = functools.partial(_with_tangents, torch.library.get_kernel("numgemm::linear", _key))
    _library.impl("linear", _kernel, _key, with_keyset=True)


@linear.register_vmap
def _(
    info: Any, axes: tuple[Any, ...], x: Tensor, weight: Any, form: str, bias: Any, activations: Any
) -> Any:
    if axes[0] is None or axes[3] is not None:
        raise NotImplementedError("vmap may map a numgemm.torch.Linear's input, but not its bias")
    return linear(x.movedim(axes[0], 0), weight, form, bias, activations), 0


@torch.library.custom_op("numgemm::dequantize", mutates_args=())
def dequantize(weight: Sequence[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    """The matrix of shape `(out_features, in_features)` that `weight` stands for."""
    with matrix_for(weight, form) as matrix:
        b = matrix.unpack()
    b = torch.as_tensor(b.dequantize() if isinstance(b, Quantized) else b, device=weight[0].device)
    return b.new_empty(b.shape[::-1], dtype=dtype).copy_(b.T)


@dequantize.register_fake
def _(weight: Sequence[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    sizes = stored.read_format(form)
    return weight[0].new_empty((sizes.out_features, sizes.in_features), dtype=dtype)
