"""The full path of a fused function, once it has a trace: it gathers the leaves into a request."""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from numgemm.calls.call import Call, Held, view_as_stored, view_to_write
from numgemm.capture import Traced, for_each_result
from numgemm.capture.labels import check_labels
from numgemm.capture.leaves import parts_of
from numgemm.capture.recorder import READ, SHARED_WRITE, Kind, Leaf
from numgemm.containers.packed import PackedMatrix
from numgemm.containers.quantized import check_zero_point
from numgemm.core.arrays import Array, DeviceArray, address, may_overlap
from numgemm.core.dtypes import DType
from numgemm.core.errors import OtherKinds
from numgemm.core.site import Site
from numgemm.core.sizes import value_of
from numgemm.core.strides import extent, merge_axes
from numgemm.graph import costs
from numgemm.graph.kernels import Thresholds
from numgemm.graph.nodes import place_of
from numgemm.graph.terms import Source, Values
from numgemm.graph.traces import Trace
from numgemm.lowering import fused
from numgemm.lowering.operands import Argument, Number, Operand
from numgemm.ops.elementwise import first_home
from numgemm.ops.matmul import gather_b

# A slab stays in a CPU's caches. A GPU needs more to be busy.
_CPU_SLAB_BYTES, _GPU_SLAB_BYTES = 2**21, 2**25
_ALIGNMENT = 16

Given = Sequence[tuple[Leaf, Any]]


def home_of(given: Given) -> Site:
    """Arguments come first, and then what the function closes over."""
    ranked = sorted([(not leaf.is_argument, i) for i, (leaf, _) in enumerate(given) if leaf.source == READ])
    values = [given[i][1] for _, i in ranked]
    return first_home(
        [parts_of(x)[1][0][1] if given[i][0].format else x for x, (_, i) in zip(values, ranked, strict=True)]
    )


def gather(traced: Traced, out: Any, out_dtype: Any, call: Call, written: Given, others: Given) -> Call:
    """In the order of a repeated call's walk."""
    trace = traced.trace
    outs = _gather_outs(call, traced, out, out_dtype)
    moved = _moved_together(call, traced, written, others) if written else {}
    arguments: list[Argument | None] = [None] * sum(len(x.kinds) for x in traced.leaves)
    for leaf, value in written:
        arguments[leaf.first_input] = call.written(leaf.name, value, moved.get(id(value)))
    for leaf, value in others:
        if leaf.format:
            arguments[leaf.first_input : leaf.first_input + len(leaf.kinds)] = _weights(call, leaf, value)
        elif id(value) in moved:
            arguments[leaf.first_input] = call.add(moved[id(value)])
        else:
            if leaf.kinds[0].rank == 0 and type(value) is not Held:  # type: ignore[union-attr]
                value = Held(*view_as_stored(leaf.name, value))
            arguments[leaf.first_input] = call.argument(leaf.name, value, from_host=not leaf.is_argument)
    for leaf, _ in (*written, *others):
        if (
            tuple([kind_of(call, arguments[leaf.first_input + i]) for i in range(len(leaf.kinds))])
            != leaf.kinds
        ):
            raise OtherKinds
    _check_numbers(call, trace, arguments)
    _check_layouts(call, traced, arguments, (*written, *others))
    if "pandas" in sys.modules:
        check_labels(traced, (*written, *others))
    call.integers = tuple([call.numbers[arguments[number].place] for number in trace.steering])  # type: ignore[union-attr]
    thresholds = Thresholds(costs.LARGE, _CPU_SLAB_BYTES if call.site.device == "cpu" else _GPU_SLAB_BYTES)
    dtypes = result_types(call, traced, out_dtype, outs)
    return call.ask(fused.lower, fused.Request(trace, tuple(arguments), tuple(outs), dtypes, thresholds))


def _check_numbers(call: Call, trace: Trace, arguments: Sequence[Any]) -> None:
    """A run checks them too, but a trace for other numbers is not worth lowering."""

    def read(source: Source) -> Any:
        x = arguments[source.input]
        return call.numbers[x.place] if source.axis is None else value_of(call.shape(x)[source.axis])

    Values(read).check(trace.arithmetic, trace.guards)


def _check_layouts(call: Call, traced: Traced, arguments: Sequence[Any], given: Given) -> None:
    """The caller's strides decide whether NumPy's reshapes are views, also where kernels get a copy."""
    written = traced.trace.reshaped_and_written
    for leaf, value in given:
        if (
            not _is_array(leaf)
            or leaf.first_input not in traced.ordered_inputs
            and leaf.first_input not in written
        ):
            continue
        number, array = leaf.first_input, view_as_stored(leaf.name, value)[1]
        place = arguments[number].place
        is_copy = address(call.arrays[place]) != address(array)
        shape, strides = call.shapes[place], array.strides if is_copy else call.strides[place]
        steps = [step for size, step in zip(shape, strides, strict=True) if size > 1]
        if number in traced.ordered_inputs and any(0 < abs(x) < abs(y) for x, y in itertools.pairwise(steps)):
            line = traced.ordered_inputs[number]
        elif is_copy and number in written and _has_gaps(array):
            line = written[number]
        else:
            continue
        raise TypeError(
            f"the function cannot be fused{place_of(line)}: {SHARED_WRITE} may be a copy for the strides "
            f"of {leaf.name}: pass a C-ordered array"
        )


def _has_gaps(x: Array) -> bool:
    return merge_axes(x.shape, [x.strides])[1][0] not in ((), (x.dtype.itemsize,)) and 0 not in x.shape


def kind_of(call: Call, x: Argument | None) -> Kind | None:
    if isinstance(x, Number):  # An integer's own type follows its value.
        return Kind(np.dtype(x.weak) if x.weak else x.dtype, None, x.weak)
    return None if x is None else Kind(x.dtype, len(call.shape(x)))


def _weights(call: Call, leaf: Leaf, weights: Any) -> list[Argument | None]:
    found, ((_, values), _, *terms) = parts_of(weights)
    if found != leaf.format:
        raise OtherKinds
    if found.kind is PackedMatrix:
        if weights.device != call.site.device:
            raise ValueError(
                f"{leaf.name} was packed for {weights.device}, but the function runs on {call.site.device}: "
                f"pack it with that device="
            )
        first, sums, _ = gather_b(call, weights._values, needs_sums=False)
    else:
        first, sums = call.array(leaf.name, values), None
        call.repeatable &= not check_zero_point("zero_point", weights.zero_point, first.dtype)
    return [first, sums, *[call.term(name, value) for name, value in terms]]


def result_types(
    call: Call, traced: Traced, out_dtype: Any, outs: Sequence[Operand | None]
) -> tuple[DType, ...]:
    wanted = [call.destination(None, x)[1] for x in for_each_result(out_dtype, len(outs))]
    return tuple(
        out.dtype if out is not None else result.dtype if dtype is None else dtype
        for out, dtype, result in zip(outs, wanted, traced.trace.results, strict=True)
    )


def _gather_outs(call: Call, traced: Traced, out: Any, out_dtype: Any) -> list[Operand | None]:
    count = len(traced.trace.results)
    if out is None:
        return [None] * count
    if traced.returns is None:
        raise TypeError("out needs a function that returns an array, or a flat tuple of arrays")
    if isinstance(out, tuple) != (traced.returns is not np.ndarray):
        wanted = "an array" if traced.returns is np.ndarray else f"a tuple of {count} arrays"
        raise TypeError(f"out must be {wanted}, as the function's result is, not a {type(out).__name__}")
    if len(listed := out if isinstance(out, tuple) else (out,)) != count:
        raise ValueError(f"out has {len(listed)} arrays, but there are {count} results")
    outs = [
        call.destination(*pair)[0] for pair in zip(listed, for_each_result(out_dtype, count), strict=True)
    ]
    targets = [(place, *view_to_write("out", x)) for place, x in enumerate(listed) if x is not None]
    for (i, site, x), (j, other_site, y) in itertools.combinations(targets, 2):
        if site.device == other_site.device and may_overlap(x, y):
            if np.shares_memory(_footprint(x), _footprint(y)):
                raise ValueError(f"out[{i}] and out[{j}] overlap each other")
            call.repeatable = False  # A repeat's key does not say how they interleave.
    return outs


def _footprint(x: Array) -> Any:
    """An array at the same addresses, which must never be read."""
    described = {"shape": x.shape, "strides": x.strides, "typestr": f"|V{x.dtype.itemsize}"}
    return np.asarray(types.SimpleNamespace(__array_interface__=described | {"data": (address(x), True)}))


def _moved_together(call: Call, traced: Traced, written: Given, others: Given) -> dict[int, Array]:
    """Copies, by id, of the arrays that overlap a written one, which must do so on the device too."""
    arrays = [
        (leaf, x, *call.shared_with_cpu(*view_as_stored(leaf.name, x)))
        for leaf, x in (*written, *others)
        if _is_array(leaf)
    ]
    read_early = {leaf for step in traced.host_steps for leaf in step.plan.leaves}
    suspects = [
        x for x in arrays if x[2].device != call.site.device or not x[3].dtype.isnative or x[0] in read_early
    ]
    suspects = suspects if all(x[3].dtype.isnative for x in arrays[: len(written)]) else arrays
    groups: list[dict[int, Any]] = []
    for target, other in itertools.product(arrays[: len(written)], suspects):
        if target is other or target[2].device != other[2].device or not may_overlap(target[3], other[3]):
            continue
        is_native = target[3].dtype.isnative and other[3].dtype.isnative
        if is_native and other[0] not in read_early and other[2].device == call.site.device:
            continue
        if other[0] in read_early or not is_native or other[2].device != "cpu":
            raise TypeError(
                f"the function cannot be fused: it writes to {target[0].name}, which overlaps "
                f"{other[0].name}, and that is read from a copy"
            )
        joined = {id(x[1]): x[3] for x in (target, other)}
        for group in [x for x in groups if x.keys() & joined.keys()]:
            joined |= groups.pop(groups.index(group))
        groups.append(joined)
    return {
        key: copy
        for group in groups
        for key, copy in zip(group, _uploaded(call.site, [*group.values()]), strict=True)
    }


def _is_array(leaf: Leaf) -> bool:
    return leaf.source == READ and not leaf.format and leaf.kinds[0].rank is not None  # type: ignore[union-attr]


def _uploaded(site: Site, arrays: Sequence[Any]) -> list[Array]:
    spans = [[address(x) + end for end in extent(x.shape, x.strides, x.itemsize)] for x in arrays]
    low = min(start for start, _ in spans) // _ALIGNMENT * _ALIGNMENT
    block = np.empty(max(end for _, end in spans) - low, np.uint8)
    for x in arrays:
        if address(x) % x.itemsize or any(stride % x.itemsize for stride in x.strides):
            raise ValueError("arrays that overlap a written one must be aligned, to be copied to a device")
        np.ndarray(x.shape, x.dtype, block, address(x) - low, x.strides)[...] = x
    held: Any = site.upload(block)
    return [
        DeviceArray(held.address + address(x) - low, x.shape, x.strides, x.dtype, held.owner) for x in arrays
    ]
