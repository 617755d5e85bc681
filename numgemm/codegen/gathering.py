"""Where an index of a `Gather` leads, for every back end. Its spacing holds run-time values here."""

from __future__ import annotations

from numgemm.codegen.control import choose
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, select
from numgemm.core.dtypes import INT64, SIGNED, UINT64, native
from numgemm.core.problems import Spacing


def position(index: Value, spacing: Spacing) -> Value:
    """Counted from the start, as an int64."""
    wide = cast(index, INT64)
    return select(wide < 0, wide + spacing.length, wide) if native(index.dtype) in SIGNED else wide


def is_below(place: Value, limit: Value) -> Value:
    """And not negative."""
    return place.view(UINT64) < limit.view(UINT64)


def offset(place: Value, spacing: Spacing) -> Value:
    """In bytes, of a position that is in range."""
    near = place * spacing.step
    return choose(place < spacing.period, lambda: near, lambda: near + place // spacing.period * spacing.leap)
