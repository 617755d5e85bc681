"""Ufuncs and their methods, `where`, `clip` and `astype`."""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.capture import operations
from numgemm.capture.dispatch import FUNCTIONS, as_array, implements, value_of
from numgemm.capture.functions.shapes import arranged
from numgemm.capture.recorder import Unsupported, Value, current
from numgemm.capture.symbols import Array, Block, fresh, write

# The reduction and the running one that each ufunc has.
_FOLDS = {
    **{"add": ("sum", "cumsum"), "multiply": ("prod", "cumprod")},
    **{"maximum": ("max", "maximum.accumulate"), "minimum": ("min", "minimum.accumulate")},
    **{"logical_and": ("all", None), "logical_or": ("any", None)},
}


def call_ufunc(
    ufunc: np.ufunc,
    /,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Any:
    recorder, outs = current(), inputs[ufunc.nin :] or (out if type(out) is tuple else (out,) * ufunc.nout)
    if len(inputs) < ufunc.nin:
        raise TypeError(f"{ufunc.__name__} takes {ufunc.nin} operands, not {len(inputs)}")
    if not operations.has_form(ufunc.__name__):
        results = [FUNCTIONS[f"ufunc.{ufunc.__name__}"](*inputs[: ufunc.nin])._value]
    else:
        values = [*map(value_of, inputs[: ufunc.nin])]
        if dtype is not None:
            values = [_in_type(ufunc, x, dtype) for x in values]
        results = operations.apply(recorder, ufunc, *values)
    given = [delivered(x, target, where, casting) for x, target in zip(results, outs, strict=True)]
    return given[0] if ufunc.nout == 1 else tuple(given)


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
            else fresh(operations.where(recorder, value_of(where), result, result))
        )
    if type(out) is not Block:
        raise Unsupported("it has out= name an array that was not made or read by the function")
    if casting != "unsafe":
        operations.require_same_kind(result.dtype, out._dtype)
    stored = operations.astype(recorder, result, recorder.own_types.get(out._dtype, out._dtype))
    if where is not True:
        stored = operations.where(recorder, value_of(where), stored, out._value)
    try:
        write(out, stored.term)
    except ValueError as error:
        raise ValueError(f"an in-place operator cannot store its result: {error}") from None
    return out


def ufunc_method(ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: Any) -> Any:
    if method == "outer":
        a, b = map(as_array, inputs)
        return ufunc(arranged(a, [*range(len(a._shape)), *[None] * len(b._shape)]), b, **keywords)
    name = dict(zip(("reduce", "accumulate"), _FOLDS.get(ufunc.__name__, ()), strict=False)).get(method)
    if name is None:
        raise Unsupported(f"it uses {ufunc.__name__}.{method}, which has no fused form")
    if len(inputs) > 2 or keywords.get("out") is not None:
        raise Unsupported(f"it calls {ufunc.__name__}.{method} with out=")
    return FUNCTIONS[name](inputs[0], **{"axis": inputs[1] if inputs[1:] else 0, **keywords})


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
