"""How a panel of rows keeps its scores and its running state.

Scores are transposed, as `[key][row]`. So a row's maximum and total need no step across lanes, and keys and
values can be read where they lie. A wide panel has several vectors of rows for each key. A narrow one has
so few rows that a vector holds several keys.

The state is a line each of maxima, totals and factors, and then the weighted sums of the values:
`[column][row]` in a wide panel, and `[row][column]` in a narrow one. After a task's last key, the sums
become means.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numgemm.codegen.attention import split_scale
from numgemm.codegen.maths.exponentials import LOG2_E
from numgemm.codegen.maths.floats import FORMATS, as_exponent, nearest_integer
from numgemm.codegen.maths.polynomials import Fit
from numgemm.codegen.target import current
from numgemm.codegen.values import Value, maximum, multiply_add, select
from numgemm.core.dtypes import DType
from numgemm.core.problems import SCALE
from numgemm.cpu.machine.isa import VectorUnit
from numgemm.cpu.runtime.job import Frame

MAXIMA, TOTALS, FACTORS, SUMS = range(4)  # the lines at which they start

LINES_AT_ONCE = 4  # that the softmax takes, so scores have room for a multiple of it

# `(2**r - 1) / r`
_AROUND_0 = Fit(lambda r: (2**r - 1) / r, lambda r: r / 2**r, -0.5, 0.5, (5, 11))
_ABOVE_0 = _AROUND_0._replace(low=0.0, high=1.0)


class Panel(NamedTuple):
    unit: VectorUnit
    working: DType
    narrow_rows: int = 0  # a power of two, and at most a vector's lanes

    @property
    def lanes(self) -> int:
        return self.unit.bytes // self.working.itemsize

    @property
    def rows(self) -> int:
        return self.narrow_rows or self.lanes * (self.unit.registers // 8)

    @property
    def key_bytes(self) -> int:
        """The bytes that one key's scores take."""
        return self.rows * self.working.itemsize

    @property
    def line_bytes(self) -> int:
        return max(self.key_bytes, self.unit.bytes)

    @property
    def keys_in_line(self) -> int:
        return self.line_bytes // self.key_bytes

    @property
    def lowest(self) -> float:
        """Where maxima start. It is finite, so that a hidden score's distance from it is no NaN."""
        return float(np.finfo(self.working).min)


def scale_size(frame: Frame, working: DType) -> Value:
    """What is left of the scale once the queries have taken their part."""
    return split_scale(frame.number(SCALE, working))[1]


def steepness(frame: Frame, working: DType, is_scaled: Value) -> Value:
    """What turns a difference of scores into a power of two. A cap or a float mask scales them earlier."""
    return select(is_scaled, 1.0, scale_size(frame, working)) * LOG2_E


def weight(score: Value, greatest: Value, steepness: Value, is_rough: bool = False) -> Value:
    """0 where it would be subnormal, which is slow. A rough one is good enough to be rounded to bfloat16."""
    x, bias = (score - greatest) * steepness, FORMATS[score.dtype].bias

    def power(r: Value, fit: Fit) -> Value:
        return multiply_add(r, (fit._replace(terms=(3, 3)) if is_rough else fit)(r), 1.0)

    if (fraction := current().fast("fraction", x)) is not None:
        scaled = current().fast("scale", power(fraction, _ABOVE_0), x)
        assert scaled is not None
        return select(x < 1 - bias, 0.0, scaled)
    whole, shifted = nearest_integer(x := maximum(x, -bias))
    return power(x - whole, _AROUND_0) * as_exponent(shifted)
