"""`top_k` on Dask arrays: each block of the product gives its own best, and a tree of tasks merges them.

A value and its column travel together, as one record. The value is raw bits, which any worker can unpickle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from numgemm.api.repeat_keys import by_value
from numgemm.api.repeats import Repeats
from numgemm.core.dtypes import FLOATS, INT64, DType, raw_type
from numgemm.dask import arrays as dask_arrays
from numgemm.dask import blocks
from numgemm.lowering.product import measure
from numgemm.lowering.selection import result_shape
from numgemm.ops import top_k as top_k_op

_top_k = Repeats(top_k_op.gather).run


def top_k(*arguments: Any) -> tuple[da.Array, da.Array]:
    """It takes the arguments of `gather`."""
    of_matmul, kept, largest = top_k_op.split(*arguments)
    product = dask_arrays.checked_product(*of_matmul)
    shape = measure(*product.shapes).result
    result_shape(shape, kept)
    dtype, record = product.dtype, _record_type(product.dtype)
    merge = functools.partial(_merge, dtype, kept, largest)
    if len(product.shapes[1]) == 1:  # there is one score for each row of the table
        scores = dask_arrays.matmul(*of_matmul)
        columns = da.arange(shape[-1], chunks=(scores.chunks[-1],), dtype=INT64)
        candidates = _map(_records, record, scores, columns)
    else:
        product = product.with_whole_k()
        widths = product.b.chunks[-1] if isinstance(product.b, da.Array) else shape[-1:]
        candidates = product.map_blocks(
            "top_k",
            functools.partial(_best_of_block, kept, largest),
            record,
            da.arange(shape[-1], chunks=(widths,), dtype=INT64),
            width=functools.partial(min, kept),
        )[0]
        candidates = candidates[..., 0, :] if len(product.shapes[0]) == 1 else candidates
    # Dask takes a reduction's result to be one wide, so the last step declares its true width.
    best = da.reduction(candidates, merge, merge, candidates.ndim - 1, True, record, meta=candidates._meta)
    values, indices = (
        _map(functools.partial(_field, name, type_), type_, best, adjust_chunks={-1: kept})
        for name, type_ in (("bits", dtype), ("column", INT64))
    )
    return values, indices


def _record_type(dtype: DType) -> DType:
    return np.dtype([("bits", raw_type(dtype)), ("column", INT64)])


def _map(function: Callable[..., Any], dtype: DType, *arrays: da.Array, **options: Any) -> da.Array:
    pairs = [dask_arrays.aligned(array) for array in arrays]
    return dask_arrays.blockwise("top_k", function, pairs[0][1], pairs, dtype, **options)


# The rest runs on the workers.


def _records(values: Any, columns: Any) -> Any:
    records = np.empty(values.shape, _record_type(values.dtype))
    records["bits"], records["column"] = values.view(raw_type(values.dtype)), columns
    return records


def _best_of_block(kept: int, largest: bool, of_matmul: tuple[Any, ...], columns: Any) -> Any:
    if not len(columns):
        return _records(blocks.product(of_matmul), columns)
    values, places = _top_k(*of_matmul, by_value(min(kept, len(columns))), by_value(largest))
    return _records(values, columns[places])[None]


def _merge(value_type: DType, kept: int, largest: bool, records: Any, **_: Any) -> Any:
    values = records["bits"].view(value_type)
    if value_type in FLOATS:  # NumPy sorts NaN last
        with np.errstate(invalid="ignore"):
            ranks = values.astype(np.float64) * (-1 if largest else 1)
    else:
        ranks = ~values if largest else values
    return np.take_along_axis(records, np.lexsort((records["column"], ranks))[..., :kept], -1)


def _field(name: str, dtype: DType, records: Any) -> Any:
    return np.ascontiguousarray(records[name]).view(dtype)
