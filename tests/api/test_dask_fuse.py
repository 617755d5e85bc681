"""Fused functions give Dask arrays the results that they give in memory."""

import pickle

import numpy as np
import pytest

import numgemm as ng
from tests.api.test_dask import computed, da, never_computed
from tests.harness import refused
from tests.operands import random
from tests.ops.test_fuse import ODD_SHAPES, gated, listed
from tests.oracle import fused as oracle

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WEIGHTS = np.arange(7, dtype=np.float32)
CASES = {
    **ODD_SHAPES,
    "rows": (gated, [(5, 7), (5, 7)], [(3, 5, 7), (7,)], [(7,), ()], [(5, 1), (1, 7)]),
    "a whole row's length": (lambda x, y: x / x.shape[-1] + y * WEIGHTS, [(5, 7), (7,)]),
    "several": (lambda x, y: (x + y, x.argmax(-1), x.max(-1, keepdims=True)), [(5, 7), (5, 7)], [(7,), (7,)]),
}


@pytest.mark.parametrize("case", CASES)
def test_results(case):
    function, *examples = CASES[case]
    fused = ng.fuse(function)
    for x, y in (map(random, shapes) for shapes in examples):
        for other in (da.from_array(y, 3), y):
            results = listed(fused(da.from_array(x, 2), other))
            for expected, lazy in zip(oracle.results(function, x, y), results, strict=True):
                expected.check(computed(lazy))


def test_only_reductions_join_the_chunks_of_a_row_and_results_share_their_work():
    x = da.from_array(random((6, 8)), (2, 4))
    assert ng.fuse(lambda x, a: x * a)(x, 2).chunks == x.chunks
    doubled, total = ng.fuse(lambda x: (x * 2, x.sum(-1)))(x.rechunk((2, 8)), out_dtype=("float16", None))
    assert (doubled.chunks, total.chunks, doubled.dtype) == (((2, 2, 2), (8,)), ((2, 2, 2),), np.float16)
    assert len({*doubled.__dask_graph__()} - {*total.__dask_graph__()}) == 3


def test_workers_get_the_trace_and_not_the_function():
    class Unpicklable:
        shift = 1

        def __reduce__(self):
            raise AssertionError("the function was pickled")

    def function(x, a):
        return x * (a + state.shift)

    state, x = Unpicklable(), np.float32([1, 2, 3])
    lazy = ng.fuse(function)(da.from_array(x, 2), a=1)
    state.shift = 5
    assert computed(pickle.loads(pickle.dumps(lazy))).tolist() == [2, 4, 6]


def test_mistakes_are_found_at_once():
    x = never_computed((6, 6), "int8")
    for error, word, function, other in [
        (ValueError, "broadcast", np.add, never_computed((5,))),
        (ValueError, "axis", lambda x, y: x.sum(2), 1),
        (OverflowError, "int8", np.add, 300),
    ]:
        with refused(error, word):
            ng.fuse(function)(x, other)
    with refused(TypeError, "out"):
        ng.fuse(np.abs)(x, out=np.empty((6, 6), np.int8))
