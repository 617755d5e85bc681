"""Shadows of classes and their instances.

Each of the user's classes has a mirror, whose bases are the mirrors of its bases, and whose members are read
from the real class when they are used. Shadows, and objects that the function makes, are its instances.
So Python itself does `super()`, operators, properties and `match`, and the code that they run is followed.
"""

from __future__ import annotations

import collections
import enum
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from numgemm.capture.surroundings.containers import seen_key, watch
from numgemm.capture.surroundings.libraries import as_loaded, is_followed, opaque
from numgemm.capture.surroundings.origins import is_library, is_written_in_c, objection
from numgemm.capture.surroundings.places import MISSING, Place, Record

_NOT_MIRRORED = frozenset(
    """__dict__ __weakref__ __slots__ __del__ __init_subclass__ __abstractmethods__ __class__ __classcell__
    __classdictcell__ _abc_impl""".split()
)
_NEED_EVERY_ATTRIBUTE = frozenset(("__reduce_ex__", "__reduce__", "__getstate__", "__replace__"))
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_COLLECTIONS = (*_MAPPINGS, list, set, collections.deque)
_BASES = (object, types.SimpleNamespace, tuple, *_COLLECTIONS)
_own_dict = type.__dict__["__dict__"].__get__


def real_class(cls: Any) -> Any:
    return _own_dict(cls).get("__mirrored__", cls) if isinstance(cls, type) else cls


def _record_of(cls: type) -> Record:
    return type.__getattribute__(cls, "__record__")


def c_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if is_written_in_c(base) and base.__name__ != "Generic")


def can_mirror(cls: type) -> bool:
    unfollowed = (base for base in cls.__mro__ if is_library(base) or is_written_in_c(base))
    bases = (object, str, int) if issubclass(cls, enum.Enum) else _BASES
    return c_base(cls) in bases and not any(map(objection, unfollowed))


def _class_attribute(record: Record, cls: type, name: str) -> Any:
    """The real one, with a guard in each of the user's classes that does or might define it."""

    def look_up() -> Any:
        for base in cls.__mro__:
            if not is_library(base):
                record.constant(base, base.__name__).own(name)
        return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)

    return record.once((id(cls), name), look_up)


def _is_data_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


class _Member:
    def __init__(self, owner: Place, name: str) -> None:
        self._owner, self._name = owner, name

    def _seen(self, cls: type) -> Any:
        _class_attribute(self._owner.record, real_class(cls), self._name)
        return self._owner.own(self._name).seen()

    def __get__(self, instance: Any, cls: Any = None) -> Any:
        cls = cls or type(instance)
        member = self._seen(cls)
        if instance is not None and isinstance(member, functools.cached_property):
            if id(instance) in self._owner.record.origins:
                self._owner.record.tracer.refuse(
                    f"it fills the cached property {self._name}, which is Python state: read it beforehand"
                )
            return _storage(instance).setdefault(self._name, member.func(instance))  # without 3.11's lock
        bind = getattr(type(member), "__get__", None)
        return bind(member, instance, cls) if bind else member


class _DataMember(_Member):
    def __set__(self, instance: Any, value: Any) -> None:
        self._seen(type(instance)).__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self._seen(type(instance)).__delete__(instance)


class Mirror(type):
    """The class of mirrors. A class that the function derives from one has no real class, and is its own."""

    def __getattribute__(cls, name: str) -> Any:
        record, real = _record_of(cls), real_class(cls)
        if name == "__dict__" and real is not cls and is_followed(sys._getframe(1)):
            return record.constant(real, real.__name__).namespace().seen()
        if name.startswith("__"):
            return type.__getattribute__(cls, name)
        if real is not cls and record.places and _class_attribute(record, real, name) is MISSING:
            _require_plain_metaclass(record, real, name, "__getattr__")
        return as_loaded(record, type.__getattribute__(cls, name), sys._getframe(1))

    def __setattr__(cls, name: str, value: Any) -> None:
        if real_class(cls) is cls or name == "__slotnames__":  # `copy` notes these
            type.__setattr__(cls, name, value)
        elif getattr(cls, name, MISSING) is not value:
            _record_of(cls).refuse_change(f"{cls.__name__}.{name}")

    def __delattr__(cls, name: str) -> None:
        _record_of(cls).refuse_change(f"{cls.__name__}.{name}")

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        real = real_class(cls)
        _require_plain_metaclass(_record_of(cls), real, "__call__")
        return real(*arguments, **keywords) if is_library(real) else super().__call__(*arguments, **keywords)

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(instance.__class__)

    def __subclasscheck__(cls, other: type) -> bool:
        real = real_class(cls)
        if real is cls or real in cls.__bases__:  # an abstract base would ask its subclasses in turn
            return type.__subclasscheck__(cls, other)
        return issubclass(real_class(other), real) or type.__subclasscheck__(cls, other)


def _require_plain_metaclass(record: Record, cls: type, *names: str) -> None:
    for meta in type.mro(type(cls)):
        if not is_library(meta) and any(name in vars(meta) for name in names):
            record.tracer.refuse(f"the metaclass of {cls.__name__} cannot be followed")


@functools.cache
def _metaclass(library_metaclass: type) -> type:
    return Mirror if library_metaclass is type else type("Mirror", (Mirror, library_metaclass), {})


class Instance:
    """The base of all mirrors. A shadow copies an attribute from the real object when it is first read."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """The hooks of real bases must not learn of mirrors."""

    def __getattribute__(self, name: str) -> Any:
        record, cls = _record_of(type(self)), real_class(type(self))
        place = record.origins.get(id(self))
        if name == "__class__":
            return cls if is_library(cls) else type(self)
        if place is None:
            _class_attribute(record, cls, name)
        elif name == "__dict__" and cls.__dictoffset__:
            return place.namespace().seen()
        elif name in _NEED_EVERY_ATTRIBUTE:
            attributes(self)
        else:
            _fetch(self, place, name)
        return as_loaded(record, object.__getattribute__(self, name), sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        place = _record_of(type(self)).origins.get(id(self))
        if place is not None and (held := _holder(place, name)) is not None:
            held.assign(value)
        elif place is not None and name in ("__class__", "__dict__"):
            place.record.refuse_change(f"{place.name}.{name}")
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*{*attributes(self), *dir(real_class(type(self)))}]

    def __delattr__(self, name: str) -> None:
        place = _record_of(type(self)).origins.get(id(self))
        if place is not None:
            place.record.refuse_change(f"{place.name}.{name}")
        super().__delattr__(name)


def _holder(place: Place, name: str) -> Place | None:
    """Where the real object keeps that attribute, unless its class computes it."""
    member = _class_attribute(place.record, place.kind, name)
    if type(member) is types.MemberDescriptorType:
        return place.field(name)
    return None if _is_data_descriptor(member) or not place.kind.__dictoffset__ else place.own(name)


def _storage(shadow: Any) -> dict[str, Any]:
    return object.__getattribute__(shadow, "__dict__")


def _fetch(shadow: Any, place: Place, name: str) -> None:
    held = _holder(place, name)
    if held is not None and held.value is not MISSING and name not in _storage(shadow):
        _storage(shadow)[name] = held.seen()
        slot = getattr(type(shadow), name, None) if held.parent is place else None
        if slot is not None:  # a slot of a library's class, which is not mirrored
            slot.__set__(shadow, held.seen())


def attributes(instance: Any) -> dict[str, Any]:
    """All that an instance of a mirror holds."""
    place = _record_of(type(instance)).origins.get(id(instance))
    if place is not None:
        names = [name for name, member in _slots(place.kind)]
        if place.kind.__dictoffset__:
            names += map(seen_key, place.namespace().through(tuple).items())
        for name in names:
            _fetch(instance, place, name)
    return _storage(instance)


def _slots(cls: type) -> list[tuple[str, Any]]:
    members = (member for base in cls.__mro__ if not is_written_in_c(base) for member in vars(base).items())
    return [(name, member) for name, member in members if type(member) is types.MemberDescriptorType]


def _with_every_attribute(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*instances: Any) -> Any:
        for instance in instances:
            if isinstance(type(instance), Mirror):
                attributes(instance)
        return method(*instances)

    return call


def mirror(record: Record, cls: type) -> Any:
    """That of a library's class is an empty subclass, which only shadows have."""
    place = record.constant(cls, cls.__name__)
    if place.shadow is not MISSING:
        return place.shadow
    members = {"__mirrored__": cls, "__record__": record, "__qualname__": cls.__qualname__}
    if is_library(cls):
        bases = [cls]
        members["__module__"] = cls.__module__
    else:
        bases = [base if is_library(base) else mirror(record, base) for base in cls.__bases__]
        for name, member in vars(cls).items():
            if name in _NOT_MIRRORED or type(member) is types.MemberDescriptorType:
                continue
            if name.startswith("__") and not callable(member) and not hasattr(type(member), "__get__"):
                members[name] = member  # Python's own notes, such as `__match_args__`
            elif name == "__repr__" and is_library(member):
                members[name] = member  # a dataclass's keeps state of its own, against recursion
            else:
                members[name] = (_DataMember if _is_data_descriptor(member) else _Member)(place, name)
    for name in ("__eq__", "__ne__", "__repr__"):
        if getattr(cls, name) is getattr(types.SimpleNamespace, name):
            members[name] = _with_every_attribute(getattr(cls, name))
    if not any(isinstance(base, Mirror) for base in bases):
        bases.insert(0, Instance)
    meta = _metaclass(next(meta for meta in type.mro(type(cls)) if is_library(meta)))
    return place.adopt(type.__new__(meta, cls.__name__, tuple(bases), members))


def contents(container: Any) -> list[Any]:
    """The items of a collection, or the keys and values of a mapping in turn, past any overrides."""
    base = c_base(type(container))
    if base in _MAPPINGS:
        return [part for pair in base.items(container) for part in pair]
    return [*base.__iter__(container)]


def fill(container: Any, parts: list[Any], like: Any) -> None:
    base = c_base(type(container))
    if base in _MAPPINGS:
        for key, value in zip(parts[::2], parts[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        base.__init__(container, parts, *([like.maxlen] if base is collections.deque else []))


def _copy_contents(shadow: Any, place: Place, base: type) -> None:
    """C code reads these collections directly, so they are copied whole."""
    held, parts = place.through(contents), []
    for index in range(held.length()):
        if base is set or (base in _MAPPINGS and index % 2 == 0):
            parts.append(seen_key(held.item(index)))
        else:
            name = f"{place.name}[{held.value[index - 1]!r}]" if base in _MAPPINGS else ""
            parts.append(held.item(index, name).seen())
    fill(shadow, parts, place.value)
    if base is collections.defaultdict:
        _fetch(shadow, place, "default_factory")
    watch(place, lambda: contents(shadow))


def _may_bypass_the_mirror(cls: type) -> bool:
    """Whether an attribute may be looked up by C's `__getattribute__`, without that of `Instance`."""
    if next(base for base in cls.__mro__ if "__getattribute__" in vars(base)) is not Instance:
        return True
    methods = (member for base in real_class(cls).__mro__ for member in vars(base).values())
    return any(type(f) is types.FunctionType and "__getattribute__" in f.__code__.co_names for f in methods)


def shadow_instance(place: Place) -> Any:
    if not can_mirror(place.kind):
        return opaque(place)
    base, cls = c_base(place.kind), mirror(place.record, place.kind)
    if issubclass(cls, enum.Enum):
        place.fix()
    if base is tuple:
        names = dict(enumerate(getattr(place.kind, "_fields", ())))
        parts = (
            place.item(i, f"{place.name}.{names[i]}" if i in names else "") for i in range(place.length())
        )
        shadow = place.adopt(tuple.__new__(cls, [part.seen() for part in parts]))
    elif base in (str, int):
        shadow = place.adopt(base.__new__(cls, base.__getnewargs__(place.value)[0]))
    else:
        shadow = place.adopt(base.__new__(cls))
    if base in _COLLECTIONS:
        _copy_contents(shadow, place, base)
    if place.record.once(("bypasses", id(cls)), lambda: _may_bypass_the_mirror(cls)):
        attributes(shadow)

    def check() -> None:
        """`object.__setattr__` goes past the mirror."""
        for name, value in list(_storage(shadow).items()):
            (_holder(place, name) or place.record.refuse_change(f"{place.name}.{name}")).assign(value)

    place.record.last_checks.append(check)
    return shadow
