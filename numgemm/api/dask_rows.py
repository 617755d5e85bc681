"""Applies a function of rows to Dask arrays, block by block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from numgemm.api import dask_blocks
from numgemm.core.dtypes import DType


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
    pairs: list[Any] = []
    for place, x in enumerate(arguments):
        if not isinstance(x, da.Array):
            pairs += x, None
        elif whole_rows and x.ndim and place not in outer_only:
            pairs += _with_whole_rows(x), (*range(1 - x.ndim, 0), place)  # rows may differ in length
        else:
            pairs += x, tuple(range(-x.ndim, 0))
    outer = tuple(sorted({axis for axes in pairs[1::2] for axis in axes or () if axis < 0}))
    task = functools.partial(dask_blocks.on_one_thread, functools.partial(_on_blocks, function))
    meta = np.empty((0,) * len(outer), results[0].dtype)
    together = da.blockwise(task, outer, *pairs, token=f"numgemm-{name}", dtype=meta.dtype, meta=meta)
    picked = []
    for index, (dtype, length) in enumerate(results):
        new_axes = {} if length is None else {0: length}
        axes = (*outer, *new_axes)
        pick, meta = functools.partial(_pick, index, len(axes)), np.empty((0,) * len(axes), dtype)
        options = {"token": f"numgemm-{name}-result", "dtype": dtype, "meta": meta, "new_axes": new_axes}
        picked.append(da.blockwise(pick, axes, together, outer, **options))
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
