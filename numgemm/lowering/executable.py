"""A program once a site has compiled it: it runs on any arrays and numbers that fit its inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from numgemm.core.arrays import Array, shifted
from numgemm.core.cache import memoized
from numgemm.core.site import Site
from numgemm.core.strides import MAX_ELEMENTS
from numgemm.lowering import elementwise
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Inputs, Program
from numgemm.lowering.results import Lowering, lower


class Executable:
    """`run` appends the new arrays to the caller's. `results` says where in that list the results are."""

    __slots__ = ("_allocators", "_steps", "results")

    def __init__(self, site: Site, program: Program) -> None:
        first = len(program.inputs.shapes)
        indices = {place: first + index for index, place in enumerate(program.new_arrays)}
        self._allocators = [site.allocator(*array) for array in program.new_arrays.values()]
        if program.work:
            _require_possible_sizes(program.inputs)
        self.results = [indices[result.place] for result in program.results]
        prepare = functools.cache(site.prepare) if len(program.work) > 8 else site.prepare
        self._steps = [
            (prepare(problem), _picker(program, operands, indices), packer.constant, packer)
            for problem, operands, packer in program.work
        ]

    def run(self, arrays: list[Any], numbers: list[Any]) -> None:
        for allocate in self._allocators:
            arrays.append(allocate())
        for launch, pick, packed, pack in self._steps:
            launch(pick(arrays), pack(numbers) if packed is None else packed)


def _require_possible_sizes(inputs: Inputs) -> None:
    for shape in inputs.shapes:
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(
                f"an operand has the shape {shape}, and at most 2**48 elements are allowed: "
                f"broadcast it less far, or split the work"
            )


def _picker(program: Program, operands: Sequence[Operand], indices: dict[int, int]) -> Callable[..., Any]:
    """Gives a launch its arrays, of which it reads only the addresses."""
    places = [x.place for x in operands]
    offsets = [program.views.get(place, (0, 0))[1] for place in places] if program.views else ()
    bases = [program.views.get(place, (place,))[0] for place in places] if program.views else places
    found = [indices.get(base, base) for base in bases]
    if any(offsets):
        return lambda arrays: tuple(map(shifted, map(arrays.__getitem__, found), offsets))
    return itemgetter(*found) if len(found) > 1 else lambda arrays: (arrays[found[0]],)


@memoized
def executable(site: Site, lowering: Lowering, request: Any, inputs: Inputs) -> Executable:
    return Executable(site, lower(lowering, request, inputs))


def run_now(site: Site, lowering: Callable[..., object], *arrays: Array) -> None:
    """Run what `lowering(program, *operands)` adds, on arrays at `site`. It ignores how they overlap."""
    inputs = Inputs(tuple(x.shape for x in arrays), tuple(x.strides for x in arrays))
    operands = tuple(Operand(place, x.dtype) for place, x in enumerate(arrays))
    executable(site, _spread, (lowering, operands), inputs).run(list(arrays), [])


def _spread(program: Program, request: tuple[Callable[..., object], Sequence[Operand]]) -> None:
    request[0](program, *request[1])


def copy_now(site: Site, source: Array, target: Array) -> None:
    run_now(site, elementwise.copy, source, target)
