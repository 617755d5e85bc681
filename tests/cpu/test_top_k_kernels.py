"""What is particular to top_k on the CPU."""

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.dtypes import FLOAT32
from numgemm.cpu.kernels.sieve import Sieve
from numgemm.cpu.machine import isa, tuning
from tests import fresh, oracle
from tests.cpu.assembly import compile_for
from tests.operands import beside_unmapped_page, factors, random


@pytest.mark.alone
def test_a_growing_table_and_a_new_k_compile_nothing():
    a, table = random((14, 24)), random((9000, 24))
    ng.top_k(a, table[:3000].T, 2)
    builds = fresh.builds()
    for n, k in [(101, 1), (640, 16), (9000, 3), (9000, 700)]:
        oracle.check_best(oracle.matmul(a, table[:n].T), k, True, *ng.top_k(a, table[:n].T, k))
    assert fresh.builds() == builds


@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_beyond_the_operands_is_read(side):
    for m, n in [(1, 67), (14, 67), (14, 3)]:
        a, b, bias = (beside_unmapped_page(x, side) for x in (*factors(m, n, 9), random(n)))
        oracle.check_best(oracle.matmul(a, b, bias=bias), 3, True, *ng.top_k(a, b, 3, bias=bias))


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    a, b = factors(2, 67, 9)
    for _ in range(2):  # in full, and repeated
        values, columns = ng.top_k(torch.from_numpy(a), torch.from_numpy(b), 3)
        oracle.check_best(oracle.matmul(a, b), 3, True, values.numpy(), columns.numpy())


def test_the_sieve_compiles_for_arm():
    unit = next(x.unit for x in isa.INSTRUCTION_SETS if x.name == "neon")
    assert "fcmgt" in compile_for(Sieve(unit, FLOAT32, True), "aarch64-unknown-linux-gnu", "neoverse-n1")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_ties_keep_their_order_in_lists_of_every_kind(dtype):
    a, b = (random(shape, "int8", 3).astype(dtype) for shape in ((3, 4), (4, 1500)))
    for k in (2, 15, 16, 17, 32, 33, 512, 513, 1024, 1025):
        assert (ng.top_k(a, b, k)[1] == oracle.best_columns(a @ b, k, True)).all()


def test_a_long_list_takes_several_wide_stretches():
    a, b = (random(shape, "int8", 20).astype("float32") for shape in ((14, 9), (9, 17_001)))
    for k in (700, 2100):
        assert (ng.top_k(a, b, k)[1] == oracle.best_columns(a @ b, k, True)).all()


def test_nan_fills_a_list_that_takes_several_stretches():
    a, b = random((5, 4096)), np.full((60, 4096), np.nan, np.float32).T
    with tuning.forced(tuning.current().but(few_strips_block_bytes=2**16)):
        assert (ng.top_k(a, b, 16)[1] == np.arange(16)).all()
