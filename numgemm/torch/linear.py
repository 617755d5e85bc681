"""The layer: `nn.Linear`'s behaviour, on a packed weight."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from numgemm.api.functions import matmul
from numgemm.api.signatures import Activations, DTypeLike
from numgemm.containers.packed import sum_columns
from numgemm.core.dtypes import BY_NAME, INTEGERS, NIBBLES
from numgemm.core.strides import as_index
from numgemm.core.tensors import are_watched, check_tensor, has_tangent
from numgemm.torch import operators, pretrained, stored
from numgemm.torch.lazy_weight import LazyWeight, dequantized
from numgemm.torch.packed_weight import PackedWeight

_is_autocasting = torch._C._is_any_autocast_enabled


class Options(NamedTuple):
    weights: str | None
    activations: Activations
    group_size: int | None


def checked_options(weights: DTypeLike, activations: Activations, group_size: int | None) -> Options:
    name = None if weights is None else stored.type_name("weights", weights)
    if name is not None:
        try:
            stored.quantized_types(name)
        except TypeError as error:
            raise TypeError(f"weights must be None or a type that quantize takes: {error}") from None
    if activations is not None:
        if not isinstance(activations, str) or activations not in ("int8", "uint8"):
            raise ValueError(f"activations must be None, 'int8' or 'uint8', not {activations!r}")
        if name is None or BY_NAME[name] not in INTEGERS:
            raise ValueError(f"activations={activations!r} needs integer weights, not weights={name!r}")
    if group_size is not None:
        group_size = as_index("group_size", group_size, least=1)
        if name is None:
            raise ValueError(f"group_size={group_size} needs quantised weights, not weights=None")
    return Options(name, activations, group_size)


def source_types() -> tuple[type, ...]:
    """A model cannot hold a `Conv1D` before its module has been imported."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return (nn.Linear,) if conv1d is None else (nn.Linear, conv1d)


def check_weight(name: str, weight: Any, stored_as: str | None = None) -> None:
    if not isinstance(weight, Tensor) or nn.parameter.is_lazy(weight):
        raise TypeError(f"{name} must be an initialised tensor, not this {type(weight).__name__}")
    if weight.dtype not in operators.INPUT_TYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {weight.dtype}")
    if weight.dtype is torch.float64 and stored_as is not None and BY_NAME[stored_as] in NIBBLES:
        raise TypeError(
            f"{name} is float64, but {stored_as} weights need a layer of at most 32 bits: "
            f"call .float() first, or choose 8-bit weights"
        )
    if weight.dim() != 2:
        raise ValueError(f"{name} must be 2-D, not of shape {tuple(weight.shape)}")
    check_device(name, weight.device)
    if not weight.is_meta:
        check_tensor(name, weight if has_tangent(weight) else weight.detach())


def check_device(name: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on the CPU or on CUDA, not on {device}")


class Linear(nn.Module):
    """`x @ weight.T + bias` for inference, in `x`'s type. `Linear.from_torch` makes one."""

    __module__ = "numgemm.torch"  # as pickles name it

    bias: nn.Parameter | None
    _shares_bias = False

    def __init__(
        self, packed: PackedWeight, bias: Tensor | None, activations: Activations, is_transposed: bool
    ) -> None:
        super().__init__()
        pretrained.guard_saves()
        self.in_features, self.out_features = packed.form.in_features, packed.form.out_features
        self.activations = activations
        self._packed, self._is_transposed = packed, is_transposed
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone(), False))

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
        source: Any = layer
        weight, is_transposed = source.weight, not isinstance(layer, nn.Linear)
        check_weight("the layer's weight", weight, options.weights)
        packed = PackedWeight.of_floats(
            weight.T if is_transposed else weight, options.weights, options.group_size
        )
        return cls(packed, source.bias, activations, is_transposed).train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        packed, bias = self._packed, self._parameters["bias"]
        # The operator costs more than a small product does, so it runs only when somebody would see it.
        if (
            not is_dynamo_compiling()
            and type(input) is Tensor
            and input.dtype is packed.dtype
            and not (input.requires_grad or _is_autocasting() or are_watched())
        ):
            try:
                return matmul(input, packed.contents.current(), bias=bias, a_quantize=self.activations)
            except (TypeError, ValueError, RuntimeError):
                pass  # the operator serves gradients and nested tensors, or says what is wrong
        return self._through_operator(input)

    def _through_operator(self, x: Tensor) -> Tensor:
        packed = self._packed
        if isinstance(x, Tensor):  # and not torch.fx's proxy
            if x.is_nested:
                return torch.nested.as_nested_tensor([*map(self.forward, x.unbind())], layout=x.layout)
            place = x.device.type
            if place != "meta" and torch.is_autocast_enabled(place) and x.dtype in operators.INPUT_TYPES[:3]:
                x = x.to(torch.get_autocast_dtype(place))
        return torch.ops.numgemm.linear(
            x, packed.for_operators(), packed.form_text, self.bias, self.activations
        )

    @property
    def weight(self) -> Tensor:
        """Of the original's shape. It is dequantised at each use of its elements."""
        if is_dynamo_compiling():  # which drops the operator if only the type or shape is read
            return dequantized(self._packed, self._is_transposed)
        return LazyWeight(self._packed, self._is_transposed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # as `transformers` ties weights
            name, value = "_packed", self._assigned(value)
        super().__setattr__(name, value)
        if name == "_packed":
            self._sum_columns()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        pretrained.guard_saves()
        self._sum_columns()

    def _sum_columns(self) -> None:
        """A first call would put the sums in the pool of Inductor's CUDA graphs, where nothing may stay."""
        packed = self._packed
        if self.activations == "uint8" and packed.form.group_size is None and packed.device.type == "cuda":
            sum_columns(packed.contents.current())  # type: ignore[arg-type]

    def _assigned(self, weight: Tensor) -> PackedWeight:
        if type(weight) is LazyWeight:
            packed, is_transposed = weight._source
            if (packed.form, is_transposed) == (self._packed.form, self._is_transposed):
                return packed.copy()  # since quantising it again would lose more
            weight = weight.clone()
        packed = self._packed_like(weight)
        if isinstance(weight, nn.Parameter):
            packed.contents.tie_to(weight, self._is_transposed)
        return packed

    def _packed_like(self, weight: Tensor) -> PackedWeight:
        check_weight("weight", weight)
        if weight.shape != self.weight.shape:
            raise ValueError(
                f"weight must have the shape {tuple(self.weight.shape)}, not {tuple(weight.shape)}"
            )
        form, rows = self._packed.form, weight.T if self._is_transposed else weight
        return PackedWeight.of_floats(rows, form.type if form.is_quantized else None, form.group_size)

    def extra_repr(self) -> str:
        form = self._packed.form
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weights={form.type}, activations={self.activations}, "
            f"group_size={form.group_size}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        like = fn(torch.empty((0, 0), dtype=self._packed.dtype, device=self._packed.device))
        check_weight("the layer's weight", like)
        self._packed = self._packed.to(like.device, like.dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        packed = self._packed
        is_quantized = packed.form.is_quantized
        parts = packed.parts() if is_quantized else {"values": dequantized(packed, self._is_transposed)}
        if packed.device.type != "meta" and parts["values"].numel() and not are_watched():
            parts = packed.contents.lend(parts, self._is_transposed and not is_quantized)
        if is_quantized:
            parts["format"] = stored.format_as_tensor(packed.form).to(packed.device)
            destination.update({f"{prefix}weight_{part}": tensor for part, tensor in parts.items()})
        else:
            destination[f"{prefix}weight"] = parts["values"]
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._shares_bias and self.bias is not None and not keep_vars:  # or safetensors would refuse it
            destination[f"{prefix}bias"] = self.bias.detach().clone()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name, form = f"{prefix}weight", self._packed.form
        keys = {"floats": name} | {part: f"{name}_{part}" for part in (*stored.PARTS, "format")}
        found = {part: state_dict.pop(key) for part, key in keys.items() if key in state_dict}
        if pretrained.is_stumbling_block(found.get("floats")):
            del found["floats"]
        if found:
            assigns = local_metadata.get("assign_to_params_buffers", False)
            try:
                loaded = self._loaded(found, assigns)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{name} cannot be loaded into a layer of {form}: {error}")
                return
            self._packed = loaded if assigns else self._packed.loaded_with(loaded, found.values())
        else:
            self._packed.contents.follow_loaded_table()
            if strict:
                parts = [*stored.layout(form), "format"] if form.is_quantized else ["floats"]
                missing_keys.extend(keys[part] for part in parts)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _loaded(self, found: dict[str, Any], takes_device: bool) -> PackedWeight:
        """In the format that was stored. To quantise floats here would hide a wrong file."""
        old = self._packed
        if old.device.type == "meta" and not takes_device:
            raise ValueError("the layer is on the meta device, so pass assign=True")
        if "floats" in found:
            if old.form.is_quantized:
                raise ValueError("the state dict's weight is not quantised, so load it before accelerate")
            check_weight("weight", weight := found["floats"])
            return self._packed_like(weight if takes_device else weight.to(old.device, old.dtype))
        if "format" not in found:
            raise ValueError("the state dict lacks its weight_format")
        form = stored.format_in_tensor(found["format"])
        if (form.out_features, form.in_features) != (old.form.out_features, old.form.in_features):
            raise ValueError(f"the state dict has {form}")
        checked_options(form.type, self.activations, form.group_size)
        stored.check_parts(form, found)
        return PackedWeight.of_parts(
            form, found, found["values"].device if takes_device else old.device, old.dtype
        )
