"""Reads llama.cpp's weights: a GGUF tensor's rows are runs of blocks, each with its values and their scales.

The values only move and keep their width. Most types become a `CompactMatrix`, whose blocks are as small.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numgemm.containers.compact import CompactMatrix, Fields
from numgemm.containers.quantized import Quantized, from_compact
from numgemm.core.arrays import HostArray
from numgemm.core.compact import COMPACT
from numgemm.core.dtypes import (
    BFLOAT16,
    FLOAT4,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    INT8,
    UINT8,
    DType,
)

_HALF = np.dtype("<f2")
_BYTES_AT_ONCE = 1 << 18  # so that the temporaries stay in the cache
_ROWS_AT_ONCE = 64  # likewise


class _Format(NamedTuple):
    length: int  # of a block, along K
    block: DType
    read: Callable[[HostArray], Fields] | None = None  # from an array of blocks
    dtype: DType | None = None  # of the values, in a type that is not kept compact


def _block(**fields: Any) -> DType:
    """A number stands for so many bytes."""
    return np.dtype([(name, (UINT8, (x,)) if isinstance(x, int) else x) for name, x in fields.items()])


def _fields(packed: HostArray, width: int, run: int) -> HostArray:
    """A byte for each field of `width` bits. Each `run` bytes give their lowest fields first."""
    whole = f"V{run}"  # NumPy is slow along a short axis, so a run moves as one element
    runs = packed.view(f"V{packed.shape[1]}").copy().view(np.uint64).reshape(-1, run // 8)
    mask = np.uint64(0x0101010101010101 * ((1 << width) - 1))
    fields = [(runs >> np.uint64(shift) & mask).view(whole) for shift in range(0, 8, width)]
    return np.concatenate(fields, axis=1).view(UINT8).reshape(len(packed), -1)


def _five_bits(x: HostArray) -> HostArray:
    high = np.unpackbits(x["high"].ravel(), bitorder="little").reshape(len(x), -1)
    return _fields(x["low"], 4, 16) | high * 16


def _with_k_terms(x: HostArray, codes: HostArray) -> Fields:
    """Eight scales and eight minima of 6 bits. The last four of each are split over the bytes."""
    scales, minima, rest = np.ascontiguousarray(x["terms"]).view(np.uint32).T

    def joined(first: HostArray, low: HostArray) -> HostArray:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)

    return Fields(codes, (x["scale"], -x["minimum"]), (joined(scales, rest), joined(minima, rest >> 4)))


def _q3_k(x: HostArray) -> Fields:
    low, high = x["low_terms"], x["high_terms"]
    scales = np.hstack([low & 15, low >> 4]) | np.hstack([high >> shift & 3 for shift in (0, 2, 4, 6)]) * 16
    return Fields(_fields(x["low"], 2, 32) | _fields(x["high"], 1, 32) * 4, (x["scale"],), (scales - 32,))


def _iq4_xs(x: HostArray) -> Fields:
    group = np.arange(8, dtype=UINT8)
    low, high = (
        x["low_terms"][:, group // 2] >> group % 2 * 4,
        x["high_terms"][:, group // 4] >> group % 4 * 2,
    )
    return Fields(_fields(x["low"], 4, 16), (x["scale"],), ((low & 15 | (high & 3) * 16) - 32,))


def _nibbles(x: HostArray) -> Fields:
    return Fields(_fields(x["low"], 4, 16), (x["scale"],))


_FORMATS = {
    "F32": _Format(1, np.dtype("<u4"), dtype=FLOAT32),
    "F16": _Format(1, np.dtype("<u2"), dtype=FLOAT16),
    "BF16": _Format(1, np.dtype("<u2"), dtype=BFLOAT16),
    "Q8_0": _Format(32, _block(scale=_HALF, low=32), lambda x: Fields(x["low"], (x["scale"],)), INT8),
    "MXFP4": _Format(32, _block(scale=FLOAT8_E8M0, low=16), _nibbles, FLOAT4),
    "Q4_0": _Format(32, _block(scale=_HALF, low=16), _nibbles),
    "Q4_1": _Format(
        32,
        _block(scale=_HALF, offset=_HALF, low=16),
        lambda x: Fields(_fields(x["low"], 4, 16), (x["scale"], x["offset"])),
    ),
    "Q5_0": _Format(32, _block(scale=_HALF, high=4, low=16), lambda x: Fields(_five_bits(x), (x["scale"],))),
    "Q5_1": _Format(
        32,
        _block(scale=_HALF, offset=_HALF, high=4, low=16),
        lambda x: Fields(_five_bits(x), (x["scale"], x["offset"])),
    ),
    "Q2_K": _Format(
        256,
        _block(terms=16, low=64, scale=_HALF, minimum=_HALF),
        lambda x: Fields(_fields(x["low"], 2, 32), (x["scale"], -x["minimum"]), (x["terms"],)),
    ),
    "Q3_K": _Format(256, _block(high=32, low=64, low_terms=8, high_terms=4, scale=_HALF), _q3_k),
    "Q4_K": _Format(
        256,
        _block(scale=_HALF, minimum=_HALF, terms=12, low=128),
        lambda x: _with_k_terms(x, _fields(x["low"], 4, 32)),
    ),
    "Q5_K": _Format(
        256,
        _block(scale=_HALF, minimum=_HALF, terms=12, high=32, low=128),
        lambda x: _with_k_terms(x, _fields(x["low"], 4, 32) | _fields(x["high"], 1, 32) * 16),
    ),
    "Q6_K": _Format(
        256,
        _block(low=128, high=64, terms=16, scale=_HALF),
        lambda x: Fields(
            _fields(x["low"], 4, 64) | _fields(x["high"], 2, 32) * 16, (x["scale"],), (x["terms"],)
        ),
    ),
    "IQ4_NL": _Format(32, _block(scale=_HALF, low=16), _nibbles),
    "IQ4_XS": _Format(256, _block(scale=_HALF, high_terms=2, low_terms=4, low=128), _iq4_xs),
}


def from_gguf(tensor: Any) -> Any:
    """The `b`, of shape `(K, N)`, for a 2-D tensor of `gguf.GGUFReader`: an array or a `Quantized`.

    A 3-D tensor gives a stack, `(E, K, N)`. An array views the reader's memory. A `Quantized` has its own.
    """
    form, blocks = _blocks_of(tensor)
    if form.read is None:
        assert form.dtype is not None
        return blocks.view(form.dtype).swapaxes(-1, -2)
    (*stack, n, across), run, step = blocks.shape, blocks.reshape(-1), _BYTES_AT_ONCE // form.block.itemsize
    if form.dtype is None:
        matrix = CompactMatrix(COMPACT[tensor.tensor_type.name], (*stack, across * form.length, n))
        matrix.fill(blocks, form.read)
        return from_compact(matrix)
    values = np.empty((len(run), form.length), UINT8)
    for start in range(0, len(run), step):
        values[start : start + step] = form.read(run[start : start + step]).codes
    rows = values.view(form.dtype).reshape(*stack, n, across * form.length)
    return Quantized(rows.swapaxes(-1, -2), _transposed(blocks["scale"]), None, form.length)


def _transposed(x: HostArray) -> HostArray:
    result = np.empty((flipped := x.swapaxes(-1, -2)).shape, x.dtype)
    for start in range(0, x.shape[-2] if x.size else 0, _ROWS_AT_ONCE):
        result[..., start : start + _ROWS_AT_ONCE] = flipped[..., start : start + _ROWS_AT_ONCE]
    return result


def _blocks_of(tensor: Any) -> tuple[_Format, HostArray]:
    """The blocks are `(N, K / length)`, or a stack of those."""
    try:
        name, kind, shape, data = tensor.name, tensor.tensor_type.name, tensor.shape, tensor.data
    except AttributeError:
        raise TypeError(
            f"tensor must be one of a GGUFReader's tensors, not a {type(tensor).__name__}"
        ) from None
    if kind not in _FORMATS:
        raise ValueError(f"{name} has the type {kind}, but from_gguf reads only {', '.join(_FORMATS)}")
    form, shape, data = _FORMATS[kind], np.asarray(shape), np.asarray(data)
    # Bytes have no order, so that of a quantised tensor shows only in its shape.
    if any(x.dtype != x.dtype.newbyteorder("<") for x in (shape, data)):
        raise ValueError(f"{name} is from a big-endian file: convert it with gguf-convert-endian")
    if shape.shape not in ((2,), (3,)):
        raise ValueError(f"{name} must be 2-D or 3-D, but has the shape {tuple(shape.tolist())}")
    k, n, *stack = sizes = shape.tolist()
    if math.prod(filter(None, sizes)) >= 2**60:  # beside a size of 0, the count of bytes would not show it
        raise ValueError(f"{name} has the shape {tuple(sizes)}, which no array can have: the file is damaged")
    if k % form.length:
        raise ValueError(f"{name} has K = {k}, which is no multiple of {kind}'s block of {form.length}")
    if data.nbytes != (size := math.prod(stack) * n * (k // form.length) * form.block.itemsize):
        fault = "truncated" if data.nbytes < size else "too long"
        shown = " x ".join(map(str, (*stack, k, n)))
        raise ValueError(f"{name} is {fault}: it has {data.nbytes} bytes, and {shown} of {kind} take {size}")
    return form, np.ravel(data).view(UINT8).view(form.block).reshape(*stack, n, k // form.length)
