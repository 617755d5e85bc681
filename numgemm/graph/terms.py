"""Sizes and Python's numbers as the host works them out for each call, by Python's own rules.

A scalar is a term or a plain constant. Equal terms are one object, so identity shows that two sizes agree.
"""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from numgemm.core.errors import Stale
from numgemm.core.sizes import pinned

Scalar = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_order = itertools.count()

# These give a tape's sizes back as sizes. Any other function pins them.
_ON_SIZES = {getattr(operator, name) for name in "add sub mul floordiv mod neg abs lt le gt ge eq ne".split()}


def on_sizes(function: Function) -> Function:
    """Marks a function of integers that keeps to the rules of `core/sizes.py`."""
    _ON_SIZES.add(function)
    return function


class Source(NamedTuple):
    """An input's size along an axis, or its value if it is a number."""

    input: int
    axis: int | None


class Term:
    """`hint` is its value in the call that was traced. A term with no `function` has a `source`."""

    __slots__ = ("arguments", "function", "hint", "number", "reads_floats", "source", "table")

    def __init__(
        self, table: Terms, function: Any, arguments: tuple[Scalar, ...], hint: Any, source: Any = None
    ) -> None:
        self.table, self.function, self.arguments, self.hint = table, function, arguments, hint
        self.source: Source = source
        self.number = next(_order)
        self.reads_floats: bool = (
            any([type(x) is Term and x.reads_floats for x in arguments])
            if function
            else type(hint) is not int
        )

    def __add__(self, other: Scalar) -> Scalar:
        return self if _is(other, 0) else apply(operator.add, self, other)

    def __sub__(self, other: Scalar) -> Scalar:
        return self if _is(other, 0) else 0 if other is self else apply(operator.sub, self, other)

    def __rsub__(self, other: Scalar) -> Scalar:
        return apply(operator.sub, other, self)

    def __mul__(self, other: Scalar) -> Scalar:
        return self if _is(other, 1) else 0 if _is(other, 0) else apply(operator.mul, self, other)

    def __floordiv__(self, other: Scalar) -> Scalar:
        return self if _is(other, 1) else apply(operator.floordiv, self, other)

    def __neg__(self) -> Scalar:
        return self * -1

    # The operators are for sizes, which commute. A traced function's own arithmetic goes through `apply`.
    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return repr(self.hint)

    @property
    def keeps_sizes(self) -> bool:
        return self.function in _ON_SIZES and all([isinstance(hint(x), int) for x in self.arguments])


def _is(x: Scalar, constant: int) -> bool:
    return type(x) is int and x == constant


def hint(x: Scalar) -> Any:
    return x.hint if type(x) is Term else x


def identity(x: Scalar) -> Any:
    """Python's own equality confuses 0, 0.0 and -0.0, and a NaN equals nothing."""
    if isinstance(x, float | complex):
        return type(x), struct.pack("dd", x.real, x.imag)
    return x if type(x) in (int, Term) else (type(x), x)


class Terms:
    """The terms of one trace, and the guards under which it holds: each is a term and the value it had."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Term] = {}
        self.guards: dict[Term, Any] = {}

    def source(self, source: Source, value: Any) -> Term:
        return self.made.setdefault(source, Term(self, None, (), value, source))


def apply(function: Callable[..., Any], *arguments: Scalar) -> Scalar:
    """It raises what `function` does. The caller may catch that, so it must then raise at later calls too."""
    table = next((x.table for x in arguments if type(x) is Term), None)
    if table is None:
        return function(*arguments)
    key = (function, *map(identity, arguments))
    if (term := table.made.get(key)) is not None:
        return term
    try:
        value = function(*map(hint, arguments))
    except Exception:
        settle(apply(_error_of, function, *arguments))
        raise
    return table.made.setdefault(key, Term(table, function, arguments, value))


def _error_of(function: Callable[..., Any], *arguments: Any) -> type | None:
    try:
        function(*arguments)
    except Exception as error:
        return type(error)
    return None


def settle(x: Scalar) -> Any:
    """Its value now. The trace then holds only where it has that value."""
    if type(x) is not Term:
        return x
    x.table.guards[x] = x.hint
    return x.hint


def ancestors(scalars: Iterable[Scalar]) -> list[Term]:
    """The terms among them and behind them, each after its arguments."""
    waiting = [x for x in scalars if type(x) is Term]
    found = set(waiting)
    while waiting:
        for x in waiting.pop().arguments:
            if type(x) is Term and x not in found:
                found.add(x)
                waiting.append(x)
    return sorted(found, key=operator.attrgetter("number"))


class Values(dict[Any, Any]):
    """The value of each term in one call. An integer is its own value."""

    def __init__(self, read: Callable[[Source], Any]) -> None:
        self._read = read

    def __missing__(self, x: Scalar) -> Any:
        if type(x) is not Term:
            return x
        arguments = [self[y] if type(y) is Term else y for y in x.arguments]
        if x.function is None:
            value = self._read(x.source)
        else:
            value = x.function(*(arguments if x.function in _ON_SIZES else map(pinned, arguments)))
        self[x] = value
        return value

    def check(self, terms: Iterable[Term], guards: dict[Term, Any]) -> None:
        """Works out terms in order. An error is left to a new trace, in which the function may catch it."""
        try:
            for term in terms:
                value = self[term]
                if term in guards and not agrees(value, guards[term]):
                    raise Stale
        except Exception:
            raise Stale from None


def agrees(value: Any, expected: Any) -> bool:
    return bool(value == expected) if isinstance(expected, int) else identity(value) == identity(expected)
