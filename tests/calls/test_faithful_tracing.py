"""A function as a post-op gives the value that Python gives, or is refused."""

import contextlib
import decimal
import enum
import functools
import itertools
import math
import numbers
import random

import numba
import numpy as np
import pytest

import numgemm as ng
from tests.codegen.test_activations import activate
from tests.harness import refused

pytestmark = pytest.mark.one_isa

POINTS = [-800, -3, -2.5, -1, -0.5, 0, 0.25, 1, 2, 3.5, 100, 200, 800, 1100, math.inf, -math.inf, math.nan]


def assert_faithful(backend, function, points=POINTS, dtype="float64"):
    x = np.array(points, dtype)
    with np.errstate(all="ignore"):
        true = np.array([float(function(v)) for v in x.tolist()]).astype(dtype)
    np.testing.assert_allclose(activate(backend, x, function), true, 50 * np.finfo(dtype).eps)


def bare_except(v):
    try:
        return 1.0 if v > 0 else 2.0
    except:  # noqa: E722
        return 3.0


def except_base_exception(v):
    try:
        return 1.0 if v > 0 else 2.0
    except BaseException:
        return 3.0


def return_in_finally(v):
    result = 3.0
    try:
        result = 1.0 if v > 0 else 2.0
    finally:
        return result  # noqa: B012


def suppressed(v):
    with contextlib.suppress(BaseException):
        return 1.0 if v > 0 else 2.0
    return 3.0


def matches_class(v):
    match v:
        case int():
            return 3.0
        case float(x):
            return 1.0 if x > 0 else 2.0
    return 4.0


def matches_true(v):
    match v > 0:
        case True:
            return 1.0
    return 2.0


def is_true(flag):
    return flag is True


def by_keyword(v, *, kind=float, test=math.isnan):
    return 1.0 if type(v) is kind and not test(v) and v > 0 else 2.0


def unrelated_handler(v):
    try:
        return {}["missing"]
    except KeyError:
        return 1.0 if v > 0 else 2.0


def lacks_a_shape(v):
    try:
        return len(v.shape)
    except AttributeError:
        return 1.0 if v > 0 else 2.0


def prints(v):
    print("at", v)
    return 1.0 if v > 0 else 2.0


class Callable:
    def __call__(self, v):
        return 1.0 if type(v) is float and not math.isnan(v) and v > 0 else 2.0

    def exact_type(self, v):
        return v if type(v) is float else -v


class Mode(enum.Enum):
    ON = 1


def step_if(test):
    return lambda v: (1.0 if v > 0 else 2.0) if test(v) else 3.0


TRUE_OF_A_FLOAT = {
    "isscalar": np.isscalar,
    "type is": lambda v: type(v) is float and type(v * 2) is type(math.pi),
    "type in": lambda v: type(v) in (int, float) and type(v) in np.ScalarType,
    "type's name": lambda v: type(v).__name__ == "float",
    "class": lambda v: v.__class__ is float,
    "isinstance": lambda v: isinstance(v, float) and not isinstance(v, int | np.floating | np.ndarray),
    "abstract": lambda v: isinstance(v, numbers.Real) and not isinstance(v, numbers.Integral),
    "derived": lambda v: type(v > 0) is bool and type(np.tanh(v)) is np.float64 and type(round(v)) is int,
    "hasattr": lambda v: hasattr(v, "hex") and not hasattr(v, "shape") and not hasattr(v, "__index__"),
    "getattr": lambda v: getattr(v, "ndim", 0) == 0,
    "identity": lambda v: float(v) is v and v is not math.nan and v is not None,
    "other identities": lambda v, mode=Mode.ON, xp=np, f=is_true: (
        mode is Mode.ON and xp is np and f is is_true
    ),
    "not a number": lambda v: v != "auto" and v not in (None, ()),
    "dtype": lambda v: np.finfo(np.float32).bits == 32 and np.zeros(1, float).dtype == "float64",
}

# They nearly all trace to one formula, and so share a kernel.
STEPS = {
    **{name: step_if(test) for name, test in TRUE_OF_A_FLOAT.items()},
    **{f.__name__: f for f in (bare_except, except_base_exception, return_in_finally, suppressed, prints)},
    **{f.__name__: f for f in (matches_class, matches_true, by_keyword, unrelated_handler)},
    "is True": lambda v: 1.0 if (v > 0) is True else 2.0,
    "is True in a helper": lambda v: 1.0 if is_true(v > 0) else 2.0,
    "type of max": lambda v: 1.0 if isinstance(max(0, v), float) else 2.0,
    "winner of max": lambda v: 1.0 if max(0.0, v) is v else 2.0,
    "callable object": Callable(),
    "an object's method": lambda v, helper=Callable(): 1.0 if helper.exact_type(v) > 0 else 2.0,  # noqa: B008
    "missing attribute": lacks_a_shape,
}


@pytest.mark.parametrize("name", STEPS)
def test_no_branch_is_hidden(backend, name):
    assert_faithful(backend, STEPS[name], [-2, 0, 0.5, 7])


def handled(function):
    def guarded(v):
        try:
            return function(v)
        except ZeroDivisionError:
            return -11.0
        except ValueError:
            return -22.0
        except OverflowError:
            return -33.0

    return guarded


def which_exception(function):
    def guarded(v):
        function(v)
        return 0.0

    return handled(guarded)


RAISING = {
    "operators": [
        *(lambda v: 1 / v, lambda v: 1 // v, lambda v: 1 % v, lambda v: v / 2, lambda v: 1 / max(v, 0)),
        *(lambda v: v**-1, lambda v: 2**v, lambda v: v**200, lambda v: 0**v, int, round),
        *(lambda v: 1 / np.tanh(v), lambda v: v / np.float64(0), np.log),
    ],
    "domains": [
        *(
            getattr(math, name)
            for name in "sqrt log log2 log10 log1p asin acos acosh atanh sin floor".split()
        ),
        *(lambda v: math.log(2, v), lambda v: math.fmod(v, 2), lambda v: math.fmod(2, v)),
    ],
    "ranges": [
        *(getattr(math, name) for name in "exp expm1 exp2 sinh cosh gamma lgamma".split()),
        *(lambda v: math.pow(v, -0.5), lambda v: math.pow(-3, v)),
    ],
}


@pytest.mark.parametrize("name", RAISING)
def test_a_handler_runs_where_python_would_raise(backend, name):
    for function in RAISING[name]:
        assert_faithful(backend, which_exception(function), dtype="float32")


def test_handlers_and_values_together(backend):
    assert_faithful(backend, handled(lambda v: math.log(v) / (v - 1) + math.exp(v)))


def test_an_exception_that_no_handler_takes_follows_ieee(backend):
    def reciprocal(v):
        with contextlib.suppress(KeyError):
            return 1 / v

    assert activate(backend, np.float64([0, 2]), reciprocal).tolist() == [math.inf, 0.5]


def test_methods_of_float_and_numpy_s_scalars(backend):
    def methods(v):
        either = (np.tanh(v) > 0) + (np.tanh(v) > 0.5)  # NumPy's bools add as `or`
        rounded = float(np.float32(v / 3)) + max(v, -2, key=abs) + round(v * 1e305, 2) / 1e305
        return v.is_integer() + v.real + v.imag + v.conjugate() + divmod(7, abs(v) + 1)[1] + either + rounded

    assert_faithful(backend, methods, [-3, -0.5, 0, 0.25, 2, 800])


def test_numpy_s_functions_of_objects(backend):
    def numpy(v):
        chosen = np.where(v > 0, v, 0) + np.where(True, 1.0, v) + np.where(False, 1.0, 2.0) * v
        return np.clip(np.tanh(v), 0, 0.5) + np.polyval([1, 2], v) + (np.float64(1) < v) + chosen

    assert_faithful(backend, numpy, [-3, 0, 0.25, 2])


def test_a_jitted_helper_is_not_compiled(backend):
    helper = numba.njit(lambda v: 1.0 if v > 0 else 2.0)
    assert activate(backend, np.float64([-1, 1]), lambda v: helper(v)).tolist() == [2, 1]
    assert not helper.signatures


def test_state_that_does_not_reach_the_result(backend):
    seen = []

    def logs(v):
        seen.append(v)
        return 1.0 if v > 0 else 2.0

    assert_faithful(backend, logs)


def test_ten_ifs_in_a_row(backend):
    def staircase(v):
        count = 0
        for edge in range(10):
            if v > edge:
                count += 1
        return count

    assert_faithful(backend, staircase, np.arange(-1, 11, 0.5))


def assert_refused(function, *mentions):
    out = np.zeros(3)
    with refused(TypeError, "post_ops", *mentions, out=out):
        ng.binary("add", np.ones(3), 1.0, post_ops=[function], out=out)


@pytest.mark.slow
def test_the_limit_on_paths_is_named():
    assert_refused(lambda v: sum(1 for edge in range(11) if v > edge), 1024, "paths")


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda v: math.ldexp(v, 2), "ldexp"),
        (lambda v: math.fsum([v, v]), "fused form"),
        (lambda v: np.median([v, 1]), "median"),
        (lambda v: [1, 2][int(v)], "index"),
        (lambda v: int(v) >> 1, "bits"),
        (lambda v: int(v) & 1, "comparisons"),
        (lambda v: v in {1.0, 2.0}, "set"),
        (lambda v: {1.0: 5}.get(v, 0), "dict"),
        (hash, "set"),
        (id, "id"),
        (lambda v: str(v) == "1.0", "text"),
        (lambda v: "e" in repr(v), "text"),
        (lambda v: len(f"{v:.2f}"), "text"),
        (lambda v: v.as_integer_ratio()[1], "as_integer_ratio"),
        (lambda v: v == 1 + 0j, "complex"),
        (lambda v: v if random.random() < 0.999 else 0, "random"),
        (lambda v: v if np.random.rand() < 0.999 else 0, "random"),
        (lambda v, rng=np.random.default_rng(0): v if rng.random() < 0.999 else 0, "random"),  # noqa: B008
    ],
)
def test_a_handler_cannot_hide_a_refusal(function, cause):
    def rarely(v):
        with contextlib.suppress(BaseException):
            return function(v) if v > 1e6 else v
        return 0.0

    assert_refused(rarely, cause)


def test_numpy_s_own_exceptions_are_refused():
    def strict(v):
        with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
            return np.log(abs(v))
        return 0.0

    assert_refused(strict, "NumPy")


def test_a_ufunc_is_not_known_by_its_name_alone():
    @numba.vectorize(["float64(float64)"])
    def exp(v):
        return 2 * v

    assert_refused(exp, "fused form")


def test_foreign_code_that_tells_a_symbol_from_a_float():
    def converts(v):
        with contextlib.suppress(TypeError):
            return float(decimal.Decimal(v))
        return 0.0

    def unfollowed(v):
        seen.append(None)
        return helper.exact_type(v)

    helper, seen = Callable(), []
    assert_refused(converts, "type")
    assert_refused(unfollowed, "type")


def test_an_object_that_holds_a_generator():
    class Dropout:
        def __init__(self):
            self.rng, self.scale = np.random.default_rng(0), 2.0

        def __call__(self, v):
            return v if self.rng.random() < 0.999 else 0.0

    dropout = Dropout()
    assert_refused(dropout, "random")
    assert ng.binary("add", np.ones(1), 1.0, post_ops=[lambda v: v * dropout.scale]) == 4


def test_changing_state():
    calls, ticks, history = 0, itertools.count(), []

    def counts(v):
        nonlocal calls
        calls += 1
        return v * calls

    def remembers(v):
        history.append(v)
        return sum(history)

    assert_refused(counts, "state")
    assert_refused(lambda v: v + next(ticks), "state")
    assert_refused(lambda v: 1 if v > next(ticks) else 0, "each time")
    assert_refused(functools.partial(lambda v, queue: v * queue.pop(), queue=list(range(99))), "state")
    for _ in range(2):
        assert_refused(remembers, "keeps")
