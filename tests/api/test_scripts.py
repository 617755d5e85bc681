"""A program's temporaries share one arena, and its launches one entry."""

import itertools
import tracemalloc

import numpy as np

import numgemm as ng
from numgemm.core import arena
from tests.operands import random


def test_blocks_that_live_together_never_overlap():
    rng = np.random.default_rng(0)
    for _ in range(200):
        spans = np.sort(rng.integers(0, 12, (10, 2))).tolist()
        blocks = [arena.Lifetime(int(rng.integers(0, 2000)), *span) for span in spans]
        offsets, size = arena.place(blocks)
        assert all(
            at % arena.ALIGNMENT == 0 and at + x.size <= size for at, x in zip(offsets, blocks, strict=True)
        )
        for (i, x), (j, y) in itertools.combinations(zip(offsets, blocks, strict=True), 2):
            assert x.last < y.first or y.last < x.first or i + x.size <= j or j + y.size <= i


def test_a_chain_needs_room_for_two_links():
    assert arena.place([arena.Lifetime(1024, step, step + 1) for step in range(50)])[1] == 2048


def test_a_program_of_many_launches_with_changing_numbers(backend):
    arrays, scales = [random((3, 5), "float64", 9).round() for _ in range(200)], np.arange(200.0)
    for factors in (scales, -scales):
        result = backend.call(ng.sum, arrays, factors.tolist())
        assert np.array_equal(result, np.tensordot(factors, arrays, 1))


def test_a_large_arena_is_not_kept():
    x = np.zeros(2**23 + 1, np.float32)
    ng.binary("add", x[1:99], 1.0, out=x[:98])
    tracemalloc.start()
    ng.binary("add", x[1:], 1.0, out=x[:-1])
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < x.nbytes / 4 < x.nbytes < peak
