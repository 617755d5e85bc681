"""Lowers a product whose rows pick their matrices, as a batch of single rows beside one matrix."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from numgemm.core.problems import Indexed, Problem, Product
from numgemm.core.strides import Shape, broadcast, broadcasts_to, ceil_div, stretch
from numgemm.lowering import product
from numgemm.lowering.forms import Form, with_result_seen, with_terms_seen
from numgemm.lowering.operands import Operand
from numgemm.lowering.product_request import Request
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination


class _Picks(Form):
    def __init__(self, program: Program, index: Operand, matrices: int, rows: Shape) -> None:
        self._program, self._index, self._matrices, self._rows = program, index, matrices, rows
        self._leaps: dict[Operand, int] = {}

    def first_of(self, rank: int, stack: Operand) -> Operand:
        """Stands for what each row picks from an array that broadcasts to `rank` axes."""
        shape, strides = self._program.shape(stack), self._program.strides[stack.place]
        leap, *steps = stretch(shape, strides, rank)
        sizes = ((1,) * rank + shape)[1 - rank :]
        picked = self._program.view(
            stack, self._rows + (1,) * (3 - rank) + sizes, (0,) * (len(self._rows) + 3 - rank) + tuple(steps)
        )
        self._leaps[picked] = leap
        return picked

    def last_slots(self, operands: Sequence[Operand]) -> tuple[Operand, ...]:
        return (self._index,) if self._leaps.keys() & operands else ()

    def problem(self, product: Product, operands: Sequence[Operand]) -> Problem:
        if not self._leaps.keys() & operands:
            return product
        return Indexed(product, self._matrices, tuple([self._leaps.get(x, 0) for x in operands]))


def lower(program: Program, request: Request) -> None:
    index, bias = request.picks, request.bias
    assert index is not None
    given, rows = (*request.a, *request.b, bias, index), _rows(program, request, index)
    matrices, k, n = program.shape(request.b.values)
    shape, as_rows = (*rows, n), functools.partial(_as_rows, program)
    _check_stacks(program, request)
    unstacked = request._replace(b=request.b._replace(scale=None, zero_point=None, offset=None), bias=None)
    own = program.shape(request.a.values)
    geometry = product.Geometry(own[:-2], (1, *own)[-2], n, k, True, True, shape)
    product.check_terms(program, unstacked, geometry)

    steps = (*program.strides[index.place], 0, 0)
    picks = _Picks(program, program.view(index, (*program.shape(index), 1, 1), steps), matrices, rows)
    matrix = functools.partial(picks.first_of, 3)
    request = with_result_seen(request._replace(bias=None), as_rows)._replace(
        a=with_terms_seen(request.a, as_rows)._replace(values=as_rows(request.a.values)),
        b=with_terms_seen(request.b, matrix)._replace(values=matrix(request.b.values)),
        bias=picks.first_of(2, bias) if isinstance(bias, Operand) else bias,
        symmetric=False,
    )
    request, geometry, accumulator, found = product.prepare(program, request, picks)
    out = destination(program, request.out, shape, found.dtypes[0], exclusive=given)
    product.multiply(program, request, geometry, accumulator, found, as_rows(out), picks)


def _as_rows(program: Program, x: Operand) -> Operand:
    """Each row becomes a matrix."""
    shape, strides = program.shape(x), program.strides[x.place]
    return program.view(x, (*shape[:-1], 1, *shape[-1:]), (*strides[:-1], 0, *strides[-1:]))


def _rows(program: Program, request: Request, index: Operand) -> Shape:
    """The result's leading axes."""
    a, b, picks = map(program.shape, (request.a.values, request.b.values, index))
    if len(b) != 3:
        raise ValueError(f"b must be a stack of matrices, of shape (E, K, N), not one of shape {b}")
    if not a or a[-1] != b[1]:
        raise ValueError(f"a of shape {a} and b of shape {b} disagree on K, the axis that is summed")
    if (rows := broadcast(a[:-1], picks)) is None:
        advice = ": for several matrices a row, pass a[..., None, :]" if a[:-1] == picks[:-1] else ""
        raise ValueError(
            f"index of shape {picks} does not broadcast with the rows of a, of shape {a}{advice}"
        )
    if not b[0] and 0 not in rows:
        raise ValueError(f"b of shape {b} has no matrix for an index to pick")
    return rows


def _check_stacks(program: Program, request: Request) -> None:
    matrices, k, n = program.shape(request.b.values)
    by_group = matrices, ceil_div(k, request.group_size) if request.group_size else 1, n
    terms = [(f"b_{name}", getattr(request.b, name), by_group) for name in ("scale", "zero_point", "offset")]
    for name, term, target in (*terms, ("bias", request.bias, (matrices, n))):
        if term is not None and not broadcasts_to(shape := program.shape(term), target):
            raise ValueError(
                f"{name} of shape {shape} does not broadcast to {target}, which has a part for each matrix"
            )
