"""Has a program's kernels swap the bytes of its inputs as they load them, so that no array is copied."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from numgemm.core.decoding import Decoding
from numgemm.core.formula import Formula, Step, expanded
from numgemm.core.problems import (
    OUT,
    A,
    Attention,
    B,
    Convolution,
    Elementwise,
    Gather,
    Indexed,
    Problem,
    Product,
    Rows,
    Scan,
    Selection,
)
from numgemm.lowering.program import Program


def swap_on_loading(program: Program) -> None:
    """Only the CPU is given such inputs."""
    for index, work in enumerate(program.work):
        bases = [program.views.get(x.place, (x.place,))[0] for x in work.operands]
        if slots := {slot for slot, base in enumerate(bases) if base in program.inputs.swapped}:
            assert OUT not in slots
            program.work[index] = work._replace(problem=_swapping(work.problem, slots))


def _swapping(problem: Problem, slots: set[int]) -> Problem:
    """A formula gains a step. A matrix gets the swapped type, which kernels convert as they do any other."""
    if isinstance(problem, Elementwise | Rows):
        return problem._replace(formula=_swapping_loads(problem.formula, slots))
    if isinstance(problem, Selection | Convolution | Indexed):
        product: Any = _swapping(problem.product, slots)
        if isinstance(problem, Indexed) and len(product.dtypes) - 1 in slots:
            product = product._replace(dtypes=(*product.dtypes[:-1], product.dtypes[-1].newbyteorder()))
        return problem._replace(product=product)
    assert isinstance(problem, Product | Attention | Gather | Scan)
    matrices = slots & {A, B} if isinstance(problem, Product) else slots
    dtypes = tuple([x.newbyteorder() if slot in matrices else x for slot, x in enumerate(problem.dtypes)])
    if not isinstance(problem, Product):
        return problem._replace(dtypes=dtypes)
    return problem._replace(
        dtypes=dtypes,
        epilogue=_swapping_loads(problem.epilogue, slots),
        a_decode=Decoding(*[_swapping_loads(term, slots) for term in problem.a_decode]),
        b_decode=Decoding(*[_swapping_loads(term, slots) for term in problem.b_decode]),
        group_sum=_swapping_loads(problem.group_sum, slots),
    )


def _swapping_loads(formula: Formula, slots: Container[object]) -> Formula:
    def steps_for(step: Step, term: int) -> list[Step]:
        is_swapped = step.op in ("load", "load_row") and step.detail in slots
        return [step, Step("swap_bytes", step.dtype, (term,))] if is_swapped else [step]

    return expanded(formula, steps_for)
