"""Adds integers of any types inside a formula, so that nothing wraps before the store saturates."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from numgemm.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, UINT64, DType, value_range
from numgemm.core.formula import FormulaBuilder


class Addend(NamedTuple):
    """`term` holds a value of `dtype`, maybe as the same bits in int64."""

    term: int
    dtype: DType
    op: str = "add"  # or "sub"


def store_sum(formula: FormulaBuilder, addends: Sequence[Addend], dtype: DType) -> int:
    """The first addend is added, and has its own type."""
    first, *rest = addends
    if not rest:
        return formula.store(first.term, dtype)
    total = formula.cast(first.term, INT64)
    # The true sum is total + laps * 2**64.
    laps = _laps(formula, total, first.dtype)
    for addend in rest:
        term = formula.cast(addend.term, INT64)
        total, before = formula.apply(addend.op, total, term), total
        if _may_wrap(addends):
            wrong_way = (
                formula.test("lt", total, before) if addend.op == "add" else formula.test("gt", total, before)
            )
            carry = formula.apply("sub", formula.cast(wrong_way, INT64), _is_negative(formula, term))
            laps = formula.apply(
                addend.op, laps, formula.apply("add", carry, _laps(formula, term, addend.dtype))
            )
    return _store_laps(formula, total, laps, dtype) if _may_wrap(addends) else formula.store(total, dtype)


def _may_wrap(addends: Sequence[Addend]) -> bool:
    return sum(value_range(addend.dtype)[1] + 1 for addend in addends) >= 2**63


def _is_negative(formula: FormulaBuilder, x: int) -> int:
    return formula.cast(formula.test("lt", x, formula.constant(0, INT64)), INT64)


def _laps(formula: FormulaBuilder, bits: int, dtype: DType) -> int:
    return _is_negative(formula, bits) if dtype == UINT64 else formula.constant(0, INT64)


def _store_laps(formula: FormulaBuilder, total: int, laps: int, dtype: DType) -> int:
    zero, select = formula.constant(0, INT64), functools.partial(formula.apply, "select")
    unsigned, unsigned_laps = (
        formula.cast(total, UINT64),
        formula.apply("sub", laps, _is_negative(formula, total)),
    )
    if dtype in FLOATS:
        real = FLOAT64 if dtype == FLOAT64 else FLOAT32
        lap = formula.constant(2**64, real)
        signed = formula.apply("multiply_add", formula.cast(laps, real), lap, formula.cast(total, real))
        fits = formula.test("eq", unsigned_laps, zero)  # and so is rounded once
        return formula.store(select(fits, formula.cast(unsigned, real), signed), dtype)
    wide, total, laps = (UINT64, unsigned, unsigned_laps) if dtype == UINT64 else (INT64, total, laps)
    least = formula.constant(value_range(wide)[0], wide)
    greatest = formula.apply("sub", least, formula.constant(1, wide))  # which no float constant holds
    limit = select(formula.test("lt", laps, zero), least, greatest)
    return formula.store(select(formula.test("eq", laps, zero), total, limit), dtype)
