"""Where each stored node lies in a program's arrays, and whether two views of those may meet."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numgemm.core.strides import Shape, Strides, dense, extent, merge_axes, stretch
from numgemm.graph import views
from numgemm.graph.kernels import Box, Schedule
from numgemm.graph.nodes import Node, Place, place, place_of
from numgemm.graph.terms import Values
from numgemm.graph.views import Sizes
from numgemm.lowering import elementwise
from numgemm.lowering.fused import boxes
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.program import Overlap, Program

_MOST_STALE_BOXES = 16


class Memory:
    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        values: Values,
        arguments: Sequence[Argument | None],
        overlaps: Sequence[Overlap],
    ) -> None:
        self.program, self.schedule, self.values, self._arguments = program, schedule, values, arguments
        self._arrays: dict[Node, Operand] = {}
        self._homes: dict[Node, Operand] = {}  # where each array that has been swapped began
        self._spares: dict[Node, tuple[Operand, list[Box]]] = {}  # with the boxes that are out of date there
        self._start_together = {(x.operand.place, x.out.place): x.starts_there for x in overlaps}
        self._start_together |= {(y, x): together for (x, y), together in self._start_together.items()}

    def sizes(self, shape: Sequence[object]) -> Shape:
        return tuple([self.values[x] for x in shape])

    def put(self, node: Node, array: Operand) -> None:
        self._arrays[node] = array

    def array(self, node: Node) -> Operand:
        if (found := self._arrays.get(node)) is None:
            if node.op == "input":
                found = self._arguments[node.detail]  # type: ignore[assignment]
            elif (other := self.schedule.placed.get(node)) is not None:
                found = self.as_dense(self.array(other), node)
            else:
                found = self.program.new(self.sizes(node.shape), node.dtype)
            assert found is not None
            self._arrays[node] = found
        return found

    def as_dense(self, array: Operand, node: Node) -> Operand:
        shape = self.sizes(node.shape)
        return self.program.view(array, shape, dense(shape, array.dtype.itemsize))

    def new_like(self, array: Operand) -> Operand:
        """Its axes lie in the same order, and it is broadcast along the same ones."""
        shape, strides = self.program.shape(array), self.program.strides[array.place]
        order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
        return self.new_in_order(array, order)

    def new_in_order(self, array: Operand, order: Sequence[int]) -> Operand:
        shape, strides = self.program.shape(array), self.program.strides[array.place]
        held = tuple([shape[axis] if strides[axis] else 1 for axis in order])
        new = self.program.new(held, array.dtype)
        steps = dict(zip(order, stretch(held, self.program.strides[new.place], len(held)), strict=True))
        return self.program.view(new, shape, tuple([steps[axis] for axis in range(len(shape))]))

    def whole(self, node: Node) -> Operand:
        """Of a stored node, or of a view of one."""
        if node.op != "view":
            return self.array(node)
        return self.located(place(node, views.whole(node.shape)), boxes.whole(self.sizes(node.shape)))

    def located(self, used: Place, box: Box) -> Operand:
        """What a kernel meets in that box of its indices."""
        values = self.values
        while used.node.op == "join" and used.node not in self.schedule.stored:
            used = self._part(used, box)
        array = self.array(used.node)
        offset, steps = 0, [0] * len(box.sizes)
        for (start, moves), stride in zip(used.access, self.program.strides[array.place], strict=True):
            offset += values[start] * stride
            for axis, step in moves:
                steps[axis] += (step := values[step] * stride)
                offset += box.starts[axis] * step
        return self.program.view(array, box.sizes, tuple(steps), offset)

    def _part(self, used: Place, box: Box) -> Place:
        node = used.node
        start, moves = used.access[node.detail]
        index = self.values[start] + sum([step * box.starts[axis] for axis, step in moves])
        for part, found in zip(node.arguments, self.schedule.operands[used], strict=True):
            index -= self.values[part.shape[node.detail]]
            if index < 0:
                return found
        raise AssertionError("a box that is not empty lies in a part")

    def within(self, array: Operand, box: Box) -> Operand:
        strides = self.program.strides[array.place]
        offset = sum([start * stride for start, stride in zip(box.starts, strides, strict=True)])
        return self.program.view(array, box.sizes, strides, offset)

    def reshape(self, node: Node, must_be_view: bool) -> None:
        source, shape = self.whole(node.arguments[0]), self.sizes(node.shape)
        given, size = self.program.shape(source), source.dtype.itemsize
        strides = _reshaped(given, self.program.strides[source.place], shape, size)
        if strides is None or (node.detail and strides != (size * node.detail,) and shape[0] > 1):
            if must_be_view:
                raise TypeError(
                    f"the function cannot be fused{place_of(node.line)}: it writes through a reshape from "
                    f"{given} to {shape}, which is a copy for these strides"
                )
            source = elementwise.copy(self.program, source, self.program.new(given, source.dtype))
            strides = dense(shape, size)
        self.put(node, self.program.view(source, shape, strides))

    # Overlaps.

    def _start(self, x: Operand) -> tuple[int, int]:
        return self.program.views.get(x.place, (x.place, 0))

    def start_together(self, x: Operand, y: Operand) -> bool:
        (x_base, x_offset), (y_base, y_offset) = self._start(x), self._start(y)
        return (
            x_base == y_base or self._start_together.get((x_base, y_base), False)
        ) and x_offset == y_offset

    def is_one_view(self, x: Operand, y: Operand) -> bool:
        """Whether both start at one element of one array."""
        return self._start(x) == self._start(y)

    def may_meet(self, x: Operand, y: Operand) -> bool:
        (x_base, x_offset), (y_base, y_offset) = self._start(x), self._start(y)
        if x_base != y_base and (together := self._start_together.get((x_base, y_base))) is not True:
            return together is not None
        (x_low, x_high), (y_low, y_high) = (
            extent(self.program.shape(z), self.program.strides[z.place], z.dtype.itemsize) for z in (x, y)
        )
        return x_offset + x_low < y_offset + y_high and y_offset + y_low < x_offset + x_high

    def coincide(self, x: Operand, y: Operand) -> bool:
        """Of two arrays of one shape."""
        shape = self.program.shape(x)
        ours, theirs = (stretch(shape, self.program.strides[z.place], len(shape)) for z in (x, y))
        return x.dtype.itemsize == y.dtype.itemsize and self.start_together(x, y) and ours == theirs

    # A write that reads its own target goes to a spare array, which then stands for the target. A time loop
    # so takes turns between two arrays, and copies nothing but their borders.

    def swaps(self, node: Node, box: Box | None) -> bool:
        if box is None or node not in self.schedule.swappable:
            return False
        current, shape = self.array(node), self.sizes(node.shape)
        if 2 * math.prod(box.sizes) < math.prod(shape):
            return False
        self._homes.setdefault(node, current)
        spare, stale = self._spares.get(node) or (self.new_like(current), boxes.around(box, shape))
        self._copy(current, spare, [x for x in stale if x != box])
        self._arrays[node], self._spares[node] = spare, (current, [box])
        return True

    def note_write(self, node: Node, box: Box | None) -> None:
        if node in self._spares and box not in (stale := self._spares[node][1]):
            is_counted = box is not None and len(stale) < _MOST_STALE_BOXES
            stale[:] = [*stale, box] if is_counted else [boxes.whole(self.sizes(node.shape))]  # type: ignore[list-item]

    def bring_home(self) -> None:
        for node, home in self._homes.items():
            if self._arrays[node] != home and (node.op == "input" or node in self.schedule.placed):
                self._copy(self._arrays[node], home, self._spares[node][1])

    def _copy(self, source: Operand, target: Operand, parts: Sequence[Box]) -> None:
        for box in parts:
            elementwise.copy(self.program, self.within(source, box), self.within(target, box))

    def box(self, symbolic: Box | None) -> Box | None:
        return symbolic and Box(*map(self.sizes, symbolic))

    def keep_slab(self, node: Node, array: Operand, axis: int, start: int) -> None:
        """The array stands for the node's elements from `start` on."""
        strides: Sizes = self.program.strides[array.place]
        self.put(node, self.program.view(array, self.sizes(node.shape), strides, -start * strides[axis]))


def _reshaped(shape: Shape, strides: Strides, wanted: Shape, itemsize: int) -> Strides | None:
    """The strides of a view with the wanted shape, if there is one."""
    if 0 in shape:
        return dense(wanted, itemsize)
    runs, (steps,) = merge_axes(shape, [strides])
    waiting, found = [*zip(runs, steps, strict=True)], []
    left, step = 1, itemsize
    for size in reversed(wanted):
        if left == 1 and waiting:
            left, step = waiting.pop()
        if left % size:
            return None
        found.append(step)
        left, step = left // size, step * size
    return tuple(found[::-1])
