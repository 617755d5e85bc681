"""The family of portable products: it turns a product and its route into launches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import NIBBLES
from numgemm.core.formula import FormulaBuilder, identity
from numgemm.core.problems import OUT, A, B, Problem, Product
from numgemm.core.strides import ceil_div, dense
from numgemm.gpu.common import packing
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.portable import routes
from numgemm.gpu.portable.direct import DirectKernel, Patch
from numgemm.gpu.portable.factors import Arithmetic, Fields
from numgemm.gpu.portable.routes import PortableRoute
from numgemm.gpu.portable.tiled import Tile, TiledKernel
from numgemm.gpu.tiles.schedules import count_tiles

_SHARE_MULTIPLE = 16  # keeps the runs of every share aligned


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Product):
        return None
    problem = routes.plain_strides(problem)
    steps = _steps(problem, routes.choose(problem, machine.limits), machine.limits)
    first = _launch(machine, *steps[0])
    return first if len(steps) == 1 else _adding_shares(machine, first, *steps[1])


def prepare_all(machine: Machine, problem: Problem) -> None:
    if not isinstance(problem, Product):
        return
    for layout in (None, packing.K_MAJOR):
        for whole in routes.reachable(problem, machine.limits):
            for step, route in _steps(problem._replace(b_layout=layout), whole, machine.limits):
                machine.load(_kernel(step, route.shape, machine.limits))


def _kernel(problem: Product, shape: Tile | Patch, limits: DeviceLimits) -> TiledKernel | DirectKernel:
    names = problem.accumulator.name, problem.dtypes[A].name, problem.dtypes[B].name
    paired = problem.b_layout is not None and problem.dtypes[B] in NIBBLES
    formulas = problem.epilogue, problem.a_decode, problem.b_decode, problem.group_sum
    arithmetic = Arithmetic(len(problem.dtypes), names, *formulas, paired)
    if isinstance(shape, Tile):
        return TiledKernel(arithmetic, shape)
    return DirectKernel(arithmetic, shape, routes.patch_threads(shape, problem.accumulator, limits))


def _launch(machine: Machine, problem: Product, route: PortableRoute) -> Launch:
    """The results for the shares of K lie back to back."""
    (shape, shares), result = route, (*problem.batch, problem.m, problem.n)
    kernel, count = _kernel(problem, shape, machine.limits), shares * count_tiles(problem, shape)
    a, b = (routes.order(problem, slot, shape.lanes) for slot in (A, B))
    share = ceil_div(problem.k, shares * _SHARE_MULTIPLE) * _SHARE_MULTIPLE
    share_stride = math.prod(result) * problem.accumulator.itemsize if shares > 1 else 0
    group_size = min(problem.group_size, shares * share) or 1  # a small divisor is quicker
    fields = Fields(problem.k, group_size, a.along_k, b.along_k, a.vectors and b.vectors, share, share_stride)
    if isinstance(shape, Tile):
        name, groups = "tiled", count
    else:
        along_k = (a if problem.m > problem.n else b).along_k
        members = routes.team_size(problem, shape, shares, along_k, machine.limits)
        fields = fields._replace(patches=count, team_shift=members.bit_length() - 1, interleaved=not along_k)
        name, groups = "direct", ceil_div(count * members, kernel.needs.threads)
    block, name = kernel.arithmetic.block, f"{machine.device} portable {name} {shape.rows}x{shape.columns}"
    return Launch(name, [block.command(machine.load(kernel), Grid(groups), fields, result, problem.strides)])


def _with(items: tuple[Any, ...], changes: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(changes.get(slot, item) for slot, item in enumerate(items))


def _steps(
    problem: Product, route: PortableRoute, limits: DeviceLimits
) -> list[tuple[Product, PortableRoute]]:
    """A split sums each share into scratch. Each row is then ones times its shares, with the epilogue."""
    if route.shares == 1:
        return [(problem, route)]
    dtype, rows = problem.accumulator, (*problem.batch, problem.m)
    share_stride, *scratch = dense((route.shares, *rows, problem.n), dtype.itemsize)
    one = FormulaBuilder()
    partial = problem._replace(
        dtypes=_with(problem.dtypes, {OUT: dtype}),
        strides=_with(problem.strides, {OUT: tuple(scratch)}),
        epilogue=identity(dtype),
    )
    by_row = tuple((*strides[:-1], 0, strides[-1]) for strides in problem.strides)
    strides = _with(by_row, {A: (0,) * (len(rows) + 2), B: (*scratch[:-1], share_stride, scratch[-1])})
    dtypes = _with(problem.dtypes, {A: dtype, B: dtype})
    ones = Decoding(offset=one.finish(one.constant(1, dtype)))
    total = Product(rows, 1, problem.n, route.shares, dtype, dtypes, strides, problem.epilogue, ones)
    return [
        (partial, route),
        (total, PortableRoute(routes.plain_patch(dtype, limits)._replace(rows=1, depth=1))),
    ]


def in_shares(
    machine: Machine, problem: Product, shares: int, partial: Callable[[Product], Launch]
) -> Launch:
    """For another family's kernel, which `partial` sets to sum each share of K into scratch."""
    first, last = _steps(problem, PortableRoute(routes.SINGLE, shares), machine.limits)
    return _adding_shares(machine, partial(first[0]), *last)


def load_adding(machine: Machine, problem: Product) -> None:
    """The kernel that ends `in_shares`."""
    total, route = _steps(problem, PortableRoute(routes.SINGLE, 2), machine.limits)[-1]
    machine.load(_kernel(total, route.shape, machine.limits))


def _adding_shares(machine: Machine, partial: Launch, total: Product, route: PortableRoute) -> Launch:
    sums, size = partial.spare, math.prod((total.k, *total.batch, total.n)) * total.accumulator.itemsize
    commands = partial.using({OUT: sums}) + _launch(machine, total, route).using({A: sums, B: sums})
    return Launch(f"{partial.implementation}, K in {total.k} parts", commands, sums.offset + size)
