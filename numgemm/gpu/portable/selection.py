"""The family that selects from a product: block by block, through scratch that stays in the cache.

All blocks have one shape, so that equal columns get equal bits. The last of a row or column of blocks
overlaps the one before it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from numgemm.core.arena import ALIGNMENT
from numgemm.core.formula import loaded_slots
from numgemm.core.problems import A_SUMS, OUT, A, B, Problem, Product, Selection
from numgemm.core.strides import Shape, Strides, ceil_div, dense, round_up, stretch
from numgemm.gpu.common.commands import SCRATCH, Command, Launch, Place, by_alignment
from numgemm.gpu.common.family import Family, Machine, first_launch, floor_power_of_two
from numgemm.gpu.common.kernel import WORD, Kernel
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.portable.counting import Counting
from numgemm.gpu.portable.merging import Scratch, Steps
from numgemm.gpu.portable.ranking import Lists, Progress, Scores
from numgemm.gpu.portable.shortlisting import Shortlisting, segment_for

SCRATCH_BYTES = 16 << 20  # for a block with its lists
COPY_BYTES = 256 << 20  # for what a block's product needs, such as copies of its factors

_UNIT = 128  # A block's sides are multiples of it, to suit tiles.


class Selector(Protocol):
    """A way to find the best of each row of a block."""

    @property
    def most_rows(self) -> int:
        """Of a block, unless it holds whole rows."""

    @property
    def kernels(self) -> list[Kernel]: ...

    def levels(self, scratch: Scratch, width: int) -> list[Lists]:
        """Takes room for the lists that lie between a block and its best."""

    def order(self, count: int) -> Sequence[int]:
        """In which a row's blocks come."""

    def steps(self, scratch: Scratch, levels: Sequence[Lists], earlier: int) -> Steps:
        """The best of a row's earlier blocks may number `earlier`."""


class _Blocks(NamedTuple):
    """Where everything lies in scratch."""

    shape: Shape  # of a block: its batch, rows and columns
    pitch: int
    levels: list[Lists]
    spare: Lists  # takes turns with the result in holding the best so far
    scratch: Scratch


def _even(size: int, most: int, unit: int) -> int:
    """The side of the fewest blocks that cover `size`, with little overlap."""
    unit = min(unit, floor_power_of_two(most))
    return size if size <= most else round_up(ceil_div(size, ceil_div(size, most // unit * unit)), unit)


def _blocks_of(problem: Selection, cells: int, longest: int, selector: Selector) -> _Blocks:
    product, kept, itemsize = problem.product, problem.kept, problem.product.dtypes[OUT].itemsize
    most = min(selector.most_rows, cells // (8 * kept))
    room, outer = min(max(cells // product.n, most, 1), longest), [product.m]
    outer[0] = _even(product.m, room, _UNIT)
    for size in reversed(product.batch):  # a block's rows are neighbours in the result
        is_whole = tuple(outer) == (*product.batch, product.m)[-len(outer) :]
        outer.insert(0, _even(size, room // math.prod(outer), 1) if is_whole else 1)
    rows = math.prod(outer)
    width = _even(product.n, min(cells // rows, longest), _UNIT)
    pitch = round_up(width * itemsize, VECTOR_BYTES)
    scratch = Scratch(rows, product.dtypes[OUT], rows * pitch)
    levels = selector.levels(scratch, width)
    spare = scratch.lists(1, kept if width < product.n else 0)
    return _Blocks((*outer, width), pitch, levels, spare, scratch)


def _blocks(problem: Selection, longest: int, selector: Selector) -> _Blocks:
    """The largest that fit, with at most `longest` rows and columns.

    Only one row's spare list may pass the limit, and only if it is long itself.
    """
    cells = SCRATCH_BYTES // problem.product.dtypes[OUT].itemsize
    while True:
        blocks = _blocks_of(problem, cells, longest, selector)
        is_long = problem.kept * 4 * WORD > SCRATCH_BYTES and math.prod(blocks.shape[:-1]) == 1
        if (blocks.spare.values.offset if is_long else blocks.scratch.size) <= SCRATCH_BYTES:
            return blocks
        cells = cells * 7 // 8


def _steps(product: Product) -> list[Strides]:
    """How each slot moves with a block's place in the result."""
    of_a = {A, *product.a_decode.slots}
    of_b = {B, *product.b_decode.slots, *loaded_slots(product.group_sum)}
    if product.group_sum:
        of_a |= {A_SUMS, *loaded_slots(product.group_sum, "load_row")}
    return [
        (*strides[:-2], 0 if slot in of_b else strides[-2], 0 if slot in of_a else strides[-1])
        for slot, strides in enumerate(plain_strides(product).strides)
    ]


def _block_product(product: Product, blocks: _Blocks) -> Product:
    *batch, m, n = shape = blocks.shape
    out = stretch(shape, (*dense(shape[:-1], blocks.pitch), product.dtypes[OUT].itemsize), len(shape))
    strides = [
        tuple(0 if size == 1 and step else x for size, step, x in zip(shape, steps, own, strict=True))
        for steps, own in zip(_steps(product), product.strides, strict=True)
    ]
    return product._replace(batch=tuple(batch), m=m, n=n, strides=(out, *strides[A:]), symmetric=False)


@dataclass(frozen=True)
class Selections:
    """`products` are offered each block. The last takes it if the others' copies are too large."""

    products: tuple[Family, ...]

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Selection):
            return None
        return by_alignment(functools.partial(self._launch, machine, problem))

    def _launch(self, machine: Machine, problem: Selection, *aligned: bool) -> Launch:
        """Blocks shrink until the copies of their factors fit."""
        longest = SCRATCH_BYTES
        while longest >= _UNIT:
            walk = _BlockWalk(machine, problem, longest)
            if (product := walk.product(self.products, aligned)).scratch_bytes <= COPY_BYTES:
                return walk.launch(product)
            longest = walk.longest * 3 // 4
        walk = _BlockWalk(machine, problem, SCRATCH_BYTES)
        return walk.launch(walk.product(self.products[-1:], aligned))

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if isinstance(problem, Selection):
            for family in self.products:
                family.prepare_all(machine, problem.product)
            for selector in _selectors(machine, problem):
                for kernel in selector.kernels:
                    machine.load(kernel)


def _selectors(machine: Machine, problem: Selection) -> list[Selector]:
    """The quickest comes first."""
    return [x for x in (Counting.of(machine, problem), Shortlisting.of(machine, problem)) if x]


class _BlockWalk:
    def __init__(self, machine: Machine, problem: Selection, longest: int) -> None:
        selector = _selectors(machine, problem)[0]
        product, blocks = problem.product, _blocks(problem, longest, selector)
        self.longest = max(math.prod(blocks.shape[:-1]), blocks.shape[-1])
        self._machine, self._problem, self._blocks = machine, problem, blocks
        self._steps, whole = _steps(product)[A:], product.shape
        self._starts = [
            [*range(0, size - side, side), size - side]
            for size, side in zip(whole, blocks.shape, strict=True)
        ]
        self._row_steps = dense(whole[:-1], problem.kept)
        moves = (zip(self._starts, steps, strict=True) for steps in self._steps[:2])
        self._moves = [math.gcd(*[math.gcd(*starts) * step for starts, step in move]) for move in moves]
        self._selecting = selector.steps(blocks.scratch, blocks.levels, blocks.spare.room)
        self._order = selector.order(len(self._starts[-1]))

    def product(self, families: Sequence[Family], aligned: Sequence[bool]) -> Launch:
        """A block's product. It takes a factor as aligned only if every block's part of it is."""
        launch = first_launch(families, self._machine, _block_product(self._problem.product, self._blocks))
        aligned = [x and move % VECTOR_BYTES == 0 for x, move in zip(aligned, self._moves, strict=True)]
        return launch.realign(*aligned) if launch.realign and not all(aligned) else launch

    def launch(self, product: Launch) -> Launch:
        blocks = self._blocks
        name = f"{product.implementation}, selecting from blocks of {'x'.join(map(str, blocks.shape))}"
        start = round_up(blocks.scratch.size, ALIGNMENT)
        count = math.prod(map(len, self._starts)) * (len(product.commands) + self._selecting.launches)
        commands = _Generated(count, functools.partial(self._commands, product, SCRATCH + start))
        return Launch(name, commands, start + product.scratch_bytes)

    def _commands(self, product: Launch, products_scratch: Place) -> Iterator[Command]:
        spare, dtypes = self._blocks.spare, self._problem.product.dtypes
        for outer in itertools.product(*self._starts[:-1]):
            first = _offset(outer, self._row_steps)
            places = Place(OUT, first * dtypes[OUT].itemsize), Place(len(dtypes), first * WORD)
            result = Lists(*places, spare.lengths, 1, self._problem.kept)
            for scores, progress, target in self._along_row(result, spare):
                corner = (*outer, scores.first_column)
                moved = {slot: Place(slot, _offset(corner, x)) for slot, x in enumerate(self._steps, A)}
                yield from product.using({OUT: SCRATCH, SCRATCH.slot: products_scratch, **moved})
                yield from self._selecting.commands(scores, progress, target)

    def _along_row(self, result: Lists, spare: Lists) -> Iterator[tuple[Scores, Progress, Lists]]:
        """Each block, the best before it, and where the best after it go."""
        blocks, (_, kept, largest), starts, done = self._blocks, self._problem, self._starts[-1], 0
        target, source = (result, spare) if len(starts) % 2 else (spare, result)
        width = blocks.shape[-1]
        for index in self._order:
            seen = index * width - starts[index]
            scores = Scores(SCRATCH, blocks.pitch, width, starts[index], seen, segment_for(kept))
            yield scores, Progress(source.values, source.columns, min(done, kept), kept, largest), target
            target, source, done = source, target, done + width - seen


@dataclass(frozen=True)
class _Generated:
    """Commands that are made anew each time, since there may be too many to hold."""

    count: int
    generate: Callable[[], Iterator[Command]]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Command]:
        return self.generate()


def _offset(place: Shape, steps: Strides) -> int:
    return sum([index * step for index, step in zip(place, steps, strict=True)])
