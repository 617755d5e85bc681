"""softmax and the norms on Dask arrays."""

import pickle

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.api.test_dask import computed, da, never_computed
from tests.harness import refused
from tests.operands import random


@pytest.mark.parametrize("shape", [(7,), (4, 5, 7), (3, 0)])
def test_softmax_over_any_axis(shape):
    x = random(shape)
    for axis in range(-1, len(shape)):
        oracle.softmax(x, axis).check(computed(ng.softmax(da.from_array(x, 2), axis)))


def test_norms_with_any_of_their_arrays_lazy():
    x, weight, bias = arrays = random((4, 5, 7)), random(7), random((5, 1))
    for lazy in ((0,), (1,), (2,), (0, 1, 2)):
        given = [da.from_array(y, 2 + i) if i in lazy else y for i, y in enumerate(arrays)]
        oracle.layer_norm(x, weight, bias, eps=0.5).check(computed(ng.layer_norm(*given, eps=0.5)))
    lazy = pickle.loads(pickle.dumps(ng.rms_norm(da.from_array(x, 2), 3.0, out_dtype="float16")))
    oracle.rms_norm(x, 3.0, out_dtype="float16").check(computed(lazy))


def test_mistakes_are_found_at_once():
    x = never_computed((6, 6))
    for error, word, call in [
        (TypeError, "int8", lambda: ng.softmax(never_computed((6, 6), "int8"))),
        (ValueError, "axis", lambda: ng.softmax(x, 2)),
        (ValueError, "weight", lambda: ng.rms_norm(x, never_computed((5,)))),
        (TypeError, "eps", lambda: ng.layer_norm(x, eps="small")),
        (TypeError, "out", lambda: ng.softmax(x, out=np.empty((6, 6), np.float32))),
    ]:
        with refused(error, word):
            call()
