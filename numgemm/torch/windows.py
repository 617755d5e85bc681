"""`conv` on PyTorch's channels-first tensors, and its transpose."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format

from numgemm.api.products import conv
from numgemm.containers.packed import PackedMatrix
from numgemm.core.strides import ceil_div

Sizes = Sequence[int]

_unpacked: weakref.WeakKeyDictionary[PackedMatrix, Any] = weakref.WeakKeyDictionary()


def per_axis(sizes: Sizes | int, axes: int) -> list[int]:
    """PyTorch repeats a single size."""
    each = [sizes] if isinstance(sizes, int) else list(sizes)
    return each * axes if len(each) == 1 else each


def is_channels_last(x: Tensor) -> bool:
    if x.dim() not in (4, 5) or (type(step := x.stride(1)) is int and step > 1 and x.is_contiguous()):
        return False
    return suggest_memory_format(x) is not torch.contiguous_format


def new_result(
    x: Tensor,
    outputs: int,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    channels_last: bool,
) -> Tensor:
    """As in PyTorch, it is channels-last if the input or the filters are."""
    axes = len(window)
    steps = zip(x.shape[2:], window, per_axis(stride, axes), per_axis(dilation, axes), strict=True)
    sizes = [
        (size + padding[2 * axis] + padding[2 * axis + 1] - (taps - 1) * gap - 1) // step + 1
        for axis, (size, taps, step, gap) in enumerate(steps)
    ]
    if any(size < 1 for size in sizes):
        raise ValueError(f"the input, of shape {tuple(x.shape)}, is smaller than the window {tuple(window)}")
    layout = torch.contiguous_format
    if channels_last or is_channels_last(x):
        layout = torch.channels_last if axes == 2 else torch.channels_last_3d
    return torch.empty((x.shape[0], outputs, *sizes), dtype=x.dtype, device=x.device, memory_format=layout)


def filters_of(matrix: PackedMatrix, groups: int) -> Any:
    """`conv` would unpack a grouped `b` at each call. On the CPU, where it never changes, once is enough."""
    if groups == 1 or matrix.device != "cpu":
        return matrix
    if (found := _unpacked.get(matrix)) is None:
        found = _unpacked[matrix] = matrix.unpack()
    return found


def conv_options(
    window: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> dict[str, Any]:
    """The operator's arguments, as the keywords of `conv`."""
    return {
        "window": window,
        "stride": per_axis(stride, len(window)),
        "padding": list(zip(padding[::2], padding[1::2], strict=True)),
        "dilation": per_axis(dilation, len(window)),
        "groups": groups,
    }


def convolve(
    x: Tensor,
    matrix: Any,
    bias: Tensor | None,
    activations: Any,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    channels_last: bool,
) -> Tensor:
    y = new_result(x, matrix.shape[1], window, stride, padding, dilation, channels_last)
    options = conv_options(window, stride, padding, dilation, groups)
    conv(
        x.movedim(1, -1),
        filters_of(matrix, groups),
        bias=bias,
        a_quantize=activations,
        out=y.movedim(1, -1),
        **options,
    )
    return y


def spread(
    y: Tensor,
    rows: Tensor,
    sizes: Sizes,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """The transpose of `convolve` by the filters `rows`, back to an input with those spatial `sizes`.

    An input at `stride * q + r` meets only the taps at `stride * t + r`, in the windows `q - t`. So one
    convolution of stride 1 gives every remainder r as channels of its own, and multiplies no inserted zero.
    """
    axes, outputs = len(window), len(rows)
    stride, gaps = per_axis(stride, axes), per_axis(dilation, axes)
    filters = rows.unflatten(1, (*window, -1))
    for axis, step in enumerate(stride):
        if step > 1:
            filters, gaps[axis] = _with_gaps(filters, 1 + axis, gaps[axis], step), 1
    taps = [size // step for size, step in zip(filters.shape[1:-1], stride, strict=True)]
    pairs = [size for pair in zip(taps, stride, strict=True) for size in pair]
    filters = filters.reshape(groups, outputs // groups, *pairs, -1)
    of_taps, of_remainders = range(2, 2 + 2 * axes, 2), range(3, 2 + 2 * axes, 2)
    filters = filters.flip(*of_taps).permute(*of_taps, 1, 0, -1, *of_remainders).flatten(axes + 1)
    reach = [(count - 1) * gap for count, gap in zip(taps, gaps, strict=True)]
    phases = conv(y.movedim(1, -1), filters, padding=reach, dilation=gaps, groups=groups, out_dtype=y.dtype)
    counts, channels = phases.shape[1:-1], phases.shape[-1] // math.prod(stride)
    order = [place for axis in range(axes) for place in (1 + axis, 2 + axes + axis)]
    lengths = [count * step for count, step in zip(counts, stride, strict=True)]
    x = (
        phases.unflatten(-1, (channels, *stride))
        .permute(0, 1 + axes, *order)
        .reshape(len(y), channels, *lengths)
    )
    # The padding is cut off, and inputs past the last window get zeros.
    edges = [
        (-before, size + before - length)
        for before, size, length in zip(padding[::2], sizes, lengths, strict=True)
    ]
    return nn.functional.pad(x, [side for pair in edges[::-1] for side in pair]).contiguous()


def _with_gaps(filters: Tensor, axis: int, gap: int, multiple: int) -> Tensor:
    """Zeros lie between the taps along that axis, and after them up to a `multiple`."""
    shape, taps = list(filters.shape), filters.shape[axis]
    shape[axis] = ceil_div((taps - 1) * gap + 1, multiple) * multiple
    return filters.new_zeros(shape).index_copy_(
        axis, torch.arange(taps, device=filters.device) * gap, filters
    )
