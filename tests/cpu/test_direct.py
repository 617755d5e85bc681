"""The routes that read floats where they lie."""

import itertools
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.cpu.machine import tuning
from numgemm.cpu.planning import direct
from numgemm.cpu.planning.routes import DIRECT_CHOICES
from tests import fresh
from tests.cpu.problems import launch_for
from tests.harness import assert_same_bits, check_matmul, tiers
from tests.operands import LAYOUTS, beside_unmapped_page, factors, place, poisoned, random


@pytest.fixture(params=DIRECT_CHOICES, ids=["across", "down", "along"])
def _each_way(request):
    with mock.patch.object(direct, "choose", lambda *_: request.param), tuning.forced(tuning.current().but()):
        yield
    ng.set_num_threads(None)


EACH_WAY = pytest.mark.usefixtures("_each_way")


@EACH_WAY
@pytest.mark.parametrize(
    ("a_type", "b_type"),
    tiers(every_unit=[("float32", "float32")], exhaustive=[("float64", "float64"), ("int32", "float64")]),
)
def test_edges_and_blocks_of_k(backend, a_type, b_type):
    for m, n, k in [(1, 1, 531), (2, 3, 1), (7, 17, 45), (13, 71, 2309)]:
        a, b = factors(m, n, k, a_type, b_type)
        check_matmul(backend, a, b, out=poisoned((m, n), b_type))
        check_matmul(backend, place(a, "F"), place(b, "F"), bias=random(n, b_type))


@EACH_WAY
@pytest.mark.one_isa
def test_any_layout_of_a_batch(backend):
    a, b = random((41, 7, 9)), random((41, 9, 7))
    for layout in LAYOUTS:
        check_matmul(backend, place(a, layout), b, out=poisoned((41, 7, 7), "float32", layout))
        check_matmul(backend, a, place(b, layout), bias=random((41, 1, 7)))
        check_matmul(backend, place(a[0], layout), place(b, layout))
        check_matmul(backend, place(a, "padded")[::2], place(b[0], layout))
    for m, n, k in [(1201, 7, 13), (7, 4999, 13), (307, 307, 301)]:  # several blocks of each axis
        a, b = factors(m, n, k)
        check_matmul(backend, a, place(b, "stepped"), out=poisoned((m, n), "float32", "F"))


@EACH_WAY
@pytest.mark.parametrize("side", ["start", "end"])
def test_the_last_vectors_stay_inside_the_arrays(side):
    for (m, n, k), order in itertools.product([(7, 17, 45), (1, 1, 531), (2, 3, 1)], (1, -1)):
        a, b, out = (
            beside_unmapped_page(random(shape[::order], "int8").astype("f4"), side).transpose((0, 1)[::order])
            for shape in ((m, k), (k, n), (m, n))
        )
        np.testing.assert_array_equal(ng.matmul(a, b, out=out), a.astype("f8") @ b)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("dtype", tiers(["float32"], slow=["float64"]))
def test_every_width_of_a_last_patch(dtype, side):
    with (
        mock.patch.object(direct, "choose", lambda *_: DIRECT_CHOICES[0]),
        tuning.forced(tuning.current().but()),
    ):
        for n in range(1, 34):
            a, b = (random(shape, "int8").astype(dtype) for shape in ((2, 301), (301, n)))
            out = beside_unmapped_page(poisoned((2, n), dtype), side)
            np.testing.assert_array_equal(ng.matmul(a, beside_unmapped_page(b, side), out=out), a @ b)


@EACH_WAY
def test_the_same_bits_at_every_thread_count():
    for m, n, k in [(1, 1, 300_000), (7, 7, 40_001), (1201, 7, 45), (7, 2311, 45), (1, 2311, 145)]:
        a, b = factors(m, n, k)
        ng.set_num_threads(1)
        serial = ng.matmul(a, b)
        np.testing.assert_allclose(serial, a.astype("f8") @ b, atol=1e-2)
        for count in (2, 3, 8):
            ng.set_num_threads(count)
            assert_same_bits(ng.matmul(a, b, out=poisoned((m, n), "float32", "C")), serial)


@EACH_WAY
@pytest.mark.one_isa
def test_a_symmetric_result_is_mirrored(backend):
    for k in (45, 9001):
        x = random((k, 103))
        assert launch_for(x.T, x).implementation.endswith("symmetric")
        check_matmul(backend, x.T, x)
        assert_same_bits(result := ng.matmul(x.T, x), result.T)


@pytest.mark.exhaustive
@pytest.mark.alone
def test_a_plan_has_compiled_every_patch():
    plan = ng.MatmulPlan(*[ng.TensorDesc((ng.RUNTIME, ng.RUNTIME), "float32")] * 3)
    builds, lengths = fresh.builds(), (1, 3, 5, 12, 40, 131)
    for m, n, k, a_order, b_order in itertools.product(lengths, lengths, (1, 9, 70, 11000), "CF", "CF"):
        assert (plan(np.ones((m, k), "f4", a_order), np.ones((k, n), "f4", b_order)) == k).all()
        assert fresh.builds() == builds, (m, n, k, a_order, b_order)
