"""Plans a product: picks its route, finds the kit for that, and makes its command.

A model whose cache grows meets a new size at every call, so this path is kept to a few microseconds:
whatever does not depend on sizes is worked out once, in a `Planner` and its kits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

from numgemm.core import cache
from numgemm.core.dtypes import FLOAT4, FLOATS, NIBBLES
from numgemm.core.problems import A, B, Product
from numgemm.core.strides import Shape, Strides
from numgemm.cpu.machine.isa import InstructionSet
from numgemm.cpu.machine.tuning import Tuning
from numgemm.cpu.planning import direct, routes, tasks
from numgemm.cpu.planning.kits import Kit, ProductKind
from numgemm.cpu.planning.panels import Panels
from numgemm.cpu.planning.passes import BlockedPasses, DividedPasses, TinyPasses
from numgemm.cpu.planning.routes import (
    BLOCKED,
    DIRECT,
    DIRECT_OUTER,
    DOTS,
    INNER,
    NARROW,
    STREAM,
    TINY,
    Choice,
    CpuRoute,
)
from numgemm.cpu.planning.sizes import Matrices, greatest_depth, whole_groups
from numgemm.cpu.runtime.job import Command

_SHORT_K = 8  # up to which adding up the lanes of inner products would take most of the time


def prepare(isa: InstructionSet, tuning: Tuning, problem: Product, any_size: bool = False) -> Command:
    planner = planner_for(isa, tuning, problem)
    choice = planner.choose_usual(problem) if any_size else planner.choose(problem)
    passes = planner.plan(problem, *choice, any_size)
    kit, symmetric = passes.kit, problem.symmetric and choice[0] in (BLOCKED, *DIRECT)
    if isinstance(passes, BlockedPasses):
        passes.finish_in_registers(any_size)
    if any_size:  # compile the side tasks too
        _ = kit.staging_task, kit.gathering_task, problem.symmetric and kit.mirroring_task
    return command(passes, kit.name + " symmetric" * symmetric)


def command(passes: TinyPasses | DividedPasses, name: str) -> Command:
    kit, x = passes.kit, passes.x
    cycles = x.items * tasks.cycles(x, kit.dot, x.m, x.n, x.n)
    return Command(name, passes.divide, cycles, cycles >= kit.tuning.pace.parallel_cycles)


def planner_for(isa: InstructionSet, tuning: Tuning, problem: Product) -> Planner:
    accumulator, dtypes, _, epilogue, a_decode, b_decode, group_size, layout, _, group_sum, _ = problem[4:]
    isa, packed = cast(Panels, layout)[:2] if layout else (isa, None)
    return _planner(
        isa, tuning, accumulator, dtypes, epilogue, a_decode, b_decode, group_size, group_sum, packed
    )


@cache.memoized
def _planner(*kind: Any) -> Planner:
    return Planner(ProductKind(*kind))


class Planner:
    """For products of any sizes and strides that have the same types and formulas."""

    def __init__(self, kind: ProductKind) -> None:
        self._order, self._kit = kind.tuning.order, functools.cache(functools.partial(Kit, kind))
        types = kind.dtypes[A], kind.dtypes[B]
        self._itemsizes = types[0].itemsize, types[1].itemsize
        self._is_decoded = bool(kind.a_decode or kind.b_decode or kind.group_sum)
        self._is_decoded |= types[1] == FLOAT4 and kind.accumulator not in FLOATS
        self._sums_floats = kind.accumulator in FLOATS
        self._may_be_direct = self._sums_floats and not self._is_decoded and min(self._itemsizes) >= 4
        self._may_be_direct &= self._order.uses_direct_routes
        self.lanes = kind.isa.unit.bytes // kind.accumulator.itemsize
        self.bounds = routes.bounds(kind.dot(*types, matrix_units=False), self._order)
        # Tiles keep up with memory only where they read b in place and do nothing else.
        dot = kind.dot(*types, matrix_units=not kind.group_sum and types[1] not in NIBBLES)
        self._stream_rows = min(dot.mr, self.bounds.stream_rows)
        self.has_panels = kind.packed is not None
        if packed := kind.packed:
            # The kernel reads a group's scales once, so a group must end where a step along K does.
            fits = kind.group_size % packed.step(dot) == 0 and (
                packed.panel <= dot.nr or bool(packed.compact)
            )
            self._stream_rows *= fits and not dot.uses_tiles
            if (
                packed.compact and dot.unit.registers <= 16
            ):  # Zen 3, 6 rows of floats: 2.7 ms, and 2.0 staged.
                self._stream_rows = min(self._stream_rows, 4)
        elif kind.group_sum:  # the blocks of a plain b that is streamed are shallower than a group
            self._stream_rows = 0

    def choose(self, problem: Product) -> Choice:
        usual = self.choose_usual(problem)
        if problem.b_layout and not self.has_panels and self._may_be_direct and 0 < problem.k <= _SHORT_K:
            return DIRECT_OUTER, problem.m > _SHORT_K  # Either way, a row's terms are added in order.
        return (
            direct.choose(problem, usual, self.lanes, self._order) if self.may_be_direct(problem) else usual
        )

    def may_be_direct(self, problem: Product) -> bool:
        return self._may_be_direct and problem.k > 0 and not problem.b_layout

    def choose_usual(self, problem: Product) -> Choice:
        """Among the routes that serve every type."""
        m, n, k, layout = problem.m, problem.n, problem.k, cast("Panels | None", problem.b_layout)
        if layout and not layout.source:
            return (BLOCKED, False) if self._is_decoded else (INNER, True)
        (a_size, b_size), a, b = self._itemsizes, problem.strides[A], problem.strides[B]
        b_is_dense = b[-2] == b_size or k == 1, b[-1] == b_size or n == 1
        if layout or self._is_decoded:
            return STREAM if m <= self._stream_rows and (layout or b_is_dense[1]) else BLOCKED, False
        a_is_dense = a[-2] == a_size or m == 1, a[-1] == a_size or k == 1
        if (
            m == n == 1
            and self._sums_floats
            and routes.is_dot(math.prod(problem.batch), k, a_is_dense[1] and b_is_dense[0])
        ):
            return DOTS, False
        return routes.for_plain_b(m, n, k, a_is_dense, b_is_dense, self.bounds)

    def choose_unswapped(self, problem: Product) -> CpuRoute:
        """Among the routes that take strips of the rows of `a`, which may then be staged from anywhere."""
        is_b_along_k = problem.b_layout or problem.strides[B][-2] == self._itemsizes[1]
        if problem.n <= NARROW and is_b_along_k and not (self._is_decoded or self.has_panels):
            return INNER
        route, is_swapped = self.choose_usual(problem)
        return route if route in (INNER, STREAM) and not is_swapped else BLOCKED

    def compile_direct(self) -> None:
        """Every piece that a product of any size may need there."""
        for route, is_swapped in routes.DIRECT_CHOICES if self._may_be_direct else ():
            kit = self._kit(route, is_swapped, False)
            _ = kit.task, kit.epilogue, kit.gathering_task, [kit.mover(t) for t in (kit.a, kit.b, kit.total)]
            for rows in range(1, kit.mr + 1):
                for columns in range(kit.patch_columns(rows)):
                    kit.patch(rows, columns + 1)

    def plan(
        self, problem: Product, route: CpuRoute, is_swapped: bool, any_size: bool = False
    ) -> TinyPasses | DividedPasses:
        described = self.describe(problem, route, is_swapped)
        if route in DIRECT:
            return direct.DirectPasses(*described, problem.symmetric)
        if route is TINY or route is DOTS:
            return TinyPasses(*described)
        return BlockedPasses(*described, problem.symmetric and route is BLOCKED, any_size)

    def describe(
        self, problem: Product, route: CpuRoute, is_swapped: bool
    ) -> tuple[Kit, Matrices, Shape, Sequence[Strides]]:
        """As that route sees it."""
        batch, m, n, k = problem[:4]
        strides: Sequence[Strides] = problem.strides
        kit, slab = self._kit(route, is_swapped, k > self._order.vector_k), 0
        if layout := cast("Panels | None", problem.b_layout):
            slab = kit.packed_depth(layout.slab)
            strides = [*strides[:B], (0,) * len(batch) + layout.strides, *strides[B + 1 :]]
        if problem.group_sum and not kit.source.panel:
            slab = whole_groups(k, greatest_depth(kit.dot), problem.group_size)
        if is_swapped:  # b.T @ a.T, into out.T
            m, n, strides = n, m, [(*s[:-2], s[-1], s[-2]) for s in strides]
        a, b, items = strides[kit.a_slot], strides[kit.b_slot], math.prod(batch)
        x = Matrices(
            items, m, n, k, kit.itemsizes,
            not _is_denser(a[-2], a[-1]),
            route is INNER or (route is BLOCKED and not kit.source.panel and _is_denser(b[-2], b[-1])),
            items * k * n * kit.itemsizes[2] <= self._order.near_bytes,
            slab, len(problem.epilogue), kit.total.itemsize, bool(problem.b_decode),
            0, b[-2] == n * kit.itemsizes[2],
        )  # fmt: skip
        return kit, x, (*batch, m, n), strides


def _is_denser(stride: int, other: int) -> bool:
    """An axis that never moves is the least dense."""
    return stride != 0 and (other == 0 or abs(stride) < abs(other))
