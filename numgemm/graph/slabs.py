"""Finds the kernels that can take turns on a slab of one axis, while that slab is in the caches.

A product or a broadcast is then never stored whole, and two products read one large matrix once.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from numgemm.graph import views
from numgemm.graph.kernels import Kernel, Schedule, Slabs, is_fresh
from numgemm.graph.nodes import Node
from numgemm.graph.terms import Scalar
from numgemm.graph.views import Access

_LONGEST_RUN = 32  # of kernels
_LEAST_SLABS, _LEAST_SHARED_SLABS = 2, 8  # that a temporary fills; that a matrix does, which caches may hold
_MOST_SLABS_STORED = 16  # of a product or a broadcast that could be computed again

Found = list[Kernel | Slabs]


def grouped(kernels: list[Kernel], schedule: Schedule) -> Found:
    search, found, done = _Search(kernels, schedule), Found(), 0
    while done < len(kernels):
        found += (own := search.from_first(kernels[done : done + _LONGEST_RUN]) or [kernels[done]])
        done += sum([len(x.kernels) if isinstance(x, Slabs) else 1 for x in own])
    return found


def leave_one_whole(schedule: Schedule) -> bool:
    """Whether a huge product or broadcast is stored, and is no result."""
    local = {node for x in schedule.kernels if isinstance(x, Slabs) for node in x.local}
    whole = [
        x for x in schedule.stored if x in schedule.inflated and x not in local and x not in schedule.placed
    ]
    most = _MOST_SLABS_STORED * schedule.thresholds.slab_bytes
    return any(schedule.exceeds(_bytes_of(x), most) for x in whole)


def _bytes_of(node: Node) -> Scalar:
    return views.count(node.shape) * node.dtype.itemsize


def _axis_walked(access: Access, axis: int) -> int | None:
    """The one axis of an array that follows the kernel's."""
    moving = [own for own, index in enumerate(access) if any(x == axis for x, _ in index.steps)]
    return moving[0] if len(moving) == 1 and access[moving[0]].plain_axis == axis else None


def _has_fresh_targets(kernel: Kernel) -> bool:
    return not (kernel.node and kernel.node.target) and all(is_fresh(x.target.node) for x in kernel.outputs)


def _is_matrix_by_vector(kernel: Kernel) -> bool:
    return bool(kernel.product and kernel.product.node.detail.is_matrix_product and len(kernel.shape) == 1)


class _Search:
    def __init__(self, kernels: Sequence[Kernel], schedule: Schedule) -> None:
        self.schedule, self.slab_bytes = schedule, schedule.thresholds.slab_bytes
        self.readers: dict[Node, set[Kernel]] = collections.defaultdict(set)
        for kernel in kernels:
            for load in kernel.loads:
                self.readers[load.node].add(kernel)

    def from_first(self, kernels: Sequence[Kernel]) -> Found:
        """The first kernel's slabs, between the kernels among them that can go before and after."""
        first, best = kernels[0], Found()
        if _is_matrix_by_vector(first):
            return self._sharing_a_matrix(kernels)
        if not self._inflates(first):
            return best
        others = self._huge_partners(kernels)
        for may_add_up in (False, True):
            for axis, length in enumerate(first.shape):
                found = self._along(kernels, axis, {}, {first, *others}, may_add_up) if others else Found()
                if found := found or self._along(kernels, axis, {}, {first}, may_add_up):
                    best = found
                    if not self.schedule.exceeds(
                        _bytes_of(first.outputs[0].target.node), self.slab_bytes * length
                    ):
                        return best
            if best:
                break
        return best

    def _huge_partners(self, kernels: Sequence[Kernel]) -> set[Kernel]:
        """The other huge products and broadcasts that live beside the first, as a complex one's parts do."""
        found, most = {kernels[0]}, _MOST_SLABS_STORED * self.slab_bytes
        makers = {
            node: kernel
            for kernel in kernels
            for _, (node, _) in kernel.outputs
            if self._is_large_temporary(node) and self.schedule.exceeds(_bytes_of(node), most)
        }
        for _ in makers:
            for node, maker in makers.items():
                if maker.order <= max(x.order for x in found):
                    found |= {maker, *self.readers[node]}
        return {x for x in found.intersection(makers.values()) - {kernels[0]} if self._inflates(x)}

    def _sharing_a_matrix(self, kernels: Sequence[Kernel]) -> Found:
        assert kernels[0].product is not None
        for matrix, access in self.schedule.operands[kernels[0].product]:
            other = next((x for x in kernels[1:] if x in self.readers[matrix]), None)
            moving = [own for own, index in enumerate(access) if index.steps]
            if other is None or not _is_matrix_by_vector(other) or len(moving) != 2:
                continue
            axis = access[moving[0]].plain_axis
            if axis is not None and self.schedule.exceeds(
                _bytes_of(matrix), _LEAST_SHARED_SLABS * self.slab_bytes
            ):
                return self._along(kernels, axis, {matrix: moving[0]}, {kernels[0], other}, may_add_up=True)
        return []

    def _is_large_temporary(self, node: Node) -> bool:
        if node.op == "result" or node in self.schedule.placed or len([x for x in node.shape if x != 1]) < 2:
            return False
        return self.schedule.exceeds(_bytes_of(node), _LEAST_SLABS * self.slab_bytes)

    def _inflates(self, kernel: Kernel) -> bool:
        if not kernel.outputs or not is_fresh(target := kernel.outputs[0].target.node):
            return False
        sizes = [views.count(x.node.shape) for x in kernel.loads if not kernel.product]
        return self._is_large_temporary(target) and all(
            self.schedule.exceeds(views.count(target.shape), 2 * x) for x in sizes
        )

    def _along(
        self,
        kernels: Sequence[Kernel],
        first_axis: int,
        shared: dict[Node, int],
        needed: set[Kernel],
        may_add_up: bool,
    ) -> Found:
        slabs, before, after = Slabs([], {}, shared), Found(), Found()
        cut = dict(shared)  # the arrays that a slab has a part of, and the axis of each
        late: set[Node] = set()  # those that are known only after the last slab
        to_split: set[Node] = set()
        for kernel in kernels:
            if not needed:
                break
            reads = [x for x in kernel.loads if x.node in cut]
            waits = any(x.node in late for x in kernel.loads)
            axis = reads[0].access[cut[reads[0].node]].plain_axis if reads else None
            if not reads and kernel in needed and first_axis < len(kernel.shape) + bool(kernel.product):
                axis = first_axis  # A partner's readers show whether that is the right one.
            joins = axis is not None and not waits and self._fits(kernel, axis, slabs, cut)
            adds_up = joins and kernel.sums_along(axis)
            if adds_up and may_add_up and kernel in needed:
                to_split |= self._splits_needed(kernel)
            elif adds_up or not joins or not _has_fresh_targets(kernel):
                if kernel in needed or not _has_fresh_targets(kernel):
                    return []
                (after if reads or waits else before).append(kernel)
                late |= {*self._stored_by(kernel)} if reads or waits else set()
                continue
            assert axis is not None
            slabs.kernels.append((kernel, axis))
            needed = needed - {kernel}
            for _, (node, access) in kernel.outputs:
                if adds_up or node.op == "join":  # Other kernels have the rest of a join.
                    late.add(node)
                    continue
                cut[node] = own = _axis_walked(access, axis) or 0
                if self._is_large_temporary(node):
                    slabs.local[node] = own
                    needed |= self.readers[node]
        # A chain of products alone gains nothing, and each slab would pack their factors again.
        if needed or not (shared or not kernels[0].product or any(x.reduces for x, _ in slabs.kernels)):
            return []
        if not slabs.local and not shared:  # The first kernel adds up along that axis.
            return []
        self.schedule.to_split |= to_split
        return [] if to_split else [*before, slabs, *after]

    def _fits(self, kernel: Kernel, axis: int, slabs: Slabs, cut: dict[Node, int]) -> bool:
        if kernel.node:
            return False
        if kernel.product and not (routine := kernel.product.node.detail).is_matrix_product:
            if not routine.by_row or kernel.product.access[-2].plain_axis != axis:
                return False
        if any(_axis_walked(x.access, axis) != cut[x.node] for x in kernel.loads if x.node in cut):
            return False
        for _, (node, access) in kernel.outputs:
            if node.op == "join":
                if self._is_large_temporary(node):
                    return False
            elif not kernel.sums_along(axis) and _axis_walked(access, axis) is None:
                return False
        return all(self.schedule.same(kernel.length(axis), x.length(own)) for x, own in slabs.kernels[:1])

    def _stored_by(self, kernel: Kernel) -> list[Node]:
        extras = [x for (call, _), x in self.schedule.extras.items() if call is kernel.node]
        return [kernel.node, *extras] if kernel.node else [x.target.node for x in kernel.outputs]

    @staticmethod
    def _splits_needed(kernel: Kernel) -> set[Node]:
        """The totals of its slabs can be combined only if it stores one fold or product, as that is."""
        sums = {kernel.product.node} if kernel.product else {*kernel.folds}
        (value, target), *others = kernel.outputs
        is_bare = not others and sums == {value.node} and value.node.dtype == target.node.dtype
        return set() if is_bare and is_fresh(target.node) and target.node.op != "join" else sums
