"""The linear layers: `nn.Linear`, and those of `transformers` that compute the same."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from numgemm.api.functions import matmul
from numgemm.api.signatures import Activations, DTypeLike
from numgemm.calls.call import Call
from numgemm.ops import matmul as matmul_op
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.layer import Layer, autocast, is_unseen, operands_of, weight_property, zeros_for
from numgemm.torch.options import check_weight, checked_options
from numgemm.torch.packed_weight import PackedWeight
from numgemm.torch.weight import Weight


def source_types() -> tuple[type[nn.Module], ...]:
    """A model cannot hold a `Conv1D` before its module has been imported."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return (nn.Linear,) if conv1d is None else (nn.Linear, conv1d)


def is_linear_of_transformers(kind: type) -> bool:
    return (
        issubclass(kind, nn.Linear)
        and kind.__module__.startswith("transformers.models.")
        and (kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear")
    )


def linear(x: Tensor, packed: PackedWeight, bias: Tensor | None, activations: Activations) -> Tensor:
    if is_unseen(x, packed):
        try:
            return matmul(x, packed.contents.current(), bias=bias, a_quantize=activations)
        except (TypeError, ValueError, RuntimeError):
            pass  # the operator serves gradients and nested tensors, or says what is wrong
    if isinstance(x, Tensor) and x.is_nested:
        rows = [linear(each, packed, bias, activations) for each in x.unbind()]
        return torch.nested.as_nested_tensor(rows, layout=x.layout)
    return torch.ops.numgemm.linear(autocast(x), packed.for_operators(), packed.form_text, bias, activations)


def linear_calls(weight: Weight, bias: Tensor | None) -> Iterator[Call]:
    packed = weight.pieces[0]
    for rows in (1, 16):
        x = zeros_for(packed, rows, packed.form.in_features)
        yield matmul_op.gather(None, x, packed.contents.current(), bias, a_quantize=weight.activations)


class AnyLinear(Layer, kind="linear"):
    """`x @ weight.T + bias` in `x`'s type, with a frozen weight."""

    weight = weight_property("weight")

    @classmethod
    def arrangements(cls, source: Any) -> dict[str, Arrangement]:
        if len(shape := tuple(source.weight.shape)) != 2:
            raise ValueError(f"the layer's weight must be 2-D, not of shape {shape}")
        return {"weight": Arrangement(shape, "rows" if isinstance(source, nn.Linear) else "columns")}

    @classmethod
    def class_for(cls, original: type[nn.Module]) -> Any:
        """A `Conv1D` must not become an `nn.Linear`, or peft would take its weight for transposed."""
        return Linear if original is nn.Linear else Linear.register(super().class_for(original))

    def _take_weights(self, *arguments: Any) -> None:
        super()._take_weights(*arguments)
        self.out_features, self.in_features = self._weights["weight"].form.shape

    def _takes_floats(self) -> bool:
        return self._original not in source_types()

    def typical_calls(self) -> Iterator[Call]:
        return linear_calls(self._weights["weight"], self._parameters["bias"])

    def forward(self, input: Tensor) -> Tensor:
        bias = self._parameters["bias"]
        if is_dynamo_compiling() and not input.is_nested:
            handles, form, activations = operands_of(self)
            return torch.ops.numgemm.linear(autocast(input), handles, form, bias, activations)
        weight = self._weights["weight"]
        return linear(input, weight.pieces[0], bias, weight.activations)


class Linear(AnyLinear, nn.Linear):
    """`x @ weight.T + bias` in `x`'s type, with a frozen weight. `Linear.from_torch` makes one."""

    __module__ = "numgemm.torch"  # as pickles name it

    _original = nn.Linear

    @classmethod
    def from_torch(
        cls,
        layer: nn.Module,
        *,
        weights: DTypeLike = None,
        activations: Activations = None,
        group_size: int | None = None,
    ) -> Linear:
        """A copy of an `nn.Linear`, or of a `Conv1D` of `transformers`.

        `weights` is None to keep the layer's type, or a type that `quantize` takes. Each output feature gets
        a scale, or one for each `group_size` inputs. `activations` is `matmul`'s `a_quantize`.
        """
        options = checked_options(weights, activations, group_size)
        if not isinstance(layer, source_types()):
            raise TypeError(f"layer must be an nn.Linear or transformers' Conv1D, not {type(layer).__name__}")
        check_weight("the layer's weight", layer.weight, options.weights)
        new = object.__new__(cls if isinstance(layer, nn.Linear) else AnyLinear.class_for(source_types()[1]))
        nn.Module.__init__(new)
        new._parameters["bias"] = None
        new._take_weights(layer, options, {})
        if not isinstance(layer, nn.Linear):
            new.nx, new.nf = new.in_features, new.out_features
        return new.train(layer.training)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__reduce_ex__(self, protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_packed" in state:  # Release 0.2 pickled one weight, and this class for a `Conv1D` too.
            packed, is_transposed = state.pop("_packed"), state.pop("_is_transposed")
            arrangement = (
                (packed.form.shape[::-1], "columns") if is_transposed else (packed.form.shape, "rows")
            )
            state["_weights"] = {"weight": (arrangement, [packed], state.pop("activations"))}
            if is_transposed and len(source_types()) > 1:
                self.__class__ = AnyLinear.class_for(source_types()[1])
        AnyLinear.__setstate__(self, state)
