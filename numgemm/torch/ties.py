"""What tells a layer that the parameter which it is tied to has changed."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from numgemm.torch.arrangement import Arrangement

_NEW_PARAMETER = nn.Parameter.__new__.__code__


class Tie(NamedTuple):
    """A parameter that a matrix is a copy of. The tie does not keep it alive."""

    table: weakref.ref[nn.Parameter]
    arrangement: Arrangement
    version: int | None  # when it was copied


class TiedParameter(nn.Parameter):
    """Its version counts the writes through `.data` too. It is pickled as a plain parameter."""

    def detach(self) -> Tensor:
        """`nn.Parameter(x)` demands that this keep a subclass's type. Other callers want a plain tensor."""
        plain = Tensor.detach(self)
        if torch.compiler.is_dynamo_compiling() or sys._getframe(1).f_code is not _NEW_PARAMETER:
            return plain
        return plain.as_subclass(TiedParameter)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        old = self.detach()
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        # `Module.to` assigns a cast or a moved copy, which must leave quantised values as they are.
        if not old.is_meta and not old.to(value).equal(value):
            torch.autograd.graph.increment_version(self)


def _count_fused_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser, which is the default of `transformers`, leaves versions as they were."""
    for group in optimizer.param_groups:
        for x in group["params"] if group.get("fused") else ():
            if type(x) is TiedParameter and x.grad is not None:
                torch.autograd.graph.increment_version(x)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_fused_step)


def tie(table: nn.Parameter, arrangement: Arrangement) -> Tie:
    _watch_optimizers()
    if type(table) is nn.Parameter:
        table.__class__ = TiedParameter
    return Tie(weakref.ref(table), arrangement, version_of(table))


def version_of(tensor: Tensor) -> int | None:
    """A tensor from inference mode does not count its changes."""
    return None if tensor.is_inference() else tensor._version
