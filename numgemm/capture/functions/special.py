"""SciPy's reductions of exponentials. Its ufuncs are in `operations.py`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numgemm.capture.dispatch import as_array, call, implements
from numgemm.capture.functions.numerics import inexact, result_type, weak_or_array


def _finite_peak(x: Any, axis: Any, **keywords: Any) -> Any:
    peak = x.max(axis, keepdims=True, **keywords)
    return np.where(np.isfinite(peak), peak, 0)


@implements("special.logsumexp")
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False
) -> Any:
    x: Any = as_array(a)
    if b is not None:
        x = np.where(weak_or_array(b) == 0, -math.inf, inexact(x.astype(result_type(x, b))))
    x = np.atleast_1d(inexact(x))
    shifted = x - (peak := _finite_peak(x, axis, initial=-math.inf))
    peak = peak if keepdims else np.squeeze(peak, axis)
    if b is None and not return_sign:
        # The largest terms are counted apart, so that `log1p` keeps the digits of the small ones.
        rest = np.where(shifted == 0, 0, np.exp(shifted)).sum(axis, keepdims=keepdims)
        largest = (shifted == 0).astype(x.dtype).sum(axis, keepdims=keepdims)
        return np.log1p(rest + (largest - 1)) + peak
    total = (np.exp(shifted) * (1 if b is None else call("asarray", b, x.dtype))).sum(axis, keepdims=keepdims)
    return (np.log(abs(total)) + peak, np.sign(total)) if return_sign else np.log(total) + peak


@implements("special.softmax")
def softmax(x: Any, axis: Any = None) -> Any:
    given = as_array(x)
    powers = np.exp(given - given.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@implements("special.log_softmax")
def log_softmax(x: Any, axis: Any = None) -> Any:
    given = as_array(x)
    shifted = given - _finite_peak(given, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
