"""The family that selects from a product: block by block, through scratch that stays in the cache.

All blocks have one shape, so that equal columns get equal bits. The last of a row or column of blocks
overlaps the one before it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from numgemm.core.arena import ALIGNMENT
from numgemm.core.formula import loaded_slots
from numgemm.core.problems import A_SUMS, OUT, A, B, Problem, Product, Selection
from numgemm.core.strides import Shape, Strides, ceil_div, dense, round_up, stretch
from numgemm.gpu.common.commands import SCRATCH, Command, Grid, Launch, Place, by_alignment, command
from numgemm.gpu.common.family import Family, Machine, first_launch, floor_power_of_two
from numgemm.gpu.common.kernel import WORD, DeviceLimits
from numgemm.gpu.common.packing import plain_strides
from numgemm.gpu.common.runs import VECTOR_BYTES
from numgemm.gpu.portable.counting import Counting
from numgemm.gpu.portable.merging import Merges, Scratch, merge_kernel
from numgemm.gpu.portable.ranking import Lists, Progress, Scores, ShortlistKernel

# For a block with its lists. The block's product may take as much again, for copies of its factors.
SCRATCH_BYTES = 16 << 20

_ROWS = 1024  # of a block, unless it holds whole rows
_UNIT = 128  # a block's sides are multiples of it, to suit tiles
_SEGMENT, _SHORT_SEGMENT = 1024, 256  # the second is for long lists, which look at it again and again
_LONG_LIST = 64
_COUNTED_ROWS = 256  # of a block whose best are found by counting, unless it holds whole rows


class _Blocks(NamedTuple):
    """Where everything lies in scratch."""

    shape: Shape  # of a block: its batch, rows and columns
    segment: int
    pitch: int
    levels: list[Lists]  # from the shortlists
    spare: Lists  # takes turns with the result in holding the best so far
    scratch: Scratch


def scattering_hop(count: int) -> int:
    """Hops of this length around a row reach all its parts. In that order, a sorted row is like any other."""
    golden = round(count * (math.sqrt(5) - 1) / 2)
    return next(hop for hop in itertools.count(golden) if math.gcd(hop, count) == 1)


def _even(size: int, most: int, unit: int) -> int:
    """The side of the fewest blocks that cover `size`, with little overlap."""
    unit = min(unit, floor_power_of_two(most))
    return size if size <= most else round_up(ceil_div(size, ceil_div(size, most // unit * unit)), unit)


def _blocks_of(problem: Selection, cells: int, counting: Counting | None) -> _Blocks:
    product, kept, itemsize = problem.product, problem.kept, problem.product.dtypes[OUT].itemsize
    most = min(_COUNTED_ROWS if counting else _ROWS, cells // (8 * kept))
    room, outer = max(cells // product.n, most, 1), [product.m]
    outer[0] = _even(product.m, room, _UNIT)
    for size in reversed(product.batch):  # a block's rows are neighbours in the result
        is_whole = tuple(outer) == (*product.batch, product.m)[-len(outer) :]
        outer.insert(0, _even(size, room // math.prod(outer), 1) if is_whole else 1)
    rows = math.prod(outer)
    width = _even(product.n, cells // rows, _UNIT)
    pitch, segment = (
        round_up(width * itemsize, VECTOR_BYTES),
        _SHORT_SEGMENT if kept > _LONG_LIST else _SEGMENT,
    )
    scratch = Scratch(rows, product.dtypes[OUT], rows * pitch)
    if counting:
        number = counting.segments(rows, width)
        levels = [scratch.lists(number, kept * (number > 1))]
    else:
        levels = scratch.levels(ceil_div(width, segment), min(kept, segment, width), kept)
    spare = scratch.lists(1, kept if width < product.n else 0)
    return _Blocks((*outer, width), segment, pitch, levels, spare, scratch)


def _blocks(problem: Selection, counting: Counting | None) -> _Blocks:
    """The largest that fit. Only one row's spare list may pass the limit, and only if it is long itself."""
    cells = SCRATCH_BYTES // problem.product.dtypes[OUT].itemsize
    while True:
        blocks = _blocks_of(problem, cells, counting)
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


def _shortlist_kernel(problem: Selection, limits: DeviceLimits) -> ShortlistKernel:
    return ShortlistKernel(problem.product.dtypes[OUT], min(32, floor_power_of_two(limits.threads)))


@dataclass(frozen=True)
class Selections:
    """`products` are offered each block. Only the last, which takes any address, gets misaligned factors."""

    products: tuple[Family, ...]
    counts: bool = True  # whether long lists may be found by counting

    def _counting(self, machine: Machine, problem: Selection) -> Counting | None:
        return Counting.of(machine, problem) if self.counts else None

    def prepare(self, machine: Machine, problem: Problem) -> Launch | None:
        if not isinstance(problem, Selection):
            return None
        return by_alignment(
            _BlockWalk(machine, self.products, problem, self._counting(machine, problem)).launch
        )

    def prepare_all(self, machine: Machine, problem: Problem) -> None:
        if isinstance(problem, Selection):
            for family in self.products:
                family.prepare_all(machine, problem.product)
            machine.load(_shortlist_kernel(problem, machine.limits))
            machine.load(merge_kernel(problem.product.dtypes[OUT], machine.limits))
            if counting := self._counting(machine, problem):
                machine.load(counting.kernel)


class _BlockWalk:
    def __init__(
        self, machine: Machine, products: tuple[Family, ...], problem: Selection, counting: Counting | None
    ) -> None:
        self._counting = counting
        product, blocks = problem.product, _blocks(problem, self._counting)
        self._machine, self._problem, self._blocks = machine, problem, blocks
        self._steps, whole = _steps(product)[A:], product.shape
        self._starts = [
            [*range(0, size - side, side), size - side]
            for size, side in zip(whole, blocks.shape, strict=True)
        ]
        self._row_steps, self._products = dense(whole[:-1], problem.kept), products
        moves = (zip(self._starts, steps, strict=True) for steps in self._steps[:2])
        self._moves = math.gcd(*[math.gcd(*starts) * step for move in moves for starts, step in move])

        self._levels = blocks.levels if blocks.levels[0].number > 1 or blocks.spare.room else []
        if not self._counting:
            lists = blocks.scratch.rows * blocks.levels[0].number
            self._shortlist = machine.load(_shortlist_kernel(problem, machine.limits)), Grid(lists)
            self._merges = Merges(machine, blocks.scratch, self._levels, blocks.spare.room)

    def launch(self, *aligned: bool) -> Launch:
        is_aligned, blocks = all(aligned) and self._moves % VECTOR_BYTES == 0, self._blocks
        families = self._products if is_aligned else self._products[-1:]
        product = first_launch(families, self._machine, _block_product(self._problem.product, blocks))
        name = f"{product.implementation}, selecting from blocks of {'x'.join(map(str, blocks.shape))}"
        start = round_up(blocks.scratch.size, ALIGNMENT)
        merges = blocks.levels[0].number > 1 if self._counting else len(self._levels)
        count = math.prod(map(len, self._starts)) * (len(product.commands) + 1 + merges)
        commands = _Generated(count, functools.partial(self._commands, product, SCRATCH + start))
        return Launch(name, commands, start + product.scratch_bytes)

    def _commands(self, product: Launch, products_scratch: Place) -> Iterator[Command]:
        spare, dtypes = self._blocks.spare, self._problem.product.dtypes
        for outer in itertools.product(*self._starts[:-1]):
            first = _offset(outer, self._row_steps)
            places = Place(OUT, first * dtypes[OUT].itemsize), Place(len(dtypes), first * WORD)
            result = Lists(*places, spare.lengths, 1, self._problem.kept)
            for scores, progress, target in self._along_row(result, spare):
                corner, lists = (*outer, scores.first_column), [*self._levels, target]
                moved = {slot: Place(slot, _offset(corner, x)) for slot, x in enumerate(self._steps, A)}
                yield from product.using({OUT: SCRATCH, SCRATCH.slot: products_scratch, **moved})
                if self._counting:
                    rows, parts = self._blocks.scratch.rows, self._blocks.levels[0]
                    yield from self._counting.commands(rows, scores, progress, parts, target)
                else:
                    yield command(*self._shortlist, *lists[0], *progress, *scores)
                    yield from self._merges.commands(progress, lists)

    def _along_row(self, result: Lists, spare: Lists) -> Iterator[tuple[Scores, Progress, Lists]]:
        """Each block, the best before it, and where the best after it go."""
        blocks, (_, kept, largest), starts, done = self._blocks, self._problem, self._starts[-1], 0
        target, source = (result, spare) if len(starts) % 2 else (spare, result)
        width, hop = blocks.shape[-1], scattering_hop(len(starts))
        for turn in range(len(starts)):
            # Counting breaks ties by an entry's place, so it needs the columns in order.
            index = turn if self._counting else (turn * hop - 1) % len(starts)
            seen = index * width - starts[index]
            scores = Scores(SCRATCH, blocks.pitch, width, starts[index], seen, blocks.segment)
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
