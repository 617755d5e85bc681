"""Complex products on the real kernels. A complex tensor is a real one with one more label, of size 2.

Beside a real factor, that label is a free one like any other. Two complex factors make one real product
with four times the multiplications, or one pass over both where that would reuse little.
"""

from __future__ import annotations

import functools

from numgemm.lowering.contraction import pairs
from numgemm.lowering.contraction.tensors import Space, Tensor, among, without
from numgemm.lowering.operands import Recipe, Slots

# Along these lie the real and the imaginary part. The second tells one factor's from the other's.
PART, OTHER_PART = "0", "1"
_REUSES = 16  # of each element, which repay a copy
_FEW_USES = 4  # which do not


def multiply(space: Space, a: Tensor, b: Tensor, kept: str, target: Tensor | None) -> Tensor:
    """As `pairs.multiply`, for factors that may be complex. `kept` has `PART` if either is."""
    if PART not in a.strides or PART not in b.strides:
        return pairs.multiply(space, a, b, kept, target)
    free = without(among(a.order + without(b.order, a.strides), kept), PART)
    target = target or space.new(free + PART)
    for x, y in ((a, b), (b, a)):  # An outer product is quickest as a sum over the parts.
        if (
            _is_inner(y, x, target)
            and not without(a.strides, kept)
            and _REUSES * space.count(y.strides) <= space.count(target.strides)
        ):
            return pairs.multiply(space, _relabelled(x), _expanded(space, y, x, target), kept, target)
    parts = [[space.at(x, PART, index) for index in (0, 1)] for x in (a, b)]
    smaller, larger = sorted((b, a), key=lambda x: space.count(x.strides))
    uses = _FEW_USES if _lies_along_k(larger, kept) else 1
    run = pairs.lone_sum(space, parts[0][0], parts[1][0], kept, uses) if without(a.strides, kept) else ""
    if run and without(a.strides, kept + run):
        return pairs.reduce(space, multiply(space, a, b, without(a.order + b.order, run), None), kept, target)
    if run is not None:
        recipe = Recipe(Slots(results=2))
        (xr, xi), (yr, yi) = (
            [recipe.read(space.view(x, (*free, run)), space.accumulator) for x in own] for own in parts
        )
        times = functools.partial(recipe.apply, "mul")
        terms = [
            recipe.apply("sub", times(xr, yr), times(xi, yi)),
            recipe.apply("add", times(xr, yi), times(xi, yr)),
        ]
        pairs.store_sums(space, recipe, terms, [space.at(target, PART, index) for index in (0, 1)], free, run)
        return target
    ways = [(larger, smaller), (smaller, larger)]
    # The result needs no copy if the factor that is expanded has its densest axis.
    if _is_inner(larger, smaller, target) and space.count(larger.strides) <= space.count(target.strides):
        ways.reverse()
    for x, y in ways:
        own, other, results = (space.count(each.strides) for each in (x, y, target))
        # A factor that lies otherwise is copied too, which only a larger result repays.
        if (
            other <= own + results
            if _lies_along_k(x, kept)
            else own + (1 if _is_inner(y, x, target) else 2) * other <= results
        ):
            return pairs.multiply(space, _relabelled(x), _expanded(space, y, x, target), kept, target)
    products = pairs.multiply(space, _relabelled(a), b, kept + OTHER_PART, None)
    by_real, by_imaginary = (space.at(products, OTHER_PART, index) for index in (0, 1))
    for index, op in enumerate(("sub", "add")):
        addends = space.at(by_real, PART, index), space.at(by_imaginary, PART, 1 - index)
        space.combine(op, *addends, space.at(target, PART, index))
    return target


def _is_inner(x: Tensor, other: Tensor, target: Tensor) -> bool:
    """Whether `x` alone has the target's densest axis."""
    return without(target.order, PART)[-1:] in x.strides.keys() - other.strides.keys()


def _lies_along_k(x: Tensor, kept: str) -> bool:
    return bool(without(without(x.order, PART)[-1:], kept))


def _relabelled(x: Tensor) -> Tensor:
    return x._replace(strides={label.replace(PART, OTHER_PART): step for label, step in x.strides.items()})


def _expanded(space: Space, y: Tensor, beside: Tensor, target: Tensor) -> Tensor:
    """`y` and `1j * y`, so that the parts of the factor `beside` it are summed as a piece of K."""
    shared, free = among(beside.order, y.strides), without(among(target.order, y.strides), beside.strides)
    batch, k = without(among(shared, target.strides), PART), without(shared, target.strides)
    both = space.new(batch + k + OTHER_PART + free + PART, y.operand.dtype)
    space.copy(y, space.at(both, OTHER_PART, 0))
    turned = space.at(both, OTHER_PART, 1)
    for index in (0, 1):
        space.copy(space.at(y, PART, 1 - index), space.at(turned, PART, index), negated=index == 0)
    return both
