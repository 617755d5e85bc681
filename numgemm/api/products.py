"""The products that find their operands elsewhere: in the windows of `a`, or among the matrices of `b`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, Unpack, overload

from numgemm.api.fused import fuse
from numgemm.api.lazy import door
from numgemm.api.signatures import (
    Activations,
    ConvOptions,
    Device,
    DTypeLike,
    HostLike,
    IndexedOptions,
    LibraryArray,
    NDArray,
    Out,
    Padding,
    PerAxis,
)
from numgemm.calls.post_ops import PostOp
from numgemm.core.arrays import Label
from numgemm.lowering.windows import Sliding
from numgemm.ops import conv as conv_op
from numgemm.ops import indexed, pairing
from numgemm.ops.contraction import refuse_beside_complex


@functools.cache
def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    return fuse(function)


def _convolve(a: Any, b: Any, bias: Any, options: tuple[Any, ...]) -> Any:
    return conv(a, b, bias=bias, **dict(zip(Sliding._fields, options, strict=True)))


def _pick(a: Any, b: Any, bias: Any, index: Any) -> Any:
    return indexed_matmul(a, b, index, bias=bias)


def _on_complex(function: Callable[..., Any], out: Any, a: Any, b: Any, bias: Any, *rest: Any) -> Any:
    """A fused function takes complex numbers apart, which leaves real products."""
    *_, out_dtype, device, _, last = rest
    refuse_beside_complex(*rest[:-1])
    last = tuple(last) if type(last) is Label else last
    return _fused(function)(a, b, bias, last, out=out, out_dtype=out_dtype, device=device)


_conv = door(conv_op.gather, pairing.conv, complex_form=functools.partial(_on_complex, _convolve))
_indexed_matmul = door(
    indexed.gather, pairing.indexed_matmul, complex_form=functools.partial(_on_complex, _pick)
)


@overload
def conv(a: Any, b: Any, /, *, out: Out, **options: Unpack[ConvOptions]) -> Out: ...
@overload
def conv(a: LibraryArray, b: Any, /, *, out: None = None, **options: Unpack[ConvOptions]) -> LibraryArray: ...
@overload
def conv(a: HostLike, b: HostLike, /, *, out: None = None, **options: Unpack[ConvOptions]) -> NDArray: ...
@overload
def conv(a: Any, b: Any, /, *, out: None = None, **options: Unpack[ConvOptions]) -> Any: ...
def conv(
    a: Any,
    b: Any,
    /,
    *,
    window: PerAxis | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: SupportsIndex = 1,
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
    """Deep learning's convolution, with no flip: a `matmul` whose rows are the windows of `a`.

    `a` is `(N, *spatial, C)` with 1 to 3 spatial axes, `b` is `(*window, C / groups, O)`, and the result is
    `(N, *spatial, O)`. A packed or quantised `b` is that array reshaped to 2-D, beside `window=`.
    `padding` is an integer, an integer or a `(before, after)` pair for each axis, or `"same"`.
    The other keywords are matmul's, but `a_scale` and `a_zero_point` are scalars, and `a_quantize` takes one
    scale for each of the N items.
    """
    return _conv(
        out, a, b, bias, a_scale, b_scale, out_scale, a_zero_point, b_zero_point, out_zero_point,
        post_ops, out_dtype, device, a_quantize, conv_op.options(window, stride, padding, dilation, groups),
    )  # fmt: skip


@overload
def indexed_matmul(a: Any, b: Any, index: Any, /, *, out: Out, **options: Unpack[IndexedOptions]) -> Out: ...
@overload
def indexed_matmul(
    a: LibraryArray, b: Any, index: Any, /, *, out: None = None, **options: Unpack[IndexedOptions]
) -> LibraryArray: ...
@overload
def indexed_matmul(
    a: HostLike, b: HostLike, index: Any, /, *, out: None = None, **options: Unpack[IndexedOptions]
) -> NDArray: ...
@overload
def indexed_matmul(
    a: Any, b: Any, index: Any, /, *, out: None = None, **options: Unpack[IndexedOptions]
) -> Any: ...
def indexed_matmul(
    a: Any,
    b: Any,
    index: Any,
    /,
    *,
    bias: Any = None,
    a_quantize: Activations = None,
    post_ops: Sequence[PostOp] = (),
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """`out[i] = a[i] @ b[index[i]] + bias[index[i]]`: each row times the matrix that its index picks.

    `a` is `(..., K)`, `b` is `(E, K, N)`, plain, quantised or packed, and `bias` is `(E, N)`. `index`
    broadcasts with `a.shape[:-1]`. Types and post-ops are matmul's. For an index outside 0 to E - 1 the CPU
    raises `ValueError`, and a GPU gives a row of NaN, or of 0 for integers.
    """
    return _indexed_matmul(
        out, a, b, bias, None, None, None, None, None, None, post_ops, out_dtype, device, a_quantize, index
    )
