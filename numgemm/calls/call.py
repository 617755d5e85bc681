"""One call's path: gather its arguments on one device, run it, and hand the result back."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from numgemm.calls.placement import site_named, site_of
from numgemm.core.arrays import Array, DeviceArray, may_overlap, same_elements
from numgemm.core.dlpack import offers_only_dlpack
from numgemm.core.dtypes import (
    BOOL,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    NIBBLES,
    SUPPORTED,
    UINT32,
    UINT64,
    DType,
    narrowest,
    parse_result,
)
from numgemm.core.problems import OUT
from numgemm.core.site import Site
from numgemm.core.strides import MAX_DIMENSIONS, Shape, dense, may_overlap_itself
from numgemm.core.tensors import note_written
from numgemm.cpu.sites import NUMPY, TORCH
from numgemm.lowering import elementwise as engine
from numgemm.lowering import layout as layouts
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Argument, Number, Operand, Prepared

# (site, request, the caller's `out`, the result type that was asked for)
Preparer = Callable[[Site, Any, Operand | None, DType | None], Prepared]


class Held:
    """An array that the package holds at a site. It stands wherever a caller's array does."""

    def __init__(self, site: Site, array: Array) -> None:
        self.site, self.array = site, array


def view(name: str, value: Any) -> tuple[Site, Array]:
    if type(value) is np.ndarray and value.dtype in SUPPORTED:
        return NUMPY, value
    if type(value) is Held:
        return value.site, value.array
    site = site_of(value)
    return site, site.view(name, value)


def view_to_write(name: str, value: Any) -> tuple[Site, Array]:
    """Never a copy, so a NumPy array may come back in the other byte order."""
    site, array = view(name, value)
    if site is NUMPY and type(value) is not Held:
        if isinstance(value, np.ndarray):
            array = np.asarray(value)
        elif not offers_only_dlpack(value):  # others may be immutable, as JAX's are, or give NumPy a copy
            raise TypeError(f"{name} must be an array that can be written to, not a {type(value).__name__}")
    if not site.writable or (isinstance(array, np.ndarray) and not array.flags.writeable):
        raise ValueError(f"{name}, of shape {array.shape}, is read-only")
    return site, array


def asked_type(out: Any, out_dtype: Any) -> DType | None:
    """The result's type, if the caller chose it."""
    if out is not None:
        return parse_result("the dtype of out", view_to_write("out", out)[1].dtype)
    return None if out_dtype is None else parse_result("out_dtype", out_dtype)


def move(array: Array, source: Site, target: Site) -> Array:
    return array if source.device == target.device else target.upload(source.download(array))


class Call:
    """Collects the arrays and numbers of a call into slots, and describes each."""

    __slots__ = (
        "arrays", "compared", "exclusive", "home", "launched", "may_move", "numbers", "repeatable", "site",
    )  # fmt: skip

    def __init__(self, home: Site, device: Any = None) -> None:
        self.home = home  # where the result goes
        self.site = home if device is None else site_named(device, home)  # where the work runs
        self.may_move = device is not None
        self.arrays: list[Array] = []  # from slot 1
        self.numbers: list[Any] = []
        # Slots whose elements are not read just before the same element of the result is stored.
        self.exclusive: set[int] = set()
        # For shortcuts: the launch that wrote straight to the caller's result, whether the call was
        # described without reading an array, and whether its first two arrays' addresses mattered.
        self.launched: Prepared | None = None
        self.repeatable, self.compared = self.site is home, False

    def add(self, array: Array) -> Operand:
        self.arrays.append(array)
        return engine.describe(len(self.arrays), array)

    def bring(self, name: str, site: Site, array: Array, from_host: bool = False) -> Array:
        """The array, where the work runs. With `from_host`, a host array may join any device."""
        if site is TORCH and self.site is NUMPY:  # for PyTorch's limit on threads
            self.site = TORCH
        if site is self.site:
            return array
        if not (from_host and site.device == "cpu"):
            self.require_reachable(name, site)
        return move(array, site, self.site)

    def require_reachable(self, name: str, site: Site) -> None:
        if site.device != self.site.device and not self.may_move:
            raise ValueError(
                f"{name} is on {site.device} but the first operand is on {self.site.device}: "
                f"move one of them, or pass device= to have them copied"
            )

    def array(self, name: str, value: Any) -> Operand:
        site, array = view(name, value)
        return self.add(self.bring(name, site, array))

    def argument(self, name: str, value: Any, from_host: bool = False) -> Argument:
        """An array or a scalar, of any type but the 4-bit ones."""
        kind = type(value)
        if kind is int:
            return self.number(
                value, narrowest((INT16, INT32, UINT32, INT64, UINT64), value, value, INT64), int
            )
        if kind is float or kind is bool:
            return self.number(value, FLOAT64 if kind is float else BOOL, kind)
        site, array = view(name, value)
        if array.dtype in NIBBLES and "zero_point" not in name:
            raise TypeError(f"{name} cannot be {array.dtype}: 4-bit types are for weights only")
        if kind is not Held and isinstance(array, np.ndarray) and not array.shape:
            return self.number(array.item(), array.dtype, None)
        return self.add(self.bring(name, site, array, from_host))

    def number(self, value: float, dtype: DType = FLOAT64, weak: type | None = float) -> Number:
        self.numbers.append(value)
        return Number(len(self.numbers) - 1, dtype, weak)

    def compute(self, prepared: Prepared) -> Array:
        """Run into a new array at the working site."""
        numbers, result = prepared.pack_numbers(self.numbers), prepared.result
        shape = layouts.physical_shape(result.layout, result.shape) if result.layout else result.shape
        array = self.site.empty(shape, result.dtype)
        prepared.launch((array, *self.arrays), numbers)
        return array

    def export(self, array: Array) -> Any:
        """A new array of the working site, in the caller's library and on the caller's device."""
        return self.home.export(move(array, self.site, self.home))

    def run(self, prepare: Preparer, request: Hashable, out_dtype: Any) -> Any:
        dtype = None if out_dtype is None else parse_result("out_dtype", out_dtype)
        self.launched = prepare(self.site, request, None, dtype)
        return self.export(self.compute(self.launched))

    def run_into(
        self,
        prepare: Preparer,
        request: Hashable,
        out_dtype: Any,
        out: Any,
        blocking: tuple[Layout, Shape] | None = None,
    ) -> None:
        """Run into the caller's `out`, by way of a new array if the kernel cannot write there."""
        site, target = view_to_write("out", out)
        self.require_reachable("out", site)
        dtype = None if out_dtype is None else parse_result("out_dtype", out_dtype)
        layout, shape = blocking or (None, target.shape)
        if target.dtype in SUPPORTED and site.device == self.site.device and not self._overlaps(target):
            described = Operand(OUT, target.dtype, shape, target.strides, layout)
            self.launched = prepared = prepare(self.site, request, described, dtype)
            prepared.launch((target, *self.arrays), prepared.pack_numbers(self.numbers))
            note_written(out)
            return
        native = parse_result("the dtype of out", target.dtype)
        require_distinct_elements(target.shape, target.strides, native)
        described = Operand(OUT, native, shape, dense(target.shape, native.itemsize), layout)
        result = move(self.compute(prepare(self.site, request, described, dtype)), self.site, site)
        if isinstance(target, DeviceArray):
            engine.copy(site, result, target)
        else:
            target[...] = result
        note_written(out)

    def _overlaps(self, target: Array) -> bool:
        for slot, array in enumerate(self.arrays, 1):
            if may_overlap(array, target) and (slot in self.exclusive or not same_elements(array, target)):
                return True
        return False


def require_distinct_elements(shape: Shape, strides: Shape, dtype: DType) -> None:
    if may_overlap_itself(shape, strides, dtype.itemsize):
        raise ValueError(f"out's elements may overlap each other: shape {shape}, strides {strides}")


def describe_result(
    shape: Shape, default: DType, out: Operand | None, dtype: DType | None, layout: Layout | None = None
) -> Operand:
    """Check the caller's `out` against the result, or describe a new one."""
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"the operands give a result of shape {shape}: at most {MAX_DIMENSIONS} dimensions")
    if out is None:
        dtype = default if dtype is None else dtype
        physical = layouts.physical_shape(layout, shape) if layout else shape
        if math.prod(physical) * dtype.itemsize >= 2**62:
            raise MemoryError(f"a result of shape {shape} and type {dtype} is too large")
        return Operand(OUT, dtype, shape, dense(physical, dtype.itemsize), layout)
    parse_result("the dtype of out", out.dtype)
    if out.shape != shape:
        raise ValueError(f"out has the shape {out.shape}, but the result has {shape}")
    if dtype is not None and dtype != out.dtype:
        raise TypeError(f"out_dtype is {dtype}, but out holds {out.dtype}")
    physical = layouts.physical_shape(out.layout, shape) if out.layout else shape
    require_distinct_elements(physical, out.strides, out.dtype)
    return out
