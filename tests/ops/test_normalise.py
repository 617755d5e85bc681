"""softmax and the norms, and with them every route of a formula over rows."""

import numpy as np
import pytest

import numgemm as ng
from tests import oracle
from tests.harness import assert_same_bits, check, refused, tiers
from tests.operands import LAYOUTS, beside_unmapped_page, place, poisoned, random


def run(backend, name, *arguments, **keywords):
    expected = getattr(oracle, name)(*arguments, **keywords)
    return check(backend, getattr(ng, name), expected, *arguments, **keywords)


def run_all(backend, x, **keywords):
    weight, bias = random((2, x.shape[-1]), x.dtype.name)
    run(backend, "softmax", x, **keywords)
    run(backend, "layer_norm", x, weight, bias, **keywords)
    run(backend, "rms_norm", x, weight, **keywords)


def test_rows_of_every_length(backend):
    for n in (1, 2, 3, 7, 16, 31, 32, 33, 64, 100, 1000, 4096, 4101, 32_000):
        for rows in (1, 5, 70) if n < 5000 else (3,):
            run_all(backend, random((rows, n)) * 3)
    run_all(backend, random(50))
    run_all(backend, random((2, 3, 4, 50))[:, ::2, 1:])
    run_all(backend, random((5003, 3)))


@pytest.mark.parametrize("dtype", tiers([], ["bfloat16", "float64"], ["float16"]))
def test_other_types(backend, dtype):
    for shape in ((9, 77), (77, 3)):
        run_all(backend, random(shape, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    for shape in ((70, 45), (3, 5000), (40, 5)):
        run_all(backend, place(random(shape), layout))
        run_all(backend, random(shape), out=poisoned(shape, "float32", layout))


def test_softmax_over_any_axis(backend):
    for shape in ((5, 70, 33), (2, 300, 3), (40, 2, 1100), (700, 130), (3, 2100)):
        for axis in range(-len(shape), len(shape) - 1):
            run(backend, "softmax", random(shape), axis)


def test_rows_too_long_for_any_cache(backend):
    run_all(backend, random((2, 300_007)) + 1)
    run_all(backend, random(2**21 + 5)[::2])
    run(backend, "softmax", random((9001, 70)), 0)


def test_the_same_bits_at_every_thread_count():
    for shape, axis in [
        ((300_007,), 0),
        ((9001, 70), 0),
        ((999, 300), 1),
        ((70_000, 3), 1),
        ((3, 50, 999), 1),
    ]:
        x, results = random(shape), []
        for count in (1, 2, 7, None):
            ng.set_num_threads(count)
            results.append(ng.softmax(x, axis))
            assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_is_touched_beyond_an_array(side):
    for shape in ((1, 1), (3, 5), (37, 3), (2, 33), (33, 31), (70, 4099)):
        x, out, weight = (beside_unmapped_page(y, side) for y in (*random((2, *shape)), random(shape[-1])))
        oracle.rms_norm(x, weight).check(ng.rms_norm(x, weight, out=out))
        oracle.softmax(x, 0).check(ng.softmax(x, 0, out=out))


def test_in_place_and_overlapping(backend):
    for shape in ((9, 77), (77, 3), (2, 300_007), (40, 4101)):
        x = random(shape)
        run(backend, "softmax", x, out=x)
        run(backend, "softmax", x, 0, out=x)
        x = random(shape)
        run(backend, "layer_norm", x, x[0], x[1], out=x)
        run(backend, "rms_norm", x[:, 1:], x[0, 1:].copy(), out=x[:, :-1])


def test_special_values(backend):
    for shape in ((6, 70), (70, 6)):
        x = random(shape) * 1000
        x[0], x[1, 1:], x[2, -1], x[3, 0] = -np.inf, -np.inf, np.nan, np.inf
        result = run(backend, "softmax", x)
        assert not result[0].any() and result[1, 0] == 1 and np.isnan(result[2:4]).all()
    run_all(backend, np.zeros((3, 70), np.float32))
    x = random((5, 70))
    x[1, 3] = np.nan
    run_all(backend, x)


def test_layer_norm_with_a_mean_far_from_the_spread(backend):
    for shape in ((9, 768), (200, 5), (2, 300_007)):
        run(backend, "layer_norm", random(shape) + 10_000, *random((2, shape[-1])))


@pytest.mark.one_isa
def test_options(backend):
    x = random((9, 77))
    run(backend, "layer_norm", x, eps=0.5)
    run(backend, "layer_norm", x, None, 2.0, eps=1, out_dtype="float64")
    run(backend, "rms_norm", x * 20, random((9, 1)) * 50, out_dtype="int8")
    for shape in ((0, 5), (5, 0)):
        assert backend.call(ng.softmax, random(shape)).shape == shape


def test_refusals():
    x, out = random((3, 4)), poisoned((3, 4), "float32")
    ng.softmax(x, 1, out=out)
    for error, mentions, call in [
        (TypeError, ["x", "int32"], lambda: ng.softmax(x.astype(np.int32), out=out)),
        (ValueError, ["axis", 2], lambda: ng.softmax(x, 2, out=out)),
        (TypeError, ["axis"], lambda: ng.softmax(x, 1.0, out=out)),
        (TypeError, ["axis", "None"], lambda: ng.softmax(x, None, out=out)),
        (ValueError, ["axis"], lambda: ng.rms_norm(np.float32(1))),
        (ValueError, ["weight", "(3,)"], lambda: ng.rms_norm(x, random(3), out=out)),
        (ValueError, ["bias"], lambda: ng.layer_norm(x, None, random((2, 3, 4)), out=out)),
        (TypeError, ["eps"], lambda: ng.layer_norm(x, eps="small", out=out)),
        (ValueError, ["out"], lambda: ng.softmax(x.T, out=out)),
    ]:
        with refused(error, *mentions, out=out):
            call()
