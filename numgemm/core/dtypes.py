"""The element types, and how they promote: NumPy 2's rules on every NumPy version."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

BOOL = np.dtype("bool")
INT4, UINT4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8_E4M3, FLOAT8_E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
FLOAT8_E8M0, FLOAT4 = np.dtype(ml_dtypes.float8_e8m0fnu), np.dtype(ml_dtypes.float4_e2m1fn)


class Element(NamedTuple):
    """All that the package knows of a type. The sets below, and every conversion, follow from it."""

    kind: Literal["unsigned", "signed", "float"]
    bits: int  # that carry a value. A 4-bit element fills the low half of its byte
    exponent: int = 0  # the bits of a float's two fields
    mantissa: int = 0
    has_infinity: bool = False
    has_nan: bool = False  # without infinities, its only NaN is all ones
    only_for: Literal["weights", "scales"] | None = None
    dlpack_code: int | None = None  # of those that NumPy refuses to take through DLPack

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    @property
    def magnitudes(self) -> int:
        """A mask of a float's bits without its sign."""
        return (1 << self.exponent + self.mantissa) - 1

    @property
    def last_number(self) -> int:
        """The greatest magnitude that is not a NaN, as bits."""
        return self.magnitudes - ((1 << self.mantissa) - 1 if self.has_infinity else self.has_nan)


ELEMENTS = {
    BOOL: Element("unsigned", 8),
    **{t: Element("signed", 8 * t.itemsize) for t in (INT8, INT16, INT32, INT64)},
    **{t: Element("unsigned", 8 * t.itemsize) for t in (UINT8, UINT16, UINT32, UINT64)},
    INT4: Element("signed", 4, only_for="weights"),
    UINT4: Element("unsigned", 4, only_for="weights"),
    FLOAT64: Element("float", 64, 11, 52, has_infinity=True, has_nan=True),
    FLOAT32: Element("float", 32, 8, 23, has_infinity=True, has_nan=True),
    FLOAT16: Element("float", 16, 5, 10, has_infinity=True, has_nan=True),
    BFLOAT16: Element("float", 16, 8, 7, has_infinity=True, has_nan=True, dlpack_code=4),
    FLOAT8_E5M2: Element("float", 8, 5, 2, has_infinity=True, has_nan=True, dlpack_code=12),
    FLOAT8_E4M3: Element("float", 8, 4, 3, has_nan=True, dlpack_code=10),
    FLOAT8_E8M0: Element("float", 8, 8, 0, has_nan=True, only_for="scales", dlpack_code=14),
    FLOAT4: Element("float", 4, 2, 1, only_for="weights"),
}


def _those(holds: Callable[[Element], bool]) -> frozenset[DType]:
    return frozenset(dtype for dtype, element in ELEMENTS.items() if holds(element))


SUPPORTED = frozenset(ELEMENTS)
INTEGERS = _those(lambda x: x.kind != "float")  # bool included
SIGNED = _those(lambda x: x.kind == "signed")
BYTES = INTEGERS & _those(lambda x: x.bits == 8)
NIBBLES = _those(lambda x: x.bits == 4)
FLOATS = _those(lambda x: x.kind == "float" and not x.only_for)  # which any operand or result may have
HALVES = FLOATS & _those(lambda x: x.bits == 16)
FLOAT8S = FLOATS & _those(lambda x: x.bits == 8)
NARROW_FLOATS = _those(lambda x: x.kind == "float" and x.bits < 32)  # which compute as float32
BEYOND_NUMPY = frozenset(t for t in SUPPORTED if t.type.__module__ == "ml_dtypes")

BY_NAME = {dtype.name: dtype for dtype in SUPPORTED}
_SPELLINGS = {spelling: t for t in SUPPORTED for spelling in (t, t.name, t.type)}


def native(dtype: DType) -> DType:
    """The same type in the machine's byte order."""
    return dtype if dtype.isnative else BY_NAME[dtype.name]


def bits(dtype: DType) -> int:
    return ELEMENTS[native(dtype)].bits


@functools.cache
def largest(dtype: DType) -> float:
    """Its greatest finite value."""
    return value_range(dtype)[1] if dtype in INTEGERS else float(ml_dtypes.finfo(dtype).max)


def integer(width: int, signed: bool) -> DType:
    return BY_NAME[f"{'' if signed else 'u'}int{width}"]


def raw_type(dtype: DType) -> DType:
    """An integer type that moves an element's bytes untouched."""
    return integer(8 * dtype.itemsize, signed=False)


@functools.cache
def value_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest value of an integer type."""
    if dtype == BOOL:
        return 0, 1
    span = 1 << bits(dtype)
    return (-span // 2, span // 2 - 1) if native(dtype) in SIGNED else (0, span - 1)


def factor_range(dtype: DType) -> tuple[int, int]:
    """Of a factor in sums of integers, where a 4-bit float counts as its number of halves."""
    return (-12, 12) if dtype == FLOAT4 else value_range(dtype)


def narrowest(candidates: tuple[DType, ...], least: int, greatest: int, otherwise: DType) -> DType:
    """The first of these integer types that holds both values."""
    for dtype in candidates:
        low, high = value_range(dtype)
        if low <= least and greatest <= high:
            return dtype
    return otherwise


def parse(name: str, dtype: Any) -> DType:
    """The supported type that the argument `name` spells, in NumPy's way or PyTorch's."""
    if isinstance(dtype, str | type | np.dtype) and dtype in _SPELLINGS:
        return _SPELLINGS[dtype]
    spelling = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        parsed = None if spelling is None else np.dtype(spelling).newbyteorder("=")
    except (TypeError, ValueError):
        parsed = None
    if parsed is None or parsed not in SUPPORTED:
        raise TypeError(f"{name} must be a bool, integer or float type of at most 64 bits, not {dtype}")
    return BY_NAME[parsed.name]


def parse_result(name: str, dtype: Any) -> DType:
    require_use(name, parsed := parse(name, dtype))
    return parsed


def require_use(name: str, dtype: DType, use: str | None = None) -> None:
    """Refuses a type that is only for another use."""
    if (only_for := ELEMENTS[dtype].only_for) not in (None, use):
        subject = "4-bit types are" if dtype in NIBBLES else "it is"
        raise TypeError(f"{name} cannot be {dtype}: {subject} for {only_for} only")


def promote(x: DType, y: DType) -> DType:
    if BOOL in (x, y):
        return y if x == BOOL else x
    if x in FLOAT8S or y in FLOAT8S:  # too coarse to hold what two of them make
        other = y if x in FLOAT8S else x
        return other if other in FLOATS - FLOAT8S else promote(FLOAT32, other)
    if x == y:
        return x
    if x in FLOATS or y in FLOATS:
        # An integer needs the float of twice its width.
        size = max(t.itemsize if t in FLOATS else min(8, 2 * t.itemsize) for t in (x, y))
        if size == 2:
            return FLOAT32 if x in FLOATS and y in FLOATS else x if x in FLOATS else y
        return FLOAT32 if size == 4 else FLOAT64
    if (x in SIGNED) == (y in SIGNED):
        return x if x.itemsize > y.itemsize else y
    signed, unsigned = (x, y) if x in SIGNED else (y, x)
    if unsigned == UINT64:
        raise TypeError(f"no integer type holds both {x} and {y}: convert one of the operands first")
    return integer(max(bits(signed), 2 * bits(unsigned)), signed=True)


def working_float(usual: DType, result: DType | None, has_float64: bool) -> DType:
    """The float type to compute in: a 64-bit result would show float32's roundings."""
    return FLOAT64 if has_float64 and result is not None and result.itemsize == 8 else usual


def promote_weak(dtype: DType, kind: type) -> DType:
    """The type of an array combined with a Python `bool`, `int` or `float`."""
    if kind is float and dtype not in FLOATS:
        return FLOAT64
    return INT64 if kind is int and dtype == BOOL else dtype
