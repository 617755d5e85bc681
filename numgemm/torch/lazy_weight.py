"""What a layer's `weight` gives: a tensor with no memory, which dequantises when its elements are used.

T5 reads the type of a weight at every step, which must cost nothing. `nn.TransformerEncoderLayer` sees
the `__torch_function__` and calls its layers, where it would otherwise multiply by their weights itself.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from numgemm.torch import adapters
from numgemm.torch.weight import Weight

_PROPERTIES = (
    "shape dtype device ndim layout itemsize requires_grad grad grad_fn is_cpu is_cuda is_meta is_nested"
)
_METHODS = "size dim numel element_size is_floating_point is_complex is_contiguous stride __len__ __hash__"
_NEED_NO_ELEMENTS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
_READ_ONLY = (
    "the weight of an accelerated layer cannot be changed in place, nor through a view: "
    "change its clone(), and assign that to layer.weight"
)
_FROZEN = "the weight of an accelerated layer is frozen, and can get no gradient"
_UNCOUNTED_WRITES = (Tensor.apply_, Tensor.map_, Tensor.map2_)  # which leave a tensor's version as it was


class LazyWeight(Tensor):
    _source: Weight  # as it was when this was read from its `_owner`
    _owner: Weight
    _itself: weakref.ref[Tensor]  # `swap_tensors` asks no hook, but refuses a tensor that has one of these
    _is_hf_initialized = True  # or `transformers` would fill it with random values

    @staticmethod
    def __new__(cls: Any, owner: Weight) -> LazyWeight:
        shape, first = owner.arrangement.shape, owner.pieces[0]
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        weight._source, weight._owner, weight._itself = copy.copy(owner), owner, weakref.ref(weight)
        return weight

    @property
    def data(self) -> Tensor:
        if not adapters.is_merging():
            return self
        # Packing it again would cut off a tensor that peft has read, and has yet to write into.
        if self._owner.form.is_quantized or self._owner.pieces[0].contents.table is not None:
            self._owner.become_float()
        return self._owner.lent()["values"]

    @data.setter
    def data(self, value: Tensor) -> None:
        if not adapters.is_merging():
            raise RuntimeError(_READ_ONLY)
        self._owner.become_float(value)

    def data_ptr(self) -> int:
        """peft and `transformers` compare addresses to find ties."""
        table = self._source.pieces[0].contents.table
        return super().data_ptr() if table is None else table.data_ptr()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _NEED_NO_ELEMENTS:
            return _on_elements(function, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # No version counts a write at this level, which `set_` reaches directly.
        if func._schema.is_mutable and type(args[0]) is LazyWeight:
            raise RuntimeError(_READ_ONLY)
        return _on_elements(func, args, kwargs or {})


class WeightView(Tensor):
    """What would be a view of the original's weight. It views a copy, in which a write would be lost."""

    _numgemm_refusal = _READ_ONLY  # for numgemm's own `out=`

    @property
    def data(self) -> Tensor:
        return self.detach()  # which counts its changes in inference mode too

    @data.setter
    def data(self, value: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_elements(function, args, kwargs or {})


def _on_elements(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    copies: list[Tensor] = []

    def elements(weight: LazyWeight) -> Tensor:
        weight._source.part_from_resized_table()
        with torch.inference_mode(False):  # whose tensors do not count their changes
            copies.append(weight._source.dequantized())
        return copies[-1]

    if function in _UNCOUNTED_WRITES and isinstance(args[0], LazyWeight | WeightView):
        raise RuntimeError(_READ_ONLY)
    args, kwargs = tree_map_only(LazyWeight, elements, (args, kwargs))
    views = [x for x in tree_leaves((args, kwargs)) if type(x) is WeightView]
    guarded = copies + views
    with torch._C.DisableTorchFunctionSubclass() if views else contextlib.nullcontext():
        versions = [x._version for x in guarded]
        result = function(*args, **kwargs)
        if versions != [x._version for x in guarded]:
            raise RuntimeError(_READ_ONLY)
        if any(x.requires_grad for x in copies):
            raise RuntimeError(_FROZEN)
        if not isinstance(result, Tensor | np.ndarray | tuple):
            return result
        return tree_map(lambda x: _guarded(x, guarded), result)


def _guarded(x: Any, guarded: list[Tensor]) -> Any:
    """A result as it is, unless it shares the memory of a guarded tensor."""
    if isinstance(x, np.ndarray):
        if isinstance(x.base, Tensor) and _shares_memory(x.base, guarded):
            x.flags.writeable = False
    elif type(x) is Tensor and _shares_memory(x, guarded):
        with torch.inference_mode(False):
            return (x.clone() if x.is_inference() else x).as_subclass(WeightView)
    return x


def _shares_memory(x: Tensor, others: list[Tensor]) -> bool:
    has_storage, is_alias = torch._C._has_storage, torch._C._is_alias_of  # type: ignore[attr-defined]
    return has_storage(x) and any(has_storage(other) and is_alias(x, other) for other in others)
