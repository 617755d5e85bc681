"""`gemm`: the BLAS-style door, which builds strided views of flat buffers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any, Literal

from numgemm.api.buffers import cut, masked, masked_window, windows_of
from numgemm.api.functions import matmul
from numgemm.api.signatures import Device, Out
from numgemm.calls.call import Held
from numgemm.calls.labels import require_agreement
from numgemm.calls.post_ops import Beta, PostOp, as_real
from numgemm.containers.quantized import check_zero_point
from numgemm.core.dynamo import untraced
from numgemm.core.tensors import note_written
from numgemm.ops import pairing
from numgemm.ops.pairing import foreign_operands, has_labels

Transpose = bool | Literal["N", "T", "n", "t"]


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
        left, right, result = windows_of(*sizes)
    except TypeError:  # one may be unhashable, such as a 0-D array
        left, right, result = windows_of.__wrapped__(*sizes)
    buffers = a, b, bias, c_zero_point
    a, b, out = cut("a", a, left, offset_a), cut("b", b, right, offset_b), cut("c", c, result, offset_c)
    alpha, beta = as_real("alpha", alpha), as_real("beta", beta)
    if beta != 0 and isinstance(post_ops, list | tuple):
        post_ops = (_beta(beta), *post_ops)
    if c_zero_point is not None:
        check_zero_point("c_zero_point", c_zero_point, None)
        c_zero_point = masked("c_zero_point", c_zero_point, c_zero_point_mask, 0, result.shape)
    bias = None if bias is None else masked("bias", bias, bias_mask, offset_bias, result.shape)
    if "pandas" in sys.modules and has_labels(
        foreign_operands((*buffers, a_zero_point, b_zero_point, post_ops))
    ):
        masks = [
            mask if x is not None else 0 for mask, x in ((bias_mask, bias), (c_zero_point_mask, c_zero_point))
        ]
        windows = left, right, *[masked_window(int(mask), result.shape) for mask in masks]
        parts = zip(
            ("a", "b", "bias", "c_zero_point"),
            buffers,
            (offset_a, offset_b, offset_bias, 0),
            windows,
            strict=True,
        )
        spans = [(name, x, offset, window.shape, window.strides) for name, x, offset, window in parts]
        require_agreement(pairing.gemm(spans, a_zero_point, b_zero_point, post_ops))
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
