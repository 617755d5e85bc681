"""`softmax` and the norms on Dask arrays: each block holds whole rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da

from numgemm.calls.call import Call
from numgemm.core.dtypes import DType
from numgemm.dask.arrays import check_destination, chunked, stand_in
from numgemm.dask.rows import RowResult, by_blocks
from numgemm.ops import normalise


def _lazily(name: str, gather: Callable[..., Call], out: Any, *arguments: Any) -> da.Array:
    *given, eps, axis, out_dtype, device = arguments
    check_destination(out, device)
    x, weight, bias = map(chunked, ("x", "weight", "bias"), given)
    check = gather(None, *map(stand_in, (x, weight, bias)), eps, axis, out_dtype, None)
    dtype, along = check.program().results[0].dtype, check.request.axis
    rows = da.moveaxis(x, along, -1)  # only softmax has an axis, and it has no weights
    function = functools.partial(_block, gather, eps, dtype, device)
    (result,) = by_blocks(name, function, [rows, weight, bias], [RowResult(dtype, rows.shape[-1])])
    return da.moveaxis(result, -1, along)


def _block(gather: Callable[..., Call], eps: Any, dtype: DType, device: Any, *blocks: Any) -> tuple[Any]:
    return (gather(None, *blocks, eps, None, dtype, device).run(),)


softmax = functools.partial(_lazily, "softmax", normalise.gather_softmax)
layer_norm = functools.partial(_lazily, "layer_norm", normalise.gather_layer_norm)
rms_norm = functools.partial(_lazily, "rms_norm", normalise.gather_rms_norm)
