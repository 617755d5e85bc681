"""Typed scalars and vectors whose operators emit LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from numgemm.codegen.emitting import active, builder
from numgemm.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, SIGNED, DType

_LANE_INDEX = ir.IntType(32)


def llvm_type(dtype: DType, lanes: int = 0) -> ir.Type:
    """A type in registers: bool is one bit, and narrower floats and 4-bit integers are their raw bits."""
    if dtype == FLOAT32 or dtype == FLOAT64:
        element = ir.FloatType() if dtype == FLOAT32 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


class Value:
    """A run-time scalar (`lanes` is 0) or vector.

    Both sides of an operator have one dtype, which a Python number takes on, and a scalar is
    repeated to match a vector. Integers wrap. `//` and `%` are for operands that are not negative.
    """

    __slots__ = ("dtype", "ir", "lanes")

    def __init__(self, value: ir.Value, dtype: DType) -> None:
        self.ir = value
        self.dtype = dtype
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 0

    @property
    def is_float(self) -> bool:
        return self.dtype == FLOAT32 or self.dtype == FLOAT64

    def like(self, value: ir.Value) -> Value:
        return Value(value, self.dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type. A vector's lanes change with the element's size."""
        lanes = max(self.lanes, 1) * self.dtype.itemsize // dtype.itemsize
        type_ = llvm_type(dtype, lanes if self.lanes or lanes > 1 else 0)
        return Value(builder().bitcast(self.ir, type_), dtype)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        blank = llvm_type(self.dtype, lanes)(ir.Undefined)
        return shuffle(self.like(builder().insert_element(blank, self.ir, _LANE_INDEX(0))), [0] * lanes)

    def lane(self, index: int) -> Value:
        return self.like(builder().extract_element(self.ir, _LANE_INDEX(index)))

    def _arithmetic(self, other: ValueLike, on_floats: str, on_integers: str, swap: bool = False) -> Value:
        x, y = unify(other, self) if swap else unify(self, other)
        return x.like(getattr(builder(), on_floats if x.is_float else on_integers)(x.ir, y.ir))

    def _compare(self, other: ValueLike, op: str) -> Value:
        x, y = unify(self, other)
        if x.is_float:
            compare = builder().fcmp_unordered if op == "!=" else builder().fcmp_ordered
        else:
            compare = builder().icmp_signed if x.dtype in SIGNED else builder().icmp_unsigned
        return Value(compare(op, x.ir, y.ir), BOOL)

    def __add__(self, other: ValueLike) -> Value:
        if type(other) is int and other == 0 and not self.is_float:
            return self
        return self._arithmetic(other, "fadd", "add")

    def __mul__(self, other: ValueLike) -> Value:
        return self if type(other) is int and other == 1 else self._arithmetic(other, "fmul", "mul")

    def __sub__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "fsub", "sub")

    def __rsub__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "fsub", "sub", swap=True)

    def __truediv__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "fdiv", "")

    def __rtruediv__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "fdiv", "", swap=True)

    def __floordiv__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "", "udiv")

    def __mod__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "", "urem")

    def __and__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "", "and_")

    def __or__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "", "or_")

    def __xor__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "", "xor")

    def __lshift__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "", "shl")

    def __rshift__(self, other: ValueLike) -> Value:
        return self._arithmetic(other, "", "ashr" if self.dtype in SIGNED else "lshr")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return (-0.0 if self.is_float else 0) - self

    def __abs__(self) -> Value:
        if self.is_float:
            return active.get().intrinsic("fabs", self)
        return maximum(self, -self) if self.dtype in SIGNED else self

    def __lt__(self, other: ValueLike) -> Value:
        return self._compare(other, "<")

    def __le__(self, other: ValueLike) -> Value:
        return self._compare(other, "<=")

    def __gt__(self, other: ValueLike) -> Value:
        return self._compare(other, ">")

    def __ge__(self, other: ValueLike) -> Value:
        return self._compare(other, ">=")

    def __eq__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return self._compare(other, "==")

    def __ne__(self, other: ValueLike) -> Value:  # type: ignore[override]
        return self._compare(other, "!=")

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python's control flow: use when() or select()")

    __radd__, __rmul__ = __add__, __mul__


ValueLike = Value | int | float


def constant(number: float, dtype: DType = INT64, lanes: int = 0) -> Value:
    element = llvm_type(dtype)
    if isinstance(element, ir.IntType):
        literal = element(int(number) % (1 << element.width))
    else:
        with np.errstate(over="ignore"):
            literal = element(float(dtype.type(number)))
    if not lanes:
        return Value(literal, dtype)
    return Value(_vector_literal(element, [str(literal)] * lanes), dtype)


def vector_of(integers: Sequence[int], dtype: DType) -> Value:
    return Value(_vector_literal(llvm_type(dtype), [str(constant(x, dtype).ir) for x in integers]), dtype)


def _vector_literal(element: ir.Type, lanes: list[str]) -> ir.Constant:
    """As one string: llvmlite would make an object of each lane, which is slow for wide vectors."""
    literal = ir.FormattedConstant(element, "<" + ", ".join(lanes) + ">")
    literal.type = ir.VectorType(element, len(lanes))
    return literal


def unify(*operands: ValueLike) -> list[Value]:
    """The operands as values of one type and width. Python numbers alone become int64."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype = values[0].dtype if values else INT64
    if any(value.dtype != dtype for value in values):
        raise TypeError(f"operands of different types: {[value.dtype for value in values]}")
    lanes = max((value.lanes for value in values), default=0)
    return [x.splat(lanes) if isinstance(x, Value) else constant(x, dtype, lanes) for x in operands]


def as_value(operand: ValueLike) -> Value:
    return operand if isinstance(operand, Value) else constant(operand)


def select(condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
    x, y = (value.splat(condition.lanes or value.lanes) for value in unify(if_true, if_false))
    return x.like(builder().select(condition.ir, x.ir, y.ir))


def minimum(x: ValueLike, limit: ValueLike) -> Value:
    """The lesser of the two. A NaN in `x` passes through; one in `limit` is ignored."""
    x, limit = unify(x, limit)
    return select(limit < x, limit, x)


def maximum(x: ValueLike, limit: ValueLike) -> Value:
    """The greater of the two. A NaN in `x` passes through; one in `limit` is ignored."""
    x, limit = unify(x, limit)
    return select(limit > x, limit, x)


def multiply_add(x: ValueLike, y: ValueLike, z: ValueLike) -> Value:
    """`x * y + z`, fused where the machine can."""
    x, y, z = unify(x, y, z)
    return active.get().intrinsic("fmuladd", x, y, z) if x.is_float else x * y + z


def shuffle(x: Value, indices: Sequence[int], second: Value | None = None) -> Value:
    """The chosen lanes of `x`, followed by those of `second`."""
    mask = _vector_literal(_LANE_INDEX, [f"i32 {index}" for index in indices])
    other = x.ir.type(ir.Undefined) if second is None else second.ir
    shuffled = _Shuffle(builder().block, x.ir, other, mask)
    builder()._insert(shuffled)
    return x.like(shuffled)


class _Shuffle(ir.ShuffleVector):
    """llvmlite's own constructor wants an object for each index."""

    def __init__(self, block: ir.Block, x: ir.Value, y: ir.Value, mask: ir.Constant) -> None:
        result = ir.VectorType(x.type.element, mask.type.count)
        ir.Instruction.__init__(self, block, result, "shufflevector", [x, y, mask])


def each_lane(function: Callable[..., Value], *arguments: Value) -> Value:
    """Apply a function of scalars to vectors, lane by lane."""
    vectors = unify(*arguments)
    if not vectors[0].lanes:
        return function(*vectors)
    result = vectors[0].ir.type(ir.Undefined)
    for index in range(vectors[0].lanes):
        scalar = function(*(vector.lane(index) for vector in vectors))
        result = builder().insert_element(result, scalar.ir, _LANE_INDEX(index))
    return vectors[0].like(result)
