"""What a fused call would launch, as a table; and the compiling of all that it could launch."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from numgemm.api import repeat_keys
from numgemm.calls.call import Call
from numgemm.core.dtypes import NIBBLES
from numgemm.core.problems import Attention, Convolution, Indexed, Problem, Product, Rows, Selection
from numgemm.graph import costs
from numgemm.graph.kernels import Kernel, Thresholds
from numgemm.graph.nodes import Line
from numgemm.lowering import elementwise, fused, rows
from numgemm.lowering.program import Program
from numgemm.lowering.results import lower

_ENDLESS = 2**62


def explain(call: Call) -> str:
    origins: list[Kernel | None] = []

    def lower_with_origins(program: Program, request: fused.Request) -> None:
        origins.extend(fused.lower_kernels(program, request))

    program = lower(lower_with_origins, call.request, call.inputs())
    table = [("launch", "lines", "route", "bytes stored")]
    for number, (work, kernel) in enumerate(zip(program.work, origins, strict=False), 1):
        lines = _spans(kernel.lines if kernel else ())
        table.append(
            (str(number), lines, call.site.implementation(work.problem), f"{_bytes_stored(work.problem):,}")
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join([row[0].rjust(widths[0]), *map(str.ljust, row[1:3], widths[1:3]), row[3].rjust(widths[3])])
        for row in table
    )


def _spans(lines: Iterable[Line | None]) -> str:
    """Such as `heat.py:4-6,9`."""
    files: dict[str, list[list[int]]] = {}
    for path, line in sorted(filter(None, lines)):
        spans = files.setdefault(os.path.basename(path), [])
        if spans and spans[-1][1] + 1 >= line:
            spans[-1][1] = line
        else:
            spans.append([line, line])
    listed = [
        f"{name}:{','.join([f'{a}-{b}' if a < b else str(a) for a, b in spans])}"
        for name, spans in files.items()
    ]
    return " ".join(listed) or "(a copy)"


def _elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    return math.prod([size for size, stride in zip(shape, strides, strict=True) if stride])


def _bytes_stored(problem: Problem) -> int:
    if isinstance(problem, Selection):
        product = problem.product
        return math.prod((*product.batch, product.m, problem.kept)) * (product.dtypes[0].itemsize + 8)
    if isinstance(problem, Convolution | Indexed):
        problem = problem.product
    if isinstance(problem, Product):
        return math.prod((*problem.batch, problem.m, problem.n)) * problem.dtypes[0].itemsize
    if isinstance(problem, Attention):
        return math.prod((*problem.batch, problem.heads, problem.m, problem.e)) * problem.dtypes[0].itemsize
    count = sum(step.op == "write" for step in problem.formula) if isinstance(problem, Rows) else 1
    return sum(
        _elements(problem.shape, problem.strides[slot]) * problem.dtypes[slot].itemsize
        for slot in range(count)
    )


def prepare(call: Call) -> None:
    """Each kernel serves any size, but large arrays get other kernels than small ones, and some copies."""
    ways = [Thresholds(_ENDLESS, _ENDLESS)]
    for large, slab_bytes in itertools.product((0, _ENDLESS), (0, _ENDLESS)):
        ways += [
            Thresholds(large, slab_bytes, x)
            for x in range(1, costs.MOST_UNROLLED_SIZE + 2)
            if x == 1 or not large
        ]
    problems: dict[Any, Problem] = {}
    for thresholds in [call.request.thresholds, *ways]:
        program = lower(_with_copies, call.request._replace(thresholds=thresholds), call.inputs())
        problems |= {_kind(work.problem): work.problem for work in program.work}
    for problem in problems.values():
        call.site.prepare_all(problem)
    repeat_keys.walk()


def _kind(problem: Any) -> Any:
    """All but its sizes and strides, though their number stays."""
    if isinstance(problem, Selection):
        return _kind(problem.product), problem[1:]
    if isinstance(problem, Convolution | Indexed):  # whose sizes have a say in their kernels
        return problem
    sizes = {name: None for name in ("shape", "batch", "m", "n", "k") if name in problem._fields}
    return problem._replace(strides=len(problem.strides[0]), **sizes)


def _with_copies(program: Program, request: fused.Request) -> None:
    """Strides decide whether an array is copied, and whether a fold over several axes takes two steps."""
    fused.lower(program, request)
    for dtype in {x.dtype for work in program.work for x in work.operands} - NIBBLES:
        elementwise.copy(program, program.new((2,), dtype), program.new((2,), dtype))
    for node in request.trace.nodes:
        if node.op == "fold" and len(node.detail[1]) > 1:
            rows.combine(
                program, program.new((2, 2), node.dtype), 1, program.new((2,), node.dtype), node.detail[0]
            )
