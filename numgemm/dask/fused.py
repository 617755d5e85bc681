"""Fused functions on Dask arrays. Workers get the trace, so the function runs only where it is called."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da

from numgemm.calls.call import Call
from numgemm.core.dtypes import DType
from numgemm.core.formula import Step
from numgemm.core.strides import Shape
from numgemm.cpu.sites import NUMPY
from numgemm.dask.arrays import check_destination, chunked, stand_in
from numgemm.dask.rows import RowResult, by_blocks
from numgemm.lowering import fusion
from numgemm.lowering.fusion import Role
from numgemm.lowering.traces import Scalars, Trace, shapes_of
from numgemm.ops.fuse import Traces, check_labels, gather_arguments, kind_of, label, result_types


def call(traces: Traces, out: Any, out_dtype: Any, device: Any, names: Sequence[str], *given: Any) -> Any:
    check_destination(out, device)
    values = [chunked(label(i, names, len(given)), x) for i, x in enumerate(given)]
    check = Call(NUMPY)
    described = gather_arguments(check, names, [*map(stand_in, values)])
    traced, order = traces.find([kind_of(check, x) for x in described], names)
    check_labels(traced, order, names, given)
    values = [values[i] for i in order] + [
        chunked("an array that it closes over", x) for x in traced.captured
    ]
    dtypes = result_types(check, traced, out_dtype, [None] * len(traced.trace.results))
    shapes = shapes_of(traced.trace, [getattr(x, "shape", ()) for x in values])
    scalars = Scalars(traced.trace, shapes, [described[i] for i in order])
    scalars.extend(check.numbers + scalars.lengths)  # a bad one raises now
    trace = _with_lengths(traced.trace, shapes)

    results = _together(trace, shapes, values, dtypes, device)
    if results is None:
        results = [
            _alone(trace._replace(results=(result,)), shapes, values, dtype, device)
            for result, dtype in zip(trace.results, dtypes, strict=True)
        ]
    return traced.collect(*results)


def _with_lengths(trace: Trace, shapes: dict[int, Shape]) -> Trace:
    """A block need not have whole rows."""
    steps = list(trace.steps)
    for term in shapes:
        if steps[term].op == "python_length":
            length = shapes[steps[term].arguments[0]][-1]
            steps[term] = Step("python_constant", steps[term].dtype, (), (repr(length), length))
    return trace._replace(steps=tuple(steps))


def _needed(trace: Trace, values: Sequence[Any]) -> list[Any]:
    read = {trace.steps[x].detail for x in trace.live() if trace.steps[x].op in ("load", "python_argument")}
    return [x if place in read else None for place, x in enumerate(values)]


def _together(
    trace: Trace, shapes: dict[int, Shape], values: Sequence[Any], dtypes: tuple[DType, ...], device: Any
) -> list[da.Array] | None:
    """None unless the results have the same outer axes, and each argument lines up with those in one way."""
    uses = [
        (trace.steps[term], role)
        for term, role in fusion.uses(trace.steps, map(fusion.natural_use, trace.results))
    ]
    reduces = any(step.op == "reduce" for step, _ in uses)
    outer_only: set[Any] = {step.detail for step, role in uses if step.op == "load" and role is Role.DROPPED}
    for step, role in uses:
        if step.op == "reduce" if role is Role.DROPPED else step.op == "load" and step.detail in outer_only:
            return None
    found = [(shapes[x.term], reduces and not x.is_reduced) for x in trace.results]
    if len({shape[: len(shape) - has_rows] for shape, has_rows in found}) > 1 or ((), True) in found:
        return None
    results = [
        RowResult(t, shape[-1] if has_rows else None)
        for t, (shape, has_rows) in zip(dtypes, found, strict=True)
    ]
    function = functools.partial(_block, trace, dtypes, device)
    return by_blocks("fuse", function, _needed(trace, values), results, reduces, outer_only)


def _alone(
    trace: Trace, shapes: dict[int, Shape], values: Sequence[Any], dtype: DType, device: Any
) -> da.Array:
    if results := _together(trace, shapes, values, (dtype,), device):
        return results[0]
    whole = dask.delayed(functools.partial(_whole, trace, dtype, device))(*_needed(trace, values))
    return da.from_delayed(whole, shapes[trace.results[0].term], dtype)


def _block(trace: Trace, dtypes: tuple[DType, ...], device: Any, *blocks: Any) -> tuple[Any, ...]:
    call = Call(NUMPY, device)
    call.wrap = lambda *results: results
    arguments = tuple(gather_arguments(call, (), blocks))
    return call.ask(fusion.lower, fusion.Request(trace, arguments, (None,) * len(dtypes), dtypes)).run()


def _whole(trace: Trace, dtype: DType, device: Any, *arrays: Any) -> Any:
    return _block(trace, (dtype,), device, *arrays)[0]
