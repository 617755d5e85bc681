"""Turns a trace's nodes into steps, for the sizes and chunks of one call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import dask.array as da

from numgemm.capture.recorder import working
from numgemm.core.dtypes import BOOL, INT64, DType
from numgemm.core.formula import SUM
from numgemm.core.strides import Shape
from numgemm.dask.fused import moves, reductions, routines
from numgemm.dask.fused.steps import (
    Chunks,
    Cuts,
    Follows,
    Step,
    Weights,
    broadcasting,
    even_cuts,
    needs_several_blocks,
    refuse,
    require_usual_mode,
)
from numgemm.graph import views
from numgemm.graph.nodes import Node, place
from numgemm.graph.terms import Scalar, Source, Values, ancestors
from numgemm.graph.traces import Trace
from numgemm.graph.views import FIRST, Access, Sizes, along


class Chunker:
    """A write to a temporary makes a new step, which later nodes read in place of the old one."""

    def __init__(self, values: Values, inputs: dict[int, Any]) -> None:
        self.values, self.inputs = values, inputs
        self.steps: dict[Node, Step] = {}
        self.viewed: dict[tuple[Node, Step], Step] = {}
        self.last_writes: dict[Node, int] = {}
        self.input_cuts: dict[Source, Cuts] = {
            Source(number, axis): _without_empty(cuts)
            for number, x in inputs.items()
            for axis, cuts in enumerate(getattr(x, "chunks", ()))
        }

    def results(self, trace: Trace, dtypes: Sequence[DType]) -> list[Step]:
        for node in trace.nodes:
            if node.op == "write":
                self._write(node)
            elif node.op != "view":
                self.steps[node] = self._new(node)
        return [self._stored_as(self.step(x.node), t) for x, t in zip(trace.results, dtypes, strict=True)]

    def sizes(self, shape: Sizes) -> Shape:
        return tuple([self.values[x] for x in shape])

    def step(self, node: Node) -> Step:
        """With its values as they are now."""
        if (base := node.base).op == "reshape" and self.last_writes.get(base.root, -1) > base.position:
            refuse(base, "it reads a reshape of an array that it has since written to", "reshape it later")
        if node.op != "view":
            return self.steps[node]
        if (key := (node, self.steps[base])) not in self.viewed:
            self.viewed[key] = self._view(key[1], node.shape, node.detail, node)
        return self.viewed[key]

    def _new(self, node: Node) -> Step:
        if node.op == "extra":
            return self._call(node.arguments[0], node.dtype, node.detail)
        if node.op == "call":
            return self._call(node, node.dtype, 0)
        arguments, sizes = [*map(self.step, node.arguments)], self.sizes(node.shape)
        match node.op:
            case "input":
                return self._input(node, sizes)
            case "iota":
                return self._iota(*node.shape)
            case "own" if arguments:
                return self._stored_as(arguments[0], node.dtype)
            case "own" | "reshape" if node.op == "own" or 0 in sizes:
                return self._zeros(node.dtype, node.shape)
            case "fold":
                return self._fold(node, *arguments)
            case "reshape":
                return self._reshape(node, *arguments)
            case "join":
                return self._join(node, arguments)
        return self._map(node.op, node.dtype, node.shape, *arguments, detail=node.detail)

    def _map(self, op: str, dtype: DType, shape: Sizes, *arguments: Step, detail: Any = None) -> Step:
        follows = [broadcasting(x.sizes, self.sizes(shape)) for x in arguments]
        return self._local(op, dtype, shape, arguments, detail, follows)

    def _iota(self, size: Scalar) -> Step:
        chunks = (self._natural_cuts(size),)
        move = functools.partial(da.arange, self.values[size], chunks=chunks, dtype=INT64)
        return Step("iota", INT64, (size,), chunks, move=move)

    def _input(self, node: Node, sizes: Shape) -> Step:
        if isinstance(given := self.inputs[node.detail], Weights):
            part = node.detail - given.leaf.first_input
            return Step("weights", node.dtype, node.shape, tuple([(x,) for x in sizes]), detail=(given, part))
        return _moved(node, [], lambda: given, tuple(map(_without_empty, given.chunks)))

    def _natural_cuts(self, size: Scalar) -> Cuts:
        """For an axis that no array gives chunks: as many as the input has that its size comes from."""
        length = self.values[size]
        cuts = max([self.input_cuts.get(x.source, ()) for x in ancestors([size])] + [(length,)], key=len)
        return cuts if sum(cuts) == length else even_cuts(length, -(-length // len(cuts)))

    def _local(
        self,
        op: str,
        dtype: DType,
        shape: Sizes,
        arguments: Sequence[Step],
        detail: Any,
        follows: Sequence[Follows],
        whole: Container[int] = (),
        reduced: Sequence[Scalar] = (),
    ) -> Step:
        """Each axis gets the finest chunks among those of the arguments."""
        offered: list[list[Cuts]] = [[] for _ in (*shape, *reduced)]
        follows = [tuple([None if axis in whole else axis for axis in axes]) for axes in follows]
        for x, axes in zip(arguments, follows, strict=True):
            for cuts, axis in zip(x.chunks, axes, strict=False):
                if axis is not None:
                    offered[axis].append(cuts)
        chunks = [
            (self.values[size],) if axis in whole else min(own or [self._natural_cuts(size)], key=max)
            for axis, (size, own) in enumerate(zip((*shape, *reduced), offered, strict=True))
        ]
        return Step(op, dtype, shape, tuple(chunks), arguments, detail, follows, whole)

    def _stored_as(self, x: Step, dtype: DType) -> Step:
        return x if x.dtype == dtype else self._map("store", dtype, x.shape, x)

    def _zeros(self, dtype: DType, shape: Sizes) -> Step:
        return self._local("view", dtype, shape, [Step("constant", dtype, (), (), detail=0.0)], (), [()])

    def _view(self, x: Step, shape: Sizes, access: Access, cause: Node) -> Step:
        if 0 in (sizes := self.sizes(shape)):
            return self._zeros(x.dtype, shape)
        follows: list[int | None] = []
        walks, whole = [], set[int]()
        for (start, steps), size in zip(access, x.sizes, strict=True):
            strides = [(i, self.values[step]) for i, step in steps if self.values[step] and sizes[i] > 1]
            walks.append(walk := moves.Walk(self.values[start], strides))
            is_plain = len(strides) == 1 and strides[0][1] == 1 and sizes[strides[0][0]] == size
            follows.append(strides[0][0] if is_plain else None)
            whole.update([] if is_plain else [i for i, _ in walk.strides])
        if not needs_several_blocks([x], [tuple([None if axis in whole else axis for axis in follows])]):
            return self._local("view", x.dtype, shape, [x], access, [tuple(follows)], whole)
        if any(len(walk.strides) > 1 for walk in walks):
            require_usual_mode(cause, "window or reshape")
        axes, chunks, move = moves.slicing(x.chunks[: len(x.shape)], walks, sizes)
        own = tuple([1 if i is None else shape[i] for i in axes])
        part = Step("view", x.dtype, own, chunks, [x], move=move)
        return self._view(part, shape, tuple([FIRST if i is None else along(i) for i in axes]), cause)

    def _write(self, node: Node) -> None:
        target, value = node.arguments
        access = place(target, views.whole(target.shape)).access
        if target.base.op != "own" or any(len(x.steps) > 1 for x in access):
            refuse(node, "it writes through a reshape", "write to the array itself")
        old, new = self.step(target.base), self._stored_as(self.step(value), target.dtype)
        if 0 not in self.sizes(target.shape):
            is_diagonal = len(views.axes_in(access)) < sum([len(index.steps) for index in access])
            step = (self._with_diagonal if is_diagonal else self._with_box)(node, old, access, new)
            self.steps[target.base], self.last_writes[target.base] = step, node.position

    def _with_diagonal(self, write: Node, old: Step, access: Access, new: Step) -> Step:
        walks = [(self.values[start], [self.values[step] for _, step in steps]) for start, steps in access]
        is_main = walks == [(0, [1])] * 2 and self.sizes(write.arguments[0].shape) == (min(old.sizes),)
        if not is_main or math.prod(new.sizes) != 1:
            refuse(write, "it writes to a diagonal, other than one value to all the main one", "use np.where")
        places = [self._view(self._iota(n), old.shape, (along(i),), write) for i, n in enumerate(old.shape)]
        sides = [self._map("cast", working(old.dtype), x.shape, x) for x in (new, old)]
        is_chosen = self._map("eq", BOOL, old.shape, *places)
        return self._stored_as(
            self._map("select", working(old.dtype), old.shape, is_chosen, *sides), old.dtype
        )

    def _with_box(self, node: Node, old: Step, access: Access, new: Step) -> Step:
        target = node.arguments[0]
        # The part that is written gets the axes of the whole array.
        owners = {axis: own for own, index in enumerate(access) for axis, _ in index.steps}
        shape = tuple([target.shape[x.steps[0][0]] if x.steps else 1 for x in access])
        lead = len(target.shape) - len(new.shape)
        spread = [FIRST if size == 1 else along(owners[axis]) for axis, size in enumerate(new.sizes, lead)]
        part = self._view(new, shape, tuple(spread), node)
        box = tuple([along(i, x.start, x.steps[0][1] if x.steps else 1) for i, x in enumerate(access)])
        walks = [
            moves.Walk(self.values[x.start], [(i, self.values[x.steps[0][1]])]) for i, x in enumerate(box)
        ]
        whole = {i for i, x in enumerate(walks) if x != (0, [(i, 1)]) or part.sizes[i] != old.sizes[i]}
        if any(map(old.is_split, whole)) or any(map(part.is_split, whole)):
            require_usual_mode(node, "write")
            move = functools.partial(moves.assign, walks)
            return Step("write", old.dtype, old.shape, old.chunks[: len(shape)], [old, part], move=move)
        follows = [tuple(range(len(shape)))] * 2
        return self._local("write", old.dtype, old.shape, [old, part], box, follows, whole)

    def _fold(self, node: Node, x: Step) -> Step:
        reduction, axes = node.detail
        rank = len(node.shape)
        follows = tuple([rank + axes.index(axis) if axis in axes else axis for axis in range(rank)])

        def partial(op: str, dtype: DType, detail: Any, *arguments: Step) -> Step:
            """The arguments broadcast to `x`."""
            own = [
                tuple([None if i is None else follows[i] for i in broadcasting(y.sizes, x.sizes)])
                for y in arguments
            ]
            step = self._local(op, dtype, node.shape, arguments, detail, own, (), [x.shape[i] for i in axes])
            step.chunks = tuple(
                [(1,) if i in axes else x.chunks[i] for i in range(rank)] + [x.chunks[i] for i in axes]
            )
            return step

        if not any(map(x.is_split, axes)):
            return partial("fold", node.dtype, node.detail, x)
        found = reductions.in_one_pass(x, node.detail, partial, self.values)
        return found or reductions.tree(reduction, partial("fold", node.dtype, node.detail, x))

    def _reshape(self, node: Node, x: Step) -> Step:
        """The axes that both shapes have at either end keep their chunks."""
        sizes, kept = self.sizes(node.shape), {}
        old, new = ([i for i, size in enumerate(own) if size != 1] for own in (x.sizes, sizes))
        for end in (0, -1):
            while old and new and x.sizes[old[end]] == sizes[new[end]]:
                kept[old.pop(end)] = new.pop(end)
        if any(map(x.is_split, old)):
            require_usual_mode(node, "reshape")
            return _moved(node, [x], functools.partial(moves.reshape, old, sizes))
        follows = tuple(map(kept.get, range(len(x.shape))))
        return self._local("reshape", x.dtype, node.shape, [x], None, [follows], new)

    def _join(self, node: Node, parts: list[Step]) -> Step:
        axis, follows = node.detail, [tuple(range(len(node.shape)))] * len(parts)
        step = self._local("join", node.dtype, node.shape, parts, axis, follows, {axis})
        lengths = [max(x.chunks[axis]) for x in parts if x.is_split(axis)]
        if not lengths:
            return step
        chunks = (*step.chunks[:axis], even_cuts(step.sizes[axis], max(lengths)), *step.chunks[axis + 1 :])
        parts = [x for x in parts if x.sizes[axis]]
        return _moved(node, parts, functools.partial(moves.join, axis, chunks), chunks)

    def _call(self, node: Node, dtype: DType, which: int) -> Step:
        """`which` of its results."""
        routine, sizes = node.detail, self.sizes(node.shape)
        if routine.writes:
            refuse(node, f"it gives {routine.name} an out=", "use its result")
        arguments, detail, rank = [*map(self.step, node.arguments)], (routine, which, node.dtype), len(sizes)
        if routine.is_matrix_product:
            a, b = [broadcasting(x.sizes[:-2], sizes[:-2]) for x in arguments]
            follows, depth = [(*a, rank - 2, rank), (*b, rank, rank - 1)], arguments[0].shape[-1:]
            step = self._local("call", dtype, node.shape, arguments, detail, follows, (), depth)
            return reductions.tree(SUM, step) if step.is_split(rank) else step
        follows, whole = routines.rule(node, arguments, sizes)
        step = self._local("call", dtype, node.shape, arguments, detail, follows, whole)
        if (move := routines.move(node, step, self.values)) is None:
            return step
        return _moved(node, arguments, move, dtype=dtype)


def _without_empty(cuts: Cuts) -> Cuts:
    return tuple(filter(None, cuts)) or (0,)


def _moved(
    node: Node,
    arguments: Sequence[Step],
    move: Callable[..., Any],
    chunks: Chunks | None = None,
    dtype: Any = None,
) -> Step:
    """Without `chunks`, Dask chooses them."""
    if chunks is None:
        chunks = tuple(map(_without_empty, move(*map(moves.stand_in, arguments)).chunks))
    return Step(node.op, node.dtype if dtype is None else dtype, node.shape, chunks, arguments, move=move)
