"""The signatures of `einsum` and `tensordot`, and the `transpose` that opt_einsum needs beside them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex, Unpack, overload

import numpy as np

from numgemm.api.lazy import door
from numgemm.api.repeat_keys import by_value
from numgemm.api.signatures import Device, DTypeLike, HostLike, LibraryArray, NDArray, Out, ResultOptions
from numgemm.core.tensors import is_tensor
from numgemm.ops import contraction, pairing
from numgemm.ops.subscripts import distinct_axes, from_lists, integers, plain_axes

_einsum = door(contraction.gather_einsum, pairing.einsum, "contractions.einsum")
_tensordot = door(contraction.gather_tensordot, pairing.tensordot, "contractions.tensordot")

AxesLike = SupportsIndex | Sequence[SupportsIndex | Sequence[SupportsIndex]]


class EinsumOptions(ResultOptions, total=False):
    dtype: DTypeLike
    optimize: Any


@overload
def einsum(subscripts: Any, /, *operands: Any, out: Out, **options: Unpack[EinsumOptions]) -> Out: ...
@overload
def einsum(
    subscripts: str, /, *operands: LibraryArray, out: None = None, **options: Unpack[EinsumOptions]
) -> LibraryArray: ...
@overload
def einsum(
    subscripts: str, /, *operands: HostLike, out: None = None, **options: Unpack[EinsumOptions]
) -> NDArray: ...
@overload
def einsum(subscripts: Any, /, *operands: Any, out: None = None, **options: Unpack[EinsumOptions]) -> Any: ...
def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    dtype: DTypeLike = None,
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
    optimize: Any = True,
) -> Any:
    """`np.einsum`, as a new C-ordered array. Two operands have `matmul`'s types.

    Three or more are contracted in a good order, whatever `optimize` says. Their integers are summed in
    64 bits, and their floats in float32 at least.

    `dtype` is NumPy's: the type to compute in, to which every operand must cast safely. Its integers wrap.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = from_lists((subscripts, *operands))
    return _einsum(out, subscripts, operands, dtype, out_dtype, device)


@overload
def tensordot(
    a: Any, b: Any, /, axes: AxesLike = 2, *, out: Out, **options: Unpack[ResultOptions]
) -> Out: ...
@overload
def tensordot(
    a: LibraryArray, b: Any, /, axes: AxesLike = 2, *, out: None = None, **options: Unpack[ResultOptions]
) -> LibraryArray: ...
@overload
def tensordot(
    a: Any, b: Any, /, axes: AxesLike = 2, *, out: None = None, **options: Unpack[ResultOptions]
) -> NDArray: ...
def tensordot(
    a: Any,
    b: Any,
    /,
    axes: AxesLike = 2,
    *,
    out_dtype: DTypeLike = None,
    out: Any = None,
    device: Device = None,
) -> Any:
    """`np.tensordot`, with `matmul`'s types.

    It sums over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes.
    """
    return _tensordot(out, a, b, by_value(plain_axes(axes)), out_dtype, device)


def transpose(a: Any, axes: Sequence[SupportsIndex] | None = None) -> Any:
    """A view of `a`, in its own library, with its axes in this order. By default they are reversed."""
    rank = np.ndim(a)
    order = list(range(rank))[::-1] if axes is None else distinct_axes("a", integers(axes), rank)
    if len(order) != rank:
        raise ValueError(f"axes {axes} must name each of the {rank} dimensions of a")
    if is_tensor(a):
        return a.permute(order)
    if type(a).__name__ == "usm_ndarray":  # of dpnp.tensor, or of dpctl.tensor before that
        return sys.modules[type(a).__module__.rpartition(".")[0]].permute_dims(a, order)
    return np.transpose(a, order)
