"""Where attention's kernels leave their means, and how they work one out again after its sum overflowed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numgemm.codegen.attention import PlainRow, can_overflow, is_finite
from numgemm.codegen.control import Variable, branch, when
from numgemm.codegen.convert import cast, saturate
from numgemm.codegen.values import Value, constant, minimum
from numgemm.core.dtypes import BOOL, INT64, DType
from numgemm.core.problems import KEYS, MASK, OUT, QUERIES, VALUES
from numgemm.gpu.common.arguments import COLUMNS, ROWS, Arguments, divide
from numgemm.gpu.common.runs import load_element, store_element
from numgemm.gpu.portable.joining import FIRST_MEAN

HEADS = ROWS + 1


class AttentionFields(NamedTuple):
    """Python's integers on the host, and run-time ones in a kernel."""

    n: Any
    d: Any
    reach: Any  # row i sees keys up to i + reach
    part_length: Any  # the keys that a group takes; the parts are an axis outside all others
    part_stride: Any  # in scratch; 0 if the kernel writes the result itself


def needs_mending(types: Sequence[DType]) -> bool:
    """Each slot has a type. The last is the scratch, whose type is the working one."""
    return can_overflow(types[-1], types[VALUES])


def mend(
    arguments: Arguments,
    types: Sequence[DType],
    addresses: dict[int, Value],
    part: Value,
    row: Value,
    column: Value,
) -> None:
    """Stores one mean again, if its place is inside the result. Rows run over the heads first."""
    working, scratch, part, column = types[-1], len(types) - 1, cast(part, INT64), cast(column, INT64)
    fields = AttentionFields(*arguments.fields()[: len(AttentionFields._fields)])
    (query, head), start = divide(cast(row, INT64), arguments.size(HEADS)), part * fields.part_length

    def address(slot: int, line: Value, place: Value) -> Value:
        return arguments.matrix(slot, addresses[slot] + head * arguments.stride(slot, HEADS)).at(line, place)

    def read(slot: int, line: Value, place: Value) -> Value:
        element = load_element(address(slot, line, place), types[slot])
        return element if element.dtype == BOOL else cast(element, working)

    plain = PlainRow(
        query=functools.partial(read, QUERIES, query),
        key=functools.partial(read, KEYS),
        mask=functools.partial(read, MASK, query) if scratch > MASK else None,
        d=fields.d,
        scale=arguments.number(0, working),
        start=start,
        stop=minimum(minimum(start + fields.part_length, fields.n), query + fields.reach + 1),
    )
    # A value that is not finite explains the mean, and is far quicker to find than the mean itself.
    is_wanted = Variable((query < arguments.size(ROWS)) & (column < arguments.size(COLUMNS)))
    with when(is_wanted.value):
        for index, _ in plain.visible_keys():
            is_wanted.value &= is_finite(read(VALUES, index, column))
    with when(is_wanted.value):
        mean = Variable(constant(0, working))
        for key in plain.weighted_keys():
            mean.value = key.blend(mean.value, read(VALUES, key.number, column))
        in_scratch = address(scratch, query, column + FIRST_MEAN) + part * fields.part_stride
        branch(
            fields.part_stride == 0,
            lambda: store_element(address(OUT, query, column), saturate(mean.value, types[OUT])),
            lambda: store_element(in_scratch, mean.value),
        )
