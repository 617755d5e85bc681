"""Seeded test data, and the ways in which it can lie in memory."""

import ctypes
import mmap
import os
import zlib

import numpy as np

from tests.oracle import dtypes
from tests.specs import Quantized

GUARD_BYTES = 512  # wider than any vector store
LAYOUTS = ("C", "F", "transposed", "padded", "padded_transposed", "stepped", "reversed", "unaligned")

_generator = np.random.default_rng(0)


def reseed(key):
    """Makes the data that follows depend only on `key`, and not on which tests ran before."""
    _generator.bit_generator.state = np.random.PCG64(zlib.crc32(repr(key).encode())).state


def random(shape, dtype="float32", limit=None):
    """Normal floats, or integers over their type's whole range, cut to +-`limit` if that is given."""
    if dtype == dtypes.FLOAT4:
        return _generator.integers(0, 16, shape, "uint8").view(dtypes.dtype(dtype))
    if dtype in dtypes.FLOATS:
        return array(_generator.standard_normal(shape), dtype)
    low, high = dtypes.limits(dtype)
    if limit is not None:
        low, high = max(low, -limit), min(high, limit)
    return array(_generator.integers(low, high, shape, "int64" if low else "uint64", endpoint=True), dtype)


def scales(shape, typical=1.0):
    """Positive float32 values within a factor of two of `typical`."""
    return array(typical * 2 ** _generator.uniform(-1, 1, shape), "float32")


def array(values, dtype):
    if dtype in dtypes.BEYOND_NUMPY:
        return np.array(values, np.float32 if dtype in dtypes.EVERY_FLOAT else np.int8).astype(
            dtypes.dtype(dtype)
        )
    return np.array(values, dtype)


def full(shape, value, dtype):
    return array(np.full(shape, value), dtype)


def factors(m, n, k, a_type="float32", b_type=None):
    return random((m, k), a_type), random((k, n), b_type or a_type)


def attention_operands(heads, groups, m, n, d, e, dtype="float32", cached=None, batch=()):
    """q, k and v. The last two have the type `cached`, if that is given."""
    shapes = (heads, m, d), (groups, n, d), (groups, n, e)
    return [random((*batch, *x), t or dtype) for x, t in zip(shapes, (dtype, cached, cached), strict=True)]


def in_groups(b, group_size):
    """uint4 weights, with a random scale and zero point for each group of rows."""
    groups = (-(-len(b) // group_size), b.shape[1])
    return Quantized(b, scales(groups), random(groups, "uint8", 15), group_size)


def poisoned(shape, dtype, layout="C"):
    """An array of NaNs, or of an unlikely integer, with the same poison around it and in its gaps.

    As an output it shows what was not written and what was written astray; around an input it shows up in
    the result if a kernel reads what it should not.
    """
    itemsize, order = dtypes.dtype(dtype).itemsize, list(range(len(shape)))
    if layout == "F":
        order.reverse()
    elif layout.endswith("transposed"):
        order[-2:] = order[:-3:-1]
    strides, size = [0] * len(shape), itemsize
    for rank, axis in enumerate(reversed(order)):
        # Only the inner axes get gaps, or twelve dimensions would take gigabytes.
        strides[axis] = size * (3 - rank if layout == "stepped" and rank < 2 else 1)
        size = strides[axis] * (max(shape[axis], 1) + (3 if layout.startswith("padded") and rank < 2 else 0))
    memory = np.full(size + 2 * GUARD_BYTES, 0xFF if dtype in dtypes.FLOATS else 0x5B, np.uint8)
    offset = GUARD_BYTES + {"unaligned": 1, "padded": itemsize}.get(layout, 0)
    view = np.ndarray(shape, dtypes.dtype(dtype), memory, offset, strides)
    return np.flip(view) if layout == "reversed" and view.ndim else view


def place(values, layout="C"):
    """A copy of `values` in the given layout, between guard bands."""
    view = poisoned(values.shape, values.dtype.name, layout)
    view[...] = values
    return view


def beside_unmapped_page(values, side):
    """A C-ordered copy that a kernel cannot pass by one byte, at its "start" or "end", without a crash."""
    if os.name != "posix":
        return values.copy()
    page = mmap.PAGESIZE
    size = -(-values.nbytes // page) * page
    memory = mmap.mmap(-1, size + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    offset = page + (size - values.nbytes if side == "end" else 0)
    view = np.frombuffer(memory, np.uint8, values.nbytes, offset).view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


def memory_of(view):
    """The bytes of the whole allocation that `view` lies in. They live only as long as `view` does."""
    owner = link = view
    while (link := getattr(link, "base", None)) is not None:
        owner = link if isinstance(link, np.ndarray) else owner
    if owner.size == 0:
        return np.empty(0, np.uint8)
    reaches = [(n - 1) * stride for n, stride in zip(owner.shape, owner.strides, strict=True)]
    start = owner.ctypes.data + sum(min(reach, 0) for reach in reaches)
    size = sum(map(abs, reaches)) + owner.itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(start), np.uint8)
