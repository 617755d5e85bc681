"""Elementwise functions that are no ufuncs, and what NumPy says of types."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from numgemm.calls.complex_views import part_type
from numgemm.capture import operations
from numgemm.capture.compounds import Complex, complex_type, is_complex
from numgemm.capture.dispatch import as_any, as_array, call, implements, value_of
from numgemm.capture.functions.elementwise import store
from numgemm.capture.recorder import Unsupported, Value
from numgemm.capture.symbols import Array, Number
from numgemm.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, NARROW_FLOATS, DType, largest

_MOST_DECIMALS = 308
_KINDS = {
    **{"bool": "b", "signed integer": "i", "unsigned integer": "u", "integral": "iu"},
    **{"real floating": "f", "complex floating": "c", "numeric": "iufc"},
}


def weak_or_array(x: Any) -> Any:
    return x if type(x) in (Number, bool, int, float, complex) else as_any(x)


def _real_kind(x: Any) -> tuple[Value, bool]:
    """The type of its real part, and whether it has another."""
    if isinstance(x, type | np.dtype | str):
        part = part_type(x)
        return Value(None, operations.parse_type("dtype", x) if part is None else part), part is not None
    x = weak_or_array(x)
    return value_of(x.real if is_complex(x) else x), is_complex(x)


@implements("result_type")
def result_type(*given: Any) -> DType:
    values, are_complex = zip(*map(_real_kind, given), strict=True)
    if all(x.weak for x in values):
        values = tuple([x._replace(weak=None) for x in values])
    common = operations.common_type(*values)
    return complex_type(FLOAT32 if common in NARROW_FLOATS else common) if any(are_complex) else common


@implements("isdtype")
def isdtype(dtype: Any, kind: Any) -> bool:
    """NumPy 1 lacks it."""
    return any(
        np.dtype(dtype).kind in _KINDS[x] if isinstance(x, str) else np.dtype(dtype) == x
        for x in (kind if isinstance(kind, tuple) else (kind,))
    )


def inexact(a: Any) -> Any:
    """Integers become float64."""
    x = as_any(a)
    return x if type(x) is Complex or x._dtype in FLOATS else x.astype(FLOAT64)


def squared_size(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if type(x) is Complex else x * x


implements("iscomplexobj")(lambda x: type(as_any(x)) is Complex)
implements("isrealobj")(lambda x: type(as_any(x)) is not Complex)


def _as_part(x: Array) -> Array:
    x._storage.root.is_part = True
    return x


@implements("real")
def real(val: Any) -> Any:
    return _as_part(x._real) if type(x := as_any(val)) is Complex else x


@implements("imag")
def imag(val: Any) -> Any:
    if type(x := as_any(val)) is Complex:
        return _as_part(x._imag)
    (zeros := call("zeros_like", x))._writeable = False
    return zeros if isinstance(x, np.ndarray) else zeros[()]


@implements("conj", "conjugate")
def conj(x: Any, /) -> Any:
    """The method, which gives a real array itself."""
    return np.conjugate(x) if is_complex(x) else x


@implements("angle")
def angle(z: Any, deg: Any = False) -> Any:
    x = as_any(z)
    radians = np.arctan2(x.imag if type(x) is Complex else 0, x.real)
    return radians * (180 / math.pi) if deg else radians


@implements("round", "around")
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Any:
    x = as_array(a)
    if not isinstance(decimals, int):
        decimals = operator.index(decimals)
    if x._dtype.kind in "iu" and decimals >= 0:
        return store(x.copy(), out)
    if decimals == 0:
        return np.rint(x, out=out)
    if x._dtype == BOOL:
        raise TypeError("booleans cannot be rounded to decimals")
    scale, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    factor, values = 10.0 ** abs(decimals) if abs(decimals) <= _MOST_DECIMALS else math.inf, inexact(x)
    whole = np.rint(scale(values, factor).astype(values._dtype))  # NumPy's 16-bit floats round here too.
    return store(back(whole, factor).astype(x.dtype), out)


implements("fix")(lambda x, out=None: np.trunc(x, out=out))
implements("isposinf")(lambda x, out=None: np.equal(as_array(x), math.inf, out=out))
implements("isneginf")(lambda x, out=None: np.equal(as_array(x), -math.inf, out=out))


@implements("nan_to_num")
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result: Any = (given := as_array(x))
    if given._dtype.kind == "f":  # NumPy leaves the types of ml_dtypes as they are.
        most = largest(given._dtype)
        for holds, value in (
            (np.isnan(given), nan),
            (given == math.inf, most if posinf is None else posinf),
            (given == -math.inf, -most if neginf is None else neginf),
        ):
            result = np.where(holds, call("asarray", value, given.dtype), result)
    if copy or not isinstance(given, np.ndarray):
        return store(result.copy(), None)
    return given if result is given else store(result, given)


@implements("select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = [*map(as_array, condlist)], [*map(weak_or_array, [*choicelist, default])]
    if not conditions or len(conditions) != len(choices) - 1:
        raise ValueError("select needs as many choices as conditions, and at least one")
    if any(x._dtype != BOOL for x in conditions):
        raise TypeError("the conditions of select must hold booleans")
    dtype = result_type(*choices)
    *options, result = (as_any(x).astype(dtype) for x in choices)
    for condition, option in reversed([*zip(conditions, options, strict=True)]):
        result = np.where(condition, option, result)
    return result


@implements("polyval")
def polyval(p: Any, x: Any) -> Any:
    result = call("zeros_like", points := as_any(x))
    for coefficient in as_any(p):
        result = result * points + coefficient
    return result


@implements("sinc")
def sinc(x: Any) -> Any:
    turned = math.pi * as_array(x)
    return store(np.where(turned == 0, 1, np.sin(turned) / turned), None)


@implements("isclose")
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: Any = False) -> Any:
    x, y = weak_or_array(a), weak_or_array(b)
    y = y * 1.0 if isinstance(y, int) else inexact(y) if isinstance(y, np.ndarray | np.generic) else y
    is_finite = np.isfinite(as_any(y))
    result = (abs(x - y) <= weak_or_array(atol) + weak_or_array(rtol) * abs(y)) & is_finite | (x == y)
    return result | (x != x) & (y != y) if equal_nan else result


implements("allclose")(
    lambda a, b, rtol=1e-05, atol=1e-08, equal_nan=False: isclose(a, b, rtol, atol, equal_nan).all()
)


@implements("array_equal")
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> Any:
    x, y = as_any(a1), as_any(a2)
    return x.shape == y.shape and ((x == y) | (x != x) & (y != y) if equal_nan else x == y).all()


@implements("copyto")
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    if casting not in ("same_kind", "unsafe"):
        raise Unsupported(f"it calls copyto with casting={casting!r}")
    is_python = type(src) in (Number, bool, int, float, complex)
    source = call("asarray", src, result_type(dst, src) if is_python else None)
    if (extra := source.ndim - np.ndim(dst)) > 0:  # As in an assignment, leading axes of size 1 are dropped.
        source = call("squeeze", source, tuple(range(extra)))
    store(source, dst, where, casting)
