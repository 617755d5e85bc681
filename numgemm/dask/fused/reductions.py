"""Reductions across chunks: each block gives partial results, and a tree of tasks merges them.

A variance and the place of an extreme read their array twice in a trace. Dask would keep every block until
the second pass, so here they take one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from numgemm.core.dtypes import FLOAT64, DType
from numgemm.core.formula import MAXIMUM, MINIMUM, SUM, Reduction
from numgemm.dask.arrays import aligned, blockwise
from numgemm.dask.fused.steps import Step
from numgemm.graph.terms import Values

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

State = tuple[Any, ...]  # A block of each partial result. The last becomes the whole result.


def tree(reduction: Reduction, partial: Step) -> Step:
    return _merged(functools.partial(_combine, UFUNCS[reduction.combine]), partial)


def in_one_pass(
    x: Step, fold: tuple[Reduction, Any], partial: Callable[..., Step], values: Values
) -> Step | None:
    """The fold of `x`, if it is one of the two. `programs.py` has the ops that `partial` is given."""
    reduction, axes = fold
    if reduction == SUM and x.op == "mul" and x.arguments[0] is x.arguments[1] and x.arguments[0].op == "sub":
        source, mean = x.arguments[0].arguments
        total, count = mean.arguments if mean.op == "div" else (mean, mean)
        is_count = count.op == "number" and values[count.detail] == math.prod([x.sizes[i] for i in axes])
        if is_count and _is_fold(total, source, axes, SUM):
            moments = [partial(op, x.dtype, source) for op in ("count", "pivot", "deviations", "squares")]
            return _merged(_merge_moments, *moments)
    if reduction == MINIMUM and x.op == "select" and x.arguments[2].op == "constant":
        wins, places, nowhere = x.arguments
        equals, is_nan = wins.arguments if wins.op == "bitwise_or" else (wins, None)
        if equals.op == "eq" and equals.arguments[0].sizes == x.sizes and nowhere.detail >= 2**62:
            source, best = equals.arguments
            has_nans = is_nan is not None and is_nan.op == "ne" and [*is_nan.arguments] == [source] * 2
            for extreme in (MAXIMUM, MINIMUM):
                if _is_fold(best, source, axes, extreme) and (
                    has_nans or (is_nan is None and source.dtype.kind in "iu")
                ):
                    first = partial("place", x.dtype, source, places, nowhere)
                    first.detail = extreme, axes
                    (own := partial("fold", source.dtype, source)).detail = first.detail
                    return _merged(functools.partial(_merge_places, UFUNCS[extreme.combine]), own, first)
    return None


def _is_fold(x: Step, source: Step, axes: Any, reduction: Reduction) -> bool:
    partial = x.arguments[-1] if x.op == "tree" else x
    return partial.op == "fold" and partial.detail == (reduction, axes) and partial.arguments[0] is source


def _merged(merge: Callable[[State, State], State], *partials: Step) -> Step:
    last = partials[-1]
    move = functools.partial(_tree, merge, rank := len(last.shape))
    return Step("tree", last.dtype, last.shape, last.chunks[:rank], partials, move=move)


def _tree(merge: Callable[[State, State], State], rank: int, *partials: da.Array) -> da.Array:
    dtype, reduced = partials[-1].dtype, tuple(range(rank, partials[-1].ndim))
    states = blockwise("partial", _state, aligned(partials[0])[1], [*map(aligned, partials)], dtype)
    combine = functools.partial(_merge_all, merge)
    options = {"axis": reduced, "keepdims": True, "dtype": dtype, "concatenate": False, "meta": states._meta}
    total = da.reduction(
        states, combine, functools.partial(_finish, merge, dtype), combine=combine, **options
    )
    return total[(..., *[0] * len(reduced))]


# The rest runs on the workers.


def _state(*blocks: Any) -> State:
    return blocks


def _merge_all(merge: Callable[[State, State], State], states: Any, **_: Any) -> State:
    if type(states) is not list:
        return states
    with np.errstate(all="ignore"):
        return functools.reduce(merge, [_merge_all(merge, x) for x in states])


def _finish(merge: Callable[[State, State], State], result_type: DType, states: Any, **_: Any) -> Any:
    with np.errstate(all="ignore"):
        return _merge_all(merge, states)[-1].astype(result_type, copy=False)


def _combine(ufunc: np.ufunc, x: State, y: State) -> State:
    return (ufunc(x[0], y[0]),)


def _merge_moments(x: State, y: State) -> State:
    """Each has a count, a pivot near its mean, and the sums of deviations from that and of their squares."""
    x, y = (tuple([z.astype(FLOAT64) for z in state]) for state in (x, y))
    count = x[0] + y[0]
    pivot = x[1] + (x[2] + y[2] + y[0] * (y[1] - x[1])) / count
    deviations = squares = 0
    for own_count, own_pivot, first, second in (x, y):
        shift = own_pivot - pivot
        deviations += first + own_count * shift
        squares += second + shift * (2 * first + own_count * shift)
    return count, pivot, deviations, np.maximum(squares, 0)


def _merge_places(extreme: np.ufunc, x: State, y: State) -> State:
    best = extreme(x[0], y[0])
    x_wins, y_wins = ((z[0] == best) | (z[0] != z[0]) for z in (x, y))
    return best, np.where(x_wins & y_wins, np.minimum(x[1], y[1]), np.where(x_wins, x[1], y[1]))
