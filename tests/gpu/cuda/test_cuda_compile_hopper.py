"""The choice of a Hopper route, and its kernels as far as the assembler. Neither needs a GPU."""

import itertools
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import numgemm as ng
from numgemm.calls.call import Held
from numgemm.core.arrays import DeviceArray
from numgemm.core.dtypes import BY_NAME
from numgemm.core.problems import OUT, A, B
from numgemm.core.strides import dense
from numgemm.cpu.sites import NUMPY
from numgemm.gpu.common import packing
from numgemm.gpu.cuda.hopper import backend, ranges, routes, tiles
from numgemm.gpu.cuda.hopper.matrices import factors, transposed
from numgemm.gpu.cuda.hopper.repack import HopperRepack, Split
from numgemm.gpu.cuda.hopper.routes import HopperRoute
from numgemm.gpu.cuda.hopper.tiles import LARGE, MEDIUM, SMALL, TINY, WIDE
from numgemm.gpu.cuda.toolchain.compiler import compile_kernel
from numgemm.gpu.portable import products
from numgemm.ops import matmul
from tests.gpu.devices import H100
from tests.gpu.recording import RecordingSite

ADDRESSES = itertools.count(1 << 44, 1 << 44)
SHARED_BYTES = 227 * 1024  # for one block


def stand_in(dtype, shape, flipped=False):
    strides = dense((*shape[:-2], shape[-1], shape[-2]) if flipped else shape, BY_NAME[dtype].itemsize)
    strides = (*strides[:-2], strides[-1], strides[-2]) if flipped else strides
    return Held(NUMPY, DeviceArray(next(ADDRESSES), shape, strides, BY_NAME[dtype], None))


def problem(m, k, n, a="bfloat16", b=None, *, batch=(), flipped=(), packed=False, fused=False, result=None):
    """`flipped` lists the slots that are stored transposed."""
    left = stand_in(a, (*batch, m, k), A in flipped)
    right = stand_in(b or a, (k, n) if packed else (*batch, k, n), B in flipped)
    out = (
        stand_in(a if a in ("bfloat16", "float32") else "int32", (*batch, m, n), True)
        if OUT in flipped
        else None
    )
    terms = {
        "bias": stand_in("float32", (n,)),
        "post_ops": ["gelu", ng.Binary("add", stand_in("bfloat16", (m, n)))],
    }
    lowered = (
        matmul.gather(out, left, right, out_dtype=result, **(terms if fused else {}))
        .program()
        .work[-1]
        .problem
    )
    return packing.plain_strides(lowered._replace(b_layout=packing.K_MAJOR if packed else None))


@pytest.mark.parametrize(
    ("described", "route"),
    [
        (problem(8192, 8192, 8192), HopperRoute(LARGE, pair=2)),
        (problem(8192, 8192, 8192, "uint8", "int8"), HopperRoute(LARGE, pair=2)),
        (problem(8192, 8192, 8192, flipped=[OUT]), HopperRoute(LARGE, pair=2, transposes=True)),
        (problem(8192, 8192, 8192, "float8_e4m3fn", "float8_e5m2"), HopperRoute(LARGE, pair=2)),
        (problem(3072, 3072, 3072), HopperRoute(WIDE)),
        (problem(4096, 4096, 4096, "float32"), HopperRoute(MEDIUM, pair=2)),
        (problem(1024, 1024, 1024, "float16"), HopperRoute(SMALL)),
        (problem(40, 64, 40, batch=(2048,)), HopperRoute(TINY, residents=3)),
        (problem(4, 4096, 4096), HopperRoute(TINY, splits=2)),
        (problem(4, 4096, 4096, packed=True), HopperRoute(TINY, splits=2)),
        (problem(4096, 4096, 4096, "float32", packed=True), HopperRoute(MEDIUM, pair=2)),
        (problem(2048, 13, 512), HopperRoute(TINY, residents=2, gathers=True)),
    ],
)
def test_routes(described, route):
    assert routes.choose(described, H100) == route


@pytest.mark.parametrize(
    "described",
    [
        pytest.param(problem(2048, 2048, 2048, "float64"), id="float64"),
        pytest.param(problem(2048, 2048, 2048, "float16", "bfloat16"), id="two floats"),
        pytest.param(problem(2048, 2048, 2048, "float16", "int8"), id="weight-only"),
        pytest.param(problem(2048, 2**17, 2048, "int8"), id="64-bit sums"),
        pytest.param(problem(2048, 0, 2048), id="no K"),
        pytest.param(problem(2**31, 64, 64), id="past TMA's coordinates"),
        pytest.param(problem(2**20, 2**20 + 1, 64, batch=(2,)), id="past TMA's strides"),
        pytest.param(problem(8, 8, 8, batch=(10**5,)), id="tiny matrices"),
        pytest.param(problem(4, 4096, 4096, "int8"), id="a copy for few rows"),
        pytest.param(problem(256, 256, 256, "float32"), id="small float32"),
        pytest.param(problem(256, 256, 256, "float8_e4m3fn", packed=True), id="small fp8"),
        pytest.param(problem(1, 4096, 4096, "float32", packed=True), id="one float32 row"),
    ],
)
def test_left_to_the_portable_kernels(described):
    assert routes.choose(described, H100) is None


SIZES = st.builds(lambda x, shift: x << shift, st.integers(1, 300), st.integers(0, 6))
FLIPS = st.sets(st.sampled_from([OUT, A, B]))


@given(SIZES, SIZES, SIZES, st.sampled_from(["float16", "int8", "float32"]), FLIPS, st.integers(1, 144))
def test_every_candidate_can_run(m, k, n, dtype, flipped, units):
    described = problem(m, k, n, dtype, flipped=flipped)
    dtype = described.dtypes[A]
    for route in routes.candidates(described, units):
        stages = route.tile.stages(dtype, route.residents)
        assert stages >= 2 and route.tile.shared_bytes(dtype, stages) * route.residents <= SHARED_BYTES
        assert (route.splits * route.shares - 1) * tiles.depth(dtype) < k, "a block would have no step"
        assert route.splits == 1 or (route.pair == 1 and route.tile.can_split and route.splits <= 8)
        rows, columns = route.grid(described)
        assert rows * route.pair * route.tile.rows >= m and columns * route.tile.columns >= n


def test_a_tensor_reaches_each_matrix_of_a_batch():
    a = replace(factors(problem(5, 64, 7))[0], batch=(2, 4, 3), batch_strides=(64_000, 0, 1920))
    tensor = a.in_place()
    for index in itertools.product(*map(range, a.batch)):
        coordinate = sum(i * step for i, step in zip(index, tensor.batch_steps, strict=True))
        assert coordinate < tensor.sizes[2]
        assert coordinate * tensor.strides[1] == sum(
            i * s for i, s in zip(index, a.batch_strides, strict=True)
        )


@pytest.mark.parametrize(
    "change",
    [
        {"line_stride": 130},
        {"line_stride": -128},
        {"line_stride": 16},
        {"line_stride": 2**40},
        {"k_stride": 4, "line_stride": 256},
        {"batch": (2,), "batch_strides": (648,)},
        {"batch": (2,), "batch_strides": (-640,)},
        {"dtype": BY_NAME["int8"], "line_stride": 1, "k_stride": 16},
    ],
    ids=str,
)
def test_what_tma_cannot_address_is_copied(change):
    a = factors(problem(5, 64, 7))[0]
    assert a.in_place() and replace(a, **change).in_place() is None
    assert replace(a, **change).of_copy().sizes[:2] == (64, 5)


def test_a_narrow_factor_is_copied_only_beside_a_large_one():
    sizes = [(11424, 1064, 24), (2048, 1064, 24), (11424, 1064, 64)]
    assert [factors(problem(*x))[1].needs_copy for x in sizes] == [True, False, False]


def test_transposing_swaps_the_factors():
    described = problem(5, 64, 7, "uint8", "int8", batch=(3,), flipped=[A], fused=True)
    assert factors(transposed(described)) == factors(described)[::-1]
    assert transposed(transposed(described)) == described


def assemble(kernel):
    pytest.importorskip("cuda.bindings")
    report = compile_kernel(kernel, (9, 0)).report
    assert " 0 bytes stack frame, 0 bytes spill stores" in report
    # The assembler says so when it serialises wgmma or ignores setmaxnreg.
    assert "Performance Loss" not in report and "C75" not in report
    return int(re.search(r"Used (\d+) registers", report)[1])


@pytest.mark.parametrize(
    ("tile", "described"),
    [
        (LARGE, problem(64, 64, 64, fused=True)),
        (WIDE, problem(64, 64, 64, "int8")),
        (MEDIUM, problem(64, 64, 64, "float32")),
        (SMALL, problem(64, 64, 64, "float16")),
        (TINY, problem(64, 64, 64)),
        pytest.param(LARGE, problem(64, 64, 64, result="float8_e4m3fn"), marks=pytest.mark.exhaustive),
        (LARGE, problem(64, 64, 64, "float8_e4m3fn", fused=True)),
        pytest.param(TINY, problem(64, 64, 64, "float8_e5m2", "float8_e4m3fn"), marks=pytest.mark.exhaustive),
        (TINY, problem(64, 64, 64, "bool", "int8", fused=True)),
    ],
)
def test_products_compile(tile, described):
    registers = assemble(backend.kernel_for(described, tile))
    assert registers * tile.threads * tile.max_residents <= 2**16
    if tile.trades_registers:
        assert registers == 168, "the consumers would wait for ever for registers that the block lacks"


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float32"])
def test_copies_compile(dtype):
    assert assemble(Split() if dtype == "float32" else HopperRepack(BY_NAME[dtype])) <= 40


def test_the_kernels_around_a_float32_product_compile():
    site, described = RecordingSite(H100), problem(4096, 4096, 4096, "float32")
    ranges.sampling(site, described)
    products.prepare(ranges.Standby(site), described)
    assert [type(kernel) for kernel in site.kernels] == [ranges.Sample, ranges.IfOutOfRange]
    for kernel in site.kernels:
        assemble(kernel)
