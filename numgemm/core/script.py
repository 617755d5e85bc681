"""A whole program as a back end gets it: problems in order, and where each finds its arrays and numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from numgemm.core.problems import Problem

ARENA = -1  # as the index of an array
_FEW_STEPS = 8

Plan = TypeVar("Plan")


class Binding(NamedTuple):
    """Where a slot's first element is."""

    array: int  # among those of a run: the call's own, and then its new results. Or `ARENA`
    offset: int  # in bytes


class BoundProblem(NamedTuple):
    problem: Problem
    bindings: Sequence[Binding]  # for each slot
    numbers: slice  # of a run's bytes


class Script(NamedTuple):
    steps: Sequence[BoundProblem]
    arena_bytes: int  # of all temporaries. A run provides them, and they hold anything at its start
    has_overlaps: bool = False  # whether an array that is written may share bytes with another


def planned_once(plan: Callable[[Problem], Plan], script: Script) -> Callable[[Problem], Plan]:
    """For a script's problems, which a model's layers repeat."""
    if len(script.steps) <= _FEW_STEPS:
        return plan
    by_value, by_identity = functools.cache(plan), dict[int, Plan]()

    def planned(problem: Problem) -> Plan:
        if id(problem) not in by_identity:
            try:
                hash(problem)
            except TypeError:  # It has recorded sizes.
                by_identity[id(problem)] = plan(problem)
            else:
                by_identity[id(problem)] = by_value(problem)
        return by_identity[id(problem)]

    return planned


# Runs a script on a list of arrays, of which it needs only the addresses, and on the bytes of its numbers.
# Threads and streams may share it.
Replay = Callable[[list[Any], bytes], object]


class Template(NamedTuple):
    """A compiled script as integers, so that a tape can write them again for other sizes."""

    words: Sequence[int]
    # Takes bytes that start with such words, and a way to get their script should they ever not suffice.
    revive: Callable[[bytes, Callable[[], Script]], Replay]
