"""Runs a function once for each way through its branches, and joins the results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

from numgemm.calls.tracing.terms import Term, lift
from numgemm.core.formula import Formula, FormulaBuilder

MAX_PATHS = 1024
# Real arguments that ride along with the symbol, so that the trace can be held to the function itself.
PROBES = (-2.3, -0.4, 0.7, 3.0, 137.1)

_TOO_MANY_PATHS = (
    f"it has more than {MAX_PATHS} paths through its branches, or a loop whose length depends on its "
    f"argument; min, max and np.where choose without branching"
)
_UNSTEADY = "it does not do the same each time it runs"


@dataclasses.dataclass(slots=True)
class _Fork:
    condition: int
    is_fault: bool  # whether its true side is an exception that Python's arithmetic raises
    taken: bool = True
    if_true: int | None = None


class Tracer:
    """What the runs of one function share.

    An eager tracer branches at each comparison, `min` and `max`. That makes more paths, but the
    function then holds the very objects that it would hold on a float, and may test their identity.
    """

    def __init__(self, eager: bool) -> None:
        self.builder = FormulaBuilder()
        self.eager = self.must_be_eager = eager
        self.forks: list[_Fork] = []
        self.path: Path | None = None
        self.refusal: str | None = None  # kept here, since the function may catch any exception

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise TypeError(reason)

    def raise_refusal(self) -> None:
        if self.refusal:
            raise TypeError(self.refusal)

    def explore(self, run: Callable[[Path], Term | float]) -> Formula | None:
        """Depth first, true sides first. None if it takes an eager tracer."""
        for _ in range(MAX_PATHS):
            result = self._follow(run)
            if self.must_be_eager and not self.eager:
                return None
            while self.forks and not self.forks[-1].taken:
                result = self._join(self.forks.pop(), result)
            if not self.forks:
                return self.builder.finish(self._or_nan(result))
            self.forks[-1].taken, self.forks[-1].if_true = False, result
        raise ValueError(_TOO_MANY_PATHS)

    def _follow(self, run: Callable[[Path], Term | float]) -> int | None:
        """None where the function has no value, because its arithmetic raised."""
        path = self.path = Path(self)
        try:
            result: int | None = lift(self.builder, run(path))
        except Exception as error:
            if self.must_be_eager and not self.eager:
                return None
            self.raise_refusal()
            if not path.faulted or isinstance(error, TypeError | AttributeError):
                raise
            result = None
        finally:
            self.path = None
        self.raise_refusal()
        if len(path.decisions) < len(self.forks):
            self.refuse(_UNSTEADY)
        return result

    def _join(self, fork: _Fork, if_false: int | None) -> int | None:
        if fork.if_true == if_false or (fork.is_fault and fork.if_true is None):
            return if_false  # an exception that nothing handles gives way to IEEE's result
        return self.builder.apply("select", fork.condition, *map(self._or_nan, (fork.if_true, if_false)))

    def _or_nan(self, result: int | None) -> int:
        return lift(self.builder, math.nan) if result is None else result


class Path:
    """One run of the function."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.decisions: dict[tuple[int, bool], bool] = {}
        self.probes = dict(enumerate(PROBES))  # those that come this way
        self.faulted = False

    def branch(self, condition: Term, samples: list[Any]) -> bool:
        taken = self._decide(condition.truth(), is_fault=False)
        self.probes = {place: x for place, x in self.probes.items() if bool(samples[place]) == taken}
        return taken

    def raise_where(self, condition: Term | bool, exception: type[Exception]) -> None:
        if self._decide(condition.truth(), is_fault=True) if isinstance(condition, Term) else condition:
            self.faulted, self.probes = True, {}
            raise exception

    def _decide(self, condition: int, is_fault: bool) -> bool:
        question, forks, depth = (condition, is_fault), self.tracer.forks, len(self.decisions)
        if question not in self.decisions:
            if depth == MAX_PATHS:
                self.tracer.refuse(_TOO_MANY_PATHS)
            if depth == len(forks):
                forks.append(_Fork(*question))
            if (forks[depth].condition, forks[depth].is_fault) != question:
                self.tracer.refuse(_UNSTEADY)
            self.decisions[question] = forks[depth].taken
        return self.decisions[question]
