"""Constant weights, laid out once for the device that multiplies by them."""

from __future__ import annotations

import math
import pickle
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from numgemm.calls.call import Call, Held, home_of, in_native_order
from numgemm.calls.placement import site_named
from numgemm.containers import pickling
from numgemm.containers.columns import columns_at, lower_take
from numgemm.containers.compact import CompactMatrix
from numgemm.containers.quantized import Quantized, check_zero_point, compact_of, from_compact
from numgemm.core.arrays import Array, Bundle, bare, restride
from numgemm.core.dtypes import DType
from numgemm.core.dynamo import untraced
from numgemm.core.errors import DeviceError
from numgemm.core.names import Stored
from numgemm.core.site import Site
from numgemm.core.strides import Shape
from numgemm.cpu.sites import NUMPY, backend
from numgemm.lowering import product
from numgemm.lowering.executable import copy_now
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Program

_ARRAYS = ("values", "scale", "zero_point", "offset")  # of a pickle


class _Kind:
    """Packed matrices that differ only in their elements share one, which is quick to hash and compare."""


_kinds = weakref.WeakValueDictionary[Hashable, _Kind]()


class PackedValues:
    """The elements of a packed matrix, without its scales. `whole` is that matrix for a repeated call."""

    __slots__ = (
        "_captured", "_group_size", "_terms", "compact", "data", "dtype", "label", "layout", "shape", "site",
        "sums", "whole",
    )  # fmt: skip

    def __init__(
        self, site: Site, b: Array | CompactMatrix, group_size: int | None, terms: tuple[Any, ...]
    ) -> None:
        self.site, self.shape, self.compact = site, b.shape, b if isinstance(b, CompactMatrix) else None
        data: Array
        if isinstance(b, CompactMatrix):
            data, self.layout, self.dtype = (
                b.data,
                backend().compact_layout(b.form, b.shape[-2]),
                b.form.dtype,
            )
        else:
            (data, self.layout), self.dtype = site.pack(b, group_size), b.dtype
        self.data = Held(site, site.keep(data))
        self.sums: Held | None = None  # of each column, once a zero point of `a` has needed them
        self.label = repr((b.shape, self.dtype, self.layout))  # for keys: a string remembers its hash
        self._captured = site.is_capturing()  # then each replay of the graph packs other values
        self._group_size, self._terms = group_size, terms
        # A scalar is one of a call's numbers, so a matrix that has one is walked part by part.
        self.whole: list[Any] = Bundle() if all(x is None or type(x) is Held for x in terms) else []
        self._describe_whole()

    def _describe_whole(self) -> None:
        """In place, since the matrix holds that list too."""
        parts = self.data, self.sums, *self._terms
        if type(self.whole) is not Bundle:
            self.whole[:] = str(self._group_size), self.label, *parts
            return
        forms = [x and (x.site, x.array.shape, x.array.strides, x.array.dtype) for x in parts]
        kind = _kinds.setdefault((self.label, self._group_size, *forms), _Kind())
        self.whole[:] = kind, *[bare(x.array) for x in parts if x]

    def operand(self, call: Call) -> Operand:
        """Only the layout can find an element, but a stack has a stride from one matrix to the next."""
        strides = (*self.data.array.strides[: len(self.shape) - 2], 0, 0)
        return call.redescribe(call.add(self.data.array), self.dtype, self.shape, strides)

    def unpack(self) -> Array:
        return self.site.unpack(self.data.array, self.layout, self.shape, self.dtype)

    def column_sums(self, site: Site) -> Held:
        """They are computed at `site`. What is left to a graph is that graph's alone."""
        if self.sums is not None:
            return self.sums
        call = Call(site)
        (sums,) = call.ask(_lower_column_sums, (self.operand(call), self.layout)).compute()
        if self._captured or site.is_capturing():
            return Held(site, sums)
        self.sums = kept = Held(self.site, site.keep(sums))
        self._describe_whole()
        return kept


def _lower_column_sums(program: Program, request: tuple[Operand, Hashable]) -> None:
    b, layout = request
    program.results.append(product.column_sums(program, b, program.shape(b)[-2], layout))


def refuse_stack(name: str, shape: Shape) -> None:
    if len(shape) > 2:
        raise ValueError(
            f"{name} is a packed stack of {shape[0]} matrices, which only indexed_matmul takes: "
            "call that, or pack each matrix by itself"
        )


class PackedMatrix(Stored):
    """An immutable 2-D `b`, or a stack of them, in its device's own layout. `pack` makes one."""

    __slots__ = ("__weakref__", "_group_size", "_offset", "_scale", "_values", "_whole", "_zero_point")

    @untraced
    def __init__(self, b: Any, *, device: Any = None) -> None:
        b = b.unpack() if isinstance(b, PackedMatrix) else b
        self._group_size: int | None
        if (matrix := compact_of(b)) and (site := Call(NUMPY, device).site).device == "cpu":
            self._hold_compact(matrix, site)
            return
        values, scale, zero_point, self._group_size = (
            (b.values, b.scale, b.zero_point, b.group_size) if isinstance(b, Quantized) else (b, *[None] * 3)
        )
        call = Call(home_of(values), device)
        if len(shape := call.shape(call.array("b", values))) not in (2, 3):
            raise ValueError(f"pack needs a 2-D b or a 3-D stack of them, not one of shape {shape}")
        check_zero_point("zero_point", zero_point, call.operands[0].dtype, waits=True)
        self._scale = pickling.hold("scale", scale, call.site)
        self._zero_point = pickling.hold("zero_point", zero_point, call.site)
        self._offset = pickling.hold("offset", b.offset if isinstance(b, Quantized) else None, call.site)
        terms = self._scale, self._zero_point, self._offset
        self._values = PackedValues(call.site, in_native_order(call.arrays[0]), self._group_size, terms)
        self._whole = self._values.whole

    def _hold_compact(self, matrix: CompactMatrix, site: Site) -> None:
        """Its terms lie in its blocks. The ones here only give their types to a product's formulas."""
        form = matrix.form
        blanks = [Held(site, np.full((1, 1), np.nan, form.term_type)) for _ in range(form.terms)]
        self._scale, self._offset, self._zero_point, self._group_size = (
            *(*blanks, None)[:2],
            None,
            form.group_size,
        )
        self._values = PackedValues(site, matrix, form.group_size, (self._scale, None, self._offset))
        self._whole = self._values.whole

    @property
    def shape(self) -> Shape:
        return self._values.shape

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    @property
    def device(self) -> str:
        return self._values.site.device

    @property
    def nbytes(self) -> int:
        """The memory that it holds, padding and scales included."""
        if matrix := self._values.compact:
            return matrix.data.nbytes
        parts = self._values.data, self._scale, self._zero_point, self._offset
        arrays = [x.array for x in parts if isinstance(x, Held)]
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    @untraced
    def unpack(self) -> Any:
        """A new array with the values that were packed, or a `Quantized` if they came with scales."""
        if matrix := self._values.compact:
            return from_compact(matrix)
        site = self._values.site
        values = site.export(self._values.unpack())
        if self._scale is None:
            return values
        terms = (pickling.release(term, site) for term in (self._scale, self._zero_point, self._offset))
        return Quantized(values, next(terms), next(terms), self._group_size, next(terms))

    @untraced
    def take(self, indices: Any) -> Any:
        """Those columns, dequantised to float32, as rows: the result has the shape `(*indices.shape, K)`."""
        packed, site = self._values, self._values.site
        refuse_stack("this", packed.shape)
        call, columns = Call(site), site.upload(columns_at(indices, packed.shape[1]))
        values = packed.operand(call)
        terms = tuple(map(call.term, _ARRAYS[1:], (self._scale, self._zero_point, self._offset)))
        return call.ask(lower_take, (values, packed.layout, terms, self._group_size, call.add(columns))).run()

    __array_ufunc__ = None  # so that NumPy leaves `x @ packed` to `__rmatmul__`

    def __rmatmul__(self, a: Any) -> Any:
        return sys.modules["numgemm"].matmul(a, self)  # which is in a layer above

    def __repr__(self) -> str:
        return f"PackedMatrix(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """From protocol 5, the arrays are buffers that a pickler may hand over out of band."""
        if protocol < 5 or type(self) is not PackedMatrix:
            return self.__reduce__()
        return *self._reopening(), self._state(pickle.PickleBuffer)

    def __getstate__(self) -> dict[str, Any]:
        return self._state(bytes)

    def _state(self, wrap: Callable[[memoryview], Any]) -> dict[str, Any]:
        matrix, terms = self._values.compact, (self._scale, self._zero_point, self._offset)
        arrays = (None,) * 4 if matrix else (Held(self._values.site, self._values.unpack()), *terms)
        return {
            "version": pickling.FORMAT_VERSION,
            "device": self.device,
            "group_size": self._group_size,
            "compact": matrix and matrix.encode(wrap),
            **{name: pickling.encode(x, wrap) for name, x in zip(_ARRAYS, arrays, strict=True)},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        with pickling.reading("PackedMatrix"):
            state = pickling.migrated("PackedMatrix", state)
            b, scale, zero_point, offset = (pickling.decode(state[name]) for name in _ARRAYS)
            terms, device = (scale, zero_point, state["group_size"], offset), state["device"]
            if state["compact"] is not None:
                b = from_compact(CompactMatrix.from_pickle(state["compact"]))
            elif len(b.shape) not in (2, 3):
                raise TypeError(f"its values have the shape {b.shape}")
            elif any(term is not None for term in terms):
                b = Quantized(b, *terms)
        try:
            device = site_named(device, NUMPY).device
        except DeviceError:  # the weights still open, and `device` says where they are
            device = "cpu"
        PackedMatrix.__init__(self, b, device=device)


def sum_columns(matrix: PackedMatrix) -> None:
    """Now, and not in the first product that needs the sums. No product with groups does."""
    if matrix._group_size is None:
        matrix._values.column_sums(matrix._values.site)


def overwrite(target: PackedMatrix, source: PackedMatrix) -> None:
    """For a `target` on a GPU that its owner shows to nobody. `source` has its shape, types and device."""
    site = target._values.site
    if target._values.sums is not None:
        sum_columns(source)
    for old, new in zip(_held(target), _held(source), strict=True):
        if type(old) is Held:  # both are C-ordered, but one may have a leading axis of 1
            copy_now(site, restride(new.array, old.array.shape, old.array.strides), old.array)


def _held(matrix: PackedMatrix) -> tuple[Any, ...]:
    return matrix._values.data, matrix._values.sums, matrix._scale, matrix._zero_point, matrix._offset


def pack(b: Any, *, device: Any = None) -> PackedMatrix:
    """Copy a 2-D array or `Quantized` into the layout that `matmul` reads fastest.

    A 3-D stack of matrices is for `indexed_matmul`.
    """
    return PackedMatrix(b, device=device)
