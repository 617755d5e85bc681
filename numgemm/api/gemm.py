"""`gemm`: the BLAS-style door, which builds strided views of flat buffers."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from numgemm.api.functions import matmul
from numgemm.api.signatures import Device, Out
from numgemm.calls.call import Held, shape_and_type, view_as_stored, view_to_write
from numgemm.calls.labels import require_agreement
from numgemm.calls.post_ops import Beta, PostOp, as_real
from numgemm.containers.quantized import check_zero_point
from numgemm.core.arrays import restride
from numgemm.core.cache import MEMO_SIZE
from numgemm.core.dynamo import untraced
from numgemm.core.strides import Shape, Strides, as_index, extent, get_strides, may_overlap_itself, stretch
from numgemm.core.tensors import note_written
from numgemm.cpu.sites import NUMPY
from numgemm.ops import pairing
from numgemm.ops.pairing import foreign_operands, has_labels

Transpose = bool | Literal["N", "T", "n", "t"]


class _Window(NamedTuple):
    """Where matrices lie in a flat buffer, in elements."""

    shape: Shape
    strides: Strides
    low: int
    high: int
    in_bytes: dict[int, Strides]  # the strides, for each step of the buffer that has been seen


@untraced
def gemm(
    transa: Transpose,
    transb: Transpose,
    m: int,
    n: int,
    k: int,
    a: Any,
    lda: int,
    b: Any,
    ldb: int,
    c: Out,
    ldc: int,
    *,
    order: Literal["C", "F"] = "C",
    alpha: float = 1.0,
    beta: float = 0.0,
    batch: int | None = None,
    stride_a: int | None = None,
    stride_b: int | None = None,
    stride_c: int | None = None,
    offset_a: int = 0,
    offset_b: int = 0,
    offset_c: int = 0,
    bias: Any = None,
    bias_mask: int = 0,
    offset_bias: int = 0,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    c_zero_point: Any = None,
    c_zero_point_mask: int = 0,
    post_ops: Sequence[PostOp] = (),
    device: Device = None,
) -> Out:
    """`c = post_ops(alpha * op(a) @ op(b) + bias + beta * c) + c_zero_point`, as in BLAS.

    `op` transposes if asked ("T" or true, not "N"), and takes off the operand's zero point.
    `order` is "C" for row-major buffers and "F" for column-major ones.
    The buffers are 1-D, and offsets and strides count elements. Masks index the logical `(m, n)`,
    or `(batch, m, n)`, as in `get_strides`. It works in place and returns `c`.
    """
    sizes = transa, transb, m, n, k, lda, ldb, ldc, order, batch, stride_a, stride_b, stride_c
    try:
        left, right, result = _windows(*sizes)
    except TypeError:  # one may be unhashable, such as a 0-D array
        left, right, result = _windows.__wrapped__(*sizes)
    buffers = a, b, bias, c_zero_point
    a, b, out = _cut("a", a, left, offset_a), _cut("b", b, right, offset_b), _cut("c", c, result, offset_c)
    alpha, beta = as_real("alpha", alpha), as_real("beta", beta)
    if beta != 0 and isinstance(post_ops, list | tuple):
        post_ops = (_beta(beta), *post_ops)
    if c_zero_point is not None:
        check_zero_point("c_zero_point", c_zero_point, None)
        c_zero_point = _masked("c_zero_point", c_zero_point, c_zero_point_mask, 0, result.shape)
    bias = None if bias is None else _masked("bias", bias, bias_mask, offset_bias, result.shape)
    if "pandas" in sys.modules and has_labels(
        foreign_operands((*buffers, a_zero_point, b_zero_point, post_ops))
    ):
        masks = [
            mask if x is not None else 0 for mask, x in ((bias_mask, bias), (c_zero_point_mask, c_zero_point))
        ]
        windows = left, right, *[_masked_window(int(mask), result.shape) for mask in masks]
        parts = zip(
            ("a", "b", "bias", "c_zero_point"),
            buffers,
            (offset_a, offset_b, offset_bias, 0),
            windows,
            strict=True,
        )
        cut = [(name, x, offset, window.shape, window.strides) for name, x, offset, window in parts]
        require_agreement(pairing.gemm(cut, a_zero_point, b_zero_point, post_ops))
    matmul(
        a,
        b,
        bias=bias,
        a_scale=None if alpha == 1 else alpha,
        a_zero_point=a_zero_point,
        b_zero_point=b_zero_point,
        out_zero_point=c_zero_point,
        post_ops=post_ops,
        out=out,
        device=device,
    )
    if type(out) is Held:
        note_written(c)
    return c


_beta = functools.lru_cache(maxsize=16)(Beta)


@functools.lru_cache(maxsize=MEMO_SIZE, typed=True)
def _windows(*sizes: Any) -> tuple[_Window, _Window, _Window]:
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
) -> _Window:
    lines, length = shape if by_rows else shape[::-1]
    leading = as_index(f"ld{name}", leading, least=max(length, 1))
    if stride is not None and not stack:
        raise ValueError(f"stride_{name} is {stride}, but batch is not given")
    stride = lines * leading if stride is None else as_index(f"stride_{name}", stride, least=None)
    strides = (stride,) * len(stack) + ((leading, 1) if by_rows else (1, leading))
    if name == "c" and may_overlap_itself(stack + shape, strides, 1):
        raise ValueError(f"the matrices of c overlap each other: stride_c is {stride} and ldc is {leading}")
    return _window(stack + shape, strides)


def _window(shape: Shape, strides: Strides) -> _Window:
    return _Window(shape, strides, *extent(shape, strides, 1), {})


def _masked(name: str, buffer: Any, mask: int, offset: int, shape: Shape) -> Any:
    mask, offset = as_index(f"{name}_mask", mask), as_index(f"offset_{name}", offset)
    if mask >> len(shape):
        raise ValueError(f"{name}_mask is {mask:#b}, which names an axis that the shape {shape} lacks")
    if not mask and not offset and not shape_and_type(name, buffer)[0]:
        return buffer
    return _cut(name, buffer, _masked_window(mask, shape), offset)


@functools.lru_cache(maxsize=MEMO_SIZE)
def _masked_window(mask: int, shape: Shape) -> _Window:
    return _window(shape, get_strides(mask, shape))


def _cut(name: str, buffer: Any, window: _Window, offset: int) -> Any:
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
