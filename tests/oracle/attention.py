"""`attention` as its formula reads, with all the scores stored."""

import math

import ml_dtypes
import numpy as np

from . import dtypes
from .bounds import STEP, Approx, Expected, to_float64


def _steps(terms):
    return min(terms, 2 * math.sqrt(terms)) + 2  # as in `Approx.dot`


def _for_each_head(x, q):
    return np.repeat(x, q.shape[-3] // max(x.shape[-3], 1), -3) if min(x.ndim, q.ndim) > 2 else x


@np.errstate(all="ignore")
def attention(
    q,
    k,
    v,
    *,
    mask=None,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    out_dtype=None,
    out=None,
):
    dtype = dtypes.name_of(out.dtype if out is not None else out_dtype or q.dtype)
    types = {dtype, *(x.dtype.name for x in (q, k, v))}
    real = "float64" if any(dtypes.bits(name) == 64 for name in types) else "float32"
    # Dot instructions take the weights in the values' 16-bit type. Only such a result may show that.
    is_short = q.dtype.name == v.dtype.name == dtype and dtypes.bits(dtype) == 16
    short = ml_dtypes.finfo(dtypes.dtype(dtype if is_short else real))
    q, k, v = to_float64(q), to_float64(k), to_float64(v)
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    (m, d), n, step = q.shape[-2:], k.shape[-2], STEP[real]
    scale = 1 / math.sqrt(max(d, 1)) if scale is None else float(scale)

    shape = (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), m, n)
    scores = np.broadcast_to(scale * (q @ k.swapaxes(-1, -2)), shape)
    slack = (_steps(d) + 2) * step * abs(scale) * (abs(q) @ abs(k).swapaxes(-1, -2))
    if softcap is not None:
        scores = float(softcap) * np.tanh(scores / float(softcap))
        slack = np.minimum(slack, 2 * float(softcap)) + 6 * step * abs(scores)
    allowed = np.ones(shape, bool)
    if mask is not None and np.asarray(mask).dtype == bool:
        allowed &= mask
    elif mask is not None:
        term = to_float64(to_float64(mask).astype(real))
        scores, slack = scores + term, slack + step * abs(term)
    v = np.where(allowed.any(-2)[..., None], v, 0.0)  # padding may hold anything
    left, right = window or (None, None)
    ahead = np.arange(n) - np.arange(n - m, n)[:, None]
    if left is not None:
        allowed &= ahead >= -min(int(left), n)
        v = np.where((np.arange(n) >= n - m - min(int(left), n))[:, None], v, 0.0)
    if right is not None or causal:
        allowed &= ahead <= (0 if causal else min(int(right), m))
    scores = np.where(allowed, scores, -np.inf)
    sees_none = (scores == -np.inf).all(-1, keepdims=True)
    if sinks is not None:  # A sink is one more key, whose value is 0.
        sinks = to_float64(to_float64(sinks).astype(real)).reshape(*shape[-3:-2], 1, 1)
        scores, slack, allowed = (
            np.concatenate([np.broadcast_to(x, shape), np.broadcast_to(last, (*shape[:-1], 1))], -1)
            for x, last in [(scores, sinks), (slack, 2 * step * abs(sinks)), (allowed, True)]
        )
        v = np.concatenate([v, np.zeros((*v.shape[:-2], 1, v.shape[-1]))], -2)
    below = scores - np.where(sees_none, 0.0, scores.max(-1, keepdims=True, initial=-np.inf))
    weights = np.exp(below)
    weights /= np.where(sees_none, 1.0, weights.sum(-1, keepdims=True))

    # Whether a value that is not finite reaches a row that gives it no weight is left open.
    is_open = ~np.isfinite(v).all(-2, keepdims=True) & ~sees_none
    v = np.where(np.isfinite(v), v, 0.0)
    value = weights @ v
    # How far each weight may move, both in the sum of the values and in the total that divides it.
    moved = np.where(weights > 0, weights * np.expm1(np.minimum(slack + step * (4 - 2 * below), 50)), 0.0)
    moved = moved + weights * (_steps(n) * step + is_short * float(short.eps) / 2)
    moved = moved + allowed * float(short.smallest_normal * (short.eps if dtype == "float16" else 1))
    error = moved @ abs(v) + moved.sum(-1, keepdims=True) * abs(value)
    error = np.where(is_open, np.inf, np.where(np.isnan(value), 0.0, error))
    return Expected.near(Approx(value, error, real), dtype)
