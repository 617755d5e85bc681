"""Masked reads and writes, and writes to one element of each row."""

import numpy as np
import pytest

import numgemm as ng
from tests.capture.agreeing import agrees, fails_alike, normal

ROWS = np.array([True, False, True, True, False])


def test_a_selection_feeds_a_masked_write():
    def function(x, y, mask):
        y[x > 0] = np.sqrt(x[x > 0]) * y[x > 0]
        x[mask] += 1
        y[mask, 1] = x[mask][:, 2]
        y[~mask] = [1, 2, 3, x[0, 0]]

    agrees(function, normal(5, 4), normal(5, 4, seed=1), ROWS)


@pytest.mark.slow
def test_a_selection_feeds_reductions():
    def function(x, mask):
        kept, none = x[mask], x[x > 9]
        x[...] = 0  # A selection is a copy.
        return (
            kept.mean(0),
            kept.sum(1).std(ddof=1),
            len(kept),
            none.mean(keepdims=True),
            none.max(initial=-1),
        )

    agrees(function, normal(5, 4), ROWS)


@pytest.mark.slow
def test_a_mask_that_is_closed_over_takes_any_values():
    def function(x):
        x[ROWS] = x[ROWS][::-1] * 2

    agrees(function, normal(5, 4))
    fails_alike(lambda x: x.__setitem__(ROWS, x[:2]), normal(5, 4))


def with_a_changed_mask(x, mask):
    kept = x[mask]
    mask[...] = ~mask
    x[mask] = kept


def with_another_mask(x, mask):
    x[mask] = x[~mask]


@pytest.mark.parametrize(
    "function",
    [
        with_a_changed_mask,
        with_another_mask,
        lambda x, mask: x[mask],
        lambda x, mask: x[mask][0],
        lambda x, mask: (x[mask] + x[~mask]).sum(),
        lambda x, mask: (x[mask] + x[:3]).sum(),
        lambda x, mask: (x[mask] * [1, 2, 3]).sum(),
        lambda x, mask: x[mask].cumsum().sum(),
        lambda x, mask: x[mask].argmax(),
        lambda x, mask: x[mask].max(),
        lambda x, mask: x[mask] @ x[mask],
        lambda x, mask: [y for y in x[mask]],
    ],
)
def test_any_other_use_of_a_selection_is_refused(function):
    with pytest.raises(TypeError, match="cannot be fused.*mask"):
        ng.fuse(function)(normal(5), ROWS.copy())


def test_a_mask_must_match():
    fails_alike(lambda x, mask: x[mask].sum(), normal(4), ROWS)


@pytest.mark.slow
def test_one_element_of_each_row_is_written():
    def function(x, labels):
        x[np.arange(len(labels)), labels] -= 1
        x[range(2), labels[:2]] = 7

    agrees(function, normal(5, 4), np.array([3, 0, -1, 2]))
    fails_alike(function, normal(5, 4), np.array([3, 0, 4, 2]))
    fails_alike(function, normal(3, 4), np.array([3, 0, 1, 2]))
