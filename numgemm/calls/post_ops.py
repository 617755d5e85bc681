"""The post-ops that callers write. They check themselves when they are made."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from numgemm.calls.array_types import require_plain_arithmetic
from numgemm.core.dtypes import SUPPORTED
from numgemm.core.names import Stored
from numgemm.core.strides import as_index

BinaryOp = Literal["add", "sub", "mul", "div", "min", "max", "ge", "gt", "le", "lt", "eq", "ne"]
Activation = Literal[
    "abs", "clip", "elu", "exp", "gelu", "gelu_erf", "gelu_tanh", "hardsigmoid", "hardswish", "linear", "log",
    "logistic", "mish", "pow", "relu", "round", "sigmoid", "silu", "soft_relu", "softplus", "sqrt", "square",
    "swish", "tanh",
]  # fmt: skip

_BINARY_OPS = dict.fromkeys(get_args(BinaryOp))

# The defaults of alpha and beta, for the functions that take them.
_DEFAULTS: dict[str, tuple[float, ...]] = {
    "relu": (0.0,),
    "elu": (1.0,),
    "linear": (1.0, 0.0),
    "clip": (-math.inf, math.inf),
    "pow": (1.0, 1.0),
    "soft_relu": (1.0,),
    "swish": (1.0,),
    "hardsigmoid": (1 / 6, 0.5),
    "hardswish": (1 / 6, 0.5),
    **dict.fromkeys(("logistic", "mish", "gelu_erf", "gelu_tanh", "round"), ()),
    **dict.fromkeys(("abs", "square", "sqrt", "exp", "log", "tanh"), ()),
}
_ALIASES = {"softplus": "soft_relu", "sigmoid": "logistic", "silu": "swish", "gelu": "gelu_erf"}


def as_real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    require_plain_arithmetic(name, value)
    scalar = isinstance(value, np.generic | np.ndarray) and not value.shape and value.dtype in SUPPORTED
    if not scalar and not isinstance(value, int | float):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float: {value}") from None


def check_binary_op(op: Any) -> None:
    if not isinstance(op, str) or op not in _BINARY_OPS:
        problem = ValueError if isinstance(op, str) else TypeError
        raise problem(f"op must be one of {', '.join(_BINARY_OPS)}, not {op!r}")


@dataclass(frozen=True)
class Eltwise(Stored):
    """`scale * f(x)`, for the activation `name`.

    These take `alpha`: relu, elu, soft_relu (softplus) and swish (silu).
    These take `alpha` and `beta`: linear, clip, pow, hardsigmoid and hardswish.
    These take neither: abs, exp, gelu_erf (gelu), gelu_tanh, log, logistic (sigmoid), mish, round, sqrt,
    square and tanh.
    """

    name: Activation
    alpha: float | None = None
    beta: float | None = None
    scale: float = 1.0
    _function: str = dataclasses.field(init=False, repr=False, compare=False)
    _numbers: tuple[float, ...] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"Eltwise's name must be a string, not {self.name!r}")
        function = _ALIASES.get(self.name, self.name)
        if function not in _DEFAULTS:
            known = ", ".join(sorted([*_DEFAULTS, *_ALIASES]))
            raise ValueError(f"post_ops has no Eltwise with the name {self.name!r}: the names are {known}")
        numbers = list(_DEFAULTS[function])
        for place, (label, value) in enumerate([("alpha", self.alpha), ("beta", self.beta)]):
            if value is not None and place < len(numbers):
                numbers[place] = as_real(label, value)
            elif value is not None and as_real(label, value):  # code from oneDNN passes 0 for "unused"
                raise ValueError(f"{self.name} takes no {label}, but was given {value!r}")
        if function == "clip" and numbers[0] > numbers[1]:
            raise ValueError(f"clip's alpha, {self.alpha}, is above its beta, {self.beta}")
        if function == "soft_relu" and numbers[0] == 0:
            raise ValueError(f"{self.name} divides by alpha, which cannot be {self.alpha}")
        object.__setattr__(self, "_function", function)
        object.__setattr__(self, "_numbers", (*numbers, as_real("scale", self.scale)))


@dataclass(frozen=True, eq=False)
class Binary(Stored):
    """`x op operand`, where the operand broadcasts to the result.

    `op` is one of add, sub, mul, div, min, max, ge, gt, le, lt, eq and ne.
    """

    op: BinaryOp
    operand: Any

    def __post_init__(self) -> None:
        check_binary_op(self.op)


@dataclass(frozen=True)
class Accumulate(Stored):
    """`x + scale * (old out - zero_point)`. At scale 0, what `out` held does not matter."""

    scale: float = 1.0
    zero_point: int = 0
    _numbers: ClassVar[tuple[float, int]]  # of each instance, but not a field

    def __post_init__(self) -> None:
        scale = as_real("Accumulate's scale", self.scale)
        zero_point = as_index("Accumulate's zero_point", self.zero_point, least=None)
        if not -(2**63) <= zero_point < 2**64:
            raise ValueError(f"Accumulate's zero_point must fit in 64 bits, but is {self.zero_point}")
        # A scale of 0 or 1 can leave an integer product exact.
        vars(self)["_numbers"] = int(scale) if scale in (0, 1) else scale, zero_point


class Beta(Accumulate):
    """`gemm`'s beta, which does not count as one of its post-ops."""


@dataclass(frozen=True, eq=False)
class Prelu(Stored):
    """`x if x >= 0 else slope * x`, where the slope broadcasts to the result."""

    slope: Any


PostOp = Activation | Eltwise | Binary | Accumulate | Prelu | Callable[[float], float]
