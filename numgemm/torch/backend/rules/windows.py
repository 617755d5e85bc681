"""Convolutions and pooling, with the channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.api.products import conv
from numgemm.capture.dispatch import call
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import holding
from numgemm.core.dtypes import FLOATS
from numgemm.torch.backend.rules.products import require_floats
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import as_type, order_among, widened
from numgemm.torch.windows import conv_options, filters_of, per_axis


def channels_last(x: Any, axis: int = 1) -> Any:
    """A copy, unless it has been computed in that order. An input's strides are not known to the trace."""
    moved = np.moveaxis(x, axis, -1)
    order = [*range(x.ndim)]
    if x._storage.node.root.op != "input" and order_among([moved], order) == order:
        return moved
    return holding(current().add("cast", x._dtype, moved._stored), x._dtype)


@rule("convolution")
def convolution(wanted: Wanted, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    *slides, is_transposed, _, groups = options
    require_floats(wanted)
    if is_transposed:
        raise Unsupported("it is transposed")
    stride, padding, dilation = (per_axis(each, x.ndim - 2) for each in slides)
    filters = weight.transpose([*range(2, x.ndim), 1, 0])
    sliding: Any = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return np.moveaxis(conv(channels_last(x), filters, bias=bias, out_dtype=wanted.dtype, **sliding), -1, 1)


@rule("numgemm::conv", matrix=lambda matrix, arguments: filters_of(matrix, arguments[-2]))
def packed_convolution(
    wanted: Wanted, x: Any, matrix: Any, bias: Any, activations: Any, *sliding: Any
) -> Any:
    options: Any = conv_options(*sliding[:-1]) | {"a_quantize": activations, "out_dtype": wanted.dtype}
    return np.moveaxis(conv(channels_last(x), matrix, bias=bias, **options), -1, 1)


def _windows(wanted: Wanted, x: Any, fill: float, *options: Sequence[Any]) -> Any:
    """With the shape `(..., *spatial, C, *window)`. `options` are the window, step, padding and dilation."""
    if wanted.dtype not in FLOATS:
        raise Unsupported("it pools integers")
    window, steps, padding, dilation = options
    rank = len(window)
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    widths, cuts = [], []
    for size, count, span, step, before in zip(
        x.shape[-rank:], wanted.shape[-rank:], spans, steps, padding, strict=True
    ):
        after = (count - 1) * step + span - size - before  # which `ceil_mode` may put beyond the padding
        widths.append((before, before if after <= before else after))
        cuts.append(slice(None, (count - 1) * step + 1, step))
    image = widened(np.moveaxis(x, -rank - 1, -1), wanted.dtype)
    image = call("pad", image, [*[(0, 0)] * (x.ndim - rank - 1), *widths, (0, 0)], constant_values=fill)
    found = call("stride_tricks.sliding_window_view", image, spans, [*range(-rank - 1, -1)])
    return found[(..., *cuts, slice(None), *[slice(None, None, gap) for gap in dilation])]


def _max_pool(
    rank: int, wanted: Wanted, x: Any, window: Any, steps: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    options = (per_axis(each, rank) for each in (window, steps or window, padding, dilation))
    peaks = _windows(wanted, x, -math.inf, *options).max(tuple(range(-rank, 0)))
    return (np.moveaxis(as_type(peaks, wanted.dtype), -1, -rank - 1),)


def _average_pool(
    rank: int, wanted: Wanted, x: Any, window: Any, steps: Any, padding: Any, *options: Any
) -> Any:
    ceil_mode, counts_padding, divisor = options
    window, steps, padding = (per_axis(each, rank) for each in (window, steps or window, padding))
    sums = _windows(wanted, x, 0, window, steps, padding, (1,) * rank).sum(tuple(range(-rank, 0)))
    if divisor is None and not ceil_mode and (counts_padding or not any(padding)):
        divisor = math.prod(window)
    elif divisor is None:
        divisor = 1
        for axis in range(-rank, 0):
            starts, edge = (
                call("arange", wanted.shape[axis]) * steps[axis] - padding[axis],
                padding[axis] * counts_padding,
            )
            lengths = np.minimum(starts + window[axis], x.shape[axis] + edge) - np.maximum(starts, -edge)
            divisor = divisor * widened(lengths, wanted.dtype)[(slice(None), *[None] * -axis)]
    return np.moveaxis(as_type(sums / divisor, wanted.dtype), -1, -rank - 1)


def _adaptive_pool(rank: int, wanted: Wanted, x: Any, counts: Sequence[Any]) -> Any:
    if any(size % count for size, count in zip(x.shape[-rank:], wanted.shape[-rank:], strict=True)):
        raise Unsupported("its windows have several sizes")
    window = [int(size // count) for size, count in zip(x.shape[-rank:], wanted.shape[-rank:], strict=True)]
    return _average_pool(rank, wanted, x, window, window, [0], False, True, None)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_pool, _rank))
