"""The key of a call: all that the full path looks at in its arguments, but for addresses and elements."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast

from numpy import dtype, generic, ndarray

from numgemm.calls.call import Held, view
from numgemm.calls.placement import site_of
from numgemm.calls.post_ops import Accumulate, Beta, Binary, Eltwise, Prelu
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import Quantized
from numgemm.core.arrays import DeviceArray
from numgemm.core.tensors import may_have_tangents, recorder
from numgemm.cpu.sites import NUMPY, TORCH


def listed(items: Any) -> Any:
    """In place of anything but a list, an argument that no shortcut knows."""
    return items if type(items) is tuple or type(items) is list else (...,)


def describe(values: Iterable[Any], key: list[Any], arrays: list[Any], in_full: bool = False) -> bool:
    """Add to the key and collect the arrays. False for an argument that only the full path knows.

    Unless `in_full`, an array on a device may have only what a launch reads: its address and owner.
    """
    for x in values:
        if x is None:
            key.append(None)
        elif (kind := type(x)) is ndarray and (shape := x.shape):
            key.append((shape, x.strides, x.dtype))
            arrays.append(x)
        elif kind is str:
            key.append(x)
        elif kind is float or kind is int or kind is bool:
            key.append((kind, x or str(x)))  # -0.0 equals 0.0
        elif kind in _PARTS:
            label, parts = _PARTS[kind](x)
            key.append((kind, label))
            if not describe(parts, key, arrays, in_full):
                return False
        else:
            try:
                label, array = _glance_for(cast(Hashable, kind))(x)
            except (TypeError, ValueError, RuntimeError):  # the full path says what is wrong, and with what
                return False
            key.append(label)
            if array is not None:
                arrays.append(view("", x)[1] if in_full else array)
    return True


# What each of these brings: a label for the key, and further arguments.
_PARTS: dict[type, Callable[[Any], tuple[Any, Iterable[Any]]]] = {
    **dict.fromkeys((Accumulate, Beta), lambda op: (None, (op.scale, op.zero_point))),
    Binary: lambda op: (op.op, (op.operand,)),
    Eltwise: lambda op: (op._function, op._numbers),
    PackedMatrix: lambda b: ((b._label, b._group_size, b._site, len(b._parts)), b._parts),
    Prelu: lambda op: (None, (op.slope,)),
    Quantized: lambda x: (x.group_size, (x.values, x.scale, x.zero_point)),
}


Glance = Callable[[Any], tuple[Any, Any]]


@functools.lru_cache(maxsize=64)
def _glance_for(kind: Any) -> Glance:
    """A glance gives a value's label and its array, if it has one."""
    if kind is Held:
        return lambda x: ((x.site, x.array.shape, x.array.strides, x.array.dtype), x.array)
    if kind is ndarray or issubclass(kind, generic):
        return lambda x: ((x.dtype, x.tobytes()), None)
    # Finding and viewing a CUDA tensor takes 6 us, of the 20 that a whole small product may.
    name = f"{kind.__module__}.{kind.__name__}"
    if name in ("torch.Tensor", "torch.nn.parameter.Parameter"):
        return _glance_at_tensor
    if name == "cupy.ndarray":
        return _glance_at_cupy
    if name in ("torch.dtype", "torch.device") or issubclass(kind, type | dtype):
        return lambda x: ((kind, x), None)
    return _glance_at_any


def _glance_at_any(x: Any) -> tuple[Any, Any]:
    site = site_of(x)
    if site is NUMPY or site is TORCH:
        raise TypeError("this is not a plain array")
    array = site.view("", x)
    return (site, array.shape, array.strides, array.dtype), array


def _glance_at_tensor(x: Any) -> tuple[Any, Any]:
    if recorder() or may_have_tangents():
        raise TypeError("only the full path knows what PyTorch would miss")
    shape, start = x.shape, x.data_ptr()
    if not shape and x.is_cpu:
        raise TypeError("a scalar on the host is passed by value")
    tracked = x.requires_grad and sys.modules["torch"].is_grad_enabled()
    skipped = x.storage_offset() * x.element_size()
    room = x.untyped_storage().nbytes() - skipped if start > skipped else 0
    label = shape, x.stride(), x.dtype, x.device, start & 7, room, tracked, x.is_neg()
    return label, tuple.__new__(DeviceArray, (start, (), (), None, x))


def _glance_at_cupy(x: Any) -> tuple[Any, Any]:
    start = (memory := x.data).ptr
    label = x.shape, x.strides, x.dtype, memory.device_id, start & 7
    return label, tuple.__new__(DeviceArray, (start, (), (), None, x))
