"""float32 products from bfloat16 ones, at float32's accuracy.

A float32 is the exact sum of three bfloat16 parts. Six of the nine products of parts reach its last
bit. The tensor cores truncate as they add, so each step of K starts from zero with the smallest
terms, and ordinary additions collect the steps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from numgemm.codegen.control import Variable, repeat_while
from numgemm.codegen.values import Value, constant, minimum, multiply_add, select
from numgemm.core.dtypes import BFLOAT16, FLOAT32, INT32
from numgemm.gpu.common.arguments import Strided
from numgemm.gpu.common.runs import load_element
from numgemm.gpu.cuda.hopper import ptx

# Lifts float32's last bit, 2**-149, to the least normal bfloat16. With a subnormal part, an H100 kept
# only 19 bits of a product.
_LIFT = 2.0**23

# (part of a, part of b), where part 0 is the largest.
TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))

_LOADS_IN_FLIGHT = 8


def split(elements: Sequence[Value]) -> list[list[Value]]:
    """The words of each part."""
    rest, parts = [x * _LIFT for x in elements], []
    for _ in range(3):
        words = [ptx.pack_halves(rest[i], rest[i + 1], BFLOAT16) for i in range(0, len(rest), 2)]
        taken = [half.view(FLOAT32) for word in words for half in (word << 16, word & 0xFFFF0000)]
        rest = [x - part for x, part in zip(rest, taken, strict=True)]
        parts.append(words)
    return parts


def lowered(total: Value) -> Value:
    return total * _LIFT**-2


def is_lost(total: Value) -> Value:
    """An infinity, a NaN or an overflow of the lifted values: parts cannot tell these apart."""
    return ~(abs(total) < math.inf)


def plain_sum(a: Strided, b: Strided, row: Value, column: Value, k: Value) -> Value:
    """One element of the product from the float32 operands themselves."""
    total, done = Variable(constant(0, FLOAT32)), Variable(constant(0, INT32))
    with repeat_while(lambda: (done.value < k) & (total.value == total.value)):
        for offset in range(_LOADS_IN_FLIGHT):
            index = minimum(done.value + offset, k - 1)
            x, y = load_element(a.at(row, index), FLOAT32), load_element(b.at(index, column), FLOAT32)
            total.value = select(done.value + offset < k, multiply_add(x, y, total.value), total.value)
        done.value += _LOADS_IN_FLIGHT
    return total.value
