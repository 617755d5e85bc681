"""Where the matrices of `gemm` lie in its flat buffers, and the checks of that description."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from numgemm.calls.call import Held, shape_and_type, view_as_stored, view_to_write
from numgemm.core.arrays import restride
from numgemm.core.cache import MEMO_SIZE
from numgemm.core.strides import Shape, Strides, as_index, extent, get_strides, may_overlap_itself, stretch
from numgemm.cpu.sites import NUMPY


class Window(NamedTuple):
    """Where matrices lie in a flat buffer, in elements."""

    shape: Shape
    strides: Strides
    low: int
    high: int
    in_bytes: dict[int, Strides]  # the strides, for each step of the buffer that has been seen


@functools.lru_cache(maxsize=MEMO_SIZE, typed=True)
def windows_of(*sizes: Any) -> tuple[Window, Window, Window]:
    transa, transb, m, n, k, lda, ldb, ldc, order, batch, stride_a, stride_b, stride_c = sizes
    if not isinstance(order, str) or order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    m, n, k = as_index("m", m), as_index("n", n), as_index("k", k)
    stack, by_rows = () if batch is None else (as_index("batch", batch),), order == "C"
    if max(math.prod(filter(None, (*stack, *sides))) for sides in ((m, k), (k, n), (m, n))) >= 2**60:
        raise ValueError(
            f"m, n, k and batch are {m}, {n}, {k} and {batch}, but each operand's bytes must fit in 64 bits: "
            f"pass the sizes of the matrices in the buffers"
        )
    return (
        _matrices("a", (m, k), by_rows != _transposed("transa", transa), lda, stack, stride_a),
        _matrices("b", (k, n), by_rows != _transposed("transb", transb), ldb, stack, stride_b),
        _matrices("c", (m, n), by_rows, ldc, stack, stride_c),
    )


def _transposed(name: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, str) or value.upper() not in ("N", "T"):
        raise ValueError(f"{name} must be a bool, 'N' or 'T', not {value!r}")
    return value.upper() == "T"


def _matrices(
    name: str, shape: Shape, by_rows: bool, leading: int, stack: Shape, stride: int | None
) -> Window:
    lines, length = shape if by_rows else shape[::-1]
    leading = as_index(f"ld{name}", leading, least=max(length, 1))
    if stride is not None and not stack:
        raise ValueError(f"stride_{name} is {stride}, but batch is not given")
    stride = lines * leading if stride is None else as_index(f"stride_{name}", stride, least=None)
    strides = (stride,) * len(stack) + ((leading, 1) if by_rows else (1, leading))
    if name == "c" and may_overlap_itself(stack + shape, strides, 1):
        raise ValueError(f"the matrices of c overlap each other: stride_c is {stride} and ldc is {leading}")
    return _window(stack + shape, strides)


def _window(shape: Shape, strides: Strides) -> Window:
    return Window(shape, strides, *extent(shape, strides, 1), {})


def masked(name: str, buffer: Any, mask: int, offset: int, shape: Shape) -> Any:
    mask, offset = as_index(f"{name}_mask", mask), as_index(f"offset_{name}", offset)
    if mask >> len(shape):
        raise ValueError(f"{name}_mask is {mask:#b}, which names an axis that the shape {shape} lacks")
    if not mask and not offset and not shape_and_type(name, buffer)[0]:
        return buffer
    return cut(name, buffer, masked_window(mask, shape), offset)


@functools.lru_cache(maxsize=MEMO_SIZE)
def masked_window(mask: int, shape: Shape) -> Window:
    return _window(shape, get_strides(mask, shape))


def cut(name: str, buffer: Any, window: Window, offset: int) -> Any:
    shape, strides, low, high, in_bytes = window
    if type(offset) is not int or offset < 0:
        offset = as_index(f"offset_{name}", offset)
    site, flat = view_to_write(name, buffer) if name == "c" else view_as_stored(name, buffer)
    if len(held := flat.shape) != 1:
        raise ValueError(f"{name} must be a flat 1-D buffer, not an array of shape {held}")
    if high and (offset + low < 0 or offset + high > held[0]):
        raise ValueError(
            f"{name} holds {held[0]} elements, but the shape {shape} with strides {strides} "
            f"at offset {offset} reaches elements {offset + low} to {offset + high - 1}"
        )
    if (step := flat.strides[0] if high else 0) not in in_bytes:
        in_bytes[step] = stretch(shape, tuple(stride * step for stride in strides), len(shape))
    matrices = restride(flat, shape, in_bytes[step], offset * step)
    return matrices if site is NUMPY else Held(site, matrices)
