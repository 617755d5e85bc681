"""The code for a `Decoding`, whose terms are read once and then applied to many elements."""

from __future__ import annotations

from typing import NamedTuple

from numgemm.codegen.evaluate import Reader, evaluate
from numgemm.codegen.values import Value, multiply_add
from numgemm.core.decoding import Decoding


class Decoder(NamedTuple):
    zero_point: Value | None = None
    scale: Value | None = None
    offset: Value | None = None

    @staticmethod
    def read(decoding: Decoding, load: Reader, number: Reader) -> Decoder:
        return Decoder(*(evaluate(term, load, number) if term else None for term in decoding))

    def __call__(self, x: Value, excess: float = 0.0) -> Value:
        """Beside a zero point, `x` may be too large by a whole `excess`: both come off at once, exactly."""
        if self.zero_point is not None:
            x = x - (self.zero_point + excess if excess else self.zero_point)
        if self.scale is None:
            return x if self.offset is None else self.offset
        return x * self.scale if self.offset is None else multiply_add(x, self.scale, self.offset)
