"""The choices behind a product: its route, its blocks and its tasks."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numgemm as ng
from numgemm.core.dtypes import FLOAT32, INT8, INT32, UINT8
from numgemm.cpu.machine import isa, tuning
from numgemm.cpu.machine.dots import choose_dot
from numgemm.cpu.planning import products, sizes, tasks
from numgemm.cpu.planning.routes import CpuRoute
from tests import fresh
from tests.cpu.problems import launch_for, passes_for, problem_for

ISAS = {x.name: x for x in isa.INSTRUCTION_SETS}
ZEN3 = tuning.for_processor("znver3", 2**19, 2**25)


def untouched(shape, order="C", dtype="float32"):
    return np.empty(shape, dtype, order)


@pytest.mark.parametrize("name", ISAS)
@pytest.mark.parametrize(
    ("a", "b", "route", "is_swapped"),
    [
        (untouched((1000, 4, 4)), untouched((1000, 4, 4)), CpuRoute.TINY, False),
        (untouched((9000, 3), dtype="int32"), untouched((3, 3), dtype="int32"), CpuRoute.TINY, False),
        (untouched((1, 1024)), untouched((1024, 1024)), CpuRoute.STREAM, False),
        (untouched((1, 1024)), untouched((1024, 1024), "F"), CpuRoute.INNER, False),
        (untouched((1024, 1024)), untouched((1024, 1)), CpuRoute.INNER, True),
        (untouched((1024, 1024), "F"), untouched((1024, 2)), CpuRoute.STREAM, True),
        (untouched((9000, 13)), untouched((13, 13)), CpuRoute.DIRECT_OUTER, False),
        (untouched((9000, 3), "F"), untouched((3, 1)), CpuRoute.DIRECT_OUTER, True),
        (untouched((3, 9000), "F"), untouched((9000, 15)), CpuRoute.DIRECT_OUTER, False),
        (untouched((3000, 100)), untouched((100, 1)), CpuRoute.DIRECT_INNER, False),
        (untouched((20, 1024)), untouched((1024, 8192))[:, ::2], CpuRoute.BLOCKED, False),
        (
            untouched((64, 1, 512)),
            untouched((512, 512)),
            CpuRoute.BLOCKED,
            False,
        ),  # folded into M
        (untouched((2048, 13)), untouched((13, 512)), CpuRoute.BLOCKED, False),
    ],
    ids=lambda x: str(getattr(x, "shape", x)),
)
def test_the_route_follows_shapes_and_strides(name, a, b, route, is_swapped):
    problem = problem_for(a, b)
    assert products.planner_for(ISAS[name], ZEN3, problem).choose(problem) == (route, is_swapped)


def test_a_matrix_times_its_transpose_computes_one_half():
    x = untouched((300, 200))
    assert launch_for(x.T, x).implementation.endswith("symmetric")
    assert not launch_for(x.T, x.copy()).implementation.endswith("symmetric")


def test_the_order_of_summation_for_a_packed_b_does_not_depend_on_the_rows():
    b = ng.pack(np.zeros((1500, 2000), np.float32))
    passes = [passes_for(untouched((m, 1500)), b, threads) for m in (1, 5, 40, 1000) for threads in (1, 7)]
    assert len({each[0].record.kc for each in passes}) == 1


@pytest.mark.parametrize("terms", [{}, {"bias": 1.0}])
def test_scratch_memory_stays_small_for_a_large_product(terms):
    passes = passes_for(untouched((8192, 8192)), untouched((8192, 8192)), 16, **terms)
    assert 0 < max(x.header.shared_bytes + x.header.scratch_bytes * x.header.threads for x in passes) < 64e6


def extent(matrices, dot, threads):
    divider = tasks.Divider(dot, dot.lane, (dot.mr, dot.nr), ZEN3)
    return divider.divide(matrices, sizes.Blocks(dot.mr, matrices.k, 256), threads).extent


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 5000)),
    st.sampled_from(isa.INSTRUCTION_SETS),
    st.sampled_from([(FLOAT32, FLOAT32, FLOAT32), (UINT8, INT8, INT32)]),
    st.integers(1, 64),
)
def test_tasks_end_where_tiles_do(shape, instruction_set, types, threads):
    dot, matrices = choose_dot(instruction_set, *types), sizes.Matrices(*shape, (4, 4, 4))
    items, rows, columns = extent(matrices, dot, threads)
    assert 1 <= items <= matrices.items
    assert rows == matrices.m or rows % dot.mr == 0
    assert columns == matrices.n or columns % dot.nr == 0


@pytest.mark.parametrize(
    ("shape", "cuts"),
    [((1, 1, 4096, 4096), (0, 0, 1)), ((1, 12544, 64, 147), (0, 1, 0)), ((2048, 40, 40, 64), (1, 0, 0))],
)
def test_threads_split_the_axis_that_the_shape_asks_for(shape, cuts):
    dot = choose_dot(ISAS["avx512"], FLOAT32, FLOAT32, FLOAT32)
    task = extent(sizes.Matrices(*shape, (4, 4, 4)), dot, 16)
    counts = [-(-size // length) for size, length in zip(shape, task, strict=False)]
    assert [count >= 16 for count in counts] == [bool(cut) for cut in cuts]
    assert sorted(counts)[:2] == [1, 1]


def divisions(x, types, instruction_set, route, thread_counts):
    dot = choose_dot(instruction_set, *types)
    blocks = sizes.choose_blocks(route, dot, x, ZEN3)
    divider = tasks.Divider(dot, dot.lane, (blocks.mr, dot.nr), ZEN3)
    return blocks, [divider.divide(x, blocks, threads) for threads in thread_counts]


@given(
    st.tuples(st.integers(1, 100), st.integers(1, 2000), st.integers(0, 100_000)),
    st.sampled_from(isa.INSTRUCTION_SETS),
    st.sampled_from([CpuRoute.INNER, CpuRoute.STREAM, CpuRoute.BLOCKED]),
    st.sampled_from([0, 512]),
)
def test_parts_of_k_never_make_the_order_of_floats_depend_on_the_threads(shape, instruction_set, route, slab):
    x = sizes.Matrices(1, *shape, (4, 4, 4), fixed_depth=slab, staging=4)
    blocks, found = divisions(x, (FLOAT32,) * 3, instruction_set, route, (1, 2, 7, 16, 64))
    # Parts of one block each are added in the order of no parts at all.
    orders = {x.k if depth == blocks.kc and not blocks.spreads_k else depth for _, depth, _ in found}
    assert orders == {x.k} if slab else len(orders) == 1
    assert all(depth == x.k or depth % (slab or 64) == 0 or depth == blocks.kc for _, depth, _ in found)


@pytest.mark.parametrize(
    ("shape", "staging", "has_parts", "shares_b"),
    [
        ((1, 1024, 4096), 0, True, False),
        ((64, 64, 100_000), 4, True, False),
        ((2048, 64, 512), 48, False, True),
        ((2048, 2048, 2048), 4, False, False),
        ((8192, 8192, 8192), 48, False, False),  # which would take too much memory
    ],
)
def test_what_sixteen_threads_share(shape, staging, has_parts, shares_b):
    x, route = (
        sizes.Matrices(1, *shape, (4, 4, 4), staging=staging),
        CpuRoute.BLOCKED if staging else CpuRoute.STREAM,
    )
    _, (division,) = divisions(x, (FLOAT32,) * 3, ISAS["avx512"], route, [16])
    assert (division.depth < x.k, division.shares_b) == (has_parts, shares_b)


@pytest.mark.parametrize(("is_granted", "best"), [(True, "amx"), (False, "avx512_vnni")])
def test_amx_is_left_alone_when_the_system_refuses_it(is_granted, best):
    features = frozenset(
        name for x in (ISAS["amx"], ISAS["avx512_bf16"]) for name in x.unit.features + x.extensions
    )
    with (
        mock.patch.object(isa, "_features", lambda: features),
        mock.patch.object(isa, "_tiles_granted", lambda: is_granted),
        mock.patch.object(isa, "runnable", isa.runnable.__wrapped__),
        tuning.forced(tuning.for_processor("sapphirerapids", 0, 0)),
    ):
        assert isa._best.__wrapped__().name == best


@pytest.mark.parametrize(
    ("a_type", "b_type", "out_type"),
    [("uint8", "int8", "int32"), pytest.param(*["bfloat16"] * 3, marks=pytest.mark.exhaustive)],
)
@pytest.mark.slow
@pytest.mark.alone
def test_a_plan_has_compiled_every_route(a_type, b_type, out_type):
    any_size = (ng.RUNTIME, ng.RUNTIME)
    plan = ng.MatmulPlan(*(ng.TensorDesc(any_size, dtype) for dtype in (a_type, b_type, out_type)))
    for order in "CF":  # `pack` has kernels of its own, which are not the plan's to compile
        ng.pack(np.ones((70, 40), b_type, order))
    builds, lengths = fresh.builds(), (1, 3, 5, 12, 40, 300)
    for m, n, k, a_order, b_order in itertools.product(lengths, lengths, (1, 9, 70, 1100), "CF", "CFP"):
        a, b = np.ones((m, k), a_type, a_order), np.ones((k, n), b_type, b_order.replace("P", "C"))
        assert (plan(a, ng.pack(b) if b_order == "P" else b) == k).all()
        assert fresh.builds() == builds, (m, n, k, a_order, b_order)
