"""Plans a selection: a product's main pass with a sieve for its epilogue, and maybe a pass that merges.

Threads never share K, so each sum is added in the same order however they divide the rest.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from numgemm.core.dtypes import FLOATS, DType
from numgemm.core.formula import loaded_slots
from numgemm.core.problems import OUT, A, Product, Selection
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import Strides, ceil_div, dense, round_up
from numgemm.cpu.kernels.driver import BlockedRecord
from numgemm.cpu.kernels.sieve import RUN, MergeRecord, MergeTask, Sieve, SieveRecord
from numgemm.cpu.machine import native
from numgemm.cpu.machine.isa import PORTABLE, InstructionSet, VectorUnit
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.machine.vectors import PAGE
from numgemm.cpu.planning import products, tasks
from numgemm.cpu.planning.passes import BlockedPasses
from numgemm.cpu.planning.routes import BLOCKED, DOTS, TINY
from numgemm.cpu.planning.sizes import odd_lines
from numgemm.cpu.runtime.job import WORD, Command, Header, Pass, extended

_BUFFER_BYTES = 2**13  # of values, which go from the epilogue to the sieve through the first-level cache
_PARTS_BYTES = 2**24  # the most that the shortlists of the parts may take
_WIDE_BLOCK_BYTES, _WIDEST = 3 * 2**19, 8192
_SCORES_FOR_EACH, _PRODUCTS_FOR_EACH = 8, 2**15  # Both count for each entry of a list.
_STEP_CYCLES = 20  # for an entry to pass one level of a heap
_ROW_CYCLES = 60
_TASKS_PER_THREAD = 1, 2, 4, 8


def prepare(isa: InstructionSet, tuning: Tuning, problem: Selection) -> Command:
    passes = SelectionPasses(isa, tuning, problem)
    x = passes.x
    cycles, name = x.items * passes.cycles(x.m, x.n), f"{passes.product.kit.name} top_k"
    return Command(name, passes.divide, cycles, cycles >= tuning.pace.parallel_cycles)


class SelectionPasses:
    def __init__(self, isa: InstructionSet, tuning: Tuning, problem: Selection) -> None:
        product, self.kept, largest = problem
        planner, self.dtype = products.planner_for(isa, tuning, product), product.dtypes[OUT]
        route, is_swapped = planner.choose_usual(product)
        if route in (TINY, DOTS) or is_swapped:  # the sieve follows strips of rows
            route = BLOCKED
        if (bias_slot := _bias_slot(product)) is not None:
            planner = products.planner_for(
                isa, tuning, product := product._replace(epilogue=product.epilogue[:1])
            )
        # As if the result were dense, so that a product whose sums are its values has no epilogue.
        strides = ((*product.strides[OUT][:-1], self.dtype.itemsize), *product.strides[A:])
        passes = planner.plan(product._replace(strides=strides), route, False)
        assert isinstance(passes, BlockedPasses)
        # A long list's floor spares most offers if it is found among many scores, which slows the product.
        if route is BLOCKED and product.n * product.k <= _PRODUCTS_FOR_EACH * self.kept:
            fitting = _WIDE_BLOCK_BYTES // (passes.blocks.kc * passes.kit.dot.b.itemsize)
            passes.blocks.nc = greatest(
                passes.blocks.nc, least(fitting, min(_SCORES_FOR_EACH * self.kept, _WIDEST))
            )
        self.product, self.x = passes, dataclasses.replace(passes.x, itemsizes=(0, *passes.x.itemsizes[1:]))
        self.sieve, self.merge = _pieces(passes.kit.unit, self.dtype, largest, bias_slot)
        self.tags_offset = round_up(self.kept * self.dtype.itemsize, WORD)
        self.part_step = self.tags_offset + self.kept * WORD

    def cycles(self, rows: int, columns: int) -> int:
        """Of columns in random order, the j-th enters a shortlist with the probability `kept / j`."""
        entries = self.kept * (1 + math.log(max(columns / self.kept, 1))) * (self.kept > 1)
        product = tasks.cycles(self.x, self.product.kit.dot, rows, columns, self.product.blocks.nc)
        return product + rows * (_ROW_CYCLES + self._heap_cycles(entries))

    def _heap_cycles(self, entries: float) -> int:
        return int(entries * self.kept.bit_length() * _STEP_CYCLES)

    def divide(self, count: int) -> list[Pass]:
        x = self.x
        if count == 1 or tasks.is_by_items(x.items, count):
            return [self._main(count, (x.items // (8 * count) or 1 if count > 1 else x.items, x.m, x.n))]
        rows, columns = self._piece(count)
        main = self._main(count, (1, rows, columns))
        return [main] if columns >= x.n else [main, self._merging(count, main, ceil_div(x.n, columns))]

    def _piece(self, count: int) -> tuple[int, int]:
        """The smallest tasks that cost hardly more than the best, so that threads can help each other."""
        x, divider, options = self.x, self.product.kit.divider, []
        for share in _TASKS_PER_THREAD:
            for grid in tasks.grids(int(x.items), count * share):
                rows, columns = divider.piece(x, grid)
                down, parts = ceil_div(x.m, rows), ceil_div(x.n, columns)
                duration = ceil_div(x.items * down * parts, count) * self.cycles(
                    min(rows, x.m), min(columns, x.n)
                )
                if parts > 1:
                    if x.items * x.m * parts * self.part_step > _PARTS_BYTES:
                        continue
                    duration += ceil_div(x.items * x.m, count) * self._heap_cycles(parts * self.kept)
                options.append((duration, down * parts, rows, columns))
        limit = min(options)[0] * (200 + min(count, 16)) // 200
        return min((option for option in options if option[0] <= limit), key=lambda o: (-o[1], o[0]))[2:]

    def _list_strides(self, row_bytes: int) -> Strides:
        """Over the batch and the rows."""
        return dense(self.product.shape[:-1], row_bytes)

    def _main(self, count: int, extent: tasks.Extent) -> Pass:
        product, kept, size = self.product, self.kept, self.dtype.itemsize
        main = product.main(count, extent, self.sieve)
        header, parts = main.header, ceil_div(self.x.n, extent[2])
        assert isinstance(main.record, BlockedRecord)
        is_wider = size > product.sum_bytes
        pitch = odd_lines(main.record.nc * size) if is_wider else main.record.sums_pitch
        buffer_rows = min(max(_BUFFER_BYTES // pitch, 1), product.blocks.mr)
        keys_pitch = kept * size if parts == 1 else parts * self.part_step
        main.record.fetches_sums = False  # they never leave the cache
        main.record = extended(
            main.record,
            SieveRecord,
            finisher=product.epilogue,
            buffer_offset=header.scratch_bytes,
            is_buffered=is_wider,
            buffer_rows=buffer_rows if product.epilogue else product.blocks.mr,
            kept=kept,
            keys_pitch=keys_pitch,
            tags_pitch=kept * WORD if parts == 1 else keys_pitch,
            part_step=self.part_step if parts > 1 else 0,
            tags_offset=self.tags_offset,
        )
        header.scratch_bytes += round_up(buffer_rows * pitch + RUN * size, PAGE)
        if parts > 1:
            header.shared_slot, header.shared_bytes = (
                OUT,
                round_up(self.x.items * self.x.m * keys_pitch, PAGE),
            )
        values = (*self._list_strides(keys_pitch)[:-1], pitch, size)
        main.strides = [values, *main.strides[A:], (*self._list_strides(kept * WORD), 0)]
        return main

    def _merging(self, count: int, main: Pass, parts: int) -> Pass:
        x, kept = self.x, self.kept
        cycles = x.items * x.m * self._heap_cycles(parts * kept)
        count = count if cycles >= self.product.kit.tuning.pace.parallel_cycles else 1
        header = Header(
            task=self.merge,
            threads=count,
            task_rows=ceil_div(x.m, count),
            shared_slot=A,
            shared_bytes=main.header.shared_bytes,
        )
        values = (*self._list_strides(kept * self.dtype.itemsize), 0)
        lists = (*self._list_strides(parts * self.part_step), self.part_step)
        record = MergeRecord(kept=kept, tags_offset=self.tags_offset)
        return Pass(header, record, (*main.shape[:-1], parts), [values, lists, *main.strides[A + 1 :]])


def _bias_slot(product: Product) -> int | None:
    """If all that the epilogue does is to add a dense row of the sums' own float type."""
    steps, dtype = product.epilogue, product.dtypes[OUT]
    if dtype not in FLOATS or [step[:2] for step in steps] != [
        (op, dtype.name) for op in ("input", "load", "add")
    ]:
        return None
    (slot,) = loaded_slots(steps)
    return slot if product.strides[slot][-2:] == (0, dtype.itemsize) else None


@functools.cache
def _pieces(unit: VectorUnit, dtype: DType, largest: bool, bias_slot: int | None) -> tuple[int, int]:
    """Both at once, so that a larger table compiles nothing."""
    return native.address(Sieve(unit, dtype, largest, bias_slot)), native.address(
        MergeTask(PORTABLE, dtype, largest)
    )
