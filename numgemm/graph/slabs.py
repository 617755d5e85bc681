"""Finds the kernels that can run a slab at a time, so that a product or a broadcast is never stored whole."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from numgemm.graph import views
from numgemm.graph.kernels import Kernel, Schedule, Slabs, is_fresh
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar
from numgemm.graph.views import Access

_LONGEST_RUN = 32  # of kernels


def grouped(kernels: list[Kernel], schedule: Schedule, slab_bytes: int) -> list[Kernel | Slabs]:
    readers: dict[Node, set[Kernel]] = collections.defaultdict(set)
    for kernel in kernels:
        for load in kernel.loads:
            readers[load.node].add(kernel)
    search = _Search(schedule, readers, slab_bytes)
    found: list[Kernel | Slabs] = []
    while len(kernels) > (done := search.done):
        found += search.from_first(kernels[done : done + _LONGEST_RUN])
    return found


def bytes_of(node: Node) -> Scalar:
    return views.count(node.shape) * node.dtype.itemsize


def _axis_walked(access: Access, axis: int) -> int | None:
    """The one axis of an array that follows the kernel's."""
    moving = [own for own, index in enumerate(access) if any(x == axis for x, _ in index.steps)]
    return moving[0] if len(moving) == 1 and access[moving[0]].plain_axis == axis else None


class _Search:
    def __init__(self, schedule: Schedule, readers: dict[Node, set[Kernel]], slab_bytes: int) -> None:
        self.schedule, self.readers, self.slab_bytes, self.done = schedule, readers, slab_bytes, 0

    def from_first(self, kernels: Sequence[Kernel]) -> list[Kernel | Slabs]:
        """The first kernel alone; or its slabs, after the kernels among them that need none of theirs."""
        first, best = kernels[0], list[Kernel | Slabs]()
        if self._inflates(first):
            size = bytes_of(first.outputs[0].target.node)
            for axis in range(len(first.shape)):
                if found := self._along(kernels, axis):
                    best = found
                    if not self.schedule.exceeds(size, self.slab_bytes * first.shape[axis]):
                        break
        best = best or [first]
        self.done += sum([len(x.kernels) if isinstance(x, Slabs) else 1 for x in best])
        return best

    def _is_large_temporary(self, node: Node) -> bool:
        if node.op == "result" or node in self.schedule.placed or len([x for x in node.shape if x != 1]) < 2:
            return False
        return self.schedule.exceeds(bytes_of(node), 2 * self.slab_bytes)

    def _inflates(self, kernel: Kernel) -> bool:
        if not self._may_join(kernel) or not self._is_large_temporary(
            target := kernel.outputs[0].target.node
        ):
            return False
        size = views.count(target.shape)
        sizes = [views.count(x.node.shape) for x in kernel.loads if not kernel.product]
        return all(self.schedule.exceeds(size, 2 * x) for x in sizes)

    @staticmethod
    def _may_join(kernel: Kernel) -> bool:
        if kernel.node or (kernel.product and not kernel.product.node.detail.is_matrix_product):
            return False
        return all(is_fresh(x.target.node) and x.target.node.op != "join" for x in kernel.outputs)

    def _along(self, kernels: Sequence[Kernel], first_axis: int) -> list[Kernel | Slabs]:
        members: list[tuple[Kernel, int]] = []
        before: list[Kernel | Slabs] = []
        cut: dict[Node, int] = {}  # the arrays that members store, and the axis of each
        waiting = {kernels[0]}
        for kernel in kernels:
            if not waiting:
                break
            waiting.discard(kernel)
            reads = [x for x in kernel.loads if x.node in cut]
            if members and not reads:
                if (kernel.node and kernel.node.target) or not all(
                    is_fresh(x.target.node) for x in kernel.outputs
                ):
                    return []
                before.append(kernel)
                continue
            axis = reads[0].access[cut[reads[0].node]].plain_axis if reads else first_axis
            if (
                axis is None
                or axis in (kernel.row, len(kernel.shape), *kernel.folded)
                or not self._may_join(kernel)
            ):
                return []
            if any(_axis_walked(x.access, axis) != cut[x.node] for x in reads):
                return []
            if not self.schedule.same(kernel.shape[axis], kernels[0].shape[first_axis]):
                return []
            members.append((kernel, axis))
            for _, (node, access) in kernel.outputs:
                if (own := _axis_walked(access, axis)) is None:
                    return []
                cut[node] = own
                waiting |= self.readers[node] if self._is_large_temporary(node) else set()
        # A chain of products alone gains nothing, and each slab would pack their factors again.
        if waiting or (kernels[0].product and not any(x.reduces for x, _ in members)):
            return []
        return [*before, Slabs(members, {x: axis for x, axis in cut.items() if self._is_large_temporary(x)})]
