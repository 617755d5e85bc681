"""What fusion makes of a graph: launches in order, each with the nodes that it computes."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numgemm.core.sizes import pinned
from numgemm.graph.nodes import Line, Node, Place
from numgemm.graph.terms import Scalar, Term, Values, apply
from numgemm.graph.views import Sizes


class Output(NamedTuple):
    value: Place
    target: Place


class Box(NamedTuple):
    """The elements of a node from `starts` on."""

    starts: Sizes
    sizes: Sizes


@dataclass(eq=False)
class Kernel:
    """A formula over the indices of `shape`, or else a `node` that is lowered whole."""

    position: int  # It reads and writes memory as the node there does.
    order: int  # Later kernels have greater numbers, also at one position.
    shape: list[Scalar]
    outputs: list[Output] = field(default_factory=list)
    node: Node | None = None
    row: int | None = None  # the axis that its folds run along. Other values may be shared by a whole row
    folded: tuple[int, ...] = ()  # the axes of a fold over several, which is then all that it does
    product: Place | None = None  # whose epilogue it is
    cuts: dict[int, set[Scalar]] = field(default_factory=dict)  # where a join changes its part, by axis
    skipped: Box | None = None  # of its target, which a write replaces before anything reads it
    loads: list[Place] = field(default_factory=list)
    lines: set[Line | None] = field(default_factory=set)
    folds: list[Node] = field(default_factory=list)
    steps: int = 0
    reads: int = 0  # the arrays that it would load if nothing more joined it

    @property
    def is_plain(self) -> bool:
        """Whether it is still free to become a product's epilogue, or to be cut into boxes."""
        return self.row is None and not self.folded and self.product is None and self.node is None

    @property
    def reduces(self) -> bool:
        return self.row is not None or bool(self.folded)

    def length(self, axis: int) -> Scalar:
        """The summed axis of a matrix product counts as the one after the kernel's own."""
        return (
            self.product.node.arguments[0].shape[-1]
            if self.product and axis == len(self.shape)
            else self.shape[axis]
        )

    def sums_along(self, axis: int | None) -> bool:
        return axis == len(self.shape) or axis in self.folded or (axis == self.row and bool(self.folds))


class Slabs(NamedTuple):
    """Kernels that run on a part of one axis at a time, so that the `local` arrays are never whole."""

    kernels: list[tuple[Kernel, int]]  # each with that axis
    local: dict[Node, int]
    shared: dict[Node, int]  # a matrix that several of them read, with its axis


class Destination(NamedTuple):
    """The detail of a `result` node, which only a schedule has."""

    slot: int
    is_out: bool


def is_fresh(node: Node) -> bool:
    """Whether a kernel that has it as its target finds nothing there that another could read."""
    return node.op not in ("input", "own", "reshape") and not (node.op == "result" and node.detail.is_out)


class Thresholds(NamedTuple):
    """The sizes from which a schedule changes its kernels. Below them, new sizes compile nothing."""

    large: int  # elements
    slab_bytes: int
    short_length: int | None = None  # For compiling ahead, it replaces the length of folds that might unroll.


class Schedule:
    """It serves the calls in which each of the `assumed` terms has the value that is given."""

    def __init__(self, values: Values, thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        self.kernels: list[Kernel | Slabs] = []
        self.results: list[Node] = []
        self.stored: dict[Node, Kernel | None] = {}  # with the kernel that computes it, if one alone does
        self.placed: dict[Node, Node] = {}  # in the memory of another, which would only copy it
        self.operands: dict[Place, list[Place]] = {}  # of what a kernel computes; or a join's parts
        self.unrolled: dict[Node, tuple[int, ...]] = {}  # short folds, with their axes' sizes
        self.extras: dict[tuple[Node, int], Node] = {}
        self.swappable: set[Node] = set()  # arrays that writes may move between two blocks of memory
        self.to_split: set[Node] = set()  # sums that could run in slabs, if they had kernels of their own
        self.inflated: set[Node] = set()  # what comes of a product or a broadcast
        self.is_wasteful = False  # whether a huge `inflated` node is stored whole
        self.assumed: dict[Scalar, Any] = {}
        self.formulas: dict[Any, Any] = {}  # which lowering keeps here
        self.values: Values | None = values  # of the call that it is being made for

    def ask(self, x: Scalar) -> Any:
        assert self.values is not None
        return self.assumed.setdefault(x, pinned(self.values[x])) if type(x) is Term else x

    def same(self, x: Scalar, y: Scalar) -> bool:
        return x == y or self.ask(apply(operator.eq, x, y))

    def exceeds(self, x: Scalar, y: Scalar) -> bool:
        return self.ask(apply(operator.gt, x, y))
