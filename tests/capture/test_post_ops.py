"""Post-ops and fused functions share one tracer, and so one language."""

import dataclasses
import functools
import math
import os
import pickle
import sys
import threading
import types
from fractions import Fraction

import numba
import numpy as np
import pytest

import numgemm as ng
from numgemm import capture
from numgemm.capture import post_ops
from numgemm.core import cache
from tests.codegen.test_activations import activate
from tests.harness import refused

pytestmark = pytest.mark.one_isa

X = np.float64([-2.5, -1, -0.3, 0.25, 0.5, 1, 2.75, 40])
TABLE = np.float64([0.5, -2, 3])


def one_by_one(function, x=X):
    with np.errstate(all="ignore"):
        return np.array([float(function(v)) for v in x.tolist()])


def assert_close(got, true):
    np.testing.assert_allclose(got, true, 1e-13, 1e-14)


def as_post_op(function, x=X):
    return ng.binary("mul", x, 1.0, post_ops=[function])


@pytest.fixture
def traces(monkeypatch):
    """It lists the functions that are traced, whether as post-ops or by `fuse`."""
    found = []
    for module, name in ((post_ops, "_trace_anew"), (capture, "trace")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda f, *rest, real=real: found.append(f) or real(f, *rest))
    return found


OF_ONE_VALUE = {
    "math": lambda x: math.exp(x / 9) + math.atan2(x, 2) * math.erf(x) + math.log(x * x, 3) + math.pow(2, -x),
    "more math": lambda x: math.lgamma(x * x) + math.hypot(x, 1, 2) + math.isfinite(x) + math.floor(x),
    "built-ins": lambda x: float(x > 0) + int(x) * 10 + round(x) * 100 + abs(x),
    "ufuncs": lambda x: (
        np.sign(x) + np.logaddexp(x, 1) + np.heaviside(x, 0.5) + np.fmax(x, 0) + np.signbit(x)
    ),
    "two results": lambda x: (
        np.ldexp(np.frexp(x)[0], np.frexp(x)[1] + 1) + np.modf(x)[0] + np.spacing(x) * 1e14
    ),
    "choices": lambda x: np.clip(x, -1, 2) + np.where(np.logical_and(x > 0, x < 1), 1, 0) / 3,
    "integers": lambda x: (
        (np.int32(x * 4) & 5) + np.gcd(np.int64(x), 2**40 + 4) + np.float32(x / 3) * np.float64(1)
    ),
    "classes": lambda x, whole=int, single=np.float32: whole(x) + sum(map(float, (x, single(x / 3)))),
    "series": lambda x: np.select([x < 0, x < 1], [np.sinc(x), np.round(x, 1)], np.polyval(TABLE, x)),
    "a table": lambda x: TABLE[0] + x * (TABLE[1] + x * np.median(TABLE)) + TABLE.max(),
}


@pytest.mark.parametrize("name", OF_ONE_VALUE)
def test_both_accept_the_same_functions(backend, name):
    true, fused = one_by_one(function := OF_ONE_VALUE[name]), ng.fuse(OF_ONE_VALUE[name])
    assert_close(activate(backend, X, function), true)
    assert_close(activate(backend, X, fused), true)
    assert post_ops.recall(function) and post_ops.recall(fused)
    assert_close(fused(X), true)


def test_every_ufunc_of_floats_traces():
    ufuncs = {x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature}
    of_floats = [x for x in ufuncs if any(loop.startswith("d" * x.nin + "->") for loop in x.types)]
    assert len(of_floats) > 60
    for ufunc in of_floats:
        traced = post_ops.trace(lambda v, f=ufunc: np.sum(f(*[v] * f.nin)))
        assert traced.blank[0].op == "input" and traced.blank[-1].dtype == "float64"


def test_scipy_s_special_functions(backend):
    special = pytest.importorskip("scipy.special")

    def function(x):
        return (
            special.expit(x)
            + special.ndtr(x) * special.erfc(x)
            + special.gammaln(x * x)
            + special.gamma(1 / x**2)
        )

    assert_close(activate(backend, X, function), function(X))


def test_math_on_an_array_keeps_its_float_type():
    fused = ng.fuse(lambda x: (math.sqrt(x), math.floor(x), math.isnan(x)))
    assert [y.dtype for y in fused(np.float32([4]))] == ["float32", "float32", "bool"]
    assert [y.dtype for y in fused(np.int8([4]))] == ["float64", "int64", "bool"]


def test_python_s_numbers_in_a_fused_function():
    def function(x):
        total = float(x.sum())
        return x * ((total > 0) + (total > 1)) + max(math.floor(total), 2) + (type(total > 0) is bool)

    def guarded(x):
        try:
            return x * math.log(x.sum())
        except ValueError:
            return x

    assert_close(ng.fuse(function)(X), function(X))
    with refused(TypeError, "ValueError", "elements"):
        ng.fuse(guarded)(-X)


def test_small_arrays_are_taken_apart(backend):
    def function(v):
        powers = np.array([1, v, v * v])
        return (TABLE * powers).sum() + np.max([v, 0.0]) + (v * TABLE)[::-1].reshape(3, 1)[0, 0]

    assert_close(activate(backend, X, function), one_by_one(function))
    assert post_ops.recall(function)


def test_other_kinds_of_number_and_series():
    def function(v):
        return (
            v * Fraction(1, 4)
            + numba.float32(v / 3) * np.float64(1)
            + np.polynomial.chebyshev.chebval(v, TABLE)
        )

    assert_close(as_post_op(function), one_by_one(function))


def test_an_array_that_it_makes_and_writes():
    def constants(v):
        table = np.array([1.0, 2, 3])
        table[0] = 5
        first = table[0] * v
        table[0] = 7
        return first if v > table[1] else table[0]

    def holds_the_argument(v):
        table = np.array([1.0, 2, 3])
        table[0] = 5
        first = (table * v).sum()
        table[0] = v
        return first + table[0]

    assert_close(as_post_op(constants), one_by_one(constants))
    with refused(TypeError, "write"):
        as_post_op(holds_the_argument)


@functools.singledispatch
def by_type(x):
    return x * 2


def test_single_dispatch():
    fused = ng.fuse(lambda x: by_type(x))
    assert_close(fused(X), X * 2)
    assert_close(as_post_op(by_type), X * 2)
    by_type.register(np.ndarray | float, lambda x: x + 1)
    assert_close(fused(X), X + 1)
    assert_close(as_post_op(by_type), X + 1)


def test_a_fused_post_op_is_given_an_array(backend):
    def function(x):
        y = x.clip(-2, 2).astype(x.dtype) + np.zeros_like(x)
        y[~(x > 0)] = -1
        return y + ((x > 0) + (x > 1))

    assert_close(activate(backend, X, ng.fuse(function)), function(X))
    assert_close(activate(backend, X, ng.fuse(lambda x: x if x > 0 else 0)), np.maximum(X, 0))


@pytest.mark.parametrize(
    "function",
    [
        *(lambda x: x - x.mean(), lambda x: x / len(x), lambda x: x[::-1], lambda x: x.cumsum()),
        *(
            lambda x: ng.softmax(x),
            lambda x: x * np.hanning(len(x)).sum(),
            lambda x: x + np.ones(len(x) - 1).sum(),
        ),
        *(lambda x: x + np.arange(len(x)), lambda x: x * np.ones(1)[:, None], lambda x: x * TABLE),
    ],
)
def test_a_fused_post_op_must_be_elementwise(function):
    with refused(TypeError, "post_ops"):
        as_post_op(ng.fuse(function))


@dataclasses.dataclass
class Leaky:
    slope: float
    limits: dict

    @property
    def top(self):
        return self.limits["top"] * 2

    def __call__(self, v):
        return min(v, self.top) if v > 0 else math.expm1(v) * self.slope


def test_new_values_cause_no_trace(traces):
    def closure(k):
        return lambda v: v * k + math.sqrt(k)

    for make in (
        closure,
        lambda k: Leaky(k, {"top": k + 0.1}),
        lambda k: Leaky(k, {"top": 1.0}).__call__,
        lambda k: functools.partial(lambda v, k: v / k, k=k),
        lambda k: functools.partial(lambda v, k: v * k[1] if v > k[0] else k.sum(), k=TABLE * k),
        lambda k: functools.partial(lambda v, k: v * k, k=np.float32(k)),
    ):
        traces.clear()
        for k in (0.5, 1.5, 2.0, 0.25):
            assert_close(as_post_op(make(k)), [*map(make(k), X)])
        assert len(traces) == 1


def test_all_that_it_reads_is_read_at_each_call(monkeypatch):
    module, table, options = types.ModuleType("settings"), TABLE.copy(), {"kind": "a", "power": 2}
    module.shift, module.helper = 1.0, math.sin

    def function(v):
        v = module.helper(v) ** options["power"] + table[-1]
        return v + module.shift if options["kind"] == "a" or module.shift < 0 else v / module.shift

    for change in (
        lambda: None,
        lambda: setattr(module, "shift", 3),
        lambda: setattr(module, "helper", lambda v: v / 2),
        lambda: options.update(kind="b"),
        lambda: setattr(module, "shift", -2),
        lambda: options.update(power=3),
        lambda: table.fill(7),
        lambda: setattr(table, "dtype", np.int64) if np.__version__ < "2.4" else None,
    ):
        change()
        for _ in range(2):
            assert_close(as_post_op(function), one_by_one(function))


def test_what_cannot_be_followed_is_read_at_each_call(monkeypatch):
    local = threading.local()

    def function(v):
        return math.tanh(v) * float(os.environ["GAIN"]) + local.shift

    for gain in (2, 3):
        monkeypatch.setenv("GAIN", str(gain))
        local.shift = gain + 0.5
        assert_close(as_post_op(function), one_by_one(function))


def test_a_long_function():
    def function(v):
        for _ in range(sys.getrecursionlimit()):
            v = -v
        return v

    assert len(post_ops.trace(function).blank) > sys.getrecursionlimit()


def test_inside_a_fused_function(traces):
    w, settings = np.eye(len(X)), types.SimpleNamespace(k=2.0)

    @ng.fuse
    def inner(x):
        x[x > 100] = 0
        return np.tanh(x * settings.k)

    def function(x, slope):
        top = TABLE.max()
        return ng.matmul(x, w, post_ops=[lambda v: min(v, top) if v > 0 else v * slope, inner, math.sin]) + 1

    fused, builds = ng.fuse(function), set()
    for slope, settings.k in ((0.1, 2.0), (0.3, 0.7), (-4.0, 0.7)):
        true = np.sin(np.tanh(np.where(X > 0, np.minimum(X, 3), X * slope) * settings.k)) + 1
        assert_close(fused(X[None], slope)[0], true)
        builds.add(cache.builds)
    assert len(traces) == len(builds) == 1


def test_a_post_op_cannot_reach_a_fused_function_s_arrays():
    def reads(x):
        return ng.binary("add", x, 1.0, post_ops=[lambda v: v * x[0]])

    def writes(x):
        total = np.zeros(())
        return ng.binary("add", x, 1.0, post_ops=[lambda v: np.add(total, v, out=total)]) + total

    with refused(TypeError, "ng.Binary"):
        ng.fuse(reads)(X)
    with refused(TypeError, "post-op"):
        ng.fuse(writes)(X)


@pytest.mark.slow
def test_a_stored_plan_holds_integer_steps():
    a, function = np.eye(len(X)), OF_ONE_VALUE["integers"]
    plan = ng.MatmulPlan(
        *[ng.TensorDesc(x.shape, "float64") for x in (X[None], a, X[None])], post_ops=[function]
    )
    assert_close(pickle.loads(pickle.dumps(plan))(X[None], a)[0], one_by_one(function))
