"""float32 products from bfloat16 ones, at float32's accuracy.

A float32 is the exact sum of three bfloat16 parts. Six of the nine products of parts reach its last
bit. The tensor cores truncate as they add, so each step of K starts from zero with the smallest
terms, and ordinary additions collect the steps.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from numgemm.codegen.control import when
from numgemm.codegen.values import Value
from numgemm.core.dtypes import BFLOAT16
from numgemm.gpu.cuda.hopper.ranges import Record
from numgemm.gpu.tiles.multipliers import split_floats

# (part of a, part of b), where part 0 is the largest.
TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


def split(elements: Sequence[Value], record: Record, slot: int) -> list[list[Value]]:
    """The words of each part.

    Only the last part of an infinity is infinite. It meets only the other factor's first part, which has
    that element's sign and is zero only if the element is. So the tensor cores give IEEE's result.
    """
    lift, least, most = record.lift(slot), record.least, record.most
    rest = [x * lift for x in elements]
    strays = [
        ((abs(lifted) > most) & (abs(x) < math.inf)) | ((abs(lifted) < least) & (x != 0))
        for x, lifted in zip(elements, rest, strict=True)
    ]
    with when(functools.reduce(operator.or_, strays), likely=False):
        record.mark_out_of_range()
    return split_floats(rest, BFLOAT16, 3, most)
