"""What a function reads is read again at each call, and Python's own answers stay right."""

import abc
import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import math
import operator
import sys
import threading
import types
import typing
import weakref
from math import exp

import ml_dtypes
import numba
import numpy as np
import pytest

import numgemm as ng
from numgemm.capture.surroundings import run
from tests.capture.following import Array, Trace, Tracer

X = np.arange(3.0)
T = 2.0
config = types.ModuleType("config")
config.T = 2.0


def scaled(x):
    return x * T


jitted = numba.njit(scaled)
fused = ng.fuse(scaled)


def decorate(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


@contextlib.contextmanager
def temperature():
    yield T


def in_context(x):
    with temperature() as t:
        return x * t


def imports(x):
    from tests.capture.test_surroundings import T

    return x * T


def defines_a_class(x):
    class Local(Base):
        t = T

    return x * Local().t


class Descriptor:
    def __get__(self, instance, owner):
        return T


class Base(abc.ABC):  # noqa: B024
    described = Descriptor()

    def method(self, x):
        return x * T

    @property
    def t(self):
        return T

    @staticmethod
    def static(x):
        return x * T

    @classmethod
    def of_class(cls, x):
        return cls.static(x)

    def __matmul__(self, x):
        return x * T

    def __getattr__(self, name):
        if name != "computed":
            raise AttributeError(name)
        return T


class Derived(Base, typing.Generic[typing.AnyStr]):
    def __call__(self, x):
        return super().method(x)

    def method(self, x):
        return super(Derived, self).method(x)  # noqa: UP008


@dataclasses.dataclass(frozen=True)
class Made:
    x: object

    def scaled(self):
        return self.x * T


class Activation(enum.Enum):
    SCALED = 1
    NONE = 2

    def __call__(self, x):
        return x * T if self is Activation.SCALED else x


class Named(enum.StrEnum):
    A = "a"

    @property
    def t(self):
        return T


class Wrapping:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "inner"), name)

    twice = functools.partialmethod(lambda self, f, x: f(x), scaled)


def loops(x):
    for _ in range(2000):
        y = x * T
    return y


model = Derived()
wrapping = Wrapping(model)
activation = Activation.SCALED
BY_MEMBER = {Activation.SCALED: scaled, (float, Named.A): scaled}
HELPERS = {"f": [scaled]}

READS_T = {
    "global": scaled,
    "helper": lambda x: scaled(x),
    "comprehension": lambda x: [x * T for _ in "a"][0],
    "jitted": lambda x: jitted(x),
    "fused": lambda x: fused(x),
    "decorated": decorate(scaled),
    "partial": functools.partial(lambda f, x, g: g(f(x), 0), scaled, g=np.add),
    "context": in_context,
    "import": imports,
    "local class": defines_a_class,
    "bound": model.method,
    "callable": model,
    "property": lambda x: x * model.t,
    "descriptor": lambda x: x * model.described,
    "getattr": lambda x: x * model.computed,
    "static": lambda x: Derived.static(x),
    "classmethod": lambda x: model.of_class(x),
    "operator": lambda x: model @ x,
    "made inside": lambda x: Made(x).scaled(),
    "replaced": lambda x: dataclasses.replace(Made(0), x=x).scaled(),
    "in containers": lambda x: HELPERS["f"][0](x),
    "callback": lambda x: functools.reduce(lambda a, f: f(a), HELPERS["f"], x),
    "unwrapped": lambda x: fused.__wrapped__(x),
    "errstate": np.errstate(divide="ignore")(scaled),
    "hot loop": lambda x: loops(x),
    "enum": lambda x: activation(x),
    "enum by value": lambda x: Activation(1)(x) + 0 * [*Activation][1](x),
    "enum of str": lambda x: x * Named.A.t * (Named.A == "a"),
    "odd keys": lambda x: BY_MEMBER[activation](x) + 0 * BY_MEMBER[float, Named.A](x),
    "wrapping": lambda x: wrapping.method(x),
    "partialmethod": lambda x: wrapping.twice(x),
    "class dict": lambda x: vars(Base)["method"](None, x),
    "default": lambda x, f=scaled, *, g=scaled: f(x) + 0 * g(x),
}


@pytest.mark.parametrize("function", READS_T.values(), ids=READS_T)
def test_a_global_is_read_at_each_call(function, monkeypatch):
    trace = Trace(function, X)
    np.testing.assert_array_equal(trace.result, X * 2)
    monkeypatch.setitem(globals(), "T", 5.0)
    numbers = [leaf for leaf in trace.reader(*trace.call) if type(leaf) is float]
    assert numbers == [5.0]
    monkeypatch.setitem(globals(), "T", 5)
    assert trace.today() is None


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w):
        self.w = w


@dataclasses.dataclass
class Data:
    w: object = None


class AttrDict(dict):
    __getattr__ = dict.__getitem__


class DictFirst(dict, Plain):
    __init__ = Plain.__init__


class Intercepting(Plain):
    def __getattribute__(self, name):
        return object.__getattribute__(self, name)


Pair = collections.namedtuple("Pair", "w b")
HOLDERS = {
    "instance": (lambda w: Plain(w=w), lambda h: h.w),
    "vars": (lambda w: Plain(w=w), lambda h: vars(h)["w"]),
    "copy": (lambda w: Plain(w=w), lambda h: copy.copy(h).w),
    "deep copy": (lambda w: Plain(w=[w]), lambda h: copy.deepcopy(h).w[0]),
    "intercepting": (lambda w: Intercepting(w=w), lambda h: h.w),
    "dict first": (lambda w: DictFirst(w=w), lambda h: h.w),
    "options": (lambda w: argparse.Namespace(w=w), lambda h: h.w),
    "slots": (Slotted, lambda h: h.w),
    "dataclass": (Data, lambda h: h.w),
    "named tuple": (lambda w: Pair(w, None), lambda h: h._replace(b=1).w),
    "namespace": (lambda w: types.SimpleNamespace(w=w), lambda h: operator.attrgetter("w")(h)),
    "list": (lambda w: [None, w], lambda h: h[-1]),
    "sum of lists": (lambda w: [w], lambda h: ([None] + h + h)[2]),
    "tuple": (lambda w: ("a", w), lambda h: h[1]),
    "dict": (lambda w: {"w": w}, lambda h: h.get("w")),
    "keywords": (lambda w: {"w": w}, lambda h: Data(**h).w),
    "values": (lambda w: {(1, "a"): w}, lambda h: [*h.values()][0]),
    "ordered": (lambda w: collections.OrderedDict(w=w), lambda h: h["w"]),
    "default": (lambda w: collections.defaultdict(list, w=w), lambda h: h["w"]),
    "deque": (lambda w: collections.deque([w], 3), lambda h: h[0]),
    "user dict": (lambda w: collections.UserDict(w=w), lambda h: h["w"]),
    "subclass": (lambda w: AttrDict(w=w), lambda h: h.w),
    "read-only": (lambda w: types.MappingProxyType({"w": w}), lambda h: h["w"]),
    "dir": (lambda w: Plain(w=w), lambda h: getattr(h, dir(h)[-1])),
    "asdict": (lambda w: Data([{"a": w}]), lambda h: dataclasses.asdict(h)["w"][0]["a"]),
    "copy of slots": (Slotted, lambda h: copy.copy(h).w),
    "chain": (lambda w: collections.ChainMap({}, {"w": w}), lambda h: h["w"]),
    "cached": (lambda w: functools.cache(lambda n: w), lambda h: h(3)),
    "closure": (lambda w: lambda: w, lambda h: h()),
    "array method": (lambda w: w.copy, lambda h: h()),
    "post-op": (lambda w: ng.Binary("add", w), lambda h: h.operand),
}


@pytest.mark.parametrize(("make", "read"), HOLDERS.values(), ids=HOLDERS)
def test_another_holder_of_the_same_type_needs_no_new_trace(make, read):
    trace, other = Trace(read, make(X)), X + 1
    assert type(trace.result) is Array
    np.testing.assert_array_equal(trace.result, X)
    (leaf,) = trace.reader(read, (make(other),), {})
    assert leaf is other
    assert trace.reader(read, (make(1.0 if "method" not in repr(make(X)) else [1]),), {}) is None


def test_names_and_arguments():
    def function(self, pairs, k=3, *, scale):
        return self.layers[1].w + pairs[0]["a"] + config.T + k + scale + Plain.__name__.count("P")

    trace = Trace(function, Plain(layers=[None, Data(X)]), [{"a": X + 1}], scale=[1, 2, 3])
    assert dict(zip(trace.names, trace.are_arguments, strict=True)) == {
        "scale": True,
        "k": False,
        "self.layers[1].w": False,
        "pairs[0]['a']": True,
        "config.T": False,
    }


def test_what_is_not_read_does_not_matter():
    state = Plain(
        w=X, counter=0, history=[0.5] * 10**6, table={"a": X + 1, "b": "text"}, lock=threading.Lock()
    )
    trace = Trace(lambda: state.w + state.table["a"] + state.history[-1])
    state.counter, state.lock, state.table["b"], state.table["c"] = "many", None, None, 1
    state.history.append(7.0)
    assert len(trace.leaves) == 3 and trace.today()["state.history[-1]"] == 7.0


class Mode(enum.Enum):
    A = 1
    B = 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (True, False),
        ("l1", "l2"),
        (None, "a"),
        (Mode.A, Mode.B),
        (np.dtype("f4"), np.dtype(">f4")),
        (float, int),
        (np.tanh, np.exp),
        (slice("a", None), slice("b", None)),
        (frozenset("a"), frozenset("b")),
        (Plain, Data),
        (Activation.SCALED, Activation.NONE),
        (np.dtype(ml_dtypes.bfloat16), np.dtype("f2")),
        (ml_dtypes.bfloat16, np.float16),
        (range(0), range(1, 1)),
        (typing.Optional, typing.Any),
    ],
)
def test_constants_stay_real_and_are_guarded(first, second):
    holder = Plain(value=first)
    trace = Trace(lambda: holder.value)
    assert trace.result == first and type(trace.result) is type(first)
    holder.value = second
    assert trace.today() is None


def test_changes_of_structure_are_noticed():
    class Layer:
        def __call__(self, x):
            return self.apply(x) + getattr(self, "bias", 0)

        def apply(self, x):
            return x

    class Child(Layer):
        pass

    layers, table = [Child()], {"a": 1, "b": 2}

    def function(x):
        return [layer(x) for layer in layers], [*table], "c" in table

    for change in (
        lambda: layers.append(Child()),
        lambda: setattr(Layer, "apply", lambda self, x: -x),
        lambda: setattr(Child, "apply", lambda self, x: x + x),
        lambda: setattr(layers[0], "apply", np.exp),
        lambda: setattr(Layer, "bias", 1.0),
        lambda: setattr(layers[1], "bias", 1.0),
        lambda: table.update(a=table.pop("a")),
        lambda: layers.__setitem__(1, layers[0]),
    ):
        trace = Trace(function, X)
        change()
        assert trace.today() is None


def test_which_arrays_are_one_object():
    def function(x, y):
        return x is y, x is X

    y, z = X + 1, X + 2
    calls = [(y, z), (y, y), (X, z), (X, X), (y, X)]
    for call in calls:
        trace = Trace(function, *call)
        assert trace.result == function(*call)
        assert [trace.reader(function, other, {}) is not None for other in calls] == [
            c is call for c in calls
        ]


def matches(value):
    match value:
        case Data(w=None):
            return "empty"
        case Data(_) | Pair(_, None):
            return "record"
        case [_, *_]:
            return "sequence"
        case {"w": _}:
            return "mapping"
        case True:
            return "true"
        case types.SimpleNamespace():
            return "namespace"


def questions(value):
    kinds = (Data, Pair, Base, Derived, tuple, list, dict, types.SimpleNamespace, bool, Mode, ng.Binary)
    abstract = (collections.abc.Mapping, collections.abc.Sequence, collections.abc.Hashable)
    return (
        [(isinstance(value, kind), type(value) is kind, value.__class__ is kind) for kind in kinds],
        [(isinstance(value, kind), issubclass(type(value), kind)) for kind in abstract],
        (matches(value), callable(value), hasattr(value, "w"), hasattr(value, "__len__"), bool(value)),
        (type(value).__name__, value is model, value == types.SimpleNamespace(w="a"), value is None),
    )


@pytest.mark.parametrize(
    "value",
    [Data(), Data("a"), Pair("a", None), model, ["a"], [], {"w": "a"}, True, Mode.A, ng.Binary("add", 1)]
    + [types.SimpleNamespace(w="a"), collections.OrderedDict(w="a"), {"a"}, Slotted("a")],
    ids=lambda value: type(value).__name__,
)
def test_questions_about_types_have_the_plain_answers(value):
    assert Trace(questions, value).result == questions(value)


def test_library_functions_go_through_the_tracer_only_when_called():
    holder = Plain(activation=np.tanh, cast=np.float32, norm=np.linalg.norm)

    def function(x, a, xp=np):
        import math as m

        root = m.sqrt
        holder.activation(x), holder.cast(a), holder.norm(x), xp.zeros(2, dtype=float), exp(a), root(a)
        int(*[a]), len(x), np.float64(a if a else 0), np.add.reduce(x)
        return (
            type(a) is float,
            x.dtype.type is np.float64,
            holder.activation is np.tanh,
            holder.norm is np.linalg.norm,
            isinstance(x[0], np.float64),
            xp is np,
            np.pi == math.pi,
            sys.float_info.epsilon == np.finfo("f8").eps,
        )

    trace = Trace(function, X, 2.0)
    assert all(trace.result) and trace.names == ["x", "a"]
    calls = [np.tanh, np.float32, np.linalg.norm, np.zeros, exp, math.sqrt, int, len, np.float64, type]
    assert trace.called == [*calls, isinstance, np.finfo]


def test_callees_are_found_among_many_names():
    names = {f"a{index}": None for index in range(300)}
    function = eval(f"lambda x: ({', '.join(names)}, np.float32(x), float, int(1))[-2]", {"np": np, **names})
    trace = Trace(function, X)
    assert trace.result is float and trace.called == [np.float32, int]


@pytest.mark.parametrize("function", [np.exp, np.sum, np.float32, abs])
def test_the_function_may_be_a_librarys(function):
    trace = Trace(function, X)
    assert trace.called == [function] and trace.reader(np.cos, (X,), {}) is None


def test_libraries_get_plain_containers():
    class Recorder(Tracer):
        def library(self, function):
            return lambda *arguments, **keywords: given.append((arguments, keywords))

    given, arrays, post_ops = [], [X], [ng.Binary("add", X)]
    run(lambda: ng.sum(arrays, post_ops=post_ops), (), {}, Recorder())
    (((got,), keywords),) = given
    assert type(got) is list and type(keywords["post_ops"][0]) is ng.Binary
    assert keywords["post_ops"][0].operand is got[0]


def test_results_are_plain():
    held = {"a": [X], "b": Pair(X, None), "c": Slotted(X), "d": collections.OrderedDict(w=X)}
    result, made = Trace(lambda: (held, Made(X))).result
    assert [type(value) for value in (result, made, *result.values())] == [
        dict,
        Made,
        *map(type, held.values()),
    ]
    assert type(made.x) is Array
    assert made.x is result["a"][0] is result["b"].w is result["c"].w is result["d"]["w"]


def test_the_reader_keeps_nothing_alive():
    def make():
        w = X + 1
        layer = Plain(w=w, helper=ng.fuse(lambda x: x + w))
        return layer, lambda m, x: m.helper(x) + m.w + w

    layer, function = make()
    _, reader = run(function, (layer, X), {}, Tracer())
    watched = [weakref.ref(x) for x in (layer, layer.w, function)]
    del layer, function
    gc.collect()
    assert [ref() for ref in watched] == [None] * 3
    layer, function = make()
    assert reader(function, (layer, X), {})[1] is layer.w


def test_400_arguments():
    arrays = [X + i for i in range(400)]
    trace = Trace(lambda *xs: sum(xs), *arrays)
    np.testing.assert_array_equal(trace.result, sum(arrays))
    assert trace.reader(trace.call[0], (*arrays[:-1], arrays[17]), {}) is None


def test_the_reader_takes_any_input_and_leaks_no_reference():
    def function(m, x, *, k):
        return m.w[0]["a"] + x + k

    w, odd = X + 1, [None, 1, "a", (), [], {}, (1, 2), Plain(), Plain(w=[]), Plain(w=[{}]), Plain(w=3), len]
    trace = Trace(function, Plain(w=[{"a": w}]), X, k=1)
    before = [sys.getrefcount(x) for x in (w, X, function)]
    for value in odd * 20:
        for call in [(value, *trace.call[1:]), (function, value, {"k": 1}), (function, (value, X), {"k": 1})]:
            assert trace.reader(*call) is None
        assert trace.reader(*trace.call[:2], value) is None and trace.reader(value) is None
        assert trace.today()
    del call
    assert [sys.getrefcount(x) for x in (w, X, function)] == before


def test_threads_trace_at_once():
    def work(index):
        results[index] = [Trace(model, X + index).result[0] for _ in range(20)]

    results = {}
    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {index: [2 * index] * 20 for index in range(4)}
