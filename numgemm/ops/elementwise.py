"""What `binary` and `sum` share: the gathering of their operands, and the types that they compute in."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numgemm.calls.call import Call
from numgemm.containers import blocked
from numgemm.containers.blocked import BlockedArray
from numgemm.core.dtypes import (
    BOOL,
    FLOAT8S,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    UINT64,
    DType,
    narrowest,
    promote,
    promote_weak,
    value_range,
    working_float,
)
from numgemm.core.formula import COMPARISONS
from numgemm.core.site import Site
from numgemm.core.strides import Shape
from numgemm.cpu.sites import NUMPY
from numgemm.lowering.operands import Argument, Number, Operand, Recipe


def first_home(operands: Sequence[Any]) -> Site:
    """That of the first array. Among scalars, one on a device decides."""
    first = next((x for x in operands if getattr(x, "shape", not isinstance(x, int | float))), None)
    if first is not None:
        return blocked.site_holding(first)
    return next((site for site in map(blocked.site_holding, operands) if site is not NUMPY), NUMPY)


class ElementwiseCall(Call):
    """The result has the layout of a blocked `out`, or else of the first blocked operand: the leader."""

    __slots__ = ("dtype", "layout", "leader", "out")

    def __init__(self, operands: Sequence[Any], out: Any, out_dtype: Any, device: Any) -> None:
        super().__init__(first_home(operands), device)
        self.leader = next((x for x in (out, *operands) if isinstance(x, BlockedArray)), None)
        self.layout = None if self.leader is None else blocked.layout_of("out", self.leader)
        if isinstance(out, BlockedArray):
            self.out, self.dtype = self.destination(out.data, out_dtype, self.layout, out.shape)
        else:
            self.out, self.dtype = self.destination(out, out_dtype)

    def operand(self, name: str, value: Any) -> Argument:
        return (
            blocked.gather(self, name, value)
            if isinstance(value, BlockedArray)
            else self.argument(name, value)
        )

    def scale(self, name: str, value: Any) -> Argument | None:
        if not isinstance(argument := self.term(name, value), Operand):
            return argument
        if any(size != 1 for size in self.shape(argument)):
            raise ValueError(f"{name} must be a scalar, not an array of shape {self.shape(argument)}")
        return self.redescribe(argument, argument.dtype, (), ())

    def wrap_as_leader(self, shape: Shape) -> None:
        if self.leader is None:
            return
        if len(shape) != len(self.leader.shape):
            raise ValueError(f"a result of shape {shape} cannot have the layout {self.leader.layout}")
        self.wrap = functools.partial(BlockedArray, shape=shape, layout=self.leader.layout)


def _promoted(operands: Sequence[Argument]) -> DType:
    weak = [x.weak for x in operands if isinstance(x, Number) and x.weak]
    strong = [x.dtype for x in operands if not (isinstance(x, Number) and x.weak)]
    strong.sort(key=FLOAT8S.__contains__)  # last, or two of them would outvote a 16-bit float
    return functools.reduce(promote_weak, weak, functools.reduce(promote, strong, BOOL))


def _float_type(operands: Sequence[Argument], result: DType) -> DType:
    """A Python float alone asks for float64 only where the result keeps it, since some GPUs have none."""
    types = [x.dtype for x in operands if not (isinstance(x, Number) and x.weak)]
    wide = any(t == FLOAT64 or (t in INTEGERS and t.itemsize >= 4) for t in types)
    return FLOAT64 if wide or not types or result == _promoted(operands) == FLOAT64 else FLOAT32


def _exact_type(operands: Sequence[Argument], promoted: DType, op: Callable[[int, int], int]) -> DType:
    """The narrowest type that holds the operands and every result. With none, 64 bits wrap."""
    if promoted.itemsize == 8 and any(x.dtype.itemsize == 8 for x in operands):
        return promoted
    return narrowest(
        (INT16, INT32, INT64, UINT64), *_span([value_range(x.dtype) for x in operands], op), INT64
    )


def _span(ranges: Sequence[tuple[int, int]], op: Callable[[int, int], int]) -> tuple[int, int]:
    """The least and the greatest of operands in these ranges, and of `op` applied to them in turn."""
    ends = ranges[0]
    for limits in ranges[1:]:
        reached = [*ends, *limits, *(op(x, y) for x in ends for y in limits)]
        ends = min(reached), max(reached)
    return ends


def _exact_op(op: str) -> Callable[[int, int], int]:
    return getattr(operator, op) if op in ("add", "sub", "mul") else max


def check_python_integers(call: Call, named: dict[str, Argument], op: str) -> None:
    """Beside integers, a huge one must fit the 64 bits that they compute in, and not wrap narrower ones."""
    values = {
        name: call.numbers[x.place] for name, x in named.items() if isinstance(x, Number) and x.weak is int
    }
    if not values or (promoted := _promoted(list(named.values()))) not in INTEGERS:
        return
    ranges = [(values[name],) * 2 if name in values else value_range(x.dtype) for name, x in named.items()]
    low, high = value_range(UINT64 if promoted == UINT64 else INT64)
    span = _span(ranges, _exact_op(op))
    for name, value in values.items():
        may_wrap = promoted.itemsize < 8 and named[name].dtype.itemsize == 8
        least, greatest = span if may_wrap else (value, value)
        if least < low or greatest > high:
            raise ValueError(
                f"{name} is {value}, which cannot be combined with {promoted}: pass it as a float"
            )


def binary_types(
    op: str, operands: Sequence[Argument], scaled: bool, fused: bool, wanted: DType | None, has_float64: bool
) -> tuple[DType, DType]:
    """The type that `binary` computes in, and that of its default result. `wanted` replaces that."""
    promoted = _promoted(operands)
    default = BOOL if op in COMPARISONS and not fused else promoted
    if promoted in INTEGERS and not (scaled or fused or op == "div"):
        return _exact_type(operands, promoted, _exact_op(op)), default
    usual = _float_type(operands, default if wanted is None else wanted)
    default = usual if promoted in INTEGERS and (fused or op not in COMPARISONS) else default
    return working_float(usual, wanted, has_float64), default


def sum_types(
    operands: Sequence[Argument], scaled: bool, wanted: DType | None, has_float64: bool
) -> tuple[DType, DType]:
    """The type that `sum` computes in, and that of its default result. `wanted` replaces that."""
    promoted = _promoted(operands)
    if promoted in INTEGERS and not scaled:
        return _exact_type(operands, promoted, operator.add), promoted
    usual = _float_type(operands, promoted)
    return working_float(usual, wanted, has_float64), usual if promoted in INTEGERS else promoted


def read_scaled(recipe: Recipe, operand: Argument, scale: Argument | None, dtype: DType) -> int:
    x = recipe.read(operand, dtype)
    return x if scale is None else recipe.apply("mul", recipe.read(scale, dtype), x)
