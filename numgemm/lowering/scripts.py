"""Turns a program into a script: every array gets its memory, and every launch its numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numgemm.core import arena
from numgemm.core.script import ARENA, Binding, BoundProblem, Script
from numgemm.core.strides import MAX_ELEMENTS
from numgemm.lowering.operands import NumberPacker
from numgemm.lowering.program import Inputs, Program

# Gives the bytes that a run reads, from a call's numbers. It is those bytes if no call can change them.
Numbers = Callable[[list[Any]], bytes] | bytes


def write_script(program: Program) -> tuple[Script, Numbers]:
    """A run's arrays are the program's inputs, and then its results."""
    if program.work:
        _require_possible_sizes(program.inputs)
    homes, arena_bytes = _homes(program)
    spans, numbers = _joined([work.packer for work in program.work])
    if (arithmetic := program.arithmetic) is not None:
        numbers = _after(arithmetic, numbers)
    steps = []
    for problem, operands, packer in program.work:
        bindings = []
        for place, _, _ in operands:
            base, offset = program.views.get(place, (place, 0))
            array, start = homes.get(base, (base, 0))
            bindings.append(Binding(array, start + offset))
        steps.append(BoundProblem(problem, bindings, spans[packer.key]))
    return Script(steps, arena_bytes, program.has_overlaps), numbers


def _require_possible_sizes(inputs: Inputs) -> None:
    for shape in inputs.shapes:
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(
                f"an operand has the shape {shape}, and at most 2**48 elements are allowed: "
                f"broadcast it less far, or split the work"
            )


def _homes(program: Program) -> tuple[dict[int, tuple[int, int]], int]:
    """The array and offset of each new array, by its place, and the size of the arena."""
    first = len(program.inputs.shapes)
    homes = {result.place: (first + index, 0) for index, result in enumerate(program.results)}
    if len(homes) == len(program.new_arrays):
        return homes, 0
    lifetimes: dict[int, arena.Lifetime] = {}
    for step, work in enumerate(program.work):
        for place, _, _ in work.operands:
            base = program.views.get(place, (place, 0))[0]
            if base in lifetimes:
                lifetimes[base] = lifetimes[base]._replace(last=step)
            elif base >= first and base not in homes:
                shape, dtype = program.new_arrays[base]
                lifetimes[base] = arena.Lifetime(math.prod(shape) * dtype.itemsize, step, step)
    offsets, size = arena.place([*lifetimes.values()])
    return homes | {base: (ARENA, offset) for base, offset in zip(lifetimes, offsets, strict=True)}, size


def _joined(packers: Sequence[NumberPacker]) -> tuple[dict[Hashable, slice], Numbers]:
    """Launches whose packers have one key share its bytes. The constant ones come last."""
    distinct = {packer.key: packer for packer in packers}.values()
    changing = [packer for packer in distinct if packer.constant is None]
    spans, end, constants = {}, 0, b""
    for packer in dict.fromkeys([*changing, *distinct]):
        spans[packer.key] = slice(end, end := end + packer.size)
        constants += packer.constant or b""
    if not changing:
        return spans, constants
    pack = changing[0] if len(changing) == 1 else NumberPacker([x for each in changing for x in each.pairs])
    return spans, (lambda numbers: pack(numbers) + constants) if constants else pack.__call__


def _after(arithmetic: Callable[[list[Any]], list[Any]], numbers: Numbers) -> Numbers:
    def pack(given: list[Any]) -> bytes:
        extended = arithmetic(given)
        return numbers if isinstance(numbers, bytes) else numbers(extended)

    return pack


def with_lengths(numbers: Numbers, lengths: list[int]) -> Numbers:
    """Has a program's `lengths` follow the numbers of each call."""
    if not lengths or isinstance(numbers, bytes):
        return numbers
    unchanging: bytes | None = None

    def pack(given: list[Any]) -> bytes:
        nonlocal unchanging
        if given:
            return numbers(given + lengths)
        if unchanging is None:
            unchanging = numbers(lengths)
        return unchanging

    return pack
