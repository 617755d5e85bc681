"""Pickles name the public classes through `numgemm` alone, so that the modules behind it can move."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar


class Stored:
    """A dataclass is pickled as its constructor's arguments, and any other class as its state."""

    __slots__ = ()

    public: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("numgemm."):
            Stored.public[cls.__name__] = cls

    def _arguments(self) -> tuple[Any, ...] | None:
        if not dataclasses.is_dataclass(self):
            return None
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self) if field.init)

    def _reopening(self, arguments: tuple[Any, ...] | None = None) -> tuple[Any, ...]:
        kind = type(self)
        named = kind.__name__ if Stored.public.get(kind.__name__) is kind else kind  # a user's subclass
        return _reopen, (named, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._arguments()
        return *self._reopening(arguments), self.__getstate__() if arguments is None else None


def damaged(what: str, cause: str) -> ValueError:
    return ValueError(f"this {what}'s pickle is damaged ({cause}): load a good copy, or make it again")


def _reopen(named: str | type, arguments: tuple[Any, ...] | None) -> Any:
    kind = Stored.public.get(named) if isinstance(named, str) else named
    if kind is None:
        raise ValueError(f"the pickle holds a {named}, a class of a newer numgemm, so upgrade it")
    try:
        return object.__new__(kind) if arguments is None else kind(*arguments)
    except (TypeError, ValueError) as error:
        raise damaged(kind.__name__, str(error)) from error


_reopen.__module__ = "numgemm"
