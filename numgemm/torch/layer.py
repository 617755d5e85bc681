"""What every kind of swapped layer shares: its weights as attributes, its state, and its class."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from numgemm.api.signatures import Activations
from numgemm.calls.call import Call
from numgemm.core.tensors import are_watched
from numgemm.torch import adapters, pretrained
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.lazy_weight import LazyWeight
from numgemm.torch.options import INPUT_TYPES, Options
from numgemm.torch.packed_weight import PackedWeight
from numgemm.torch.weight import Weight

_is_autocasting = torch._C._is_any_autocast_enabled
_kinds: dict[str, type[Layer]] = {}  # by the names that pickles hold


def is_unseen(x: Tensor, packed: PackedWeight) -> bool:
    """An operator costs more than a small product does, so it runs only when somebody would see it."""
    return (
        not is_dynamo_compiling()
        and type(x) is Tensor
        and x.dtype is packed.dtype
        and not (x.requires_grad or _is_autocasting() or are_watched())
    )


def autocast(x: Tensor) -> Tensor:
    if isinstance(x, Tensor):  # and not torch.fx's proxy
        place = x.device.type
        if place != "meta" and torch.is_autocast_enabled(place) and x.dtype in INPUT_TYPES[:3]:
            return x.to(torch.get_autocast_dtype(place))
    return x


def operands_of(layer: Layer) -> tuple[list[Tensor], str, Activations]:
    """The operators' `weight`, `form` and `activations`, for a layer with one weight.

    Before each call Dynamo checks every object on the way to these, but skips a dict that has not changed.
    """
    operands = layer._operands
    if torch.compiler._is_exporting_flag:
        return layer._weights["weight"].pieces[0].for_operators(), operands["form"], operands["activations"]
    return [operands["handle"]], operands["form"], operands["activations"]


def zeros_for(packed: PackedWeight, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=packed.dtype, device=packed.device)


def weight_property(name: str) -> Any:
    def read(layer: Layer) -> Tensor | None:
        """Of the original's shape. It is dequantised at each use of its elements."""
        if name not in layer._weights:
            return nn.Module.__getattr__(layer, name)  # type: ignore[return-value]
        if is_dynamo_compiling():  # which drops the operator if only the type or shape is read
            return layer._weights[name].dequantized()
        return LazyWeight(layer._weights[name])

    return property(read)


class Layer(nn.Module, metaclass=abc.ABCMeta):
    """A kind of layer derives from this, and `class_for` puts it before the original's class."""

    _biases: ClassVar[tuple[str, ...]] = ("bias",)
    _is_hf_initialized = True  # or `transformers` would fill it with random values
    _original: ClassVar[type[nn.Module]]
    _kind: ClassVar[str]
    _shared_biases: tuple[str, ...] = ()
    _weights: dict[str, Weight]
    _operands: dict[str, Any]  # of the first

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """peft builds an adapter by calling the class of the layer under it, and expects the original."""
        return cls._original(*arguments, **keywords) if arguments or keywords else super().__new__(cls)

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls._kind, _kinds[kind] = kind, cls

    @classmethod
    @abc.abstractmethod
    def arrangements(cls, source: Any) -> dict[str, Arrangement]:
        """Of the parameters that it packs, by their names."""

    @classmethod
    def options_for(cls, options: Options) -> Options:
        return options

    @classmethod
    def class_for(cls, original: Any) -> type[Self]:
        return _derived(cls, original)

    @abc.abstractmethod
    def typical_calls(self) -> Iterator[Call]:
        """Its products, on zeros of enough sizes to meet every kind of problem."""

    def _takes_floats(self) -> bool:
        """Whether a state dict's float weights replace quantised ones, as those of a released model must."""
        return True

    def _take_weights(self, source: nn.Module, options: Options, packed: Mapping[str, Weight]) -> None:
        """Some may have been `packed` already."""
        pretrained.guard_saves()
        weights = {
            name: packed.get(name) or Weight.of(getattr(source, name), arrangement, options)
            for name, arrangement in self.arrangements(source).items()
        }
        vars(self).update(_attributes_for(weights))
        for name in self._weights:
            self._parameters.pop(name, None)
        for name in self._biases:
            if (bias := getattr(source, name, None)) is not None:
                self._parameters[name] = nn.Parameter(bias.detach().clone(), False)

    @property
    def activations(self) -> Activations:
        return next(iter(self._weights.values())).activations

    def __setattr__(self, name: str, value: Any) -> None:
        if (weight := vars(self).get("_weights", {}).get(name)) is None:
            super().__setattr__(name, value)
        elif type(value) is LazyWeight:
            weight.assign_copy_of(value._source)
        else:  # as `transformers` ties weights
            weight.assign(value)

    def __delattr__(self, name: str) -> None:
        """Who deletes a weight means to put another tensor there, as peft does for attention."""
        if name in self._weights:
            self._become_original()
        nn.Module.__delattr__(self, name)

    def _become_original(self) -> None:
        weights, self.__class__ = vars(self).pop("_weights"), self._original  # type: ignore[assignment]
        del self._operands
        self._parameters.update({name: nn.Parameter(x.dequantized(), False) for name, x in weights.items()})

    def __getstate__(self) -> dict[str, Any]:
        weights = {name: weight.as_plain_data() for name, weight in self._weights.items()}
        state = super().__getstate__() | {"_weights": weights}
        del state["_operands"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        weights = {name: Weight.of_plain_data(*data) for name, data in state["_weights"].items()}
        super().__setstate__(state | _attributes_for(weights))
        pretrained.guard_saves()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._kind, self._original), self.__getstate__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if adapters.is_copying_to_train():
            twin._become_original()
        return twin

    __repr__ = nn.Module.__repr__  # which `Conv1D` replaces

    def extra_repr(self) -> str:
        form = next(iter(self._weights.values())).form
        own = f"weights={form.type}, activations={self.activations}, group_size={form.group_size}"
        return ", ".join(filter(None, (super().extra_repr(), own)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for weight in self._weights.values():
            weight.convert(fn)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, weight in self._weights.items():
            destination.update(weight.state(prefix + name))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._shared_biases:  # or safetensors would refuse them
            if prefix + name in destination:
                destination[prefix + name] = destination[prefix + name].clone()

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
        assigns = local_metadata.get("assign_to_params_buffers", False)
        for name, weight in self._weights.items():
            try:
                missing = weight.load(state_dict, prefix + name, assigns, self._takes_floats())
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}{name} cannot be loaded into a layer of {weight.form}: {error}")
                return
            missing_keys.extend(missing if strict else ())
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _attributes_for(weights: dict[str, Weight]) -> dict[str, Any]:
    return {"_weights": weights, "_operands": next(iter(weights.values())).operands}


@functools.cache
def _derived(kind: Any, original: type[nn.Module]) -> Any:
    """It has the original's name, by which `transformers` finds some of its layers."""
    own = {"__module__": "numgemm.torch", "__doc__": kind.__doc__, "_original": original}
    return type(kind)(original.__name__, (kind, original), own)


def _blank(kind: str, original: type[nn.Module]) -> Layer:
    return object.__new__(_kinds[kind].class_for(original))


_blank.__module__ = "numgemm.torch"  # as pickles name it
