"""Every operation on a symbol comes here, and goes to its fused form, to NumPy on the host, or nowhere."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from numgemm.capture import host, layouts, leaves, picks
from numgemm.capture.compounds import Complex, Selected, is_complex, plain_arrays_in, spelled_part
from numgemm.capture.leaves import Numbers
from numgemm.capture.recipes import items_in
from numgemm.capture.recorder import DEFAULT_TYPES, Unsupported, Value, current, users_line
from numgemm.capture.symbols import Array, Block, Number, Symbol, fresh, term_of
from numgemm.graph.terms import Scalar, Term, hint, settle

Function = TypeVar("Function", bound=Callable[..., Any])

# The fused forms, by NumPy's names. Those of its submodules and SciPy's have a prefix, as in "linalg.norm".
FUNCTIONS: dict[str, Callable[..., Any]] = {}
# These take over where an argument is of their kind. Each is given the plain form, and then the arguments.
ON_COMPLEX: dict[str, Callable[..., Any]] = {}
ON_SELECTED: dict[str, Callable[..., Any]] = {}

SELECTED = "elements that a mask selects, whose shape depends on elements: use np.where"


class NotPlain(Unsupported):
    """A form has met a kind of array that it does not take."""

    def __init__(self, kind: str, name: str | None = None) -> None:
        super().__init__(f"it uses {name}, which has no fused form for {kind}" if name else f"it uses {kind}")
        self.kind = kind


def implements(*names: str, table: dict[str, Any] = FUNCTIONS) -> Callable[[Function], Function]:
    """A fused form has NumPy's parameters, as far as it supports them. It may call NumPy on symbols."""

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def dispatch(name: str, real: Any, form: Callable[..., Any] | None, arguments: Any, keywords: Any) -> Any:
    """`real` does the same to NumPy's arrays, if anything does."""
    recorder = current()
    if recorder.is_inside:
        return _fused(name, form, arguments, keywords)
    recorder.count_operation()
    recorder.line, recorder.written = users_line(), []
    recipe = host.recipe_of(real, arguments, keywords) if real else None
    if recipe is None or not recipe.is_constant:
        for x in items_in((arguments, keywords)):
            for array in plain_arrays_in(x):
                host.fold(array)
                if recorder.paths is not None:
                    recorder.paths.writer.note(array)
    recorder.is_inside = True
    try:
        result = _fused(name, form, arguments, keywords)
        if name == "indexing":
            result = picks.as_in_numpy(result, FUNCTIONS["getitem"], *arguments)
        if recorder.written:
            picks.follow_writes()
    except Unsupported as error:
        if recipe is None or recorder.written:
            recorder.refuse(str(error))
        recorder.is_inside = False
        return _on_the_host(name, real, arguments, keywords)
    finally:
        recorder.is_inside = False
    layouts.note_order(result, name, real, arguments, keywords)
    for storage in recorder.written:
        storage.last_write = recipe
        storage.is_host &= recipe is not None and not storage.is_outside
    if recipe is not None:
        host.give_recipes(result, recipe)
    return result if recorder.paths is None else recorder.paths.decided(result)


def _fused(name: str, form: Callable[..., Any] | None, arguments: Any, keywords: Any) -> Any:
    if form is None:
        raise Unsupported(f"it uses {name}, which has no fused form")
    chosen = _form_for(name, form, (arguments, keywords))
    try:
        return chosen(*arguments, **keywords)
    except NotPlain as error:
        raise NotPlain(error.kind, name) from None
    except TypeError:
        try:
            for each in (form, chosen):
                inspect.signature(each).bind(*arguments, **keywords)
        except TypeError as error:
            raise Unsupported(f"it calls {name} in a way that has no fused form ({error})") from None
        raise


def _form_for(name: str, form: Callable[..., Any], given: Any) -> Callable[..., Any]:
    items = items_in(given) if name in ON_COMPLEX or name in ON_SELECTED else ()
    if name in ON_SELECTED and Selected in map(type, items):
        return functools.partial(ON_SELECTED[name], form)
    if name in ON_COMPLEX and any([is_complex(x) or spelled_part(x) is not None for x in items]):
        return functools.partial(ON_COMPLEX[name], form)
    return form


def call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """One fused form, from another. The installed NumPy need not have that name."""
    return _fused(name, FUNCTIONS[name], arguments, keywords)


def _on_the_host(name: str, real: Any, arguments: Any, keywords: Any) -> Any:
    try:
        try:
            if not name.endswith(".at"):  # That method of a ufunc writes to read-only arrays too.
                return host.derive(real, *arguments, **keywords)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
        if not arguments or type(arguments[0]) is not Block or "out" in keywords:
            raise Unsupported(f"it has {name} write to an array, which has no fused form")
        arguments[0][...] = host.derive(functools.partial(_changed_by, real), *arguments, **keywords)
    except Unsupported as error:
        current().refuse(str(error))


def _changed_by(function: Any, x: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if function(x := x.copy(), *arguments, **keywords) is not None:
        raise Unsupported("it has a function with no fused form write to an array")
    return x


# What fused forms make of their arguments.


def as_array(x: Any) -> Array:
    if type(array := as_any(x)) is Complex:
        raise NotPlain("complex numbers")
    return array


def as_any(x: Any) -> Any:
    """An `Array`, or a `Complex`."""
    if (kind := type(x)) is Block or kind is Array or kind is Complex:
        return x
    if kind is Selected:
        raise NotPlain(SELECTED)
    if (kind is Number or kind is complex) and is_complex(x):
        return Complex(as_array(x.real), as_array(x.imag))
    if kind is Number or kind in DEFAULT_TYPES:
        return fresh(value_of(x))
    if kind is Numbers:
        return x._as_array()
    if issubclass(kind, Symbol):
        raise Unsupported(f"it uses a {x.__class__.__name__} as an array")
    x = [*x] if isinstance(x, tuple | list) else x
    symbols = [y for y in items_in(x) if issubclass(type(y), Symbol)]
    if any(type(y) is not Number for y in symbols) or any(isinstance(y, tuple | list) for y in items_in(x)):
        return call("stack", x)
    return host.derive(np.array, x) if symbols else leaves.constant(x)


def value_of(x: Any) -> Value:
    if (kind := type(hint(term := term_of(x)))) in DEFAULT_TYPES:
        return Value(term, DEFAULT_TYPES[kind], kind)
    return as_array(x)._value


def size_of(x: Any) -> Scalar:
    """An integer that may shape the graph. One that comes of a float holds only for that float's value."""
    if type(x) is Array or type(x) is Block:
        if x._shape or x._dtype.kind not in "iu":
            raise TypeError(f"only an integer scalar can be an index or a size, not {x!r}")
        try:
            x = host.derive(operator.index, x)
        except Unsupported:
            raise Unsupported("it has a shape or a slice that depends on an array's elements") from None
    if type(term := term_of(x)) is not Term:
        return operator.index(term)
    operator.index(term.hint)
    return settle(term) if term.reads_floats or type(term.hint) is not int else term


def is_sequence(x: Any) -> bool:
    return isinstance(x, tuple | list | range) or (isinstance(x, np.ndarray) and x.ndim > 0)


def sizes_of(shape: Any) -> tuple[Scalar, ...]:
    return tuple([size_of(x) for x in (shape if is_sequence(shape) else (shape,))])


def axis_of(axis: Any, rank: int) -> int:
    if not -rank <= (index := operator.index(axis)) < rank:
        raise np.exceptions.AxisError(index, rank)
    return index % rank


def axes_of(axis: Any, rank: int) -> list[int]:
    """None stands for all. NumPy lets a scalar be reduced along an axis 0 or -1."""
    if not rank and type(axis) is int and axis in (0, -1):
        return []
    axes = [
        axis_of(x, rank) for x in (range(rank) if axis is None else axis if is_sequence(axis) else (axis,))
    ]
    if len(set(axes)) < len(axes):
        raise ValueError(f"an axis is repeated in {axes}")
    return axes
