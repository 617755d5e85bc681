"""The quantiser that `from_pretrained` calls.

The model keeps its own layers while it loads, so that transformers' renaming, tying and initialising find
what they expect. A weight that has been packed is only a placeholder there, and the swap comes last.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from numgemm.core.dtypes import BY_NAME, bits
from numgemm.torch import pretrained, stored, swapping
from numgemm.torch.arrangement import Arrangement
from numgemm.torch.choosing import Choice, choose, matching
from numgemm.torch.options import Options, checked_options
from numgemm.torch.weight import Weight
from numgemm.transformers.config import NumgemmConfig


class _Place(NamedTuple):
    """A parameter that is to be packed."""

    module: nn.Module
    name: str
    arrangement: Arrangement
    options: Options
    dtype: torch.dtype

    def placeholder(self, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
        """It has the parameter's shape, and the memory of one element."""
        return nn.Parameter(torch.zeros((), dtype=dtype, device=device).expand(self.arrangement.shape), False)


@register_quantizer(pretrained.METHOD)
class _Quantizer(HfQuantizer):
    __module__ = "numgemm.transformers"  # as pickles name it

    quantization_config: NumgemmConfig
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and (len(places := set(device_map.values())) > 1 or "disk" in places):
            raise ValueError(
                f"numgemm loads a model onto one device, but device_map has {sorted(map(str, places))}"
            )

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        config = self.quantization_config
        options, skip = checked_options(config.weights, config.activations, config.group_size), config.skip
        if self.pre_quantized:  # perhaps by a model with another head
            options, skip = Options(None, None, None), [x for x in skip if matching(model, x)]
        self._loading = _Loading(model, choose(model, options, skip))
        if self.pre_quantized:
            self._loading.find_saved(checkpoint_files or [])
        else:
            self._loading.expect_floats()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """transformers checks the shape of any other parameter."""
        return param_name in self._loading.awaited

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if (place := self._loading.awaited.get(param_name)) is None:
            return param.element_size()
        weights = place.options.weights or self.quantization_config.weights
        return param.element_size() if weights is None else bits(BY_NAME[weights]) / 8

    def get_quantize_ops(self) -> ConversionOps:
        return _Packing(self._loading)

    def update_weight_conversions(
        self, weight_conversions: list[Any], *args: Any, **kwargs: Any
    ) -> list[Any]:
        """Quantised weights were saved in the model's own arrangement, and all the others with them."""
        return [x for x in weight_conversions if not (self._loading.files and isinstance(x, WeightConverter))]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        vars(self).pop("_loading").finish(self.quantization_config)


class _Loading:
    """What one call of `from_pretrained` has found so far."""

    def __init__(self, model: Any, choices: list[Choice]) -> None:
        self.model, self.choices = model, choices
        self._places = dict(self._each_place())
        self.awaited: dict[str, _Place] = {}
        self.files: dict[str, str] = {}  # by the key of each part of a saved quantised weight
        self._saved: dict[str, str] = {}  # the checkpoint's key, by the model's
        self._packed: dict[tuple[nn.Module, str], Weight] = {}

    def _each_place(self) -> Iterator[tuple[str, _Place]]:
        for names, kind, options in self.choices:
            module = self.model.get_submodule(names[0])
            for name, arrangement in kind.arrangements(module).items():
                place = _Place(module, name, arrangement, options, getattr(module, name).dtype)
                yield from ((f"{path}.{name}", place) for path in names)

    def expect_floats(self) -> None:
        """A tied weight is packed in the end, from its table."""
        tied = pretrained.tied_keys(self.model)
        self.awaited = {key: place for key, place in self._places.items() if key not in tied}

    def pack(self, key: str, floats: Tensor) -> Tensor:
        if (place := self.awaited.pop(key, None)) is None or floats.shape != place.arrangement.shape:
            return floats
        self._packed[place[:2]] = Weight.of(floats, place.arrangement, place.options)
        return place.placeholder(floats.dtype, floats.device)

    def find_saved(self, paths: list[str]) -> None:
        suffixes = tuple(f"_{part}" for part in (*stored.PARTS, "format"))
        files: dict[str, str] = {}
        for path in filter(lambda path: str(path).endswith(".safetensors"), paths):
            with safe_open(path, "pt") as file:
                files |= {key: path for key in file.keys() if key.endswith(suffixes)}
        weights = {key.removesuffix("_format") for key in files if key.endswith("_format")}
        self.files = {
            key + suffix: files[key + suffix]
            for key in weights
            for suffix in suffixes
            if key + suffix in files
        }
        prefix = f"{self.model.base_model_prefix}."
        for key, place in self._places.items():
            if saved := next(
                (x for x in (key, prefix + key, key.removeprefix(prefix)) if x in weights), None
            ):
                if (
                    stored.format_in_tensor(self._read(f"{saved}_format")).shape
                    == place.arrangement.rows_shape()
                ):
                    self.awaited[key], self._saved[key] = place, saved
        ignored = self.model._keys_to_ignore_on_load_unexpected or ()
        self.model._keys_to_ignore_on_load_unexpected = {*ignored, f"(weight|proj)({'|'.join(suffixes)})$"}

    def _read(self, key: str) -> Tensor:
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key)

    def _unpack_saved(self, key: str, config: NumgemmConfig) -> None:
        place, saved = self.awaited[key], self._saved[key]
        loaded = getattr(place.module, place.name)
        dtype = loaded.dtype if loaded.is_floating_point() else place.dtype
        parts = {
            part: self._read(name)
            for part in (*stored.PARTS, "format")
            if (name := f"{saved}_{part}") in self.files
        }
        activations = config.other_activations.get(saved, config.activations)
        try:
            self._packed[place[:2]] = Weight.of_stored(
                parts, place.arrangement, activations, loaded.device, dtype
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"the saved {saved} cannot be loaded: {error}") from None
        if pretrained.is_stumbling_block(loaded):
            setattr(place.module, place.name, place.placeholder(dtype, loaded.device))

    def finish(self, config: NumgemmConfig) -> None:
        for key in self._saved:
            self._unpack_saved(key, config)
        for key, place in self._places.items():  # which transformers 5.17 leaves to a quantiser
            if getattr(place.module, place.name).shape != place.arrangement.shape:
                raise RuntimeError(
                    f"the checkpoint's {key} does not fit the model's shape {place.arrangement.shape}"
                )
        swapping.swap(self.model, list(filter(self._was_loaded, self.choices)), self._packed)

    def _was_loaded(self, choice: Choice) -> bool:
        """A layer that the checkpoint lacks, such as a new head, is there to be trained."""
        module = self.model.get_submodule(choice.names[0])
        return any(
            (module, name) in self._packed or getattr(getattr(module, name), "_is_hf_initialized", False)
            for name in choice.kind.arrangements(module)
        )


class _Packing(ConversionOps):
    def __init__(self, loading: _Loading) -> None:
        self._loading = loading

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {
            key: self._loading.pack(key, x[0] if isinstance(x, list) else x) for key, x in input_dict.items()
        }
