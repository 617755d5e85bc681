"""The public functions: their signatures, and the way each reaches its full path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsIndex, Unpack, overload

from numgemm.api.lazy import door
from numgemm.api.repeat_keys import by_value
from numgemm.api.repeats import Repeats
from numgemm.api.signatures import (
    Activations,
    AttentionOptions,
    BinaryOptions,
    Device,
    DTypeLike,
    HostLike,
    LibraryArray,
    MatmulOptions,
    NDArray,
    Out,
    ResultOptions,
    TopKOptions,
)
from numgemm.calls.post_ops import BinaryOp, PostOp
from numgemm.containers.quantized import Quantized
from numgemm.lowering.quantization import Per
from numgemm.ops import attention as attention_op
from numgemm.ops import binary as binary_op
from numgemm.ops import contraction, pairing
from numgemm.ops import quantize as quantize_op
from numgemm.ops import sum as sum_op
from numgemm.ops import top_k as top_k_op

_attention = door(attention_op.gather, pairing.attention)
_matmul = door(contraction.gather_matmul, pairing.matmul, "arrays.matmul")
_binary = door(binary_op.gather, pairing.binary, "arrays.binary")
_sum = door(sum_op.gather, pairing.sum, "arrays.sum")
_quantize = Repeats(quantize_op.gather).run
_top_k = door(top_k_op.gather, pairing.matmul, "top_k.top_k")


@overload
def matmul(a: Any, b: Any, /, *, out: Out, **options: Unpack[MatmulOptions]) -> Out: ...
@overload
def matmul(
    a: LibraryArray, b: Any, /, *, out: None = None, **options: Unpack[MatmulOptions]
) -> LibraryArray: ...
@overload
def matmul(a: HostLike, b: HostLike, /, *, out: None = None, **options: Unpack[MatmulOptions]) -> NDArray: ...
@overload
def matmul(a: Any, b: Any, /, *, out: None = None, **options: Unpack[MatmulOptions]) -> Any: ...
def matmul(
    a: Any,
    b: Any,
    /,
    *,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_scale: Any = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out_zero_point: Any = None,
    a_quantize: Activations = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """The matrix product, with `np.matmul`'s shapes, for every real dtype, complex64 and complex128.

    1. `acc = sum over k of (a - a_zero_point) * (b - b_zero_point)`
    2. `x = acc * a_scale * b_scale + bias`
    3. each of `post_ops`, in order
    4. `x = x / out_scale + out_zero_point`
    5. store; to an integer type, round half to even, saturate, and store NaN as 0

    Either operand may be a `Quantized`, and `b` a `PackedMatrix`. Products of 8-bit integers are
    exact. The result is in `a`'s library and on its device, wherever `device` has the work run.
    `a_quantize="int8"` or `"uint8"` first quantises each row of a float `a`, for a `b` of integers or 4-bit
    floats.
    Beside a `b` in groups, each row has a scale for each group.

    A post-op is an `Eltwise`, `Binary`, `Accumulate` or `Prelu`, a function of one float, or one of
    the names abs, clip, elu, exp, gelu, gelu_erf, gelu_tanh, hardsigmoid, hardswish, linear, log, logistic,
    mish, pow, relu, round, sigmoid, silu, soft_relu, softplus, sqrt, square, swish and tanh.
    """
    return _matmul(
        out, a, b, bias, a_scale, b_scale, out_scale, a_zero_point, b_zero_point, out_zero_point,
        post_ops, out_dtype, device, a_quantize,
    )  # fmt: skip


@overload
def top_k(
    a: LibraryArray, b: Any, k: SupportsIndex, /, **options: Unpack[TopKOptions]
) -> tuple[LibraryArray, LibraryArray]: ...
@overload
def top_k(
    a: HostLike, b: HostLike, k: SupportsIndex, /, **options: Unpack[TopKOptions]
) -> tuple[NDArray, NDArray]: ...
@overload
def top_k(a: Any, b: Any, k: SupportsIndex, /, **options: Unpack[TopKOptions]) -> tuple[Any, Any]: ...
def top_k(
    a: Any,
    b: Any,
    k: SupportsIndex,
    /,
    *,
    largest: bool = True,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    a_quantize: Activations = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: DTypeLike = None,
    device: Device = None,
) -> tuple[Any, Any]:
    """The `k` best of each row of `matmul(a, b, ...)`, best first, and their int64 columns.

    Ties go to the lower column, and NaN comes last. The product is never stored.
    """
    return _top_k(
        None, a, b, bias, a_scale, b_scale, None, a_zero_point, b_zero_point, None,
        post_ops, out_dtype, device, a_quantize, by_value(k), by_value(largest),
    )  # fmt: skip


@overload
def attention(q: Any, k: Any, v: Any, /, *, out: Out, **options: Unpack[AttentionOptions]) -> Out: ...
@overload
def attention(
    q: LibraryArray, k: Any, v: Any, /, *, out: None = None, **options: Unpack[AttentionOptions]
) -> LibraryArray: ...
@overload
def attention(
    q: NDArray, k: Any, v: Any, /, *, out: None = None, **options: Unpack[AttentionOptions]
) -> NDArray: ...
@overload
def attention(q: Any, k: Any, v: Any, /, *, out: None = None, **options: Unpack[AttentionOptions]) -> Any: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    /,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """`softmax(scale * q @ k.mT + mask) @ v`, without storing the scores. `scale` is 1 / sqrt(D) by default.

    `q` is `(..., H, M, D)`, `k` is `(..., G, N, D)` and `v` is `(..., G, N, E)`. Head h reads group
    `h // (H // G)`. `mask` is bool, where true means attend, or a float that is added. Row i stands at
    `p = i + N - M`. `causal` lets it see keys up to p, and `window=(left, right)` those from `p - left` to
    `p + right`, where None leaves a side open. A row that sees no key gives zeros.

    `softcap=c` turns each scaled score into `c * tanh(score / c)`, before the mask. `sinks`, of shape `(H,)`,
    is one more score for each head, which joins the softmax and has no value.
    """
    is_causal = None if causal is False else by_value(causal)
    return _attention(out, q, k, v, mask, is_causal, scale, window, softcap, sinks, out_dtype, device)


@overload
def binary(op: BinaryOp, x: Any, y: Any, /, *, out: Out, **options: Unpack[BinaryOptions]) -> Out: ...
@overload
def binary(
    op: BinaryOp, x: LibraryArray, y: Any, /, *, out: None = None, **options: Unpack[BinaryOptions]
) -> LibraryArray: ...
@overload
def binary(
    op: BinaryOp, x: NDArray, y: NDArray | float, /, *, out: None = None, **options: Unpack[BinaryOptions]
) -> NDArray: ...
@overload
def binary(op: BinaryOp, x: Any, y: Any, /, *, out: None = None, **options: Unpack[BinaryOptions]) -> Any: ...
def binary(
    op: BinaryOp,
    x: Any,
    y: Any,
    /,
    *,
    x_scale: Any = None,
    y_scale: Any = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """`post_ops(op(x_scale * x, y_scale * y))`, broadcast as in NumPy and stored as in `matmul`.

    `op` is one of add, sub, mul, div, min, max, ge, gt, le, lt, eq and ne.
    """
    return _binary(out, op, x, y, x_scale, y_scale, post_ops, out_dtype, device)


@overload
def sum(
    arrays: Sequence[Any], /, scales: Any = None, *, out: Out, **options: Unpack[ResultOptions]
) -> Out: ...
@overload
def sum(
    arrays: Sequence[LibraryArray],
    /,
    scales: Any = None,
    *,
    out: None = None,
    **options: Unpack[ResultOptions],
) -> LibraryArray: ...
@overload
def sum(
    arrays: Sequence[NDArray], /, scales: Any = None, *, out: None = None, **options: Unpack[ResultOptions]
) -> NDArray: ...
@overload
def sum(
    arrays: Sequence[Any], /, scales: Any = None, *, out: None = None, **options: Unpack[ResultOptions]
) -> Any: ...
def sum(
    arrays: Sequence[Any],
    /,
    scales: Any = None,
    *,
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """`scales[0] * arrays[0] + scales[1] * arrays[1] + ...`, added in order and converted once."""
    return _sum(out, arrays, scales, out_dtype, device)


def quantize(
    x: Any, /, dtype: DTypeLike = "int8", *, per: Per, group_size: int | None = None, device: Device = None
) -> Quantized:
    """Quantise to 8 or 4 bits, with a float32 scale `per` "tensor", "row" or "column".

    `dtype` is int8, uint8, int4, uint4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn.
    Signed types are symmetric; unsigned ones get a zero point. `group_size=G`, with
    `per="column"` on a matrix or a stack of them, gives every G rows a scale of their own.
    """
    return _quantize(None, x, dtype, per, None if group_size is None else by_value(group_size), device)
