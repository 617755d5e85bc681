"""conv and indexed_matmul, each as the matmul that it stands for."""

import dataclasses
import itertools
import math

import numpy as np

from tests import specs

from .primitives import _plain, matmul


def _each(option, rank):
    return [option] * rank if np.ndim(option) == 0 else list(option)


def windows(a, window, stride=1, padding=0, dilation=1, fill=0):
    """`(N, *spatial, taps, C)`, copied tap by tap from a padded array."""
    rank = a.ndim - 2
    strides, dilations = _each(stride, rank), _each(dilation, rank)
    spans = [(taps - 1) * d + 1 for taps, d in zip(window, dilations, strict=True)]
    if isinstance(padding, str):
        sizes = zip(a.shape[1:-1], strides, spans, strict=True)
        totals = [max((math.ceil(size / s) - 1) * s + span - size, 0) for size, s, span in sizes]
        pairs = [(total // 2, total - total // 2) for total in totals]
    else:
        pairs = [_each(x, 2) for x in (padding if isinstance(padding, list | tuple) else [padding] * rank)]
    padded = np.empty(
        (len(a), *[n + sum(p) for n, p in zip(a.shape[1:-1], pairs, strict=True)], a.shape[-1]), a.dtype
    )
    padded[...] = np.asarray(fill).astype(a.dtype)
    padded[:, *[slice(p[0], p[0] + n) for n, p in zip(a.shape[1:-1], pairs, strict=True)]] = a
    starts = [
        np.arange(0, n - span + 1, s) for n, span, s in zip(padded.shape[1:-1], spans, strides, strict=True)
    ]
    taps = [
        padded[:, *np.ix_(*[x + t * d for x, t, d in zip(starts, tap, dilations, strict=True)])]
        for tap in itertools.product(*map(range, window))
    ]
    return np.stack(taps, -2)


def _mapped(x, function):
    """Applies `function` to every array of an argument."""
    if isinstance(x, np.ndarray):
        return function(x) if x.ndim else x
    if isinstance(x, specs.Spec):
        return dataclasses.replace(x, **{name: _mapped(value, function) for name, value in vars(x).items()})
    return [_mapped(item, function) for item in x] if isinstance(x, list | tuple) else x


def conv(a, b, *, window=None, stride=1, padding=0, dilation=1, groups=1, **options):
    a, b = _plain(a), _plain(b)
    if isinstance(a, specs.Quantized):
        a, options = a.values, options | {"a_scale": a.scale, "a_zero_point": a.zero_point}
    values, rank = getattr(b, "values", b), a.ndim - 2
    window = values.shape[:-2] if window is None else _each(window, rank)
    zero_point = _plain(options.get("a_zero_point"))
    x = windows(a, window, stride, padding, dilation, 0 if zero_point is None else zero_point)
    *outer, taps, channels = x.shape
    x = np.moveaxis(x.reshape(*outer, taps, groups, channels // groups), -2, 0)
    x = x.reshape(groups, *outer, taps * channels // groups)

    def by_group(y):
        y = y.reshape((1,) * (a.ndim - y.ndim) + y.shape)
        count = 1 if y.shape[-1] == 1 else groups
        return np.moveaxis(y.reshape(*y.shape[:-1], count, y.shape[-1] // count), -2, 0)

    def as_matrix(y):
        return y.reshape(math.prod(y.shape[:-1]), y.shape[-1])

    b = _mapped(b, lambda y: by_group(as_matrix(y)))
    expected = matmul(x, b, **{name: _mapped(value, by_group) for name, value in options.items()})
    return expected.map(lambda y: np.moveaxis(y, 0, -2).reshape(*outer, values.shape[-1]))


def indexed_matmul(a, b, index, *, bias=None, **options):
    a, b, index = _plain(a), _plain(b), np.asarray(_plain(index))
    stack = getattr(b, "values", b)
    index = np.broadcast_to(index, np.broadcast_shapes(getattr(a, "values", a).shape[:-1], index.shape))

    def picked(y):
        return np.broadcast_to(y, (len(stack), *(1, 1, *y.shape)[-2:]))[index]

    def as_rows(y):
        return y[..., None, :]

    if bias is not None:
        options["bias"] = np.broadcast_to(bias, (len(stack), stack.shape[-1]))[index]
    options = {name: _mapped(value, as_rows) for name, value in options.items()}
    return matmul(_mapped(a, as_rows), _mapped(b, picked), **options).map(lambda y: y[..., 0, :])
