"""The format of a quantised factor: what each stored element stands for.

Kernels are told the three terms apart, so each can apply them where that is cheapest: to every element, or
once to the sum over a group.
"""

from __future__ import annotations

from typing import NamedTuple

from numgemm.core.dtypes import DType
from numgemm.core.formula import Formula, loaded_slots


class Decoding(NamedTuple):
    """`(x - zero_point) * scale + offset`. Each term is the formula that reads it, or is empty."""

    zero_point: Formula = ()
    scale: Formula = ()
    offset: Formula = ()  # without a scale, it is all that each element stands for

    def __bool__(self) -> bool:
        return any(self)

    @property
    def slots(self) -> dict[int, DType]:
        """The arrays that it reads, and their types."""
        return {slot: dtype for term in self for slot, dtype in loaded_slots(term).items()}


PLAIN = Decoding()
