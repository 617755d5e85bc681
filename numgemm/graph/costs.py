"""What fusion must know of each node's past: the cost of computing it again, and until when that is safe."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numgemm.core.formula import CHEAP_OPERATIONS
from numgemm.graph import views
from numgemm.graph.kernels import Schedule
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar, Term

# In additions, for arrays beyond the nearest caches.
LOAD, _STORE, _DIVISION, _FUNCTION = 4, 6, 4, 10
_DIVISIONS = frozenset(("div", "sqrt", "reciprocal"))

MOST_READS = 32  # of one kernel
LARGE = 2**16  # elements, which repay a kernel of their own
_MOST_UNROLLED, MOST_UNROLLED_SIZE = 27, 8  # of fixed sizes; of one that may change


class Past(NamedTuple):
    cost: int = LOAD  # of an element, given what is likely to be stored
    reads: int = 1
    deadline: float = math.inf  # the position of the next write to what it reads
    is_inflated: bool = False  # It comes of a product, or of arrays that broadcast against each other.
    row_length: Scalar = None  # of the fold that it follows from


def worth_repeating(cost: int, times: float) -> bool:
    return times <= 1 or cost <= LOAD + max(2, (_STORE + LOAD) / (times - 1))


def pasts(nodes: Sequence[Node], writes: Mapping[Node, list[int]], schedule: Schedule) -> dict[Node, Past]:
    """`writes` has the positions of those that may change each array. This also picks the folds to unroll."""
    users = collections.Counter(
        x for node in nodes for x in {y.base for y in node.arguments} if node.op != "view"
    )
    found: dict[Node, Past] = {}

    def seen_by(node: Node, x: Node) -> Past:
        past = found[x.base]
        if x.root.op in ("input", "own"):
            later = writes.get(x.root, [])
            index = bisect.bisect_right(later, node.position)
            return Past(deadline=later[index] if index < len(later) else math.inf)
        is_computed = x.base.is_map or x.base.op in ("fold", "join")
        if not is_computed or past.deadline <= node.position:
            return Past(is_inflated=past.is_inflated)
        is_folded = x.base.op == "fold" and x.base not in schedule.unrolled
        if is_folded or x.base.op == "join" or (users[x.base] > 1 and not worth_repeating(past.cost, 2)):
            return past._replace(cost=LOAD, reads=1)
        return past

    for node in nodes:
        if node.op == "view":
            continue
        given = [seen_by(node, x) for x in dict.fromkeys(node.arguments)]
        cost, reads = sum([x.cost for x in given]), sum([x.reads for x in given])
        deadline = min([x.deadline for x in given], default=math.inf)
        is_inflated = any([x.is_inflated for x in given]) and len([*filter(_moves, node.shape)]) > 1
        row_length = next((x.row_length for x in given if x.row_length is not None), None)
        if node.is_map:
            cost += bool(reads) * (
                1 if node.op in CHEAP_OPERATIONS else _DIVISION if node.op in _DIVISIONS else _FUNCTION
            )
            is_inflated = is_inflated or _outgrows_arguments(node) or _outgrows_them_now(node, schedule)
        elif node.op == "call":
            is_inflated = node.detail.is_matrix_product
        elif node.op == "fold":
            sizes = [node.arguments[0].shape[axis] for axis in node.detail[1]]
            if lengths := _unrolled(node, sizes, given[0], schedule):
                schedule.unrolled[node] = lengths
                cost, reads = (cost + 1) * math.prod(lengths), reads * math.prod(lengths)
            else:
                row_length = sizes[0] if len(sizes) == 1 else None
        found[node] = Past(cost, reads, deadline, is_inflated, row_length)
    return found


def _moves(size: Scalar) -> bool:
    return size != 1


def _outgrows_arguments(node: Node) -> bool:
    def rank(x: Node) -> int:
        return len([i for i in x.detail if i.steps] if x.op == "view" else [*filter(_moves, x.shape)])

    return rank(node) > max([*map(rank, node.arguments), 1])


def _outgrows_them_now(node: Node, schedule: Schedule) -> bool:
    """A column and a row that are arguments have the rank of their product, so only sizes can tell."""
    if len([*filter(_moves, node.shape)]) < 2 or any([x.shape == node.shape for x in node.arguments]):
        return False
    count = views.count(node.shape)
    return schedule.exceeds(count, schedule.thresholds.slab_bytes) and all(
        schedule.exceeds(count, 2 * views.count(x.shape)) for x in node.arguments
    )


def _unrolled(node: Node, sizes: list[Scalar], past: Past, schedule: Schedule) -> tuple[int, ...]:
    """The sizes, if so few elements are better added in turn, with vectors along another axis."""
    length, most = views.count(sizes), MOST_READS // max(past.reads, 1)
    if not any(map(_moves, node.shape)):
        return ()
    if type(length) is not Term:
        return tuple(sizes) if 0 < length <= min(_MOST_UNROLLED, most) else ()
    large, _, forced = schedule.thresholds
    is_of_pairs = node.detail[1] == (len(node.shape) - 1,) and len([*filter(_moves, node.shape)]) > 1
    if not (is_of_pairs and past.is_inflated) or not schedule.exceeds(views.count(node.shape), large):
        return ()
    most = min(MOST_UNROLLED_SIZE, most)
    if forced is not None:
        return (forced,) * (forced <= most)
    return (
        (schedule.ask(length),) if schedule.exceeds(length, 0) and not schedule.exceeds(length, most) else ()
    )
