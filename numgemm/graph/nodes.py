"""The nodes of a graph, in the order in which the function made them.

Only an `input` or an `own` node is ever written, and a node reads memory as it is at the node's position.

| op | arguments | detail |
|---|---|---|
| `input` | | its number |
| `number`, `constant` | | a scalar that a launch is given; a value that is compiled in |
| `iota` | | None. It counts from 0 in int64 |
| `view` | what is no view | an `Access` |
| `reshape` | any | 0 if it copies only what it must, or the step that a view needs, as in `ravel` |
| `own` | its first values, if it has any | None |
| `write` | the target, and what broadcasts to it | None |
| `join` | its parts | the axis |
| `fold` | any | a `Reduction` and the axes, which stay with size 1 |
| `call` | arrays | a `Routine`. It stands for the first result |
| `extra` | a call | which further result it is |

Any other op is a step of a formula, whose arguments broadcast.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numgemm.core.dtypes import BOOL, INT64, DType
from numgemm.core.formula import Reduction
from numgemm.core.strides import NUMPY_DIMENSIONS
from numgemm.graph import views
from numgemm.graph.terms import Scalar, Term, Terms, apply, hint, identity, on_sizes
from numgemm.graph.views import Access, Sizes

IN_MEMORY = frozenset(("input", "own", "reshape", "call", "extra"))
_STRUCTURAL = IN_MEMORY | {"result", "iota", "view", "write", "join", "fold"}

Line = tuple[str, int]


def place_of(line: Line | None) -> str:
    """For a message."""
    return f" (line {line[1]} of {line[0]})" if line else ""


class Node:
    __slots__ = ("arguments", "detail", "dtype", "line", "op", "position", "shape")

    def __init__(
        self, op: str, dtype: DType, shape: Sizes, arguments: tuple[Node, ...] = (), detail: Any = None
    ) -> None:
        self.op, self.dtype, self.shape, self.arguments, self.detail = op, dtype, shape, arguments, detail
        self.position = -1
        self.line: Line | None = None

    @property
    def is_map(self) -> bool:
        return self.op not in _STRUCTURAL

    @property
    def base(self) -> Node:
        return self.arguments[0] if self.op == "view" else self

    @property
    def root(self) -> Node:
        """The node whose memory it may share."""
        node = self
        while node.op in ("view", "reshape"):
            node = node.arguments[0]
        return node

    @property
    def target(self) -> Node | None:
        """What it writes to."""
        writes = self.op == "write" or (self.op == "call" and self.detail.writes)
        return self.arguments[0] if writes else None


class Routine:
    """Work that is lowered whole, such as a product. `lowering/fused/routines.py` has the rest of it."""

    name: str
    numbers: Sequence[Scalar] = ()
    writes = False  # to its first argument, and then it has no result
    overwrites = False  # all of that, which it does not read
    takes_epilogue = False
    is_row_softmax = False
    is_matrix_product = False  # of two arrays of the result's rank, whose batch axes broadcast
    by_row: Sequence[int] = ()  # the arguments of another product whose second-to-last axis is the result's

    @property
    def may_be_cut(self) -> bool:
        return self.is_matrix_product or bool(self.by_row)


class Place(NamedTuple):
    """Elements of a node that is no view."""

    node: Node
    access: Access


def place(node: Node, access: Access) -> Place:
    if node.op == "view":
        return Place(node.arguments[0], views.compose(node.detail, access))
    return Place(node, access)


@on_sizes
def _broadcast(x: int, y: int) -> int:
    return x if x == y else y if x == 1 else stretched(y, x)


@on_sizes
def stretched(size: int, target: int) -> int:
    if size != target and size != 1:
        raise ValueError(f"an axis of size {size} does not broadcast to {target}")
    return target


class Graph:
    """Collects nodes. Those that are equal, with no write between them, are one."""

    def __init__(self) -> None:
        self.terms = Terms()
        self.nodes: list[Node] = []
        self.last_write = -1  # its position
        self.line: Line | None = None  # of the user's code, for the nodes that come next
        self.checks: list[Scalar] = []  # terms that raise for shapes or indices that do not fit
        self._made: dict[Hashable, Node] = {}
        self._covered: dict[Term, frozenset[Term]] = {}  # the sizes that each broadcast size comes of

    def append(self, node: Node) -> Node:
        if len(node.shape) > NUMPY_DIMENSIONS:
            raise ValueError(f"an array has the shape {node.shape}: at most {NUMPY_DIMENSIONS} dimensions")
        node.position, node.line = len(self.nodes), self.line
        self.nodes.append(node)
        if node.target is not None:
            self.last_write = node.position
            self._made.clear()
        return node

    def start_again(self) -> None:
        """For a pass that appends the nodes again, with new ones among them."""
        self.nodes, self.last_write = [], -1
        self._made.clear()

    def make(self, op: str, dtype: DType, shape: Sizes, *arguments: Node, detail: Any = None) -> Node:
        key = op, dtype, shape, arguments, identity(detail)
        if (node := self._made.get(key)) is None:
            node = self._made[key] = self.append(Node(op, dtype, shape, arguments, detail))
        return node

    def check(self, function: Any, *arguments: Any) -> Scalar:
        """It runs before any write, also if no node needs its value."""
        self.checks.append(result := apply(function, *arguments))
        return result

    def broadcast(self, *shapes: Sizes) -> Sizes:
        common = max(shapes, key=len, default=())
        try:
            for shape in shapes:
                if shape and shape != common:
                    lead = len(common) - len(shape)
                    common = (*common[:lead], *map(self._broadcast_size, common[lead:], shape))
        except ValueError:
            listed = " and ".join(str(tuple(map(hint, x))) for x in shapes if x)
            raise ValueError(f"operands of shapes {listed} do not broadcast together") from None
        return common

    def _broadcast_size(self, x: Scalar, y: Scalar) -> Scalar:
        if x == y or y == 1 or x == 1:
            return y if x == 1 else x
        if type(x) is not Term or type(y) is not Term:
            known, other = (y, x) if type(x) is Term else (x, y)
            self.check(stretched, other, known)
            return known
        of_x, of_y = (self._covered.get(z, frozenset((z,))) for z in (x, y))
        if of_x >= of_y or of_y >= of_x:
            return x if of_x >= of_y else y
        self._covered[size := self.check(_broadcast, x, y)] = of_x | of_y
        return size

    def add(self, op: str, dtype: DType, *arguments: Node, detail: Hashable = None) -> Node:
        return self.make(op, dtype, self.broadcast(*[x.shape for x in arguments]), *arguments, detail=detail)

    def apply(self, op: str, *arguments: Node) -> Node:
        """An operation whose result has the type of its last argument."""
        return self.add(op, arguments[-1].dtype, *arguments)

    def test(self, op: str, *arguments: Node) -> Node:
        return self.add(op, BOOL, *arguments)

    def constant(self, value: float, dtype: DType) -> Node:
        return self.make("constant", dtype, (), detail=float(value))

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.add("cast", dtype, x)

    def store(self, x: Node, dtype: DType) -> Node:
        """Rounded and saturated."""
        return x if x.dtype == dtype else self.add("store", dtype, x)

    def snapshot(self, x: Node) -> Node:
        """Its values as they are now, whatever is written later."""
        return self.add("cast", x.dtype, x) if x.root.op in ("input", "own") else x

    def view(self, x: Node, shape: Sizes, access: Access) -> Node:
        base, access = place(x, views.compose(access, views.whole(shape)))
        if shape == base.shape and access == views.whole(shape):
            return base
        return self.make("view", x.dtype, shape, base, detail=access)

    def fold(self, reduction: Reduction, x: Node, axes: Sequence[int]) -> Node:
        if not (moving := tuple([axis for axis in sorted(axes) if x.shape[axis] != 1])):
            return x
        shape = tuple([1 if axis in moving else size for axis, size in enumerate(x.shape)])
        return self.make("fold", x.dtype, shape, x, detail=(reduction, moving))

    def iota(self, length: Scalar) -> Node:
        return self.make("iota", INT64, (length,))

    def call(self, routine: Routine, dtype: DType, shape: Sizes, *arguments: Node) -> Node:
        if routine.writes:
            return self.append(Node("call", dtype, shape, arguments, routine))
        return self.make("call", dtype, shape, *arguments, detail=routine)
