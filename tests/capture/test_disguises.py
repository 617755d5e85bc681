"""Ways in which Python could tell a symbol from its value: its text, its class, and comparisons of lists."""

import collections
import functools
import logging
import operator
import warnings

import numpy as np
import pytest

import numgemm as ng
from tests.harness import counted_traces, refused

X = np.arange(6.0).reshape(2, 3)
SCALES = {"2.0": 1, "np.float64(2.0)": 1, "[1, 2]": 1, "[2.]": 1, "array([2.])": 1}
TEXTS = [repr, str, format, ascii, "{!r}".format, lambda x: f"{x}", lambda x: "%r" % (x,)]  # noqa: UP031
LOG = logging.getLogger(__name__)


@pytest.mark.parametrize("text", TEXTS)
def test_text_of_what_the_host_has_is_real(text):
    held = np.zeros(1)

    def by_argument(x, key):
        return x * SCALES.get(text(key), 5)

    def by_closure(x):
        return x * SCALES.get(text(held), 5)

    fused, closed = ng.fuse(by_argument), ng.fuse(by_closure)
    for key in (np.float64(2), np.float64(3), 2.0, 3.0, [1, 2], [1, 3]):
        np.testing.assert_array_equal(fused(X, key), by_argument(X, key))
    for held[0] in (2, 3, 2):
        np.testing.assert_array_equal(closed(X), by_closure(X))


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("part", [np.sum, np.sqrt, lambda x: x[x > 1], lambda x: x * 1j, lambda x: [x]])
def test_text_of_elements_may_not_steer(text, part):
    def logs_and_branches(x):
        print(line := text(part(x)))
        return x if "nan" in line else -x

    def collects(x):
        seen = set()
        seen.add(text(part(x)))
        seen.add(text(part(x + 1)))
        return x * len(seen)

    for function in (logs_and_branches, collects, lambda x: x * len(text(part(x)))):
        with refused(TypeError, "text", "line"):
            ng.fuse(function)(X)


def test_text_may_be_logged_or_raised(capsys, caplog):
    def describe(x):
        return f"x is {x!r}"

    @ng.fuse
    def talks(x, limit):
        print(f"sum {x.sum()}", describe(x), [x], sep="\n")
        LOG.warning("lazily %s", x)
        LOG.warning(
            f"eagerly {x}",
        )
        warnings.warn(str(x), stacklevel=1)
        if len(x) > limit:
            raise ValueError(f"{x} is too long")
        return x + 1

    with pytest.warns(UserWarning, match="traced"):
        np.testing.assert_array_equal(talks(X, 3), X + 1)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="traced"):
        talks(X, 1)
    assert "x is <traced float64" in capsys.readouterr().out and "eagerly <traced" in caplog.text


def class_tests(torch):
    dispatched = functools.singledispatch(lambda x: False)
    dispatched.register(torch.Tensor, lambda x: True)
    return [
        lambda x: isinstance(x, torch.Tensor),
        lambda x: isinstance(x.sum(), (int, torch.Tensor)),
        lambda x: torch.is_tensor(x),
        lambda x: type(x) is torch.Tensor,
        lambda x: issubclass(x.__class__, torch.Tensor),
        dispatched,
    ]


def test_a_test_for_a_tensor_is_right_or_refused():
    torch = pytest.importorskip("torch")
    for test in class_tests(torch):
        fused = ng.fuse(lambda x, test=test: x * (2 if test(x) else 3))
        np.testing.assert_array_equal(fused(X), X * 3)
        with refused(TypeError, "Tensor", "x", "line"):
            fused(torch.from_numpy(X))
    either = ng.fuse(
        lambda x: x * (2 if isinstance(x, np.ndarray | torch.Tensor) and not isinstance(x, float) else 3)
    )
    np.testing.assert_array_equal(either(torch.from_numpy(X)), X * 2)


def test_a_test_for_a_subclass_is_right_or_refused():
    def by_match(x):
        match x:
            case np.recarray():
                return x * 2
        return x * 3

    for fused in map(ng.fuse, [by_match, lambda x: x * (2 if isinstance(x, np.recarray) else 3)]):
        np.testing.assert_array_equal(fused(X), X * 3)
        with refused(TypeError, "recarray", "line"):
            fused(X.view(np.recarray))


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_lists_compare_as_pythons_do(name):
    compare = getattr(operator, name)

    def function(x, a, b):
        return x * compare(a, b) + 2 * compare(a, type(a)([1, 5])) + 4 * compare(type(b)([1, 5]), b), max(
            a, b
        )[-1]

    fused = ng.fuse(function)
    for a, b in [([1, 9], [2, 0]), ([2, 0], [1, 9]), ((1, 5), (1, 5)), ((1,), (1, 0, 0))]:
        np.testing.assert_equal(fused(np.ones(2), a, b), function(np.ones(2), a, b))
    np.testing.assert_array_equal(ng.fuse(lambda a, x: compare(a, x))([0, 1, 5], X), compare([0, 1, 5], X))


def test_sequences_of_other_kinds_do_not_compare_as_arrays():
    fused = ng.fuse(lambda x, a, b: x * (a == b))
    for a, b in [(range(3), range(3)), (range(3), range(1, 4)), ([0, 1, 2], collections.deque([0, 1, 2]))]:
        np.testing.assert_array_equal(fused(X, a, b), X * (a == b))
    with refused(TypeError, "list", "tuple"):
        ng.fuse(lambda x, a, b: x * (a < b))(X, [1, 2, 3], (1, 2, 4))


def test_a_norms_order_may_be_numpys_scalar():
    fused = ng.fuse(lambda x, order, axis: np.linalg.norm(x, order, axis))
    for order in (np.int64(1), np.int64(2), np.int64(3), np.float32(np.inf)):
        np.testing.assert_allclose(fused(X, order, 0), np.linalg.norm(X, order, 0))
    np.testing.assert_allclose(fused(X, np.int64(-1), None), np.linalg.norm(X, -1))
    np.testing.assert_allclose(ng.fuse(lambda x: np.linalg.norm(x, np.int64(1), 0))(X), abs(X).sum(0))


def test_a_slice_needs_no_new_trace():
    def function(x, rows, both):
        x[rows] += 1
        return x[both].sum(0)

    fused, x = ng.fuse(function), np.arange(40.0).reshape(10, 4)
    with counted_traces() as traces:
        for start, stop in [(1, 4), (2, 7), (3, 6), (5, 8)]:
            given = slice(start, stop), np.s_[start:, :stop]
            np.testing.assert_array_equal(fused(x.copy(), *given), function(x.copy(), *given))
    assert len(traces) == 1
    for rows in (slice(None), slice(-3, None), slice(8, 1, -2), slice(np.int64(2), 99, 3), slice(4, 4)):
        np.testing.assert_array_equal(fused(x.copy(), rows, rows), function(x.copy(), rows, rows))
        by_python = ng.fuse(lambda x, rows: x * sum([1, 2, 4, 8, 16][rows]) + rows.indices(7)[1])
        np.testing.assert_array_equal(by_python(x, rows), by_python.__wrapped__(x, rows))
