"""What a family makes of a problem: plain records of kernels, grids and parameter blocks.

They hold no address and no number. A `Place` stands for each address, and a runtime fills it in at each run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from numgemm.core.arena import ALIGNMENT
from numgemm.core.script import ARENA
from numgemm.core.strides import Shape, Strides, round_up
from numgemm.gpu.common.kernel import WORD, Kernel, Needs

MAP_BYTES = 128


class Grid(NamedTuple):
    """How one command spreads over the device."""

    groups: int
    cluster: int = 1  # groups in a CUDA cluster
    local_bytes: int | None = None  # for each group, where less than the kernel's own figure will do
    threads: int | None = None  # in each group, where fewer than the kernel's own figure will do


class Loaded(NamedTuple):
    """A kernel that is on a device."""

    kernel: Kernel
    needs: Needs
    handle: Any  # the runtime's


class Place(NamedTuple):
    """An address: so many bytes from the first element in one of a problem's slots, or into its scratch."""

    slot: int
    offset: int = 0

    def __add__(self, more: int) -> Place:  # type: ignore[override]
        return Place(self.slot, self.offset + more)


SCRATCH = Place(ARENA)


@functools.cache
def slots(count: int) -> tuple[Place, ...]:
    return tuple(map(Place, range(count)))


class Tiling(NamedTuple):
    """How Hopper's copy engine is to read an array of three axes, the contiguous one first."""

    itemsize: int
    sizes: Shape
    strides: Strides  # of the last two axes
    box: Shape


class TensorMap(NamedTuple):
    """TMA's description of a matrix. The driver writes it into `MAP_BYTES` of a parameter block."""

    place: Place
    tiling: Tiling


class Patch(NamedTuple):
    """A part of a block that only a run knows: an address, or with a `tiling` the tensor map there."""

    at: int  # in bytes
    place: Place
    tiling: Tiling | None = None


class Section(NamedTuple):
    """Some words of a block, and zeros after them."""

    words: Sequence[int]
    room: int  # in words


class Command(NamedTuple):
    """One start of a kernel. Its block is `words` and then zeros, before the rest is written over that."""

    loaded: Loaded
    grid: Grid
    words: Sequence[int]
    numbers_at: int  # where the problem's numbers go, as far as the kernel's parameters reach
    patches: Sequence[Patch]  # applied last

    def using(self, places: Mapping[int, Place]) -> Command:
        """The same command, with `places` standing in for the slots that are its keys."""
        patches = [
            Patch(at, places[place.slot] + place.offset if place.slot in places else place, tiling)
            for at, place, tiling in self.patches
        ]
        return Command(self.loaded, self.grid, self.words, self.numbers_at, patches)


def command(loaded: Loaded, grid: Grid, *parts: int | Place | TensorMap | Section) -> Command:
    """The parts lie back to back in its block, and the numbers follow. An integer or a place takes a word."""
    words: list[int] = []
    patches, end = [], 0
    for part in parts:
        if isinstance(part, Place):
            patches.append(Patch(end * WORD, part))
            end += 1
        elif isinstance(part, TensorMap):
            patches.append(Patch(end * WORD, *part))
            end += MAP_BYTES // WORD
        else:
            own, room = part if isinstance(part, Section) else ((part,), 1)
            words += [0] * (end - len(words)) + [*own]
            end += room
    return Command(loaded, grid, words, end * WORD, patches)


class Commands(Protocol):
    """A list, or something that makes its commands anew each time."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Command]: ...


class Launch(NamedTuple):
    """The commands that solve a problem, in order. Its scratch holds anything at their start."""

    implementation: str  # names the device, the instructions and the kernel
    commands: Commands
    scratch_bytes: int = 0
    # If this is there, the commands hold only where both factors start at a multiple of `VECTOR_BYTES`.
    # It is told whether each does, and gives the launch for that case.
    realign: Callable[[bool, bool], Launch] | None = None

    @property
    def spare(self) -> Place:
        """Where the scratch of commands that are put around these can start."""
        return SCRATCH + round_up(self.scratch_bytes, ALIGNMENT)

    def using(self, places: Mapping[int, Place]) -> list[Command]:
        return [x.using(places) for x in self.commands]


def by_alignment(arrange: Callable[[bool, bool], Launch]) -> Launch:
    return arrange(True, True)._replace(realign=arrange)
