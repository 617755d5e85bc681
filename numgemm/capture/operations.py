"""NumPy's elementwise arithmetic as nodes, with NumPy 2's types."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from numgemm.capture.recorder import Recorder, Unsupported, Value, known, working
from numgemm.core import dtypes
from numgemm.core.dtypes import (
    BEYOND_NUMPY,
    BOOL,
    BY_NAME,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    NARROW_FLOATS,
    SIGNED,
    UINT8,
    UINT64,
    DType,
    value_range,
)
from numgemm.graph.nodes import Node

# Takes the graph and the operands' terms, and gives the terms of one result or of two.
Form = Callable[..., Any]

_COMPARISONS = {
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le"},
    **{"equal": "eq", "not_equal": "ne"},
}
_SAME_NAMES = """add sqrt cbrt exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 sin cos tan arcsin
    arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh hypot floor ceil trunc rint sign copysign
    heaviside nextafter spacing ldexp fmod remainder floor_divide reciprocal fmin fmax gcd lcm left_shift
    right_shift invert bitwise_and bitwise_or bitwise_xor erf erfc expit ndtr gammaln"""
_OPERATIONS = {
    **{name: name for name in _SAME_NAMES.split()},
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg"},
    **{"absolute": "abs", "fabs": "abs", "minimum": "min", "maximum": "max"},
}
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "fmax", "logical_or"), "bitwise_or"),
    **dict.fromkeys(("multiply", "minimum", "fmin", "logical_and"), "bitwise_and"),
    **{"logical_xor": "bitwise_xor", "logical_not": "invert"},
}
_BY_CONSTANTS = ("floor_divide", "remainder", "fmod", "divmod")  # which a compiler turns into products
_BY_ROOTS = (-1.5, -0.5, 1.5)
_MAX_UNROLLED_POWER = 4  # each product may add half a unit in the last place


def _operation(op: str) -> Form:
    return lambda graph, *terms: graph.add(op, terms[0].dtype, *terms)


def _with(graph: Recorder, op: str, x: Node, constant: float) -> Node:
    y = graph.constant(constant, x.dtype)
    return graph.test(op, x, y) if op in _COMPARISONS.values() else graph.apply(op, x, y)


def _is_infinite(graph: Recorder, x: Node, op: str = "eq") -> Node:
    if x.dtype not in FLOATS:
        return graph.test("ne" if op == "eq" else "eq", x, x)
    return _with(graph, op, graph.apply("abs", x), math.inf)


def _modf(graph: Recorder, x: Node) -> tuple[Node, Node]:
    whole, zero = graph.apply("trunc", x), graph.constant(0, x.dtype)
    rest = graph.apply("select", _is_infinite(graph, x), zero, graph.apply("sub", x, whole))
    return graph.apply("copysign", rest, x), whole


def _frexp(graph: Recorder, x: Node) -> tuple[Node, Node]:
    dtype = x.dtype

    def scaled(exponent: Node) -> Node:
        return graph.add("ldexp", dtype, x, graph.apply("neg", exponent))

    is_ordinary = graph.apply("bitwise_and", _is_infinite(graph, x, "lt"), _with(graph, "ne", x, 0))
    # Rounded, the logarithm is the exponent or one less, whatever its last bits are.
    guess = graph.add("truncate", INT32, graph.apply("rint", graph.apply("log2", graph.apply("abs", x))))
    is_short = graph.cast(_with(graph, "ge", graph.apply("abs", scaled(guess)), 1), INT32)
    exponent = graph.apply(
        "select", is_ordinary, graph.apply("add", guess, is_short), graph.constant(0, INT32)
    )
    return scaled(exponent), exponent


def _logit(graph: Recorder, x: Node) -> Node:
    """Near a half the quotient is close to 1, and its logarithm would lose digits."""
    quotient = graph.apply("div", x, graph.apply("sub", graph.constant(1, x.dtype), x))
    centred = _with(graph, "mul", _with(graph, "sub", x, 0.5), 2)
    near = _with(graph, "mul", graph.apply("arctanh", centred), 2)
    return graph.apply("select", _with(graph, "gt", x, 0.25), near, graph.apply("log", quotient))


def _times_logarithm(logarithm: str, graph: Recorder, x: Node, y: Node) -> Node:
    vanishes = graph.apply("bitwise_and", _with(graph, "eq", x, 0), graph.test("eq", y, y))
    product = graph.apply("mul", x, graph.apply(logarithm, y))
    return graph.apply("select", vanishes, graph.constant(0, x.dtype), product)


def _entropy(graph: Recorder, x: Node) -> Node:
    terms = _times_logarithm("log", graph, graph.apply("neg", x), x)
    return graph.apply("select", _with(graph, "lt", x, 0), graph.constant(-math.inf, x.dtype), terms)


def _log_expit(graph: Recorder, x: Node) -> Node:
    return graph.apply("neg", _with(graph, "logaddexp", graph.apply("neg", x), 0))


_FORMS: dict[str, Form] = {
    **{name: _operation(op) for name, op in _OPERATIONS.items()},
    **dict.fromkeys(("positive", "conjugate"), lambda graph, x: x),
    **dict.fromkeys(("degrees", "rad2deg"), lambda graph, x: _with(graph, "mul", x, 180 / math.pi)),
    **dict.fromkeys(("radians", "deg2rad"), lambda graph, x: _with(graph, "mul", x, math.pi / 180)),
    **dict.fromkeys(("power", "float_power"), _operation("numpy_power")),
    "square": lambda graph, x: graph.apply("mul", x, x),
    "isnan": lambda graph, x: graph.test("ne", x, x),
    "isinf": _is_infinite,
    "isfinite": lambda graph, x: _is_infinite(graph, x, "lt"),
    "signbit": lambda graph, x: graph.test("signbit", x),
    "bitwise_count": lambda graph, x: graph.add("bitwise_count", UINT8, x),
    "divmod": lambda graph, x, y: (graph.apply("floor_divide", x, y), graph.apply("remainder", x, y)),
    "gamma": lambda graph, x: graph.add("library", x.dtype, x, detail="gamma"),
    "modf": _modf,
    "frexp": _frexp,
    "logit": _logit,
    "xlogy": functools.partial(_times_logarithm, "log"),
    "xlog1py": functools.partial(_times_logarithm, "log1p"),
    "entr": _entropy,
    "log_expit": _log_expit,
}


def has_form(name: str) -> bool:
    return any(name in x for x in (_FORMS, _COMPARISONS, _ON_BOOLS))


def apply(graph: Recorder, ufunc: np.ufunc, *operands: Value) -> list[Value]:
    name = ufunc.__name__
    if all(x.weak for x in operands):
        operands = tuple(map(graph.strong, operands))
    first = operands[0]
    if name in ("floor", "ceil", "trunc") and first.dtype not in FLOATS:  # NumPy 1 makes floats of them
        return [first]
    types = (BOOL,) * ufunc.nargs if name.startswith("logical") else _loop(ufunc, operands)
    terms: Any
    if name in _COMPARISONS:
        if any(x.weak is int and type(x.term) is Node for x in operands):  # The host cannot tell if it fits.
            return apply(graph, ufunc, *[graph.strong(x) if type(x.term) is Node else x for x in operands])
        terms = _compare(graph, _COMPARISONS[name], first, operands[1], *types[:2])
    elif name == "power" and operands[1].weak:
        terms = _scalar_power(graph, first, operands[1], types[0])
    elif name in ("nextafter", "spacing") and types[0] in NARROW_FLOATS:
        own = [rounded(graph, x, types[0]) for x in operands]
        terms = (_narrow_next if name == "nextafter" else _narrow_spacing)(graph, types[0], *own)
    else:
        form = _operation(_ON_BOOLS[name]) if types[0] == BOOL and name in _ON_BOOLS else _FORMS[name]
        converted = [*map(graph.convert, operands, types)]
        if name in _BY_CONSTANTS and types[1] not in FLOATS and 0 < abs(known(operands[1].term) or 0) < 2**31:
            converted[1] = graph.constant(operands[1].term, types[1])
        terms = form(graph, *converted)
    terms = terms if isinstance(terms, tuple) else (terms,)
    return [Value(term, t) for term, t in zip(terms, types[ufunc.nin :], strict=True)]


def _loop(ufunc: np.ufunc, operands: tuple[Value, ...]) -> tuple[DType, ...]:
    """The types of the operands and of the results. This follows NumPy 2's rules on NumPy 1 too."""
    given = [x.weak if x.weak in (int, float) else x.dtype for x in operands]
    narrow = next((x.dtype for x in operands if x.dtype in BEYOND_NUMPY), None)
    if narrow is not None and ufunc is not np.ldexp:  # NumPy 1 knows no weak scalar beside these
        given = [narrow if t is int else FLOAT32 if t is float else t for t in given]
    return tuple(BY_NAME[t.name] for t in ufunc.resolve_dtypes((*given, *[None] * ufunc.nout)))


def _clamp(value: int, least: int, greatest: int) -> int:
    return min(max(value, least), greatest)


def _round_to(value: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(dtype.type(value))


def rounded(graph: Recorder, x: Value, dtype: DType) -> Node:
    """To a narrow float's values, in its working type."""
    if type(x.term) is not Node:
        return graph.number(graph.python(_round_to, x.term, dtype), dtype)
    is_exact = x.term.op == "cast" and x.term.arguments[0].dtype == dtype
    return x.term if is_exact else graph.cast(graph.cast(x.term, dtype), working(dtype))


def _narrow_next(graph: Recorder, dtype: DType, x: Node, toward: Node) -> Node:
    """A step of 9/16 to 9/8 of the gap is rounded to the neighbour."""
    limits, size = ml_dtypes.finfo(dtype), graph.apply("abs", x)
    step = _with(graph, "mul", size, float(limits.eps) * 9 / 16)
    step = _with(graph, "max", step, float(limits.smallest_subnormal))
    step = graph.apply("select", graph.test("gt", toward, x), step, graph.apply("neg", step))
    moved = rounded(graph, Value(graph.apply("add", x, step), dtype), dtype)
    moved = graph.apply("select", _is_infinite(graph, x), graph.constant(float(limits.max), x.dtype), moved)
    moved = graph.apply("select", _with(graph, "eq", x, 0), moved, graph.apply("copysign", moved, x))
    moved = graph.apply("select", graph.test("eq", x, toward), toward, moved)
    return graph.apply("select", graph.test("ne", toward, toward), toward, moved)


def _narrow_spacing(graph: Recorder, dtype: DType, x: Node) -> Node:
    """NumPy measures float16's gap upwards, and the other types' away from zero."""
    end = graph.constant(math.inf, x.dtype)
    end = end if dtype == FLOAT16 else graph.apply("copysign", end, x)
    gap = graph.apply("sub", _narrow_next(graph, dtype, x, end), x)
    return graph.apply("select", _is_infinite(graph, x), graph.constant(math.nan, x.dtype), gap)


def _compare(graph: Recorder, op: str, x: Value, y: Value, x_type: DType, y_type: DType) -> Node:
    if x_type != y_type:  # int64 and uint64. A negative number is to any uint64 as 0 is to 1
        signed = x if x_type in SIGNED else y
        is_negative = _with(graph, "lt", signed.term, 0)
        stand_ins = (
            graph.apply(
                "select", is_negative, graph.constant(z is not signed, UINT64), graph.convert(z, UINT64)
            )
            for z in (x, y)
        )
        return graph.test(op, *stand_ins)
    if x_type in NARROW_FLOATS and (x.weak or y.weak):
        return graph.test(op, rounded(graph, x, x_type), rounded(graph, y, x_type))
    if x_type in FLOATS or int not in (x.weak, y.weak):
        return graph.test(op, *(graph.convert(z, UINT8 if x_type == BOOL else x_type) for z in (x, y)))
    # An integer that the type cannot hold compares with every element as with the nearest that it can.
    scalar = x if x.weak is int else y
    nearest = graph.python(_clamp, scalar.term, *value_range(x_type))
    inside = graph.test(
        op, *(graph.number(nearest, x_type) if z is scalar else graph.convert(z, x_type) for z in (x, y))
    )
    fits = graph.python(operator.eq, nearest, scalar.term)
    if known(fits):
        return inside
    outside = graph.python(getattr(operator, op), *(z.term if z is scalar else nearest for z in (x, y)))
    return graph.apply("select", graph.number(fits, BOOL), inside, graph.number(outside, BOOL))


def _not_negative(exponent: int) -> int:
    if exponent < 0:
        raise ValueError(f"integers cannot be raised to the negative power {exponent}")
    return exponent


def _scalar_power(graph: Recorder, x: Value, y: Value, dtype: DType) -> Node:
    if dtype not in FLOATS:
        y = y._replace(term=graph.python(_not_negative, y.term))
    base, exponent = graph.convert(x, dtype), known(y.term)
    if exponent in (0.5, -1):
        return graph.apply("sqrt" if exponent == 0.5 else "reciprocal", base)
    if exponent in range(1, _MAX_UNROLLED_POWER + 1):
        return functools.reduce(functools.partial(graph.apply, "mul"), [base] * int(exponent))
    if dtype in FLOATS and exponent in _BY_ROOTS:
        root = graph.apply(
            "sqrt", graph.apply("select", _is_infinite(graph, base), graph.apply("abs", base), base)
        )
        power = functools.reduce(functools.partial(graph.apply, "mul"), [root, *[base] * int(abs(exponent))])
        # A zero or an infinity gives no sign to a power that is not whole.
        return graph.apply("abs", power if exponent > 0 else graph.apply("reciprocal", power))
    return graph.apply("numpy_power", base, graph.convert(y, dtype))


def _promote(x: DType, y: DType) -> DType:
    is_mixed = UINT64 in (x, y) and (x in SIGNED or y in SIGNED)
    return FLOAT64 if is_mixed else x if x == y else dtypes.promote(x, y)


def common_type(*operands: Value) -> DType:
    strong = functools.reduce(_promote, [x.dtype for x in operands if not x.weak], BOOL)
    return functools.reduce(dtypes.promote_weak, [x.weak for x in operands if x.weak], strong)


def where(graph: Recorder, condition: Value, x: Value, y: Value) -> Value:
    dtype = common_type(x, y)
    if dtype in BEYOND_NUMPY and float in (x.weak, y.weak):  # NumPy knows no weak float beside these
        dtype = FLOAT32 if dtype == FLOAT8_E5M2 else FLOAT64

    def convert(z: Value) -> Node:
        if z.weak is int and dtype not in FLOATS and type(z.term) is not Node:  # here alone, NumPy wraps it
            return graph.number(graph.within(z.term, -(2**63), 2**64 - 1, dtype.name), dtype)
        return graph.convert(z, dtype)

    term = graph.apply("select", graph.convert(condition, BOOL), convert(x), convert(y))
    return Value(term, dtype)


def clip(graph: Recorder, x: Value, low: Value | None, high: Value | None) -> Value:
    x = graph.strong(x)
    bounds = [(ufunc, z) for ufunc, z in ((np.maximum, low), (np.minimum, high)) if z is not None]
    if low is not None and high is not None:
        dtype = common_type(x, low, high)
        result = x._replace(term=graph.convert(x, dtype), dtype=FLOAT32 if dtype in BEYOND_NUMPY else dtype)
    else:
        result = x
    for ufunc, bound in bounds:
        if bound.weak is int and x.dtype.kind in "iu":  # a bound beyond the type is no bound
            inward, end = (max, 0) if ufunc is np.maximum else (min, 1)
            limit = value_range(x.dtype)[end]
            bound = bound._replace(term=graph.python(inward, bound.term, limit))
        (result,) = apply(graph, ufunc, result, bound)
    return result


def parse_type(name: str, given: Any) -> DType:
    try:
        return dtypes.parse_result(name, given)
    except TypeError as error:
        raise Unsupported(str(error)) from None


def astype(graph: Recorder, x: Value, given: Any) -> Value:
    dtype = parse_type("the type of astype", given)
    x = graph.strong(x)
    target = FLOAT32 if given is graph.own_types.get(dtype) else dtype
    truncates = x.dtype in FLOATS and dtype not in FLOATS and dtype != BOOL
    term = graph.add("truncate", dtype, x.term) if truncates else graph.cast(x.term, target)
    if dtype == FLOAT32 and graph.paths:  # A post-op's floats all have one type, so a cast would not round.
        term = graph.apply("to_float32", term)
    return Value(graph.cast(term, working(dtype)), dtype)


def require_same_kind(result: DType, target: DType) -> None:
    """NumPy's rule for an operator such as `+=`, and for a ufunc's `out`."""
    kinds = ["buif".index("f" if x in FLOATS else x.kind) for x in (result, target)]
    if kinds[0] > kinds[1]:
        raise TypeError(f"an in-place operator cannot store {result} in {target}")
