"""The types in the public signatures. A library's arrays are told by their methods, so none is imported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Protocol, SupportsIndex, TypedDict, TypeVar

import numpy as np
import numpy.typing as npt

from numgemm.calls.post_ops import PostOp
from numgemm.containers.packed import PackedMatrix


class _TorchTensor(Protocol):
    def data_ptr(self) -> int: ...


class _CupyArray(Protocol):
    def toDlpack(self) -> Any: ...


class _SyclArray(Protocol):
    @property
    def __sycl_usm_array_interface__(self) -> Any: ...


class _DaskArray(Protocol):
    def __dask_graph__(self) -> Any: ...


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class _TorchDevice(Protocol):
    @property
    def index(self) -> int | None: ...


class _SyclPlace(Protocol):
    """A device or a queue."""

    def addressof_ref(self) -> int: ...


class _Writable(Protocol):
    @property
    def shape(self) -> Any: ...


class _Dlpack(Protocol):
    def __dlpack__(self) -> Any: ...


# An array whose own library holds the result.
LibraryArray = TypeVar("LibraryArray", bound=_TorchTensor | _CupyArray | _SyclArray | _DaskArray)
Out = TypeVar("Out", bound=_Writable | _Dlpack)

NDArray = np.ndarray[Any, np.dtype[Any]]
HostLike = NDArray | Sequence[Any] | PackedMatrix
DTypeLike = npt.DTypeLike | _TorchDType | None
Activations = Literal["int8", "uint8"] | None
PerAxis = SupportsIndex | Sequence[SupportsIndex]
Padding = SupportsIndex | Sequence[PerAxis] | Literal["same"]
Device = str | _TorchDevice | _SyclPlace | None


class ResultOptions(TypedDict, total=False):
    out_dtype: DTypeLike
    device: Device


class AttentionOptions(ResultOptions, total=False):
    mask: Any
    causal: bool
    scale: float | None
    window: Sequence[int | None] | None
    softcap: float | None
    sinks: Any


class BinaryOptions(ResultOptions, total=False):
    x_scale: Any
    y_scale: Any
    post_ops: Sequence[PostOp]


class MatmulOptions(ResultOptions, total=False):
    bias: Any
    a_scale: Any
    b_scale: Any
    out_scale: Any
    a_zero_point: Any
    b_zero_point: Any
    out_zero_point: Any
    a_quantize: Activations
    post_ops: Sequence[PostOp]


class ConvOptions(MatmulOptions, total=False):
    window: PerAxis | None
    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: SupportsIndex


class IndexedOptions(ResultOptions, total=False):
    bias: Any
    a_quantize: Activations
    post_ops: Sequence[PostOp]


class TopKOptions(ResultOptions, total=False):
    largest: bool
    bias: Any
    a_scale: Any
    b_scale: Any
    a_zero_point: Any
    b_zero_point: Any
    a_quantize: Activations
    post_ops: Sequence[PostOp]
