"""Finds scores, a softmax and values in a finished graph, and has `attention` compute them."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.capture.recorder import Recorder
from numgemm.capture.symbols import stretch
from numgemm.core.dtypes import BOOL, FLOAT64, FLOATS, UINT8, DType
from numgemm.core.formula import MAXIMUM, MINIMUM, SUM, Reduction
from numgemm.graph import views
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, apply, settle
from numgemm.graph.views import along
from numgemm.lowering.fused.routines import Lowered
from numgemm.lowering.operands import Number, Operand
from numgemm.lowering.program import Program
from numgemm.ops import attention


class _Scores(NamedTuple):
    node: Node
    product: Node
    factors: list[tuple[str, Node]]  # "mul" or "div", and a value with no axes
    mask: Node | None
    hides_where_true: bool


def rewrite(graph: Recorder) -> None:
    """A node that is found keeps its users, and becomes a copy of the new ones."""
    if sum(map(_is_product, graph.nodes)) < 2:
        return
    nodes = graph.nodes
    users = collections.Counter(x for node in nodes for x in set(node.arguments))
    graph.start_again()
    for node in nodes:
        graph.line = node.line
        if (found := _match(node, users)) is not None and found[0].product.position > graph.last_write:
            node.op, node.arguments, node.detail = "cast", (_attend(graph, node, *found),), None
        graph.append(node)


def _is_product(x: Node) -> bool:
    return x.op == "call" and x.detail.is_matrix_product and x.dtype in FLOATS


def _narrowest(x: Node) -> Node:
    while x.op == "cast" and (
        x.arguments[0].dtype in FLOATS and x.arguments[0].dtype.itemsize <= x.dtype.itemsize
    ):
        x = x.arguments[0]
    return x


def _is_row_fold(x: Node, reduction: Reduction, source: Node) -> bool:
    return x.op == "fold" and x.detail == (reduction, (len(source.shape) - 1,)) and x.arguments[0] is source


def _match(node: Node, users: collections.Counter[Node]) -> tuple[_Scores, Node, bool] | None:
    """The scores, the values, and whether a row of -inf gives NaN. The divisor may follow the product."""
    is_divided = node.op == "div" and _is_product(node.arguments[0])
    if not _is_product(product := node.arguments[0] if is_divided else node):
        return None
    weights, values = product.arguments
    weights = _narrowest(weights.arguments[0] if weights.op == "store" else weights)
    if users[weights] > 1 + is_divided:
        return None
    if weights.op == "call" and weights.detail.is_row_softmax and not is_divided:
        source = weights.arguments[0]
        scores = _scores(source.arguments[0] if source.op == "store" else source)
        return scores and (scores, values, False)
    if not is_divided and weights.op != "div":
        return None
    powers, total = (weights, node.arguments[1]) if is_divided else weights.arguments
    if (
        powers.op != "exp"
        or not _is_row_fold(total, SUM, powers)
        or (shifted := powers.arguments[0]).op != "sub"
    ):
        return None
    source, peak = shifted.arguments
    scores = _scores(source) if _is_row_fold(peak, MAXIMUM, source) else None
    return scores and (scores, values, True)


def _scores(node: Node) -> _Scores | None:
    x = _narrowest(node)
    ways: list[tuple[Node, Node | None, bool]] = [(x, None, False)]
    if x.op == "add":
        ways += [(a, b, False) for a, b in (x.arguments, x.arguments[::-1])]
    elif x.op == "select":
        mask, *sides = x.arguments
        ways += [(sides[1 - i], mask, i == 0) for i in (0, 1) if _narrowest(sides[i]).detail == -math.inf]
    for rest, added, hides in ways:
        factors = []
        while (rest := _narrowest(rest)).op in ("mul", "div"):
            a, b = rest.arguments[:: -1 if rest.op == "mul" and rest.arguments[1].shape else 1]
            if b.shape:
                break
            factors.append((rest.op, b))
            rest = a
        if _is_product(rest):
            return _Scores(node, rest, factors, added, hides)
    return None


def _scale(ops: str, *factors: float) -> float:
    """NaN if it is not finite, which the trace then depends on."""
    if 0 in [x for op, x in zip(ops, factors, strict=True) if op == "d"]:
        return math.nan
    return float(math.prod([x if op == "m" else 1 / x for op, x in zip(ops, factors, strict=True)]))


def _attend(graph: Recorder, node: Node, scores: _Scores, v: Node, gives_nan: bool) -> Node:
    (q, k), dtype, mask = scores.product.arguments, node.dtype, scores.mask
    *batch, m, _ = node.shape
    n, d, rank = scores.node.shape[-1], q.shape[-1], len(k.shape)
    k = graph.view(
        k, (*k.shape[:-2], k.shape[-1], d), (*map(along, range(rank - 2)), along(rank - 1), along(rank - 2))
    )
    scale: Scalar = math.nan
    if all(x.op in ("number", "constant") for _, x in scores.factors):
        scale = apply(
            _scale, "".join([op[0] for op, _ in scores.factors]), *[x.detail for _, x in scores.factors]
        )
    if not settle(apply(math.isfinite, scale)):  # A kernel works the factors out, so the queries take them.
        for op, factor in scores.factors:
            q = graph.apply(op, graph.cast(q, factor.dtype), factor)
        scale = 1.0
    operands = [stretch(q, (*batch, m, d)), stretch(k, (*batch, n, d)), stretch(v, (*batch, n, v.shape[-1]))]
    if mask is not None:
        mask = graph.apply("invert", mask) if scores.hides_where_true else _narrowest(mask)
        operands.append(mask)
    result = graph.call(Lowered("attention", _lower, dtype, numbers=[scale]), dtype, node.shape, *operands)
    if mask is not None:  # NumPy multiplies hidden values by 0, and so meets their NaNs.
        zeros = graph.fold(
            SUM, graph.apply("mul", graph.cast(v, dtype), graph.constant(0, dtype)), [len(v.shape) - 2]
        )
        is_finite = graph.test("lt", graph.apply("abs", result), graph.constant(math.inf, dtype))
        result = graph.apply("select", is_finite, graph.apply("add", result, zeros), result)
    if gives_nan:
        is_blind = _is_blind(graph, operands, graph.number(scale, dtype), result)
        result = graph.apply("select", is_blind, graph.constant(math.nan, dtype), result)
    return result


def _is_blind(graph: Recorder, operands: Sequence[Node], scale: Node, result: Node) -> Node:
    """Of each row: whether all its scores are -inf, for which `attention` gives zeros.

    Either the mask hides them, or the operands are so large that the first key's score is not finite either.
    """
    (q, k, _, *masks), dtype, last = operands, result.dtype, [len(result.shape) - 1]
    first = graph.view(
        k, (*k.shape[:-2], 1, k.shape[-1]), views.replaced(views.whole(k.shape), last[0] - 1, views.FIRST)
    )
    terms = graph.apply("mul", graph.cast(q, dtype), graph.cast(first, dtype))
    score = graph.apply("abs", graph.apply("mul", graph.fold(SUM, terms, last), scale))
    is_zero = graph.test("eq", graph.fold(SUM, graph.apply("abs", result), last), graph.constant(0, dtype))
    overflows = graph.apply("invert", graph.test("lt", score, graph.constant(math.inf, dtype)))
    is_blind = graph.apply("bitwise_and", is_zero, overflows)
    for mask in masks:
        hides = (
            graph.apply("invert", mask)
            if mask.dtype == BOOL
            else graph.test("eq", graph.cast(mask, dtype), graph.constant(-math.inf, dtype))
        )
        hides_all = graph.fold(MINIMUM, graph.cast(hides, UINT8), range(len(mask.shape))[-1:])
        is_blind = graph.apply("bitwise_or", is_blind, graph.cast(hides_all, BOOL))
    return is_blind


def _lower(program: Program, *given: Operand | DType) -> None:
    *inputs, dtype = given
    attention.lower(program, attention.Request(tuple(inputs), False, Number(0, FLOAT64, float), None, dtype))  # type: ignore[arg-type]
