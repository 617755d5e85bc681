"""A call with a new size is patched from a tape. It must equal one that is planned afresh, bit for bit."""

import array
import operator
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm.api import any_size
from numgemm.api.repeats import Repeats
from numgemm.core import cache, sizes
from numgemm.cpu.runtime.tapes import TapeTree
from tests import oracle
from tests.harness import assert_same_bits
from tests.operands import poisoned, random

WEIGHTS = random((96, 40))
centred = ng.fuse(lambda x, y: (x - x.mean(-1, keepdims=True)) * y / x.shape[-1] ** 0.5)


def product(m, n, k):
    a, b = random((m, k)), random((k, n))
    return lambda: ng.matmul(a, b, out=poisoned((m, n), "float32", "padded")), oracle.matmul(a, b)


def exact_product(m, n, k):
    a, b = random((2, m, k), "uint8"), random((n, k), "int8").T
    return lambda: ng.matmul(a, b, a_zero_point=3), oracle.matmul(a, b, a_zero_point=3)


def gram(m, n, k):
    x = random((m, n))
    return lambda: ng.matmul(x.T, x), oracle.matmul(x.T, x)


def quantised_layer(m, n, k, made=[]):  # noqa: B006
    made[:] = made or [ng.pack(ng.quantize(WEIGHTS, "uint4", per="column", group_size=32))]
    a = random((m, 96))
    return lambda: ng.matmul(a, made[0], a_quantize="int8"), None


def binary(m, n, k):
    x, y = random((n, m)).T, random(n)
    return lambda: ng.binary("add", x, y), oracle.binary("add", x, y)


def in_place(m, n, k):
    x = random(m * n + 1)

    def shifted():
        copy = x.copy()
        return ng.binary("add", copy[1:], 1.5, out=copy[:-1])

    return shifted, oracle.binary("add", x[1:], 1.5)


def attention(m, n, k):
    q, keys, values = random((4, m % 9 + 1, 16)), random((2, 9 * n, 16)), random((2, 9 * n, 16))
    return lambda: ng.attention(q, keys, values, causal=True), oracle.attention(q, keys, values, causal=True)


def einsum(m, n, k):
    x, y, z = (random(shape, "int8", 3) for shape in ((m, k), (k, n), n))
    return lambda: ng.einsum("ik,kj,j->i", x, y, z), x.astype(np.int64) @ y @ z


def fused(m, n, k):
    x, y = random((m, n), "float64"), random(n, "float64")
    return lambda: centred(x, y), centred.__wrapped__(x, y)


def softmax(m, n, k):
    x = random((m, n))
    return lambda: ng.softmax(x), oracle.softmax(x)


def top_k(m, n, k):
    a = random((m, 96))
    return lambda: ng.top_k(a, WEIGHTS, 3)[1], None


def forget():
    for forgetter in cache.forgetters:
        forgetter()


@pytest.fixture
def full_paths():
    """Counts the calls that were planned in Python."""
    forget()
    with mock.patch.object(Repeats, "_run_in_full", autospec=True, side_effect=Repeats._run_in_full) as spy:
        yield spy
    ng.set_num_threads(None)


CASES = [
    product,
    binary,
    in_place,
    attention,
    fused,
    softmax,
    exact_product,
    gram,
    quantised_layer,
    einsum,
    top_k,
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_patched_sizes_give_the_bits_of_planned_ones(case, full_paths):
    rng, calls = np.random.default_rng(0), []
    for threads, (m, n, k) in ((1, (20, 40, 9)), (3, (150, 130, 200))):
        ng.set_num_threads(threads)
        for step in range(40):
            moves = rng.integers(0, 12, 3) if step < 36 else rng.integers(-8, 300, 3)
            call, expected = case(*map(int, np.add((m, n, k), moves)))
            calls.append((call, call()))
            if isinstance(expected, np.ndarray):
                np.testing.assert_allclose(calls[-1][1], expected, atol=1e-12)
            elif expected:
                expected.check(calls[-1][1])
    assert full_paths.call_count < (70 if case in (product, gram, einsum) else 50), "few sizes were patched"
    with mock.patch.object(any_size.SizeFamily, "note_miss"):
        forget()
        for call, patched in calls:
            assert_same_bits(call(), patched)


def test_a_patched_call_follows_a_later_change_of_threads(full_paths):
    ng.set_num_threads(2)
    for m in range(300, 330):  # A height of strip is planned until its microkernel has been loaded.
        planned = full_paths.call_count
        call, expected = product(m, 128, 128)
        first = call()
        if full_paths.call_count == planned:
            break
    assert full_paths.call_count == planned
    for threads in (1, 5):
        ng.set_num_threads(threads)
        assert_same_bits(call(), first)
    expected.check(first)


def test_sizes_that_do_not_fit_are_refused_after_many_that_did(full_paths):
    def ones(*shape):
        return np.ones(shape, np.float32)

    for n in range(3, 40):
        ng.binary("add", ones(n, n), ones(n), out=ones(n, n))
        ng.tensordot(ones(5, n), ones(n, 3), 1)
        ng.sum([ones(n), ones(n)])
    out = ones(9, 9)
    for call, message in [
        (lambda: ng.binary("add", ones(9, 9), ones(8), out=out), "do not broadcast"),
        (lambda: ng.binary("add", ones(10, 9), ones(9), out=out), "out has the shape"),
        (lambda: ng.binary("add", out + 1, ones(9), out=np.ndarray((9, 9), "f4", out, 0, (4, 4))), "overlap"),
        (lambda: ng.tensordot(ones(5, 9), ones(1, 3), 1), "disagree"),
        (lambda: ng.sum([ones(9), ones(1)]), "has the shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert (out == 1).all()
    assert ng.binary("add", ones(0, 9), ones(9), out=ones(0, 9)).shape == (0, 9)
    for n in range(3, 9):
        ng.binary("add", np.broadcast_to(ones(), (n, n)), 1.0)
    with pytest.raises(MemoryError):
        ng.binary("add", np.broadcast_to(ones(), (2**23, 2**23)), 1.0)


def test_a_full_table_drops_only_its_oldest_call(full_paths):
    x = random(20)
    with mock.patch.object(Repeats, "_size", 4), mock.patch.object(any_size.SizeFamily, "note_miss"):
        for n in (1, 2, 3, 4, 5, 2, 3, 4, 5):
            ng.binary("add", x[:n], 1.0)
        assert full_paths.call_count == 5
        ng.binary("add", x[:1], 1.0)
        assert full_paths.call_count == 6


BINARY = [
    *(getattr(operator, name) for name in "add sub mul floordiv mod and_ or_ lt le gt ge eq ne".split()),
    *(min, max, sizes.least, sizes.greatest),
    lambda x, y: abs(x) - -y,
    lambda x, y: (x >> 2) + (y << 3),
    lambda x, y: x.bit_length() + (x or y),
    lambda x, y: sizes.size_class(abs(x), 2) + divmod(y, 7)[0],
    lambda x, y: (x < 2.5) + (-1.5 <= y) + (x < 2**70) + (y > -float("inf")),
    lambda x, y: int(x / 4) + y,
]


def test_a_tree_of_tapes_computes_what_python_does():
    rng, patched = np.random.default_rng(0), 0
    for _ in range(150):
        steps = [(BINARY[rng.integers(len(BINARY))], *rng.integers(0, 6 + i, 2)) for i in range(5)]

        def program(inputs, steps=steps):
            values = [*inputs, 0, 3, -(2**40)]
            for function, x, y in steps:
                values.append(function(values[x], values[y]))
            return values

        tree = TapeTree(3)
        for _ in range(30):
            inputs = [int(x) for x in rng.integers(-9, 10, 3) * rng.choice([1, 1, 1, 2**31, 2**59], 3)]
            found = tree.evaluate(array.array("q", inputs).tobytes())
            try:
                expected = array.array("q", program(inputs))
            except (ZeroDivisionError, OverflowError):
                assert found is None
                continue
            if found is None:
                tape = sizes.Tape(inputs)
                tree.add(tape, program(tape.inputs))
                found = tree.evaluate(array.array("q", inputs).tobytes())
            else:
                patched += 1
            assert found == expected.tobytes(), inputs
    assert patched > 1500
