"""Plans an indexed product: a pass that sorts its rows, and one that multiplies blocks of them."""

from __future__ import annotations

import math

from numgemm.core.formula import loaded_slots
from numgemm.core.problems import A_SUMS, OUT, A, B, Indexed, Product
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import ceil_div, round_up
from numgemm.cpu.kernels.direct import DirectRecord
from numgemm.cpu.kernels.driver import BlockedRecord
from numgemm.cpu.kernels.picks import (
    Block,
    BlocksTask,
    CheckRecord,
    CheckTask,
    PicksRecord,
    SlotPlan,
    SortTask,
)
from numgemm.cpu.kernels.tiny import TINY_ROWS
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE, InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import LINE, PAGE
from numgemm.cpu.planning import products, tasks
from numgemm.cpu.planning.direct import DirectPasses
from numgemm.cpu.planning.passes import BlockedPasses, TinyPasses
from numgemm.cpu.planning.routes import (
    BLOCKED,
    DIRECT,
    DIRECT_INNER,
    DIRECT_OUTER,
    INNER,
    NARROW,
    STREAM,
    TINY,
)
from numgemm.cpu.planning.sizes import odd_lines
from numgemm.cpu.runtime.job import WHOLE, WORD, Command, Header, Pass, Record, pass_words

_BLOCK_BYTES = 2**21  # of a block's rows of a
_BLOCK_ROWS = 48, 384  # the range of that height
_WIDEST = 4096  # columns that a block's product takes at once
_LONG_ROW = 32  # elements of K for each of few columns
_NARROW = 64  # columns
_SHARES_A_THREAD = 4
_FETCHED_BYTES_PER_CYCLE = 5
_ALONG_RESULT = -1
_UNSORTED_ELEMENTS, _UNSORTED_ROW_CYCLES = 256, 8  # the most that a matrix has; beside its products


def prepare(isa: InstructionSet, tuning: Tuning, problem: Indexed) -> Command:
    product, planner = problem.product, products.planner_for(isa, tuning, problem.product)
    picks_only_b = not any([leap for slot, leap in enumerate(problem.leaps) if slot != B])
    if picks_only_b and product.k * product.n <= _UNSORTED_ELEMENTS:
        if planner.choose_usual(product._replace(m=TINY_ROWS))[0] is TINY:
            return _unsorted(planner, problem)
    passes = PicksPasses(isa, tuning, problem)
    name = f"{passes.kinds[-1].kit.name} indexed"
    return Command(name, passes.divide, passes.cycles, passes.cycles >= tuning.pace.parallel_cycles)


def _unsorted(planner: products.Planner, problem: Indexed) -> Command:
    """A tiny matrix is multiplied sooner than a row is sorted, so the rows stay where they are."""
    product, index = problem.product, problem.product.dtypes[-1]
    main = TinyPasses(*planner.describe(product, TINY, False), index)
    main.record.matrices, main.record.leap = problem.matrices, problem.leaps[B]
    check, strides = native.address(CheckTask(PORTABLE, index)), [*main.strides, (0,) * len(main.shape)]

    def divide(threads: int) -> list[Pass]:
        header = Header(task=check, task_items=WHOLE)
        return [
            Pass(header, CheckRecord(matrices=problem.matrices), main.shape, strides),
            *main.divide(threads),
        ]

    cycles = main.x.items * product.m * (_UNSORTED_ROW_CYCLES + product.k * product.n // 4)
    return Command(f"{main.kit.name} indexed", divide, cycles, cycles >= main.kit.tuning.pace.parallel_cycles)


def _row_lengths(product: Product) -> dict[int, int]:
    """Of the slots whose rows a block copies side by side."""
    by_group = {A_SUMS: None} | loaded_slots(product.group_sum, "load_row") if product.group_sum else {}
    lengths = dict.fromkeys(loaded_slots(product.epilogue), _ALONG_RESULT)
    lengths |= dict.fromkeys(by_group, ceil_div(product.k, product.group_size))
    lengths |= dict.fromkeys(product.a_decode.slots, product.k)
    varying = {slot: length for slot, length in lengths.items() if any(product.strides[slot][:-1])}
    return varying | {OUT: _ALONG_RESULT, A: product.k}


def _columns(inner: Pass) -> int:
    assert isinstance(inner.record, BlockedRecord | DirectRecord)
    return inner.record.nc


class PicksPasses:
    """Its `kinds` of block are those of few rows and those of many, as far as there can be any."""

    def __init__(self, isa: InstructionSet, tuning: Tuning, problem: Indexed) -> None:
        self.problem, product = problem, problem.product
        self.planner, self.lengths = products.planner_for(isa, tuning, product), _row_lengths(product)
        self.rows = rows = math.prod(product.batch) * product.m
        picked, row_bytes = least(rows, problem.matrices), greatest(product.k * product.dtypes[A].itemsize, 1)
        self.most_rows = least(
            least(greatest(_BLOCK_BYTES // row_bytes, _BLOCK_ROWS[0]), _BLOCK_ROWS[1]), rows
        )
        self.sort = native.address(SortTask(PORTABLE, product.dtypes[-1]))
        self.task = native.address(BlocksTask(PORTABLE))

        few = self._kind(1)
        self.short_rows = self.few_rows = 0 if few.kit.route is BLOCKED else few.blocks.mr
        self.kinds = [few] if self.few_rows else []
        is_narrow = few.kit.route in (INNER, DIRECT_INNER) and self._suits_inner_products()
        if few.kit.route is DIRECT_INNER:  # Each block stages its matrix.
            self.short_rows = self.most_rows
        is_turned = product.b_layout and not self.planner.has_panels and self.few_rows
        if rows <= 2 * self.few_rows or is_narrow or is_turned:
            self.few_rows = rows
        else:
            self.kinds.append(
                self._kind(least(greatest(2 * rows // picked, 24), _BLOCK_ROWS[1]), is_many=True)
            )
        last = self.kinds[-1]
        fetching = last.x.itemsizes[2] * last.kit.dot.products_per_cycle // _FETCHED_BYTES_PER_CYCLE
        self.fetching_rows = greatest(fetching, 1)
        self.cycles = picked * tasks.cycles(
            last.x, last.kit.dot, ceil_div(rows, picked), product.n, product.n
        )

    def _suits_inner_products(self) -> bool:
        """Whether they do, even for many rows."""
        return (
            self.problem.product.n <= NARROW and self.problem.product.k >= _LONG_ROW * self.problem.product.n
        )

    def _kind(self, height: int, is_many: bool = False) -> BlockedPasses | DirectPasses:
        """The product of a block, in which a slot that is copied has dense rows."""
        product, planner = self.problem.product, self.planner
        strides = [own[-2:] for own in product.strides]
        for slot, length in self.lengths.items():
            step = product.dtypes[slot].itemsize * bool(slot in (OUT, A) or strides[slot][1])
            count = least(product.n, _WIDEST) if length == _ALONG_RESULT else length
            strides[slot] = odd_lines(count * step), step
        dense = product._replace(batch=(), m=height, strides=tuple(strides))
        route = BLOCKED if is_many else planner.choose_unswapped(dense)
        # A plain b's ragged edge would be staged. Patches of one row serve a block of any height.
        is_ragged = route is STREAM and product.n <= _NARROW and product.n % planner.lanes != 0
        if self._suits_inner_products() and planner.may_be_direct(dense):
            route = DIRECT_INNER
        elif is_ragged and planner.choose(dense) == (DIRECT_OUTER, False):
            route = DIRECT_OUTER
        kit, x, _, steps = planner.describe(dense, route, False)
        if route in DIRECT:
            return DirectPasses(kit, x, (self.most_rows, product.n), steps, False)
        x.is_b_near = False  # Each call may pick other matrices.
        return BlockedPasses(kit, x, (greatest(self.most_rows, height), product.n), steps, False, True)

    def divide(self, threads: int) -> list[Pass]:
        (product, matrices, leaps), kinds = self.problem, self.kinds
        unit, width = math.lcm(*[x.kit.column_unit for x in kinds]), least(product.n, _WIDEST)
        heights = [self.short_rows] * bool(self.short_rows) + [self.most_rows] * (self.few_rows < self.rows)
        inner = [x.main(1, (1, height, width), x.epilogue) for x, height in zip(kinds, heights, strict=True)]
        most_rows = inner[-1].header.task_rows  # which is rounded up to whole tiles
        heights[-1] = greatest(heights[-1], most_rows) if self.few_rows < self.rows else heights[-1]
        scratch_bytes = greatest(inner[0].header.scratch_bytes, inner[-1].header.scratch_bytes)

        table: list[int] = []
        for slot, leap in enumerate(leaps):
            if (length := self.lengths.get(slot)) is None:
                table += SlotPlan(leap)
                continue
            table += SlotPlan(leap, kinds[0].kit.mover(product.dtypes[slot]), scratch_bytes, length)
            sizes = [
                self._narrowed(x, slot, length) * least(height, self.rows)
                for x, height in zip(inner, heights, strict=True)
            ]
            scratch_bytes += greatest(sizes[0], sizes[-1]) + 8 * LINE
        follows_rows = {*self.lengths, len(leaps) - 1}  # The rows of what describes b are along K.
        real = [x if slot in follows_rows else (0,) * len(x) for slot, x in enumerate(product.strides)]
        offsets = []
        for each in (Pass(Header(task=0), Record(), product.shape, real), *inner):
            offsets.append(len(table) * WORD)
            table += pass_words(each, ())

        blocks = least(self.rows, matrices) + self.rows // (self.short_rows or most_rows)
        ends = 2 * WORD + blocks * len(Block._fields) * WORD
        addresses = ends + matrices * WORD
        shared_bytes = round_up(addresses + self.rows * len(leaps) * WORD, PAGE)
        record = PicksRecord(
            matrices=matrices,
            few_rows=self.few_rows,
            most_rows=most_rows,
            short_rows=self.short_rows,
            row_unit=kinds[-1].blocks.mr,
            column_unit=unit,
            few_columns=_columns(inner[0]),
            many_columns=_columns(inner[-1]),
            fetching_rows=self.fetching_rows,
            shares=(shares := 1 if threads == 1 else threads * _SHARES_A_THREAD),
            rows_pass=offsets[0],
            few_pass=offsets[1],
            many_pass=offsets[-1],
            blocks=2 * WORD,
            ends=ends,
            addresses=addresses,
        )
        main = Header(
            task=self.task,
            threads=threads,
            enter=kinds[-1].kit.enter_and_leave[0],
            leave=kinds[-1].kit.enter_and_leave[1],
            task_rows=1,
            shared_bytes=shared_bytes,
            scratch_bytes=round_up(scratch_bytes, PAGE),
        )
        still = [(0, 0)] * len(leaps)
        return [
            Pass(Header(task=self.sort, shared_bytes=shared_bytes), record, (1, 1), [*still, (0, 0)], table),
            Pass(main, record, (shares, product.n), still, table),
        ]

    def _narrowed(self, inner: Pass, slot: int, length: int) -> int:
        """The pitch of a slot's copy. One along the result needs room for only a block of columns."""
        pitch, step = inner.strides[slot]
        if length == _ALONG_RESULT:
            pitch = odd_lines(_columns(inner) * step)
            inner.strides = [*inner.strides[:slot], (pitch, step), *inner.strides[slot + 1 :]]
        return pitch
