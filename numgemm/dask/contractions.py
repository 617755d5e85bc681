"""`einsum` and `tensordot` on Dask arrays: one contraction for each combination of blocks, and their sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from numgemm.api.repeats import Repeats
from numgemm.calls.call import Call
from numgemm.core.dtypes import DType
from numgemm.dask.arrays import (
    add_along_k,
    aligned,
    blockwise,
    check_destination,
    chunked,
    shape_of,
    stand_in,
)
from numgemm.lowering.contraction import types_of
from numgemm.lowering.contraction.complex_pairs import PART
from numgemm.lowering.contraction.tensors import among, without
from numgemm.ops import contraction

_einsum = Repeats(contraction.gather_einsum).run


def einsum(out: Any, text: str, operands: Sequence[Any], dtype: Any, out_dtype: Any, device: Any) -> da.Array:
    """Each of these takes the arguments of its function's `gather`."""
    check_destination(out, device)
    arrays = [chunked(f"operands[{place}]", x, takes_complex=True) for place, x in enumerate(operands)]
    check = contraction.gather_einsum(None, text, tuple(map(stand_in, arrays)), dtype, out_dtype, None)
    return _contract(check, arrays, device, None if dtype is None else contraction.computed_type(dtype))


def tensordot(out: Any, a: Any, b: Any, axes: Any, out_dtype: Any, device: Any) -> da.Array:
    check_destination(out, device)
    a, b = chunked("a", a, takes_complex=True), chunked("b", b, takes_complex=True)
    check = contraction.gather_tensordot(None, stand_in(a), stand_in(b), axes, out_dtype, None)
    return _contract(check, [a, b], device)


def _contract(check: Call, arrays: Sequence[Any], device: Any, computed_in: DType | None = None) -> da.Array:
    request = check.request
    # The types are those of the whole contraction, so integers get the bits that they would in memory.
    accumulator, dtype = types_of(check.program(), request)
    if PART in request.labels:
        accumulator, dtype = (np.result_type(part, np.complex64) for part in (accumulator, dtype))
    labels, result = [without(term.labels, PART) for term in request.terms], without(request.labels, PART)
    # Each summed label is one more axis of the blocks, for which those of size 1 could leave no room.
    sizes = [
        pair for x, own in zip(arrays, labels, strict=True) for pair in zip(own, shape_of(x), strict=True)
    ]
    kept = result + "".join([label for label, size in sizes if size != 1])
    arrays = [_squeezed(x, own, kept) for x, own in zip(arrays, labels, strict=True)]
    labels = [among(own, kept) for own in labels]
    summed = tuple(dict.fromkeys(without("".join(labels), result)))
    pairs = list(map(_indexed, arrays, labels))

    def by_blocks(block_type: DType) -> da.Array:
        text = f"{','.join(labels)}->{result}"
        function = functools.partial(_block, text, len(summed), computed_in, block_type, device)
        one_each = dict.fromkeys(summed, 1)
        return blockwise("einsum", function, (*summed, *result), pairs, block_type, adjust_chunks=one_each)

    whole = by_blocks(dtype)
    if math.prod(whole.numblocks[: len(summed)]) == 1:
        return whole[(0,) * len(summed)]
    total = add_along_k(by_blocks(accumulator), len(summed))
    if computed_in is not None and computed_in.kind in "iu":  # The sum of the blocks wraps too.
        total = total.astype(computed_in)
    if dtype == total.dtype:
        return total
    store = functools.partial(_stored, dtype, device)
    return blockwise("store", store, aligned(total)[1], [aligned(total)], dtype)


def _squeezed(x: Any, labels: str, kept: str) -> Any:
    return x[tuple([slice(None) if label in kept else 0 for label in labels])] if without(labels, kept) else x


def _indexed(x: Any, labels: str) -> tuple[Any, Any]:
    """Dask aligns the chunks of different arrays, but not those of a diagonal's two axes."""
    if not isinstance(x, da.Array):
        return x, None
    chunks = tuple([x.chunks[labels.index(label)] for label in labels])
    return x if chunks == x.chunks else x.rechunk(chunks), tuple(labels)


# The rest runs on the workers.


def _block(text: str, summed: int, computed_in: DType | None, dtype: DType, device: Any, *blocks: Any) -> Any:
    return np.asarray(_einsum(None, text, blocks, computed_in, dtype, device))[(None,) * summed]


def _stored(dtype: DType, device: Any, total: Any) -> Any:
    return _einsum(None, "...", (total,), None, dtype, device)
