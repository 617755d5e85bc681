"""Runs a function once for each way through its branches, and joins the results."""

from __future__ import annotations

import dataclasses
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.capture import surroundings
from numgemm.capture.post_ops.formulas import Writer
from numgemm.capture.recorder import current
from numgemm.capture.symbols import Array
from numgemm.core.dtypes import BOOL, FLOAT64

MAX_PATHS = 1024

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


class Paths:
    """What the runs of one function share. The recorder holds it while they last.

    Code that tests identity needs real bools, so it branches at each comparison, `min` and `max`. Code that
    asks for types branches at a `min` or `max` of two types.
    """

    def __init__(self, writer: Writer) -> None:
        self.writer, self._habits = writer, surroundings.habits()
        self.frame: types.FrameType | None = None  # which calls the function
        self._forks: list[_Fork] = []
        self._decisions: dict[tuple[int, bool], bool] = {}
        self._has_faulted = False

    def explore(self, run: Callable[[], int]) -> int:
        """The step of the result. It goes depth first, and takes true sides first."""
        for _ in range(MAX_PATHS):
            result = self._follow(run)
            if surroundings.habits() != self._habits:  # It has met code that needs more branches.
                self._habits, self._forks = surroundings.habits(), []
                return self.explore(run)
            while self._forks and not self._forks[-1].taken:
                result = self._join(self._forks.pop(), result)
            if not self._forks:
                return self._or_nan(result)
            self._forks[-1].taken, self._forks[-1].if_true = False, result
        current().refuse(_TOO_MANY_PATHS)

    def _follow(self, run: Callable[[], int]) -> int | None:
        """None where the function has no value, because its arithmetic raised."""
        recorder, result = current(), None
        self.frame, self._decisions, self._has_faulted = sys._getframe(), {}, False
        operations = recorder.operations
        try:
            result = run()
        except Exception as error:
            is_repeated = surroundings.habits() != self._habits
            if not is_repeated and (not self._has_faulted or isinstance(error, TypeError | AttributeError)):
                raise recorder.refusal or error from None
        finally:
            self.frame, recorder.operations = None, operations
        if recorder.refusal is not None:
            raise recorder.refusal
        if len(self._decisions) < len(self._forks):
            recorder.refuse(_UNSTEADY)
        return result

    def _join(self, fork: _Fork, if_false: int | None) -> int | None:
        if fork.if_true == if_false or (fork.is_fault and fork.if_true is None):
            return if_false  # An exception that nothing handles gives way to IEEE's result.
        return self.writer.apply("select", fork.condition, *map(self._or_nan, (fork.if_true, if_false)))

    def _or_nan(self, result: int | None) -> int:
        return self.writer.number(math.nan, FLOAT64) if result is None else result

    def branch(self, condition: Any, is_fault: bool = False) -> bool:
        """The way that this run takes. A fault's condition may be a real bool."""
        taken = self._decide(condition, is_fault) if isinstance(condition, Array) else bool(condition)
        self._has_faulted |= taken and is_fault
        return taken

    def _decide(self, condition: Array, is_fault: bool) -> bool:
        question = self.writer.cast(self.writer.step_of(condition), BOOL), is_fault
        forks, depth = self._forks, len(self._decisions)
        if question not in self._decisions:
            if depth == MAX_PATHS:
                current().refuse(_TOO_MANY_PATHS)
            if depth == len(forks):
                forks.append(_Fork(*question))
            if (forks[depth].condition, forks[depth].is_fault) != question:
                current().refuse(_UNSTEADY)
            self._decisions[question] = forks[depth].taken
        return self._decisions[question]

    def decided(self, result: Any) -> Any:
        """An operation's result, as the function gets it."""
        if "identity" in self._habits and type(result) is Array and result._dtype == BOOL:
            return (result._weak or np.bool_)(bool(result))
        return result
