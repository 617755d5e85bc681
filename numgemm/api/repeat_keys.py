"""What each kind of argument adds to the key of a call, beyond the kinds that the native walk knows.

A reader turns an argument into simpler ones. It lists arrays and numbers in the order in which the full
path gathers them, and puts all else that the full path looks at into a string or a `Label`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from numgemm.calls.call import Held
from numgemm.calls.chain import TracedPostOp
from numgemm.calls.placement import site_of
from numgemm.calls.post_ops import Accumulate, Beta, Binary, Eltwise, Prelu
from numgemm.containers.packed import PackedMatrix, PackedValues
from numgemm.containers.quantized import Quantized
from numgemm.core.arrays import ENDLESS, Array, Label, Sketch, address
from numgemm.core.cache import imported
from numgemm.core.site import Site
from numgemm.cpu.sites import NUMPY
from numgemm.ops.matmul import Parts

Reader = Callable[[Any], Any] | str  # or the name of an attribute

_new = tuple.__new__  # a named tuple's own constructor is a Python function
_IMMUTABLE = (int, np.generic)


def _sketch(site: Site, array: Array) -> Sketch:
    size, owner = array.dtype.itemsize, getattr(array, "owner", array)
    return _new(
        Sketch, (address(array), array.shape, array.strides, 1, size, ENDLESS, (site, array.dtype), owner)
    )


def _read_held(x: Held) -> Any:
    if x.sketch is None:
        x.sketch = x.array if x.site is NUMPY and x.array.shape else _sketch(x.site, x.array)
    return x.sketch


def _read_scalar(x: Any) -> Any:
    return x.dtype.str, x.dtype.char, x.item()


def _read_tensor(x: Any) -> Any:
    shape, start, size, is_cpu = x.shape, x.data_ptr(), x.itemsize, x.is_cpu
    if x.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError("it needs gradients")
    label = x.dtype, x.is_neg(), x.is_conj(), None if is_cpu else x.device
    if not shape and is_cpu:
        return Label(label), x.item()
    skipped = x.storage_offset() * size  # a storage that was freed starts at 0
    room = x.untyped_storage().nbytes() - skipped if start > skipped else 0
    return _new(Sketch, (start, shape, x.stride(), size, size, room, label, x))


def _read_cupy(x: Any) -> Sketch:
    memory = x.data
    return _new(
        Sketch, (memory.ptr, x.shape, x.strides, 1, x.itemsize, ENDLESS, (x.dtype, memory.device_id), x)
    )


def _read_dpnp(x: Any) -> Sketch:
    array = x.get_array()
    size, label = array.itemsize, (array.dtype, array.sycl_queue, array.flags.writable, type(array.usm_data))
    return _new(Sketch, (array._pointer, array.shape, array.strides, size, size, ENDLESS, label, array))


def _read_device_array(x: Any) -> Sketch:
    if (site := site_of(x)).device == "cpu":
        raise TypeError("only the full path reads it")
    return _sketch(site, site.view("", x))


def _read_function(x: Any) -> Any:
    if (traced := imported("numgemm.capture.post_ops").recall(x)) is None:
        raise TypeError("only the full path traces it")
    return traced.label, traced.constants


def _as_label(x: Any) -> Label:
    return Label((x,))


class _Readers(dict[type, Reader]):
    def __missing__(self, kind: type) -> Reader:
        name = f"{kind.__module__}.{kind.__name__}"
        if issubclass(kind, np.generic):
            reader: Reader = _read_scalar
        elif issubclass(kind, np.dtype) or name in ("torch.dtype", "torch.device"):
            reader = _as_label
        elif name in ("torch.Tensor", "torch.nn.parameter.Parameter", "numgemm.torch.ties.TiedParameter"):
            reader = _read_tensor
        elif name == "cupy.ndarray":
            reader = _read_cupy
        elif name == "dpnp.dpnp_array.dpnp_array":
            reader = _read_dpnp
        elif hasattr(kind, "__cuda_array_interface__") or hasattr(kind, "__sycl_usm_array_interface__"):
            reader = _refuse if hasattr(kind, "__torch_function__") else _read_device_array
        elif any("__call__" in vars(base) for base in kind.__mro__):
            reader = _read_function
        else:
            return _refuse
        self[kind] = reader  # which keeps the type alive, since a key holds its address
        return reader


def _refuse(x: Any) -> None:
    raise TypeError("only the full path reads it")


_READERS = _Readers(
    {
        Accumulate: "_numbers",
        Beta: "_numbers",
        Binary: attrgetter("op", "operand"),
        Eltwise: attrgetter("_function", "_numbers"),
        Held: _read_held,
        PackedMatrix: "_whole",
        PackedValues: attrgetter("label", "data", "sums"),
        Parts: lambda x: (str(x.group_size), x.values, x.scale, x.zero_point, x.offset),
        Prelu: "slope",
        Quantized: attrgetter("_group_label", "values", "scale", "zero_point", "offset"),
        TracedPostOp: attrgetter("label", "constants"),
        np.memmap: np.asarray,
        np.ndarray: _read_scalar,  # a 0-D one
        type: _as_label,
    }
)


def by_value(option: Any) -> tuple[Any, ...]:
    """For a size, such as `group_size`, which the key must hold. The full path takes its first item."""
    if isinstance(option, _IMMUTABLE):
        return Label((option, type(option).__name__))
    return option, object()  # a tensor's value can change under its hash, and no walk reads an `object`


@functools.cache
def walk() -> tuple[Callable[[Any], tuple[Hashable, bytes]], Callable[[tuple[Any, ...]], Any]]:
    """`split_key` and the walk. It is compiled on first use, which keeps `import numgemm` quick."""
    key_walk = imported("numgemm.cpu.runtime.key_walk")
    return key_walk.split_key, key_walk.walker(_READERS)
