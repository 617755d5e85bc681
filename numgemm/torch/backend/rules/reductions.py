"""Reductions, softmax and the norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgemm.api.normalise import layer_norm, rms_norm, softmax
from numgemm.capture.dispatch import axes_of, axis_of, call
from numgemm.capture.functions.shapes import arranged
from numgemm.capture.recorder import Unsupported
from numgemm.core.dtypes import FLOAT32, FLOAT64
from numgemm.torch.backend.rules.elementwise import pointwise, step
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import Reshape, as_type, in_order, resolved, rounded, widened

_LONGEST_RANKED = 256


def along(function: Callable[..., Any], x: Any, dims: Any, *others: Any) -> Any:
    """`function(x, axes, *others)` keeps the axes. No `dims` stand for all."""
    axes = axes_of(None if dims is None or dims == [] else dims, x.ndim)

    def apply(order: list[int], y: Any, *rest: Any) -> Any:
        return function(y, tuple([order.index(axis) for axis in axes]), *rest)

    return in_order(apply, [*range(x.ndim)], x, *others)


def _reduced(function: Any, wanted: Wanted, x: Any, dims: Any = None, keepdim: bool = False, **_: Any) -> Any:
    found = along(lambda y, axes: function(widened(y, wanted.dtype), axes, keepdims=True), x, dims)
    return Reshape(as_type(found, wanted.dtype), wanted.shape)


def _in_type(function: Any, wanted: Wanted, x: Any, *options: Any, dtype: Any = None) -> Any:
    return _reduced(function, wanted, x if dtype is None else rounded(x, wanted.dtype), *options)


for _names, _function in {
    "sum.default sum.dim_IntList": np.sum,
    "mean.default mean.dim": np.mean,
    "prod.default prod.dim_int": np.prod,
    "amax max.default": np.max,
    "amin min.default": np.min,
    "any.default any.dim": np.any,
    "all.default all.dim": np.all,
}.items():
    rule(_names)(functools.partial(_in_type, _function))


def _place_of(function: Any, wanted: Wanted, x: Any, dim: int | None, keepdim: bool) -> Any:
    if dim is None:
        return Reshape(function(rounded(x, x._dtype)), wanted.shape)
    found = along(lambda y, axes: function(rounded(y, y._dtype), axes[0], keepdims=True), x, dim)
    return Reshape(found, wanted.shape)


def _extreme(function: Any, place: Any, wanted: Wanted, x: Any, *options: Any) -> Any:
    return _reduced(function, wanted, x, *options), _place_of(place, wanted, x, *options)


rule("argmax")(functools.partial(_place_of, np.argmax))
rule("argmin")(functools.partial(_place_of, np.argmin))
rule("max.dim")(functools.partial(_extreme, np.max, np.argmax))
rule("min.dim")(functools.partial(_extreme, np.min, np.argmin))


@rule("topk")
def top_k(wanted: Wanted, x: Any, k: Any, dim: int, is_largest: bool, is_sorted: bool) -> Any:
    """Each element's rank is the count of those that beat it. That suits a router, whose rows are short."""
    rows = np.moveaxis(rounded(x, x._dtype), dim, -1)
    if rows.shape[-1] > _LONGEST_RANKED:
        raise Unsupported("its rows are long")
    places = call("arange", rows.shape[-1])
    low, high = (rows[..., None], rows[..., None, :])[:: 1 if is_largest else -1]
    is_level = (low == high) | (low != low) & (high != high)
    beats = (high > low) | (high != high) & (low == low) | is_level & (places < places[:, None])
    ranks = beats.sum(-1)[..., None, :]
    chosen = np.where(ranks == call("arange", k)[:, None], places, 0).sum(-1)
    return np.moveaxis(np.take_along_axis(rows, chosen, -1), -1, dim), np.moveaxis(chosen, -1, dim)


@rule("var.correction")
def variance(wanted: Wanted, x: Any, dims: Any, *, correction: Any, keepdim: bool) -> Any:
    return _reduced(functools.partial(np.var, ddof=1 if correction is None else correction), wanted, x, dims)


@rule("var_mean.correction")
def variance_and_mean(wanted: Wanted, x: Any, dims: Any, **options: Any) -> Any:
    return variance(wanted, x, dims, **options), _reduced(np.mean, wanted, x, dims)


@rule("cumsum.default")
def cumsum(wanted: Wanted, x: Any, dim: int, *, dtype: Any) -> Any:
    """On the CPU, PyTorch adds float32 up in float64."""
    wide = FLOAT64 if wanted.dtype == FLOAT32 and wanted.conditions is None else wanted.dtype
    return np.cumsum(widened(rounded(x, wanted.dtype), wide), dim)


@rule("_softmax")
def plain_softmax(wanted: Wanted, x: Any, dim: int, half_to_float: bool) -> Any:
    return along(
        lambda y, axes: as_type(call("special.softmax", widened(y, wanted.dtype), axes), wanted.dtype), x, dim
    )


@rule("_log_softmax")
def log_softmax(wanted: Wanted, x: Any, dim: int, half_to_float: bool) -> Any:
    def shifted(y: Any, axes: tuple[int, ...]) -> Any:
        y = (wide := widened(y, wanted.dtype)) - wide.max(axes, keepdims=True)
        return as_type(y - np.log(np.exp(y).sum(axes, keepdims=True)), wanted.dtype)

    return along(shifted, x, dim)


@rule("_safe_softmax")
def safe_softmax(wanted: Wanted, x: Any, dim: int, dtype: Any) -> Any:
    """A row that is all -inf gives zeros."""
    return softmax(as_type(x, wanted.dtype), -1 if axis_of(dim, x.ndim) == x.ndim - 1 else dim)


def _standardised(x: Any, axes: tuple[int, ...], eps: Any) -> Any:
    deviation = x - x.mean(axes, keepdims=True)
    return deviation * (1 / np.sqrt((deviation * deviation).mean(axes, keepdims=True) + eps))


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    if weight is not None and bias is not None:
        return step("multiply_add", x, weight, bias)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@rule("native_layer_norm")
def native_layer_norm(wanted: Wanted, x: Any, shape: Sequence[Any], weight: Any, bias: Any, eps: Any) -> Any:
    if len(shape) == 1:
        return (layer_norm(x, weight, bias, eps=eps),)
    found = along(
        lambda y, axes: _standardised(widened(y, wanted.dtype), axes, eps), x, [*range(-len(shape), 0)]
    )
    return (pointwise(wanted, _affine, found, weight, bias),)


@rule("_fused_rms_norm")
def fused_rms_norm(wanted: Wanted, x: Any, shape: Sequence[Any], weight: Any, eps: Any) -> Any:
    if len(shape) != 1 or eps is None:
        raise Unsupported("it has several axes, or no eps")
    return (rms_norm(x, weight, eps=eps),)


def _by_channel(x: Any, rank: int) -> Any:
    return None if x is None else arranged(x, [0, *[None] * (rank - 2)])


@rule("native_group_norm")
def group_norm(wanted: Wanted, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """Each channel is summed first, so that no reshape stands between the image and its sums."""
    *_, groups, eps = options
    (count, channels, *space), spread = x.shape, [0, 1, *[None] * (x.ndim - 2)]

    def mean(y: Any) -> Any:
        sums = along(lambda z, axes: z.sum(axes, keepdims=True), y, [*range(2, x.ndim)]) if space else y
        by_group = resolved(Reshape(sums, (count, groups, channels // groups))).sum(2, keepdims=True)
        by_group = by_group / (channels // groups * math.prod(space))
        return arranged(
            call("broadcast_to", by_group, (count, groups, channels // groups)).reshape(count, channels),
            spread,
        )

    wide = wanted._replace(dtype=widened(x, wanted.dtype)._dtype)
    centre = mean(pointwise(wide, lambda y: y, x))
    factor = 1 / np.sqrt(mean(pointwise(wide, lambda y, m: (y - m) * (y - m), x, centre)) + eps)
    terms = centre, factor, _by_channel(weight, x.ndim), _by_channel(bias, x.ndim)
    return (pointwise(wanted, lambda y, m, f, *rest: _affine((y - m) * f, *rest), x, *terms),)


@rule("_native_batch_norm_legit_no_training")
def batch_norm(wanted: Wanted, x: Any, *options: Any) -> Any:
    """Only a product and a sum are left for each element."""
    (weight, bias, mean, variance), eps = (widened(y, wanted.dtype) for y in options[:4]), options[-1]
    scale = _affine(1 / np.sqrt(variance + eps), weight, None)
    shift = _affine(-mean, scale, bias)
    return (pointwise(wanted, _affine, x, _by_channel(scale, x.ndim), _by_channel(shift, x.ndim)),)
