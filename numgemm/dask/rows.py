"""Applies a function of rows to Dask arrays, block by block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from numgemm.core.dtypes import DType
from numgemm.dask.arrays import aligned, blockwise


class RowResult(NamedTuple):
    dtype: DType
    length: int | None  # of its rows. None if it has just the outer axes


def by_blocks(
    name: str,
    function: Callable[..., Sequence[Any]],
    arguments: Sequence[Any],
    results: Sequence[RowResult],
    whole_rows: bool = True,
    outer_only: Container[int] = (),
) -> list[da.Array]:
    """The results of `function(*blocks)`, which runs once for each block of the arguments' outer axes.

    Those axes broadcast, and every result has them all. Each Dask argument comes with its last axis whole,
    but for those whose places are `outer_only`, which lack it. Without `whole_rows` all axes are outer.
    """
    pairs = [
        (_with_whole_rows(x), (*range(1 - x.ndim, 0), place))  # rows may differ in length
        if isinstance(x, da.Array) and whole_rows and x.ndim and place not in outer_only
        else aligned(x)
        for place, x in enumerate(arguments)
    ]
    outer = tuple(sorted({axis for _, axes in pairs for axis in axes or () if axis < 0}))
    together = blockwise(name, functools.partial(_on_blocks, function), outer, pairs, results[0].dtype)
    picked = []
    for index, (dtype, length) in enumerate(results):
        new_axes = {} if length is None else {0: length}
        axes = (*outer, *new_axes)
        pick = functools.partial(_pick, index, len(axes))
        picked.append(blockwise(f"{name}-result", pick, axes, [(together, outer)], dtype, new_axes=new_axes))
    return picked


def _with_whole_rows(x: da.Array) -> da.Array:
    """Longer rows make for fewer in a block."""
    if x.numblocks[-1] == 1:
        return x
    return x.rechunk(dict.fromkeys(range(x.ndim - 1), "auto" if x.size else -1) | {x.ndim - 1: -1})


def _on_blocks(function: Callable[..., Sequence[Any]], *blocks: Any) -> tuple[Any, ...]:
    """An axis that the results lack comes as a list of its blocks."""
    return tuple(function(*[x[0] if type(x) is list else x for x in blocks]))


def _pick(index: int, rank: int, results: tuple[Any, ...]) -> Any:
    return np.asarray(results[index])[(None,) * (rank - np.ndim(results[index]))]
