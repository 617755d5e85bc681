"""The source of a convolution: each row of `a` is a window, and K runs over its taps."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import INT32, INT64, UINT32, DType, raw_type
from numgemm.core.problems import A, Convolution, Product
from numgemm.core.sizes import greatest
from numgemm.gpu.common.arguments import divide
from numgemm.gpu.common.gathering import MOST_FOR_TILES, Gathered, Gathering, Row, Tap
from numgemm.gpu.common.runs import load_element
from numgemm.lowering.windows import meets_padding

NARROW = 8  # outputs of a group, which would leave most of any tile empty

_SLIDES, _SPACE = 5, 3


class _Head(NamedTuple):
    grain: Any
    corner: Any  # from the array's first element to the first window's
    top_bits: Any  # of the margins' fields
    low_bits: Any  # all their others
    channels: Any
    per_channel: Any
    channel_stride: Any


class _Axis(NamedTuple):
    """A slide. A `per_` word is the reciprocal of a divisor."""

    windows: Any
    per_window: Any
    window_stride: Any
    taps: Any
    per_tap: Any
    tap_stride: Any
    dilation: Any
    per_dilation: Any
    step: Any
    before: Any
    size: Any
    unit: Any  # of its field in the margins


def _reciprocal(divisor: int) -> int:
    return (2**32 - 1) // greatest(divisor, 1)


def _divide(x: Value, divisor: Value, reciprocal: Value) -> tuple[Value, Value]:
    """The quotient and the remainder. In 32 bits, the reciprocal's quotient is at most 1 too small."""
    if x.dtype == INT64:
        return divide(x, divisor)
    quotient = cast(_wide(x) * _wide(reciprocal) >> 32, x.dtype)
    rest = x - quotient * divisor
    return quotient + cast(rest >= divisor, x.dtype), select(rest >= divisor, rest - divisor, rest)


def _wide(x: Value) -> Value:
    """`x` as an int64. It must not be negative."""
    return x if x.dtype == INT64 else cast(x.view(UINT32), INT64)


class Windows(Gathered):
    words = len(_Head._fields) + _SLIDES * len(_Axis._fields)

    def _geometry(self, dtype: DType) -> tuple[_Head, list[_Axis]]:
        """The block's head and axes, with the last axis first."""
        words, head, each = (
            [self.own(i, dtype) for i in range(self.words)],
            len(_Head._fields),
            len(_Axis._fields),
        )
        return _Head(*words[:head]), [_Axis(*words[at : at + each]) for at in range(head, self.words, each)]

    def row(self, matrix: Value, line: Value) -> Row:
        return self.window(self.locate(matrix, [A])[0][A] + _wide(line), line.dtype)

    def window(self, place: Value, dtype: DType = INT32) -> Row:
        """The one that `a`'s strides lead to, which count windows."""
        (head, axes), (wide_head, wide_axes) = self._geometry(dtype), self._geometry(INT64)
        rest = cast(place - self.address(A), dtype)
        address, after, before = self.address(A) + wide_head.corner, head.top_bits, head.low_bits

        def taps_within(distance: Value, x: _Axis) -> Value:
            taps, _ = _divide(maximum(distance, 0) + (x.dilation - 1), x.dilation, x.per_dilation)
            return minimum(taps, x.taps) * x.unit

        for index, (x, wide) in enumerate(zip(axes, wide_axes, strict=True)):
            rest, window = _divide(rest, x.windows, x.per_window)
            address += _wide(window) * wide.window_stride
            if index < _SPACE:
                first = window * x.step - x.before
                after, before = after - taps_within(x.size - first, x), before + taps_within(-first, x)
        return Row(address, after, before)

    def tap(self, k: Value, end: Value) -> Tap:
        (head, axes), (wide_head, wide_axes) = self._geometry(k.dtype), self._geometry(INT64)
        rest, channel = _divide(k, head.channels, head.per_channel)
        offset, fields = _wide(channel) * wide_head.channel_stride, constant(0, k.dtype)
        for index, (x, wide) in enumerate(zip(axes[:_SPACE], wide_axes, strict=False)):
            rest, tap = _divide(rest, x.taps, x.per_tap) if index < _SPACE - 1 else (rest, rest)
            offset, fields = offset + _wide(tap) * wide.tap_stride, fields + tap * x.unit
        return Tap(offset, fields, head.top_bits, k < end)


class FilledWindows(Windows):
    is_filled = True

    def fill(self, matrix: Value, dtype: DType) -> Value:
        return load_element(self.locate(matrix, [self.last_slot])[0][self.last_slot], raw_type(dtype))


def _with_long_runs(problem: Convolution) -> Convolution:
    """Taps that touch in memory and meet no padding count as channels, as in an image's patches."""
    *others, last = problem.slides
    channels, apart = problem.channels, last.dilation * last.stride
    stride = apart if channels == 1 else problem.channel_stride
    if apart != channels * stride or meets_padding(last):
        return problem
    slides = (*others, last._replace(taps=1))
    return problem._replace(slides=slides, channels=channels * last.taps, channel_stride=stride)


def is_small(problem: Convolution) -> bool:
    """Whether int32 holds its counts and coordinates. Each axis's margins take under four times its taps."""
    slides = problem.slides
    counts = math.prod(x.windows for x in slides), problem.product.k * 4**_SPACE
    reaches = ((x.windows - 1) * x.step + x.taps * x.dilation + x.size + x.before for x in slides)
    return functools.reduce(greatest, [*counts, *reaches]) < MOST_FOR_TILES


def gathering(problem: Convolution) -> Gathering:
    product, slides, channels, channel_stride, is_filled = _with_long_runs(problem)
    size, axes, unit, top_bits, low_bits = product.dtypes[A].itemsize, list[_Axis](), 1, 0, 0
    for x in reversed(slides):
        windows = x.windows, _reciprocal(x.windows), x.step * x.stride * (x.windows > 1)
        taps = x.taps, _reciprocal(x.taps), x.dilation * x.stride * (x.taps > 1)
        dilation = x.dilation, _reciprocal(x.dilation)
        axes.append(_Axis(*windows, *taps, *dilation, x.step, x.before, x.size, unit))
        if len(axes) <= _SPACE:
            top = unit << (x.taps - 1).bit_length()
            unit, top_bits, low_bits = 2 * top, top_bits + top, low_bits + top - unit
    corner = -sum(x.before * x.stride for x in slides)
    moves = [x.window_stride | x.tap_stride for x in axes]
    grain = functools.reduce(operator.or_, moves, corner | channels * size) if channel_stride == size else 1
    head = _Head(grain, corner, top_bits, low_bits, channels, _reciprocal(channels), channel_stride)
    return Gathering(
        FilledWindows if is_filled else Windows,
        [word for part in (head, *axes) for word in part],
        is_along_k=abs(channel_stride) <= abs(slides[-1].stride) or not slides[-1].stride,
        suits_tiles=is_small(problem) and (slides[0].windows == 1 or product.n > NARROW),
        origin=problem,
    )


def as_product(problem: Convolution) -> Product:
    return problem.product._replace(gathering=gathering(problem))
