"""The buffers that no state dict holds, such as BERT's positions, in a model built on the meta device.

Loading leaves them there, and some of PyTorch's operators then give uninitialised memory with no error.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def guard(model: nn.Module) -> None:
    """Each module that has such a buffer refuses to run without its value."""
    for module in model.modules():
        if _absent(module):
            module.register_forward_pre_hook(_require_buffers, with_kwargs=True)


def _absent(module: nn.Module) -> list[str]:
    unsaved = module._non_persistent_buffers_set
    return [name for name, x in module._buffers.items() if name in unsaved and x is not None and x.is_meta]


def _require_buffers(module: nn.Module, args: Any, kwargs: Any) -> None:
    if names := _absent(module):
        tensors = [x for x in (*tree_leaves((args, kwargs)), *module.parameters()) if isinstance(x, Tensor)]
        if not all(x.is_meta for x in tensors):
            raise RuntimeError(
                f"the buffer {names[0]} of a {type(module).__name__} is still on the meta device, since no "
                f"state dict holds it: assign its value, or load a model of transformers with "
                f"from_pretrained, after importing numgemm.transformers"
            )


_require_buffers.__module__ = "numgemm.torch"  # as pickles name it
