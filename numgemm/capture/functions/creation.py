"""New arrays: copies, fills and ranges."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from numgemm.capture import host, operations
from numgemm.capture.dispatch import as_any, as_array, call, implements, size_of, value_of
from numgemm.capture.functions.elementwise import astype
from numgemm.capture.functions.shapes import at_least, checked_shape, require_size
from numgemm.capture.recipes import items_in
from numgemm.capture.recorder import Unsupported, Value, current
from numgemm.capture.symbols import Array, Block, Number, fresh, holding, number, stretch, term_of
from numgemm.core.dtypes import FLOAT64, FLOATS, INT64, DType
from numgemm.core.sizes import greatest
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, apply, on_sizes
from numgemm.graph.views import Sizes, whole


@implements("asarray", "asanyarray")
def asarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None) -> Array:
    if order not in (None, "K", "A") and copy is None:
        return ascontiguousarray(a, dtype)
    if type(a) not in (Array, Block) and dtype is not None and not isinstance(a, np.ndarray):
        if (wanted := operations.parse_type("dtype", dtype)) not in FLOATS:  # Python's integers must fit.
            if type(a) is Number or type(a) is int:
                return fresh(Value(assigned(a, wanted), wanted), is_array=True)
            if all(type(x) not in (Array, Block) for x in items_in(a)):
                return host.derive(np.array, a, wanted)
    x = as_array(a)
    if copy is False and (type(a) is not Block or (dtype is not None and np.dtype(dtype) != x._dtype)):
        raise ValueError("an array cannot be made of this without a copy")
    result = (
        astype(x, x._dtype if dtype is None else dtype, copy=bool(copy)) if dtype is not None or copy else x
    )
    return result if type(result) is Block else fresh(result._value, is_array=True)


@implements("array")
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Array:
    return at_least(asarray(object, dtype, None if copy else order, copy=copy or None), operator.index(ndmin))


@implements("ascontiguousarray", "asfortranarray")
def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    """Strides decide whether NumPy copies, so neither array may be written afterwards."""
    result = at_least(asarray(a, dtype), 1)
    if type(a) is Block and result._storage is a._storage:
        result._storage.root.is_detached = True
        return result._viewed(result._shape, whole(result._shape))  # On the host it is NumPy's own result.
    return result


@implements("copy")
def copy(a: Any, order: Any = "K", subok: bool = False) -> Array:
    return fresh(as_array(a)._value, is_array=True)


def assigned(value: Any, dtype: DType) -> Node:
    """As NumPy converts what is assigned to an array of that type."""
    recorder, given = current(), value_of(value)
    if given.weak and type(given.term) is not Node:
        if given.weak is float and dtype not in FLOATS and dtype.kind != "b":
            given = Value(apply(int, given.term), INT64, int)
        return recorder.convert(given, dtype)
    return operations.astype(recorder, given, recorder.own_types.get(dtype, dtype)).term


def filled(shape: Sizes, value: Any, dtype: Any) -> Array:
    own = value_of(value).dtype if dtype is None else operations.parse_type("dtype", dtype)
    return holding(stretch(current().snapshot(assigned(value, own)), shape), own, is_array=True)


@implements("full")
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Array:
    return filled(checked_shape(shape), fill_value, dtype)


@implements("full_like")
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Array:
    x = as_any(a)
    return call("full", x.shape if shape is None else shape, fill_value, x._dtype if dtype is None else dtype)


def _add_fills(name: str, value: int) -> None:
    @implements(name)
    def new(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Array:
        return full(shape, value, FLOAT64 if dtype is None else dtype)

    @implements(f"{name}_like")
    def like(
        a: Any,
        dtype: Any = None,
        order: Any = "K",
        subok: bool = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Array:
        return full_like(a, value, dtype, shape=shape)


# What a write replaces is never filled, so an empty array may as well hold zeros.
for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    _add_fills(_name, _value)


def counting(length: Scalar) -> Array:
    return holding(current().iota(length), INT64)


@on_sizes
def steps_between(start: int, stop: int, step: int) -> int:
    return greatest(-((start - stop) // step), 0)


def _float_steps(start: float, stop: float, step: float) -> int:
    return max(math.ceil((stop - start) / step), 0)


@implements("arange")
def arange(
    start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Array:
    start, stop, step = (0, start, step) if stop is None else (start, stop, 1 if step is None else step)
    if not all(isinstance(x, int | float) and type(x) is not Array for x in (start, stop, step)):
        raise Unsupported("it calls arange with bounds that come from an array's elements")
    wanted = None if dtype is None else operations.parse_type("dtype", dtype)
    if all(isinstance(x, int) for x in (start, stop, step)):
        length = current().check(steps_between, *map(size_of, (start, stop, step)))
        result = counting(length) if term_of(step) == 1 else counting(length) * step
        return astype(result if term_of(start) == 0 else result + start, wanted or INT64, copy=False)
    if wanted not in (None, FLOAT64):
        raise Unsupported("it calls arange with floats and a dtype")
    length = size_of(number(apply(_float_steps, *map(term_of, (start, stop, step)))))
    return start + astype(counting(length), FLOAT64) * (start + step - start)


@implements("linspace")
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Array:
    if np.ndim(start) or np.ndim(stop):
        raise Unsupported("it calls linspace with arrays for its ends")
    places = counting(current().check(require_size, length := size_of(num)))
    first, last = (x * 1.0 for x in (start, stop))
    own = operations.common_type(value_of(first), value_of(last))
    parts = number(apply(on_sizes(greatest), length - bool(endpoint), 1))
    result = astype(places, own) * ((last - first) / parts) + first
    if endpoint:
        result = np.where(places == parts, last, result)
    if dtype is not None and operations.parse_type("dtype", dtype) not in FLOATS:
        result = np.floor(result)
    return result if dtype is None else astype(result, dtype, copy=False)


def below_diagonal(rows: Scalar, columns: Scalar) -> Any:
    """How far each element is."""
    return counting(rows)[:, None] - counting(columns)


@implements("eye")
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None
) -> Array:
    return astype(below_diagonal(*checked_shape((N, N if M is None else M))) == -k, dtype or float)


@implements("identity")
def identity(n: Any, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


@implements("tri")
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Array:
    return astype(below_diagonal(*checked_shape((N, N if M is None else M))) >= -k, dtype)


def _triangle(m: Any, keeps: Any) -> Any:
    shape = (x := as_array(m))._shape
    return np.where(
        keeps(below_diagonal(*(shape[-2:] if shape[1:] else shape * 2))), x, filled((), 0, x._dtype)
    )


implements("tril")(lambda m, k=0: _triangle(m, lambda below: below >= -k))
implements("triu")(lambda m, k=0: _triangle(m, lambda below: below <= -k))
