"""Has a run of large elementwise steps, such as a stencil's time loop, pass over memory once.

Each sweep takes every step a slab further along its outermost axis, while the slab is in the caches. A step
lags behind those that it depends on, which the addresses alone decide. No result changes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.core.problems import Elementwise, Rows
from numgemm.core.script import Binding, BoundProblem, Script
from numgemm.core.strides import ceil_div, extent, round_up

_LEAST_STEPS, _MOST_STEPS = 3, 48  # that are large, in one wavefront
_LEAST_SLABS, _LEAST_ROWS = 3, 2
_MOST_PIECES = 8192  # of a script, each of which takes planning
_UNIT = 256  # elements, in which a long row is cut


class _Reach(NamedTuple):
    """Item i of a step touches the bytes from `low + i * stride` to `high + i * stride` of a region."""

    region: int
    is_written: bool
    low: int
    high: int
    stride: int


class _Step(NamedTuple):
    bound: BoundProblem
    axis: int
    length: int
    reaches: list[_Reach]


def interleaved(script: Script, cache_bytes: int) -> Script:
    """The script itself, if nothing is gained. `cache_bytes` are those of all the threads' own caches."""
    if script.has_overlaps or len(script.steps) < _LEAST_STEPS:
        return script
    steps: list[BoundProblem] = []
    most_slabs = _MOST_PIECES // len(script.steps)
    for is_elementwise, group in itertools.groupby(script.steps, _is_elementwise):
        run, start = list(group), 0
        is_long = is_elementwise and len(run) >= _LEAST_STEPS and most_slabs >= _LEAST_SLABS
        large = [i for i, x in enumerate(run) if 4 * _bytes_stored(x) > cache_bytes] if is_long else []
        count = ceil_div(len(large), _MOST_STEPS) if len(large) >= _LEAST_STEPS else 0
        for part in range(1, count + 1):
            end = large[len(large) * part // count - 1] + 1
            steps += _wavefront(run[start:end], cache_bytes, most_slabs)
            start = end
        steps += run[start:]
    return script if len(steps) == len(script.steps) else script._replace(steps=steps)


def _is_elementwise(step: BoundProblem) -> bool:
    problem = step.problem
    if isinstance(problem, Rows):
        return not any(x.op in ("reduce", "load_row", "column", "length") for x in problem.formula)
    return isinstance(problem, Elementwise)


def _bytes_stored(step: BoundProblem) -> int:
    assert isinstance(step.problem, Elementwise | Rows)
    return math.prod(step.problem.shape) * step.problem.dtypes[0].itemsize


def _described(bound: BoundProblem) -> tuple[_Step, list[tuple[int, int, int]]]:
    """With the array, and the first and last byte, of each reach. Their regions are still to be found."""
    problem = bound.problem
    assert isinstance(problem, Elementwise | Rows)
    shape, strides = tuple(map(int, problem.shape)), tuple([tuple(map(int, x)) for x in problem.strides])
    bindings = [Binding(x.array, int(x.offset)) for x in bound.bindings]
    axis = next((i for i, size in enumerate(shape) if size > 1), 0)
    results = max(sum(x.op == "write" for x in problem.formula), 1)
    reaches, spans = [], []
    for slot, ((array, offset), steps, dtype) in enumerate(
        zip(bindings, strides, problem.dtypes, strict=True)
    ):
        first = (*shape[:axis], 1, *shape[axis + 1 :]) if steps[axis] > 0 else shape
        low, high = (offset + x for x in extent(first, steps, dtype.itemsize))
        reaches.append(_Reach(0, slot < results, low, high, stride := max(steps[axis], 0)))
        spans.append((array, low, high + (shape[axis] - 1) * stride))
    plain = BoundProblem(problem._replace(shape=shape, strides=strides), bindings, bound.numbers)
    return _Step(plain, axis, shape[axis], reaches), spans


def _with_regions(run: Sequence[BoundProblem]) -> tuple[list[_Step], int]:
    """A region is a range of one array that no reach leaves. It also gives the bytes of them all."""
    steps, spans = zip(*map(_described, run), strict=True)
    regions: dict[tuple[int, int, int], int] = {}
    last, end, total = None, 0, 0
    for span in sorted({x for own in spans for x in own}):
        array, low, high = span
        if array != last or low >= end:
            region, last, end = len(regions), array, low
        regions[span], total, end = region, total + max(high - end, 0), max(end, high)
    for step, own in zip(steps, spans, strict=True):
        step.reaches[:] = [
            x._replace(region=regions[span]) for x, span in zip(step.reaches, own, strict=True)
        ]
    return list(steps), total


def _wavefront(run: Sequence[BoundProblem], cache_bytes: int, most_slabs: int) -> Sequence[BoundProblem]:
    steps, footprint = _with_regions(run)
    longest = max(steps, key=lambda x: _bytes_stored(x.bound)).length
    slabs = min(ceil_div(2 * footprint, cache_bytes), most_slabs, longest // _LEAST_ROWS)
    if slabs < _LEAST_SLABS or 2 * sum(map(_bytes_stored, run)) < footprint:
        return run
    # A step that covers little memory, such as a first row, goes further in each sweep.
    slab = ceil_div(max([x.length * x.reaches[0].stride for x in steps]), slabs)
    sizes = [ceil_div(slab, x.reaches[0].stride or 1) for x in steps]
    sizes = [round_up(size, _UNIT) if size > 4 * _UNIT else size for size in sizes]
    pieces, done, sweeps = [], [0] * len(steps), 0
    while any(x < step.length for x, step in zip(done, steps, strict=True)):
        # A periodic border makes each step wait for the end of the one before, so nothing would be gained.
        if (sweeps := sweeps + 1) > 2 * slabs + len(steps) * slabs // longest * 4 + 2:
            return run
        # The lowest byte of each region that an earlier step has still to read or write, and to write.
        pending: tuple[dict[int, int], dict[int, int]] = {}, {}
        for index, step in enumerate(steps):
            end = min((start := done[index]) + sizes[index], step.length)
            for region, is_written, _, high, stride in step.reaches if start < end else ():
                if (limit := pending[not is_written].get(region)) is not None:
                    end = min(end, (limit - high) // stride + 1 if stride else end if high <= limit else 0)
            if end > start:
                pieces.append(_piece(step, start, end))
                done[index] = start = end
            for region, is_written, low, _, stride in step.reaches if start < step.length else ():
                for lowest in pending[: 1 + is_written]:
                    lowest[region] = min(lowest.get(region, math.inf), low + start * stride)  # type: ignore[assignment]
    return pieces


def _piece(step: _Step, start: int, end: int) -> BoundProblem:
    (problem, bindings, numbers), axis = step.bound, step.axis
    assert isinstance(problem, Elementwise | Rows)
    shape = (*problem.shape[:axis], end - start, *problem.shape[axis + 1 :])
    moved = [
        Binding(x.array, x.offset + start * steps[axis])
        for x, steps in zip(bindings, problem.strides, strict=True)
    ]
    return BoundProblem(problem._replace(shape=shape), moved, numbers)
