"""Plans a product: picks its route and dot instruction, and makes its launch."""

from __future__ import annotations

from typing import NamedTuple, cast

from numgemm.core.dtypes import FLOATS
from numgemm.core.problems import OUT, A, B, Launch, Product
from numgemm.cpu.kernels.rows import RowKernel
from numgemm.cpu.kernels.tiny import TINY_ROWS, TINY_SCRATCH, TinyTask
from numgemm.cpu.machine import native
from numgemm.cpu.machine.dots import Dot, choose_dot, sum_type
from numgemm.cpu.machine.isa import InstructionSet, core
from numgemm.cpu.machine.vectors import LINE
from numgemm.cpu.planning import routes, tasks
from numgemm.cpu.planning.blocking import Blocking, describe
from numgemm.cpu.planning.panels import Panels
from numgemm.cpu.planning.passes import Passes, compile_side_tasks
from numgemm.cpu.planning.routes import Route
from numgemm.cpu.planning.sizes import Matrices
from numgemm.cpu.runtime import threads
from numgemm.cpu.runtime.job import Header, Pass


class Plan(NamedTuple):
    problem: Product  # transposed, if the route swaps the operands
    dot: Dot
    cycles: int
    divide: threads.Divide


def prepare(isa: InstructionSet, problem: Product, limit: threads.Limit, any_size: bool = False) -> Launch:
    if problem.b_layout:
        layout = cast(Panels, problem.b_layout)
        isa, problem = layout.isa, problem.with_b_strides(layout.strides)
    route, is_swapped = choose(isa, problem)
    problem, dot, cycles, divide = plan(isa, problem, route, is_swapped, any_size)
    if any_size:
        compile_side_tasks(isa.unit, problem)
    name = f"cpu {isa.name} {route.name.lower()} {dot.name}"
    return threads.launch(
        name + " symmetric" * (problem.symmetric and route is Route.BLOCKED), divide, cycles, limit
    )


def _is_dense(problem: Product, slot: int) -> tuple[bool, bool]:
    """Whether each of a matrix's axes steps by one element."""
    shape = {OUT: (problem.m, problem.n), A: (problem.m, problem.k), B: (problem.k, problem.n)}[slot]
    (down, across), itemsize = problem.strides[slot][-2:], problem.dtypes[slot].itemsize
    return down == itemsize or shape[0] == 1, across == itemsize or shape[1] == 1


def _dot(isa: InstructionSet, problem: Product, tiles: bool) -> Dot:
    return choose_dot(isa, problem.dtypes[A], problem.dtypes[B], problem.accumulator, tiles)


def limits(isa: InstructionSet, problem: Product) -> routes.Limits:
    return routes.limits(_dot(isa, problem, tiles=False))


def choose(isa: InstructionSet, problem: Product) -> tuple[Route, bool]:
    """The route, and whether it swaps the operands."""
    layout, is_decoded = cast(Panels | None, problem.b_layout), bool(problem.a_decode or problem.b_decode)
    if not layout and not is_decoded:
        dense = _is_dense(problem, A), _is_dense(problem, B)
        rules = routes.rules(problem.m, problem.n, problem.k, *dense, limits(isa, problem))
        return next((route, is_swapped) for holds, route, is_swapped in rules if holds)
    if layout and not layout.source:
        return (Route.BLOCKED, False) if is_decoded else (Route.INNER, True)
    dot, can_stream = _dot(isa, problem, tiles=True), _is_dense(problem, B)[1]
    if layout and layout.source:
        # The kernel reads a group's scales once, so a group must end where a step along K does.
        fits = problem.group_size % layout.source.step(dot) == 0 and layout.source.panel <= dot.nr
        can_stream = fits and not dot.uses_tiles
    is_few = problem.m <= min(dot.mr, routes.limits(dot).stream_rows)
    return Route.STREAM if can_stream and is_few else Route.BLOCKED, False


def plan(isa: InstructionSet, problem: Product, route: Route, is_swapped: bool, any_size: bool) -> Plan:
    a_slot, b_slot = (B, A) if is_swapped else (A, B)
    problem = problem.transposed() if is_swapped else problem
    a, b, total = problem.dtypes[a_slot], problem.dtypes[b_slot], sum_type(problem.accumulator)
    is_bare = len(problem.epilogue) == 1 and _is_dense(problem, OUT)[1]
    # Emerald Rapids, 2048 x 13 x 512 in 8 bits: 96 GOP/s on vectors, and 41 on tiles.
    tiles = route is Route.BLOCKED and (problem.k > 32 or total in FLOATS)
    dot = choose_dot(isa, a, b, problem.accumulator, tiles, along_k=route is Route.INNER)
    # The bfloat16 dots flush subnormal numbers already, as the instruction that rounds to bfloat16 does.
    rounds_natively = route is not Route.TINY and "avx512bf16" in dot.extensions
    epilogue = RowKernel(isa.unit, problem.epilogue, rounds_natively=rounds_natively)
    header = Header(
        worker=threads.worker(),
        epilogue=0 if is_bare else native.address(epilogue),
        k=problem.k,
        a_slot=a_slot,
        b_slot=b_slot,
        group_size=problem.group_size,
        sum_bytes=total.itemsize,
    )
    x = describe(problem, route, a_slot, b_slot)
    if route is Route.TINY:
        dot = Dot("fma" if total in FLOATS else "multiply", isa.unit, total, total, total)
        divide = _tiny(header._replace(task=native.address(TinyTask(isa.unit, a, b, total))), problem, x, dot)
    else:
        divide = Passes(Blocking(header, problem, x, route, dot, any_size), epilogue).divide
    return Plan(problem, dot, x.items * tasks.cycles(x, dot, x.n)(x.m, x.n), divide)


def _tiny(header: Header, problem: Product, x: Matrices, dot: Dot) -> threads.Divide:
    out, a, b = x.itemsizes
    traffic = x.items * (x.m * x.n * out + x.m * x.k * a + x.k * x.n * b)
    is_out_dense = problem.strides[OUT][-3:] == (x.m * x.n * out, x.n * out, out)
    fills_lines = is_out_dense and x.m % TINY_ROWS == 0 and x.n * out % LINE == 0
    may_stream = fills_lines and not header.epilogue and core().is_amd
    # 10,000 of 16 x 16 on Zen 3: prefetching saves a tenth, and streaming a fifth.
    header = header._replace(
        scratch_bytes=TINY_SCRATCH if header.epilogue else 0,
        fetches_stack=traffic > 2**24 and x.k * x.n * b >= 256,
        streams=may_stream and traffic > 0.75 * core().level3_bytes,
    )

    def divide(count: int) -> list[Pass]:
        items, rows, _ = tasks.Cutting(x, dot, (TINY_ROWS, x.n), x.n, count).extent()
        divided = header._replace(threads=count, task_items=items, task_rows=rows)
        return [Pass(divided, (*problem.batch, x.m, x.n), problem.strides)]

    return divide
