"""Activations that no instruction takes are first copied into 16-bit floats, whose sum they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, select
from numgemm.core.dtypes import BFLOAT16, FLOAT8S, FLOAT16, FLOAT32, INT16, UINT32, DType
from numgemm.core.strides import Shape, round_up
from numgemm.gpu.common.arguments import Arguments
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.repack import BLOCK, Lines, Repack
from numgemm.gpu.common.runs import store_words, to_words

# The type of the parts, and their number. Beside groups, an int16 is a byte less its zero point.
CONVERSIONS = {FLOAT32: (BFLOAT16, 3), INT16: (FLOAT16, 1), **dict.fromkeys(FLOAT8S, (FLOAT16, 1))}

_PLANE = 64  # elements of K. Each part's follow the last part's
_HALF_BYTES = 2


def parts_of(dtype: DType) -> tuple[DType, int]:
    return CONVERSIONS.get(dtype, (dtype, 1))


class ConvertedLines(Lines):
    @property
    def padded_k(self) -> int:
        return round_up(self.k, _PLANE)

    @property
    def copy_type(self) -> DType:
        return parts_of(self.dtype)[0]

    @property
    def copy_shape(self) -> Shape:
        return (*self.stored_batch, self.lines, self.padded_k * parts_of(self.dtype)[1])


@dataclass(frozen=True)
class Conversion(Repack):
    def emit(self, gpu: GpuTarget) -> None:
        self.copy(Arguments(gpu, BLOCK), gpu.group(), self._store)

    def _store(self, line: Value, first: Value, elements: Sequence[Value]) -> None:
        (dtype, count), rest = parts_of(self.dtype), [cast(x, FLOAT32) for x in elements]
        start = line + (first // _PLANE * (_PLANE * count) + first % _PLANE) * _HALF_BYTES
        for part in range(count):
            # Rounding could overflow. An infinity or a NaN is all in its first part.
            cut = [(x.view(UINT32) & 0xFFFF0000).view(FLOAT32) for x in rest] if part + 1 < count else rest
            halves = [cast(select(x == x, taken, x), dtype) for x, taken in zip(rest, cut, strict=True)]
            store_words(start + part * _PLANE * _HALF_BYTES, to_words(halves))
            rest = [select(abs(x) < math.inf, x - taken, 0.0) for x, taken in zip(rest, cut, strict=True)]
