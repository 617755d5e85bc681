"""A fused function goes by position, so it is refused where pandas or xarray would go by labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numgemm.calls.array_types import is_pandas
from numgemm.calls.labels import Paired, labelled_axes, require_agreement
from numgemm.capture import Traced
from numgemm.capture.recorder import Leaf
from numgemm.graph.nodes import Node


def check_labels(traced: Traced, given: Sequence[tuple[Leaf, Any]]) -> None:
    """Leaves pair up where they meet in a step, and none that has labels may be reduced."""
    if not (labelled := {leaf.first_input: Paired(leaf.name, x) for leaf, x in given if labelled_axes(x)}):
        return
    sources: dict[Node, frozenset[int]] = {}
    # The last step that moved a node's elements, after which its axes no longer line up as its sources' do.
    moved_by: dict[Node, Node | None] = {}
    for node in traced.trace.nodes:
        own = {node.detail} & labelled.keys() if node.op == "input" else ()
        sources[node] = found = frozenset(own).union(*[sources[x] for x in node.arguments])
        if not found:
            continue
        moves = {moved_by.get(x) for x in node.arguments if sources[x]}
        keeps_places = node.is_map or node.op in ("input", "own", "write")
        moved_by[node] = next(filter(None, moves), None) if keeps_places else node
        operands = [labelled[x] for x in sorted(found)]
        name, value, _ = operands[0]
        if node.op == "fold" or (node.op == "call" and node.detail.name == "scan"):
            raise TypeError(
                f"the function reduces {name}, a {type(value).__name__}. Its library skips NaN and may have "
                f"another ddof, while a fused function follows NumPy: pass its .to_numpy()"
            )
        if (len(found) > 1 and moved_by[node]) or (node.is_map and len(moves) > 1):
            names = " and ".join(x.name for x in operands)
            raise TypeError(
                f"the function rearranges {names}, whose labels would be lost: pass {names} with .to_numpy()"
            )
        if is_pandas(value) and _picks_by_index(node) and sources[node.arguments[0]]:
            raise TypeError(
                f"the function indexes {name}, a {type(value).__name__}. Its library looks up labels, "
                f"while a fused function counts places: pass its .to_numpy()"
            )
        if node.target is not None:
            sources[node.target.root] |= found
    for found in set(sources.values()):
        require_agreement(labelled[x] for x in sorted(found))


def _picks_by_index(node: Node) -> bool:
    """From its first argument."""
    if node.op == "call":
        return bool(node.detail.name == "take")
    return node.op == "view" and not all(index.steps for index in node.detail)
