"""Serves calls that differ from earlier ones only in their sizes and strides, with no planning in Python.

Such calls are a family. Once it has shown several sizes, the full path runs on sizes that record it,
and native code then patches that tape's program for each new size that its guards admit.
"""

from __future__ import annotations

import array
import functools
import math
import operator
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from numgemm.calls.call import Call, gather_with
from numgemm.core.cache import imported
from numgemm.core.dtypes import DType
from numgemm.core.script import Replay, Script
from numgemm.core.site import Site
from numgemm.core.sizes import Size, Tape, value_of
from numgemm.core.strides import Shape, Strides
from numgemm.lowering.executable import Executable
from numgemm.lowering.program import Inputs
from numgemm.lowering.results import Lowering, lower
from numgemm.lowering.scripts import Numbers, with_lengths, write_script

# Credit is counted in plannings. A patched size saves one, so recording never costs much more than it saves.
_RECORDING_COST, _FIRST_CREDIT, _MISS_CREDIT = 5, 150, 0.25
_MISSES_BEFORE_RECORDING = 2
_FEW_SIZES = 64
_MOST_TAPES = 256  # A tree that is full starts again.

_read_last_word = struct.Struct("=q").unpack_from


class _Span(NamedTuple):
    """Some words of a tape's output."""

    unpack: Callable[[bytes, int], tuple[int, ...]]
    start: int


class _Outcome(NamedTuple):
    """All that a tape's programs share. Its output starts with a template's words, and ends in its index."""

    revive: Callable[[bytes, Callable[[], Script]], Replay]
    results: list[tuple[_Span, DType]]
    lengths: _Span
    numbers: Numbers
    lowering: Lowering
    request: Any
    inputs: (
        Inputs  # In place of each recorded size, it has a function that picks that from the tape's inputs.
    )


class SizeFamily:
    def __init__(self, site: Site) -> None:
        self._site, self._misses, self._recording = site, 0, threading.Lock()
        self._credit: float = _FIRST_CREDIT
        self._first: array.array[int] | None = None  # the sizes of the first miss
        self._varied: set[int] = set()  # the places of those that have been different since
        self._trees: dict[Hashable, tuple[Any, list[_Outcome]]] = {}  # by the site's circumstances

    def executable(self, sizes: bytes) -> Executable | None:
        """`sizes` has each array's sizes and strides, an axis at a time, and then the call's integers."""
        site = self._site
        if not self._trees or not (found := self._trees.get(site.circumstances())):
            return None
        if (output := found[0].evaluate(sizes)) is None:
            return None
        self._credit += 1
        outcome = found[1][_read_last_word(output, -8)[0]]
        allocators = [
            site.allocator(unpack(output, start), dtype) for (unpack, start), dtype in outcome.results
        ]
        numbers = with_lengths(outcome.numbers, [*outcome.lengths.unpack(output, outcome.lengths.start)])
        replay = outcome.revive(output, functools.partial(_script_for, outcome, sizes))
        return Executable(len(outcome.inputs.shapes), allocators, numbers, replay)

    def note_miss(self, sizes: bytes) -> None:
        """For a call that the full path has served."""
        self._misses, self._credit = self._misses + 1, self._credit + _MISS_CREDIT
        if self._first is None and len(now := array.array("q", sizes)) > _FEW_SIZES:
            self._first = now

    def record(self, sizes: bytes, ranks: Sequence[int], gather: Callable[[], Call]) -> Executable | None:
        """Plans a call on recorded sizes, if that is due. With None, it is to be planned as usual."""
        if self._first:
            pairs = enumerate(zip(array.array("q", sizes), self._first, strict=True))
            self._varied.update([place for place, (now, first) in pairs if now != first])
        # A model's program repeats its problems, so recording costs it little more than planning does.
        is_due = self._misses >= (1 if self._first else _MISSES_BEFORE_RECORDING)
        if not is_due or self._credit < _RECORDING_COST or not self._recording.acquire(blocking=False):
            return None
        try:
            self._add_tape(sizes, ranks, gather)
        finally:
            self._recording.release()
        return self.executable(sizes)

    def _add_tape(self, sizes: bytes, ranks: Sequence[int], gather: Callable[[], Call]) -> None:
        tape = Tape(array.array("q", sizes))
        if self._first:  # Most of a model's sizes never change, and plain integers are far quicker to plan.
            tape.pin([place for place in range(len(tape.inputs)) if place not in self._varied])
        try:
            recorded = _record(self._site, tape, ranks, gather)
        except TypeError:
            gather().program()  # which raises if the call is at fault, and not a size in a cache's key
            recorded = None
        if recorded is None:  # This family is planned for each size.
            self._credit = -math.inf
            return
        tree, outcomes = self._trees.get(circumstances := self._site.circumstances(), (None, []))
        if tree is not None and tree.evaluate(sizes) is not None:  # It lacked only a kernel.
            return
        self._credit -= _RECORDING_COST
        if tree is None or len(outcomes) == _MOST_TAPES:
            tree, outcomes = imported("numgemm.cpu.runtime.tapes").TapeTree(len(tape.inputs)), []
        outcomes.append(recorded[0])
        tree.add(tape, [*recorded[1], len(outcomes) - 1])
        self._trees[circumstances] = tree, outcomes


def _record(
    site: Site, tape: Tape, ranks: Sequence[int], gather: Callable[[], Call]
) -> tuple[_Outcome, list[int]] | None:
    """The outcome and the output's words, unless the site cannot patch this program."""
    starts = [2 * sum(ranks[:place]) for place in range(len(ranks) + 1)]

    def describe(place: int, shape: Shape, strides: Strides) -> tuple[Shape, Strides]:
        own = tape.inputs[starts[place] : starts[place + 1]]
        if [*map(value_of, own)] == [word for axis in zip(shape, strides, strict=True) for word in axis]:
            return tuple(own[::2]), tuple(own[1::2])
        _ = [*map(int, own)]  # The full path sees the array in another way, which no tape can follow.
        return shape, strides

    call = gather_with(describe, gather)
    call.integers = tuple(tape.inputs[starts[-1] :])
    hash(call.request)  # which raises if a size has strayed into it
    program = call.program()
    script, numbers = write_script(program)
    if (template := site.template(script)) is None:
        return None
    words = [*template.words]

    def appended(sizes: Sequence[int]) -> _Span:
        words.extend(sizes)
        return _Span(struct.Struct(f"={len(sizes)}q").unpack_from, 8 * (len(words) - len(sizes)))

    results = [
        (appended(shape), dtype) for shape, dtype in (program.new_arrays[x.place] for x in program.results)
    ]
    inputs = _mapped(call.inputs(), lambda x: operator.itemgetter(x.register) if type(x) is Size else x)
    lengths = appended(program.lengths)
    return _Outcome(template.revive, results, lengths, numbers, call.lowering, call.request, inputs), words


def _mapped(inputs: Inputs, function: Callable[[Any], Any]) -> Inputs:
    shapes, strides = (tuple([tuple(map(function, x)) for x in xs]) for xs in (inputs.shapes, inputs.strides))
    return inputs._replace(shapes=shapes, strides=strides, integers=tuple(map(function, inputs.integers)))


def _script_for(outcome: _Outcome, sizes: bytes) -> Script:
    values = array.array("q", sizes)
    inputs = _mapped(outcome.inputs, lambda x: x(values) if callable(x) else x)
    return write_script(lower(outcome.lowering, outcome.request, inputs))[0]
