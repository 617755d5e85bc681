"""Runs a call on a back end and holds it to the oracle, element by element and byte by byte."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest

import numgemm as ng
from numgemm import capture
from tests import oracle
from tests.backends import instruction_sets, leaves
from tests.operands import memory_of, poisoned


def tiers(every_unit=(), one_isa=(), exhaustive=(), *, every_isa=(), slow=()):
    """Parameters by how often they run: see conftest.py. Each is listed once, in its most frequent tier."""
    marked = {}
    for cases, marks in (
        (every_isa, pytest.mark.every_isa),
        (every_unit, ()),
        (one_isa, pytest.mark.one_isa),
        (slow, (pytest.mark.one_isa, pytest.mark.slow)),
        (exhaustive, pytest.mark.exhaustive),
    ):
        for case in cases:
            marked.setdefault(case, pytest.param(*case if isinstance(case, tuple) else [case], marks=marks))
    return list(marked.values())


def best_of_units():
    """The best instruction set of each vector unit, with its marks: see conftest.py."""
    names = {isa.unit: name for name, isa in reversed(instruction_sets().items())}.values()
    best = next(iter(instruction_sets()))
    return [(name, () if name == best else pytest.mark.slow) for name in names]


@contextlib.contextmanager
def untouched(arguments, but=None):
    """Fails if the block changes any byte of the arrays' allocations, other than the elements of `but`."""
    arrays = [x for x in leaves(arguments) if isinstance(x, np.ndarray) and x.dtype != object]
    before = [memory_of(x).copy() for x in arrays]
    if but is not None:
        but = but.view(f"u{but.itemsize}")  # copies of floats may change a NaN's bits
        old = but.copy()
    yield
    if but is not None:
        new = but.copy()
        but[...] = old
    for x, memory in zip(arrays, before, strict=True):
        changed = np.flatnonzero(memory_of(x) != memory) - (x.ctypes.data - memory_of(x).ctypes.data)
        assert not changed.size, f"stray writes at bytes {changed[:8]} from the start of a {x.shape} array"
    if but is not None:
        but[...] = new


def check(backend, function, expected, *args, out=None, **kwargs):
    """Checks a call into `out`; or, without one, both a new result and one into a poisoned `out`."""
    try:
        if out is None:
            with untouched([args, kwargs]):
                expected.check(backend.call(function, *args, **kwargs))
            out = poisoned(expected.shape, expected.dtype)
        with untouched([args, kwargs, out], but=out):
            result = backend.call(function, *args, out=out, **kwargs)
        assert result is out, "the call did not return its out"
        expected.check(out)
    except Exception as error:
        # Tests sweep many shapes in a loop, so say which one this was.
        for x in leaves([args, kwargs, out]):
            if isinstance(x, np.ndarray):
                error.add_note(f"with {x.dtype} {x.shape}, strides {x.strides}")
        raise
    return out


def check_matmul(backend, a, b, **kwargs):
    return check(backend, ng.matmul, oracle.matmul(a, b, **kwargs), a, b, **kwargs)


def check_conv(backend, a, b, **kwargs):
    return check(backend, ng.conv, oracle.conv(a, b, **kwargs), a, b, **kwargs)


def check_indexed(backend, a, b, index, **kwargs):
    return check(
        backend, ng.indexed_matmul, oracle.indexed_matmul(a, b, index, **kwargs), a, b, index, **kwargs
    )


def check_attention(backend, q, k, v, **kwargs):
    return check(backend, ng.attention, oracle.attention(q, k, v, **kwargs), q, k, v, **kwargs)


def check_binary(backend, op, x, y, **kwargs):
    return check(backend, ng.binary, oracle.binary(op, x, y, **kwargs), op, x, y, **kwargs)


def check_sum(backend, arrays, **kwargs):
    return check(backend, ng.sum, oracle.sum(arrays, **kwargs), arrays, **kwargs)


def assert_same_bits(x, y):
    assert (x.dtype, x.shape) == (y.dtype, y.shape)
    np.testing.assert_array_equal(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}"))


@contextlib.contextmanager
def counted_traces():
    """Gives a list that grows with each trace of a fused function."""
    with mock.patch.object(capture, "trace", wraps=capture.trace) as trace:
        yield trace.call_args_list


BAD_ARGUMENT = (TypeError, ValueError)


@contextlib.contextmanager
def refused(error_type, *mentions, out=None):
    """The block raises `error_type` and leaves `out` as it was.

    The message holds each of `mentions` as a whole word or number, or one of them where they are "x|y".
    """
    with untouched([out]), pytest.raises(error_type) as caught:
        yield
    message = str(caught.value)
    for mention in mentions:
        pattern = "|".join(re.escape(choice) for choice in str(mention).split("|"))
        assert re.search(rf"(?<![^\W_])({pattern})(?![^\W_])", message), f"{mention} is not in: {message}"
