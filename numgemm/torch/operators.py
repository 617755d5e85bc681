"""The custom operators that PyTorch's compiler, exporter and autograd see in place of numgemm's kernels.

Their `weight` is a list of tensors, of one of two kinds:

- A layer's handle: a tiny tensor that stands for its packed matrix. A compiled graph takes it as an input,
  so it follows the layer's later weights, and layers of one shape share their graphs.
- The stored parts, which an exported program must carry. They are packed on first use.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numgemm.api.functions import matmul
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import Quantized
from numgemm.torch import stored

INPUT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# By the storage of a weight's first tensor: the matrix, and what the parts were when they were packed.
_matrices: weakref.WeakKeyDictionary[Any, tuple[PackedMatrix, object]] = weakref.WeakKeyDictionary()


def new_handle(matrix: PackedMatrix | None, device: torch.device, dtype: torch.dtype) -> Tensor:
    # Inductor would write a constant of fewer axes into its code, by value.
    handle = torch.zeros((1, 1), dtype=dtype, device=device)
    if matrix is not None:
        _matrices[handle.untyped_storage()] = matrix, None
    return handle


def _matrix_for(weight: Sequence[Tensor], form: str) -> PackedMatrix:
    storage = weight[0].untyped_storage()
    matrix, packed_from = _matrices.get(storage, (None, None))
    if matrix is not None and packed_from is None:
        return matrix
    now = form, [(part.data_ptr(), part.stride(), part.is_inference() or part._version) for part in weight]
    if matrix is None or packed_from != now:
        parts = dict(zip(stored.PARTS, weight, strict=False))
        try:
            matrix = stored.from_parts(stored.read_format(form), parts, weight[0].device)
        except ValueError as error:
            error.add_note("Only a graph from torch.export carries its weights when it is copied or saved.")
            raise
        _matrices[storage] = matrix, now
    return matrix


def check_input(x: Tensor, in_features: int, device: torch.device) -> None:
    if x.dtype not in INPUT_TYPES:
        raise TypeError(f"the input must be float32, bfloat16, float16 or float64, not {x.dtype}")
    if not x.dim() or x.shape[-1] != in_features:
        raise ValueError(f"the input, of shape {tuple(x.shape)}, must end in in_features={in_features}")
    if x.device != device:
        raise ValueError(f"the input is on {x.device}, but the layer is on {device}")


@torch.library.custom_op("numgemm::linear", mutates_args=())
def linear(
    x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: str | None
) -> Tensor:
    """`x @ weight.T + bias`, in `x`'s type."""
    check_input(x, stored.read_format(form).in_features, weight[0].device)
    options: dict[str, Any] = {"a_quantize": activations, "out_dtype": x.dtype}
    return matmul(x, _matrix_for(weight, form), bias=bias, **options)


@linear.register_fake
def _(x: Tensor, weight: Sequence[Tensor], form: str, bias: Tensor | None, activations: str | None) -> Tensor:
    sizes = stored.read_format(form)
    check_input(x, sizes.in_features, weight[0].device)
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
    b = _matrix_for(weight, form).unpack()
    b = torch.as_tensor(b.dequantize() if isinstance(b, Quantized) else b, device=weight[0].device)
    return b.new_empty(b.shape[::-1], dtype=dtype).copy_(b.T)


@dequantize.register_fake
def _(weight: Sequence[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    sizes = stored.read_format(form)
    return weight[0].new_empty((sizes.out_features, sizes.in_features), dtype=dtype)
