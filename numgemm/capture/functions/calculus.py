"""Sums of shifted slices: differences, gradients, the trapezoid rule and convolution."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from numgemm.capture.dispatch import as_any, axes_of, axis_of, call, implements
from numgemm.capture.functions.numerics import inexact, result_type, weak_or_array
from numgemm.core.dtypes import BOOL


def _cut(x: Any, axis: int, start: Any, stop: Any) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def _along(line: Any, axis: int, rank: int) -> Any:
    return line[(slice(None), *[None] * (rank - axis - 1))]


@implements("diff")
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    if (order := operator.index(n)) == 0:
        return a
    if order < 0 or not (x := as_any(a)).ndim:
        raise ValueError("diff needs an order that is not negative, and at least one dimension")
    own = axis_of(axis, x.ndim)
    if prepend is not None or append is not None:
        edge = (*x.shape[:own], 1, *x.shape[own + 1 :])
        parts = [as_any(y) for y in (prepend, x, append) if y is not None]
        x = np.concatenate([y if y.ndim else np.broadcast_to(y, edge) for y in parts], own)
    for _ in range(order):
        x = (np.not_equal if x._dtype == BOOL else np.subtract)(_cut(x, own, 1, None), _cut(x, own, None, -1))
    return x


def _slopes(f: Any, axis: int, spacing: Any, edge_order: int) -> Any:
    """`spacing` is a scalar, or the coordinates."""
    if f.shape[axis] <= edge_order:
        raise ValueError(f"a gradient needs at least {edge_order + 1} elements along its axis")
    is_even = not getattr(spacing, "ndim", 0)
    if not is_even and spacing.shape != (f.shape[axis],):
        raise ValueError("distances must be scalars, or have one element for each along their axis")
    gaps = spacing if is_even else _along(diff(inexact(spacing)), axis, f.ndim)

    def gap(start: Any, stop: Any) -> Any:
        return gaps if is_even else _cut(gaps, 0, start, stop)

    def weighted(places: Any, *weights: Any) -> Any:
        first, second, third = (weight * _cut(f, axis, *x) for weight, x in zip(weights, places, strict=True))
        return first + second + third

    inner = (_cut(f, axis, 2, None) - _cut(f, axis, None, -2)) / (2.0 * gap(0, 1))
    if not is_even:
        g, h = gap(None, -1), gap(1, None)
        places = (None, -2), (1, -1), (2, None)
        uneven = weighted(places, -h / (g * (g + h)), (h - g) / (g * h), g / (h * (g + h)))
        inner = np.where((g == h).all(), inner, uneven)  # Even gaps leave the middle out, even if it is NaN.
    if edge_order == 1:
        first = (_cut(f, axis, 1, 2) - _cut(f, axis, 0, 1)) / gap(0, 1)
        last = (_cut(f, axis, -1, None) - _cut(f, axis, -2, -1)) / gap(-1, None)
    else:
        first, last = (
            weighted(
                ends, -sign * (2 * g + h) / (g * (g + h)), sign * (g + h) / (g * h), -sign * g / (h * (g + h))
            )
            for sign, g, h, ends in (
                (1, gap(0, 1), gap(1, 2), ((0, 1), (1, 2), (2, 3))),
                (-1, gap(-1, None), gap(-2, -1), ((-1, None), (-2, -1), (-3, -2))),
            )
        )
    return np.concatenate([x.astype(f.dtype) for x in (first, inner, last)], axis)


@implements("gradient")
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    axes = axes_of(axis, (x := inexact(f)).ndim)
    spacings = [*map(weak_or_array, varargs or [1.0])]
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient takes one distance, or one for each of {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError("edge_order must be 1 or 2")
    found = [_slopes(x, *each, int(edge_order)) for each in zip(axes, spacings, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


@implements("trapezoid", "trapz")
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    own = axis_of(axis, (values := as_any(y)).ndim)
    if x is not None:
        dx = _along(diff(x), own, values.ndim) if as_any(x).ndim == 1 else diff(x, axis=axis)
    return (dx * (_cut(values, own, 1, None) + _cut(values, own, None, -1)) / 2.0).sum(axis)


def _slid(long: Any, short: Any, mode: Any, leans_right: bool = False) -> Any:
    """The sums of products of each window with the shorter line."""
    reach = short.shape[0] - 1
    before = (reach + (not leans_right)) // 2
    widths = {"valid": (0, 0), "full": (reach, reach), "same": (before, reach - before)}
    if mode not in widths:
        raise ValueError(f"mode must be 'valid', 'same' or 'full', not {mode!r}")
    dtype = result_type(long, short)
    if mode == "valid":
        return (sliding_window_view(long, reach + 1) * short).sum(1).astype(dtype)
    terms = sliding_window_view(np.pad(long, widths[mode]), reach + 1) * short
    # The padding must add nothing, even beside an infinity or a NaN.
    is_inside = sliding_window_view(np.pad(call("ones", long.shape, BOOL), widths[mode]), reach + 1)
    return terms.sum(1, where=is_inside).astype(dtype)


def _lines(*given: Any) -> list[Any]:
    lines = [np.atleast_1d(as_any(x)) for x in given]
    if any(x.ndim != 1 or x.shape[0] == 0 for x in lines):
        raise ValueError("convolve and correlate take arrays of one dimension, which are not empty")
    return lines


@implements("convolve")
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    x, y = _lines(a, v)
    return _slid(x, y[::-1], mode) if x.shape[0] >= y.shape[0] else _slid(y, x[::-1], mode)


@implements("correlate")
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    x, y = _lines(a, v)
    if x.shape[0] >= y.shape[0]:
        return _slid(x, y.conj(), mode)
    return _slid(y.conj()[::-1], x[::-1], mode, leans_right=True)
