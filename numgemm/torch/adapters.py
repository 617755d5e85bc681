"""What the layers know of peft, which is never imported.

peft has no hook for another library's layers. It merges an adapter by writing into `weight.data`, which any
other caller is refused, and it trains a deep copy of each of its `modules_to_save`.
"""

from __future__ import annotations

import sys
import traceback

from torch import nn

_OF_THE_BASE_MODEL = ("base_model", "model", "base_layer", "original_module")


def _is_called_from(*functions: str) -> bool:
    return "peft" in sys.modules and any(
        frame.f_code.co_qualname.endswith(functions)
        and frame.f_globals.get("__name__", "").startswith("peft.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def is_merging() -> bool:
    return _is_called_from(".merge", ".unmerge", "._restore_weights")


def is_copying_to_train() -> bool:
    return _is_called_from("ModulesToSaveWrapper.update")


def modules_of_peft(model: nn.Module) -> list[nn.Module]:
    """The adapters; and the attention under one, since peft replaces its weights at every call."""
    return [
        child
        for parent in model.modules()
        if type(parent).__module__.startswith("peft.")
        for name, child in parent._modules.items()
        if child is not None and (name not in _OF_THE_BASE_MODEL or isinstance(child, nn.MultiheadAttention))
    ]
