"""The last kernels of a schedule, which store the results. Those that share work share a kernel."""

from __future__ import annotations

from typing import NamedTuple

from numgemm.core.dtypes import DType
from numgemm.graph import views
from numgemm.graph.kernels import Destination, Schedule, Thresholds
from numgemm.graph.nodes import Node
from numgemm.graph.traces import Trace

_MOST_TOGETHER, _MOST_SEARCHED = 8, 64


class Wishes(NamedTuple):
    """What a call asks of a trace, beside sizes."""

    dtypes: tuple[DType, ...]  # of the results
    has_out: tuple[bool, ...]
    # What is written, and an input that may overlap it. Each is an input's number, or `~slot` for an `out`.
    overlaps: frozenset[tuple[int, int]]
    thresholds: Thresholds


def grouped(trace: Trace, wishes: Wishes, schedule: Schedule) -> list[list[tuple[Node, Node]]]:
    """Each value with the `result` node that gets it, which has its shape. It fills `schedule.results`."""
    groups: list[tuple[list[tuple[Node, Node]], set[Node]]] = []
    for slot, (result, dtype, is_out) in enumerate(zip(trace.results, *wishes[:2], strict=True)):
        value = result.node
        while value.op == "reshape" and not is_out and value.root.op not in ("input", "own"):
            value = value.arguments[0]
        schedule.results.append(target := Node("result", dtype, value.shape, (), Destination(slot, is_out)))
        if result.is_complex and (parts := _parts(value, target)):
            groups.append((parts, set()))
            continue
        near = _work_behind(value)
        for members, shared in groups:
            shape = members[0][0].shape
            if near & shared and len(members) < _MOST_TOGETHER and _are_alike(shape, value, schedule):
                members.append((value, target))
                shared |= near
                break
        else:
            groups.append(([(value, target)], near))
    return [members for members, _ in groups]


def _parts(value: Node, target: Node) -> list[tuple[Node, Node]]:
    """One kernel stores both parts of a complex result, unless each is a product's epilogue."""
    if value.op != "join" or not all(map(_work_behind, value.arguments)):
        return []
    outer = views.whole(value.shape[:-1])
    return [
        (part, Node("view", target.dtype, part.shape, (target,), (*outer, views.Index(place))))
        for place, part in enumerate(value.arguments)
    ]


def _are_alike(shape: tuple[object, ...], value: Node, schedule: Schedule) -> bool:
    if [size == 1 for size in shape] != [size == 1 for size in value.shape]:
        return False
    return all(map(schedule.same, shape, value.shape))


def _work_behind(value: Node) -> set[Node]:
    """Nothing if it is in memory already, or could be a product's epilogue, which has one result."""
    found: set[Node] = set()
    waiting = [value.base] if value.base.is_map or value.base.op == "fold" else []
    while waiting and len(found) < _MOST_SEARCHED:
        if (node := waiting.pop(0)).op == "call" and node.detail.takes_epilogue:
            return set()
        if node not in found and node.shape:
            found.add(node)
            waiting += [x.base for x in node.arguments] if node.is_map or node.op == "fold" else []
        elif node.is_map:
            waiting += [x.base for x in node.arguments if node not in found]
    return found
