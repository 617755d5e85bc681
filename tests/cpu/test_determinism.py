"""Which results keep their bits."""

import itertools

import numpy as np
import pytest

import numgemm as ng
from numgemm.cpu.machine import tuning
from tests import backends, oracle
from tests.harness import assert_same_bits, best_of_units, tiers
from tests.operands import factors, in_groups, place, random
from tests.specs import Packed


@pytest.fixture(params=[pytest.param(name, marks=marks) for name, marks in best_of_units()])
def cpu(request):
    """These promises are about one CPU. This is the best instruction set of each vector unit."""
    with backends.opened(f"cpu:{request.param}") as backend:
        yield backend
    ng.set_num_threads(None)


def test_the_same_bits_at_every_thread_count(cpu):
    for m, n, k in [
        (1, 1, 300_000),
        (1, 2051, 1030),
        (5, 1030, 1030),
        (2051, 2, 1030),
        (20, 20, 9001),
        (397, 283, 421),
    ]:
        a, b = factors(m, n, k)
        for right in (b, place(b, "F"), ng.pack(b)):
            ng.set_num_threads(1)
            serial = ng.matmul(a, right)
            for count in (2, 3, 8):
                ng.set_num_threads(count)
                assert_same_bits(ng.matmul(a, right), serial)


@pytest.fixture
def _routes_of_top_k():
    with tuning.forced(tuning.current().but(uses_direct_routes=False)):
        yield


@pytest.mark.usefixtures("_routes_of_top_k")
def test_top_k_gives_matmuls_bits_at_every_thread_count(cpu):
    """Threads share the columns, the rows, both, and the batch. Each table has every column twice."""
    for a_shape, b_shape in [
        ((1, 70), (70, 9000)),
        ((14, 600), (600, 2000)),
        ((900, 20), (20, 150)),
        ((3, 2, 40), (3, 40, 9000)),
        ((2, 1, 2, 40), (3, 40, 3000)),
    ]:
        a, b = random(a_shape), np.tile(random(b_shape), 2)
        for right in (b, place(b, "transposed"), *([ng.pack(b)] if b.ndim == 2 else [])):
            for k, bias in itertools.product(
                (1, 9, b.shape[-1] // 3), (0.5, np.tile(random(b_shape[-1]), 2))
            ):
                scores = ng.matmul(a, right, bias=bias)
                expected = oracle.best_columns(scores, k)
                for count in (1, 2, 3, 8):
                    ng.set_num_threads(count)
                    values, columns = ng.top_k(a, right, k, bias=bias)
                    assert_same_bits(columns, expected)
                    assert_same_bits(values, np.take_along_axis(scores, expected, -1))


@pytest.mark.parametrize("kind", tiers(["float32", "uint4"], exhaustive=["float64", "bfloat16", "float16"]))
def test_with_a_packed_b_a_row_does_not_depend_on_the_others(cpu, kind):
    for n, k, group_size in [(3, 5, 32), (2, 1100, 64), (131, 67, 32), (83, 2311, 32), (83, 2311, 96)]:
        a, b = random((150, k), "float32" if kind == "uint4" else kind), random((k, n), kind)
        packed = backends.realize(Packed(in_groups(b, group_size) if kind == "uint4" else b))
        whole = ng.matmul(a, packed)
        for rows in (7, slice(1), slice(3, 5), slice(1, 8), slice(20, 53), slice(None, None, -2)):
            assert_same_bits(ng.matmul(a[rows], packed), whole[rows])
        assert_same_bits(ng.matmul(place(a, "F"), packed), whole)
        assert_same_bits(ng.matmul(a, packed, out=place(whole * 0, "F")), whole)
        assert_same_bits(ng.matmul(place(a.reshape(50, 3, k), "padded"), packed).reshape(150, n), whole)
