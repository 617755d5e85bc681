"""Reductions across chunks: each block gives partial results, and a tree of tasks merges them.

A variance, a softmax's divisor and the place of an extreme read their array twice in a trace. Dask would keep
every block until the second pass, so here they take one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from numgemm.core.dtypes import FLOAT64, FLOATS, DType
from numgemm.core.formula import MAXIMUM, MINIMUM, SUM, Reduction
from numgemm.dask.arrays import aligned, blockwise
from numgemm.dask.fused.steps import Step
from numgemm.graph.terms import Values

_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

Fold = tuple[Reduction, Sequence[int]]
# It makes a step that reduces each block alone, from an op of `programs.py`, a type, a detail and arguments.
Partial = Callable[..., Step]
State = tuple[Any, ...]  # A block of each partial result. The last becomes the whole result.


def tree(reduction: Reduction, partial: Step) -> Step:
    return _merged(functools.partial(_combine, _UFUNCS[reduction.combine]), partial)


def in_one_pass(x: Step, fold: Fold, partial: Partial, values: Values) -> Step | None:
    """The fold of `x`, if it is one of the three."""
    reduction, axes = fold
    if reduction == MINIMUM and x.op == "select":
        return _place_of_extreme(x, axes, partial)
    if (
        reduction != SUM
        or x.op not in ("mul", "exp")
        or len({*x.arguments}) > 1
        or x.arguments[0].op != "sub"
    ):
        return None
    source, centre = x.arguments[0].arguments
    if x.op == "exp" and _is_fold(centre, source, axes, MAXIMUM):
        peak = partial("fold", x.dtype, (MAXIMUM, axes), source)
        return _merged(_merge_powers, peak, partial("powers", x.dtype, axes, source))
    if x.op == "mul" and centre.op == "div" and _is_fold(centre.arguments[0], source, axes, SUM):
        divisor = centre.arguments[1]
        if divisor.op == "number" and values[divisor.detail] == math.prod([x.sizes[i] for i in axes]):
            ops = "count", "pivot", "deviations", "squares"
            return _merged(_merge_moments, *[partial(op, x.dtype, axes, source) for op in ops])
    return None


def _place_of_extreme(x: Step, axes: Sequence[int], partial: Partial) -> Step | None:
    wins, places, nowhere = x.arguments
    equals, is_nan = wins.arguments if wins.op == "bitwise_or" else (wins, None)
    if equals.op != "eq" or equals.sizes != x.sizes or nowhere.op != "constant":
        return None
    source, best = equals.arguments
    nan_test = ("ne", source, source) if source.dtype in FLOATS else None
    if (
        (is_nan and (is_nan.op, *is_nan.arguments)) != nan_test
        or not _counts(places)
        or nowhere.detail < 2**62
    ):
        return None
    for fold in (MAXIMUM, axes), (MINIMUM, axes):
        if _is_fold(best, source, axes, fold[0]):
            merge = functools.partial(_merge_places, _UFUNCS[fold[0].combine])
            own_best = partial("fold", source.dtype, fold, source)
            return _merged(merge, own_best, partial("place", x.dtype, fold, source, places, nowhere))
    return None


def _counts(x: Step) -> bool:
    return x.op == "iota" or (x.op == "view" and _counts(x.arguments[0]))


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
    if type(states) is not list:  # Dask tries it on an empty array.
        return states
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


def _merge_powers(x: State, y: State) -> State:
    """Each has a peak, and the sum of the exponentials of the distances from that."""
    peak = np.maximum(x[0], y[0])
    terms = [
        np.where((own == -np.inf) & (own < peak), 0, total * np.exp(own - peak)) for own, total in (x, y)
    ]
    return peak, terms[0] + terms[1]


def _merge_places(extreme: np.ufunc, x: State, y: State) -> State:
    best = extreme(x[0], y[0])
    x_wins, y_wins = ((z[0] == best) | (z[0] != z[0]) for z in (x, y))
    return best, np.where(x_wins & y_wins, np.minimum(x[1], y[1]), np.where(x_wins, x[1], y[1]))
