"""`NumgemmConfig`, which `config.json` holds as its `quantization_config`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from numgemm.api.signatures import Activations, DTypeLike
from numgemm.torch.options import checked_options, checked_patterns
from numgemm.torch.pretrained import METHOD


@register_quantization_config(METHOD)
class NumgemmConfig(QuantizationConfigMixin):
    """Has `from_pretrained` swap the layers as `accelerate` would, and quantise each weight as it is read."""

    __module__ = "numgemm.transformers"  # as pickles name it

    def __init__(
        self,
        weights: DTypeLike = None,
        activations: Activations = None,
        group_size: int | None = None,
        skip: Iterable[str] = (),
    ) -> None:
        self.quant_method: Any = METHOD
        self.weights, self.activations, self.group_size = checked_options(weights, activations, group_size)
        self.skip = checked_patterns(skip)
        self.other_activations: dict[str, Activations] = {}  # of a saved model's weights, by their keys

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Self:
        options = {
            name: x for name, x in config_dict.items() if name not in ("quant_method", "other_activations")
        }
        kwargs = {"other_activations": config_dict.get("other_activations", {})} | kwargs
        return super().from_dict(options, return_unused_kwargs, **kwargs)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)
