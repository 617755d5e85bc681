"""A choice that the process makes once, and that tests and benchmarks may overrule for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from numgemm.core import cache

Choice = TypeVar("Choice")


class Setting(Generic[Choice]):
    def __init__(self, default: Callable[[], Choice]) -> None:
        self._default = default
        self._forced: Choice | None = None

    def current(self) -> Choice:
        return self._forced or self._default()

    @contextlib.contextmanager
    def forced(self, choice: Choice) -> Iterator[None]:
        """Forces the choice in every thread, and forgets the launches that were made with another."""
        previous = self._switch(choice)
        try:
            yield
        finally:
            self._switch(previous)

    def _switch(self, choice: Choice | None) -> Choice | None:
        previous, self._forced = self._forced, choice
        for forget in cache.forgetters:
            forget()
        return previous
