"""The matrix kernel against the oracle, on each generation that this GPU can stand in for."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from tests.gpu import matrix_checks as checks
from tests.gpu.cuda.generations import held_to
from tests.gpu.devices import opened
from tests.harness import check_matmul
from tests.operands import factors, full, place, random
from tests.oracle.dtypes import FLOAT8S

LARGE, SMALL, THIN = range(3)
SIZES = {"large": LARGE, "small": SMALL, "thin": THIN}


@pytest.fixture
def cuda(request, capability):
    backend = opened(request, "cuda")
    with held_to(tuple(map(int, capability.split(".")))):
        yield backend


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("capability", "a_type", "b_type"),
    [
        ("7.5", "float16", "float16"),
        ("7.5", "uint8", "int8"),
        ("8.0", "bfloat16", "bfloat16"),
        ("8.0", "uint8", "int8"),
        ("8.0", "float64", "float64"),
        ("8.9", *FLOAT8S),
        ("9.0", "float64", "float64"),
    ],
)
def test_orders_and_edges(cuda, size, a_type, b_type):
    checks.check_orders_and_edges(cuda, SIZES[size], a_type, b_type)


@pytest.mark.parametrize("capability", ["7.5", "8.9"])
def test_each_pair_of_8_bit_types(cuda, capability):
    kinds = [("int8", "uint8"), *[FLOAT8S] * (capability == "8.9")]
    for _ in checks.steered(SMALL, [(1, False)]):
        for a_type, b_type in itertools.chain(*(itertools.product(x, x) for x in kinds)):
            check_matmul(cuda, checks.values((150, 400), a_type), checks.values((400, 272), b_type))


@pytest.mark.parametrize("capability", ["8.9"])
def test_small_fp8_terms_outlast_a_large_one(cuda):
    a, b = full((64, 4096), 1, FLOAT8S[0]), full((4096, 64), 1, FLOAT8S[0])
    a[:, :128], b[:128] = 256, 256
    for _ in checks.steered(SMALL, [(1, False)]):
        check_matmul(cuda, a, b)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("capability", "dtype"), [("7.5", "float16"), ("8.9", "float16"), ("9.0", "float64")]
)
def test_strides_and_batches(cuda, size, dtype):
    checks.check_strides_and_batches(cuda, SIZES[size], dtype)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("capability", "dtype"), [("7.5", "float16"), ("8.0", "bfloat16")])
def test_fused_layers(cuda, size, dtype):
    checks.check_fused_layers(cuda, SIZES[size], dtype)


@pytest.mark.parametrize(("capability", "dtype"), [("8.0", "bfloat16"), ("8.0", "int8"), ("9.0", "float64")])
def test_the_routes_that_are_chosen(cuda, dtype):
    for m, n, k in [(1168, 1040, 1031), (12, 2064, 2048), (70, 80, 20_000)]:
        a, b = factors(m, n, k, dtype)
        check_matmul(cuda, a, b)
        # The same strides from an address that is not aligned.
        check_matmul(cuda, random(m * k + 1, dtype)[1:].reshape(m, k), place(b, "transposed"))


@pytest.mark.parametrize("capability", ["9.0"])
def test_complex_products(cuda):
    a, b = (random((*shape, 2), "float64").view("complex128")[..., 0] for shape in [(300, 201), (201, 260)])
    for _ in checks.steered(LARGE):
        for x, y in itertools.product((a, np.asfortranarray(a)), (b, np.asfortranarray(b), b.real)):
            np.testing.assert_allclose(cuda.call(ng.matmul, x, y), a @ y, rtol=0, atol=1e-11)
