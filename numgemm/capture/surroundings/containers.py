"""Shadows of lists and dicts, which read an item when it is asked for.

They are no subclasses, since C code would read a subclass's own storage and find it empty.
"""

from __future__ import annotations

import copy
import enum
import numbers
import operator
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from typing import Any, NoReturn

import numpy as np

from numgemm.capture.surroundings.constants import is_constant, pin
from numgemm.capture.surroundings.libraries import unwrapped
from numgemm.capture.surroundings.origins import is_library, is_unfollowed_function
from numgemm.capture.surroundings.places import MISSING, Place, Record


def watch(place: Place, contents: Callable[[], list[Any]]) -> None:
    """Refuses the run if a copy's contents end as other objects than they are now."""
    before = contents()

    def check() -> None:
        after = contents()
        if len(before) != len(after) or any(map(operator.is_not, before, after)):
            place.record.refuse_change(place.name)

    place.record.last_checks.append(check)


def flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _may_be_held(key: Any) -> bool:
    """Whether a reader may keep it alive, and hash it without running the user's code."""
    is_function = type(key) is np.ufunc or (is_unfollowed_function(key) and is_library(key))
    return is_constant(key) or isinstance(key, type | enum.Enum) or is_function


def _refuse_key(record: Record, key: Any) -> NoReturn:
    record.tracer.refuse(
        f"a {key.__class__.__name__} as a key of an outside dict, set or cache is not followed"
    )


def seen_key(place: Place) -> Any:
    """A key is hashed, so a number in it cannot be a symbol."""
    if place.kind is tuple:
        return tuple(map(seen_key, place.items()))
    if not _may_be_held(place.value):
        _refuse_key(place.record, place.value)
    return pin(place) if is_constant(place.value) else place.seen()


def real_key(record: Record, key: Any) -> Any:
    if type(key) is tuple:
        return tuple(real_key(record, part) for part in key)
    if type(key) is slice:
        return slice(*real_key(record, (key.start, key.stop, key.step)))
    if record.tracer.is_symbol(key):
        if not isinstance(key, numbers.Real):
            _refuse_key(record, key)
        return operator.index(key) if isinstance(key, numbers.Integral) else float(key)
    real = record.origins[id(key)].value if id(key) in record.origins else unwrapped(key)
    return real if _may_be_held(real) else _refuse_key(record, real)


class Lazy:
    __slots__ = ("_place", "_whole")
    __hash__ = None  # type: ignore[assignment]

    _place: Place
    _whole: Any

    def __new__(cls, place: Any = ()) -> Any:
        if type(place) is not Place:  # libraries make a container like another by `type(other)(items)`
            return dict(place) if cls is Dict else list(place)
        self = super().__new__(cls)
        self._place, self._whole = place, MISSING
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._place.kind

    def __len__(self) -> int:
        return self._place.length()

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is slice:
            self._place.record.refuse_change(self._place.name)
        self._at(key).assign(value)

    def __copy__(self) -> Any:
        return whole(self).copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(whole(self), memo)

    def _at(self, key: Any) -> Place:
        raise NotImplementedError


def whole(shadow: Any) -> Any:
    """A plain list or dict of all its items."""
    if shadow._whole is MISSING:
        contents = shadow._whole = {key: shadow[key] for key in shadow} if type(shadow) is Dict else [*shadow]
        watch(shadow._place, lambda: flat(contents))
    return shadow._whole


def _completed(readers: str, writers: str) -> Callable[[Any], Any]:
    """Adds the methods that need every item, and those that would change the container."""

    def reader(name: str) -> Callable[..., Any]:
        def read(self: Lazy, *given: Any) -> Any:
            return getattr(whole(self), name)(*(whole(x) if type(x) is type(self) else x for x in given))

        return read

    def write(self: Lazy, *given: Any, **keywords: Any) -> None:
        self._place.record.refuse_change(self._place.name)

    def complete(cls: Any) -> Any:
        for name in f"{readers} copy __eq__ __ne__ __repr__ __reversed__".split():
            setattr(cls, name, reader(name))
        for name in f"{writers} pop clear __delitem__".split():
            setattr(cls, name, write)
        return cls

    return complete


@MutableSequence.register
@_completed(
    "index count __contains__ __add__ __mul__ __rmul__ __lt__ __le__ __gt__ __ge__",
    "append extend insert remove reverse sort __iadd__ __imul__",
)
class List(Lazy):
    __slots__ = ()

    def _at(self, key: Any) -> Place:
        index = operator.index(key)
        if abs(index) >> 62 or self._place.item(index).value is MISSING:
            raise IndexError("list index out of range")
        return self._place.item(index)

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            return [self[index] for index in range(len(self))[key]]
        return self._at(key).seen()

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __radd__(self, other: Any) -> Any:
        return other + whole(self)


@MutableMapping.register
@_completed("values items __or__ __ror__", "popitem __ior__")
class Dict(Lazy):
    __slots__ = ()

    def _at(self, key: Any) -> Place:
        return self._place.entry(real_key(self._place.record, key))

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._at(key).seen()

    def __contains__(self, key: Any) -> bool:
        return self._at(key).value is not MISSING

    def __iter__(self) -> Iterator[Any]:
        return map(seen_key, self._place.through(tuple).items())

    def keys(self) -> Any:
        return dict.fromkeys(iter(self)).keys()

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *given: Any, **keywords: Any) -> None:
        for key, value in dict(*given, **keywords).items():
            self[key] = value
