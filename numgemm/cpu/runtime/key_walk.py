"""Describes the arrays of a repeated product natively, which is quicker than reading their attributes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from numgemm.codegen.control import Variable, load, loop, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Operand, Value, maximum, minimum
from numgemm.core.dtypes import INT32, INT64
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call_external, stack
from numgemm.cpu.runtime.entry import builtin
from numgemm.cpu.runtime.job import WORD, Words

# The words of NumPy's PyArrayObject, after those that every object has. Its ABI fixes them.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_TYPE_CODES = 1  # the word of a dtype that has its kind, byte order and number
_WRITEABLE = 0x400
_MOST_AXES = 64


@dataclass(frozen=True)
class Glance(Piece):
    itemsize_word: int  # of a dtype, which NumPy 2 moved

    def emit(self, ndarray: Value, arguments: Value, count: Value) -> Value:
        key, length = Words(stack(3 * (2 + 2 * _MOST_AXES) * WORD)), Variable(0)
        is_plain, out_start, out_end = Variable(count <= 3), Variable(0), Variable(0)

        def append(word: Operand) -> None:
            key[length.value] = word
            length.value += 1

        for index in loop(0, count):
            array = Words(arguments)[index]
            is_plain.value &= load(array + object.__basicsize__ - WORD, INT64) == ndarray
            with when(is_plain.value):
                fields = Words(array + object.__basicsize__)
                rank, flags = (cast(load(fields.address + i * WORD, INT32), INT64) for i in (_RANK, _FLAGS))
                dtype = Words(fields[_DTYPE] + object.__basicsize__)
                itemsize = cast(load(dtype.address + self.itemsize_word * WORD, INT32), INT64)
                start, end = Variable(fields[_DATA]), Variable(fields[_DATA] + itemsize)
                append(dtype[_TYPE_CODES])
                append(rank)
                for axis in loop(0, rank):
                    size, stride = Words(fields[_SHAPE])[axis], Words(fields[_STRIDES])[axis]
                    append(size)
                    append(stride)
                    start.value += minimum((size - 1) * stride, 0)
                    end.value += maximum((size - 1) * stride, 0)
                with when((count == 3) & (index == 0)):
                    out_start.value, out_end.value = start.value, end.value
                    is_plain.value = flags & _WRITEABLE != 0
                with when(index > 0):
                    is_plain.value = (end.value <= out_start.value) | (out_end.value <= start.value)
        size = length.value * WORD * cast(is_plain.value, INT64)
        return call_external("PyBytes_FromStringAndSize", key.address, size)


def glance() -> Callable[..., bytes]:
    """A function of `(a, b)` or `(out, a, b)`, which gives their types, shapes and strides.

    It gives no bytes unless all are exactly `ndarray`, and `out` is writeable and apart from the others.
    """
    return builtin(Glance(PORTABLE, 2 if np.__version__.startswith("1.") else 3), np.ndarray)
