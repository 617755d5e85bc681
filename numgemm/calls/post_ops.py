"""The post-ops that callers write. They check themselves when they are made."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from numgemm.core.dtypes import SUPPORTED
from numgemm.core.strides import as_index

ARITHMETIC = ("add", "sub", "mul", "div", "min", "max")
COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")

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
    scalar = isinstance(value, np.generic | np.ndarray) and not value.shape and value.dtype in SUPPORTED
    if not scalar and not isinstance(value, int | float):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float: {value}") from None


def check_binary_op(op: Any) -> None:
    if not isinstance(op, str) or op not in ARITHMETIC + COMPARISONS:
        problem = ValueError if isinstance(op, str) else TypeError
        raise problem(f"op must be one of {', '.join(ARITHMETIC + COMPARISONS)}, not {op!r}")


class PickledByArguments:
    """Stored plans then depend on the public constructors alone."""

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, f.name) for f in dataclasses.fields(self) if f.init)


@dataclass(frozen=True)
class Eltwise(PickledByArguments):
    """`scale * f(x)`, for the activation `name`."""

    name: str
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
class Binary(PickledByArguments):
    """`x op operand`, where the operand broadcasts to the result."""

    op: str
    operand: Any

    def __post_init__(self) -> None:
        check_binary_op(self.op)


@dataclass(frozen=True)
class Accumulate(PickledByArguments):
    """`x + scale * (old out - zero_point)`. At scale 0, what `out` held does not matter."""

    scale: float = 1.0
    zero_point: int = 0

    def __post_init__(self) -> None:
        as_real("Accumulate's scale", self.scale)
        if not -(2**63) <= as_index("Accumulate's zero_point", self.zero_point, least=None) < 2**64:
            raise ValueError(f"Accumulate's zero_point must fit in 64 bits, but is {self.zero_point}")


class Beta(Accumulate):
    """`gemm`'s beta, which does not count as one of its post-ops."""


@dataclass(frozen=True, eq=False)
class Prelu(PickledByArguments):
    """`x if x >= 0 else slope * x`, where the slope broadcasts to the result."""

    slope: Any
