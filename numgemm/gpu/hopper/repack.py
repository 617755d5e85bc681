"""The kernel that copies a factor with any strides into `Matrix.copy_shape`."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

from numgemm.codegen.control import when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import minimum, select
from numgemm.dtypes import FLOAT32, INT32, INT64, DType
from numgemm.gpu.arguments import divide
from numgemm.gpu.hopper import ptx, splitting
from numgemm.gpu.hopper.matrices import COPY_UNIT, Matrix
from numgemm.gpu.hopper.parameters import BATCH_AXES, batch_offsets, padded
from numgemm.gpu.hopper.tiles import LINE_BYTES, VECTOR_BYTES, depth, part_type, parts
from numgemm.gpu.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.runs import load_element, store_words, to_words
from numgemm.strides import ceil_div

_THREADS = 256
_FIELDS = 11  # the two addresses, then those of `describe`
_BATCH = _FIELDS * WORD
_BATCH_STRIDES = _BATCH + BATCH_AXES * WORD


def describe(matrix: Matrix) -> tuple[int, bytes]:
    """The number of blocks, and the parameters that follow the addresses of the copy and the source."""
    # Units follow the source through memory: along K, or across bands of 2**shift lines.
    across = matrix.k == 1 or 0 < abs(matrix.line_stride) < abs(matrix.k_stride)
    shift = min((matrix.lines - 1).bit_length(), 6) if across else 0
    units = matrix.copy_shape[-1] // parts(matrix.dtype) // COPY_UNIT
    bands = ceil_div(matrix.lines, 1 << shift)
    count = math.prod(matrix.stored_batch) * bands * units << shift
    fields = (count, shift, units, bands, matrix.lines, matrix.k, matrix.line_stride, matrix.k_stride)
    values = (*fields, len(matrix.batch), *padded(matrix.stored_batch), *padded(matrix.batch_strides))
    threads = count * COPY_UNIT // _run_length(matrix.dtype)
    return ceil_div(threads, _THREADS), struct.pack(f"={len(values)}q", *values)


def _run_length(dtype: DType) -> int:
    """The elements that one thread copies."""
    return VECTOR_BYTES // part_type(dtype).itemsize


@dataclass(frozen=True)
class Repack(Kernel):
    dtype: DType

    @property
    def needs(self) -> Needs:
        return Needs(_THREADS, _BATCH_STRIDES + BATCH_AXES * WORD, resident=6)

    def emit(self, gpu: GpuTarget) -> None:
        copy, source, count, shift, units, bands, lines, k, line_stride, k_stride, axes = (
            gpu.parameter(WORD * index) for index in range(_FIELDS)
        )
        length, step = _run_length(self.dtype), depth(self.dtype)
        unit, inside_unit = divide((gpu.group() * _THREADS + cast(gpu.thread(), INT64)) * length, COPY_UNIT)
        band, along = divide(unit >> shift, units)
        matrix, band = divide(band, bands)
        line, first = (band << shift) + (unit - (unit >> shift << shift)), along * COPY_UNIT + inside_unit
        ptx.let_next_kernel_start()
        ptx.wait_for_previous_kernel()
        with when((unit < count) & (line < lines)):
            (offset,) = batch_offsets(gpu, cast(matrix, INT32), cast(axes, INT32), _BATCH, [_BATCH_STRIDES])
            start = source + offset + line * line_stride + minimum(first, k - 1) * k_stride
            left, elements = cast(k - first, INT32), []
            for place in range(length):
                x = load_element(select(left > place, start + k_stride * place, start), self.dtype)
                elements.append(select(left > place, x, 0))
            pieces = splitting.split(elements) if self.dtype == FLOAT32 else [to_words(elements)]
            whole_steps = (matrix * lines + line) * units * COPY_UNIT + first - first % step
            target = copy + (whole_steps * len(pieces) + first % step) * part_type(self.dtype).itemsize
            for part, piece in enumerate(pieces):
                store_words(target + part * LINE_BYTES, piece)
