"""The record of what a function has read: a tree of places, each one step from its parent."""

from __future__ import annotations

import ctypes
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NoReturn, Protocol

import numpy as np

from numgemm.capture.surroundings.origins import objection


class Tracer(Protocol):
    """What makes the symbols, and knows the libraries."""

    def is_leaf(self, value: Any, is_whole_argument: bool) -> bool: ...

    def leaf(self, value: Any, name: str, is_argument: bool) -> Any:
        """The symbol. `is_argument` says that items alone lead to it from the call's arguments."""

    def library(self, function: Any) -> Any:
        """What to call in place of a function that is not followed."""

    def is_symbol(self, value: Any) -> bool: ...

    def refuse(self, reason: str) -> NoReturn: ...

    def class_check(self, cls: type) -> Callable[[], None]:
        """What refuses the run if an array that was read is of that class, and its symbol is not."""


class _Missing:
    """What a place holds when there is no such item or attribute."""


MISSING: Any = _Missing()

# The reader calls this too. `vars` gives only a view of a class's dict, and an object may override it.
_namespace = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


class Step(enum.IntEnum):
    """How a place's value comes from its parent's."""

    ENTRY = 0  # of a dict
    TUPLE_ITEM = 1
    LIST_ITEM = 2
    NAMESPACE = 3  # the dict of an object's attributes
    FIELD = 4  # an attribute that no Python code computes
    GIVEN = 5  # the function, the arguments or the keywords
    CONSTANT = 6
    CALL = 7
    CODE = 8  # of a function, as a quicker FIELD
    GLOBALS = 9


_TO_ITEMS = (Step.ENTRY, Step.TUPLE_ITEM, Step.LIST_ITEM, Step.CALL)


class Check(enum.IntEnum):
    """What must hold of a place's value, besides its exact type."""

    NOTHING = 0
    LENGTH = 1
    IS = 2
    EQUALS = 3
    IS_AT = 4  # it is also the value of an earlier place


class Record(ABC):
    """The state of one run."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.errors, self.habits = tracer, np.geterr(), frozenset[str]()
        self.places: list[Place] = []
        self.leaves: list[Place] = []
        self.origins: dict[int, Place] = {}  # by the id of a shadow, which its place keeps alive
        self.last_checks: list[Callable[[], None]] = []  # for changes that cannot be seen as they happen
        self._firsts: dict[Hashable, Place] = {}
        self._made: dict[Hashable, Any] = {}

    @abstractmethod
    def substitute(self, place: Place) -> Any:
        """What the function gets in place of the value."""

    @abstractmethod
    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Calls a function that is not followed."""

    def given(self, index: int, value: Any, name: str) -> Place:
        return Place(self, None, Step.GIVEN, index, value, name, is_argument=index > 0)

    def constant(self, value: Any, name: str) -> Place:
        return self.once(
            ("constant", id(value)), lambda: Place(self, None, Step.CONSTANT, value, value, name)
        )

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def first_place(self, value: Any) -> Place | None:
        return self._firsts.get(("", id(value)))

    def merge(self, place: Place, role: str = "") -> Place:
        """The place at which this object was first met, where it must be found at later calls too."""
        first = self._firsts.setdefault((role, id(place.value)), place)
        if first is not place:
            earlier, later = sorted((first, place), key=lambda each: each.index)
            later.also().expect(Check.IS_AT, earlier)
        return first

    def require_followable(self, function: Any) -> None:
        if reason := objection(function):
            self.tracer.refuse(reason)

    def check_changes(self) -> None:
        if np.geterr() != self.errors:
            self.refuse_change("NumPy's handling of errors")
        for check in self.last_checks:
            check()

    def refuse_change(self, name: str) -> NoReturn:
        self.tracer.refuse(f"it changes {name}, which is Python state outside the function")

    def close(self) -> None:
        """Shadows sit in cycles, which must not keep the user's objects until the next collection."""
        for place in self.places:
            place.forget()
        for held in (self.places, self.leaves, self.origins, self.last_checks, self._firsts, self._made):
            held.clear()


class Place:
    """Where a value was read. `shadow` is what the function gets for it."""

    def __init__(
        self,
        record: Record,
        parent: Place | None,
        step: Step,
        operand: Any,
        value: Any,
        name: str,
        is_argument: bool = False,
    ) -> None:
        self.record, self.parent, self.step, self.operand = record, parent, step, operand
        self.value, self.kind, self.name, self.is_argument = value, type(value), name, is_argument
        self.check, self.expected = Check.NOTHING, MISSING
        self.is_distinct = False  # whether its object must differ from those of all other such places
        self.shadow = MISSING
        self._children: dict[Hashable, Place] = {}
        self.index = len(record.places)
        record.places.append(self)

    def forget(self) -> None:
        self.value = self.operand = self.expected = self.shadow = MISSING
        self._children.clear()

    def _child(self, step: Step, operand: Any, read: Callable[[], Any], name: str) -> Place:
        if self.value is MISSING:
            raise TypeError(f"{name} is read after the fused function that held it has returned")
        if (step, operand) not in self._children:
            is_argument = self.is_argument and step in _TO_ITEMS
            self._children[step, operand] = Place(self.record, self, step, operand, read(), name, is_argument)
        return self._children[step, operand]

    def entry(self, key: Hashable, name: str = "") -> Place:
        name = name or f"{self.name}[{key!r}]"
        return self._child(Step.ENTRY, key, lambda: dict.get(self.value, key, MISSING), name)

    def item(self, index: int, name: str = "") -> Place:
        base: Any = tuple if issubclass(self.kind, tuple) else list

        def read() -> Any:
            size = base.__len__(self.value)
            return base.__getitem__(self.value, index) if -size <= index < size else MISSING

        step = Step.TUPLE_ITEM if base is tuple else Step.LIST_ITEM
        return self._child(step, index, read, name or f"{self.name}[{index}]")

    def items(self) -> list[Place]:
        return [self.item(index) for index in range(self.length())]

    def field(self, attribute: str, name: str = "") -> Place:
        def read() -> Any:
            try:
                return object.__getattribute__(self.value, attribute)
            except (AttributeError, ValueError):  # an empty cell raises the latter
                return MISSING

        steps = {"__code__": Step.CODE, "__globals__": Step.GLOBALS} if self.kind is FunctionType else {}
        return self._child(
            steps.get(attribute, Step.FIELD), attribute, read, name or f"{self.name}.{attribute}"
        )

    def namespace(self) -> Place:
        return self._child(
            Step.NAMESPACE, 0, lambda: _namespace(ctypes.py_object(self.value), None), self.name
        )

    def own(self, attribute: str) -> Place:
        """An attribute in the object's own dict."""
        return self.namespace().entry(attribute, f"{self.name}.{attribute}")

    def through(self, function: Callable[[Any], Any], name: str = "") -> Place:
        """What the function gives for the value. It is called again at each call."""
        return self._child(Step.CALL, function, lambda: function(self.value), name or self.name)

    def also(self) -> Place:
        """A place of the same value that has no check yet."""
        return self if self.check is Check.NOTHING else self.through(_itself).also()

    def expect(self, check: Check, expected: Any) -> None:
        if self.check is Check.NOTHING:
            self.check, self.expected = check, expected
        elif self.check is not check or check is Check.IS_AT:
            self.also().expect(check, expected)

    def length(self) -> int:
        base: Any = next(base for base in (tuple, list, dict) if issubclass(self.kind, base))
        size = base.__len__(self.value)
        self.expect(Check.LENGTH, size)
        return size

    def fix(self) -> Any:
        """The value, which must stay this very object."""
        self.expect(Check.IS, self.value)
        return self.value

    def seen(self) -> Any:
        if self.shadow is MISSING and self.value is not MISSING:
            self.shadow = self.record.substitute(self)
        return self.shadow

    def adopt(self, shadow: Any) -> Any:
        """Names the shadow before it is filled, since what it holds may lead back to it."""
        self.shadow = shadow
        self.record.origins[id(shadow)] = self
        return shadow

    def assign(self, shadow: Any) -> None:
        """Only what it holds already may be assigned."""
        if self.seen() is not shadow:
            self.record.refuse_change(self.name)


def _itself(value: Any) -> Any:
    return value
