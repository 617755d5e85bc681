"""The state of one trace: its graph, its inputs, and how Python's numbers enter that graph."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numgemm.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, NARROW_FLOATS, DType, value_range
from numgemm.core.tracing import tracing
from numgemm.graph import terms
from numgemm.graph.nodes import Graph, Line, Node, place_of
from numgemm.graph.terms import Scalar, Source, Term

DEFAULT_TYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64}

MOST_OPERATIONS = 100_000
SHARED_WRITE = "it writes to an array that has a reshape, which in NumPy"
_LIBRARIES = ("numgemm", "numpy", "scipy", "functools", "contextlib", "copy", "operator")


class Unsupported(Exception):
    """It ends an operation that has no fused form. NumPy may still run that on the host."""


class Value(NamedTuple):
    """An operand of arithmetic."""

    term: Any  # a node of the type `working(dtype)`, or a scalar that the host works out
    dtype: DType
    weak: type | None = None  # if it stands for one of Python's numbers


class Kind(NamedTuple):
    """All that a trace assumes of an input."""

    dtype: DType
    rank: int | None  # None for a number on the host
    weak: type | None = None


class Pool(NamedTuple):
    """Where a call's values come from."""

    read: list[Any]  # by the function, from its arguments and surroundings
    derived: list[Any]  # by NumPy, from those
    constant: list[Any]

    def value_of(self, owners: Sequence[Leaf], source: Source) -> Any:
        leaf = owners[source.input]
        value = self[leaf.source][leaf.place]
        if leaf.format and (part := source.input - leaf.first_input) > 1:
            value = getattr(value, ("scale", "zero_point", "offset")[part - 2])
        return value if source.axis is None else np.shape(value)[source.axis]


READ, DERIVED, CONSTANT = range(3)


class Leaf(NamedTuple):
    """A value of the pool, and the inputs of the graph that it gives."""

    name: str
    source: int
    place: int  # in its part of the pool
    is_argument: bool
    first_input: int
    kinds: tuple[Kind | None, ...]
    format: Any = None  # of weights
    is_complex: bool = False  # Its input then has a last axis with the two parts.


def working(dtype: DType) -> DType:
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def _within(value: int, least: int, greatest: int, name: str) -> int:
    if not least <= value <= greatest:
        raise OverflowError(f"the Python integer {value} is out of bounds for {name}")
    return value


def current() -> Recorder:
    if (recorder := tracing.get()) is None:
        raise TypeError("a value from inside a fused function was kept after that had been traced")
    return recorder


def is_users(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


def users_line() -> Line | None:
    frame: Any = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


class Recorder(Graph):
    def __init__(self, name: str, keeps_scalars_in_memory: bool) -> None:
        super().__init__()
        self.name, self.keeps_scalars_in_memory = name, keeps_scalars_in_memory
        self.refusal: TypeError | None = None  # It is kept, since the function may catch it.
        self.pool = Pool([], [], [])
        self.leaves: list[Leaf] = []
        self.owners: list[Leaf] = []  # of each input
        self.host_steps: list[Any] = []
        self.ordered_inputs: dict[int, Line | None] = {}  # whose axes must lie in C order: see `layouts.py`
        self.picks = weakref.WeakKeyDictionary[Any, Any]()  # See `picks.py`.
        self.operations = 0
        self.paths: Any = None  # of the post-op's function that is running, which may branch on its argument
        self.is_inside = False  # an operation, whose parts do not count as the function's own
        self.written: list[Any] = []  # the storages that this operation has written
        self.writes_outside = self.has_loose_scalars = self.must_start_again = False
        # What `x.dtype` gives. It stands for the widened type, so converting to it does not round.
        self.own_types = {dtype: dtype.newbyteorder("=") for dtype in NARROW_FLOATS}

    def refuse(self, reason: str, line: Line | None = None) -> NoReturn:
        where = place_of(line or users_line())
        self.refusal = self.refusal or TypeError(f"{self.name} cannot be fused{where}: {reason}")
        raise self.refusal

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > MOST_OPERATIONS:
            self.refuse(f"it has more than {MOST_OPERATIONS:,} operations: fuse the body of its loop instead")

    def add_leaf(
        self,
        name: str,
        source: int,
        value: Any,
        is_argument: bool,
        kinds: tuple[Kind | None, ...],
        format: Any = None,
        is_complex: bool = False,
    ) -> Leaf:
        place, first_input = len(self.pool[source]), len(self.owners)
        leaf = Leaf(name, source, place, is_argument, first_input, kinds, format, is_complex)
        self.pool[source].append(value)
        self.leaves.append(leaf)
        self.owners += [leaf] * len(kinds)
        return leaf

    def input(self, number: int, dtype: DType, shape: tuple[int, ...], is_fixed: bool = False) -> Node:
        sizes = shape if is_fixed else [self.terms.source(Source(number, i), n) for i, n in enumerate(shape)]
        return self.append(Node("input", dtype, tuple(sizes), (), number))

    def python(self, function: Callable[..., Any], *scalars: Any) -> Scalar:
        if any(type(x) is Node for x in scalars):
            raise Unsupported("it needs the value of a number that comes from an array's elements")
        return terms.apply(function, *scalars)

    def number(self, x: Scalar, dtype: DType) -> Node:
        """A scalar, in a kernel. An integer wraps.

        Few constants are compiled in, so that the steps of a loop, and functions alike, share their kernels.
        """
        if type(x) in (int, float) and (x == 1 or terms.identity(x) in (0, terms.identity(0.0))):
            return self.constant(x, working(dtype))
        return self.make("number", working(dtype), (), detail=x)

    def within(self, x: Any, least: int, greatest: int, name: str) -> Any:
        return x if type(x) is Node else terms.apply(_within, x, least, greatest, name)

    def convert(self, x: Value, dtype: DType) -> Node:
        """As an operand of an operation on `dtype`."""
        if type(x.term) is Node:
            return self.cast(x.term, working(dtype))
        if dtype == BOOL and x.weak is not bool:
            return self.number(terms.apply(bool, x.term), dtype)
        if x.weak is int and dtype in FLOATS and not is_size(x.term):
            return self.number(terms.apply(float, x.term), dtype)
        if x.weak is int and dtype not in FLOATS and not (dtype.itemsize == 8 and is_size(x.term)):
            return self.number(self.within(x.term, *value_range(dtype), dtype.name), dtype)
        return self.number(x.term, dtype)

    def strong(self, x: Value) -> Value:
        return Value(self.convert(x, x.dtype), x.dtype) if x.weak else x


def is_size(x: Scalar) -> bool:
    return type(x) is Term and x.function is None and x.source.axis is not None


def known(x: Any) -> Any:
    """The value of a constant of Python's, or None."""
    return None if type(x) in (Term, Node) else x
