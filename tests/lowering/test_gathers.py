"""Look-ups by an array of indices, against NumPy's."""

import functools

import numpy as np
import pytest

import numgemm as ng
from numgemm.calls.call import Call
from numgemm.containers.columns import lower_take
from numgemm.lowering.gathers import take
from tests import specs
from tests.backends import Backend
from tests.harness import assert_same_bits, refused, tiers
from tests.lowering.running import pinned_sizes, run, run_from_template
from tests.operands import beside_unmapped_page, place, poisoned, random, scales

CPU = Backend("cpu")


def along(axis):
    def lowering(program, out, source, indices):
        shape, strides = program.shape(source), program.strides[source.place]
        first = program.view(source, (*shape[:axis], 1, *shape[axis + 1 :]), strides)
        take(program, out, first, indices, shape[axis], strides[axis])

    return lowering


def check(backend, source, indices, axis, layout="C"):
    expected = np.take_along_axis(source, indices.astype(np.int64), axis).astype(source.dtype.name)
    out = poisoned(expected.shape, expected.dtype.name, layout)
    assert_same_bits(run(backend, along(axis), out, source, indices), expected)


def indices_below(length, shape, dtype="int64"):
    return random(shape, dtype, length - 1)


@pytest.mark.parametrize(
    ("dtype", "index"),
    tiers([("float32", "int64")], [("uint8", "uint8"), ("float16", "int8"), ("int64", "uint32")]),
)
def test_rows_and_elements(backend, dtype, index):
    for width in (1, 2, 3, 5, 8, 17, 33, 64, 100, 777):
        for layout in ("C", "padded", "F", "reversed") if width in (3, 33) else ("C",):
            table = place(random((50, width), dtype), layout)
            check(backend, table, indices_below(50, (37, 1), index), 0, layout)
            check(backend, table, place(indices_below(50, (9, width), index), "stepped"), 0)
            check(backend, table, indices_below(width, (1, 21), index), 1, layout)
    check(backend, random((3, 4, 5, 6), dtype), indices_below(4, (3, 7, 1, 6), index), 1, "padded")
    check(backend, random((9,), dtype), np.array([3], index), 0)
    check(backend, random((9, 4), dtype), np.zeros((0, 1), index), 0)


@pytest.mark.one_isa
def test_threads_share_the_work(backend):
    check(backend, random((1000,)), indices_below(1000, (300_001,)), 0)
    check(backend, random((100, 1030)), indices_below(100, (700, 1)), 0)


@pytest.mark.one_isa
@pytest.mark.parametrize(("dtype", "missing"), [("float32", np.nan), ("int32", 0)])
def test_indices_out_of_range(backend, dtype, missing):
    for length, width in [(5, 1), (5, 40), (0, 3)]:
        table = beside_unmapped_page(random((length + 1, width), dtype), "end")[1:]
        for bad in (length, -length - 1, 2**40, -(2**63), np.uint64(2**64 - 1)):
            indices, out = np.array([[0], [bad], [0]], np.array(bad).dtype), poisoned((3, width), dtype)
            if backend.device == "cpu":
                with refused(IndexError, bad if length else 0, length):
                    run(backend, along(0), out, table, indices)
            else:
                first, absent = table[0] if length else [missing] * width, [missing] * width
                np.testing.assert_array_equal(
                    run(backend, along(0), out, table, indices), [first, absent, first]
                )
    check(backend, random((5, 2), dtype), np.array([[-5], [4]]), 0)


@pytest.mark.parametrize("count", [20, 2_000_000])
@pytest.mark.parametrize(
    "start", [functools.partial(run, CPU), run_from_template], ids=["planned", "patched"]
)
def test_a_fault_on_any_thread_is_raised(start, count):
    indices = indices_below(1000, (count,))
    indices[-7] = 1000
    with refused(IndexError, 1000):
        start(along(0), poisoned(indices.shape, "float32"), random((1000,)), indices)


def test_the_other_byte_order():
    table = random((50, 40)).astype(">f4")
    for shape in (9, 1), (9, 40):
        check(CPU, table, indices_below(50, shape).astype(">i2"), 0)


def test_no_size_is_pinned():
    arrays = poisoned((370, 40), "float32"), random((50, 40)), indices_below(50, (370, 1))
    assert pinned_sizes(along(0), *arrays) == [1]


@pytest.mark.one_isa
@pytest.mark.parametrize(
    "matrix",
    [
        lambda: random((9, 50)),
        lambda: random((9, 50), "int8"),
        lambda: specs.Quantized(random((9, 50), "int4"), scales(50)),
    ],
)
def test_columns_out_of_range(backend, matrix):
    packed = backend.call(ng.pack, matrix())
    stored, call = packed._values, Call(packed._values.site)
    values = call.redescribe(call.add(stored.data.array), stored.dtype, stored.shape, (0, 0))
    terms, indices = (call.term("scale", packed._scale), None, None), np.array([49, 50, -50, -51], np.int8)
    call.ask(lower_take, (values, stored.layout, terms, None, call.add(call.site.upload(indices))))
    if backend.device == "cpu":
        with refused(IndexError, 50):
            call.run()
    else:
        found = backend.to_host(call.run())
        assert np.isnan(found[1::2]).all()
        assert_same_bits(found[::2], backend.to_host(packed.take([49, 0])))
