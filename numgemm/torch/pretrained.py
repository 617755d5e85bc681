"""Makes `save_pretrained` store a model with swapped layers so that `numgemm.transformers` can load it.

Without that module, `from_pretrained` would only log that the quantised weights are missing, and leave them
random. It raises for a weight of another shape, so a stumbling block stands in the place of each. No hook
serves a model that was not loaded through a quantiser, so the method is wrapped.
"""

from __future__ import annotations

import functools
import glob
import inspect
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

METHOD = "numgemm"


def guard_saves() -> None:
    if (base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)) is not None:
        _wrap_save(base)


def is_stumbling_block(weight: Any) -> bool:
    return isinstance(weight, torch.Tensor) and weight.dtype is torch.uint8 and weight.shape[:1] == (1,)


def tied_keys(model: Any) -> set[str]:
    return {key for pair in model.all_tied_weights_keys.items() for key in pair}


def _is_swapped(module: nn.Module) -> bool:
    return type(module).__module__ == __package__


def _quantized_weights(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for name, weight in vars(module)["_weights"].items() if _is_swapped(module) else ():
            if weight.form.is_quantized:
                yield f"{path}.{name}", weight


def _stumbling_blocks(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Each has its weight's rank, which initialisers read. A tied weight needs none: it gets its table."""
    tied, tables = tied_keys(model), {*map(id, model.parameters())}
    return {
        key: torch.zeros((*[1] * len(shape[1:]), shape[-1] + 1), dtype=torch.uint8, device="cpu")
        for key, weight in _quantized_weights(model)
        if f"{key}_format" in state and (key not in tied or id(weight.pieces[0].contents.table) not in tables)
        for shape in [weight.arrangement.shape]
    }


def _description(model: nn.Module) -> dict[str, Any]:
    """A `NumgemmConfig`: the usual options, and what a layer's stored tensors do not say for themselves."""
    weights = dict(_quantized_weights(model))
    usual = Counter((x.form.type, x.activations, x.form.group_size) for x in weights.values()).most_common(1)
    options = dict(
        zip(("weights", "activations", "group_size"), usual[0][0] if usual else [None] * 3, strict=True)
    )
    swapped_kinds: Any = tuple({module._original for module in model.modules() if _is_swapped(module)})
    return options | {
        "quant_method": METHOD,
        "skip": [
            glob.escape(name)
            for name, x in model.named_modules()
            if isinstance(x, swapped_kinds) and not _is_swapped(x)
        ],
        "other_activations": {
            key: x.activations for key, x in weights.items() if x.activations != options["activations"]
        },
    }


@functools.cache
def _wrap_save(base: Any) -> None:
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapters = getattr(self, "_hf_peft_config_loaded", False)
        if saves_only_adapters or not any(map(_is_swapped, self.modules())):
            return save(self, *args, **kwargs)
        call = inspect.signature(save).bind(self, *args, **kwargs)
        state = call.arguments.get("state_dict")
        state = self.state_dict() if state is None else state
        call.arguments["state_dict"] = _stumbling_blocks(self, state) | state
        if any(_quantized_weights(self)):  # which cannot be cut up as the original checkpoint's were
            call.arguments["save_original_format"] = False
        # transformers would ask its quantiser for the state dict, in place of this one.
        quantizer, described = (
            vars(self).pop("hf_quantizer", None),
            getattr(self.config, "quantization_config", None),
        )
        self.config.quantization_config = _description(self)
        try:
            return save(*call.args, **call.kwargs)
        finally:
            del self.config.quantization_config
            if described is not None:
                self.config.quantization_config = described
            if quantizer is not None:
                self.hf_quantizer = quantizer

    base.save_pretrained = save_pretrained
