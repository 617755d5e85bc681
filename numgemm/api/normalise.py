"""The signatures of `softmax` and the norms."""

from __future__ import annotations

from typing import Any, Unpack, overload

from numgemm.api.lazy import door
from numgemm.api.repeat_keys import by_value
from numgemm.api.signatures import Device, DTypeLike, LibraryArray, NDArray, Out, ResultOptions
from numgemm.ops import normalise, pairing

_softmax, _layer_norm, _rms_norm = (
    door(gather, pairing.normalise, f"normalise.{name}")
    for name, gather in (
        ("softmax", normalise.gather_softmax),
        ("layer_norm", normalise.gather_layer_norm),
        ("rms_norm", normalise.gather_rms_norm),
    )
)


class NormOptions(ResultOptions, total=False):
    eps: float


@overload
def softmax(x: Any, /, axis: int = -1, *, out: Out, **options: Unpack[ResultOptions]) -> Out: ...
@overload
def softmax(
    x: LibraryArray, /, axis: int = -1, *, out: None = None, **options: Unpack[ResultOptions]
) -> LibraryArray: ...
@overload
def softmax(x: Any, /, axis: int = -1, *, out: None = None, **options: Unpack[ResultOptions]) -> NDArray: ...
def softmax(
    x: Any, /, axis: int = -1, *, out_dtype: DTypeLike = None, out: Any = None, device: Device = None
) -> Any:
    """`exp(x) / sum(exp(x))` along `axis`, in `x`'s float type. A row that is all -inf gives zeros."""
    along = None if type(axis) is int and axis == -1 else by_value(axis)
    return _softmax(out, x, None, None, None, along, out_dtype, device)


@overload
def layer_norm(
    x: Any, /, weight: Any = None, bias: Any = None, *, out: Out, **options: Unpack[NormOptions]
) -> Out: ...
@overload
def layer_norm(
    x: LibraryArray,
    /,
    weight: Any = None,
    bias: Any = None,
    *,
    out: None = None,
    **options: Unpack[NormOptions],
) -> LibraryArray: ...
@overload
def layer_norm(
    x: Any, /, weight: Any = None, bias: Any = None, *, out: None = None, **options: Unpack[NormOptions]
) -> NDArray: ...
def layer_norm(
    x: Any,
    /,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis, in `x`'s float type."""
    return _layer_norm(out, x, weight, bias, eps, None, out_dtype, device)


@overload
def rms_norm(x: Any, /, weight: Any = None, *, out: Out, **options: Unpack[NormOptions]) -> Out: ...
@overload
def rms_norm(
    x: LibraryArray, /, weight: Any = None, *, out: None = None, **options: Unpack[NormOptions]
) -> LibraryArray: ...
@overload
def rms_norm(
    x: Any, /, weight: Any = None, *, out: None = None, **options: Unpack[NormOptions]
) -> NDArray: ...
def rms_norm(
    x: Any,
    /,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axis, in `x`'s float type."""
    return _rms_norm(out, x, weight, None, eps, None, out_dtype, device)
