"""Has reductions of a flattened value take it as it was computed, since a reshape would store it whole."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.capture.functions.reductions import fold
from numgemm.capture.recorder import Recorder
from numgemm.core.dtypes import INT64
from numgemm.graph import views
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar
from numgemm.graph.views import FIRST, Index, Sizes, along


class _Merge(NamedTuple):
    """What a reshape does that makes one axis of several neighbours."""

    later: int  # the axes after it
    size: Scalar
    sizes: Sizes

    def size_in(self, x: Node) -> Scalar:
        return x.shape[-1 - self.later] if len(x.shape) > self.later else 1


def _merge_of(node: Node) -> _Merge | None:
    if node.op != "reshape" or node.root.op in ("input", "own"):
        return None
    old, new = node.arguments[0].shape, node.shape
    for axis, size in enumerate(new if len(old) > len(new) else ()):
        end = axis + 1 + len(old) - len(new)
        if size != 1 and old[:axis] == new[:axis] and old[end:] == new[axis + 1 :]:
            return _Merge(len(new) - 1 - axis, size, old[axis:end])
    return None


def rewrite(graph: Recorder, results: Sequence[Node]) -> None:
    """A fold that is found keeps its users, and becomes a copy of a new one."""
    nodes = graph.nodes
    if not (merges := {node: merge for node in nodes if (merge := _merge_of(node))}):
        return
    users: dict[Node, list[Node | None]] = collections.defaultdict(list, {x: [None] for x in results})
    for node in reversed(nodes):
        for x in node.arguments if node in users or node.target is not None else ():
            users[x].append(node)
    regions = {x: merge for node, merge in merges.items() for x in _region(node, merge, users)}

    graph.start_again()
    whole: dict[Node, Node] = {}  # what stands for each, with the axes as they were
    for node in nodes:
        graph.line, merge = node.line, regions.get(node)
        if merge and node.op == "reshape":
            whole[node] = node.arguments[0]
        elif merge:
            given = [whole[x] if regions.get(x) == merge else _split(graph, x, merge) for x in node.arguments]
            if node.is_map:
                whole[node] = graph.add(node.op, node.dtype, *given, detail=node.detail)
            else:
                whole[node] = _folded(node, merge, *given)
                node.op, node.arguments, node.detail = (
                    "cast",
                    (_merged(graph, whole[node], node, merge),),
                    None,
                )
        graph.append(node)


def _region(reshape: Node, merge: _Merge, users: dict[Node, list[Node | None]]) -> list[Node]:
    """The reshape, the elementwise work on it and their folds, unless anything else needs their elements."""
    found = [reshape]
    for node in found:
        for user in users[node] if node.op != "fold" else ():
            if user is None or not (user.is_map or user.op == "fold"):
                return []
            if any(merge.size_in(x) not in (1, merge.size) for x in user.arguments):
                return []
            found += [user] * (user not in found)
    return found


def _folded(node: Node, merge: _Merge, x: Node) -> Node:
    (reduction, axes), merged, more = node.detail, len(node.shape) - 1 - merge.later, len(merge.sizes) - 1
    spread = [j for i in axes for j in range(i + more * (i > merged), i + more * (i >= merged) + 1)]
    return fold(reduction, fold(reduction, x, spread[1:]), spread[:1])  # Slabs can run along the first.


def _merged(graph: Recorder, x: Node, like: Node, merge: _Merge) -> Node:
    if merge.size_in(like) != 1:
        return graph.make("reshape", x.dtype, like.shape, x, detail=0)
    axis, own = len(like.shape) - 1 - merge.later, views.whole(like.shape)
    return graph.view(x, like.shape, (*own[:axis], *[FIRST] * len(merge.sizes), *own[axis + 1 :]))


def _split(graph: Recorder, x: Node, merge: _Merge) -> Node:
    """Another operand, with the merged axis as several."""
    if (axis := len(x.shape) - 1 - merge.later) < 0:
        return x
    sizes = merge.sizes if x.shape[axis] != 1 else (1,) * len(merge.sizes)
    shape = (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
    steps = [(axis + i, views.count(sizes[i + 1 :])) for i, size in enumerate(sizes) if size != 1]
    if x.op == "iota" and steps:  # It would be stored whole too.
        count = graph.constant(0, INT64)
        for own, step in steps:
            places = graph.view(
                graph.iota(shape[own]), (shape[own], *[1] * (len(shape) - 1 - own)), (along(0),)
            )
            count = graph.apply("add", count, graph.apply("mul", places, graph.number(step, INT64)))
        return count
    access = views.whole(shape)
    return graph.view(x, shape, (*access[:axis], Index(0, tuple(steps)), *access[axis + len(sizes) :]))
