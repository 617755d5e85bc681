"""What the CPU's attention promises beyond its results: its bits, its memory and its instructions."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.dtypes import BFLOAT16, FLOAT32
from numgemm.cpu import backend as cpu_backend
from numgemm.cpu.kernels.attention.panel import Panel
from numgemm.cpu.kernels.attention.products import TileProduct, WideProduct
from numgemm.cpu.machine import isa
from numgemm.cpu.machine.dots import choose_dot
from numgemm.ops import attention
from tests import backends, fresh
from tests.cpu.assembly import compile_for, hot_loop
from tests.cpu.emulation import emulated
from tests.harness import assert_same_bits, best_of_units, check_attention
from tests.operands import array, attention_operands, beside_unmapped_page, place, poisoned, random

CPU = backends.Backend("cpu")

# Each unit's best set in float32, and the best of all in bfloat16.
CASES = [pytest.param((name, "float32"), marks=marks) for name, marks in best_of_units()]
CASES.append((next(iter(backends.instruction_sets())), "bfloat16"))


@pytest.fixture(params=CASES, ids="-".join)
def dtype(request):
    with backends.forced(request.param[0]):
        yield request.param[1]
    ng.set_num_threads(None)


def implementation(q, k, v):
    problem = attention.gather(None, q, k, v, *[None] * 8).program().work[-1].problem
    return cpu_backend.prepare(problem).implementation.split()[1:]


def check_beside_unmapped_pages(dtype):
    for m, n, d, e in [
        (1, 37, 64, 64),
        (3, 16, 19, 21),
        (1, 1025, 32, 32),
        (17, 33, 32, 16),
        (70, 131, 7, 33),
    ]:
        arrays = [
            *attention_operands(1, 1, m, n, d, e, dtype),
            random((m, n), "bool"),
            poisoned((1, m, e), dtype),
        ]
        for side in ("start", "end"):
            q, k, v, mask, out = (beside_unmapped_page(x, side) for x in arrays)
            check_attention(CPU, q, k, v, out=out)
            check_attention(CPU, q, k, v, mask=mask, causal=True, out=out)


def test_no_byte_beyond_an_array_is_touched(dtype):
    check_beside_unmapped_pages(dtype)


def test_the_same_bits_at_every_thread_count(dtype):
    for sizes in [
        (8, 2, 1, 5000, 64, 64),
        (11, 1, 1, 2100, 32, 32),
        (3, 1, 300, 400, 24, 40),
        (1, 1, 70, 1200, 8, 8),
    ]:
        q, k, v = attention_operands(*sizes, dtype)
        window = abs(np.arange(sizes[3]) - 2 * np.arange(sizes[2])[:, None] - 200) < 150
        for options in ({}, {"causal": True}, {"mask": window}, {"window": (150, 9), "sinks": q[:, 0, 0]}):
            ng.set_num_threads(1)
            serial = ng.attention(q, k, v, **options)
            for count in (2, 3, 16):
                ng.set_num_threads(count)
                assert_same_bits(ng.attention(q, k, v, **options), serial)
            assert_same_bits(ng.attention(*(place(x, "F") for x in (q, k, v)), **options), serial)


@pytest.mark.alone
@pytest.mark.slow
def test_no_size_compiles_after_the_first(dtype):
    ng.attention(*attention_operands(1, 1, 2, 2, 2, 2, dtype))
    builds, routes = fresh.builds(), set()
    for sizes in [(1, 1, 1, 1, 1, 1), (6, 2, 1, 3000, 64, 80), (2, 1, 100, 2000, 33, 1), (1, 1, 20, 9, 1, 5)]:
        ng.attention(*(operands := attention_operands(*sizes, dtype)), causal=True)
        routes.add(implementation(*operands)[2])
    assert (fresh.builds(), routes) == (builds, {"narrow", "wide"})


def test_memory_grows_with_neither_the_scores_nor_the_operands():
    k = random((4_000_000, 4))
    ng.attention(k[:9], k[:9], k[:9])
    ng.set_num_threads(16)
    out = np.empty_like(k[:8000])
    tracemalloc.start()
    with ThreadPoolExecutor(1) as thread:  # which has no scratch yet
        thread.submit(ng.attention, k[:8000], k[:8000], k[:8000], causal=True, out=out).result()
        thread.submit(ng.attention, k[:1], k, k).result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ng.set_num_threads(None)
    assert 0 < peak < k.nbytes / 4


@pytest.mark.slow
def test_amx():
    """On the instructions themselves where the processor has them."""
    with backends.forced("amx") if "amx" in backends.instruction_sets() else emulated("amx"):
        check_beside_unmapped_pages("bfloat16")
        for sizes in [(4, 2, 45, 270, 64, 64), (1, 1, 16, 1100, 80, 48), (1, 1, 13, 5, 0, 3)]:
            q, k, v = attention_operands(*sizes, "bfloat16")
            assert implementation(q, k, v) == ["amx", "attention", "wide", "tdpbf16ps"]
            check_attention(CPU, q, k, v, causal=True, scale=-0.2)
            check_attention(CPU, q, k, v, out_dtype="float32")
            kept = random(sizes[3], "bool")
            k[:, ~kept] = v[:, ~kept] = array(np.nan, "bfloat16")
            check_attention(CPU, q, k, v, mask=kept)


def assembly(kind, name, dtype, *processor):
    chosen = next(x for x in isa.INSTRUCTION_SETS if x.name == name)
    dot = choose_dot(chosen, dtype, dtype, FLOAT32)
    return compile_for(kind(chosen.unit, dot, Panel(chosen.unit, FLOAT32)), *processor)


def test_the_tile_instructions_assemble():
    text = assembly(TileProduct, "amx", BFLOAT16, "x86_64-linux-gnu", "sapphirerapids")
    assert text.count("tdpbf16ps") >= 4 + 2 + 2 + 1


@pytest.mark.parametrize(
    ("name", "triple", "processor", "instruction"),
    [
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", "vfmadd"),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", "fmla"),
    ],
)
def test_the_hot_loop_keeps_its_sums_in_registers(name, triple, processor, instruction):
    lines = hot_loop(assembly(WideProduct, name, FLOAT32, triple, processor), instruction)
    assert sum(instruction in line for line in lines) == 24
    assert not [line for line in lines if "Spill" in line]


def test_tensors_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    q, k, v = map(torch.from_numpy, attention_operands(4, 2, 30, 30, 16, 8, batch=(2,)))
    for scale in (0.1, 0.7):
        theirs = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=True
        )
        torch.testing.assert_close(ng.attention(q, k, v, causal=True, scale=scale), theirs)
