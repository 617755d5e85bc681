"""The family of portable products: it turns a product and its route into launches."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from numgemm.core.decoding import Decoding
from numgemm.core.dtypes import NIBBLES
from numgemm.core.formula import FormulaBuilder, identity
from numgemm.core.problems import OUT, A, B, Problem, Product
from numgemm.core.strides import ceil_div, dense
from numgemm.gpu.common import packing
from numgemm.gpu.common.commands import Grid, Launch
from numgemm.gpu.common.family import Machine
from numgemm.gpu.common.gathering import gathering_of
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import Lines, Repack, after_copies, reading_copies
from numgemm.gpu.portable import routes
from numgemm.gpu.portable.direct import DirectKernel, Patch
from numgemm.gpu.portable.factors import Arithmetic, Fields
from numgemm.gpu.portable.routes import PortableRoute
from numgemm.gpu.portable.shapes import plain_patch
from numgemm.gpu.portable.tiled import Tile, TiledKernel
from numgemm.gpu.tiles.picks import after_sorting
from numgemm.gpu.tiles.schedules import count_tiles

_SHARE_MULTIPLE = 16  # keeps the runs of every share aligned


def prepare(machine: Machine, problem: Problem) -> Launch | None:
    if not isinstance(problem, Product):
        return None
    problem = packing.plain_strides(problem)
    copies = routes.worth_copying(problem, machine.limits)
    problem = reading_copies(problem, Lines.of(problem), copies)
    return after_copies(machine, copies, _on_route(machine, problem, routes.choose(problem, machine.limits)))


def prepare_all(machine: Machine, problem: Problem) -> None:
    if isinstance(problem, Product):
        for layout, route in itertools.product(packing.LAYOUTS, routes.reachable(problem, machine.limits)):
            _on_route(machine, packing.plain_strides(problem)._replace(b_layout=layout), route)
        for factor in Lines.of(problem) if routes.may_copy(problem, machine.limits) else ():
            machine.load(Repack.of(factor))


def _on_route(machine: Machine, problem: Product, route: PortableRoute) -> Launch:
    launch = in_shares(machine, problem, route.shares, functools.partial(_launch, machine, route))
    return after_sorting(machine, problem, route.shape.rows, launch)


def _kernel(problem: Product, shape: Tile | Patch, limits: DeviceLimits) -> TiledKernel | DirectKernel:
    names = problem.accumulator.name, problem.dtypes[A].name, problem.dtypes[B].name
    paired = problem.b_layout is not None and problem.dtypes[B] in NIBBLES
    formulas = problem.epilogue, problem.a_decode, problem.b_decode, problem.group_sum
    arithmetic = Arithmetic(len(problem.dtypes), names, *formulas, paired, gathering_of(problem).kind)
    if isinstance(shape, Tile):
        return TiledKernel(arithmetic, shape)
    return DirectKernel(arithmetic, shape, routes.patch_threads(shape, problem.accumulator, limits))


def _launch(machine: Machine, route: PortableRoute, problem: Product, share_stride: int) -> Launch:
    shape, shares = route
    kernel, count = _kernel(problem, shape, machine.limits), shares * count_tiles(problem, shape)
    a, b = routes.orders(problem, shape.lanes)
    share = ceil_div(problem.k, shares * _SHARE_MULTIPLE) * _SHARE_MULTIPLE
    group_size = min(problem.group_size, shares * share) or 1  # a small divisor is quicker
    fields = Fields(problem.k, group_size, a.along_k, b.along_k, a.vectors and b.vectors, share, share_stride)
    if isinstance(shape, Tile):
        name, groups = "tiled", count
    else:
        along_k = routes.is_larger_along_k(problem)
        members = routes.team_size(problem, shape, shares, machine.limits)
        fields = fields._replace(patches=count, team_shift=members.bit_length() - 1, interleaved=not along_k)
        name, groups = "direct", ceil_div(count * members, kernel.needs.threads)
    block, name = kernel.arithmetic.block, f"{machine.device} portable {name} {shape.rows}x{shape.columns}"
    words = *fields, *gathering_of(problem).words
    command = block.command(machine.load(kernel), Grid(groups), words, problem.shape, problem.strides)
    return Launch(name, [command])


def in_shares(
    machine: Machine, problem: Product, shares: int, launch: Callable[[Product, int], Launch]
) -> Launch:
    """Any family's `launch` sums each share of K into a result of its own, given the stride between those."""
    if shares == 1:
        return launch(problem, 0)
    share_stride = math.prod(problem.shape) * problem.accumulator.itemsize
    first = launch(of_one_share(problem), share_stride)
    last, sums = adding_up(machine, problem, shares), first.spare
    commands = first.using({OUT: sums}) + last.using({A: sums, B: sums})
    name = f"{first.implementation}, K in {shares} parts"
    return Launch(name, commands, sums.offset + shares * share_stride)


def of_one_share(problem: Product) -> Product:
    """The product that leaves its sums in scratch."""
    dtype = problem.accumulator
    strides = dense(problem.shape, dtype.itemsize), *problem.strides[A:]
    return problem._replace(dtypes=(dtype, *problem.dtypes[A:]), strides=strides, epilogue=identity(dtype))


def adding_up(machine: Machine, problem: Product, shares: int) -> Launch:
    """Adds the shares and runs the epilogue. It multiplies their stack by a row of ones."""
    dtype, rows, one = problem.accumulator, (*problem.batch, problem.m), FormulaBuilder()
    share_stride, *scratch = dense((shares, *problem.shape), dtype.itemsize)
    out, _, _, *terms = ((*x[:-1], 0, x[-1]) for x in problem.strides)
    strides = out, (0,) * (len(rows) + 2), (*scratch[:-1], share_stride, scratch[-1]), *terms
    dtypes = problem.dtypes[OUT], dtype, dtype, *problem.dtypes[B + 1 :]
    ones = Decoding(offset=one.finish(one.constant(1, dtype)))
    total = Product(rows, 1, problem.n, shares, dtype, dtypes, strides, problem.epilogue, ones)
    route = PortableRoute(plain_patch(dtype, machine.limits)._replace(rows=1, depth=1))
    return _launch(machine, route, total, 0)
