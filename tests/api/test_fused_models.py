"""Fused functions in the manner of a model: numgemm's own functions, many weights and a growing cache."""

import numpy as np
import pytest

import numgemm as ng


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def onto_all(a, b, c):
    ng.matmul(a, b, out=(y := c + 1).T)
    return y


def onto_some(a, b, c):
    ng.matmul(a[1:], b, out=(y := c + 1)[1:])
    return y


def accumulated(a, b, c):
    return ng.matmul(a, b, post_ops=[ng.Accumulate()], out=c + 1)


def onto_an_operand(a, b, c):
    return ng.matmul(y := c + 1, b, out=y)


@pytest.mark.parametrize("function", [onto_all, onto_some, accumulated, onto_an_operand])
def test_out_is_filled_only_where_its_old_elements_matter(function):
    arrays, fused = [normal(8, 8, seed=seed) for seed in range(3)], ng.fuse(function)
    np.testing.assert_allclose(fused(*arrays), function(*arrays), atol=1e-5)
    assert (len(fused.explain(*arrays).splitlines()) == 2) == (function is onto_all)
