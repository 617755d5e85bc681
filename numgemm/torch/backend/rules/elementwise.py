"""Arithmetic, comparisons and activations. Operands are converted first, by PyTorch's rules on types."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import Array, holding, term_of
from numgemm.core.dtypes import BOOL, FLOATS, DType
from numgemm.graph.terms import hint
from numgemm.torch.backend.rules.table import TYPES, Wanted, rule
from numgemm.torch.backend.values import as_type, in_order, rounded, widened

_SAME_NAMES = """abs sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc
    reciprocal maximum minimum fmax fmin hypot copysign logaddexp bitwise_and bitwise_or bitwise_xor"""
_UFUNCS = {
    **{name: getattr(np, name) for name in _SAME_NAMES.split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in "asin acos atan atan2 asinh acosh atanh".split()},
    **{"neg": np.negative, "mul": np.multiply, "round.default": np.rint, "bitwise_not": np.invert},
    "div.Tensor div.Scalar true_divide": np.divide,
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_TESTS = "logical_and logical_or logical_xor logical_not isnan isinf signbit"


def pointwise(wanted: Wanted, function: Callable[..., Any], *operands: Any) -> Any:
    """`function` gets the operands in the result's working type."""

    def apply(order: list[int], *given: Any) -> Any:
        return as_type(function(*[widened(x, wanted.dtype) for x in given]), wanted.dtype)

    return in_order(apply, wanted.order, *operands)


def formula(names: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function of operands that all take the result's type."""
    return lambda function: rule(names)(lambda wanted, *operands: pointwise(wanted, function, *operands))


def step(name: str, *operands: Any) -> Any:
    """One of the kernels' operations for which NumPy has no function."""
    dtype = operands[0]._dtype
    return holding(current().apply(name, *[as_type(x, dtype)._node for x in operands]), dtype, True)


for _names, _ufunc in _UFUNCS.items():
    formula(_names)(_ufunc)
for _name, _step in {"erf": "erf", "erfc": "erfc", "sigmoid": "expit", "mish": "mish"}.items():
    formula(_name)(functools.partial(step, _step))

formula("rsqrt")(lambda x: 1 / np.sqrt(x))
formula("sign sgn")(lambda x: np.where(x == x, np.sign(x), 0))
formula("relu")(lambda x: np.maximum(x, 0))
formula("silu")(lambda x: step("swish", x, 1))
formula("leaky_relu")(lambda x, slope: np.where(x > 0, x, x * slope))
formula("hardsigmoid")(lambda x: step("hardsigmoid", x, 1 / 6, 0.5))
formula("hardswish")(lambda x: x * step("hardsigmoid", x, 1 / 6, 0.5))
formula("clamp_min")(np.maximum)
formula("clamp_max")(np.minimum)
formula("elu")(lambda x, alpha, scale, inner: np.where(x > 0, x, alpha * np.expm1(x * inner)) * scale)
formula("softplus")(lambda x, beta, limit: np.where(x * beta > limit, x, np.log1p(np.exp(x * beta)) / beta))


@rule("clamp hardtanh")
def clamp(wanted: Wanted, x: Any, low: Any, high: Any) -> Any:
    """Bounds that are known to be no NaN take one instruction each."""
    if wanted.dtype in FLOATS and all(
        type(bound) in (int, float) and bound == bound for bound in (low, high)
    ):
        return pointwise(wanted, functools.partial(step, "clip"), x, low, high)
    return pointwise(wanted, np.clip, x, low, high)


@rule("gelu")
def gelu(wanted: Wanted, x: Any, *, approximate: str) -> Any:
    return pointwise(
        wanted, functools.partial(step, {"none": "gelu_erf", "tanh": "gelu_tanh"}[approximate]), x
    )


def _scaled(ufunc: np.ufunc, wanted: Wanted, x: Any, y: Any, alpha: Any) -> Any:
    if type(alpha) is int and alpha == 1:
        return pointwise(wanted, ufunc, x, y)
    return pointwise(wanted, lambda a, b, factor: ufunc(a, b * factor), x, y, alpha)


rule("add.Tensor add.Scalar")(functools.partial(_scaled, np.add))
rule("sub.Tensor sub.Scalar")(functools.partial(_scaled, np.subtract))
rule("rsub")(lambda wanted, x, y, alpha: _scaled(np.subtract, wanted, y, x, alpha))


@rule("pow.Tensor_Scalar pow.Scalar pow.Tensor_Tensor")
def power(wanted: Wanted, x: Any, y: Any) -> Any:
    if wanted.dtype == BOOL:
        raise Unsupported("it is of booleans")
    if type(y) in (int, float):  # Small powers are then products and roots.
        return pointwise(wanted, lambda base: 1 / np.sqrt(base) if y == -0.5 else base**y, x)
    return pointwise(wanted, np.power, x, y)


def _divided(function: Callable[..., Any], wanted: Wanted, x: Any, y: Any) -> Any:
    if wanted.dtype in FLOATS:
        return pointwise(
            wanted,
            lambda a, b: function(*[widened(rounded(z, wanted.dtype), wanted.dtype) for z in (a, b)]),
            x,
            y,
        )
    if isinstance(y, Array) or y == 0:
        raise Unsupported("PyTorch raises where an integer is divided by zero")
    return pointwise(wanted, function, x, y)


def _truncated(x: Any, y: Any) -> Any:
    return np.trunc(x / y) if x._dtype in FLOATS else (x - np.fmod(x, y)) // y


rule("floor_divide")(functools.partial(_divided, np.floor_divide))
rule("remainder")(functools.partial(_divided, np.remainder))
rule("fmod")(functools.partial(_divided, np.fmod))


@rule("div.Tensor_mode div.Scalar_mode")
def divide(wanted: Wanted, x: Any, y: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return pointwise(wanted, np.divide, x, y)
    return _divided(np.floor_divide if rounding_mode == "floor" else _truncated, wanted, x, y)


def _common_type(*operands: Any) -> DType:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, Array):
            return hint(term_of(x))
        return torch.empty((1,) * min(x.ndim, 1), dtype=getattr(torch, x._dtype.name), device="meta")

    return TYPES[torch.result_type(*map(stand_in, operands))]


def _compared(ufunc: np.ufunc, wanted: Wanted, *operands: Any) -> Any:
    dtype = _common_type(*operands)
    return in_order(lambda _, *given: ufunc(*[rounded(x, dtype) for x in given]), wanted.order, *operands)


def _tested(ufunc: np.ufunc, wanted: Wanted, *operands: Any) -> Any:
    return in_order(lambda _, *given: ufunc(*[rounded(x, x._dtype) for x in given]), wanted.order, *operands)


for _name, _ufunc in _COMPARISONS.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_compared, _ufunc))
for _name in _TESTS.split():
    rule(_name)(functools.partial(_tested, getattr(np, _name)))


@rule("where.self")
def where(wanted: Wanted, condition: Any, x: Any, y: Any) -> Any:
    def choose(order: list[int], chosen: Any, *sides: Any) -> Any:
        return as_type(np.where(chosen, *[widened(side, wanted.dtype) for side in sides]), wanted.dtype)

    return in_order(choose, wanted.order, condition, x, y)


rule("masked_fill")(lambda wanted, x, mask, value: where(wanted, mask, rounded(value, wanted.dtype), x))
