"""Plain descriptions of arguments, over NumPy arrays.

The oracle reads them, and a back end turns them into numgemm's own objects on its device. So one test
serves every back end, and the oracle depends on nothing in numgemm.
"""

from dataclasses import dataclass
from typing import Any


class Spec:
    """Unless backends.py says otherwise, a spec becomes numgemm's class of the same name."""


@dataclass
class Eltwise(Spec):
    name: str
    alpha: float | None = None
    beta: float | None = None
    scale: float = 1.0


@dataclass
class Binary(Spec):
    op: str
    operand: Any


@dataclass
class Accumulate(Spec):
    scale: float = 1.0
    zero_point: int = 0


@dataclass
class Prelu(Spec):
    slope: Any


@dataclass
class Quantized(Spec):
    values: Any
    scale: Any
    zero_point: Any = None
    group_size: int | None = None
    offset: Any = None


@dataclass
class Packed(Spec):
    """Becomes `pack(matrix)`."""

    matrix: Any


@dataclass
class Blocked(Spec):
    """Becomes `reorder(array, layout)`."""

    array: Any
    layout: str


@dataclass
class OnHost(Spec):
    """An array that stays a NumPy array while the operands move to a device."""

    array: Any
