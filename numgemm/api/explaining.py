"""What a fused call would launch, as a table; and the compiling of all that it could launch."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence

from numgemm.calls.call import Call
from numgemm.core.problems import Attention, Problem, Product, Rows, Selection
from numgemm.graph.nodes import Line
from numgemm.lowering import fused
from numgemm.lowering.results import lower


def explain(call: Call) -> str:
    origins: list[object] = []
    program = lower(
        lambda own, request: origins.extend(fused.lower_kernels(own, request)), call.request, call.inputs()
    )  # type: ignore[func-returns-value]
    rows = [("launch", "lines", "route", "bytes stored")]
    for number, (work, kernel) in enumerate(zip(program.work, origins, strict=False), 1):
        lines = _spans(getattr(kernel, "lines", ()))
        rows.append(
            (str(number), lines, call.site.implementation(work.problem), f"{_bytes_stored(work.problem):,}")
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].rjust(widths[0]), *map(str.ljust, row[1:3], widths[1:3]), row[3].rjust(widths[3])])
        for row in rows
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
    for program in [call.program()]:
        for problem in dict.fromkeys(work.problem for work in program.work):
            call.site.prepare_all(problem)
