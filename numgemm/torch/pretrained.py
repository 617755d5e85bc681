"""Makes `from_pretrained` refuse a save that holds quantised layers, which it would leave random.

`transformers` only logs a weight that is missing, but raises for one of another shape. It has no hook that
sees the `state_dict` which a trainer passes to `save_pretrained`, so that method is wrapped.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch


def guard_saves() -> None:
    if (base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)) is not None:
        _wrap_save(base)


def is_stumbling_block(weight: Any) -> bool:
    return isinstance(weight, torch.Tensor) and (weight.dtype, weight.dim()) == (torch.uint8, 1)


def _with_stumbling_blocks(state: dict[str, Any]) -> dict[str, Any]:
    weights = [
        key.removesuffix("_format") for key in state if key.endswith(("weight_format", "_proj_format"))
    ]
    text = list(b"quantised by numgemm")
    return {name: torch.tensor(text, dtype=torch.uint8, device="cpu") for name in weights} | state


@functools.cache
def _wrap_save(base: Any) -> None:
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(type(module).__module__ == __package__ for module in self.modules()):
            return save(self, *args, **kwargs)
        call = inspect.signature(save).bind(self, *args, **kwargs)
        state = call.arguments.get("state_dict")
        call.arguments["state_dict"] = _with_stumbling_blocks(self.state_dict() if state is None else state)
        return save(*call.args, **call.kwargs)

    base.save_pretrained = save_pretrained
