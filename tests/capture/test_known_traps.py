"""Small functions that a careless tracer gets silently wrong, or never finishes."""

import copy
import pickle
import statistics
import sys

import numpy as np
import pytest

import numgemm as ng
from numgemm.core import cache
from tests.harness import assert_same_bits, refused
from tests.operands import random
from tests.oracle import dtypes

TEMPERATURE = 300


def test_a_global_is_read_at_each_call(monkeypatch):
    fused, e = ng.fuse(lambda e: e / TEMPERATURE), np.float32([600])
    assert fused(e) == fused(e) == 2
    monkeypatch.setattr(sys.modules[__name__], "TEMPERATURE", 1)
    assert fused(e) == 600


def test_an_attribute_is_read_at_each_call():
    class Spring:
        k = 2.0

        @ng.fuse
        def force(self, x):
            return x / self.k

    spring, x = Spring(), np.float32([8])
    assert spring.force(x) == spring.force(x) == 4
    spring.k = 4.0
    assert spring.force(x) == 2


def test_random_numbers_are_refused():
    rng = np.random.default_rng(0)
    with refused(TypeError, "random", "line"):
        ng.fuse(lambda x: x + rng.normal())(np.float32([1]))


def matches_true(x, a, y):
    match a:
        case True:
            return x + 2
    return x + 3


BRANCHES = {
    "is True": lambda x, a, y: x + (2 if a is True else 3),
    "case True": matches_true,
    "type is float": lambda x, a, y: x + (2 if type(a) is float else 3),
    "has a length": lambda x, a, y: x + (2 if hasattr(a, "__len__") else 3),
    "is the other": lambda x, a, y: x + (2 if x is y else 3),
}


@pytest.mark.parametrize("case", BRANCHES)
def test_it_takes_the_functions_own_branch(case):
    function, fused, x = BRANCHES[case], ng.fuse(BRANCHES[case]), np.float32([1, 2])
    for _ in range(2):
        for a in (True, False, 1, 1.0, np.float32(1), np.True_, x.copy(), [1.0], "one"):
            if not (isinstance(a, np.ndarray) and case == "case True"):
                for y in (x, x.copy(), x[:]):
                    assert_same_bits(fused(x, a, y), function(x, a, y))


def test_narrow_floats_are_compared_and_stepped_in_their_own_type():
    x = np.float16([0.1])
    equal, following, gap = ng.fuse(lambda x: (x == 0.1, np.nextafter(x, x + 1), np.spacing(x)))(x)
    assert equal.tolist() == [True]
    assert_same_bits(following, np.float16([0.10004]))
    assert_same_bits(gap, np.spacing(x))


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_has_numpys_neighbours(backend, dtype):
    def function(x, y):
        return np.nextafter(x, y), np.spacing(x)

    x, fused = np.arange(2**16, dtype="uint16").view(dtypes.dtype(dtype)), ng.fuse(function)
    for y in (x[::-1].copy(), -x, np.roll(x, 1), np.roll(x, -1), np.zeros_like(x)):
        with np.errstate(all="ignore"):
            for found, expected in zip(backend.call(fused, x, y), function(x, y), strict=True):
                np.testing.assert_array_equal(found.astype(float), expected.astype(float))
                has_sign = ~np.isnan(expected) & (x != y)  # NumPy's releases differ between 0 and -0.
                assert_same_bits(found[has_sign], expected[has_sign])


def test_closures_share_one_kernel():
    def scaled(x, c):
        return ng.fuse(lambda x: x * c)(x)

    x = np.float32([1, 2])
    scaled(x, 0.25)
    builds = cache.builds
    for c in np.linspace(-3, 3, 31).tolist():
        assert_same_bits(scaled(x, c), x * np.float32(c))
    assert cache.builds == builds


def test_nans_of_both_signs_stay_apart():
    fused = ng.fuse(lambda x: np.copysign(x, np.nan) + np.copysign(x, -np.nan))
    assert fused(np.float32([1])) == 0


def largest_formula(function, *arguments):
    work = ng.fuse(function)._describe(arguments, {}).program().work
    return max(len(x.problem.formula) for x in work), len({x.problem.formula for x in work})


def chained(x, count):
    for _ in range(count):
        x = x - x.mean(-1, keepdims=True) * 0.5
    return x


def test_kernels_do_not_grow_with_the_function():
    x = random((3, 9))
    few, many = (largest_formula(chained, x, count) for count in (50, 200))
    assert many[0] <= few[0] and many[1] <= few[1] + 2
    few, many = (largest_formula(lambda *xs: sum(xs), *random((count, 9))) for count in (100, 400))
    assert many[0] <= few[0] and many[1] <= few[1] + 2


@pytest.mark.slow
def test_50_chained_reductions_and_400_arguments():
    x, rows = random((3, 9)), random((400, 9), "int32", 1000)
    np.testing.assert_allclose(ng.fuse(chained)(x, 50), chained(x, 50), atol=1e-5)
    assert_same_bits(ng.fuse(lambda *xs: sum(xs))(*rows), rows.sum(0, dtype="int32"))


def distance(x, kind="l1"):
    return np.sqrt((x * x).sum()) if kind == "l2" else abs(x).sum()


ORDINARY = {
    "columns": (lambda x: (x - x.mean(axis=0)) / x.std(axis=0), [(5, 3)], {}),
    "all of a broadcast": (lambda column, row: np.exp(column * row).sum(), [(5, 1), (3,)], {}),
    "a stencil": (lambda u: u[2:] - 2 * u[1:-1] + u[:-2], [(9,)], {}),
    "complex numbers": (lambda x, y: abs(x + 1j * y) ** 2, [(9,), (9,)], {}),
    "a string": (distance, [(9,)], {"kind": "l2"}),
}


@pytest.mark.one_isa
@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_code_is_taken(backend, case):
    function, shapes, keywords = ORDINARY[case]
    arrays = [*map(random, shapes)]
    found = backend.to_host(backend.call(ng.fuse(function), *arrays, **keywords))
    np.testing.assert_allclose(found, function(*arrays, **keywords), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("text", [str, "{}".format, "%s".__mod__])
def test_a_numpy_scalar_names_a_key(text):
    scales = {"0": 2.0, "1": 3.0}
    looked_up = ng.fuse(lambda x, i: x * scales.get(text(i), -1.0))
    assert [looked_up(np.ones(1), i)[0] for i in np.arange(3)] == [2, 3, -1]
    assert ng.fuse(lambda x: sum(x * scales[text(i)] for i in np.arange(2)))(np.ones(1)) == 5


def test_a_printed_numpy_scalar_needs_no_new_trace(capsys):
    fused = ng.fuse(lambda x, rate: print(rate) or x * rate)
    assert [fused(np.ones(1), rate)[0] for rate in np.arange(2.0, 4.0)] == [2, 3]
    assert len(capsys.readouterr().out.splitlines()) == 1


def test_text_of_elements_is_no_result():
    with refused(TypeError, "text", "line"):
        ng.fuse(lambda x: (x * 2, f"first: {x[0]}"))(np.ones(2))


class Length:
    def __init__(self):
        self.metres = 2.0
        self.fused = ng.fuse(self.scale)

    def __float__(self):
        return self.metres

    def scale(self, x):
        return x * self.metres


LINE, LENGTH = np.poly1d([1.0, 2.0]), Length()


@pytest.mark.parametrize(
    "function",
    [lambda x: x.unsqueeze(0), lambda x: x.size(0), lambda x: LINE(x), lambda x: x * float(LENGTH)],
)
def test_what_python_itself_rejects_of_a_symbol_is_refused_at_its_line(function):
    with refused(TypeError, f"line {function.__code__.co_firstlineno} of"):
        ng.fuse(function)(np.ones(2))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_still_reads_its_globals(duplicate, monkeypatch):
    fused = duplicate(ng.fuse(lambda e: e / TEMPERATURE))
    monkeypatch.setattr(sys.modules[__name__], "TEMPERATURE", 1)
    assert fused(np.float32([600])) == 600


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_object_has_its_own_fused_method(duplicate):
    other = duplicate(first := Length())
    other.metres = 5.0
    assert (first.fused(np.ones(1)), other.fused(np.ones(1))) == (2, 5)


def matched(x, factors):
    match factors:
        case (scale, shift):
            return x * scale + shift
        case [*others]:
            return x * len(others)
    return x


@pytest.mark.parametrize(
    "function",
    [
        matched,
        lambda x, y: x + hasattr(y, "shape") + 2 * hasattr(y, "__len__") + getattr(y, "ndim", 4),
        lambda x, y: x + np.iterable(y),
        lambda x, y: x + len(str(y)),
    ],
)
def test_a_list_or_a_scalar_takes_its_own_branch(function):
    fused, x = ng.fuse(function), np.ones(1)
    for y in [(2.0, 3.0), (4.0, 15.0), [1, 2, 3], 2, np.float32(2), np.complex64(2)]:
        assert fused(x, y) == function(x, y), y


def test_a_sum_of_lists_is_an_array_in_a_reduction():
    assert ng.fuse(lambda x, y: x * np.mean(y + y))(np.ones(1), [1.0, 3.0]) == 4


@pytest.mark.parametrize("function", [np.tile, np.repeat, np.rot90])
def test_a_numpy_integer_is_a_count(function):
    fused, x = ng.fuse(lambda x, count: function(x, count)), np.arange(6.0).reshape(2, 3)
    for count in np.arange(1, 4):
        assert_same_bits(fused(x, count), function(x, count))


def test_statistics_of_a_list_are_worked_out_at_each_call():
    readings = [1.0, 3.0]
    fused = ng.fuse(lambda x: x * statistics.mean(readings))
    assert fused(np.ones(1)) == 2
    readings[0] = 7.0
    assert fused(np.ones(1)) == 5


def test_methods_that_a_closed_over_tensor_defines_otherwise():
    w = pytest.importorskip("torch").tensor([[1.0, 2.0], [3.0, 5.0]])
    x = np.ones((2, 2), np.float32)
    for name, function in {
        "std": lambda x: x / w.std(),
        "var": lambda x: x / (w + 1).var(0),
        "max": lambda x: x * w.max(0)[0],
        "transpose": lambda x: x * w.transpose(0, 1),
        "repeat": lambda x: x * w[0].repeat(2)[:2],
    }.items():
        with refused(TypeError, f"np.{name}", "line"):
            ng.fuse(function)(x)
    agreed = ng.fuse(lambda x: x * w.max() + np.var(w) + w.transpose(1, 0) + (x * w).max(0))
    np.testing.assert_allclose(agreed(x), 5 + w.numpy().var() + w.numpy().T + [3, 5], rtol=1e-6)
    # An argument has NumPy's methods, even if it has no axes.
    assert ng.fuse(lambda scale: (scale * x).max(0))(w[1, 1]).tolist() == [5, 5]
