"""What cannot be followed is refused, and the user's state stays as it was."""

import collections
import copy
import dataclasses
import datetime
import functools
import io
import os
import pathlib
import random
import secrets
import sys
import time
import types
import uuid
from random import gauss
from time import perf_counter

import numpy as np
import pytest

import numgemm as ng
from numgemm.capture.surroundings import run
from tests.capture.following import Trace, Tracer

X = np.arange(3.0)
count = 0
rng = np.random.default_rng(0)
normal = rng.normal
now = datetime.datetime.now


def refused(function, *arguments, match):
    tracer = Tracer()
    with pytest.raises(TypeError, match=match):
        run(function, arguments, {}, tracer)
    assert tracer.refusals


class Noise:
    generators = {"main": [random.Random(0)]}

    def __call__(self):
        return self.generators["main"][0].random()


def imports_random():
    from numpy.random import default_rng

    return default_rng().random()


@pytest.mark.parametrize(
    "function",
    [
        lambda: random.random(),
        lambda: gauss(0, 1),
        lambda: np.random.rand(3),
        lambda: np.random.seed(1),
        lambda: [np.random.RandomState][0]().rand(),
        lambda: rng.normal(),
        lambda: normal(),
        lambda: secrets.randbits(8),
        lambda: os.urandom(1),
        lambda: uuid.uuid4(),
        lambda: Noise()(),
        Noise(),
        imports_random,
        np.random.rand,
    ],
)
def test_random_numbers(function):
    def states():
        return random.getstate(), repr(np.random.get_state()[2:]), rng.bit_generator.state

    before = states()
    refused(function, match="random numbers")
    assert states() == before


def test_scipys_random_numbers():
    stats = pytest.importorskip("scipy.stats")
    frozen = stats.norm(0, 2)
    for function in (
        lambda: stats.norm.rvs(),
        lambda: stats.norm(0, 2).rvs(),
        lambda: frozen.rvs(),
        lambda: stats.bootstrap(([1, 2],), np.mean),
    ):
        refused(function, match="random numbers")
    assert Trace(lambda: stats.norm.cdf(0) + frozen.cdf(0)).result == 1


@pytest.mark.parametrize(
    "function",
    [lambda: time.time(), lambda: perf_counter(), lambda: datetime.date.today(), lambda: now()]
    + [lambda: np.datetime64("now")],
)
def test_the_clock(function):
    refused(function, match="the clock")


@dataclasses.dataclass
class State:
    n: int = 0
    items: list = dataclasses.field(default_factory=lambda: [2, 1])
    table: dict = dataclasses.field(default_factory=lambda: {"a": 1})
    ordered: dict = dataclasses.field(default_factory=lambda: collections.OrderedDict(a=1, b=2))
    counts: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(int))
    members: set = dataclasses.field(default_factory=set)
    queue: object = dataclasses.field(default_factory=collections.deque)
    inner: object = dataclasses.field(default_factory=types.SimpleNamespace)

    @property
    def size(self):
        return self.n

    @size.setter
    def size(self, n):
        self.n = n

    @functools.cached_property
    def double(self):
        return 2 * self.n


@pytest.mark.parametrize(
    "statement",
    """s.n += 1; s.new = 1; del s.n; s.size = 3; s.double; s.inner.a = 1; vars(s)['n'] = 5; State.n = 4
    object.__setattr__(s, 'n', 3); s.__class__ = State; del State.n; s.items.append(1); s.items.sort()
    s.items[0] = 7; s.items[:] = []; s.items += [1]; s.table['b'] = 1; s.table.pop('a'); s.table.update(a=3)
    s.table.setdefault('c', 1); s.ordered.move_to_end('a'); s.counts['a']; s.members.add(1); s.queue.append(1)
    append(3); next(numbers); [*numbers]; f.calls = 1; module.n = 1; np.pi = 3; np.seterr(all='ignore')
    if 1:\n  global n\r  n += 1; if 1:\n  global n\r  del n; if 1:\n  global new\r  new = 1""".replace(
        "\n    ", "; "
    )
    .replace("\r", "\n")
    .split("; "),
)
def test_changes_to_python_state(statement):
    state, module, numbers = State(), types.ModuleType("module"), iter([1, 2])
    names = {"State": State, "np": np, "n": 0, "module": module, "numbers": numbers}
    names["append"] = state.items.append
    exec(f"def f(s):\n {statement}", names)

    def everything():
        about_names = {*names}, names["n"], {*vars(module)}, vars(names["f"])
        return copy.deepcopy((vars(state), State.n, about_names, np.pi, np.geterr()))

    before = everything()
    refused(names["f"], state, match="Python state")
    assert everything() == before and next(numbers) == 1


def test_a_variable_of_the_enclosing_function():
    calls = 0

    def function(x, history=[]):  # noqa: B006
        nonlocal calls
        calls += 1

    refused(function, X, match=r"the variable calls \(.*refusals.py, line \d+\)")
    assert calls == 0


W = np.zeros(3)


def test_writes_to_arrays_and_to_its_own_objects_are_no_change():
    v = np.zeros(3)

    def function(x, s):
        global W
        nonlocal v
        W += x
        v += x
        s.n -= x
        s.table["a"] += x
        s.items[0] *= 2
        s.inner = s.inner
        mine = State()
        mine.size = 3
        mine.items.append(mine.double)
        copied = s.items.copy()
        copied.append(None)
        return W + v + s.n + s.table["a"], mine.items

    result, items = Trace(function, X, State(n=X + 0, items=[X + 0], table={"a": X + 0})).result
    np.testing.assert_array_equal(result, 4 * X)
    assert items == [2, 1, 6] and not W.any() and not v.any()


def test_errstate():
    def within(**modes):
        with np.errstate(**modes):
            return 1

    def restores():
        old = np.seterr(all="ignore")
        np.seterr(**old)
        return 1

    assert Trace(within, divide="ignore").result == Trace(restores).result == 1
    refused(lambda: within(over="raise"), match="errstate")
    refused(lambda: np.seterr(all="raise"), match="seterr")
    refused(np.errstate(invalid="raise")(lambda: 1), match="errstate")


class Registry(type):
    def __call__(cls):
        return count


class Registered(metaclass=Registry):
    pass


class Number(float):
    def scaled(self):
        return self * count


file, buffer, path, number = io.StringIO("1"), bytearray(1), pathlib.Path(__file__), Number(2)
elementwise = np.frompyfunc(lambda x: count, 1, 1)
by_object = {Noise(): 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda: open(__file__),
        lambda: np.loadtxt(__file__),
        lambda: path.read_text(),
        lambda: pathlib.Path(__file__).exists(),
        lambda: file.read(),
        lambda: buffer[0],
        lambda: os.environ.get("HOME"),
        lambda: os.getenv("HOME"),
        lambda: globals()["count"],
        lambda: eval("count"),
        lambda: Registered(),
        lambda: number.scaled(),
        lambda: Number(1).scaled(),
        lambda: elementwise(1),
        lambda: [*by_object],
    ],
)
def test_what_cannot_be_followed(function):
    refused(function, match="followed")


def test_results_that_have_no_plain_form():
    cycle = []
    cycle.append(cycle)
    refused(lambda: cycle, match="holds itself")
    for function in (lambda: [rng], lambda: np, lambda: lambda: X, lambda: (x for x in X)):
        refused(function, match="it returns a")


def test_what_is_only_mentioned_is_not_refused(capsys):
    @ng.fuse
    def rand(x):
        return x

    def function(x, state, generator=rng, noisy=False):
        print(state, file=sys.stderr)
        if noisy or generator is None or not isinstance(generator, np.random.Generator):
            return x + generator.normal() + time.time()
        return rand(x)

    np.testing.assert_array_equal(Trace(function, X, State()).result, X)
    assert "State(n=0, items=[2, 1]" in capsys.readouterr().err
