"""The operations that a formula may name. Stored plans hold these names, so a change needs a migration.

Operands have one type, and so has the result, but for conditions, `ldexp`'s exponent and `bitwise_count`.
A name from NumPy means what the ufunc does.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from numgemm.codegen.activations import ACTIVATIONS
from numgemm.codegen.convert import cast, swap_bytes
from numgemm.codegen.maths import (
    error_function,
    exponentials,
    floats,
    gamma,
    integers,
    logarithms,
    powers,
    remainders,
    trigonometry,
)
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, maximum, minimum, multiply_add, select
from numgemm.core.dtypes import FLOAT32

Operation = Callable[..., Value]


def _named(module: object, names: str) -> dict[str, Operation]:
    return {name: getattr(module, name) for name in names.split()}


def _by_kind(on_floats: Operation, on_integers: Operation) -> Operation:
    return lambda x, *others: (on_floats if x.is_float else on_integers)(x, *others)


def _keeping_nan(pick: Operation) -> Operation:
    return _by_kind(lambda x, y: select(y == y, pick(x, y), y), pick)


def _ignoring_nan(pick: Operation) -> Operation:
    return _by_kind(lambda x, y: select(x == x, pick(x, y), y), pick)


def _rounding(name: str) -> Operation:
    return _by_kind(lambda x: current().intrinsic(name, x), lambda x: x)


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


OPERATIONS: dict[str, Operation] = {
    **ACTIVATIONS,
    **_named(operator, "add sub mul neg ge gt le lt eq ne invert"),
    **_named(floats, "copysign signbit heaviside nextafter spacing ldexp"),
    **_named(exponentials, "exp2 expm1 exp_of_negative expit sinh cosh"),
    **_named(logarithms, "log1p logaddexp logaddexp2 arcsinh arccosh arctanh"),
    **_named(trigonometry, "sin cos tan arcsin arccos arctan arctan2"),
    **_named(error_function, "erf erfc ndtr"),
    "gammaln": gamma.gammaln,
    **_named(powers, "cbrt hypot"),
    **_named(integers, "gcd lcm left_shift right_shift bitwise_count saturating_mul"),
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    "div": operator.truediv,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "min": _keeping_nan(minimum),
    "max": _keeping_nan(maximum),
    "fmin": _ignoring_nan(minimum),
    "fmax": _ignoring_nan(maximum),
    "sign": _sign,
    "multiply_add": multiply_add,
    "select": select,
    "swap_bytes": swap_bytes,
    "fmod": _by_kind(remainders.fmod, integers.fmod),
    "remainder": _by_kind(remainders.remainder, integers.remainder),
    "floor_divide": _by_kind(remainders.floor_divide, integers.floor_divide),
    "reciprocal": _by_kind(lambda x: 1.0 / x, integers.reciprocal),
    "python_power": functools.partial(powers.power, thirds=True),
    "numpy_power": _by_kind(powers.power, integers.power),
    "log2": lambda x: logarithms.log_to_base(x, 2),
    "log10": lambda x: logarithms.log_to_base(x, 10),
    "to_float32": lambda x: cast(cast(x, FLOAT32), x.dtype),
}
