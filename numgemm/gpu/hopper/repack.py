"""The kernel that copies a factor with any strides into `Matrix.copy_shape`."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass

from numgemm.codegen.control import when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import minimum, select
from numgemm.dtypes import FLOAT32, INT32, INT64, DType
from numgemm.gpu.arguments import ceil_div
from numgemm.gpu.hopper import ptx, splitting
from numgemm.gpu.hopper.matrices import RUN, Matrix
from numgemm.gpu.hopper.parameters import BATCH_AXES, batch_offsets, padded
from numgemm.gpu.hopper.tiles import LINE_BYTES, depth, part_type, parts
from numgemm.gpu.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.runs import load_element, store_words, to_words

_THREADS = 256
_FIELDS = 11  # the two addresses, then those of `describe`
_BATCH = _FIELDS * WORD
_BATCH_STRIDES = _BATCH + BATCH_AXES * WORD


def describe(matrix: Matrix) -> tuple[int, bytes]:
    """The number of blocks, and the parameters that follow the addresses of the copy and the source."""
    # Neighbouring threads follow the source through memory: along K, or across 2**shift lines.
    across = matrix.k == 1 or 0 < abs(matrix.line_stride) < abs(matrix.k_stride)
    shift = min((matrix.lines - 1).bit_length(), 5) if across else 0
    runs, bands = matrix.copy_shape[-1] // parts(matrix.dtype) // RUN, ceil_div(matrix.lines, 1 << shift)
    threads = math.prod(matrix.stored_batch) * bands * runs << shift
    fields = (threads, shift, runs, bands, matrix.lines, matrix.k, matrix.line_stride, matrix.k_stride)
    values = (*fields, len(matrix.batch), *padded(matrix.stored_batch), *padded(matrix.batch_strides))
    return ceil_div(threads, _THREADS), struct.pack(f"={len(values)}q", *values)


@dataclass(frozen=True)
class Repack(Kernel):
    dtype: DType

    @property
    def needs(self) -> Needs:
        return Needs(_THREADS, _BATCH_STRIDES + BATCH_AXES * WORD, resident=4)

    def emit(self, gpu: GpuTarget) -> None:
        copy, source, threads, shift, runs, bands, lines, k, line_stride, k_stride, axes = (
            gpu.parameter(WORD * index) for index in range(_FIELDS)
        )
        index = gpu.group() * _THREADS + cast(gpu.thread(), INT64)
        group = index >> shift
        band, first = group // runs, group % runs * RUN
        matrix, line = band // bands, ((band % bands) << shift) + (index - (group << shift))
        ptx.let_next_kernel_start()
        ptx.wait_for_previous_kernel()
        with when((index < threads) & (line < lines)):
            (offset,) = batch_offsets(gpu, cast(matrix, INT32), cast(axes, INT32), _BATCH, [_BATCH_STRIDES])
            start = source + offset + line * line_stride + minimum(first, k - 1) * k_stride
            count, elements = cast(k - first, INT32), []
            for place in range(RUN):
                inside = count > place
                x = load_element(select(inside, start + k_stride * place, start), self.dtype)
                elements.append(select(inside, x, 0))
            pieces = splitting.split(elements) if self.dtype == FLOAT32 else [to_words(elements)]
            size, step = part_type(self.dtype).itemsize, depth(self.dtype)
            before = ((matrix * lines + line) * runs * RUN + first - first % step) * len(
                pieces
            ) + first % step
            for part, piece in enumerate(pieces):
                store_words(copy + before * size + part * LINE_BYTES, piece)
