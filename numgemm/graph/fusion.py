"""Groups a trace's nodes into kernels.

It goes from the last node to the first, so it knows every use of a node when it comes to it. The node then
either joins the kernels that use it, or is stored and starts a kernel of its own.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.graph import costs, recomputing, results, slabs, views
from numgemm.graph.kernels import Box, Kernel, Output, Schedule, Slabs, is_fresh
from numgemm.graph.nodes import Node, Place, place
from numgemm.graph.results import Wishes
from numgemm.graph.terms import Term, Values, agrees
from numgemm.graph.traces import Trace
from numgemm.graph.views import FIRST, Access, Index, Sizes, along

# These bound the time that one kernel takes to compile.
_MOST_STEPS, _MOST_FOLDS = 128, 6
_MOST_HOSTING_READS = 4  # A stencil is a quarter slower in the kernel that has several results.
_MOST_BOXES = 128
_MOST_SCHEDULES = 32


class _Use(NamedTuple):
    kernel: Kernel
    access: Access
    in_memory: bool = False  # The kernel cannot compute it.


def schedule_for(trace: Trace, wishes: Wishes, values: Values) -> Schedule:
    known = trace.schedules.setdefault(wishes, [])
    for schedule in known:
        if all(agrees(values[term], value) for term, value in schedule.assumed.items()):
            return schedule
    schedule = _scheduled(trace, wishes, values)
    if schedule.is_wasteful and (repeating := recomputing.for_each_pass(trace, schedule.inflated)):
        other = _scheduled(repeating, wishes, values)
        schedule.assumed = other.assumed = schedule.assumed | other.assumed
        schedule = schedule if other.is_wasteful else other
    known[:] = [*known[-_MOST_SCHEDULES:], schedule]
    return schedule


def _scheduled(trace: Trace, wishes: Wishes, values: Values) -> Schedule:
    schedule = _Fusion(trace, wishes, Schedule(values, wishes.thresholds), set()).run()
    if not schedule.to_split:
        return schedule
    other = _Fusion(trace, wishes, Schedule(values, wishes.thresholds), schedule.to_split).run()
    schedule.assumed = other.assumed = schedule.assumed | other.assumed
    return max(schedule, other, key=lambda x: sum(isinstance(y, Slabs) for y in x.kernels))


class _Fusion:
    def __init__(self, trace: Trace, wishes: Wishes, schedule: Schedule, alone: set[Node]) -> None:
        self.trace, self.wishes, self.schedule = trace, wishes, schedule
        self.alone = alone  # Each of these gets a kernel of its own.
        self.kernels: list[Kernel] = []
        self.uses: dict[Node, dict[_Use, None]] = {}
        self.first_writes: dict[Node, Node] = {}
        self.end = trace.nodes[-1].position + 1 if trace.nodes else 0
        self.groups = results.grouped(trace, wishes, schedule)
        self.pasts = costs.pasts(trace.nodes, self._writes(), schedule)
        self.users = collections.Counter(
            x.base for node in trace.nodes for x in node.arguments if node.op != "view"
        )
        self.users.update(x.node.base for x in trace.results)

    def _writes(self) -> dict[Node, list[int]]:
        """The positions of the writes that may change each array. It also finds those that are swappable."""
        own: dict[object, list[int]] = collections.defaultdict(list)
        for node in self.trace.nodes:
            if node.target is not None:
                root = node.target.root
                own[root.detail if root.op == "input" else root].append(node.position)
        for position, members in enumerate(self.groups, self.end):
            for _, target in members:
                own[~target.base.detail.slot].append(position)
        found, bound = {}, {x.root for x in self.trace.nodes if x.op == "reshape"}
        for node in self.trace.nodes:
            if node.op in ("input", "own"):
                key = node.detail if node.op == "input" else node
                others = [x if y == key else y for x, y in self.wishes.overlaps if key in (x, y)]
                found[node] = sorted([position for x in (key, *others) for position in own.get(x, ())])
                if len(own.get(key, ())) > 1 and not others and node not in bound:
                    self.schedule.swappable.add(node)
        return found

    def run(self) -> Schedule:
        for position, members in reversed([*enumerate(self.groups, self.end)]):
            kernel, access = self._kernel(position, members[0][0].shape)
            for value, target in members:
                self._output(kernel, place(value, access), place(target, access))
        for node in reversed(self.trace.nodes):
            if node.op == "write":
                self._write(node)
            elif node in self.uses or node.target is not None:
                self._decide(node, [*self.uses.pop(node, ())])
        kernels = [x for x in reversed(self.kernels) if x.outputs or x.node]
        self.schedule.kernels = slabs.grouped(kernels, self.schedule)
        self.schedule.inflated = {node for node, past in self.pasts.items() if past.is_inflated}
        self.schedule.is_wasteful = slabs.leave_one_whole(self.schedule)
        self.schedule.values = None
        return self.schedule

    def _kernel(self, position: int, shape: Sizes) -> tuple[Kernel, Access]:
        sizes, access = views.packed_axes(shape)
        self.kernels.append(kernel := Kernel(position, -len(self.kernels), list(sizes)))
        return kernel, access

    def _output(self, kernel: Kernel, value: Place, target: Place) -> None:
        kernel.outputs.append(Output(value, target))
        self._use(kernel, value)

    def _use(self, kernel: Kernel, used: Place, in_memory: bool = False) -> None:
        uses, use = self.uses.setdefault(used.node, {}), _Use(kernel, used.access, in_memory)
        if use not in uses:
            uses[use] = None
            kernel.reads += not in_memory and bool(self.pasts[used.node].reads or not used.node.is_map)

    def _broadcast(self, x: Node, shape: Sizes, access: Access) -> Place:
        """Of an argument of a node that has this shape and is accessed so."""
        lead, own = len(shape) - len(x.shape), []
        for size, full, index in zip(x.shape, shape[lead:], access[lead:], strict=True):
            if size == 1:
                index = FIRST
            elif not self.schedule.same(size, full):
                index = Index(0, tuple([(axis, 0) for axis, _ in index.steps]))
            own.append(index)
        return place(x, tuple(own))

    def _write(self, node: Node) -> None:
        target, value = node.arguments
        kernel, access = self._kernel(node.position, target.shape)
        kernel.lines.add(node.line)
        self.uses.setdefault(target.base, {})
        self.first_writes[target.base] = node
        self._output(kernel, self._broadcast(value, target.shape, access), place(target, access))

    def _decide(self, node: Node, uses: list[_Use]) -> None:
        copy = next((x for x in uses if self._only_copies(node, x, len(uses))), None)
        is_wanted_whole = copy is not None and (len(uses) > 1 or not (node.is_map or node.op == "fold"))
        if not is_wanted_whole and self._joins(node, uses):
            return
        if copy is not None:
            self.schedule.placed[node] = copy.kernel.outputs.pop().target.node
            uses.remove(copy)
        host = self._store(node, uses)
        for use in uses:
            if use.kernel is not host:
                use.kernel.loads.append(Place(node, use.access))

    def _only_copies(self, node: Node, use: _Use, count: int) -> bool:
        """Whether the node could lie in that kernel's target."""
        kernel = use.kernel
        if len(kernel.outputs) != 1 or not kernel.is_plain or node.op in ("input", "reshape"):
            return False
        value, target = kernel.outputs[0]
        is_private = target.node.op == "own" and kernel.position == target.node.position and count == 1
        if value != Place(node, use.access) or node.dtype != target.node.dtype:
            return False
        if is_private and node.op == "own":  # The two are written apart.
            return False
        is_free = is_private or (target.node.op == "result" and is_fresh(target.node))
        return is_free and self._axes_walked(node, use) == [*range(len(kernel.shape))]

    def _axes_walked(self, node: Node, use: _Use) -> list[int] | None:
        """The kernel's axis for each of the node's, if it meets every element of the node along them."""
        axes = []
        for size, index in zip(node.shape, use.access, strict=True):
            if size != 1:
                axis = index.plain_axis
                if axis is None or axis in axes or axis >= len(use.kernel.shape):
                    return None
                if not self.schedule.same(size, use.kernel.shape[axis]):
                    return None
                axes.append(axis)
        return axes

    # Joining the kernels that use it.

    def _joins(self, node: Node, uses: list[_Use]) -> bool:
        if node.op in ("input", "own", "reshape", "extra") or node.target is not None or node in self.alone:
            return False
        if any(x.kernel.position > self.pasts[node].deadline for x in uses):
            return False
        if node.op == "join":
            return self._cuts(node, uses)
        if any(x.in_memory for x in uses):
            return False
        if node.op == "iota":
            return all(x.kernel.row is not None and x.access[0].plain_axis == x.kernel.row for x in uses)
        if node.op == "call":
            return len(uses) == 1 and self._ends_product(node, uses[0])
        if node.op == "fold" and node not in self.schedule.unrolled:
            if len(uses) != 1 or not self._claims_row(node, uses[0]):
                return False
        elif not all(self._has_room(x.kernel, node) for x in uses) or not self._is_cheap(node, uses):
            return False
        elif any(x.kernel.product for x in uses) and self._awaits_product(node, uses):
            return False
        for use in uses:
            use.kernel.reads -= bool(self.pasts[node].reads)
            self._compute(node, use.kernel, use.access)
        return True

    def _awaits_product(self, node: Node, uses: list[_Use]) -> bool:
        """A kernel is the epilogue of one product. A sum of several is best built up by one after another."""
        return len(uses) == 1 and self._follows_product(node) and self._axes_walked(node, uses[0]) is not None

    def _has_room(self, kernel: Kernel, node: Node) -> bool:
        if node in self.schedule.unrolled:
            return (
                kernel.steps < _MOST_STEPS and kernel.reads + self.pasts[node].reads <= costs.MOST_READS + 1
            )
        arrays = [x.base for x in node.arguments if x.base.arguments or not x.base.is_map]
        if not arrays or (len(arrays) == 1 and not arrays[0].is_map):  # Storing it would gain nothing.
            return True
        return kernel.steps < _MOST_STEPS and kernel.reads + len(arrays) <= costs.MOST_READS + 1

    def _is_cheap(self, node: Node, uses: list[_Use]) -> bool:
        past = self.pasts[node]
        if len(uses) == 1 and past.row_length is not None:  # A kernel over rows computes it once for each.
            self._take_row(uses[0], past.row_length, may_add=False)
        if costs.worth_repeating(past.cost, math.inf):
            return True
        repeats = [self._repeats(node, x) for x in uses]
        if past.is_inflated and all(x.kernel.reduces for x in uses) and max(repeats) <= 1:
            if len({x.kernel for x in uses}) == len(uses):  # Memory of that size costs more than any work.
                return True
        return costs.worth_repeating(past.cost, sum(repeats))

    def _repeats(self, node: Node, use: _Use) -> float:
        """Roughly how often the kernel would compute each element."""
        kernel, moving = use.kernel, [index for index in use.access if index.steps]
        present = views.axes_in(use.access)
        if min(len(moving), len(present)) < len(kernel.shape) - (kernel.row not in (None, *present)):
            return math.inf
        if any(step == 0 for index in moving for _, step in index.steps):
            if self.schedule.exceeds(views.count(kernel.shape), self.schedule.thresholds.large):
                return math.inf
        fixed = [size for size, index in zip(node.shape, use.access, strict=True) if not index.steps]
        return 0.999 / math.prod([8 if type(size) is Term else max(size, 1) for size in fixed])

    def _take_row(self, use: _Use, length: object, may_add: bool) -> bool:
        """Whether the kernel has, or now gets, rows of that length, along which the use does not move."""
        kernel = use.kernel
        missing = [axis for axis in range(len(kernel.shape)) if axis not in views.axes_in(use.access)]
        if kernel.row is None and (not kernel.is_plain or kernel.cuts or kernel.skipped):
            return False
        if not missing and kernel.row is None and may_add:
            missing = [len(kernel.shape)]
            kernel.shape.append(length)
        if len(missing) != 1 or kernel.row not in (None, missing[0]):
            return False
        if not self.schedule.same(kernel.shape[missing[0]], length):
            return False
        kernel.row = missing[0]
        return True

    def _claims_row(self, node: Node, use: _Use) -> bool:
        (source,), (axis, *others), kernel = node.arguments, node.detail[1], use.kernel
        if others or len(kernel.folds) == _MOST_FOLDS or not self._has_room(kernel, node):
            return False
        # Folds along different axes would read one array in two orders.
        if any(x.detail[1][0] - len(x.shape) != axis - len(node.shape) for x in kernel.folds):
            return False
        if len([x for x in use.access if x.steps]) < len(views.axes_in(use.access)):  # windows of it
            return False
        if self.pasts[source.base].is_inflated and not all(is_fresh(x.target.node) for x in kernel.outputs):
            return False  # Slabs cannot write to what later ones read.
        return self._take_row(use, source.shape[axis], may_add=True)

    def _compute(self, node: Node, kernel: Kernel, access: Access) -> None:
        if node in self.schedule.unrolled:
            axes, operands = node.detail[1], []
            for indices in itertools.product(*map(range, self.schedule.unrolled[node])):
                own = dict(zip(axes, map(Index, indices), strict=True))
                operands.append(place(node.arguments[0], tuple([own.get(*x) for x in enumerate(access)])))
        elif node.op == "fold":
            along_row = dict(zip(node.detail[1], map(along, kernel.folded or (kernel.row,)), strict=True))  # type: ignore[arg-type]
            operands = [place(node.arguments[0], tuple([along_row.get(*x) for x in enumerate(access)]))]
            kernel.folds.append(node)
        else:
            operands = [self._broadcast(x, node.shape, access) for x in node.arguments]
        self.schedule.operands[Place(node, access)] = operands
        kernel.steps += bool(operands)
        kernel.lines.add(node.line)
        for operand in operands:
            self._use(kernel, operand)

    def _ends_product(self, node: Node, use: _Use) -> bool:
        kernel = use.kernel
        if not node.detail.takes_epilogue or not kernel.is_plain or kernel.cuts or kernel.skipped:
            return False
        if len(kernel.outputs) != 1 or len(self._axes_walked(node, use) or ()) != len(kernel.shape):
            return False
        if self._axes_walked(node, use) is None:
            return False
        self._multiply(node, kernel, use.access)
        return True

    def _multiply(self, node: Node, kernel: Kernel, access: Access) -> None:
        kernel.product = Place(node, access)
        kernel.lines.add(node.line)
        if node.detail.is_matrix_product:
            (a, b), depth = node.arguments, along(len(kernel.shape))
            operands = [
                self._broadcast(a, (*node.shape[:-2], *a.shape[-2:]), (*access[:-1], depth)),
                self._broadcast(b, (*node.shape[:-2], *b.shape[-2:]), (*access[:-2], depth, access[-1])),
            ]
            self.schedule.operands[kernel.product] = operands
        else:
            operands = [place(x, (FIRST,) * len(x.shape)) for x in node.arguments]
        for operand in operands:
            self._use(kernel, operand, in_memory=True)

    def _cuts(self, node: Node, uses: list[_Use]) -> bool:
        """Has each kernel read the parts where they lie, a box at a time."""
        if any(self._is_computed_for(x.base) for x in node.arguments):
            return False
        ends = [*itertools.accumulate(x.shape[node.detail] for x in node.arguments)]
        cuts = {x.kernel: {axis: set(own) for axis, own in x.kernel.cuts.items()} for x in uses}
        for kernel, access, _ in uses:
            start, steps = access[node.detail]
            if not kernel.is_plain or len(steps) > 1 or any(step not in (-1, 0, 1) for _, step in steps):
                return False
            for axis, step in steps:
                found = [end - start if step == 1 else start - end + 1 for end in ends[:-1] if step]
                cuts[kernel].setdefault(axis, set()).update([x for x in found if type(x) is Term or x > 0])
        if any(math.prod([len(x) + 1 for x in own.values()]) > _MOST_BOXES for own in cuts.values()):
            return False
        for kernel, access, _ in uses:
            kernel.cuts, index = cuts[kernel] or {0: set()}, access[node.detail]
            kernel.lines.add(node.line)
            shifted = [
                views.replaced(access, node.detail, index._replace(start=index.start - x)) for x in (0, *ends)
            ]
            self.schedule.operands[Place(node, access)] = parts = [*map(place, node.arguments, shifted)]
            for part in parts:
                self._use(kernel, part, in_memory=True)
        return True

    def _is_computed_for(self, part: Node) -> bool:
        """Whether it may as well be computed straight into the joined array."""
        if part.op == "join" and self.users[part] == 1:
            return any(self._is_computed_for(x.base) for x in part.arguments)
        return self.users[part] == 1 and bool(part.shape) and (part.is_map or part.op == "fold")

    # Storing it.

    def _store(self, node: Node, uses: list[_Use]) -> Kernel | None:
        """Gives the kernel among those of the uses that also stores it, if one does."""
        self.schedule.stored[node] = None
        if node.op == "extra":
            self.schedule.extras[node.arguments[0], node.detail] = node
            self.uses.setdefault(node.arguments[0], {})
        elif node.op == "own" and node.arguments:
            kernel, access = self._kernel(node.position, node.shape)
            kernel.skipped = self._replaced_unread(node, uses)
            self._output(kernel, place(node.arguments[0], access), Place(node, access))
        elif node.op == "join":
            self._store_parts(node, node, views.whole(node.shape))
        elif node.op == "reshape" or (node.op == "call" and not node.detail.may_be_cut):
            kernel, _ = self._kernel(node.position, ())
            kernel.node, kernel.lines = node, {node.line}
            if node.op == "call" and node.detail.overwrites:
                target, *inputs = node.arguments
                if all(x.base is not target.base for x in inputs):
                    self.first_writes[target.base] = node
            for x in node.arguments:
                self._use(kernel, place(x, (FIRST,) * len(x.shape)), in_memory=True)
        elif node.op not in ("input", "own"):
            host = self._host(node, uses)
            kernel, access = (host.kernel, host.access) if host else self._kernel(node.position, node.shape)
            self.schedule.stored[node] = kernel
            kernel.outputs.append(Output(Place(node, access), Place(node, access)))
            if not host:
                self._give_axes(node, kernel)
            (self._multiply if node.op == "call" else self._compute)(node, kernel, access)
            return kernel
        return None

    def _give_axes(self, node: Node, kernel: Kernel) -> None:
        if node.op == "iota":
            kernel.row, kernel.shape = 0, [*node.shape]
        elif node.op == "fold" and node not in self.schedule.unrolled:
            first = len(kernel.shape)
            kernel.shape += [node.arguments[0].shape[axis] for axis in node.detail[1]]
            if len(kernel.shape) == first + 1:
                kernel.row = first
            else:
                kernel.folded = tuple(range(first, len(kernel.shape)))

    def _host(self, node: Node, uses: Sequence[_Use]) -> _Use | None:
        """The first use, if its kernel meets each element once, and so can store it on the way."""
        if not uses or node.op in ("call", "iota") or node in self.alone:
            return None
        first = min(uses, key=lambda x: x.kernel.order)
        kernel = first.kernel
        if first.in_memory or sum(x.kernel is kernel for x in uses) > 1 or not self._has_room(kernel, node):
            return None
        if self.alone.intersection(kernel.folds) or (
            kernel.reads > _MOST_HOSTING_READS and not kernel.reduces
        ):
            return None
        if kernel.folded or kernel.product or kernel.skipped or kernel.position > self.pasts[node].deadline:
            return None
        if (axes := self._axes_walked(node, first)) is None or self._follows_product(node):
            return None
        if node.op == "fold" and node not in self.schedule.unrolled:
            return first if self._claims_row(node, first) else None
        return first if {*range(len(kernel.shape))} - {*axes} <= {kernel.row} else None

    def _follows_product(self, node: Node) -> bool:
        """Whether a kernel of its own would be a product's epilogue."""
        waiting = [node]
        for x in waiting:
            if x.op == "call" and x.detail.takes_epilogue:
                return True
            if x.is_map and len(waiting) < _MOST_STEPS:
                waiting += [y for y in x.arguments if self.users[y] <= 2]
        return False

    def _store_parts(self, node: Node, joined: Node, window: Access) -> None:
        """`window` looks at the joined array from `node`, which is that or a join inside it."""
        start = 0
        for part in node.arguments:
            shifted = tuple(
                [along(axis, start if axis == node.detail else 0) for axis in range(len(part.shape))]
            )
            start += part.shape[node.detail]
            if part.op == "join" and self.users[part] == 1 and self.pasts[part].deadline > joined.position:
                self._store_parts(part, joined, views.compose(window, shifted))
                continue
            kernel, access = self._kernel(joined.position, part.shape)
            kernel.lines.add(node.line)
            target = Place(joined, views.compose(views.compose(window, shifted), access))
            self._output(kernel, place(part, access), target)

    def _replaced_unread(self, node: Node, uses: Sequence[_Use]) -> Box | None:
        write = self.first_writes.get(node)
        if write is None or any(
            x.kernel.position <= write.position and x.kernel.node is not write for x in uses
        ):
            return None
        target = write.arguments[0]
        return box_of(place(target, views.whole(target.shape)).access, target.shape)


def box_of(access: Access, shape: Sequence[object]) -> Box | None:
    """The elements that a walk over `shape` meets, if they are all those between two corners."""
    steps = [step for index in access for step in index.steps]
    if any(len(x.steps) > 1 for x in access) or any(step != 1 for _, step in steps):
        return None
    if sorted([axis for axis, _ in steps]) != [axis for axis, size in enumerate(shape) if size != 1]:
        return None
    sizes = [shape[x.steps[0][0]] if x.steps else 1 for x in access]
    return Box(tuple([x.start for x in access]), tuple(sizes)) if access else None
