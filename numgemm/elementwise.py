"""`binary` and `sum`: their types, their formulas, and the gathering that they share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from numgemm import blocked, chain, engine
from numgemm.arrays import restride
from numgemm.blocked import BlockedArray
from numgemm.cache import memoized
from numgemm.call import Call, Held, Preparer, describe_result, view
from numgemm.chain import Stage
from numgemm.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    UINT64,
    DType,
    promote,
    promote_weak,
    value_range,
)
from numgemm.host import NUMPY
from numgemm.layout import Layout
from numgemm.operands import Argument, Number, Operand, Prepared, Recipe
from numgemm.post_ops import COMPARISONS, check_binary_op
from numgemm.site import Site
from numgemm.strides import broadcast

# One pass of `sum` reads at most this many arrays, which bounds a kernel's size and its arguments.
_SUM_WIDTH = 16


class _ElementwiseCall(Call):
    __slots__ = ("layout", "leader", "out", "shape")

    def __init__(self, operands: Sequence[Any], out: Any, device: Any) -> None:
        first = next((x for x in operands if getattr(x, "shape", ()) or isinstance(x, list)), None)
        if first is None:  # among scalars, one on a device decides
            first = next((x for x in operands if blocked.home_of(x) is not NUMPY), operands[0])
        super().__init__(blocked.home_of(first), device)
        self.out = out
        self.leader = next((x for x in (out, *operands) if isinstance(x, BlockedArray)), None)
        self.layout = None if self.leader is None else blocked.layout_of("out", self.leader)

    def operand(self, name: str, value: Any) -> Argument:
        argument = blocked.gather(self, name, value, self.layout)
        if isinstance(argument, Operand) and bool(argument.layout) != isinstance(self.out, BlockedArray):
            self.exclusive.add(argument.slot)  # equal strides do not mean the same elements
        return argument

    def scale(self, name: str, value: Any) -> Argument | None:
        argument = None if value is None else self.argument(name, value, from_host=True)
        if argument is not None and any(size != 1 for size in argument.shape):
            raise ValueError(f"{name} must be a scalar, not an array of shape {argument.shape}")
        if isinstance(argument, Operand):
            self.exclusive.add(argument.slot)
            return argument._replace(shape=(), strides=())
        return argument

    def finish(self, prepare: Preparer, request: Hashable, out_dtype: Any) -> Any:
        if isinstance(self.out, BlockedArray):
            assert self.layout is not None
            self.run_into(prepare, request, out_dtype, self.out.data, (self.layout, self.out.shape))
        elif self.out is not None:
            self.run_into(prepare, request, out_dtype, self.out)
        else:
            result = self.run(prepare, request, out_dtype)
            return result if self.leader is None else BlockedArray(result, self.shape, self.leader.layout)
        return self.out


def _promoted(operands: Sequence[Argument]) -> DType:
    weak = [x.weak for x in operands if isinstance(x, Number) and x.weak]
    strong = [x.dtype for x in operands if not (isinstance(x, Number) and x.weak)]
    return functools.reduce(promote_weak, weak, functools.reduce(promote, strong, BOOL))


def _float_type(operands: Sequence[Argument], promoted: DType) -> DType:
    types = [promoted, *(x.dtype for x in operands if not (isinstance(x, Number) and x.weak))]
    return FLOAT64 if any(t == FLOAT64 or (t in INTEGERS and t.itemsize >= 4) for t in types) else FLOAT32


def _exact_type(operands: Sequence[Argument], promoted: DType, op: Callable[[int, int], int]) -> DType:
    """The narrowest type that holds the operands and every result. With none, 64 bits wrap."""
    if promoted.itemsize == 8 and any(x.dtype.itemsize == 8 for x in operands):
        return promoted
    ranges = [value_range(x.dtype) for x in operands]
    ends = list(ranges[0])
    for limits in ranges[1:]:
        results = [op(x, y) for x in (min(ends), max(ends)) for y in limits]
        ends += [*limits, min(results), max(results)]
    fitting = (t for t in (INT16, INT32, INT64, UINT64) if _holds(t, min(ends)) and _holds(t, max(ends)))
    return next(fitting, INT64)


def _holds(dtype: DType, value: int) -> bool:
    low, high = value_range(dtype)
    return low <= value <= high


def _check_python_integers(call: Call, named: dict[str, Argument]) -> None:
    """Beside integer arrays, a Python integer must fit the 64 bits that they compute in."""
    for name, x in named.items():
        if isinstance(x, Number) and x.weak is int and not 0 <= call.numbers[x.slot] < 2**63:
            promoted = _promoted(list(named.values()))
            if promoted in INTEGERS and not _holds(
                UINT64 if promoted == UINT64 else INT64, call.numbers[x.slot]
            ):
                raise ValueError(
                    f"{name} is {call.numbers[x.slot]}, which cannot be combined with {promoted}"
                )


class _Binary(NamedTuple):
    op: str
    operands: tuple[Argument, Argument]
    scales: tuple[Argument | None, Argument | None]
    stages: tuple[Stage, ...]
    layout: Layout | None


def binary(
    op: str, x: Any, y: Any, x_scale: Any, y_scale: Any, post_ops: Any, out_dtype: Any, out: Any, device: Any
) -> Any:
    check_binary_op(op)
    call = _ElementwiseCall((x, y), out, device)
    operands = call.operand("x", x), call.operand("y", y)
    _check_python_integers(call, {"x": operands[0], "y": operands[1]})
    scales = call.scale("x_scale", x_scale), call.scale("y_scale", y_scale)
    stages = chain.gather(call, chain.normalise(post_ops), out, call.operand)
    if call.leader is not None:
        call.shape = _binary_shape(operands)
        if len(call.shape) != len(call.leader.shape):
            raise ValueError(f"a result of shape {call.shape} cannot have the layout {call.leader.layout}")
    return call.finish(_prepare_binary, _Binary(op, operands, scales, stages, call.layout), out_dtype)


def _binary_shape(operands: tuple[Argument, Argument]) -> tuple[int, ...]:
    x, y = (operand.shape for operand in operands)
    shape = broadcast(x, y)
    if shape is None:
        raise ValueError(f"x of shape {x} and y of shape {y} do not broadcast together")
    return shape


def binary_types(op: str, operands: Sequence[Argument], scaled: bool, fused: bool) -> tuple[DType, DType]:
    """The type that `binary` computes in, and that of its default result."""
    promoted = _promoted(operands)
    if promoted in INTEGERS and not (scaled or fused or op == "div"):
        working = _exact_type(
            operands, promoted, getattr(operator, op) if op in ("add", "sub", "mul") else max
        )
        default = promoted
    else:
        working = _float_type(operands, promoted)
        default = working if promoted in INTEGERS else promoted
    return working, BOOL if op in COMPARISONS and not fused else default


@memoized
def _prepare_binary(site: Site, request: _Binary, out: Operand | None, dtype: DType | None) -> Prepared:
    op, operands, scales, stages, layout = request
    working, default = binary_types(op, operands, scales != (None, None), bool(stages))
    result = describe_result(_binary_shape(operands), default, out, dtype, layout)
    recipe = Recipe()
    x, y = (_scaled(recipe, *pair, working) for pair in zip(operands, scales, strict=True))
    z = chain.combine(recipe, op, x, y)
    z = chain.apply(recipe, recipe.cast(z, working), stages, result.shape) if stages else z
    return engine.prepare(site, result, recipe, z)


def _scaled(recipe: Recipe, operand: Argument, scale: Argument | None, dtype: DType) -> int:
    x = recipe.read(operand, dtype)
    return x if scale is None else recipe.apply("mul", recipe.read(scale, dtype), x)


class _Sum(NamedTuple):
    operands: tuple[Argument, ...]
    scales: tuple[Argument | None, ...]
    working: DType
    default: DType
    layout: Layout | None


def sum_arrays(arrays: Any, scales: Any, out_dtype: Any, out: Any, device: Any) -> Any:
    if not isinstance(arrays, Sequence) or isinstance(arrays, str | bytes):
        kind = type(arrays).__name__
        raise TypeError(
            f"arrays must be a list of arrays, not a {kind}: to add one array's elements, use np.sum"
        )
    if not arrays:
        raise ValueError("arrays must hold at least one array, but is empty")
    factors = _list_scales(scales, len(arrays))
    call = _ElementwiseCall(arrays, out, device)
    named = {f"arrays[{i}]": call.operand(f"arrays[{i}]", x) for i, x in enumerate(arrays)}
    operands = tuple(named.values())
    call.shape = operands[0].shape
    for name, operand in named.items():
        if operand.shape != call.shape:
            raise ValueError(f"{name} has the shape {operand.shape}, but arrays[0] has {call.shape}")
    _check_python_integers(call, named)
    described = tuple(call.scale(f"scales[{i}]", factor) for i, factor in enumerate(factors))
    request = _Sum(operands, described, *sum_types(operands, scales is not None), call.layout)
    while len(request.operands) > _SUM_WIDTH:
        request = _add_first_terms(call, request)
    if len(operands) > _SUM_WIDTH:
        request = _renumber(call, call, request)
    return call.finish(_prepare_sum, request, out_dtype)


def _list_scales(scales: Any, count: int) -> Sequence[Any]:
    if scales is None:
        return [None] * count
    if not isinstance(scales, list | tuple):
        site, array = view("scales", scales)
        if len(array.shape) != 1:
            raise ValueError(f"scales must hold one number for each array, but has the shape {array.shape}")
        step = array.strides[0]
        scales = [Held(site, restride(array, (1,), (step,), i * step)) for i in range(array.shape[0])]
    if len(scales) != count:
        raise ValueError(f"scales holds {len(scales)} numbers for {count} arrays")
    if any(scale is None for scale in scales):
        raise TypeError(f"scales must hold numbers, not None: {scales}")
    return scales


@memoized
def sum_types(operands: tuple[Argument, ...], scaled: bool) -> tuple[DType, DType]:
    """The type that `sum` computes in, and that of its default result."""
    promoted = _promoted(operands)
    if promoted in INTEGERS and not scaled:
        return _exact_type(operands, promoted, operator.add), promoted
    working = _float_type(operands, promoted)
    return working, working if promoted in INTEGERS else promoted


def _add_first_terms(call: Call, request: _Sum) -> _Sum:
    """Replace the first terms by their sum, which stays in the working type."""
    first = request._replace(operands=request.operands[:_SUM_WIDTH], scales=request.scales[:_SUM_WIDTH])
    inner = Call(call.site)
    prepared = _prepare_sum(call.site, _renumber(call, inner, first), None, request.working)
    partial = prepared.result._replace(slot=call.add(inner.compute(prepared)).slot)
    for operand in first.operands:  # let go of the partial sum before this one
        if isinstance(operand, Operand):
            call.arrays[operand.slot - 1] = call.arrays[-1]
    return request._replace(
        operands=(partial, *request.operands[_SUM_WIDTH:]), scales=(None, *request.scales[_SUM_WIDTH:])
    )


def _renumber(source: Call, target: Call, request: _Sum) -> _Sum:
    """Make the request's arrays and numbers the only ones that `target` has."""
    arrays, numbers, exclusive = source.arrays, source.numbers, source.exclusive
    target.arrays, target.numbers, target.exclusive = [], [], set()

    def carry(x: Any) -> Any:
        if not isinstance(x, Operand):
            return x and target.number(numbers[x.slot], x.dtype, x.weak)
        slot = target.add(arrays[x.slot - 1]).slot
        target.exclusive.update([slot] if x.slot in exclusive else [])
        return x._replace(slot=slot)

    return request._replace(
        operands=tuple(map(carry, request.operands)), scales=tuple(map(carry, request.scales))
    )


@memoized
def _prepare_sum(site: Site, request: _Sum, out: Operand | None, dtype: DType | None) -> Prepared:
    result = describe_result(request.operands[0].shape, request.default, out, dtype, request.layout)
    recipe = Recipe()
    terms = (
        _scaled(recipe, *pair, request.working) for pair in zip(request.operands, request.scales, strict=True)
    )
    return engine.prepare(
        site, result, recipe, functools.reduce(functools.partial(recipe.apply, "add"), terms)
    )
