"""The warpgroups that multiply what is in the ring."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from numgemm.codegen.control import Variable, branch, loop, when
from numgemm.codegen.values import Value, constant, minimum, select
from numgemm.core.dtypes import FLOAT8S, FLOAT32, FLOATS, HALVES, INT32, DType
from numgemm.core.problems import A, B
from numgemm.gpu.common.arguments import Strided
from numgemm.gpu.common.runs import assign, load_element, to_words, values_of
from numgemm.gpu.cuda.hopper import ptx
from numgemm.gpu.cuda.hopper.parameters import Parameters
from numgemm.gpu.cuda.hopper.ptx import Factors, Wgmma
from numgemm.gpu.cuda.hopper.schedule import Ring, Schedule
from numgemm.gpu.cuda.hopper.tiles import (
    BOX,
    BOX_BYTES,
    LINE_BYTES,
    SLICES,
    TERMS,
    WARP_ROWS,
    HopperTile,
    depth,
)

_MOST_SUMS = 192  # that a thread's registers hold
_STEPS_IN_SUBTOTAL = 32  # of a float32 product, so that few additions round at the size of the total


def variants(tile: HopperTile, x: DType, y: DType) -> list[Wgmma]:
    """A kernel has a loop for each, and a parameter picks one."""
    orders = list(itertools.product((True, False) if x in HALVES else (True,), repeat=2))
    plain = [Wgmma(*types, *order) for types in dict.fromkeys([(x, y), (y, x)]) for order in orders]
    plain = [v for v in plain if v.a_k_major or not tile.finds_rows]
    return plain + [v._replace(gathers=True) for v in plain if v.a_k_major and tile.can_gather]


class Consumer:
    def __init__(
        self,
        parameters: Parameters,
        schedule: Schedule,
        ring: Ring,
        tile: HopperTile,
        variants: Sequence[Wgmma],
    ) -> None:
        self._parameters, self._schedule, self._ring, self._tile = parameters, schedule, ring, tile
        self._variants = variants
        self._zeros = [constant(0, FLOAT32 if variants[0].a in FLOATS else INT32)] * (tile.columns // 2)
        self._sums = [Variable(zero) for zero in self._zeros]

    def multiply(self, index: Value) -> list[Value]:
        """This thread's sums for a tile."""

        def run(variant: Wgmma) -> None:
            if variant.gathers:
                self._multiply_gathered(variant, index)
            elif self._tile.joined:
                self._multiply_joined(variant)
            elif variant.a == FLOAT32:
                self._multiply_parts(variant)
            elif variant.a in FLOAT8S:
                self._multiply_promoting(
                    variant, self._sums, self._schedule.first_step, self._schedule.end_step
                )
            else:
                self._multiply(variant)

        _switch(self._parameters.sizes.variant, [functools.partial(run, v) for v in self._variants])
        return values_of(self._sums)

    def _wait_until_filled(self) -> None:
        self._ring.wait_until_filled()
        if self._tile.finds_rows:
            ptx.show_to_wgmma()

    def _multiply(self, variant: Wgmma) -> None:
        schedule, ring, sums = self._schedule, self._ring, self._sums
        previous = Variable(ring.emptied)
        for step in loop(schedule.first_step, schedule.end_step):
            factors = self._factors(variant)
            self._wait_until_filled()
            keep = step - schedule.first_step
            assign(sums, ptx.start_products(values_of(sums), variant, factors, keep))
            ptx.wait_for_older_products()
            with when(step > schedule.first_step):
                self._release(previous.value)
            previous.value = ring.emptied
            ring.advance()
        assign(sums, ptx.wait_for_products(values_of(sums)))
        self._release(previous.value)

    def _multiply_joined(self, variant: Wgmma) -> None:
        """Each group's slices of `a` meet the first slices of its own columns."""
        schedule, width = self._schedule, self._tile.joined
        for step in loop(schedule.first_step, schedule.end_step):
            self._wait_until_filled()
            started, keep = [], step - schedule.first_step
            for column in range(0, BOX, width):
                a, b = zip(*self._factors(variant, column), strict=True)
                factors = [*zip(a[column * SLICES // BOX :][: width * SLICES // BOX], b, strict=False)]
                sums = values_of(self._sums[column // 2 :][: width // 2])
                started += ptx.start_products(sums, variant, factors, keep)
            assign(self._sums, self._finish_step(started))

    def _multiply_parts(self, variant: Wgmma) -> None:
        schedule, subtotals = self._schedule, [Variable(zero) for zero in self._zeros]
        assign(self._sums, self._zeros)
        for first in loop(schedule.first_step, schedule.end_step, _STEPS_IN_SUBTOTAL):
            end = minimum(first + _STEPS_IN_SUBTOTAL, schedule.end_step)
            self._multiply_promoting(variant, subtotals, first, end)
            _add(self._sums, values_of(subtotals))

    def _multiply_promoting(
        self,
        variant: Wgmma,
        totals: Sequence[Variable],
        first: Value,
        end: Value,
        gathered: Callable[[Value], Factors] | None = None,
    ) -> None:
        """The tensor cores start each step from zero, and ordinary additions collect the steps.

        One warpgroup adds while the other multiplies. A wide tile goes by halves, for want of registers.
        """
        count = len(totals) if 2 * len(totals) <= _MOST_SUMS else len(totals) // 2
        # An fp8 step is so short that the wait for the next is best done while the products run.
        looks_ahead = variant.a in FLOAT8S and self._tile.rows > BOX
        assign(totals, self._zeros)
        of_step = [Variable(zero) for zero in self._zeros[:count]]
        if looks_ahead:
            self._wait_until_filled()
        for step in loop(first, end):
            for start in range(0, len(totals), count):
                factors = gathered(step) if gathered else self._factors(variant, column=2 * start)
                if start == 0 and not looks_ahead:
                    self._wait_until_filled()
                started = ptx.start_products(values_of(of_step), variant, factors, keep=0)
                if start + count < len(totals):
                    assign(of_step, ptx.wait_for_products(started))
                else:
                    assign(of_step, self._finish_step(started, step + 1 < end if looks_ahead else None))
                _add(totals[start : start + count], values_of(of_step))

    def _multiply_gathered(self, variant: Wgmma, index: Value) -> None:
        schedule, place = self._schedule, self._schedule.place(index)
        (a,) = self._parameters.matrices(place.matrix, [A])
        row = place.top + schedule.warp * WARP_ROWS + (schedule.lane >> 2)

        def factors(step: Value) -> Factors:
            start, each = step * depth(variant.a), depth(variant.a) // SLICES
            return [
                (*self._gather(a, variant.a, row, start + each * i), b)
                for i, (_, b) in enumerate(self._factors(variant))
            ]

        if variant.a in FLOAT8S:
            self._multiply_promoting(variant, self._sums, schedule.first_step, schedule.end_step, factors)
        else:
            for step in loop(schedule.first_step, schedule.end_step):
                gathered, keep = factors(step), step - schedule.first_step
                self._ring.wait_until_filled()
                started = ptx.start_products(values_of(self._sums), variant, gathered, keep)
                assign(self._sums, self._finish_step(started))

    def _gather(self, a: Strided, dtype: DType, row: Value, start: Value) -> list[Value]:
        """This thread's words of a slice: of two rows 8 apart, at two places 16 bytes apart."""
        sizes, in_word = self._parameters.sizes, 4 // dtype.itemsize
        elements = []
        for half, down, along in itertools.product((0, 1), (0, 8), range(in_word)):
            k = start + (self._schedule.lane & 3) * in_word + (4 * half * in_word + along)
            x = load_element(a.at(minimum(row + down, sizes.m - 1), minimum(k, sizes.k - 1)), dtype)
            elements.append(select(k < sizes.k, x, 0))
        return to_words(elements)

    def _finish_step(self, started: Sequence[Value], waits_for_next: Value | None = None) -> list[Value]:
        emptied = self._ring.emptied
        self._ring.advance()
        if waits_for_next is not None:
            with when(waits_for_next):
                self._wait_until_filled()
        sums = ptx.wait_for_products(started)
        self._release(emptied)
        return sums

    def _release(self, emptied: Value) -> None:
        """Tell each producer that writes to the stage that this warp has read it."""
        schedule = self._schedule
        with when(schedule.lane < schedule.pair):
            ptx.arrive_at_block(emptied, schedule.rank ^ schedule.lane)

    def _factors(self, variant: Wgmma, column: int = 0) -> list[tuple[Value, Value]]:
        """The descriptors of each slice of this stage. Across lines, `column` must be in the first box."""
        skipped = column * (LINE_BYTES if variant.b_k_major else variant.b.itemsize)
        terms = TERMS if variant.a == FLOAT32 else [(0, 0)]
        b = (self._ring.data & 0x3FFFF) >> 4
        a = b + (self._schedule.warp >> 2) * (BOX_BYTES >> 4)
        return [
            (
                ptx.slice_descriptor(a, self._tile.offset(A, a_part), variant.a_k_major, index),
                ptx.slice_descriptor(b, self._tile.offset(B, b_part) + skipped, variant.b_k_major, index),
            )
            for a_part, b_part in terms
            for index in range(SLICES)
        ]


def _switch(index: Value, cases: Sequence[Callable[[], None]], first: int = 0) -> None:
    if first == len(cases) - 1:
        cases[first]()
    else:
        branch(index == first, cases[first], lambda: _switch(index, cases, first + 1))


def _add(totals: Sequence[Variable], values: Sequence[Value]) -> None:
    assign(totals, [total.value + x for total, x in zip(totals, values, strict=True)])
