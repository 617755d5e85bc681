"""Every branch that the machine's record can select is right, on any processor."""

import dataclasses

import pytest

import numgemm as ng
from numgemm.cpu.machine import tuning
from numgemm.cpu.machine.tuning import KIB, MIB, NEVER
from tests.backends import Backend
from tests.cpu.emulation import emulated
from tests.cpu.problems import launch_for, passes_for
from tests.harness import assert_same_bits, check_binary, check_matmul
from tests.operands import beside_unmapped_page, factors, place, poisoned, random

CPU = Backend("cpu")
UNKNOWN = tuning.for_processor("generic", 0, 0).but(uses_direct_routes=False)
TYPES = pytest.mark.parametrize("types", [("float32",), ("uint8", "int8")], ids="-".join)


def record_for(a, b, threads=1):
    return passes_for(a, b, threads)[0].record


def guarded(operands, side="end"):
    return [beside_unmapped_page(x, side) for x in operands]


def test_the_record_follows_the_caches_and_then_the_table():
    small, large = (tuning.for_processor("generic", size, 64 * size) for size in (256 * KIB, MIB))
    assert large.pace.block_bytes == 4 * small.pace.block_bytes
    assert large.pace.streamed_bytes == 4 * small.pace.streamed_bytes
    spreading = [
        name for name in tuning.MICROARCHITECTURES if tuning.for_processor(name, 0, 0).order.spread_columns
    ]
    assert spreading == ["znver1", "znver2", "znver3"]


@TYPES
@pytest.mark.parametrize("name", ["generic", "znver3", "znver5"])
def test_few_rows_and_a_b_that_is_not_near(name, types):
    with tuning.forced(tuning.for_processor(name, 0, 0).but(uses_direct_routes=False)):
        for side, m, n, k in [("end", 1, 1043, 1601), ("start", 3, 4096, 411), ("end", 2, 4101, 403)]:
            a, b = guarded(factors(m, n, k, *types), side)
            assert record_for(a, b).spreads_k == (name == "znver3" and n <= 4096)
            check_matmul(CPU, a, b)


@TYPES
@pytest.mark.parametrize("n", [80, 96, 112, 131])
def test_few_rows_and_short_rows_of_b(n, types):
    a, b = random((3, 2, 1003), types[0]), random((3, 1003, n), types[-1])
    with tuning.forced(UNKNOWN.but(near_bytes=0)):
        dense, scattered = (record_for(a, right) for right in (b, place(b, "padded")))
        assert dense.kc > scattered.kc > 8 and dense.rows_ahead
        check_matmul(CPU, *guarded([a, b]))
        check_matmul(CPU, a, place(b, "padded"))


@pytest.mark.parametrize("k", [1, 13, 147, 1101])
def test_rows_of_integers_are_read_past_their_ends_but_not_past_the_array(k):
    a, b = guarded(factors(100, 40, k, "int8", "int8"))
    with emulated("avx_vnni"), tuning.forced(UNKNOWN.but(a_chunk_bytes=0, tiny_dot_products=0)):
        assert record_for(a, b).spare_rows < 100
        check_matmul(CPU, a, b)
    a, b = guarded(factors(100, 64, k, "int8", "uint8"))
    with emulated("amx"):
        check_matmul(CPU, a, b)


def test_tiles_read_no_row_past_a_chunk_of_strips():
    with emulated("amx"):
        for m in (33, 47, 48, 70):
            a, b = guarded(factors(m, 64, 64, "int8", "uint8"))
            assert record_for(a, b).a_in_place and record_for(a, b).a_rows >= m
            check_matmul(CPU, a, b)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("n", "dtype"), [(16, "float32"), (32, "float32"), (8, "float64"), (24, "float64")])
def test_a_stack_of_tiny_matrices_that_overflows_the_caches(streams, n, dtype):
    a, b, size = random((301, 8, 9), dtype), random((301, 9, n), dtype), 301 * 8 * n
    with tuning.forced(UNKNOWN.but(streamed_stack_bytes=0 if streams else NEVER, fetched_stack_bytes=0)):
        assert record_for(a, b).streams == streams and record_for(a, b).fetches
        for start in range(5):  # at every alignment
            check_matmul(CPU, a, b, out=poisoned((size + 4,), dtype)[start:][:size].reshape(301, 8, n))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_elementwise_result_that_is_stored_past_the_caches(dtype):
    x, y = random((3, 9001), dtype), random(9001, dtype)
    with tuning.forced(UNKNOWN.but(streamed_bytes=0)):
        for start in (0, 1, 7, 16):
            check_binary(
                CPU, "add", x, y, out=poisoned((x.size + 16,), dtype)[start:][: x.size].reshape(x.shape)
            )


@pytest.mark.parametrize(
    ("choices", "m", "route"),
    [
        ({"tiny_products": NEVER}, 100, "tiny"),
        ({"tiny_products": 0}, 100, "blocked"),
        ({"tiny_products": 0, "stream_rows": 6}, 5, "stream"),
        ({"tiny_products": 0, "stream_rows": 4}, 5, "blocked"),
    ],
)
def test_routes_meet_where_the_record_says(choices, m, route):
    a, b = factors(m, 31, 29)
    with tuning.forced(UNKNOWN.but(**choices)):
        assert route in launch_for(a, b).implementation
        check_matmul(CPU, a, b)


def test_blocks_are_shallower_for_few_rows_and_for_a_transposed_a():
    a, b = factors(40, 1030, 700)
    with tuning.forced(UNKNOWN.but(few_rows=0)):
        usual = record_for(a, b).kc
    for record, left in [(UNKNOWN, a), (UNKNOWN.but(few_rows=0, transposed_column_bytes=KIB), place(a, "F"))]:
        with tuning.forced(record):
            assert record_for(left, b).kc < usual
            check_matmul(CPU, left, b)


@pytest.fixture
def _usual_threads_afterwards():
    yield
    ng.set_num_threads(None)


@pytest.mark.usefixtures("_usual_threads_afterwards")
@pytest.mark.parametrize("choice", [field.name for field in dataclasses.fields(tuning.Pace)])
def test_no_choice_of_pace_changes_a_bit(choice):
    stack = random((5, 30, 50)), random((5, 50, 70))
    wide, deep, few = factors(151, 300, 700), factors(20, 20, 9001), factors(2, 1030, 700)
    cases = [stack, wide, deep, few, (wide[0], ng.pack(wide[1])), (few[0], place(few[1], "F"))]
    with tuning.forced(UNKNOWN):
        expected = [ng.matmul(a, b) for a, b in cases]
    for value, threads in [(0, 1), (0, 3), (4 * MIB, 1), (4 * MIB, 3)]:
        ng.set_num_threads(threads)
        with tuning.forced(UNKNOWN.but(**{"many_rows": 100, choice: value})):
            for (a, b), result in zip(cases, expected, strict=True):
                assert_same_bits(ng.matmul(a, b, out=poisoned(result.shape, "float32")), result)
