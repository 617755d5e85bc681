"""The kernel that copies a factor with any strides into `Matrix.copy_shape`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from numgemm.codegen.control import when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import minimum, select
from numgemm.core.dtypes import FLOAT32, INT32, INT64, DType
from numgemm.core.strides import MAX_DIMENSIONS, ceil_div, dense
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, Block, divide
from numgemm.gpu.common.kernel import WORD, GpuTarget, Kernel, Needs
from numgemm.gpu.common.runs import load_element, store_words, to_words
from numgemm.gpu.cuda.hopper import ptx, splitting
from numgemm.gpu.cuda.hopper.matrices import COPY_UNIT, Matrix
from numgemm.gpu.cuda.hopper.ranges import Record
from numgemm.gpu.cuda.hopper.tiles import LINE_BYTES, VECTOR_BYTES, depth, part_type, parts

_THREADS = 256
_COPY, _SOURCE = 0, 1

# Its rows are the lines, and its columns run along K.
BLOCK = Block(slots=2, fields=4, axes=MAX_DIMENSIONS)


def describe(matrix: Matrix) -> tuple[int, bytes]:
    """The number of blocks, and the parameters that follow the addresses of the copy and the source."""
    # Units follow the source through memory: along K, or across bands of 2**shift lines.
    across = matrix.k == 1 or 0 < abs(matrix.line_stride) < abs(matrix.k_stride)
    shift = min((matrix.lines - 1).bit_length(), 6) if across else 0
    units = matrix.copy_shape[-1] // parts(matrix.dtype) // COPY_UNIT
    bands = ceil_div(matrix.lines, 1 << shift)
    count = math.prod(matrix.stored_batch) * bands * units << shift
    shape = (*matrix.stored_batch, matrix.lines, matrix.k)
    source = (*matrix.batch_strides, matrix.line_stride, matrix.k_stride)
    strides = dense(matrix.copy_shape, part_type(matrix.dtype).itemsize), source
    threads = count * COPY_UNIT // _run_length(matrix.dtype)
    return ceil_div(threads, _THREADS), BLOCK.encode((count, shift, units, bands), shape, strides)


def _run_length(dtype: DType) -> int:
    """The elements that one thread copies."""
    return VECTOR_BYTES // part_type(dtype).itemsize


@dataclass(frozen=True)
class Repack(Kernel):
    dtype: DType

    @property
    def needs(self) -> Needs:
        size = BLOCK.size([]) + 2 * WORD * (self.dtype == FLOAT32)
        return Needs(_THREADS, size, resident=6, starts_early=True)

    def emit(self, gpu: GpuTarget) -> None:
        arguments = Arguments(gpu, BLOCK)
        count, shift, units, bands = arguments.fields()
        lines, k = arguments.size(ROWS), arguments.size(COLUMNS)
        line_stride, k_stride = arguments.stride(_SOURCE, ROWS), arguments.stride(_SOURCE, COLUMNS)
        length, step = _run_length(self.dtype), depth(self.dtype)
        unit, inside_unit = divide((gpu.group() * _THREADS + cast(gpu.thread(), INT64)) * length, COPY_UNIT)
        band, along = divide(unit >> shift, units)
        matrix, band = divide(band, bands)
        line, first = (band << shift) + (unit - (unit >> shift << shift)), along * COPY_UNIT + inside_unit
        ptx.let_next_kernel_start()
        ptx.wait_for_previous_kernel()
        with when((unit < count) & (line < lines)):
            copy, source = arguments.locate(cast(matrix, INT32), [_COPY, _SOURCE])[0].values()
            start = source + line * line_stride + minimum(first, k - 1) * k_stride
            left, elements = cast(k - first, INT32), []
            for place in range(length):
                x = load_element(select(left > place, start + k_stride * place, start), self.dtype)
                elements.append(select(left > place, x, 0))
            if self.dtype == FLOAT32:
                pieces = splitting.split(elements, Record(gpu, self.needs))
            else:
                pieces = [to_words(elements)]
            whole_steps = line * units * COPY_UNIT + first - first % step
            target = copy + (whole_steps * len(pieces) + first % step) * part_type(self.dtype).itemsize
            for part, piece in enumerate(pieces):
                store_words(target + part * LINE_BYTES, piece)
