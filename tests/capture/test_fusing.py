"""What tracing a fused function decides: its types, what it refuses, and when it runs."""

import collections
import gc
import itertools
import math
import pickle
import weakref

import numpy as np
import pytest

import numgemm as ng
from numgemm import capture
from numgemm.core.formula import is_private
from tests.api.test_repeated_calls import no_full_path
from tests.harness import assert_same_bits, counted_traces, refused
from tests.operands import poisoned, random
from tests.oracle import dtypes
from tests.oracle.fused import numpy_2

IS_NUMPY_1 = np.__version__.startswith("1.")
EXAMPLES = [
    *(
        np.ones(2, dtypes.dtype(name))
        for name in ("bool", *dtypes.INTEGERS, "float16", "bfloat16", "float32", "float64")
    ),
    True,
    1,
    1.0,
]
UFUNCS = {x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature} - {np.isnat}


def traced(function, *examples):
    return capture.trace(function, examples, {}).trace


def check_types(function, *examples):
    try:
        with numpy_2():
            returned = function(*examples)
    except TypeError:
        return
    if IS_NUMPY_1 and "bfloat16" in str(examples) and not all(isinstance(x, np.ndarray) for x in examples):
        return  # where it differs from NumPy 2 even with weak scalars
    expected = [x.dtype for x in (returned if isinstance(returned, tuple) else [returned])]
    assert [x.dtype for x in traced(function, *examples).results] == expected, (function, examples)


def test_every_ufunc_has_numpys_types():
    for ufunc in UFUNCS - ({np.floor, np.ceil, np.trunc} if IS_NUMPY_1 else set()):
        for examples in itertools.product(EXAMPLES, repeat=ufunc.nin):
            if any(isinstance(x, np.ndarray) for x in examples):
                check_types(ufunc, *examples)
    assert traced(np.floor, np.int8([1])).results[0].dtype == np.int8


def test_other_functions_have_numpys_types():
    for x in EXAMPLES[:-3]:
        for name in ("sum", "mean", "var", "std", "max", "min", "argmax", "argmin"):
            check_types(getattr(np, name), x)
        check_types(lambda x: (x.sum(dtype="int16"), x.mean(dtype="float32")), x)
        if not IS_NUMPY_1:  # whose shortcuts and `where` go by value
            check_types(lambda x: (x**2, x**3, x**0.5, x**2.0), x)
            for y in EXAMPLES:
                check_types(lambda x, y: (np.where(x, x, y), np.clip(x, y, None)), x, y)
                check_types(lambda x, y: np.clip(x, y, y), x, y)


def changes_its_argument(x, a):
    x += 1
    return x


TAKEN = {
    "if": lambda x, a: x if a > 0 else -x,
    "axis=0": lambda x, a: x.sum(axis=0),
    "axis=None": lambda x, a: np.mean(x),
    "axis": lambda x, a: x.sum(-1).max(-1),
    "keepdims": lambda x, a: x - x.mean(-1),
    "cumsum": lambda x, a: np.cumsum(x, -1),
    "norm": lambda x, a: np.linalg.norm(x),
    "complex": lambda x, a: x * 1j,
    "complex64": lambda x, a: x.astype(np.complex64),
    "where": lambda x, a: np.add(x, 1, out=x * 2, where=x > 0),
    "prod": lambda x, a: x.prod(-1),
    "T": lambda x, a: x.T,
    "size": lambda x, a: x / x.size,
    "reduce": lambda x, a: np.add.reduce(x, -1),
    "matmul": lambda x, a: x @ x,
    "indexing": lambda x, a: x[..., :1],
    "iterates": lambda x, a: sum(x),
    "len": lambda x, a: x / len(x),
    "shape[0]": lambda x, a: x / x.shape[0],
    "shape": lambda x, a: x if x.shape == (3, 3) else -x,
    "asarray": lambda x, a: np.asarray(x),
    "float": lambda x, a: x * float(a),
    "initial": lambda x, a: x.max(-1, initial=0),
    "out": lambda x, a: np.exp(x, out=np.empty(x.shape)),
    "in place": changes_its_argument,
    "count": lambda x, a: [x + i for i in range(abs(a))][-1],
}


@pytest.mark.parametrize("case", TAKEN)
def test_ordinary_code_gives_numpys_value(case):
    function, fused = TAKEN[case], ng.fuse(TAKEN[case])
    for size, a in [(3, 2), (4, -3)]:
        x = random((size, size))
        expected, found = function(changed := x.copy(), a), fused(x, a)
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
        assert_same_bits(x, changed)


REFUSED = {
    "if": lambda x, a: x if x[0, 0] > 0 else -x,
    "min": lambda x, a: min(x, a),
    "sort": lambda x, a: np.sort(x),
    "elements": lambda x, a: x[x > 0],
    "count|elements": lambda x, a: [x for _ in range(x.argmax())][-1],
    "masked": lambda x, a: x + np.ma.array([1, 2, 3]),
}


@pytest.mark.parametrize("word", REFUSED)
def test_a_refusal_names_its_cause_and_cannot_be_caught(word):
    def forgiving(x, a):
        try:
            return REFUSED[word](x, a)
        except BaseException:
            return x

    for function in (REFUSED[word], forgiving):
        with refused(TypeError, word, "fused", "line", out=(out := poisoned((3, 3), "float32"))):
            ng.fuse(function)(random((3, 3)), 2, out=out)


def test_bad_calls_write_nothing():
    x, out, pair = random((3, 4)), poisoned((3, 4), "float32"), ng.fuse(lambda x: (x + 1, x - 1))

    def grows(x, y):
        z = x + 1
        z += y
        return z

    for error, word, call in [
        (ValueError, "broadcast", lambda: ng.fuse(np.add)(x, random(5), out=out)),
        (ValueError, "shape", lambda: pair(x, out=(out, random((3, 5))))),
        (ValueError, "overlap", lambda: pair(x, out=(out, out[::-1]))),
        (ValueError, "2 results", lambda: pair(x, out=(out,))),
        (ValueError, "2 results", lambda: pair(x, out_dtype=("int8",))),
        (TypeError, "tuple", lambda: pair(x, out=out)),
        (TypeError, "tuple", lambda: ng.fuse(np.exp)(x, out=(out,))),
        (TypeError, "out_dtype", lambda: ng.fuse(np.exp)(x, out=out, out_dtype="int8")),
        (TypeError, "str", lambda: ng.fuse(np.add)(x, "two", out=out)),
        (TypeError, "y", lambda: pair(x, y=x)),
        (TypeError, "returns", lambda: ng.fuse(lambda x: None)(x, out=out)),
        (TypeError, "returns", lambda: ng.fuse(lambda x: lambda: x)(x)),
        (TypeError, "rename", lambda: ng.fuse(lambda x, out: x)),
        (TypeError, "function", lambda: ng.fuse(3)),
        (TypeError, "in-place", lambda: ng.fuse(grows)(x.astype(np.int8), x, out=out)),
        (ValueError, "in-place", lambda: ng.fuse(grows)(x[:, :1], x, out=out)),
        (OverflowError, "int8", lambda: ng.fuse(lambda n: n + 200)(x.astype(np.int8), out=out)),
    ]:
        with refused(error, word, out=out):
            call()


def test_a_bad_scalar_is_noticed_by_a_repeat_before_any_launch():
    fused = ng.fuse(lambda x, n, k: (x * 2, n**k + 100 // (k - 2) + k))
    x, n = random((2, 3)), np.int8([1, 2, 3])
    outs = poisoned((2, 3), "float32"), poisoned((3,), "int8")
    for good, bad, error in [(3, 2, ZeroDivisionError), (3, -3, ValueError), (3, 130, OverflowError)]:
        assert fused(x, n, good, out=outs)[1].tolist() == [104, 111, -126]
        outs[0][...] = 0
        with refused(error, out=outs):
            fused(x, n, bad, out=outs)


def test_it_is_traced_once_for_each_combination_of_types_and_ranks():
    factor = 2

    @ng.fuse
    def scaled(x, y=None, *, shift=0):
        return x * factor * math.sqrt(4) + shift if y is None else x * y

    x = np.float32([1, 2])
    with counted_traces() as traces:
        assert scaled(x).tolist() == [4, 8]
        factor = 3
        assert (scaled(x[:1]).tolist(), len(traces)) == ([6], 1)
        assert (scaled(x[None]).tolist(), len(traces)) == ([[6, 12]], 2)
        assert [scaled(x, 2)[1], scaled(x, 2**40)[1], len(traces)] == [4, 2**41, 3]
        assert [scaled(x, shift=1.0)[1], scaled(x, shift=2.0)[1], len(traces)] == [13, 14, 4]
    assert [scaled(y=2**40, x=x)[1], scaled(x, shift=2.0, y=None)[1]] == [2**41, 14]


def test_repeats_leave_out_the_full_path():
    fused, x = ng.fuse(lambda x, a, k: (x * (1 - a), x.sum(-1) + k)), np.float32([[1, 2]])
    outs = fused(x, 0.5, k=4)
    fused(x, 0.5, 4, out=outs)
    with no_full_path():
        assert [y.tolist() for y in fused(x + 1, 3.0, k=5)] == [[[-4, -6]], [10]]
        assert fused(x, 2.0, 6, out=outs) is outs
    assert [y.tolist() for y in outs] == [[[-1, -2]], [9]]


def test_results_come_as_the_function_returns_them():
    Pair = collections.namedtuple("Pair", "total doubled")
    fused, x, out = ng.fuse(lambda x: Pair(x.sum(), x * 2)), np.float32([1, 2]), np.float32([0, 0])
    for _ in range(2):
        assert type(fused(x)) is Pair and type(fused(x).total) is np.float32
        total, doubled = fused(x, out=(None, out))
        assert (total, doubled is out, out.tolist()) == (3, True, [2, 4])
    assert not np.shares_memory(ng.fuse(lambda x: x)(x), x)


def test_tests_of_type_see_the_real_types():
    @ng.fuse
    def function(x, a):
        facts = isinstance(x, np.ndarray), isinstance(a, float), np.isscalar(a), not hasattr(a, "shape")
        return x + (all(facts) and x.dtype == np.int8 and np.ndim(x) == len(x.shape) == 1)

    assert function(np.int8([1]), 0.5) == 2


def test_a_value_cannot_outlive_its_trace():
    kept = []
    with refused(TypeError, "state"):
        ng.fuse(lambda x: kept.append(x) or x + kept[0])(np.float32([1]))
    assert not kept


@ng.fuse
def centred(x, by=1):
    return (x - x.mean(-1, keepdims=True)) * by


def test_fused_functions_nest_and_their_kernels_may_go_to_disk():
    def outer(x):
        return centred(x * 2, by=100, out_dtype="int8") // 2

    assert ng.fuse(outer)(np.float32([0, 1, 2])).tolist() == [-64, 0, 63]
    work = ng.fuse(outer)._describe((np.float32([0, 1]),), {}).program().work
    assert work and not any(is_private(x.problem.formula) for x in work)


def test_a_method_closes_over_its_instance_and_lets_it_go():
    class Layer:
        def __init__(self, factor):
            self.factor = factor

        @ng.fuse
        def scale(self, x):
            return x * self.factor * math.sqrt(x.shape[-1])

    layers, x = [Layer(2), Layer(3)], np.float32([1])
    assert [layers[0].scale(x), layers[1].scale(x), Layer(4).scale(x), Layer(5).scale(x)] == [2, 3, 4, 5]
    held = weakref.ref(layers.pop())
    gc.collect()
    assert held() is None


def test_pickling():
    assert pickle.loads(pickle.dumps(centred)) is centred and centred.__name__ == "centred"
    by, x = 3, random((2, 5))
    local = ng.fuse(lambda x: centred(x, by))
    assert_same_bits(pickle.loads(pickle.dumps(local))(x), local(x))


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    fused = ng.fuse(lambda a, x: (x * a, x.argmax(-1)))
    for _ in range(2):
        scaled, places = fused(2, torch.tensor([[1.0, 3.0]], dtype=torch.bfloat16))
        assert (scaled.dtype, scaled.tolist(), places.dtype) == (torch.bfloat16, [[2, 6]], torch.int64)
