"""The buffers that no state dict holds, such as BERT's positions, in a model built on the meta device.

Loading leaves them there, and some of PyTorch's operators then give uninitialised memory with no error.
"""

from __future__ import annotations

import collections
import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from numgemm.torch.linear import Linear

Values = dict[str, Tensor]  # by qualified name


def provide_for(model: nn.Module) -> None:
    """A `transformers` model gets its values when it is loaded. Any other refuses to run without them."""
    values: Values = {}
    for path, module in model.named_modules():
        if names := _absent(module):
            computed = _computed(model, path, names)
            values |= {f"{path}.{name}".lstrip("."): x for name, x in computed.items()}
            if len(computed) < len(names):
                module.register_forward_pre_hook(_require_buffers, with_kwargs=True)
    if values:
        model.register_load_state_dict_post_hook(functools.partial(_install, values))


def _absent(module: nn.Module) -> list[str]:
    unsaved = module._non_persistent_buffers_set
    return [name for name, x in module._buffers.items() if name in unsaved and x is not None and x.is_meta]


def _computed(model: nn.Module, path: str, names: list[str]) -> Values:
    """Those that the nearest `transformers` model above fills, as it does for `from_pretrained`."""
    steps = path.split(".")
    above = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
    owner: Any = next((module for module in above if hasattr(module, "all_tied_weights_keys")), None)
    if owner is None:
        return {}
    twin = copy.deepcopy(above[0])  # whose parameters may be initialised too, at no cost
    for name in names:
        old = twin.get_buffer(name)
        twin._buffers[name] = torch.full_like(old, 111, device="cpu")
    unfilled = {name: twin.get_buffer(name).clone() for name in names}
    with torch.device("cpu"):
        owner._init_weights(twin)
    return {name: x for name in names if not torch.equal(x := twin.get_buffer(name), unfilled[name])}


def _install(values: Values, model: nn.Module, report: Any) -> None:
    devices = (module.weight.device for module in model.modules() if isinstance(module, Linear))
    if (device := next((device for device in devices if device.type != "meta"), None)) is None:
        return
    for name, value in values.items():
        path, _, leaf = name.rpartition(".")
        if leaf in _absent(module := model.get_submodule(path)):
            module._buffers[leaf] = value.to(device, module.get_buffer(leaf).dtype, copy=True)
    # PyTorch is looping over the table of hooks, so a new one takes its place.
    hooks = model._load_state_dict_post_hooks.items()
    model._load_state_dict_post_hooks = collections.OrderedDict(
        (key, hook) for key, hook in hooks if getattr(hook, "func", None) is not _install
    )


def _require_buffers(module: nn.Module, args: Any, kwargs: Any) -> None:
    if names := _absent(module):
        tensors = [x for x in (*tree_leaves((args, kwargs)), *module.parameters()) if isinstance(x, Tensor)]
        if not all(x.is_meta for x in tensors):
            raise RuntimeError(
                f"the buffer {names[0]} of a {type(module).__name__} is still on the meta device, since no "
                f"state dict holds it: assign its value, or build only the parameters on that device"
            )


_require_buffers.__module__ = "numgemm.torch"  # as pickles name it
