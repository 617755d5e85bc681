"""Activations that no instruction takes are first copied into 16-bit floats, whose sum they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import BFLOAT16, FLOAT8S, FLOAT16, FLOAT32, INT16, DType, largest
from numgemm.core.strides import Shape, round_up
from numgemm.gpu.common.arguments import Arguments
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.common.repack import BLOCK, PLANE, Lines, Repack, store_parts
from numgemm.gpu.tiles.multipliers import split_floats

# The type of the parts, and their number. Beside groups, an int16 is a byte less its zero point.
CONVERSIONS = {FLOAT32: (BFLOAT16, 3), INT16: (FLOAT16, 1), **dict.fromkeys(FLOAT8S, (FLOAT16, 1))}


def parts_of(dtype: DType) -> tuple[DType, int]:
    return CONVERSIONS.get(dtype, (dtype, 1))


class ConvertedLines(Lines):
    @property
    def padded_k(self) -> int:
        return round_up(self.k, PLANE)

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
        (dtype, count), floats = parts_of(self.dtype), [cast(x, FLOAT32) for x in elements]
        store_parts(line, first, split_floats(floats, dtype, count, largest(dtype)))
