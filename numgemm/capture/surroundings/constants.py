"""Values that the function gets as they are, and that must be the same at later calls."""

from __future__ import annotations

import decimal
import enum
import fractions
import functools
import inspect
import logging
import operator
import re
import sys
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
    *(type(None), type(...), type(NotImplemented), np.finfo, np.iinfo, logging.Logger),
    *(operator.itemgetter, operator.attrgetter, type(sys.float_info), type(sys.version_info)),
    *(types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    type(inspect.getattr_static(decimal.DecimalTuple, "sign")),  # a field of a named tuple
    type(getattr(functools, "Placeholder", None)),
)


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is slice:
        return all(map(is_constant, (value.start, value.stop, value.step)))
    if kind in (tuple, frozenset):
        return all(map(is_constant, value))
    if issubclass(kind, enum.Enum):
        return is_plain_enum(kind)
    if issubclass(kind, _BY_VALUE):
        return is_library(kind)
    is_annotation = kind.__module__ == "typing" and not issubclass(kind, type)
    return kind is object or issubclass(kind, _BY_IDENTITY) or is_annotation


def is_plain_enum(cls: type[enum.Enum]) -> bool:
    """Whether its members hold only constants, and lead to none of the user's code."""

    def is_code(member: Any) -> bool:
        parts = (
            member,
            *(getattr(member, name, None) for name in ("__func__", "__wrapped__", "fget", "func")),
        )
        return any(inspect.isfunction(part) and not is_library(part) for part in parts)

    members = (member for base in cls.__mro__ if not is_library(base) for member in vars(base).values())
    return not any(map(is_code, members)) and all(is_constant(member._value_) for member in cls)


def pin(place: Place) -> Any:
    """Guards a constant. Equal ones may still differ, as 1 and True, 0.0 and -0.0, or empty ranges do."""
    if place.kind is tuple:
        return tuple(map(pin, place.items()))
    if place.kind in (slice, range):
        for name in ("start", "stop", "step"):
            pin(place.field(name))
    elif place.kind is frozenset or issubclass(place.kind, (float, complex, np.inexact)):
        text = place.through(repr)
        text.expect(Check.EQUALS, text.value)
    elif issubclass(place.kind, _BY_VALUE):
        place.expect(Check.EQUALS, place.value)
    else:
        place.fix()
    return place.value
