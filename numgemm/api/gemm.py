"""`gemm`: the BLAS-style door, which builds strided views of flat buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.api.functions import matmul
from numgemm.calls import chain
from numgemm.calls.call import Held, view, view_to_write
from numgemm.calls.post_ops import Beta, as_real
from numgemm.containers.quantized import check_zero_point
from numgemm.core.arrays import restride
from numgemm.core.strides import Shape, Strides, as_index, extent, get_strides, may_overlap_itself
from numgemm.core.tensors import note_written
from numgemm.cpu.sites import NUMPY


def gemm(
    transa: bool | str,
    transb: bool | str,
    m: int,
    n: int,
    k: int,
    a: Any,
    lda: int,
    b: Any,
    ldb: int,
    c: Any,
    ldc: int,
    *,
    order: str = "C",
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
    post_ops: Sequence[Any] = (),
    device: Any = None,
) -> Any:
    """`c = post_ops(alpha * op(a) @ op(b) + bias + beta * c) + c_zero_point`, as in BLAS.

    `op` transposes if asked, and takes off the operand's zero point.
    The buffers are 1-D, and offsets and strides count elements. Masks index the logical `(m, n)`,
    or `(batch, m, n)`, as in `get_strides`. It works in place and returns `c`.
    """
    if not isinstance(order, str) or order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    m, n, k = as_index("m", m), as_index("n", n), as_index("k", k)
    if max(m, n, k) >= 2**63:
        raise ValueError(f"m, n and k must fit in 64 bits, but are {m}, {n} and {k}")
    stack = () if batch is None else (as_index("batch", batch),)
    by_rows = order == "C"
    left = _matrices("a", a, (m, k), by_rows != _transposed("transa", transa), lda, offset_a, stack, stride_a)
    right = _matrices(
        "b", b, (k, n), by_rows != _transposed("transb", transb), ldb, offset_b, stack, stride_b
    )
    out = _matrices("c", c, (m, n), by_rows, ldc, offset_c, stack, stride_c)
    alpha, beta = as_real("alpha", alpha), as_real("beta", beta)
    check_zero_point("c_zero_point", c_zero_point, None)
    fused = [Beta(beta)] * (beta != 0) + chain.normalise(post_ops)
    matmul(
        left,
        right,
        bias=_masked("bias", bias, bias_mask, offset_bias, (*stack, m, n)),
        a_scale=None if alpha == 1 else alpha,
        a_zero_point=a_zero_point,
        b_zero_point=b_zero_point,
        out_zero_point=_masked("c_zero_point", c_zero_point, c_zero_point_mask, 0, (*stack, m, n)),
        post_ops=fused,
        out=out,
        device=device,
    )
    note_written(c)
    return c


def _transposed(name: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if not isinstance(value, str) or value.upper() not in ("N", "T"):
        raise ValueError(f"{name} must be a bool, 'N' or 'T', not {value!r}")
    return value.upper() == "T"


def _matrices(
    name: str,
    buffer: Any,
    shape: Shape,
    by_rows: bool,
    leading: int,
    offset: int,
    stack: Shape,
    stride: int | None,
) -> Any:
    lines, length = shape if by_rows else shape[::-1]
    leading = as_index(f"ld{name}", leading, least=max(length, 1))
    if stride is not None and not stack:
        raise ValueError(f"stride_{name} is {stride}, but batch is not given")
    stride = lines * leading if stride is None else as_index(f"stride_{name}", stride, least=None)
    strides = (stride,) * len(stack) + ((leading, 1) if by_rows else (1, leading))
    if name == "c" and may_overlap_itself(stack + shape, strides, 1):
        raise ValueError(f"the matrices of c overlap each other: stride_c is {stride} and ldc is {leading}")
    return _window(name, buffer, stack + shape, strides, as_index(f"offset_{name}", offset))


def _masked(name: str, buffer: Any, mask: int, offset: int, shape: Shape) -> Any:
    if buffer is None:
        return None
    mask, offset = as_index(f"{name}_mask", mask), as_index(f"offset_{name}", offset)
    if mask >> len(shape):
        raise ValueError(f"{name}_mask is {mask:#b}, which names an axis that the shape {shape} lacks")
    if not mask and not offset and not view(name, buffer)[1].shape:
        return buffer
    return _window(name, buffer, shape, get_strides(mask, shape), offset)


def _window(name: str, buffer: Any, shape: Shape, strides: Strides, offset: int) -> Any:
    site, flat = view_to_write(name, buffer) if name == "c" else view(name, buffer)
    if len(flat.shape) != 1:
        raise ValueError(f"{name} must be a flat 1-D buffer, not an array of shape {flat.shape}")
    low, high = extent(shape, strides, 1)
    if high > low and (offset + low < 0 or offset + high > flat.shape[0]):
        raise ValueError(
            f"{name} holds {flat.shape[0]} elements, but the shape {shape} with strides {strides} "
            f"at offset {offset} reaches elements {offset + low} to {offset + high - 1}"
        )
    step = flat.strides[0] if high > low else 0
    moving = tuple(stride * step * (size > 1) for size, stride in zip(shape, strides, strict=True))
    window = restride(flat, shape, moving, offset * step)
    return window if site is NUMPY else Held(site, window)
