"""Formulas over rows whose arrays lie in two orders.

A pure reduction reads each array where it lies. Otherwise, those of the rarer order pass through a copy.
"""

from __future__ import annotations

import math
from typing import Any

from numgemm.core.arena import ALIGNMENT
from numgemm.core.dtypes import raw_type
from numgemm.core.formula import FormulaBuilder, loaded_slots
from numgemm.core.problems import Elementwise, Problem, Rows
from numgemm.core.strides import Strides, dense, round_up
from numgemm.core.sweeps import Sweeps
from numgemm.gpu.common.commands import Command, Launch, Place
from numgemm.gpu.common.family import Machine, first_launch
from numgemm.gpu.portable import elementwise, rows, turning
from numgemm.lowering.elementwise import in_memory_order

_LEAST_ELEMENTS, _MOST_BYTES = 2**18, 2**28
_LEAST_ROW, _LEAST_SIDE = 16, 8  # With shorter ones, neighbouring threads still share sectors of memory.


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Rows) and machine.limits.is_gpu:
        for slot in {*loaded_slots(problem.formula), *_written(problem)}:
            for family in (turning, elementwise):
                family.prepare_all(machine, _copy(problem, slot, *problem.strides[:1] * 2))


def _written(problem: Rows) -> list[Any]:
    return [problem.formula[term].detail for term in Sweeps(problem.formula).element_writes]


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if (
        not isinstance(problem, Rows)
        or not machine.limits.is_gpu
        or math.prod(problem.shape) < _LEAST_ELEMENTS
    ):
        return None
    shape, formula, strides = problem.shape, problem.formula, [*problem.strides]
    written = _written(problem)
    axes = {
        slot: turning.densest_axis(shape, strides[slot])
        for slot in range(len(strides))
        if slot in (*loaded_slots(formula), *written)
        and all([x or n == 1 for x, n in zip(strides[slot], shape, strict=True)])
    }
    along, across = ([slot for slot, axis in axes.items() if (axis is None) == x] for x in (True, False))
    kept, copied = (along, across) if len(along) >= len(across) else (across, along)
    sizes = {slot: round_up(math.prod(shape) * problem.dtypes[slot].itemsize, ALIGNMENT) for slot in copied}
    if not copied or shape[-1] < _LEAST_ROW or shape[axes[across[0]] or 0] < _LEAST_SIDE:
        return None
    if not written and all([axes[slot] == len(shape) - 2 for slot in across]):
        return rows.launch(machine, problem, is_mixed=True)
    if sum(sizes.values()) > _MOST_BYTES:
        return None
    order = sorted(range(len(shape)), key=lambda axis: -abs(problem.strides[kept[0]][axis]))
    for slot in copied:
        steps = dense(tuple([shape[axis] for axis in order]), problem.dtypes[slot].itemsize)
        strides[slot] = tuple([steps[order.index(axis)] for axis in range(len(shape))])
    main = rows.launch(machine, problem._replace(strides=tuple(strides)))
    before, after, places, end = list[Command](), list[Command](), {}, main.spare
    for slot, size in sizes.items():
        places[slot], end = end, end + size
        ends = [(places[slot], strides[slot]), (Place(slot), problem.strides[slot])]
        (target, to), (source, of) = ends[::-1] if slot in written else ends
        copy = first_launch([turning, elementwise], machine, _copy(problem, slot, to, of))
        (after if slot in written else before).extend(copy.using({0: target, 1: source}))
    return Launch(
        f"{main.implementation}, through copies", [*before, *main.using(places), *after], end.offset
    )


def _copy(problem: Rows, slot: int, *strides: Strides) -> Elementwise:
    raw, formula = raw_type(problem.dtypes[slot]), FormulaBuilder()
    shape, merged = in_memory_order(problem.shape, strides)
    return Elementwise(shape, (raw, raw), merged, formula.finish(formula.add("load", raw, detail=1)))
