"""Fused functions on Dask arrays. Workers get parts of the trace, so the function runs only at the call.

`chunking` turns the trace's nodes into steps that have chunks, `regions` groups those into one task for each
block, and `programs` is what such a task runs. `moves` has the steps for which blocks must meet.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from numgemm.calls.array_types import unwrapped
from numgemm.calls.call import Call
from numgemm.capture import Traced, gathering, labels, leaves
from numgemm.capture.gathering import Given
from numgemm.capture.recorder import Leaf
from numgemm.containers.quantized import check_zero_point
from numgemm.core.errors import OtherKinds
from numgemm.cpu.sites import NUMPY
from numgemm.dask.arrays import check_destination, chunked, in_one_piece
from numgemm.dask.fused import regions
from numgemm.dask.fused.chunking import Chunker
from numgemm.dask.fused.steps import Weights, refuse
from numgemm.graph.terms import Source, Values


def call(
    traced: Traced, out: Any, out_dtype: Any, device: Any, written: Given, others: Given
) -> tuple[da.Array, ...]:
    """It raises `Stale` if the trace does not suit the leaves."""
    check_destination(out, device)
    trace, given, found = traced.trace, (*written, *others), dict[int, Any]()
    for leaf, value in given:
        found.update(enumerate(_shapes_and_numbers(leaf, value), leaf.first_input))

    def read(source: Source) -> Any:
        return found[source.input] if source.axis is None else found[source.input][source.axis]

    (values := Values(read)).check([*trace.geometry, *trace.arithmetic], trace.guards)
    for leaf, _ in written:
        write = next(x for x in trace.nodes if x.target and x.target.root.detail == leaf.first_input)
        refuse(write, f"it writes to {leaf.name}", "return a new array instead")
    labels.check_labels(traced, given)
    dtypes = gathering.result_types(Call(NUMPY), traced, out_dtype, [None] * len(trace.results))

    inputs: dict[int, Any] = {}
    for leaf, value in others:
        if leaf.format:
            inputs |= dict.fromkeys(
                range(leaf.first_input, leaf.first_input + len(leaf.kinds)),
                Weights(leaf, value, in_one_piece(value)),
            )
        elif leaf.kinds[0].rank is not None:  # type: ignore[union-attr]
            array = chunked(leaf.name, value)
            inputs[leaf.first_input] = (
                array if isinstance(array, da.Array) else da.from_array(np.array(array))
            )
    results = Chunker(values, inputs).results(trace, dtypes)
    return regions.arrays_of(results, values, device)


def _shapes_and_numbers(leaf: Leaf, value: Any) -> list[Any]:
    """For each of the leaf's inputs."""
    described: list[Any]
    if leaf.format:
        found, described = leaves.describe_weights(leaf.name, value)
        if found != leaf.format:
            raise OtherKinds
        check_zero_point("zero_point", unwrapped(getattr(value, "zero_point", None)), leaf.kinds[0].dtype)  # type: ignore[union-attr]
    else:
        described = [leaves.describe(leaf.name, value, in_memory=leaf.kinds[0].rank == 0)]  # type: ignore[union-attr]
    if tuple([x and x[0] for x in described]) != leaf.kinds:
        raise OtherKinds
    return [x and x[1] for x in described]
