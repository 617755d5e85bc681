"""`sum` of several arrays."""

import tracemalloc

import numpy as np
import pytest

import numgemm as ng
from tests.harness import check_sum, tiers
from tests.operands import LAYOUTS, array, full, place, random, scales


@pytest.mark.parametrize("count", tiers([3], [1, 17, 47], [2, 8, 16, 32]))
def test_any_number_of_arrays(backend, count):
    for shape in [(), (0, 3), (37, 45), (50_001,)]:
        arrays = [place(random(shape), LAYOUTS[i % 7 * (len(shape) == 2)]) for i in range(count)]
        check_sum(backend, arrays, scales=scales(count).tolist())


@pytest.mark.one_isa
def test_thousands_of_images(backend):
    images = random((30, 28, 28), "uint8")
    total = backend.call(ng.sum, list(images) * 500, out_dtype="int64")
    np.testing.assert_array_equal(total, 500 * images.sum(axis=0))


def test_partial_sums_are_let_go():
    x = random(2**18)
    ng.sum([x] * 31)  # compiles
    tracemalloc.start()
    try:
        ng.sum([x] * 301)
        assert tracemalloc.get_traced_memory()[1] < 5 * x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.one_isa
def test_many_arrays_into_one_of_them(backend):
    arrays = [random(100) for _ in range(17)]
    check_sum(backend, arrays, scales=scales(17).tolist(), out=arrays[16])
    check_sum(backend, arrays, scales=scales(17).tolist(), out=arrays[0])


@pytest.mark.one_isa
@pytest.mark.parametrize(
    "types",
    [
        ("int8", "uint8", "bool"),
        ("bfloat16", "float16", "int8"),
        ("float32", "int32"),
        ("int64",) * 3,
        ("uint8",) * 17,
    ],
    ids=lambda types: "-".join(types[:3]),
)
def test_mixed_types(backend, types):
    check_sum(backend, [random(100, dtype, limit=None if len(types) < 9 else 25) for dtype in types])


@pytest.mark.one_isa
def test_the_result_is_converted_once(backend):
    assert backend.call(ng.sum, [array([x], "int8") for x in (100, 100, -100)]) == 100
    assert backend.call(ng.sum, [array([x], "bfloat16") for x in (256, 1, 1)]) == 258
    assert backend.call(ng.sum, [full(1, 1, "uint8")] * 3, [0.4] * 3, out_dtype="uint8") == 1


@pytest.mark.one_isa
def test_arrays_are_added_in_order(backend):
    assert (backend.call(ng.sum, [full(70, x, "float32") for x in (1e8, 1, -1e8, 1)]) == 1).all()


@pytest.mark.one_isa
def test_scales_as_an_array(backend):
    check_sum(backend, (random(100), random(100)), scales=np.float32([0.5, 9, -2])[::2])
