"""What the sites of both GPU runtimes share: copies, packed weights and the portable kernels."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from numgemm.core.arrays import DeviceArray, HostArray
from numgemm.core.dtypes import UINT8, DType
from numgemm.core.problems import A, Convolution, Indexed, Problem
from numgemm.core.script import Replay, Script
from numgemm.core.site import Site
from numgemm.core.strides import Shape, dense, stretch
from numgemm.gpu.common import packing
from numgemm.gpu.common.commands import Launch, Loaded
from numgemm.gpu.common.family import Family, first_launch
from numgemm.gpu.common.kernel import DeviceLimits, Kernel
from numgemm.gpu.common.repack import Repack, after_copies
from numgemm.gpu.portable import (
    attention,
    channels,
    elementwise,
    gather,
    mixed_rows,
    products,
    rows,
    scans,
    turning,
)
from numgemm.gpu.portable.selection import Selections
from numgemm.gpu.replay import Launches, launches_of
from numgemm.gpu.tiles import padding
from numgemm.lowering.executable import copy_now


class GpuSite(Site):
    """It is the `Machine` of its kernel families."""

    @property
    @abstractmethod
    def limits(self) -> DeviceLimits: ...

    @abstractmethod
    def load(self, kernel: Kernel) -> Loaded: ...

    @abstractmethod
    def replay(self, launches: Launches) -> Replay:
        """Its kernels run in order with the array library's own work."""

    @property
    def families(self) -> tuple[Family, ...]:
        """In the order in which they are offered a problem."""
        by_elements = turning, elementwise, mixed_rows, rows
        return channels, products, *by_elements, attention, gather, scans, Selections((products,))

    @abstractmethod
    def allocate(self, shape: Shape, dtype: DType) -> tuple[int, Any]:
        """The address and owner of a new C-ordered array, or `MemoryError`."""

    @abstractmethod
    def write(self, target: DeviceArray, source: HostArray) -> None:
        """Copy between C-ordered arrays that are not empty. `source` is free again on return."""

    @abstractmethod
    def read(self, target: HostArray, source: DeviceArray) -> None:
        """The same the other way, once the work on `source` is done."""

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        address, owner = self.allocate(shape, dtype)
        return DeviceArray(address, shape, dense(shape, dtype.itemsize), dtype, owner)

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], DeviceArray]:
        allocate, strides = self.allocate, dense(shape, dtype.itemsize)

        def new() -> DeviceArray:
            address, owner = allocate(shape, dtype)
            # A named tuple's own constructor is a Python function.
            return tuple.__new__(DeviceArray, (address, shape, strides, dtype, owner))

        return new

    def exhausted(self, shape: Shape, dtype: DType) -> MemoryError:
        size = math.prod(shape) * dtype.itemsize
        return MemoryError(f"{self.device} has no room for {size:,} bytes: shape {shape}, type {dtype}")

    def upload(self, array: HostArray) -> DeviceArray:
        target = self.empty(array.shape, array.dtype)
        if array.size:
            self.write(target, np.asarray(array, order="C"))
        return target

    def download(self, array: Any) -> HostArray:
        target, rank = np.empty(array.shape, array.dtype), len(array.shape)
        if target.size:
            if stretch(array.shape, array.strides, rank) != stretch(array.shape, target.strides, rank):
                copy_now(self, array, array := self.empty(array.shape, array.dtype))
            self.read(target, array)
        return target

    def compile(self, script: Script) -> Replay:
        return self.replay(launches_of(script, self.prepare))

    def implementation(self, problem: Problem) -> str:
        return self.prepare(problem).implementation

    def prepare(self, problem: Problem) -> Launch:
        problem, copies = padding.for_families(problem, self.limits)
        return after_copies(self, copies, first_launch(self.families, self, problem))

    def prepare_all(self, problem: Problem) -> None:
        for family in self.families:
            family.prepare_all(self, padding.for_families(problem)[0])
        if isinstance(problem, Convolution | Indexed) and padding.may_pad(problem, self.limits):
            self.load(Repack(problem.product.dtypes[A]))

    def pack(self, b: Any, group_size: int | None = None) -> tuple[DeviceArray, Hashable]:
        *stack, k, n = b.shape
        data = self.empty((*stack, n, packing.pitch(k, b.dtype)), UINT8)
        packing.pack(self, b, data)
        return data, packing.K_MAJOR

    def unpack(self, data: Any, layout: Hashable, shape: Shape, dtype: DType) -> DeviceArray:
        b = self.empty(shape, dtype)
        packing.unpack(self, data, b)
        return b


class ForeignArray:
    """A device array of a type that its library lacks, such as int4. numgemm takes it as an operand.

    `np.asarray` copies it to the host. `raw` is the library's array of its bits.
    """

    def __init__(self, site: GpuSite, array: DeviceArray, raw: Any) -> None:
        self.site, self.array, self.raw = site, array, raw
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, len(array.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError(f"an array on {self.site.device} cannot reach the host without a copy")
        return np.asarray(self.site.download(self.array), dtype)

    def __repr__(self) -> str:
        return f"<array of shape {self.shape} and type {self.dtype} on {self.site.device}>"


def require_readable(name: str, array: DeviceArray) -> DeviceArray:
    """On CUDA, an attempt to read a missing or misaligned element ruins the context for good."""
    address, shape, strides, dtype, _ = array
    if (address and not math.gcd(address, *strides) % dtype.itemsize) or 0 in shape:
        return array
    if not address:
        raise ValueError(f"{name}, of shape {shape}, has no memory")
    if math.gcd(address, *stretch(shape, strides, len(shape))) % dtype.itemsize:
        raise ValueError(
            f"{name} is not aligned for {dtype}, which a GPU needs: "
            f"its address is {address:#x} and its strides are {strides}"
        )
    return array
