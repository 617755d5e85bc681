"""Masks, and writes through index arrays, as choices among whole arrays.

`x[mask]` keeps all of `x`. Arithmetic goes on for every element, and a reduction or a write applies the mask.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture import host
from numgemm.capture.compounds import Complex, Selected
from numgemm.capture.dispatch import ON_SELECTED, SELECTED, NotPlain, as_any, axes_of, call, implements
from numgemm.capture.functions.elementwise import call_ufunc
from numgemm.capture.functions.indexing import require_match
from numgemm.capture.leaves import Numbers
from numgemm.capture.recipes import items_in, mapped
from numgemm.capture.recorder import current
from numgemm.capture.symbols import Block, Number, holding, weakly
from numgemm.core.dtypes import BOOL, INT64
from numgemm.graph.nodes import Node

Form = Callable[..., Any]


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or type(item) in (slice, int, Number)


def _split(x: Any, key: Any) -> tuple[Any, Any] | None:
    """For a key that is a mask and then basic indices: that mask, and the view that it applies to."""
    mask, *rest = key if type(key) is tuple and key else (key,)
    if type(mask) is not Block or mask._dtype != BOOL or not mask._shape or not all(map(_is_basic, rest)):
        return None
    view = call("getitem", x, (*[slice(None)] * mask.ndim, *rest))
    for size, full in zip(mask._shape, view._shape, strict=False):
        current().check(require_match, size, full)
    return mask, view


def _frozen(mask: Any) -> Node:
    """Masks with equal nodes have equal values."""
    return current().snapshot(mask._node)


def _spread(mask: Node, x: Any) -> Any:
    return holding(mask, BOOL)[(..., *[None] * (x.ndim - len(mask.shape)))]


def getitem(x: Any, key: Any) -> Any:
    if type(x) is Selected:
        first, *rest = key if type(key) is tuple and key else (key,)
        if type(first) is not slice or first != slice(None) or not all(map(_is_basic, rest)):
            raise NotPlain(SELECTED)
        return Selected(x._values[(*[first] * len(x._mask.shape), *rest)], x._mask)
    if (found := _split(x, key)) is None or host.recipe_of(None, found[:1]):
        return call("getitem", x, key)
    return Selected(found[1].copy(), _frozen(found[0]))


def setitem(x: Any, key: Any, value: Any) -> None:
    if type(key) is tuple and len(key) == 2 and x.ndim == 2 and _counts(key[0]) and not _is_basic(key[1]):
        return _set_one_in_each_row(x, *key, value)
    if type(x) is Selected or (found := _split(x, key)) is None or not call("ndim", value):
        return call("setitem", x, key, value)
    mask, view = found
    others = view.ndim - mask.ndim
    if type(value) is Selected:
        if value._mask is not _frozen(mask) or value.ndim != others + 1:
            raise NotPlain(SELECTED)
        value = value._values
    elif (value := call("asarray", value, view.dtype)).ndim == others + 1 and host.recipe_of(None, (mask,)):
        places, count = host.derive(_places_among_true, mask)
        if value.shape[0] != count and value.shape[0] != 1:
            raise ValueError(f"{value.shape[0]} values cannot be assigned to the {count} that a mask selects")
        value = value[places] if value.shape[0] > 1 else value[0] if count else view
    elif value.ndim > others:
        return call("setitem", x, key, value)
    view[...] = np.where(_spread(_frozen(mask), view), value.astype(view.dtype), view)


def _places_among_true(mask: Any) -> tuple[Any, int]:
    return np.maximum(mask.cumsum().reshape(mask.shape) - 1, 0), int(mask.sum())


def _counts(index: Any) -> bool:
    """Whether it is `arange(n)`."""
    if type(index) is range:
        return index == range(len(index))
    if type(index) is not Block or index._dtype != INT64 or index.ndim != 1:
        return False
    is_known = host.recipe_of(None, (index,)) is not None
    return index._node.op == "iota" or (is_known and host.derive(_is_arange, index))


def _is_arange(x: Any) -> bool:
    return np.array_equal(x, np.arange(len(x)))


def _set_one_in_each_row(x: Any, rows: Any, columns: Any, value: Any) -> None:
    count, chosen = len(rows) if type(rows) is range else rows.shape[0], as_any(columns)
    if chosen._dtype.kind not in "iu" or chosen.ndim > 1 or (count == 1 and chosen.size != 1):
        return call("setitem", x, (rows, columns), value)
    if count > x.shape[0]:
        raise IndexError(f"index {x.shape[0]} is out of bounds for an axis of size {x.shape[0]}")
    if chosen.shape not in ((count,), (1,), ()):
        raise IndexError(f"shape mismatch among the indexing arrays: ({count},) and {chosen.shape}")
    # The look-up checks the range. They count from 1, since a GPU reads 0 for one that is outside it.
    places = call("arange", 1, x.shape[1] + 1)
    hits = places[chosen][..., None] == places
    view, values = x[:count], np.broadcast_to(call("asarray", value, x.dtype), count)
    view[...] = np.where(hits, values[:, None], view)


def shape_of(x: Selected) -> tuple[Any, ...]:
    return weakly(holding(x._mask, BOOL).sum(), int), *x._values.shape[len(x._mask.shape) :]


implements("shape", table=ON_SELECTED)(lambda form, a: a.shape)
implements("ndim", table=ON_SELECTED)(lambda form, a: a.ndim)
implements("size", table=ON_SELECTED)(lambda form, a: math.prod(a.shape))


@implements(*"where clip astype copy round around nan_to_num isclose sinc".split(), table=ON_SELECTED)
@implements(*"real imag conj conjugate angle".split(), table=ON_SELECTED)
def _for_each(form: Form, /, *arguments: Any, **keywords: Any) -> Any:
    """Other arrays may have only the axes that follow the mask's."""
    items = items_in((arguments, keywords))
    first, *others = selections = [x for x in items if type(x) is Selected]
    arrays = [x for x in items if type(x) in (Block, Complex, Numbers, np.ndarray)]
    if (
        any(x._mask is not first._mask or x.ndim != first.ndim for x in others)
        or any(np.ndim(x) >= first.ndim for x in arrays)
        or any(isinstance(x, list | tuple) for x in arguments)
        or any(type(x) is not Selected for x in items_in(keywords.get("out")) if x is not None)
    ):
        raise NotPlain(SELECTED)
    unwrapped = mapped(lambda x: x._values if type(x) is Selected else x, (arguments, keywords))

    def wrapped(result: Any) -> Selected:
        return next((x for x in selections if x._values is result), Selected(result, first._mask))

    return mapped(wrapped, form(*unwrapped[0], **unwrapped[1]))


@implements("ufunc", table=ON_SELECTED)
def _ufunc(ufunc: np.ufunc, operands: list[Any], **keywords: Any) -> Any:
    if ufunc.signature:
        raise NotPlain(SELECTED)
    return _for_each(functools.partial(call_ufunc, ufunc), *operands, **keywords)


def _reduced(name: str, form: Form, x: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """An empty selection has no max or min, and a kernel cannot say so."""
    options = inspect.signature(form).bind(x, *arguments, **keywords).arguments
    del options["a"]
    if type(x) is not Selected or "out" in options or "where" in options:
        raise NotPlain(SELECTED)
    axes, rank = axes_of(options.pop("axis", None), x.ndim), len(x._mask.shape)
    own = tuple([axis + rank - 1 for axis in axes if axis])
    if 0 not in axes:
        return Selected(call(name, x._values, own, **options), x._mask)
    if name[-3:] in ("max", "min") and options.get("initial") is None:
        raise NotPlain("a mask's selection, which may be empty, without initial=")
    result = call(name, x._values, (*range(rank), *own), where=_spread(x._mask, x._values), **options)
    return result[(0,) * (rank - 1)] if options.get("keepdims") else result


for _name in "sum prod mean var std any all max min amax amin".split():
    implements(_name, table=ON_SELECTED)(functools.partial(_reduced, _name))
