"""The full path of `conv`: matmul's arguments, and how the windows slide."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.calls.call import Call
from numgemm.containers.packed import PackedMatrix
from numgemm.core.arrays import Label
from numgemm.core.strides import as_index
from numgemm.lowering import convolution
from numgemm.lowering.windows import SAME, Sliding
from numgemm.ops import matmul

_GREATEST = 2**30  # of any option, so that no coordinate overflows


def _integer(name: str, value: Any, least: int) -> int:
    if type(value) is not int or value < least:
        value = as_index(name, value, least)
    if value > _GREATEST:
        raise ValueError(f"{name} must be at most 2**30, not {value}")
    return value


def _is_sequence(value: Any) -> bool:
    return type(value) is not int and (isinstance(value, Sequence) or bool(np.ndim(value)))


def _integers(name: str, value: Any) -> Any:
    return tuple([_integer(name, x, 1) for x in value]) if _is_sequence(value) else _integer(name, value, 1)


def _pair(value: Any) -> tuple[int, ...]:
    if len(pair := value if _is_sequence(value) else (value, value)) != 2:
        raise ValueError(f"each item of padding must be an integer or a (before, after) pair, not {value!r}")
    return tuple([_integer("padding", x, 0) for x in pair])


def _padding(value: Any) -> Any:
    if not isinstance(value, str):
        return tuple(map(_pair, value)) if _is_sequence(value) else _integer("padding", value, 0)
    if value != SAME:
        raise ValueError(
            f"padding must be 'same', an integer, or an integer or a pair for each axis, not {value!r}"
        )
    return SAME


def options(window: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> Label:
    """As plain values, which a call's key holds."""
    return Label(
        (
            None if window is None else _integers("window", window),
            _integers("stride", stride),
            _padding(padding),
            _integers("dilation", dilation),
            _integer("groups", groups, 1),
        )
    )


def gather(*arguments: Any) -> Call:
    """The arguments of matmul's `gather`, and then the `options`."""
    out, a, b, *rest, sliding = arguments
    # Blocks cannot be cut at the edges of groups.
    is_decoded = Sliding(*sliding).groups > 1 and isinstance(b, PackedMatrix) and bool(b._values.compact)
    call = matmul.gather(out, a, b.unpack() if is_decoded else b, *rest)
    call.repeatable &= not is_decoded
    return call.ask(convolution.lower, call.request._replace(symmetric=False, sliding=Sliding(*sliding)))
