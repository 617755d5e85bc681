"""Reads llama.cpp's weights: a GGUF tensor's rows are runs of blocks, each with its values and their scales.

The values only move and keep their width, and the scales keep the narrowest type that holds them exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numgemm.containers.quantized import Quantized
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import (
    BFLOAT16,
    FLOAT4,
    FLOAT8_E8M0,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    UINT4,
    UINT8,
    DType,
)

_HALF = np.dtype("<f2")
_BYTES_AT_ONCE = 1 << 18  # so that the temporaries stay in the cache
_ROWS_AT_ONCE = 64  # likewise


class _Format(NamedTuple):
    length: int  # of a block, along K
    block: DType
    dtype: DType  # of the values
    # From an array of blocks: the bytes of the values, the scales, and the offsets if there are any.
    read: Callable[[HostArray], tuple[HostArray, ...]] | None = None
    group_size: int = 32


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


def _k_terms(x: HostArray) -> tuple[HostArray, HostArray]:
    """Eight scales and eight minima of 6 bits. The last four of each are split over the bytes."""
    scales, minima, rest = np.ascontiguousarray(x["terms"]).view(np.uint32).T

    def times(unit: HostArray, first: HostArray, low: HostArray) -> HostArray:
        words = np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=1)
        return unit.astype(FLOAT32)[:, None] * words.view(UINT8)

    return times(x["scale"], scales, rest), times(-x["minimum"], minima, rest >> 4)


def _q6_k(x: HostArray) -> tuple[HostArray, ...]:
    values = _fields(x["low"], 4, 64) | _fields(x["high"], 2, 32) * 16
    return values - 32, x["scale"].astype(FLOAT32)[:, None] * x["terms"].view(INT8)


_FORMATS = {
    "F32": _Format(1, np.dtype("<u4"), FLOAT32),
    "F16": _Format(1, np.dtype("<u2"), FLOAT16),
    "BF16": _Format(1, np.dtype("<u2"), BFLOAT16),
    "Q8_0": _Format(32, _block(scale=_HALF, low=32), INT8, lambda x: (x["low"], x["scale"])),
    "Q4_0": _Format(
        32, _block(scale=_HALF, low=16), INT4, lambda x: (_fields(x["low"], 4, 16) ^ 8, x["scale"])
    ),
    "Q4_1": _Format(
        32,
        _block(scale=_HALF, offset=_HALF, low=16),
        UINT4,
        lambda x: (_fields(x["low"], 4, 16), x["scale"], x["offset"]),
    ),
    "Q5_0": _Format(
        32, _block(scale=_HALF, high=4, low=16), INT8, lambda x: (_five_bits(x) - 16, x["scale"])
    ),
    "Q5_1": _Format(
        32,
        _block(scale=_HALF, offset=_HALF, high=4, low=16),
        INT8,
        lambda x: (_five_bits(x), x["scale"], x["offset"]),
    ),
    "Q4_K": _Format(
        256,
        _block(scale=_HALF, minimum=_HALF, terms=12, low=128),
        UINT4,
        lambda x: (_fields(x["low"], 4, 32), *_k_terms(x)),
    ),
    "Q5_K": _Format(
        256,
        _block(scale=_HALF, minimum=_HALF, terms=12, high=32, low=128),
        INT8,
        lambda x: (_fields(x["low"], 4, 32) | _fields(x["high"], 1, 32) * 16, *_k_terms(x)),
    ),
    "Q6_K": _Format(256, _block(low=128, high=64, terms=16, scale=_HALF), INT8, _q6_k, group_size=16),
    "MXFP4": _Format(
        32,
        _block(scale=UINT8, low=16),
        FLOAT4,
        lambda x: (_fields(x["low"], 4, 16), x["scale"].view(FLOAT8_E8M0)),
    ),
}


def from_gguf(tensor: Any) -> Any:
    """The `b`, of shape `(K, N)`, for a 2-D tensor of `gguf.GGUFReader`: an array or a `Quantized`.

    A 3-D tensor gives a stack, `(E, K, N)`. An array views the reader's memory. A `Quantized` has its own.
    """
    form, blocks = _blocks_of(tensor)
    if form.read is None:
        return blocks.view(form.dtype).swapaxes(-1, -2)
    (*stack, n, across), run, step = blocks.shape, blocks.reshape(-1), _BYTES_AT_ONCE // form.block.itemsize
    with np.errstate(invalid="ignore"):  # an infinite scale times 0
        parts = [np.empty((len(run), *x.shape[1:]), x.dtype) for x in form.read(np.zeros(1, form.block))]
        for start in range(0, len(run), step):
            for part, piece in zip(parts, form.read(run[start : start + step]), strict=True):
                part[start : start + step] = piece
    k = across * form.length
    scale, *offset = (_transposed(x.reshape(*stack, n, k // form.group_size)) for x in parts[1:])
    values = parts[0].view(form.dtype).reshape(*stack, n, k).swapaxes(-1, -2)
    return Quantized(values, scale, None, form.group_size, *offset)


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
