"""Values that the function gets as they are, and that must be the same at later calls."""

from __future__ import annotations

import decimal
import enum
import fractions
import logging
import re
import types
from typing import Any

import numpy as np

from numgemm.capture.surroundings.origins import is_library
from numgemm.capture.surroundings.places import Check, Place

_BY_VALUE = (
    *(str, bytes, int, float, complex, range, np.dtype, np.number, np.bool_, np.datetime64),
    *(fractions.Fraction, decimal.Decimal, re.Pattern, types.GenericAlias, types.UnionType),
)
_BY_IDENTITY = (
    *(type(None), type(...), type(NotImplemented), enum.Enum, np.finfo, np.iinfo, logging.Logger),
    *(types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is slice:
        return all(map(is_constant, (value.start, value.stop, value.step)))
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    if issubclass(kind, _BY_VALUE) and not issubclass(kind, enum.Enum):
        return is_library(kind)
    return kind is object or issubclass(kind, _BY_IDENTITY) or kind.__name__ == "_tuplegetter"


def pin(place: Place) -> Any:
    """Guards a constant. Equal ones may still differ, as 1 and True, 0.0 and -0.0, or empty ranges do."""
    if place.kind is tuple:
        return tuple(map(pin, place.items()))
    if place.kind in (slice, range, frozenset) or issubclass(place.kind, (float, complex, np.inexact)):
        text = place.through(repr)
        text.expect(Check.EQUALS, text.value)
    elif issubclass(place.kind, _BY_VALUE):
        place.expect(Check.EQUALS, place.value)
    else:
        place.fix()
    return place.value
