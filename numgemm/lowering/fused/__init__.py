"""Lowers a trace: its schedule's kernels become problems, for one call's sizes and strides."""

from __future__ import annotations

from typing import NamedTuple

from numgemm.core.dtypes import DType
from numgemm.core.strides import NUMPY_DIMENSIONS
from numgemm.graph.fusion import schedule_for
from numgemm.graph.kernels import Kernel, Thresholds
from numgemm.graph.results import Wishes
from numgemm.graph.terms import Source, Values
from numgemm.graph.traces import Trace
from numgemm.lowering.fused.arithmetic import Arithmetic
from numgemm.lowering.fused.launches import Launcher
from numgemm.lowering.fused.memory import Memory
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination, require_distinct_elements


class Request(NamedTuple):
    trace: Trace
    arguments: tuple[Argument | None, ...]  # for each of its inputs
    outs: tuple[Operand | None, ...]
    dtypes: tuple[DType, ...]
    thresholds: Thresholds


def lower(program: Program, request: Request) -> None:
    lower_kernels(program, request)


def lower_kernels(program: Program, request: Request) -> list[Kernel | None]:
    """Gives the kernel that each launch comes of. It raises `Stale` if the sizes do not suit the trace."""
    trace, arguments, outs, dtypes, thresholds = request
    integers = dict(zip(trace.steering, program.inputs.integers, strict=True))

    def read(source: Source) -> int:
        if source.axis is None:
            return integers[source.input]
        return program.shapes[arguments[source.input].place][source.axis]  # type: ignore[union-attr]

    (values := Values(read)).check(trace.geometry, trace.guards)
    names = {x.place: number for number, x in enumerate(arguments) if isinstance(x, Operand)}
    names |= {x.place: ~slot for slot, x in enumerate(outs) if x is not None}
    # The outs were found to share no byte with each other.
    overlaps = [x for x in program.inputs.overlaps if x.operand not in outs and x.operand.place in names]
    pairs = frozenset([(names[x.out.place], names[x.operand.place]) for x in overlaps])
    wishes = Wishes(dtypes, tuple([x is not None for x in outs]), pairs, thresholds)
    schedule = schedule_for(trace, wishes, values)

    memory = Memory(program, schedule, values, arguments, overlaps)
    program.inputs = program.inputs._replace(overlaps=())  # Each kernel sees to them itself.
    for result, node, out in zip(trace.results, schedule.results, outs, strict=True):
        target = destination(
            program, out, memory.sizes(result.node.shape), node.dtype, most_dimensions=NUMPY_DIMENSIONS
        )
        memory.put(node, memory.as_dense(target, node) if out is None else target)
    for written in [arguments[number] for number in trace.written]:
        assert isinstance(written, Operand)
        require_distinct_elements(program.shape(written), program.strides[written.place], written.dtype)
        program.outs.append(written)

    if (arithmetic := schedule.formulas.get(Arithmetic)) is None:
        arithmetic = schedule.formulas[Arithmetic] = Arithmetic(trace, arguments)
    program.lengths = [values[x] for x in arithmetic.lengths]
    program.arithmetic = arithmetic.extend if arithmetic.has_work else None
    return Launcher(memory, arithmetic).launch_all()
