"""Contracts two real tensors in one product, and sums one over its own labels.

A product has one axis each for M, N and K. Labels that do not merge into M or N join the batch, unless a
copy in a better order costs less. Those of K must merge.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from numgemm.core.dtypes import FLOATS, INT8, INTEGERS, NIBBLES
from numgemm.core.formula import SUM
from numgemm.core.sizes import greatest, least
from numgemm.core.strides import MAX_DIMENSIONS
from numgemm.lowering import elementwise, product, rows
from numgemm.lowering.contraction.tensors import Space, Tensor, among, without
from numgemm.lowering.operands import Recipe
from numgemm.lowering.product_request import Factor, Request

# Rough halves of cycles, which only rank the arrangements.
_LAUNCH, _MATRIX, _COPIED_ELEMENT, _DENSE_ELEMENT = 8000, 200, 3, 1
_WORST_SPREAD = 8
_LONG_RUN = 64
_WOVEN_SUMS = 2  # may lie between the terms of a sum over rows, as a complex number's parts do


class _Arrangement(NamedTuple):
    held: tuple[Tensor | None, ...]  # a, b and the result, each if it is used where it lies
    batch: str
    m: str
    n: str
    k: str

    @property
    def matrices(self) -> tuple[tuple[str, str], ...]:
        return (self.m, self.k), (self.k, self.n), (self.m, self.n)


def multiply(space: Space, a: Tensor, b: Tensor, kept: str, target: Tensor | None) -> Tensor:
    """Sums over the labels that are not `kept`, which both have. With no `target`, any order will do."""
    if not without(a.strides, kept):
        larger, smaller = sorted((a, b), key=lambda x: -space.count(x.strides))
        target = target or space.new(without(smaller.order, larger.strides) + larger.order)
        return space.combine("mul", a, b, target)
    if (run := lone_sum(space, a, b, kept)) is not None:
        if without(a.strides, kept + run):
            return reduce(space, multiply(space, a, b, without(a.order, run), None), kept, target)
        recipe, rest = Recipe(), among(a.order, kept)
        terms = [recipe.read(space.view(x, (*rest, run)), space.accumulator) for x in (a, b)]
        target = target or space.new(rest)
        store_sums(space, recipe, [recipe.apply("mul", *terms)], [target], rest, run)
        return target
    if target and without(target.order[-1:], b.strides) and b.operand.dtype not in NIBBLES:
        a, b = b, a  # kernels store along N
    given = a, b, target
    best = min(_arrangements(space, a, b, kept, target), key=lambda each: _cycles(space, given, each))
    left = best.held[0] or _rearranged(space, a, best.batch, best.m, best.k)
    right = best.held[1] or _rearranged(space, b, best.batch, best.k, best.n)
    result = best.held[2] or space.new(best.batch + best.m + best.n, target.operand.dtype if target else None)
    x, y, out = (
        space.view(each, (*best.batch, *axes))
        for each, axes in zip((left, right, result), best.matrices, strict=True)
    )
    product.bare(space.program, Request(Factor(x), Factor(y), dtype=out.dtype), space.accumulator, out)
    return space.copy(result, target) if target and result is not target else result


def lone_sum(space: Space, a: Tensor, b: Tensor, kept: str, uses: int = 1) -> str | None:
    """The run to sum first, if one factor's floats are used once and the other's at most `uses` times.

    No product kernel then helps.
    """
    if not {space.accumulator, a.operand.dtype, b.operand.dtype} <= FLOATS:
        return None
    fewest, most = sorted([space.count(without(x.strides, y.strides)) for x, y in ((a, b), (b, a))])
    if fewest > 1 or most > uses:
        return None
    runs = space.runs(without(a.order, kept), a, b)
    return runs[-1] if len(runs) == 1 or space.count(runs[-1]) >= _LONG_RUN else max(runs, key=space.count)


def store_sums(
    space: Space, recipe: Recipe, terms: list[int], targets: list[Tensor], rest: str, run: str
) -> None:
    """The recipe reads views with an axis for each label of `rest`, and one for the `run` that is summed."""
    totals = [recipe.reduce(SUM, term) if run else term for term in terms]
    fused = recipe.fused_rows(*[(total, targets[0].operand.dtype) for total in totals])
    results, shape = [space.view(x, (*rest, "")) for x in targets], tuple(map(space.count, (*rest, run)))
    rows.store(space.program, shape, results, fused, -1 if run else None)


def _arrangements(
    space: Space, a: Tensor, b: Tensor, kept: str, target: Tensor | None
) -> Iterator[_Arrangement]:
    free = target.order if target else among(a.order + without(b.order, a.strides), kept)
    for held in itertools.product((a, None), (b, None), (target, None) if target else (None,)):
        x, y, out = held
        k, *unmerged = space.runs(without(a.order, kept), x, y)
        if unmerged:
            continue
        for m in space.runs(without(a.order, b.strides), out, x):
            for n in space.runs(without(b.order, a.strides), out, y):
                batch = without(free, m + n)
                if len(batch) + 2 <= MAX_DIMENSIONS or not any(held):  # the batch of copies is one axis
                    yield _Arrangement(held, batch, m, n, k)


def _cycles(space: Space, given: tuple[Tensor | None, ...], arrangement: _Arrangement) -> int:
    """Of all but the arithmetic, which is the same in every arrangement."""
    items = space.count(arrangement.batch)
    cycles = items * _MATRIX
    for slot, (x, held, axes) in enumerate(zip(given, arrangement.held, arrangement.matrices, strict=True)):
        spread = 1
        if held:
            steps = [abs(held.strides[run[-1]]) for run in axes if run]
            step = min(filter(None, steps[-1:] if slot == 2 else steps), default=0)
            spread = least(greatest(step // held.operand.dtype.itemsize, 1), _WORST_SPREAD)
        elif x:
            cycles += _LAUNCH + space.count(x.strides) * _COPIED_ELEMENT
        cycles += items * space.count("".join(axes)) * spread * _DENSE_ELEMENT
    return cycles


def _rearranged(space: Space, x: Tensor, batch: str, down: str, across: str) -> Tensor:
    """Kernels read a factor in either order, so the copy keeps its densest label in the inner axis."""
    matrix = across + down if x.order[-1] in down else down + across
    return space.copy(x, space.new(among(batch, x.strides) + matrix, x.operand.dtype))


def reduce(space: Space, x: Tensor, kept: str, target: Tensor | None = None) -> Tensor:
    """Sums over the labels that are not `kept`, one run at a time."""
    *later, run = space.runs(without(x.order, kept), x)
    if not run:
        return space.copy(x, target) if target else x
    rest, dtype = without(x.order, run), x.operand.dtype
    result = target if target and not later else space.new(rest)
    if space.count(x.order.partition(run[-1])[2]) <= _WOVEN_SUMS and dtype not in NIBBLES:
        recipe = Recipe()
        store_sums(
            space, recipe, [recipe.read(space.view(x, (*rest, run)), space.accumulator)], [result], rest, run
        )
    else:
        ones = space.new(run, INT8 if dtype.itemsize == 1 and space.accumulator in INTEGERS else None)
        elementwise.fill(space.program, ones.operand, 1)
        multiply(space, ones, x, rest, result)
    return reduce(space, result, kept, target) if later else result
