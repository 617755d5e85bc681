"""What a traced function holds in place of arrays and numbers. `methods.py` gives them their behaviour."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from numgemm.capture.recorder import (
    DEFAULT_TYPES,
    SHARED_WRITE,
    Recorder,
    Unsupported,
    Value,
    current,
    working,
)
from numgemm.core.dtypes import DType
from numgemm.graph import views
from numgemm.graph.nodes import Line, Node, stretched
from numgemm.graph.terms import Scalar, Term, on_sizes
from numgemm.graph.views import Access, Sizes

# A type checker cannot see the methods that symbols get later.
if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object

# The inputs whose axes must lie in C order for NumPy to give an array that order. None if it may not anyway.
Order = frozenset[int] | None


class Symbol(_Base):
    __slots__ = ()


class Number(Symbol):
    """Stands for one of Python's numbers."""

    __slots__ = ("_term",)

    def __init__(self, term: Term) -> None:
        self._term = term

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` believes this."""
        return type(self._term.hint)


def number(x: Scalar) -> Any:
    return Number(x) if type(x) is Term else x


def term_of(x: Any) -> Scalar:
    if type(x) is not Number:
        return x
    if x._term.table is not current().terms:
        current().refuse("it keeps a value from another call")
    return x._term


class Storage:
    """The memory that an array shares with its views. `node` has its values."""

    __slots__ = (
        "__weakref__",
        "doubted_at",
        "is_detached",
        "is_host",
        "is_outside",
        "is_part",
        "last_write",
        "node",
        "order",
        "origin",
        "recorder",
        "reshapes",
        "source",
    )

    def __init__(self, node: Node, is_outside: bool = False, source: Array | None = None) -> None:
        self.recorder, self.node, self.is_outside = current(), node, is_outside
        self.is_part = False  # of a complex array, so that it has gaps in NumPy
        self.source = source  # that it is a reshape of
        self.reshapes: list[Storage] = []
        self.order: Order = frozenset([node.detail] if is_outside and node.op == "input" else ())
        self.doubted_at: Line | None = None  # of a write that NumPy shares with it only in C order
        # These are for `host.py`.
        self.is_host = True  # NumPy can work it out before the first kernel.
        self.is_detached = False  # NumPy has made a view of it, or it is one, which writes would miss.
        self.origin: Any = None
        self.last_write: Any = None

    @property
    def root(self) -> Storage:
        return self if self.source is None else self.source._storage.root

    def rebind(self, node: Node) -> None:
        self.node = node
        for reshape in self.reshapes:
            assert reshape.source is not None
            old, source = reshape.node, reshape.source._node
            reshape.rebind(self.recorder.make("reshape", node.dtype, old.shape, source, detail=old.detail))

    def family(self) -> list[Storage]:
        return [self, *[x for reshape in self.reshapes for x in reshape.family()]]

    def require_c_order(self) -> None:
        if (order := self.root.order) is None:
            self.recorder.refuse(
                f"{SHARED_WRITE} may be a copy: call .copy() before the reshape", self.doubted_at
            )
        self.recorder.ordered_inputs.update(dict.fromkeys(order, self.doubted_at))


class Array(Symbol):
    """Stands for one of NumPy's scalars, or for a Python number that comes of an array's elements."""

    __slots__ = ("_access", "_dtype", "_recipe", "_shape", "_storage", "_weak", "_writeable")

    def __init__(
        self, storage: Storage, dtype: DType, shape: Sizes, access: Access, writeable: bool = True
    ) -> None:
        self._storage, self._dtype, self._shape, self._access = storage, dtype, shape, access
        self._writeable = writeable
        self._weak: type | None = None
        self._recipe: Any = None  # by which NumPy makes it, if it can

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if type(self) is Block else self._weak or self._dtype.type

    @property
    def _recorder(self) -> Recorder:
        if self._storage.recorder is not (recorder := current()):
            recorder.refuse("it keeps a value from another call")
        return recorder

    @property
    def _node(self) -> Node:
        """Its type is the array's own, or the working one."""
        if self._storage.doubted_at:
            self._storage.require_c_order()
        return self._recorder.view(self._storage.node, self._shape, self._access)

    @property
    def _stored(self) -> Node:
        """With the array's own type."""
        return self._recorder.store(self._node, self._dtype)

    @property
    def _value(self) -> Value:
        return Value(self._recorder.cast(self._node, working(self._dtype)), self._dtype, self._weak)

    def _viewed(self, shape: Sizes, access: Access, writeable: bool = True) -> Block:
        """`access` looks at this array from the view. NumPy views a copy of a scalar."""
        x = self if type(self) is Block else holding(self._recorder.snapshot(self._node), self._dtype)
        return Block(
            x._storage, x._dtype, shape, views.compose(x._access, access), writeable and x._writeable
        )

    def _reshaped(self, shape: Sizes, step: int = 0) -> Block:
        node = self._node
        if (
            node.op == "cast"
            and (x := node.arguments[0]).is_map
            and (x.dtype, x.shape) == (self._dtype, node.shape)
        ):
            node = x  # A reshape's source is stored, and 16 bits need no widening for that.
        storage = Storage(self._recorder.make("reshape", node.dtype, shape, node, detail=step), source=self)
        self._storage.reshapes.append(storage)
        return Block(storage, self._dtype, shape, views.whole(shape), self._writeable)


class Block(Array):
    """Stands for one of NumPy's arrays."""

    __slots__ = ()


def holding(node: Node, dtype: DType, is_array: bool = False, is_outside: bool = False) -> Array:
    kind = Block if node.shape or is_array else Array
    return kind(Storage(node, is_outside), dtype, node.shape, views.whole(node.shape))


def fresh(value: Value, is_array: bool = False) -> Array:
    """A new array. With no axes it is a scalar, as NumPy's results are."""
    recorder = current()
    return holding(recorder.snapshot(recorder.strong(value).term), value.dtype, is_array)


def weakly(x: Array, kind: type) -> Array:
    """A post-op holds Python's integers as floats, which have their range, and pass NaN on."""
    dtype = DEFAULT_TYPES[float if kind is int and current().paths else kind]
    result = fresh(Value(current().cast(x._value.term, dtype), dtype))
    result._weak = kind
    return result


def stretch(node: Node, shape: Sizes) -> Node:
    """A view of it that has the shape."""
    return current().view(node, shape, broadcasting(node.shape, shape))


def broadcasting(own: Sizes, shape: Sizes) -> Access:
    recorder, lead, access = current(), len(shape) - len(own), []
    if lead < 0:
        raise ValueError(f"an array of shape {own} does not broadcast to {shape}")
    for axis, (size, full) in enumerate(zip(own, shape[lead:], strict=True), lead):
        if size != 1 and size != full:
            try:
                recorder.check(stretched, size, full)
            except ValueError:
                raise ValueError(f"an array of shape {own} does not broadcast to {shape}") from None
        moves = 1 if size == full or type(size) is not Term else recorder.check(_is_not_one, size)
        access.append(views.FIRST if size == 1 else views.along(axis, 0, moves))
    return tuple(access)


@on_sizes
def _is_not_one(size: int) -> int:
    return 0 if size == 1 else 1


def write(target: Array, value: Node) -> None:
    """The value has the target's type, or its working one, and broadcasts to it."""
    recorder, storage = target._recorder, target._storage
    root = storage.root
    if not target._writeable:
        raise ValueError("assignment destination is read-only")
    if root.is_detached:
        raise Unsupported(
            "it writes to an array that may share memory with the result of an unsupported function, "
            "or that an array's element has picked"
        )
    broadcasting(value.shape, target._shape)
    is_whole = (
        storage is root and target._shape == root.node.shape and target._access == views.whole(target._shape)
    )
    if is_whole and not root.is_outside and not root.reshapes:
        recorder.written.append(root)
        root.node = (
            recorder.make("cast", value.dtype, target._shape, value)
            if value.shape and value.shape != target._shape
            else stretch(recorder.snapshot(value), target._shape)
        )
    else:
        recorder.append(Node("write", target._dtype, (), (writable_node(target), value)))


def writable_node(target: Array) -> Node:
    recorder, root = target._recorder, target._storage.root
    recorder.written.append(root)
    if root.is_outside:
        recorder.writes_outside = True
    if root.node.op != "own" and not (root.is_outside and root.node.op == "input"):
        root.rebind(recorder.append(Node("own", target._dtype, root.node.shape, (root.node,))))
    for storage in () if root.is_outside else root.family():
        if storage is not target._storage:
            storage.doubted_at = recorder.line
    return target._node
