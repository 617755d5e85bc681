"""The arrays and numbers that enter a trace: what kind each is, and the symbol that stands for it."""

from __future__ import annotations

import array
import collections
import contextlib
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numgemm.calls.array_types import is_lazy, is_lazy_type, is_pandas, is_xarray
from numgemm.calls.call import Held, shape_and_type, view_as_stored
from numgemm.calls.complex_views import as_parts, is_complex
from numgemm.capture.compounds import Complex
from numgemm.capture.recipes import Recipe
from numgemm.capture.recorder import CONSTANT, DEFAULT_TYPES, DERIVED, READ, Kind, Leaf, Unsupported, current
from numgemm.capture.symbols import Array, Number, Symbol, holding
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import Quantized
from numgemm.core.dtypes import INTEGERS, native, require_use
from numgemm.graph import views
from numgemm.graph.nodes import Line, Node
from numgemm.graph.terms import Source

_PROTOCOLS = (
    "__array__",
    "__array_interface__",
    "__cuda_array_interface__",
    "__sycl_usm_array_interface__",
    "__dlpack__",
)
SEQUENCES = (list, tuple, range, collections.deque)
_MOST_ITEMS_SEEN = 64


class Format(NamedTuple):
    """Of weights, beside the kinds of their parts."""

    kind: type
    group_size: int | None
    layout: Any = None


class Weights(Symbol):
    """Stands for a `PackedMatrix` or a `Quantized`. Its parts are in the order of `parts_of`."""

    __slots__ = ("_leaf", "_parts")

    def __init__(self, leaf: Leaf, parts: list[Any]) -> None:
        self._leaf, self._parts = leaf, parts

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._leaf.format.kind


class Numbers(Symbol):
    """Stands for a list or tuple of numbers that is an argument. Only its use says whether it is an array."""

    __slots__ = ("_as_array", "_as_items", "_kind", "_recipe")

    def __init__(
        self, kind: type, as_array: Callable[[], Array], as_items: Callable[[], Any], recipe: Any
    ) -> None:
        self._kind, self._as_array, self._as_items, self._recipe = kind, as_array, as_items, recipe

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind


def is_leaf(value: Any, is_whole_argument: bool = False) -> bool:
    kind = type(value)
    if kind in SEQUENCES:
        return is_whole_argument and holds_numbers(value)
    if kind in (int, float, complex, memoryview, array.array) or issubclass(kind, PackedMatrix | Quantized):
        return True
    if issubclass(kind, np.generic):
        return not issubclass(kind, np.character)
    if issubclass(kind, Symbol | type):
        return False
    own: Any = ()
    with contextlib.suppress(AttributeError):  # An instance may have a protocol that its class lacks.
        own = object.__getattribute__(value, "__dict__")
    # In Dask's expression mode, an array has none of them.
    return any(hasattr(kind, name) or name in own for name in _PROTOCOLS) or is_lazy_type(kind)


def refuse_if_disguised(kinds: Any, line: Line | None = None) -> None:
    """Every array's symbol passes for NumPy's. So a test for one of its real classes would fail."""
    recorder = current()
    for leaf in recorder.leaves:
        value = recorder.pool[leaf.source][leaf.place]
        is_array = not leaf.format and not isinstance(value, (*SEQUENCES, numbers.Number, np.generic))
        if is_array and isinstance(value, kinds) and not isinstance(np.empty(0), kinds):
            recorder.refuse(
                f"it may test for {type(value).__name__}, the class of {leaf.name}, "
                f"but every array in it behaves as NumPy's: test that outside",
                line,
            )


def holds_numbers(items: Any, depth: int = 64) -> bool:
    if type(items) not in SEQUENCES:
        return isinstance(items, int | float | complex | np.number | np.bool_)
    seen = [items[i] for i in range(min(len(items), _MOST_ITEMS_SEEN))]
    return depth > 0 and all(holds_numbers(x, depth - 1) for x in seen[: 1 if depth < 63 else None])


def parts_of(value: Any) -> tuple[Format, list[tuple[str, Any]]]:
    """In the order in which a repeated call walks them."""
    if isinstance(value, Quantized):
        terms = value.scale, value.zero_point, value.offset
        found, first = Format(Quantized, value.group_size), [value.values, None]
    else:
        terms, packed = (value._scale, value._zero_point, value._offset), value._values
        found, first = Format(PackedMatrix, value._group_size, packed.layout), [packed.data, packed.sums]
    return found, [*zip(("values", "sums", "scale", "zero_point", "offset"), (*first, *terms), strict=True)]


def describe(name: str, value: Any, in_memory: bool) -> tuple[Kind, Any]:
    """With its shape, or its value if it is a number on the host."""
    if (kind := type(value)) in DEFAULT_TYPES:
        return Kind(DEFAULT_TYPES[kind], None, kind), value
    if kind is not Held and is_lazy(value):
        shape, dtype = shape_and_type(name, value)
        if any(size != size for size in shape):
            raise ValueError(f"{name} has chunks of unknown sizes: call its compute_chunk_sizes() first")
        return Kind(dtype, len(shape)), shape
    held = view_as_stored(name, value)[1]
    if not held.shape and isinstance(held, np.ndarray) and kind is not Held and not in_memory:
        return Kind(native(held.dtype), None), held.item()
    return Kind(native(held.dtype), len(held.shape)), held.shape


def _symbol(place: int, kind: Kind, found: Any, source: int, is_array: bool) -> Any:
    recorder = current()
    if kind.rank is not None:
        node = recorder.input(place, kind.dtype, found, is_fixed=source == CONSTANT)
        return holding(node, kind.dtype, is_array=True, is_outside=source == READ)
    term = recorder.terms.source(Source(place, None), found)
    if kind.weak:
        return Number(term)
    recorder.has_loose_scalars |= is_array and source == READ
    return holding(
        recorder.number(term, kind.dtype), kind.dtype, is_array, is_outside=is_array and source == READ
    )


def symbol_for(value: Any, name: str, source: int, is_argument: bool = False) -> Any:
    recorder = current()
    if isinstance(value, PackedMatrix | Quantized):
        return _weights(value, name, source, is_argument)
    is_array = not isinstance(value, np.generic)
    kind, found = describe(name, value, recorder.keeps_scalars_in_memory and is_array and source == READ)
    if kind.dtype not in INTEGERS or "zero_point" not in name:
        require_use(name, kind.dtype)
    leaf = recorder.add_leaf(name, source, value, is_argument, (kind,))
    symbol = _symbol(leaf.first_input, kind, found, source, is_array)
    if source == DERIVED and kind.rank or source == CONSTANT and not value.flags.c_contiguous:
        symbol._storage.order = None
    is_foreign = (
        is_pandas(value) or is_xarray(value) or is_lazy(value)
    )  # NumPy alone would not do as they do.
    if isinstance(symbol, Array) and not is_foreign and not (is_argument and kind.rank):
        symbol._recipe = symbol._storage.origin = Recipe.of_leaf(leaf, is_array)
    return symbol


def complex_array(value: Any, name: str, source: int, is_argument: bool) -> Complex:
    if is_lazy(value) or is_pandas(value) or is_xarray(value):
        raise TypeError(f"{name} is a complex {type(value).__name__}: pass its plain array, or its two parts")
    recorder, (kind, (*given, _)) = current(), describe(name, as_parts(name, value), in_memory=True)
    leaf = recorder.add_leaf(name, source, value, is_argument, (kind,), is_complex=True)
    shape = tuple([recorder.terms.source(Source(leaf.first_input, i), n) for i, n in enumerate(given)])
    node = recorder.append(Node("input", kind.dtype, (*shape, 2), (), leaf.first_input))
    both = holding(node, kind.dtype, is_outside=source == READ)
    if source == DERIVED:
        both._storage.order = None
    symbol = Complex(*[both._viewed(shape, (*views.whole(shape), views.Index(part))) for part in (0, 1)])
    if not is_argument:
        give_recipe(symbol, Recipe.of_leaf(leaf, is_array=True))
    return symbol


def give_recipe(x: Array | Complex, recipe: Recipe) -> None:
    if x._recipe is not None:
        return
    x._recipe = recipe
    if type(x) is Complex:
        give_recipe(x._real, Recipe(np.real, (recipe,)))
        give_recipe(x._imag, Recipe(np.imag, (recipe,)))
    elif x._shape == x._storage.node.shape and x._access == views.whole(x._shape):
        x._storage.origin = x._storage.origin or recipe


def _complex_constant(value: Any) -> Complex:
    copy, is_array = np.array(value), isinstance(value, np.ndarray)
    symbol = Complex(*[constant(x if is_array else x[()]) for x in (copy.real, copy.imag)])
    for part in (symbol._real, symbol._imag):
        part._recipe = part._storage.origin = None
    give_recipe(symbol, Recipe(copy.copy if is_array or copy.shape else lambda: copy[()]))
    return symbol


def constant(value: Any) -> Any:
    """A copy of what NumPy can make an array of."""
    if is_complex(value):
        return _complex_constant(value)
    try:
        held = view_as_stored(f"a {type(value).__name__} that it uses", value)
        copy = np.array(held[0].download(held[1]), native(held[1].dtype))
        require_use("an array that it uses", copy.dtype)
    except TypeError as error:
        raise Unsupported(str(error)) from None
    if copy.shape:
        return symbol_for(copy, "a constant", CONSTANT)
    symbol = holding(current().number(copy.item(), copy.dtype), copy.dtype, isinstance(value, np.ndarray))
    symbol._recipe = Recipe(copy.copy if isinstance(value, np.ndarray) else lambda: copy[()])
    return symbol


def describe_weights(name: str, value: Any) -> tuple[Format, list[tuple[Kind, Any] | None]]:
    found, parts = parts_of(value)
    described = [None if x is None else describe(f"{name}'s {part}", x, False) for part, x in parts]
    if found.kind is PackedMatrix:
        described[0] = Kind(value.dtype, len(value.shape)), value.shape
    return found, described


def _weights(value: Any, name: str, source: int, is_argument: bool) -> Weights:
    found, described = describe_weights(name, value)
    kinds = tuple([x and x[0] for x in described])
    leaf = current().add_leaf(name, source, value, is_argument, kinds, found)
    symbols = [x and _symbol(place, *x, source, False) for place, x in enumerate(described, leaf.first_input)]
    for symbol in symbols:
        if isinstance(symbol, Array):
            symbol._writeable = False
    return Weights(leaf, symbols)
