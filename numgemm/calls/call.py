"""The full path of a call: gather its arguments on one device, describe them, and run their program.

A function gathers in the order in which it was given its arguments, `out` first. A repeat can then
find the same arrays and numbers by walking the arguments, with no further checks.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.calls.array_types import admit, is_lazy, is_xarray, unwrapped
from numgemm.calls.labels import Paired, require_agreement
from numgemm.calls.placement import site_named, site_of
from numgemm.core.arrays import Array, DeviceArray, address, may_overlap, restride
from numgemm.core.dlpack import offers_only_dlpack
from numgemm.core.dtypes import (
    BOOL,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    SUPPORTED,
    UINT32,
    UINT64,
    DType,
    narrowest,
    native,
    parse_result,
    require_use,
)
from numgemm.core.site import Site
from numgemm.core.strides import Shape, Strides
from numgemm.core.tensors import note_written, why_read_only
from numgemm.cpu.sites import NUMPY, TORCH
from numgemm.lowering.executable import Executable, copy_now, executable
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Argument, Number, Operand
from numgemm.lowering.program import Inputs, Overlap, Program
from numgemm.lowering.results import Lowering, lower, require_distinct_elements

# An array in the other byte order is copied up to this size, which spares compiling kernels for that order.
MOST_BYTES_CONVERTED = 2**20


class Held:
    """An array that the package holds at a site. It stands wherever a caller's array does."""

    __slots__ = ("array", "site", "sketch")

    def __init__(self, site: Site, array: Array) -> None:
        self.site, self.array = site, array
        self.sketch: Any = None  # as a repeated call sees it, once one has


def home_of(value: Any) -> Site:
    return value.site if type(value) is Held else site_of(unwrapped(value))


def view_as_stored(name: str, value: Any) -> tuple[Site, Array]:
    """Where every operand comes in. A NumPy array may come back in the other byte order."""
    if type(value) is np.ndarray and value.dtype in SUPPORTED:
        return NUMPY, value
    if type(value) is Held:
        return value.site, value.array
    site, value = admit(name, value)
    if isinstance(value, list | tuple):  # Its items are stacked by position.
        require_agreement([Paired(name, value)])
    return site, site.view(name, value)


def view(name: str, value: Any) -> tuple[Site, Array]:
    """In the machine's byte order, which may take a copy."""
    site, array = view_as_stored(name, value)
    return site, in_native_order(array)


def in_native_order(array: Any) -> Any:
    return array if array.dtype.isnative else array.astype(native(array.dtype))


def shape_and_type(name: str, value: Any) -> tuple[Shape, DType]:
    """It converts no array's bytes, and computes no Dask array."""
    if type(value) is not np.ndarray and is_lazy(value):
        return value.shape, shape_and_type(name, admit(name, value)[1]._meta)[1]
    array = view_as_stored(name, value)[1]
    return array.shape, native(array.dtype)


def view_to_write(name: str, value: Any) -> tuple[Site, Array]:
    """Never a copy, so a NumPy array may come back in the other byte order."""
    site, array = view_as_stored(name, value)
    if array is not value and is_xarray(value):
        raise TypeError(f"{name} must be an array that can be written to: pass this xarray object's .data")
    if reason := why_read_only(type(value)):
        raise ValueError(f"{name} is read-only: {reason}")
    if site is NUMPY and array is not value and type(value) is not Held:
        if isinstance(value, np.ndarray):
            array = np.asarray(value)
        elif not offers_only_dlpack(value):  # others may be immutable, as JAX's are, or give NumPy a copy
            raise TypeError(f"{name} must be an array that can be written to, not a {type(value).__name__}")
    if not site.writable or (isinstance(array, np.ndarray) and not array.flags.writeable):
        raise ValueError(f"{name}, of shape {array.shape}, is read-only")
    return site, array


def move(array: Array, source: Site, target: Site) -> Array:
    if source.device == target.device:
        return array
    return target.upload(in_native_order(source.download(array)))


def _for_the_cpu(array: Array, source: Site) -> Array:
    """A device's array where it lies, or else a copy with its axes in the same order, which is one run."""
    if (shared := source.on_host(array)) is not None:
        return shared
    order = sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))
    shape, strides = (tuple([own[axis] for axis in order]) for own in (array.shape, array.strides))
    return source.download(restride(array, shape, strides)).transpose(np.argsort(order))


# Gives the shape and strides that a call is to see, from an array's place and its own.
Describer = Callable[[int, Shape, Strides], tuple[Shape, Strides]]
_describer = contextvars.ContextVar[Describer | None]("describer", default=None)


def gather_with(describer: Describer, gather: Callable[[], Call]) -> Call:
    context = contextvars.copy_context()
    context.run(_describer.set, describer)
    return context.run(gather)


class Call:
    """Collects the arrays and numbers of a call, and describes each.

    What gathers must read sizes from `shapes` and `strides`, never from an array, since they may be recorded.
    """

    __slots__ = (
        "_describe", "_outs", "_returns", "_swapped", "arrays", "executable", "home", "integers", "lowering",
        "may_move", "numbers", "operands", "repeatable", "request", "shapes", "site", "strides", "wrap",
    )  # fmt: skip

    def __init__(self, home: Site, device: Any = None) -> None:
        self.home = home  # where the result goes
        self.site = home if device is None else site_named(device, home)  # where the work runs
        self.may_move = device is not None
        self.arrays: list[Array] = []
        self.operands: list[Operand] = []
        self.shapes: list[Shape] = []
        self.strides: list[Strides] = []
        self.numbers: list[Any] = []
        self.integers: tuple[int, ...] = ()  # those of the numbers that lowering reads
        self.repeatable = self.site is home  # false too once an array's elements have decided anything
        self.wrap: Callable[..., Any] | None = None  # makes the caller's result from the new arrays
        self.executable: Executable | None = None  # `compute` finds it, unless a tape has given it
        self._describe = _describer.get()
        if self._describe:  # It is for this call alone.
            _describer.set(None)
        self._outs: list[Operand] = []
        self._swapped: tuple[int, ...] = ()
        self._returns: list[tuple[Any, Site, Array]] = []

    def add(self, array: Array, layout: Layout | None = None, shape: Shape | None = None) -> Operand:
        """An array at the working site. `shape` is the logical one of a blocked array."""
        sizes, strides = array.shape, array.strides
        if self._describe:
            sizes, strides = self._describe(len(self.arrays), sizes, strides)
        if not (dtype := array.dtype).isnative:
            dtype = native(dtype)
            if math.prod(sizes) * dtype.itemsize <= MOST_BYTES_CONVERTED:
                array = in_native_order(array)
                strides = array.strides
            else:
                self._swapped += (len(self.arrays),)
        self.operands.append(operand := Operand(len(self.arrays), dtype, layout))
        self.arrays.append(array)
        self.shapes.append(sizes if shape is None else shape)
        self.strides.append(strides)
        return operand

    def redescribe(self, operand: Operand, dtype: DType, shape: Shape, strides: Strides) -> Operand:
        self.shapes[operand.place], self.strides[operand.place] = shape, strides
        self.operands[operand.place] = operand = Operand(operand.place, dtype)
        return operand

    def shape(self, argument: Argument) -> Shape:
        return self.shapes[argument.place] if isinstance(argument, Operand) else ()

    def bring(self, name: str, site: Site, array: Array, from_host: bool = False) -> Array:
        """The array, where the work runs. With `from_host`, a host array may join any device."""
        if site is TORCH and self.site is NUMPY:  # for PyTorch's limit on threads
            self.site = TORCH
        if site is self.site:
            return array
        self.join(site)
        if not (from_host and site.device == "cpu"):
            self.require_reachable(name, site)
        if self.site.device == "cpu" != site.device:
            return _for_the_cpu(array, site)
        return move(array, site, self.site)

    def shared_with_cpu(self, site: Site, array: Array) -> tuple[Site, Array]:
        """An array that the CPU is to write counts as the host's, if the host can reach its memory."""
        is_wanted = self.may_move and self.site.device == "cpu"
        return (NUMPY, shared) if is_wanted and (shared := site.on_host(array)) is not None else (site, array)

    def join(self, site: Site) -> None:
        """An operand's site has a say in the result's kind of memory."""
        self.home, self.site = self.home.joined_by(site), self.site.joined_by(site)

    def require_reachable(self, name: str, site: Site) -> None:
        if site.device != self.site.device and not self.may_move:
            raise ValueError(
                f"{name} is on {site.device} but the first operand is on {self.site.device}: "
                f"move one of them, or pass device= to have them copied"
            )

    def array(
        self, name: str, value: Any, layout: Layout | None = None, shape: Shape | None = None
    ) -> Operand:
        site, array = view_as_stored(name, value)
        require_use(name, native(array.dtype), "weights")
        return self.add(array if site is self.site else self.bring(name, site, array), layout, shape)

    def argument(self, name: str, value: Any, from_host: bool = False) -> Argument:
        """An array or a scalar, of any type that is not only for another use."""
        kind = type(value)
        if kind is int:
            return self.number(
                value, narrowest((INT16, INT32, UINT32, INT64, UINT64), value, value, INT64), int
            )
        if kind is float or kind is bool:
            return self.number(value, FLOAT64 if kind is float else BOOL, kind)
        site, array = view_as_stored(name, value)
        if (dtype := native(array.dtype)) not in INTEGERS or "zero_point" not in name:
            require_use(name, dtype, "scales" if "scale" in name else None)
        if kind is not Held and not array.shape and isinstance(array, np.ndarray):
            return self.number(array.item(), dtype, None)
        return self.add(array if site is self.site else self.bring(name, site, array, from_host))

    def term(self, name: str, value: Any) -> Argument | None:
        """A scale or a zero point, which may stay on the host."""
        return None if value is None else self.argument(name, value, from_host=True)

    def number(self, value: float, dtype: DType = FLOAT64, weak: type | None = float) -> Number:
        self.numbers.append(value)
        return Number(len(self.numbers) - 1, dtype, weak)

    def destination(
        self, out: Any, out_dtype: Any, layout: Layout | None = None, shape: Shape | None = None
    ) -> tuple[Operand | None, DType | None]:
        """`out`, or a stand-in for one out of reach, and the result's type if the caller chose it."""
        dtype = None if out_dtype is None else parse_result("out_dtype", out_dtype)
        if out is None:
            return None, dtype
        site, target = self.shared_with_cpu(*view_to_write("out", out))
        self.require_reachable("out", site)
        held, array = parse_result("the dtype of out", target.dtype), target
        if dtype is not None and dtype != held:
            raise TypeError(f"out_dtype is {dtype}, but out holds {held}")
        if site.device != self.site.device or target.dtype not in SUPPORTED:
            require_distinct_elements(target.shape, target.strides, held)
            array = self.site.empty(target.shape, held)
        self._outs.append(self.add(array, layout, shape))
        self._returns.append((out, site, target))
        return self._outs[-1], held

    def written(self, name: str, value: Any, copy: Array | None = None) -> Operand:
        """An array that is read and written. `copy` is one at the working site, if the caller has made it."""
        site, target = self.shared_with_cpu(*view_to_write(name, value))
        require_use(name, native(target.dtype))
        require_distinct_elements(target.shape, target.strides, target.dtype)
        self._outs.append(self.add(self.bring(name, site, in_native_order(target)) if copy is None else copy))
        self._returns.append((value, site, target))
        return self._outs[-1]

    def old_out(self) -> Operand | None:
        """What `out` holds before the call."""
        if not self._outs:
            return None
        out, (value, _, target) = self._outs[0], self._returns[0]
        if self.arrays[out.place] is target:
            return out
        return self.array("out", value, out.layout, self.shapes[out.place])

    def ask(self, lowering: Lowering, request: Any) -> Call:
        """Ends the gathering."""
        self.lowering, self.request = lowering, request
        return self

    def inputs(self) -> Inputs:
        overlaps = []
        for out in self._outs:
            target = self.arrays[out.place]
            for operand, array in zip(self.operands, self.arrays, strict=True):
                if operand.place > out.place and may_overlap(array, target):
                    overlaps.append(
                        Overlap(operand, out, array is target or address(array) == address(target))
                    )
        shapes, strides = tuple(self.shapes), tuple(self.strides)
        return Inputs(shapes, strides, tuple(overlaps), self.site.has_float64, self._swapped, self.integers)

    def program(self) -> Program:
        """Checks the call, and runs nothing."""
        return lower(self.lowering, self.request, self.inputs())

    def compute(self) -> list[Array]:
        """The new results, at the working site."""
        self.executable = self.executable or executable(self.site, self.lowering, self.request, self.inputs())
        self.executable.run(arrays := self.arrays.copy(), self.numbers)
        # `out` is written last.
        for operand, (out, site, target) in reversed([*zip(self._outs, self._returns, strict=True)]):
            if (stand_in := arrays[operand.place]) is not target:
                if isinstance(target, DeviceArray):
                    copy_now(site, move(stand_in, self.site, site), target)
                else:
                    target[...] = self.site.download(stand_in)
            note_written(out)
        return [arrays[index] for index in self.executable.results]

    def run(self) -> Any:
        """The result, in the caller's library and on the caller's device. None if it went to `out`."""
        results = [self.home.export(move(array, self.site, self.home)) for array in self.compute()]
        return None if not results else self.wrap(*results) if self.wrap else results[0]
