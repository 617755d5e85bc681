"""The record of one trace: typed and ranked values, and the steps that compute them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from numgemm.calls.call import view
from numgemm.core.arrays import HostArray
from numgemm.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    NARROW_FLOATS,
    DType,
    require_use,
    value_range,
)
from numgemm.core.formula import Formula, FormulaBuilder

DEFAULT_TYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64}


class Node(NamedTuple):
    term: int  # a Python scalar's is worked out on the host; any other has the type `working(dtype)`
    dtype: DType
    rank: int = 0
    is_reduced: bool = False  # it comes of a reduction without keepdims
    weak: type | None = None  # of a Python scalar


def working(dtype: DType) -> DType:
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def _within(value: int, least: int, greatest: int, name: str) -> int:
    if not least <= value <= greatest:
        raise OverflowError(f"the Python integer {value} is out of bounds for {name}")
    return value


class Graph(FormulaBuilder):
    def __init__(self, name: str, arguments: int) -> None:
        super().__init__()
        self.name, self._arguments = name, arguments
        self.captured: list[HostArray] = []  # arrays that the function closes over: further arguments
        self.refusal: TypeError | None = None  # kept, since the function may catch it
        # What `x.dtype` gives. It stands for the widened type, so converting to it does not round.
        self.own_types = {dtype: dtype.newbyteorder("=") for dtype in NARROW_FLOATS}

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or TypeError(f"{self.name} cannot be fused: {reason}")
        raise self.refusal

    def steps(self) -> Formula:
        return tuple(self._steps)

    def array(self, index: int, dtype: DType, rank: int) -> Node:
        return Node(self.cast(self.add("load", dtype, detail=index), working(dtype)), dtype, rank)

    def scalar(self, index: int, dtype: DType, weak: type | None) -> Node:
        term = self.add("python_argument", dtype, detail=index)
        return Node(term, dtype, weak=weak) if weak else Node(self.number(term, dtype), dtype)

    def literal(self, value: Any) -> Node:
        """A number or an array that is no argument."""
        if (kind := type(value)) in DEFAULT_TYPES:
            return Node(self.python_constant(value), DEFAULT_TYPES[kind], weak=kind)
        if not isinstance(value, np.ndarray | np.generic | list | tuple | int | float):
            self.refuse(f"it uses a {kind.__name__} as a number or a NumPy array")
        try:
            array: Any = view(f"a {kind.__name__} that it uses", value)[1]
            require_use("what it closes over", array.dtype)
        except TypeError as error:
            self.refuse(str(error))
        if not array.shape:
            return Node(self.number(self.python_constant(array.item()), array.dtype), array.dtype)
        alike = ((x.dtype, x.shape, x.tobytes()) for x in self.captured)
        own = array.dtype, array.shape, array.tobytes()
        index = next((i for i, x in enumerate(alike) if x == own), len(self.captured))
        if index == len(self.captured):
            self.captured.append(array.copy())
        return self.array(self._arguments + index, array.dtype, array.ndim)

    def python_constant(self, value: Any) -> int:
        return self.add("python_constant", FLOAT64, detail=(repr(value), value))  # 0, 0.0 and -0.0 are equal

    def known(self, term: int) -> Any:
        """The value of a Python constant, or None."""
        op, _, _, detail = self._steps[term]
        return detail[-1] if op == "python_constant" else None  # type: ignore[index]

    def python(self, function: Callable[..., Any], term: int, *others: int) -> int:
        values = [*map(self.known, (term, *others))]
        if None in values:
            return self.add("python", FLOAT64, term, *others, detail=function)
        return self.python_constant(function(*values))

    def length(self, x: Node) -> int:
        return self.add("python_length", INT64, x.term)

    def number(self, term: int, dtype: DType) -> int:
        """A Python scalar, in the kernel. An integer wraps."""
        value = self.known(term)
        if value is not None and (dtype in FLOATS or float(value) == value):
            return self.constant(value, working(dtype))
        return self.add("number", working(dtype), term)

    def within(self, term: int, least: int, greatest: int, name: str) -> int:
        return self.python(_within, term, *map(self.python_constant, (least, greatest, name)))

    def convert(self, x: Node, dtype: DType) -> int:
        """As an operand of an operation on `dtype`."""
        if not x.weak:
            return self.cast(x.term, working(dtype))
        if dtype == BOOL and x.weak is not bool:
            return self.number(self.python(bool, x.term), dtype)
        if x.weak is int and dtype in FLOATS:
            return self.number(self.python(float, x.term), dtype)
        if x.weak is int:
            return self.number(self.within(x.term, *value_range(dtype), dtype.name), dtype)
        return self.number(x.term, dtype)

    def strong(self, x: Node) -> Node:
        return Node(self.convert(x, x.dtype), x.dtype) if x.weak else x

    def derived(self, term: int, dtype: DType, *operands: Node) -> Node:
        """The result of an elementwise operation."""
        reduced = [x.rank for x in operands if x.is_reduced]
        if reduced and any(x.rank > max(reduced) for x in operands):
            self.refuse("it broadcasts a reduction back without keepdims=True")
        return Node(term, dtype, max(x.rank for x in operands), bool(reduced))
