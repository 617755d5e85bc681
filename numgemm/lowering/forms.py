"""What sets the kinds of product apart: where each finds its rows and its matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numgemm.core.problems import Problem, Product
from numgemm.lowering.operands import Operand
from numgemm.lowering.product_request import Factor, Request

View = Callable[[Operand], Operand]


class Form:
    """A plain product, which reads its factors where they lie."""

    keeps_first_axis = False  # whether that axis of the batch merges with no other

    def last_slots(self, operands: Sequence[Operand]) -> tuple[Operand, ...]:
        """The arrays that its problem reads, after those of the product."""
        return ()

    def problem(self, product: Product, operands: Sequence[Operand]) -> Problem:
        return product


PLAIN_FORM = Form()


def _seen(view: View, x: Any) -> Any:
    return view(x) if isinstance(x, Operand) else x


def with_terms_seen(factor: Factor, view: View) -> Factor:
    return Factor(factor.values, *[_seen(view, x) for x in factor[1:]])


def with_result_seen(request: Request, view: View) -> Request:
    """With a view in place of each array that broadcasts to the result."""
    sequel = request.sequel
    return request._replace(
        bias=_seen(view, request.bias),
        out_scale=_seen(view, request.out_scale),
        out_zero_point=_seen(view, request.out_zero_point),
        stages=tuple(
            [s._replace(arguments=tuple([_seen(view, x) for x in s.arguments])) for s in request.stages]
        ),
        sequel=sequel and sequel._replace(arrays=tuple(map(view, sequel.arrays))),
    )
