"""Constant weights, laid out once for the device that multiplies by them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numgemm.calls.call import Call, Held
from numgemm.calls.placement import site_named, site_of
from numgemm.containers import pickling as stored
from numgemm.containers.quantized import Quantized
from numgemm.core.arrays import Array
from numgemm.core.dtypes import DType
from numgemm.core.errors import DeviceError
from numgemm.core.site import Site
from numgemm.core.strides import Shape
from numgemm.cpu.sites import NUMPY


class PackedMatrix:
    """An immutable 2-D `b`, in its device's own layout. `pack` makes one."""

    __slots__ = (
        "_captured", "_data", "_group_size", "_label", "_parts", "_scale", "_signature", "_site",
        "_zero_point",
    )  # fmt: skip

    def __init__(self, b: Any, *, device: Any = None) -> None:
        b = b.unpack() if isinstance(b, PackedMatrix) else b
        self._group_size: int | None
        values, scale, zero_point, self._group_size = (
            (b.values, b.scale, b.zero_point, b.group_size) if isinstance(b, Quantized) else (b, *[None] * 3)
        )
        call = Call(site_of(values), device)
        described = call.array("b", values)
        if len(described.shape) != 2:
            raise ValueError(f"pack needs a 2-D b, not one of shape {described.shape}")
        self._site = call.site
        data, layout = call.site.pack(call.arrays[0])
        self._data = call.site.keep(data)
        self._captured = call.site.is_capturing()  # then each replay of the graph packs other values
        self._signature = (described.shape, described.dtype, layout)
        self._label = repr(self._signature)  # for the keys of repeated calls: a string remembers its hash
        self._scale = stored.hold("scale", scale, call.site)
        self._zero_point = stored.hold("zero_point", zero_point, call.site)
        # All that a product may read. Column sums join them when a zero point of `a` first needs those.
        self._parts: tuple[Any, ...] = (Held(call.site, self._data), self._scale, self._zero_point)

    @property
    def shape(self) -> Shape:
        return self._signature[0]

    @property
    def dtype(self) -> DType:
        return self._signature[1]

    @property
    def device(self) -> str:
        return self._site.device

    @property
    def nbytes(self) -> int:
        """The memory that it holds, padding and scales included."""
        arrays = [self._data, *(x.array for x in (self._scale, self._zero_point) if isinstance(x, Held))]
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    def unpack(self) -> Any:
        """A new array with the values that were packed, or a `Quantized` if they came with scales."""
        values = self._site.export(self._values())
        if self._scale is None:
            return values
        terms = (stored.release(term, self._site) for term in (self._scale, self._zero_point))
        return Quantized(values, next(terms), next(terms), self._group_size)

    def _values(self) -> Array:
        shape, dtype, layout = self._signature
        return self._site.unpack(self._data, layout, shape, dtype)

    def _column_sums(self, site: Site, dtype: DType, compute: Callable[[], Array]) -> Array:
        """`compute` runs at `site`. What it leaves to a graph is that graph's alone."""
        sums = next((held.array for held in self._parts[3:] if held.array.dtype == dtype), None)
        if sums is None:
            sums = compute()
            if not (self._captured or site.is_capturing()):
                sums = site.keep(sums)
                self._parts += (Held(self._site, sums),)
        return sums

    def __repr__(self) -> str:
        return f"PackedMatrix(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": stored.FORMAT_VERSION,
            "device": self.device,
            "values": stored.encode(Held(self._site, self._values())),
            "scale": stored.encode(self._scale),
            "zero_point": stored.encode(self._zero_point),
            "group_size": self._group_size,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored.check_version("PackedMatrix", state["version"])
        b, scale, zero_point = (stored.decode(state[name]) for name in ("values", "scale", "zero_point"))
        b = b if scale is None else Quantized(b, scale, zero_point, state["group_size"])
        try:
            device = site_named(state["device"], NUMPY).device
        except DeviceError:  # the weights still open, and `device` says where they are
            device = "cpu"
        PackedMatrix.__init__(self, b, device=device)


def pack(b: Any, *, device: Any = None) -> PackedMatrix:
    """Copy a 2-D array or `Quantized` into the layout that `matmul` reads fastest."""
    return PackedMatrix(b, device=device)
