"""A trace's arithmetic on Python's numbers, which each run does before its first kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numgemm.core.dtypes import FLOAT64, DType
from numgemm.core.errors import Stale
from numgemm.graph.terms import Scalar, Term, agrees, identity
from numgemm.graph.traces import Trace
from numgemm.lowering.operands import Argument, Number, NumberPacker, fixed_number


class Arithmetic:
    """A run's list has the call's numbers, then the `lengths`, and then what is computed from them."""

    def __init__(self, trace: Trace, arguments: Sequence[Argument | None]) -> None:
        self._places: dict[Term, int] = {}
        self.lengths: list[Term] = []
        count = sum(isinstance(x, Number) for x in arguments)
        for term in trace.arithmetic:
            if term.function is None and term.source.axis is None:
                self._places[term] = arguments[term.source.input].place  # type: ignore[union-attr]
            elif term.function is None:
                self._places[term] = count + len(self.lengths)
                self.lengths.append(term)
        computed = [term for term in trace.arithmetic if term.function is not None]
        self._places.update({term: place for place, term in enumerate(computed, count + len(self.lengths))})
        self._constants: list[Any] = []  # They end the list.
        self._work: list[tuple[int, Callable[..., Any], list[int]]] = [
            (self._places[x], x.function, [*map(self._place, x.arguments)]) for x in computed
        ]
        self._room = [None] * len(computed) + self._constants[::-1]
        self._guards = [(self._places[x], value) for x, value in trace.guards.items() if x in self._places]
        self.has_work = bool(self._work or self._guards)
        self._packers: dict[Hashable, NumberPacker] = {}

    def _place(self, x: Scalar) -> int:
        if type(x) is Term:
            return self._places[x]
        self._constants.append(x)
        return -len(self._constants)

    def extend(self, numbers: list[Any]) -> list[Any]:
        values = numbers + self._room
        try:
            for place, function, operands in self._work:
                values[place] = function(*[values[i] for i in operands])
        except Exception:  # A new trace raises it again, where the function may catch it.
            raise Stale from None
        for place, expected in self._guards:
            if not agrees(values[place], expected):
                raise Stale
        return values

    def number(self, x: Scalar) -> Number:
        return Number(self._places[x], FLOAT64, None) if type(x) is Term else fixed_number(x)

    def packer(self, numbers: Sequence[tuple[Scalar, DType]]) -> NumberPacker:
        """The steps of a time loop share one, and so their bytes."""
        if (key := tuple([(identity(x), dtype) for x, dtype in numbers])) not in self._packers:
            self._packers[key] = NumberPacker([(self.number(x), dtype) for x, dtype in numbers])
        return self._packers[key]
