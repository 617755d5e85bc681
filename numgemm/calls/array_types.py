"""The one rule on array types: kernels read bare numbers where they lie, so those must be all that is meant.

Every operand that is not a plain NumPy array passes through `admit`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from typing import Any

import numpy as np

from numgemm.calls.placement import site_of
from numgemm.core.site import Site
from numgemm.core.tensors import check_tensor, is_tensor, why_read_only
from numgemm.cpu.sites import NUMPY

# The types whose arithmetic numgemm follows, and how to get one from an instance of a subclass.
_BASES = {
    ("numpy", "ndarray"): "np.asarray({})",
    ("torch", "Tensor"): "{}.as_subclass(torch.Tensor)",
    ("cupy", "ndarray"): "{}.view(type=cupy.ndarray)",
    ("dpnp", "ndarray"): "{}.get_array()",
    ("builtins", "float"): "float({})",
    ("builtins", "int"): "int({})",
}
_OPERATORS = "add sub mul matmul truediv floordiv mod pow".split()
_ARITHMETIC = [
    *(f"__{side}{op}__" for op in _OPERATORS for side in ("", "r", "i")),
    *"__array_ufunc__ __array_function__ __torch_function__ __neg__ __abs__".split(),
    *"sum mean var std max min".split(),
]

_NESTS = (list, tuple, deque)
_BARE = frozenset((bool, int, float, complex, np.ndarray))
_HOST_READS = (1, 3, 8, 11)  # DLPack's codes for the CPU, CUDA's and ROCm's pinned memory, and Apple's GPUs


def _is_instance(value: Any, module: str, *names: str) -> bool:
    """Without importing the library."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple([getattr(library, name, ()) for name in names]))


def is_pandas(value: Any) -> bool:
    return _is_instance(value, "pandas", "Series", "DataFrame")


def is_xarray(value: Any) -> bool:
    return _is_instance(value, "xarray", "DataArray", "Variable")


def unwrapped(value: Any) -> Any:
    """An xarray object counts as the array that it holds."""
    return value.data if "xarray" in sys.modules and is_xarray(value) else value


def is_lazy(value: Any) -> bool:
    return _is_instance(unwrapped(value), "dask.array", "Array")


def is_lazy_type(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("dask.array"), "Array", ()))


def admit(name: str, value: Any) -> tuple[Site, Any]:
    """Where an operand lives, and what that site is to read. A Dask array comes back uncomputed."""
    value = unwrapped(value)
    require_plain_arithmetic(name, value)
    site = site_of(value)
    kind: type = type(value)
    if site is not NUMPY or _base_of(kind) or is_pandas(value):
        return site, value
    if isinstance(value, _NESTS):
        _admit_items(name, value)
    elif is_lazy(value):
        _admit_part(f"each block of {name}", value._meta)
    elif device := _device_out_of_reach(value):
        raise TypeError(
            f"{name} is a {type(value).__name__} of {getattr(value, 'dtype', 'numbers')} on {device}, where "
            f"numgemm cannot read it: hand it over with torch.from_dlpack, cupy.from_dlpack or "
            f"dpnp.from_dlpack, or copy it to the host with np.asarray"
        )
    elif hasattr(value, "__array__") and not isinstance(value, np.generic):
        value = np.asanyarray(value)  # a netCDF variable, for one, gives a masked array
        require_plain_arithmetic(name, value)
    return site, value


def _admit_items(name: str, nest: Any) -> None:
    waiting, seen = [nest], {id(nest)}  # a list may hold itself
    while waiting:
        items = waiting.pop()
        if all(x in _BARE or issubclass(x, np.generic) for x in set(map(type, items))):
            continue
        for item in items:
            if not isinstance(item, _NESTS):
                _admit_part(f"an item of {name}", item)
            elif id(item) not in seen:
                seen.add(id(item))
                waiting.append(item)


def _admit_part(name: str, part: Any) -> None:
    """NumPy joins the parts of an operand, on the host."""
    if (device := admit(name, part)[0].device) != "cpu":
        raise TypeError(f"{name} is on {device}, and would be copied to the host: pass one array on {device}")


def require_plain_arithmetic(name: str, value: Any) -> None:
    kind: type = type(value)
    if base := _base_of(kind):
        if not _overrides_arithmetic(kind) or why_read_only(kind):
            return
    elif not _holds(value, "unit", "units", "mask"):
        return
    if is_tensor(value):
        check_tensor(name, value)  # which knows PyTorch's own subclasses
    described = f"{name} is a {kind.__name__}"
    if _holds(value, "unit", "units"):
        plain = "magnitude" if hasattr(value, "magnitude") else "value" if hasattr(value, "value") else "data"
        raise TypeError(
            f"{described}, whose units would be lost: convert it to those you mean, and pass its .{plain}"
        )
    if _holds(value, "mask"):
        raise TypeError(f"{described}, a masked array, whose mask would be lost: pass its .filled(value)")
    assert base is not None
    raise TypeError(
        f"{described}, which has arithmetic of its own: for plain values, pass {_BASES[base].format(name)}"
    )


@functools.lru_cache(maxsize=256)
def _base_of(kind: type) -> tuple[str, str] | None:
    if issubclass(kind, np.generic):  # np.float64 is a float
        return None
    return next((x for x in _BASES if issubclass(kind, getattr(sys.modules.get(x[0]), x[1], ()))), None)


@functools.lru_cache(maxsize=256)
def _overrides_arithmetic(kind: type) -> bool:
    module, name = _base_of(kind) or ("", "")
    base = getattr(sys.modules[module], name)
    # `nn.Parameter` switches PyTorch's hook off with this.
    switched_off = getattr(
        getattr(sys.modules.get("torch"), "_C", None), "_disabled_torch_function_impl", None
    )

    def definition(owner: type, method: str) -> Any:
        return next((vars(x)[method] for x in owner.__mro__ if method in vars(x)), None)

    return any(
        (own := definition(kind, method)) is not definition(base, method)
        and (not own or own is not switched_off)
        for method in _ARITHMETIC
    )


def _holds(value: Any, *attributes: str) -> bool:
    """Whether it has one that is neither a method nor made up by `__getattr__`, as a frame's columns are."""
    own = getattr(value, "__dict__", ())
    found = (getattr(value, x, None) for x in attributes if x in own or hasattr(type(value), x))
    return any(x is not None and not callable(x) for x in found)


def _device_out_of_reach(value: Any) -> str | None:
    """Of an array that no site has claimed, and that NumPy would copy from a device without a word."""
    if _is_instance(value, "jax", "Array"):  # DLPack cannot describe one that is on several devices
        return next((str(device) for device in value.devices() if device.platform != "cpu"), None)
    with contextlib.suppress(AttributeError, BufferError, TypeError):  # DLPack cannot describe every array
        if (code := int(value.__dlpack_device__()[0])) not in _HOST_READS:
            return f"a device of DLPack's type {code}"
    return None
