"""The functions of `Eltwise`. Each takes x, then as many of alpha and beta as it has defaults."""

from __future__ import annotations

import math
from collections.abc import Callable

from numgemm.codegen import maths
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, maximum, minimum, multiply_add, select

_LOG2_E = 1 / math.log(2)


def _gate(x: Value, gate: Value) -> Value:
    """`x * gate`, which is 0 when the gate is shut, even for an infinite x."""
    return select((gate == 0.0) & (x == x), 0.0, x * gate)


def relu(x: Value, alpha: Value) -> Value:
    return select(x <= 0.0, select(alpha == 0.0, 0.0, alpha * x), x)


def elu(x: Value, alpha: Value) -> Value:
    return select(x > 0.0, x, alpha * maths.expm1_below(x, 0.0))


def soft_relu(x: Value, alpha: Value) -> Value:
    scaled = alpha * x
    return select(scaled > 0.0, x, 0.0) + maths.log1p_unit(maths.exp(-abs(scaled))) / alpha


def _logistic_base2(negated: Value) -> Value:
    return maths.reciprocal(maths.exp2(negated) + 1.0)


def logistic(x: Value) -> Value:
    return _logistic_base2(x * -_LOG2_E)


def swish(x: Value, alpha: Value) -> Value:
    return _gate(x, logistic(select(alpha == 0.0, 0.0, alpha * x)))


def mish(x: Value) -> Value:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2).
    grown = maths.exp(minimum(x, 20.0))
    n = grown * (grown + 2.0)
    return _gate(x, n / (n + 2.0))


def hardsigmoid(x: Value, alpha: Value, beta: Value) -> Value:
    return maths.clamp(multiply_add(alpha, x, beta), 0.0, 1.0)


def gelu_erf(x: Value) -> Value:
    tail, size = maths.normal_tail(abs(x))
    return multiply_add(-size, tail, maximum(x, 0.0))


def gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is logistic(2 u).
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return _gate(x, _logistic_base2(x * multiply_add(x * x, 0.044715 * slope, slope)))


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": relu,
    "elu": elu,
    "linear": multiply_add,
    "clip": maths.clamp,
    "pow": lambda x, alpha, beta: maths.power(x, beta, alpha),
    "soft_relu": soft_relu,
    "logistic": logistic,
    "swish": swish,
    "mish": mish,
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x, alpha, beta: _gate(x, hardsigmoid(x, alpha, beta)),
    "gelu_erf": gelu_erf,
    "gelu_tanh": gelu_tanh,
    "round": lambda x: current().intrinsic("rint", x),
    "abs": abs,
    "square": lambda x: x * x,
    "sqrt": lambda x: current().intrinsic("sqrt", x),
    "exp": maths.exp,
    "log": maths.log,
    "tanh": maths.tanh,
}
