"""Views a complex array as a real one whose last axis holds the two parts, and back, in its own library."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from numgemm.calls.array_types import admit
from numgemm.core.dtypes import FLOAT32, FLOAT64, DType
from numgemm.core.tensors import check_tensor, is_tensor

_PARTS = {"complex64": FLOAT32, "complex128": FLOAT64}


def part_type(dtype: Any) -> DType | None:
    """Of the complex type that `dtype` spells, in NumPy's way or PyTorch's. None for any other."""
    if type(dtype).__module__ == "torch":
        return _PARTS.get(str(dtype).removeprefix("torch."))
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError):
        return None
    return _PARTS.get(parsed.name) if parsed.kind == "c" else None


def is_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    dtype = getattr(value, "dtype", None)
    return isinstance(value, complex) if dtype is None else part_type(dtype) is not None


def as_parts(name: str, value: Any, to_write: bool = False) -> Any:
    """What has no such view comes back as it is, and its site refuses it."""
    given, (site, value) = value, admit(name, value)
    if to_write and value is not given:
        return given
    if is_tensor(value):
        check_tensor(name, value)
        if to_write and value.is_conj():
            raise TypeError(f"{name} is lazily conjugated: pass its clone()")
        return sys.modules["torch"].view_as_real(value.resolve_conj())
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        part = _PARTS[value.dtype.name]
        return cupy.ndarray((*value.shape, 2), part, value.data, (*value.strides, part.itemsize))
    if hasattr(type(value), "__sycl_usm_array_interface__"):
        strides = (*[2 * step for step in _usm_array(value).strides], 1)
        offset = 2 * value.__sycl_usm_array_interface__.get("offset", 0)
        return _usm_view(value, (*value.shape, 2), _PARTS[value.dtype.name], strides, offset)
    if site.device != "cpu" or (to_write and not isinstance(value, np.ndarray)):
        return value
    array = np.asarray(value)
    return array[..., None].view(array.real.dtype)


def from_parts(parts: Any) -> Any:
    """Of a new, C-ordered array."""
    if is_tensor(parts):
        return sys.modules["torch"].view_as_complex(parts)
    dtype = np.dtype(f"c{2 * parts.dtype.itemsize}")
    if hasattr(type(parts), "__sycl_usm_array_interface__"):
        return _usm_view(parts, parts.shape[:-1], dtype, None, 0)
    return parts.view(dtype).reshape(parts.shape[:-1])[()]


def _usm_array(value: Any) -> Any:
    """Its strides count elements, which dpnp's own no longer do."""
    return value.get_array() if hasattr(value, "get_array") else value


def _usm_view(value: Any, shape: Any, dtype: DType, strides: Any, offset: int) -> Any:
    array = _usm_array(value)
    view = type(array)(shape, dtype, buffer=array.usm_data, strides=strides, offset=offset)
    view.flags["W"] = value.flags["W"]
    return view if value is array else type(value)._create_from_usm_ndarray(view)
