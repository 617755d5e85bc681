"""From a script to the commands of a run, and a way to start those in turn from Python."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numgemm.core.problems import A, B, Problem
from numgemm.core.script import ARENA, Binding, Replay, Script, planned_once
from numgemm.gpu.common.commands import Command, Grid, Launch
from numgemm.gpu.common.kernel import Kernel
from numgemm.gpu.common.runs import VECTOR_BYTES

MOST_KEPT = 2**14  # commands
ARRANGEMENTS_KEPT = 16

_write_word = struct.Struct("=Q").pack_into

# What the address of each watched array leaves over when it is divided by `VECTOR_BYTES`.
Remainders = tuple[int, ...]
# A launch, where its slots are, and its part of a run's numbers.
Step = tuple[Launch, Sequence[Binding], slice]


def as_bytes(words: Sequence[int]) -> bytes:
    return struct.pack(f"={len(words)}q", *words)


class BoundCommand(NamedTuple):
    command: Command
    bindings: Sequence[Binding]  # for each slot. The last is the scratch's, so that its place indexes it too
    numbers: slice  # of a run's bytes


class Arrangement(NamedTuple):
    """A script's launches, for one alignment of its arrays."""

    steps: Sequence[Step]
    arena_bytes: int  # the temporaries, and then the scratch, which the launches use one at a time

    @property
    def length(self) -> int:
        return sum([len(launch.commands) for launch, _, _ in self.steps])

    @property
    def is_vast(self) -> bool:
        """Whether it has too many commands to keep, as a selection from a huge product may."""
        return self.length > MOST_KEPT

    def commands(self) -> Iterator[BoundCommand]:
        for launch, bindings, numbers in self.steps:
            for command in launch.commands:
                yield BoundCommand(command, bindings, numbers)


class Launches:
    """A script's launches. Most assume that the `watched` arrays are aligned, which only a run shows."""

    def __init__(self, steps: Sequence[Step], temporaries: int = 0) -> None:
        self._temporaries, scratch = temporaries, Binding(ARENA, temporaries)
        self._steps = [(launch, (*bindings, scratch), numbers) for launch, bindings, numbers in steps]
        factors = {x[slot].array for launch, x, _ in self._steps if launch.realign for slot in (A, B)}
        self.watched = sorted(factors - {ARENA})
        self.aligned = (0,) * len(self.watched)
        self._usual = self._arrange(self.aligned)

    def remainders(self, arrays: list[Any]) -> Remainders:
        return tuple([arrays[index].address % VECTOR_BYTES for index in self.watched])

    def arranged(self, remainders: Remainders) -> Arrangement:
        return self._arrange(remainders) if any(remainders) else self._usual

    def _arrange(self, remainders: Remainders) -> Arrangement:
        left_over, steps = {ARENA: 0, **dict(zip(self.watched, remainders, strict=True))}, list[Step]()
        for launch, bindings, numbers in self._steps:
            if launch.realign:
                a, b = ((left_over[array] + offset) % VECTOR_BYTES for array, offset in bindings[A : B + 1])
                launch = launch.realign(not a, not b) if a or b else launch
            steps.append((launch, bindings, numbers))
        return Arrangement(steps, self._temporaries + max([x[0].scratch_bytes for x in steps], default=0))


def launches_of(script: Script, prepare: Callable[[Problem], Launch]) -> Launches:
    prepare = planned_once(prepare, script)
    return Launches([(prepare(x.problem), x.bindings, x.numbers) for x in script.steps], script.arena_bytes)


# Starts a kernel on its grid. It takes the parameter block, and the arrays that the block points into.
Start = Callable[[bytes, list[Any]], None]


def in_turn(
    launches: Launches, starter: Callable[[Kernel, Grid], Start], new_arena: Callable[[int], Any]
) -> Replay:
    """A replay for a runtime that only Python can call. `new_arena` takes a number of bytes."""

    def resolve(arrangement: Arrangement) -> Iterator[_Resolved]:
        for (loaded, grid, words, numbers_at, patches), bindings, numbers in arrangement.commands():
            found = [(at, *bindings[place.slot], place.offset) for at, place, _ in patches]
            addresses = [(at, i, x + y) for at, i, x, y in found if i != ARENA or arrangement.arena_bytes]
            start, fixed = starter(loaded.kernel, grid), as_bytes(words).ljust(numbers_at, b"\0")
            reached = [*dict.fromkeys(array for _, array, _ in addresses)]
            yield _Resolved(start, fixed, numbers, loaded.needs.parameter_bytes, addresses, reached)

    @functools.lru_cache(ARRANGEMENTS_KEPT)
    def resolved(remainders: Remainders) -> tuple[Arrangement, list[_Resolved] | None]:
        arrangement = launches.arranged(remainders)
        return arrangement, None if arrangement.is_vast else [*resolve(arrangement)]

    def replay(arrays: list[Any], numbers: bytes) -> None:
        arrangement, kept = resolved(launches.remainders(arrays))
        if arrangement.arena_bytes:
            arrays = [*arrays, new_arena(arrangement.arena_bytes)]
        for start, fixed, span, size, addresses, reached in resolve(arrangement) if kept is None else kept:
            block = bytearray((fixed + numbers[span]).ljust(size, b"\0"))
            for at, array, offset in addresses:
                _write_word(block, at, arrays[array].address + offset)
            start(bytes(block), [arrays[array] for array in reached])

    return replay


class _Resolved(NamedTuple):
    start: Start
    block: bytes
    numbers: slice
    size: int
    addresses: list[tuple[int, int, int]]  # where each goes, its array and its offset
    reached: list[int]  # those arrays
