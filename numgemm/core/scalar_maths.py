"""What the reference kernels do to one number, as plain Python that Numba and numba-dpex both compile."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "min": lambda x, y: x if x < y or x != x else y,
    "max": lambda x, y: x if x > y or x != x else y,
    "ge": lambda x, y: x >= y,
    "gt": lambda x, y: x > y,
    "le": lambda x, y: x <= y,
    "lt": lambda x, y: x < y,
    "eq": lambda x, y: x == y,
    "ne": lambda x, y: x != y,
}

# By the type of a product's sums, if that has fewer than 64 bits.
WRAPS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "int32": lambda x: x << 32 >> 32,
    "uint32": lambda x: x & 0xFFFFFFFF,
}


def _round(x: Any) -> Any:
    """Half to even: a float64 of this size has no fraction."""
    return x if abs(x) >= 2.0**52 else math.copysign(abs(x) + 2.0**52 - 2.0**52, x)


# With their default parameters. A comparison with NaN is false, so NaN takes the last branch.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("linear", "clip", "pow"), lambda x: x),
    "relu": lambda x: 0.0 if x <= 0 else x,
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "soft_relu": lambda x: (x if x > 0 else 0.0) + math.log1p(math.exp(-abs(x))),
    "logistic": lambda x: 1 / (1 + math.exp(-x)),
    "swish": lambda x: x / (1 + math.exp(-x)),
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "hardsigmoid": lambda x: 0.0 if x <= -3 else 1.0 if x >= 3 else x / 6 + 0.5,
    "hardswish": lambda x: x * (0.0 if x <= -3 else 1.0 if x >= 3 else x / 6 + 0.5),
    "gelu_erf": lambda x: x / 2 * math.erfc(-x / math.sqrt(2.0)),
    "gelu_tanh": lambda x: x / (1 + math.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
    "round": _round,
    "abs": lambda x: math.fabs(x),
    "square": lambda x: x * x,
    "sqrt": lambda x: math.sqrt(x),
    "exp": lambda x: math.exp(x),
    "log": lambda x: math.log(x),
    "tanh": lambda x: math.tanh(x),
}


# Each store writes one result. `least` and `most` are the range of an integer type.


def store_plain(out: Any, place: int, x: Any, least: Any, most: Any) -> None:
    out[place] = x


def store_bool(out: Any, place: int, x: Any, least: Any, most: Any) -> None:
    out[place] = x != 0


def store_saturated(out: Any, place: int, x: Any, least: Any, most: Any) -> None:
    out[place] = least if x < least else most if x > most else x


def store_rounded(out: Any, place: int, x: Any, least: Any, most: Any) -> None:
    """NaN becomes 0. The limits are stored as they are, since a float may not hold them."""
    if x != x:
        out[place] = 0
    elif x <= least:
        out[place] = least
    elif x >= most:
        out[place] = most
    else:
        out[place] = x if abs(x) >= 2.0**52 else math.copysign(abs(x) + 2.0**52 - 2.0**52, x)
