"""Holds a fused function to the plain one: its results, their types, and what it writes."""

import copy
import warnings

import numpy as np
import pytest

import numgemm as ng

needs_numpy_2 = pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 has other types, so it is no oracle")


def normal(*shape, dtype="float64", seed=0):
    real, imag = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def plainly(function, *arguments):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return function(*arguments)


def assert_alike(found, expected, name="the result", floor=1):
    """Within 64 units in the last place of the element, or of `floor` if that is larger."""
    if isinstance(expected, dict | list | tuple):
        assert type(found) is type(expected) and len(found) == len(expected), name
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(found[key], expected[key], f"{name}[{key!r}]", floor)
    elif expected is None or isinstance(expected, np.dtype):
        assert found == expected, name
    else:
        expected = np.asarray(expected)[()]  # A result with no axes is always a scalar.
        assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape), (
            name
        )
        if expected.dtype.kind not in "fc":
            return np.testing.assert_array_equal(found, expected, name)
        limits, is_finite = np.finfo(expected.dtype), np.isfinite(expected)
        for part in (np.real, np.imag):
            np.testing.assert_array_equal(
                part(found)[~is_finite & ~np.isfinite(part(expected))],
                part(expected)[~is_finite & ~np.isfinite(part(expected))],
                name,
            )
        with np.errstate(all="ignore"):
            ours, theirs = (np.asarray(x, "complex128")[is_finite] for x in (found, expected))
            size = np.maximum(np.maximum(abs(theirs.real), abs(theirs.imag)), max(floor, limits.tiny))
            is_close = abs(ours - theirs) <= float(limits.eps) * 64 * size
        assert is_close.all(), f"{name}: {ours[~is_close][:4]} for {theirs[~is_close][:4]}"


def agrees(function, *arguments, backend=None, floor=1):
    theirs, fused = copy.deepcopy(arguments), ng.fuse(function)
    expected = plainly(function, *theirs)
    found = tuple(x[()] for x in backend.call(fused, *arguments)) if backend else fused(*arguments)
    assert_alike(found, expected, floor=floor)
    for place, (ours, their) in enumerate(zip(arguments, theirs, strict=True)):
        if isinstance(ours, np.ndarray | dict):
            assert_alike(ours if isinstance(ours, dict) else ours[()], their, f"argument {place}", floor)


def fails_alike(function, *arguments):
    with pytest.raises((ValueError, TypeError, IndexError)) as expected:
        plainly(function, *copy.deepcopy(arguments))
    with pytest.raises(next(x for x in expected.type.__mro__ if x.__module__ == "builtins")) as found:
        ng.fuse(function)(*arguments)
    assert "cannot be fused" not in str(found.value)
