"""Views, copies and joins."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.capture.dispatch import axis_of, call, sizes_of
from numgemm.capture.functions.shapes import arranged
from numgemm.capture.recorder import Unsupported
from numgemm.capture.symbols import number
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import Reshape, as_type, in_order, resolved, rounded

_ENDLESS = 2**62  # PyTorch writes an open slice's end as the greatest integer.


def cut(x: Any, dim: int, key: Any) -> Any:
    return x[(*[slice(None)] * axis_of(dim, x.ndim), key, ...)]


@rule("alias detach prims::view_of", is_view=True, takes_reshapes=True)
@rule("clone lift_fresh_copy", takes_reshapes=True)
def same(wanted: Wanted, x: Any, **_: Any) -> Any:
    return x


@rule("view.default _unsafe_view squeeze unsqueeze", is_view=True, takes_reshapes=True)
def reshape(wanted: Wanted, x: Any, *_: Any) -> Any:
    source = x.source if type(x) is Reshape else x
    return source if source._shape == sizes_of(wanted.shape) else Reshape(source, wanted.shape)


@rule("expand", is_view=True, takes_reshapes=True)
def expand(wanted: Wanted, x: Any, *_: Any, implicit: bool) -> Any:
    return (
        x if sizes_of(x.shape) == sizes_of(wanted.shape) else call("broadcast_to", resolved(x), wanted.shape)
    )


@rule("prims::broadcast_in_dim", is_view=True)
def broadcast_in_dim(wanted: Wanted, x: Any, shape: Any, dims: Sequence[int]) -> Any:
    spread = arranged(x, [dims.index(axis) if axis in dims else None for axis in range(len(shape))])
    return call("broadcast_to", spread, wanted.shape)


rule("permute", is_view=True)(lambda wanted, x, dims: x.transpose(dims))
rule("t", is_view=True)(lambda wanted, x: x.T)
rule("transpose.int", is_view=True)(lambda wanted, x, first, second: x.swapaxes(first, second))
rule("select.int", is_view=True)(lambda wanted, x, dim, index: cut(x, dim, index))
rule("unbind.int", is_view=True)(lambda wanted, x, dim: [cut(x, dim, i) for i in range(x.shape[dim])])
rule("diagonal.default", is_view=True)(lambda wanted, x, *options: np.diagonal(x, *options))
rule("flip")(lambda wanted, x, dims: np.flip(x, tuple(dims)))


def _span(start: Any, end: Any, step: int = 1) -> slice:
    return slice(start, None if type(end) is int and end >= _ENDLESS else end, step)


@rule("slice.Tensor", is_view=True)
def sliced(wanted: Wanted, x: Any, dim: int, *bounds: Any) -> Any:
    return cut(x, dim, _span(*bounds))


@rule("split.Tensor unsafe_split.Tensor", is_view=True)
def split(wanted: Wanted, x: Any, size: Any, dim: int) -> Any:
    return [cut(x, dim, slice(i * size, (i + 1) * size)) for i in range(max(-(-x.shape[dim] // size), 1))]


@rule("split_with_sizes", is_view=True)
def split_with_sizes(wanted: Wanted, x: Any, sizes: Sequence[Any], dim: int) -> Any:
    return [cut(x, dim, slice(*pair)) for pair in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule("unfold", is_view=True)
def unfold(wanted: Wanted, x: Any, dim: int, size: Any, step: int) -> Any:
    windows = call("stride_tricks.sliding_window_view", x, size, dim)
    return cut(windows, axis_of(dim, x.ndim), slice(None, None, step))


@rule("copy.default")
def copy(wanted: Wanted, target: Any, source: Any, non_blocking: bool) -> Any:
    return call("broadcast_to", converted(wanted, source), wanted.shape)


@rule("_to_copy prims::convert_element_type")
def converted(wanted: Wanted, x: Any, *_: Any, **__: Any) -> Any:
    """Unlike an operator's result, this rounds where it stands."""
    if x._dtype == wanted.dtype:
        return x
    return in_order(lambda _, y: rounded(y, y._dtype).astype(wanted.dtype), [*range(x.ndim)], x)


@rule("cat.default")
def joined(wanted: Wanted, parts: Sequence[Any], dim: int) -> Any:
    """PyTorch skips an empty part with one axis, whatever the others' shapes are."""
    axis = axis_of(dim, rank := len(wanted.shape))

    def join(order: list[int], *given: Any) -> Any:
        return call("concatenate", [as_type(x, wanted.dtype) for x in given], order.index(axis))

    return in_order(join, wanted.order, *[x for x in parts if x.ndim == rank])


@rule("slice_scatter")
def slice_scatter(wanted: Wanted, x: Any, source: Any, dim: int, start: Any, end: Any, step: int) -> Any:
    if step != 1:
        raise Unsupported("it has a step")
    before = cut(x, dim, slice(start or 0))
    return joined(
        wanted, [before, source, cut(x, dim, slice(before.shape[dim] + source.shape[dim], None))], dim
    )


@rule("select_scatter")
def select_scatter(wanted: Wanted, x: Any, source: Any, dim: int, index: Any) -> Any:
    return slice_scatter(wanted, x, np.expand_dims(source, dim), dim, index, None, 1)


def padded(wanted: Wanted, x: Any, widths: Sequence[Any], mode: str, value: Any = 0) -> Any:
    """`widths` has two for each of the last axes, from the last. A negative one cuts."""
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + [*zip(widths[::2], widths[1::2], strict=True)][::-1]
    for axis, (before, after) in enumerate(pairs):
        if before < 0 or after < 0:
            if mode != "constant":
                raise Unsupported("it has a negative width")
            x = cut(x, axis, slice(-before if before < 0 else None, after if after < 0 else None))
            pairs[axis] = 0 if before < 0 else before, 0 if after < 0 else after

    def pad(order: list[int], y: Any) -> Any:
        return call("pad", y, [pairs[axis] for axis in order], mode, constant_values=value)

    return in_order(pad, wanted.order, x)


rule("constant_pad_nd")(lambda wanted, x, widths, value: padded(wanted, x, widths, "constant", value))
rule("reflection_pad1d reflection_pad2d reflection_pad3d")(functools.partial(padded, mode="reflect"))
rule("replication_pad1d replication_pad2d replication_pad3d")(functools.partial(padded, mode="edge"))


@rule("roll")
def roll(wanted: Wanted, x: Any, shifts: Sequence[Any], dims: Sequence[int]) -> Any:
    if not dims:
        return np.roll(x, shifts[0])
    return in_order(
        lambda order, y: np.roll(y, [*shifts], [order.index(i % x.ndim) for i in dims]), wanted.order, x
    )


@rule("repeat")
def repeat(wanted: Wanted, x: Any, counts: Sequence[Any]) -> Any:
    own = [*[None] * (len(counts) - x.ndim), *range(x.ndim)]
    spread = arranged(x, [each for axis in own for each in (None, axis)])
    shape = [size for pair in zip(counts, map(number, spread._shape[1::2]), strict=True) for size in pair]
    return Reshape(call("broadcast_to", spread, shape), wanted.shape)


rule("tril")(lambda wanted, x, diagonal: np.tril(x, diagonal))
rule("triu")(lambda wanted, x, diagonal: np.triu(x, diagonal))
