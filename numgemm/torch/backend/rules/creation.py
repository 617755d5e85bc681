"""New tensors: fills and ranges."""

from __future__ import annotations

from typing import Any

from numgemm.capture.dispatch import call
from numgemm.capture.recorder import Unsupported
from numgemm.core.dtypes import FLOAT64, FLOATS
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import as_type, rounded


def filled(wanted: Wanted, value: Any, pin_memory: bool | None = None, **_: Any) -> Any:
    if pin_memory:
        raise Unsupported("it pins memory")
    return call("broadcast_to", rounded(value, wanted.dtype), wanted.shape)


@rule("zeros.default zeros_like new_zeros empty.memory_format empty_like new_empty zero.default")
def zeros(wanted: Wanted, *_: Any, **options: Any) -> Any:
    return filled(wanted, 0, **options)


@rule("ones.default ones_like new_ones")
def ones(wanted: Wanted, *_: Any, **options: Any) -> Any:
    return filled(wanted, 1, **options)


@rule("full.default full_like new_full scalar_tensor fill.Scalar fill.Tensor")
def full(wanted: Wanted, *given: Any, **options: Any) -> Any:
    return filled(wanted, given[-1], **options)


@rule("arange")
def arange(wanted: Wanted, *bounds: Any, pin_memory: bool | None, **_: Any) -> Any:
    start, _end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return iota(wanted, start=start, step=step, pin_memory=pin_memory)


@rule("prims::iota")
def iota(wanted: Wanted, *_: Any, start: Any, step: Any, pin_memory: bool | None = None, **__: Any) -> Any:
    """As in PyTorch, a range of floats is worked out in float64."""
    is_whole = isinstance(start, int) and isinstance(step, int)
    if pin_memory or not (is_whole or wanted.dtype in FLOATS):
        raise Unsupported("it pins memory, or counts integers by floats")
    places = call("arange", wanted.shape[0])
    places = places if is_whole else as_type(places, FLOAT64)
    places = places if type(step) is int and step == 1 else places * step
    return rounded(places if type(start) is int and start == 0 else places + start, wanted.dtype)
