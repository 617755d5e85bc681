"""Groups steps into regions, each of which is one task for each block, and builds their Dask arrays.

It goes from the last step to the first, so it knows every use of a step when it comes to it. A region's level
counts the regions that must run after it. Steps of one level whose split axes have the same chunks share one.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from numgemm.core.dtypes import native
from numgemm.dask.arrays import blockwise
from numgemm.dask.fused import programs
from numgemm.dask.fused.moves import with_chunks
from numgemm.dask.fused.programs import Instruction, Labels, Load
from numgemm.dask.fused.steps import Chunks, Step
from numgemm.graph.terms import Values

_MOST_REPEATS = 4  # of work that is not stored, since its result is as large as what it reads, or larger

_in_order = operator.attrgetter("order")


class _Region(NamedTuple):
    level: int
    grid: Chunks


class _Use(NamedTuple):
    region: _Region
    labels: Labels


def _own_use(step: Step, level: int) -> _Use:
    split = [axis for axis in range(len(step.chunks)) if step.is_split(axis)]
    labels = [split.index(axis) if axis in split else None for axis in range(len(step.chunks))]
    return _Use(_Region(level, tuple([step.chunks[axis] for axis in split])), tuple(labels))


def _labels_of_arguments(step: Step, labels: Labels) -> list[tuple[Step, Labels]]:
    return [
        (
            x,
            tuple([None if axis is None else labels[axis] for axis in axes])
            + (None,) * (len(x.chunks) - len(axes)),
        )
        for x, axes in zip(step.arguments, step.follows, strict=True)
    ]


def _ancestors(steps: Sequence[Step]) -> list[Step]:
    found, waiting = set(steps), [*steps]
    while waiting:
        waiting += (new := set(waiting.pop().arguments) - found)
        found |= new
    return sorted(found, key=_in_order)


def arrays_of(results: Sequence[Step], values: Values, device: Any) -> tuple[da.Array, ...]:
    plan, arrays = _Plan(results), dict[Step, Any]()
    for level in range(max(plan.levels.values(), default=0), -1, -1):
        for region in plan.regions[level]:
            arrays |= _arrays_of_region(plan, region, arrays, values, device)
        for step in reversed(plan.moved[level]):
            given = [x.detail[0].value if x.op == "weights" else arrays[x] for x in step.arguments]
            arrays[step] = with_chunks(step.move(*given), step.chunks)  # type: ignore[misc]
    return tuple([arrays[x] for x in results])


class _Plan:
    def __init__(self, results: Sequence[Step]) -> None:
        self.levels = dict.fromkeys(results, 0)  # of the steps that become Dask arrays
        self.regions: dict[int, dict[_Region, list[Step]]] = collections.defaultdict(
            dict
        )  # with their outputs
        self.moved: dict[int, list[Step]] = collections.defaultdict(list)
        # The steps that each region meets, last first, and whether it computes them.
        self.members: dict[_Region, dict[tuple[Step, Labels], bool]] = collections.defaultdict(dict)
        self._uses: dict[Step, dict[_Use, None]] = collections.defaultdict(dict)
        self._bytes_read: dict[Step, int] = {}  # of the largest array that each step comes from
        for step in (steps := _ancestors(results)):
            read = max([self._bytes_read[x] for x in step.arguments], default=0)
            self._bytes_read[step] = _bytes(step) if step.move else min(read, _bytes(step))
        for step in reversed(steps):
            self._decide(step, [*self._uses.pop(step, ())])

    def _decide(self, step: Step, uses: list[_Use]) -> None:
        if step.op == "weights" or (step not in self.levels and self._joins(step, uses)):
            computed = uses
        else:
            levels = [
                x.region.level + (step.move is not None or x != _own_use(step, x.region.level)) for x in uses
            ]
            level = self.levels[step] = max([self.levels.get(step, 0), *levels])
            computed = [] if step.move else [own := _own_use(step, level)]
            if step.move:
                self.moved[level].append(step)
                self.levels.update({x: max(self.levels.get(x, 0), level) for x in step.arguments})
            else:
                self.regions[level].setdefault(own.region, []).append(step)
        for region, labels in uses:
            self.members[region][step, labels] = False
        for region, labels in computed:
            self.members[region][step, labels] = True
            for x, its_labels in _labels_of_arguments(step, labels):
                self._uses[x][_Use(region, its_labels)] = None

    def _joins(self, step: Step, uses: list[_Use]) -> bool:
        """Whether the regions that use it compute it themselves."""
        if step.move or any(
            x is not None and i in step.whole for use in uses for i, x in enumerate(use.labels)
        ):
            return False
        if step.op in ("fold", "call") and any({*range(len(x.region.grid))} - {*x.labels} for x in uses):
            return False  # Each of many blocks would repeat it.
        if step.op == "view" or not step.arguments or len(uses) == 1:
            return True
        return len(uses) <= _MOST_REPEATS and _bytes(step) > self._bytes_read[step]


def _bytes(step: Step) -> int:
    return math.prod(step.sizes) * step.dtype.itemsize


def _arrays_of_region(
    plan: _Plan, region: _Region, arrays: dict[Step, Any], values: Values, device: Any
) -> dict[Step, da.Array]:
    grid, places = region.grid, dict[tuple[Step, Labels], int]()
    instructions, loads, weights = list[Instruction](), list[tuple[Any, Load]](), dict[int, int]()

    def load(array: da.Array, labels: Labels) -> int:
        chunks = [(size,) if x is None else grid[x] for size, x in zip(array.shape, labels, strict=True)]
        loads.append((with_chunks(array, tuple(chunks)), Load(labels, array.shape, native(array.dtype))))
        return len(loads) - 1

    for (step, labels), is_computed in reversed(plan.members[region].items()):
        op, arguments, detail, own = step.op, [], step.detail, labels[: len(step.shape)]
        if op == "weights":
            (leaf, _, boxed), part = detail
            if weights.setdefault(leaf.first_input, len(loads)) == len(loads):
                loads.append((boxed, Load((), weights=leaf)))
            op, detail = "input", (weights[leaf.first_input], part)
        elif is_computed:
            arguments = [places[x] for x in _labels_of_arguments(step, labels)]
        else:
            op, detail = "input", (load(arrays[step], own), 0)
        places[step, labels] = len(instructions)
        instructions.append(Instruction(op, step.dtype, step.shape, own, tuple(arguments), detail))

    # A task learns the sizes of its block from its loads, so each axis of the grid needs one.
    for label in sorted({*range(len(grid))}.difference(*[x.labels for _, x in loads])):
        load(da.zeros(sum(grid[label]), chunks=(grid[label],), dtype=bool), (label,))
    if not loads:
        load(da.zeros((), chunks=(), dtype=bool), ())
    outputs = {step: _own_use(step, region.level).labels for step in plan.regions[region.level][region]}
    results = [places[x] for x in outputs.items()]
    task = programs.task(instructions, results, [x for _, x in loads], values, device)
    pairs = [(array, _indices(x.labels, f"{place}:")) for place, (array, x) in enumerate(loads)]
    axes = _indices(tuple(range(len(grid))), "")
    together = blockwise("fuse", task, axes, pairs, np.dtype(bool), align_arrays=False)
    return {
        step: _picked(together, axes, place, step, own) for place, (step, own) in enumerate(outputs.items())
    }


def _indices(labels: Labels, prefix: str) -> tuple[str, ...]:
    """For Dask's `blockwise`. An axis that is whole has one of its own."""
    return tuple([f"{prefix}{axis}" if x is None else str(x) for axis, x in enumerate(labels)])


def _picked(together: da.Array, axes: tuple[str, ...], place: int, step: Step, labels: Labels) -> da.Array:
    """A partial result has a further axis for each split one that it reduces, with an element a block."""
    labels = (*labels[: (rank := len(step.shape))], *[x for x in labels[rank:] if x is not None])
    indices = _indices(labels, "whole:")
    return blockwise(
        "fuse-result",
        functools.partial(programs.pick, place, len(labels) - rank),
        indices,
        [(together, axes)],
        step.dtype,
        new_axes={x: size for x, size in zip(indices, step.sizes, strict=False) if x not in axes},
        adjust_chunks=dict.fromkeys(indices[rank:], 1),
    )
