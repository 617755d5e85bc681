"""`softmax` and the norms on Dask arrays: each block holds whole rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from numgemm.calls.call import Call
from numgemm.core.dtypes import DType
from numgemm.dask.arrays import aligned, blockwise, check_destination, chunked, stand_in
from numgemm.ops import normalise


def _lazily(name: str, gather: Callable[..., Call], out: Any, *arguments: Any) -> da.Array:
    *given, eps, axis, out_dtype, device = arguments
    check_destination(out, device)
    x, weight, bias = map(chunked, ("x", "weight", "bias"), given)
    check = gather(None, *map(stand_in, (x, weight, bias)), eps, axis, out_dtype, None)
    dtype, along = check.program().results[0].dtype, check.request.axis
    rows = da.moveaxis(x, along, -1)  # only softmax has an axis, and it has no weights
    pairs = [_whole_rows(array, place) for place, array in enumerate((rows, weight, bias))]
    function, label = functools.partial(_block, gather, eps, dtype, device), len(pairs)
    axes = (*range(1 - rows.ndim, 0), label)
    result = blockwise(name, function, axes, pairs, dtype, new_axes={label: rows.shape[-1]})
    return da.moveaxis(result, -1, along)


def _whole_rows(x: Any, label: int) -> tuple[Any, Any]:
    """An argument of `blockwise` and its axes. The last has a label of its own, since it may broadcast."""
    if not isinstance(x, da.Array) or not x.ndim:
        return aligned(x)
    if x.numblocks[-1] > 1:  # Longer rows make for fewer in a block.
        x = x.rechunk(dict.fromkeys(range(x.ndim - 1), "auto" if x.size else -1) | {x.ndim - 1: -1})
    return x, (*range(1 - x.ndim, 0), label)


def _block(gather: Callable[..., Call], eps: Any, dtype: DType, device: Any, *blocks: Any) -> Any:
    """Dask wraps a block in a list if it has an axis that the result lacks."""
    arrays = [x[0] if type(x) is list else x for x in blocks]
    return np.asarray(gather(None, *arrays, eps, None, dtype, device).run())


softmax = functools.partial(_lazily, "softmax", normalise.gather_softmax)
layer_norm = functools.partial(_lazily, "layer_norm", normalise.gather_layer_norm)
rms_norm = functools.partial(_lazily, "rms_norm", normalise.gather_rms_norm)
