"""Statistics that are a few reductions: counts, weighted means, covariances, and the forms that skip NaN."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from numgemm.capture.compounds import Complex
from numgemm.capture.dispatch import as_any, as_array, axes_of, axis_of, call, implements
from numgemm.capture.functions.elementwise import store
from numgemm.capture.functions.numerics import result_type
from numgemm.core.dtypes import BOOL, FLOAT64, FLOATS


@implements("count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return as_any(a).astype(BOOL).sum(axis, keepdims=keepdims)


@implements("ptp")
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    x = as_array(a)
    return np.subtract(x.max(axis, keepdims=keepdims), x.min(axis, keepdims=keepdims), out=out)


def _lined_up(weights: Any, x: Any, axis: Any) -> Any:
    if weights.shape == x.shape:
        return weights
    if axis is None:
        raise TypeError("average needs an axis where the shapes of a and weights differ")
    if weights.shape != tuple([x.shape[i] for i in axes_of(axis, x.ndim)]):
        raise ValueError(f"weights of shape {weights.shape} do not match the axes {axis} of {x.shape}")
    return np.moveaxis(weights[(..., *[None] * (x.ndim - weights.ndim))], range(weights.ndim), axis)


@implements("average")
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False
) -> Any:
    x = as_any(a)
    if weights is None:
        result = x.mean(axis, keepdims=keepdims)
        total = math.prod([x.shape[i] for i in axes_of(axis, x.ndim)])
    else:
        given = _lined_up(as_any(weights), x, axis)
        dtype = result_type(x, given, *[FLOAT64] * (x._dtype.kind in "biu"))
        total = (given := given.astype(dtype)).sum(axis, keepdims=keepdims)
        result = (x * given).sum(axis, keepdims=keepdims) / total
    return (result, store(call("full_like", result, total), None)) if returned else result


def _has_nan(x: Any) -> bool:
    return type(x) is Complex or x._dtype in FLOATS


def _replacing_nan(name: str, neutral: int, a: Any, *rest: Any, **keywords: Any) -> Any:
    x = as_any(a)
    return call(name, np.where(np.isnan(x), neutral, x) if _has_nan(x) else x, *rest, **keywords)


@implements("nanmean")
def nanmean(a: Any, *rest: Any, where: Any = True, **keywords: Any) -> Any:
    x = as_any(a)
    return call("mean", x, *rest, where=~np.isnan(x) & where if _has_nan(x) else where, **keywords)


def _spread(
    name: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    if not _has_nan(x := as_any(a)):
        return call(name, x, axis, dtype, out, ddof, keepdims, where=where)
    found = call(name, x, axis, dtype, None, ddof, keepdims, where=(counts := ~np.isnan(x) & where))
    has_freedom = counts.sum(axis, keepdims=keepdims) > ddof
    return store(np.where(has_freedom, found, call("asarray", math.nan, found.dtype)), out)


for _name, _neutral in (("sum", 0), ("cumsum", 0), ("prod", 1), ("cumprod", 1)):
    implements(f"nan{_name}")(functools.partial(_replacing_nan, _name, _neutral))
for _name in ("var", "std"):
    implements(f"nan{_name}")(functools.partial(_spread, _name))


def _worst_for_nan(name: str, x: Any) -> Any:
    return np.where(np.isnan(x), call("asarray", -math.inf if "max" in name else math.inf, x.dtype), x)


def _extreme(name: str, a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    if not _has_nan(x := as_array(a)):
        return call(name, x, axis, out, keepdims)
    found = call(name, _worst_for_nan(name, x), axis, keepdims=keepdims)
    is_empty = np.isnan(x).all(axis, keepdims=keepdims)
    return store(np.where(is_empty, call("asarray", math.nan, x.dtype), found), out)


def _place_of(name: str, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
    """NumPy raises where all are NaN. A kernel can raise only by looking up an index that is out of range."""
    if not _has_nan(x := as_array(a)):
        return call(name, x, axis, out, keepdims=keepdims)
    found = call(name, _worst_for_nan(name, x), axis, keepdims=keepdims)
    beyond = x.size if axis is None else x.shape[axis_of(axis, x.ndim)]
    zeros = np.broadcast_to(call("zeros", (), found.dtype), beyond)
    index = np.where(np.isnan(x).all(axis, keepdims=keepdims), beyond, found)  # One pass over x gives both.
    return store(np.where(index < beyond, index, 0) + zeros[index], out)


for _name in ("max", "min"):
    implements(f"nan{_name}")(functools.partial(_extreme, _name))
    implements(f"nanarg{_name}")(functools.partial(_place_of, f"arg{_name}"))


def _cumulative(
    name: str,
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    include_initial: Any = False,
) -> Any:
    if (x := np.atleast_1d(as_any(x))).ndim > 1 and axis is None:
        raise ValueError("an array of several dimensions needs an axis")
    result = call(name, x, axis := axis_of(axis or 0, x.ndim), dtype)
    if include_initial:
        widths = [(int(i == axis), 0) for i in range(x.ndim)]
        result = np.pad(result, widths, constant_values=int(name == "cumprod"))
    return store(result, out)


implements("cumulative_sum")(functools.partial(_cumulative, "cumsum"))
implements("cumulative_prod")(functools.partial(_cumulative, "cumprod"))


def _variables(a: Any, rowvar: Any, is_first: bool) -> Any:
    if (x := as_any(a)).ndim > 2:
        raise ValueError("cov takes arrays of at most 2 dimensions")
    is_turned = not rowvar and x.ndim == 2 and (is_first or x.shape[0] != 1)
    return x.T if is_turned else np.atleast_2d(x)


@implements("cov")
def cov(
    m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None, *, dtype: Any = None
) -> Any:
    if ddof is not None and ddof != ddof // 1:
        raise ValueError("ddof must be an integer")
    given = [_variables(x, rowvar, x is m) for x in (m, y) if x is not None]
    rows = np.concatenate(given) if given[1:] else given[0]
    rows = rows.astype(result_type(rows, FLOAT64) if dtype is None else dtype)
    if rows.shape[0] == 0:
        return call("zeros", (0, 0))
    centred = rows - rows.mean(1, keepdims=True)
    freedom = rows.shape[1] - (int(not bias) if ddof is None else ddof)
    return np.squeeze(centred @ centred.T.conj() * (1 / freedom if freedom > 0 else math.inf))


@implements("corrcoef")
def corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Any:
    covariance = as_array(cov(x, y, rowvar, dtype=dtype))
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(covariance.diagonal())
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)
