"""softmax and the norms in float64, with what a correct kernel may lose in its own type."""

import numpy as np

from .bounds import STEP, Approx, Expected, to_float64
from .dtypes import name_of

quietly = np.errstate(all="ignore")

# A blocked sum of n terms loses about this many steps, however long the row.
_SUM_STEPS = 8


def _types(x, out, out_dtype):
    stored = out.dtype.name if out is not None else x.dtype.name if out_dtype is None else name_of(out_dtype)
    return "float64" if x.dtype.name == "float64" or stored.endswith("64") else "float32", stored


@quietly
def softmax(x, axis=-1, *, out_dtype=None, out=None):
    (real, stored), x = _types(x, out, out_dtype), to_float64(x)
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    below = x - np.where(peak == -np.inf, 0, peak)
    weights = np.exp(below)
    value = np.where(peak == -np.inf, 0, weights / weights.sum(axis, keepdims=True))
    # Rounding x - peak moves its exponential by that distance in steps. Tiny weights may be flushed.
    steps = _SUM_STEPS + 4 + np.where(weights > 0, abs(below), 0)
    error = np.nan_to_num(value * steps * STEP[real]) + 2 * float(np.finfo(real).tiny)
    return Expected.near(Approx(value, error, real), stored)


def _scaled(x, centred, weight, bias, eps, spread, out, out_dtype):
    real, stored = _types(x, out, out_dtype)
    root = np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
    value = centred / root
    y = Approx(value, np.nan_to_num((abs(value) + spread) * _SUM_STEPS * STEP[real]), real)
    y = y if weight is None else y.apply(np.multiply, weight)
    return Expected.near(y if bias is None else y.apply(np.add, bias), stored)


@quietly
def layer_norm(x, weight=None, bias=None, *, eps=1e-5, out_dtype=None, out=None):
    centred = to_float64(x) - to_float64(x).mean(-1, keepdims=True)
    # The mean may be off by some steps of the spread, but not of its own size.
    return _scaled(x, centred - centred.mean(-1, keepdims=True), weight, bias, eps, 1, out, out_dtype)


@quietly
def rms_norm(x, weight=None, *, eps=1e-6, out_dtype=None, out=None):
    return _scaled(x, to_float64(x), weight, None, eps, 0, out, out_dtype)
