"""The functions of `Eltwise`. Each takes x, then as many of alpha and beta as it has defaults."""

from __future__ import annotations

import math
from collections.abc import Callable

from numgemm.codegen.maths.error_function import normal_tail
from numgemm.codegen.maths.exponentials import LOG2_E, exp, expm1_below, quick_exp2, tanh
from numgemm.codegen.maths.floats import clamp, quick_reciprocal, rint, sqrt
from numgemm.codegen.maths.logarithms import log, log1p_unit
from numgemm.codegen.maths.powers import power
from numgemm.codegen.values import Value, maximum, minimum, multiply_add, select


def _gate(x: Value, gate: Value) -> Value:
    """`x * gate`, which is 0 when the gate is shut, even for an infinite x."""
    return select((gate == 0.0) & (x == x), 0.0, x * gate)


def relu(x: Value, alpha: Value) -> Value:
    return select(x <= 0.0, select(alpha == 0.0, 0.0, alpha * x), x)


def elu(x: Value, alpha: Value) -> Value:
    return select(x > 0.0, x, alpha * expm1_below(x, 0.0))


def soft_relu(x: Value, alpha: Value) -> Value:
    scaled = alpha * x
    return select(scaled > 0.0, x, 0.0) + log1p_unit(exp(-abs(scaled))) / alpha


def _logistic_base2(negated: Value) -> Value:
    return quick_reciprocal(quick_exp2(negated) + 1.0)


def logistic(x: Value) -> Value:
    return _logistic_base2(x * -LOG2_E)


def swish(x: Value, alpha: Value) -> Value:
    return _gate(x, logistic(select(alpha == 0.0, 0.0, alpha * x)))


def mish(x: Value) -> Value:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2).
    grown = exp(minimum(x, 20.0))
    n = grown * (grown + 2.0)
    return _gate(x, n / (n + 2.0))


def hardsigmoid(x: Value, alpha: Value, beta: Value) -> Value:
    return clamp(multiply_add(alpha, x, beta), 0.0, 1.0)


def gelu_erf(x: Value) -> Value:
    tail, size = normal_tail(abs(x))
    return multiply_add(-size, tail, maximum(x, 0.0))


def gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is logistic(2 u).
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return _gate(x, _logistic_base2(x * multiply_add(x * x, 0.044715 * slope, slope)))


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": relu,
    "elu": elu,
    "linear": multiply_add,
    "clip": clamp,
    "pow": lambda x, alpha, beta: power(x, beta, alpha, keeps_nan=True, thirds=True),
    "soft_relu": soft_relu,
    "logistic": logistic,
    "swish": swish,
    "mish": mish,
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x, alpha, beta: _gate(x, hardsigmoid(x, alpha, beta)),
    "gelu_erf": gelu_erf,
    "gelu_tanh": gelu_tanh,
    "round": rint,
    "abs": abs,
    "square": lambda x: x * x,
    "sqrt": sqrt,
    "exp": exp,
    "log": log,
    "tanh": tanh,
}
