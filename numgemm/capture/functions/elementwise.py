"""Ufuncs and their methods, `where`, `clip` and `astype`."""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.capture import operations
from numgemm.capture.compounds import Complex, Selected, is_complex, plain_arrays_in, spelled_part
from numgemm.capture.dispatch import (
    FUNCTIONS,
    ON_COMPLEX,
    ON_SELECTED,
    as_any,
    as_array,
    call,
    implements,
    value_of,
)
from numgemm.capture.recorder import Unsupported, Value, current
from numgemm.capture.symbols import Array, Block, fresh, write
from numgemm.core.dtypes import BOOL

# The reduction and the running one that each ufunc has.
_FOLDS = {
    **{"add": ("sum", "cumsum"), "multiply": ("prod", "cumprod")},
    **{"maximum": ("max", "maximum.accumulate"), "minimum": ("min", "minimum.accumulate")},
    **{"logical_and": ("all", None), "logical_or": ("any", None)},
    **{"fmax": ("nanmax", None), "fmin": ("nanmin", None)},
}


def call_ufunc(ufunc: np.ufunc, /, *inputs: Any, **keywords: Any) -> Any:
    if not ufunc.nin <= len(inputs) <= ufunc.nargs:
        raise TypeError(f"{ufunc.__name__} takes {ufunc.nin} operands, not {len(inputs)}")
    out = inputs[ufunc.nin :] or keywords.get("out")
    keywords["out"] = (*out, *[None] * (ufunc.nout - len(out))) if type(out) is tuple else (out,) * ufunc.nout
    operands = [as_any(x) if isinstance(x, list | tuple) else x for x in inputs[: ufunc.nin]]
    given = [*operands, *keywords["out"]]
    if Selected in map(type, given):
        return ON_SELECTED["ufunc"](ufunc, operands, **keywords)
    if f"ufunc.{ufunc.__name__}" in FUNCTIONS:
        return _composed(ufunc, operands, **keywords)
    if unknown := keywords.keys() - {"out", "where", "dtype", "casting"}:
        raise Unsupported(f"it calls {ufunc.__name__} with {min(unknown)}=, which has no fused form")
    if keywords.get("casting", "same_kind") not in ("same_kind", "unsafe"):
        raise Unsupported(f"it calls {ufunc.__name__} with casting={keywords['casting']!r}")
    if any(map(is_complex, given)) or spelled_part(keywords.get("dtype")) is not None:
        return ON_COMPLEX["ufunc"](ufunc, operands, **keywords)
    return _on_real_values(ufunc, operands, **keywords)


def _on_real_values(
    ufunc: np.ufunc, operands: list[Any], out: Any, dtype: Any = None, **delivery: Any
) -> Any:
    values = [*map(value_of, operands)]
    if dtype is not None:
        values = [_in_type(ufunc, x, dtype) for x in values]
    results = operations.apply(current(), ufunc, *values)
    if dtype is not None and results[0].dtype != values[0].dtype:
        raise TypeError(f"{ufunc.__name__} has no loop that gives {values[0].dtype}")
    given = [delivered(x, target, **delivery) for x, target in zip(results, out, strict=True)]
    return given[0] if ufunc.nout == 1 else tuple(given)


def _composed(ufunc: np.ufunc, operands: list[Any], out: Any, dtype: Any = None, **keywords: Any) -> Any:
    """One that is no node, such as `matmul`."""
    if dtype is not None:
        operands = [np.positive(as_any(x), dtype=dtype) for x in operands]
    result = call(f"ufunc.{ufunc.__name__}", *operands, **keywords)
    return store(result, out[0]) if out[0] is not None or type(result) is Complex else fresh(result._value)


def store(result: Any, out: Any, where: Any = True, casting: str = "same_kind") -> Any:
    """Delivers a new array of any kind, which is the result itself if there is no `out`."""
    if out is None:
        return result if result._shape else result[()]
    if type(out) is not Complex:
        if type(result) is Complex and casting != "unsafe":
            raise TypeError(f"an in-place operator cannot store {result._dtype} in {out.dtype}")
        return delivered(as_array(result)._value, out, where, casting)
    where = where if where is True else fresh(value_of(where))
    for part, target in zip([result.real._value, result.imag._value], plain_arrays_in(out), strict=True):
        delivered(part, target, where)
    return out


def checked_mask(where: Any) -> Value:
    if (mask := value_of(where)).dtype != BOOL and not mask.weak:
        raise TypeError(f"where= must hold booleans, not {mask.dtype}")
    return mask


def _in_type(ufunc: np.ufunc, x: Value, dtype: Any) -> Value:
    wanted = operations.parse_type("dtype", dtype)
    if wanted.kind == "b":
        raise Unsupported(f"it calls {ufunc.__name__} with dtype=bool")
    operations.require_same_kind(x.dtype if x.weak is not int else wanted, wanted)
    return operations.astype(current(), x, wanted)


def delivered(result: Value, out: Any, where: Any = True, casting: str = "same_kind") -> Array:
    """As a new array, or in `out`. Without that, NumPy leaves anything where `where` is false."""
    recorder = current()
    if out is None:
        return (
            fresh(result)
            if where is True
            else fresh(operations.where(recorder, checked_mask(where), result, result))
        )
    if type(out) is not Block:
        raise Unsupported("it has out= name an array that was not made or read by the function")
    if casting != "unsafe":
        operations.require_same_kind(result.dtype, out._dtype)
    stored = operations.astype(recorder, result, recorder.own_types.get(out._dtype, out._dtype))
    if where is not True:
        stored = operations.where(recorder, checked_mask(where), stored, out._value)
    try:
        write(out, stored.term)
    except ValueError as error:
        raise ValueError(f"an in-place operator cannot store its result: {error}") from None
    return out


def ufunc_method(ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: Any) -> Any:
    if method == "outer":
        a, b = map(as_any, inputs)
        return ufunc(a[(..., *[None] * b.ndim)], b, **keywords)
    name = dict(zip(("reduce", "accumulate"), _FOLDS.get(ufunc.__name__, ()), strict=False)).get(method)
    if name is None:
        raise Unsupported(f"it uses {ufunc.__name__}.{method}, which has no fused form")
    if len(inputs) > 2 or keywords.get("out") is not None:
        raise Unsupported(f"it calls {ufunc.__name__}.{method} with out=")
    return call(name, inputs[0], **{"axis": inputs[1] if inputs[1:] else 0, **keywords})


@implements("where")
def where(condition: Any, /, *choices: Any) -> Array:
    if len(choices) != 2:
        raise Unsupported(
            "it calls where with a condition alone, which gives a shape that depends on elements"
        )
    return fresh(operations.where(current(), *map(value_of, (condition, *choices))), is_array=True)


@implements("clip")
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Array:
    bounds = (a_min if min is None else min, a_max if max is None else max)
    low, high = (None if x is None else value_of(x) for x in bounds)
    return delivered(operations.clip(current(), value_of(a), low, high), out)


@implements("astype")
def astype(x: Any, dtype: Any, order: str = "K", *, copy: bool = True) -> Array:
    array = as_array(x)
    result = operations.astype(current(), array._value, dtype)
    if not copy and result.dtype == array._dtype and not array._weak:
        return array
    return fresh(result, is_array=type(array) is Block)
