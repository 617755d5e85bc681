"""A program once a site has compiled it: it runs on any arrays and numbers that fit its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numgemm.core.arrays import Array
from numgemm.core.cache import memoized
from numgemm.core.script import Replay
from numgemm.core.site import Site
from numgemm.lowering import elementwise
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Inputs, Program
from numgemm.lowering.results import Lowering, lower
from numgemm.lowering.scripts import Numbers, with_lengths, write_script


class Executable:
    """`run` appends the new results to the caller's arrays. `results` says where in that list they are."""

    __slots__ = ("_allocators", "_numbers", "_replay", "results")

    def __init__(
        self, inputs: int, allocators: Sequence[Callable[[], Array]], numbers: Numbers, replay: Replay
    ) -> None:
        self._allocators, self._numbers, self._replay = allocators, numbers, replay
        self.results = range(inputs, inputs + len(allocators))

    def run(self, arrays: list[Any], numbers: list[Any]) -> None:
        for allocate in self._allocators:
            arrays.append(allocate())
        pack = self._numbers
        self._replay(arrays, pack if isinstance(pack, bytes) else pack(numbers))


@memoized
def executable(site: Site, lowering: Lowering, request: Any, inputs: Inputs) -> Executable:
    program = lower(lowering, request, inputs)
    allocators = [site.allocator(*program.new_arrays[x.place]) for x in program.results]
    script, numbers = write_script(program)
    return Executable(
        len(inputs.shapes), allocators, with_lengths(numbers, program.lengths), site.compile(script)
    )


def run_now(site: Site, lowering: Callable[..., object], *arrays: Array) -> None:
    """Run what `lowering(program, *operands)` adds, on arrays at `site`. It ignores how they overlap."""
    inputs = Inputs(tuple(x.shape for x in arrays), tuple(x.strides for x in arrays))
    operands = tuple(Operand(place, x.dtype) for place, x in enumerate(arrays))
    executable(site, _spread, (lowering, operands), inputs).run(list(arrays), [])


def _spread(program: Program, request: tuple[Callable[..., object], Sequence[Operand]]) -> None:
    request[0](program, *request[1])


def copy_now(site: Site, source: Array, target: Array) -> None:
    run_now(site, elementwise.copy, source, target)
