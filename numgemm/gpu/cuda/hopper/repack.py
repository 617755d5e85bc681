"""Hopper's copy of a factor: it starts early, and splits float32 into parts."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.target import current
from numgemm.codegen.values import Value
from numgemm.core.dtypes import FLOAT32
from numgemm.gpu.common.kernel import WORD, GpuTarget, Needs
from numgemm.gpu.common.repack import Repack
from numgemm.gpu.common.runs import store_words
from numgemm.gpu.cuda.hopper import ptx, splitting
from numgemm.gpu.cuda.hopper.ranges import Record
from numgemm.gpu.cuda.hopper.tiles import LINE_BYTES, VECTOR_BYTES, depth, part_type


@dataclass(frozen=True)
class HopperRepack(Repack):
    @property
    def needs(self) -> Needs:
        plain = super().needs
        size = plain.parameter_bytes + 2 * WORD * (self.dtype == FLOAT32)
        return plain._replace(parameter_bytes=size, resident=6, starts_early=True)

    @property
    def run_length(self) -> int:
        return VECTOR_BYTES // part_type(self.dtype).itemsize

    def before_reading(self) -> None:
        ptx.let_next_kernel_start()
        ptx.wait_for_previous_kernel()

    def store(self, line: Value, first: Value, elements: Sequence[Value]) -> None:
        if self.dtype != FLOAT32:
            return super().store(line, first, elements)
        pieces = splitting.split(elements, Record(typing.cast(GpuTarget, current()), self.needs))
        inside = first % depth(self.dtype)
        target = line + ((first - inside) * len(pieces) + inside) * part_type(self.dtype).itemsize
        for part, piece in enumerate(pieces):
            store_words(target + part * LINE_BYTES, piece)
