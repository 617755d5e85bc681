"""Symbols that are made of plain ones, so that no graph knows of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.calls.complex_views import part_type
from numgemm.capture.symbols import Array, Block, Number, Symbol
from numgemm.core.dtypes import DType
from numgemm.graph.nodes import Node
from numgemm.graph.views import Sizes


class Complex(Symbol):
    """Stands for a complex array or scalar. Its parts agree in type and shape, and are its views."""

    __slots__ = ("_imag", "_real", "_recipe")

    def __init__(self, real: Array, imag: Array) -> None:
        self._real, self._imag = real, imag
        self._recipe: Any = None  # by which NumPy makes it, if it can

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if type(self._real) is Block else self._weak or self._dtype.type

    @property
    def _dtype(self) -> DType:
        return complex_type(self._real._dtype)

    @property
    def _shape(self) -> Sizes:
        return self._real._shape

    @property
    def _weak(self) -> type | None:
        return self._real._weak and complex


class Selected(Symbol):
    """Stands for `x[mask]`, whose length depends on elements. It keeps a value for those left out too."""

    __slots__ = ("_mask", "_values")

    def __init__(self, values: Any, mask: Node) -> None:
        self._values, self._mask = values, mask  # The mask has the values' first axes, and never changes.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray


def complex_type(part: DType) -> DType:
    return np.dtype(f"c{2 * part.itemsize}")


def plain_arrays_in(x: Any) -> tuple[Array, ...]:
    kind = type(x)
    return (x,) if kind is Array or kind is Block else (x._real, x._imag) if kind is Complex else ()


def is_complex(x: Any) -> bool:
    """Of a symbol, or of a constant that is no list."""
    if issubclass(kind := type(x), Symbol):
        return kind is Complex or (kind is Number and x.__class__ is complex)
    return kind is complex or (issubclass(kind, np.ndarray | np.generic) and x.dtype.kind == "c")


def spelled_part(x: Any) -> DType | None:
    """The type of the parts, if `x` names a complex type. One letter may as well name an order."""
    is_type = issubclass(type(x), type | np.dtype) or (type(x) is str and len(x) > 1 and x[0] in "c<=")
    return part_type(x) if is_type else None
