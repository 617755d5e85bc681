"""Some rules depend on who made the processor and on its caches. Each must be right on any processor."""

import pytest

from numgemm.cpu.machine import tuning
from tests.backends import Backend
from tests.cpu.problems import passes_for
from tests.harness import check_matmul
from tests.operands import beside_unmapped_page, factors, poisoned, random

CPU = Backend("cpu")


@pytest.fixture(params=[True, False], ids=["amd", "other"])
def is_amd(request):
    """With a third-level cache that a small stack overflows."""
    record = tuning.for_processor("znver3" if request.param else "generic", 2**19, 2**16)
    with tuning.forced(record.but(streamed_stack_bytes=2**16) if request.param else record):
        yield request.param


@pytest.mark.parametrize("types", [("float32",), ("uint8", "int8")], ids="-".join)
@pytest.mark.parametrize("side", ["start", "end"])
def test_few_rows_and_a_b_that_is_not_near(is_amd, types, side):
    for m, n, k in [(1, 531, 3001), (3, 4096, 411), (2, 4101, 403)]:
        a, b = (beside_unmapped_page(x, side) for x in factors(m, n, k, *types))
        assert passes_for(a, b, 1)[0].record.spreads_k == (is_amd and n <= 4096)
        check_matmul(CPU, a, b)
    check_matmul(CPU, random((9, 1, 1003), types[0]), random((9, 1003, 200), types[-1]))


@pytest.mark.parametrize(("n", "dtype"), [(16, "float32"), (32, "float32"), (8, "float64"), (24, "float64")])
def test_a_stack_of_tiny_matrices_that_overflows_the_caches(is_amd, n, dtype):
    a, b = random((301, 8, 9), dtype), random((301, 9, n), dtype)
    assert passes_for(a, b, 1)[0].record.streams == is_amd
    size = 301 * 8 * n
    for start in range(5):  # at every alignment
        check_matmul(CPU, a, b, out=poisoned((size + 4,), dtype)[start:][:size].reshape(301, 8, n))
