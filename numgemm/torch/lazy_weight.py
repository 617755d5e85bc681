"""What a layer's `weight` gives: a tensor with no memory, which dequantises when its elements are used.

T5 reads the type of a weight at every step, which must cost nothing. `nn.TransformerEncoderLayer` sees
the `__torch_function__` and calls its layers, where it would otherwise multiply by their weights itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from numgemm.torch import operators
from numgemm.torch.packed_weight import PackedWeight

_PROPERTIES = (
    "shape dtype device ndim layout itemsize requires_grad grad grad_fn is_cpu is_cuda is_meta is_nested"
)
_METHODS = "size dim numel element_size is_floating_point is_complex is_contiguous stride __len__ __hash__"
_NEED_NO_ELEMENTS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
_READ_ONLY = "the weight of a numgemm.torch.Linear cannot be changed in place: assign to layer.weight"


def dequantized(packed: PackedWeight, is_transposed: bool) -> Tensor:
    rows = operators.dequantize(packed.for_operators(), packed.form_text, packed.dtype)
    return rows.T.contiguous() if is_transposed else rows


class LazyWeight(Tensor):
    _source: tuple[PackedWeight, bool]

    @staticmethod
    def __new__(cls: Any, packed: PackedWeight, is_transposed: bool) -> LazyWeight:
        shape = (packed.form.out_features, packed.form.in_features)[:: -1 if is_transposed else 1]
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=packed.dtype, device=packed.device)
        weight._source = packed, is_transposed
        return weight

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(_READ_ONLY)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _NEED_NO_ELEMENTS:
            return _on_elements(function, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_elements(func, args, kwargs or {})


def _on_elements(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    copies: list[tuple[Tensor, int]] = []

    def elements(weight: LazyWeight) -> Tensor:
        with torch.inference_mode(False):  # whose tensors do not count their changes
            copy = dequantized(*weight._source)
        copies.append((copy, copy._version))
        return copy

    args, kwargs = tree_map_only(LazyWeight, elements, (args, kwargs))
    result = function(*args, **kwargs)
    if any(copy._version != version for copy, version in copies):
        raise RuntimeError(_READ_ONLY)
    return result
