"""Lowers the choice of the best along the last axis of a product's result."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from numgemm.core.dtypes import INT64
from numgemm.core.problems import OUT, A, B, Selection
from numgemm.core.strides import Shape
from numgemm.lowering import product, product_request
from numgemm.lowering.program import Program, Work
from numgemm.lowering.results import destination

Item = TypeVar("Item")


class Request(NamedTuple):
    product: product_request.Request
    kept: int
    largest: bool


def result_shape(scores: Shape, kept: int) -> Shape:
    if not scores:
        raise ValueError("a and b are both 1-D, so their product is one number, with no row to choose from")
    if kept > scores[-1]:
        raise ValueError(f"k is {kept}, but a row of the product has only {scores[-1]} elements")
    return (*scores[:-1], kept)


def lower(program: Program, selection: Request) -> None:
    request, geometry, accumulator, found = product.prepare(program, selection.product)
    shape = result_shape(geometry.result, selection.kept)
    values, columns = (destination(program, None, shape, dtype) for dtype in (found.dtypes[OUT], INT64))
    if 0 in shape:
        return
    operands = (values, *found.operands)
    strides = product.slot_strides(program, geometry, found, operands)
    if not geometry.has_n:  # the result's last axis is M, so solve b.T @ a.T
        operands, geometry = _swapped(operands), geometry._replace(m=1, n=geometry.m)
        strides = [(*s[:-2], s[-1], s[-2]) for s in _swapped(tuple(strides))]
        found = found._replace(
            dtypes=_swapped(found.dtypes),
            a_decode=found.b_decode,
            b_decode=found.a_decode,
            b_side=frozenset({B, *found.a_decode.slots}),
        )
    if not geometry.k and not any([steps[-1] for steps in strides[B + 1 :]]):
        geometry = geometry._replace(n=selection.kept)  # a row's scores all tie, however many there are
    problem = product.problem_of(request._replace(symmetric=False), geometry, accumulator, found, strides)
    program.work.append(
        Work(Selection(problem, selection.kept, selection.largest), (*operands, columns), found.packer)
    )


def _swapped(slots: tuple[Item, ...]) -> tuple[Item, ...]:
    return slots[OUT], slots[B], slots[A], *slots[B + 1 :]
