"""Tensor descriptors, and the rules that those of a `MatmulPlan` must meet."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from numgemm.core.dtypes import parse, parse_result
from numgemm.core.names import Stored
from numgemm.core.strides import MAX_DIMENSIONS, Shape, as_index


class _Runtime(enum.Enum):
    __module__ = "numgemm"  # where pickles find it

    RUNTIME = "RUNTIME"

    def __repr__(self) -> str:
        return "RUNTIME"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return "RUNTIME"


RUNTIME = _Runtime.RUNTIME
"""A size that each call of a plan chooses."""


@dataclass(frozen=True)
class TensorDesc(Stored):
    """A shape, whose sizes may be `RUNTIME`, and a dtype."""

    shape: tuple[Any, ...]
    dtype: Any

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list):
            raise TypeError(f"shape must be a tuple of sizes, not {self.shape!r}")
        name = f"each size in the shape {tuple(self.shape)}"
        object.__setattr__(self, "shape", tuple(n if n is RUNTIME else as_index(name, n) for n in self.shape))
        object.__setattr__(self, "dtype", parse("dtype", self.dtype))

    def _arguments(self) -> tuple[Any, ...]:
        return self.shape, self.dtype.name


def check_array(name: str, descriptor: TensorDesc, shape: Shape, dtype: Any) -> None:
    if dtype != descriptor.dtype:
        raise TypeError(f"{name} is {dtype}, but the plan describes it as {descriptor.dtype}")
    sizes = zip(descriptor.shape, shape, strict=False)
    if len(shape) != len(descriptor.shape) or any(wanted not in (RUNTIME, size) for wanted, size in sizes):
        raise ValueError(f"{name} has the shape {shape}, but the plan describes it as {descriptor.shape}")


def check_plan(a: TensorDesc, b: TensorDesc, out: TensorDesc, bias: TensorDesc | None) -> None:
    named = {"a": a, "b": b, "out": out} | ({} if bias is None else {"bias": bias})
    for name, descriptor in named.items():
        if not isinstance(descriptor, TensorDesc):
            raise TypeError(f"{name} must be a TensorDesc, not a {type(descriptor).__name__}")
    parse_result("the dtype of out", out.dtype)
    broken = _broken_rule(a.shape, b.shape, out.shape, None if bias is None else bias.shape)
    if broken:
        raise ValueError(f"{broken}: " + ", ".join(f"{name} is {x.shape}" for name, x in named.items()))


def _broken_rule(a: tuple[Any, ...], b: tuple[Any, ...], out: tuple[Any, ...], bias: Any) -> str | None:
    if not 2 <= len(out) <= MAX_DIMENSIONS or any(len(x) != len(out) for x in (a, b, bias) if x is not None):
        return f"the descriptors need one number of dimensions, from 2 to {MAX_DIMENSIONS}"
    for size, x, y in (("M", a[-2], out[-2]), ("N", b[-1], out[-1]), ("K", a[-1], b[-2])):
        if x != y:
            return f"the descriptors disagree on {size}"
    for axis, (x, y, z) in enumerate(zip(a[:-2], b[:-2], out[:-2], strict=True)):
        if RUNTIME in (x, y, z) and not x is y is z:
            return f"batch axis {axis} must be RUNTIME in all of a, b and out, or in none"
        if (x != y and 1 not in (x, y)) or z != (y if x == 1 else x):
            return f"batch axis {axis} of out must be the broadcast of a's and b's"
    if bias is not None and any(size not in (1, full) for size, full in zip(bias, out, strict=True)):
        return "each axis of bias must be 1 or out's"
    return None
