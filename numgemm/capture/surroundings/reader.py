"""Reads a record's places again at each call, natively. One piece interprets the table of any record."""

from __future__ import annotations

import functools
import types
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numgemm.capture.surroundings.places import MISSING, Check, Place, Record, Step
from numgemm.codegen.control import Variable, choose, loop, repeat_while, when
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, constant, select
from numgemm.core.dtypes import BOOL, INT32
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call_external
from numgemm.cpu.runtime.entry import builtin, content, length, tuple_items, type_of
from numgemm.cpu.runtime.job import WORD, Words

Reader = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]

# A table is a header, a row for each place, and the row numbers of the leaves. It has objects by address.
_HEADER = _PLACES, _LEAVES, _BUCKETS = range(3)
_ROW = _STEP, _PARENT, _OPERAND, _KIND, _CHECK, _EXPECTED, _IS_DISTINCT = range(7)
_TOLD = (None, MISSING, Exception)
_PY_EQ = 2


def _one_of(code: Value, cases: Mapping[int, Callable[[], Value]]) -> Value:
    (first, action), *others = cases.items()
    return choose(code == int(first), action, lambda: _one_of(code, dict(others))) if others else action()


def _owned(x: Value) -> Value:
    call_external("Py_IncRef", x)
    return x


def _status(name: str, *arguments: Value | int) -> Value:
    return cast(call_external(name, *arguments), INT32)


@dataclass(frozen=True)
class ReadPlaces(Piece):
    """A built-in function of `((table, its objects), function, arguments, keywords)`.

    A row's step suits the type of its parent, which an earlier row has checked. Each value is owned until the
    end, because a comparison or a call may run Python code that drops it.
    """

    is_private: bool = False

    def emit(self, told: Value, arguments: Value, count: Value) -> Value:
        return choose(
            count == 4, lambda: self._read(told, Words(arguments)), lambda: _owned(tuple_items(told)[0])
        )

    def _read(self, told: Value, given: Words) -> Value:
        none, missing, exception = (tuple_items(told)[index] for index in range(len(_TOLD)))
        table = Words(content(tuple_items(given[0])[0]))
        rows, places, buckets = table.address + len(_HEADER) * WORD, table[_PLACES], table[_BUCKETS]
        values = Words(call_external("PyMem_Calloc", places + buckets, WORD))
        met = Words(values.address + places * WORD)

        def has_failed() -> Value:
            """Clears an ordinary error. Ctrl-C passes through."""
            with when(call_external("PyErr_Occurred") != 0):
                with when(_status("PyErr_ExceptionMatches", exception) != 0):
                    call_external("PyErr_Clear")
            return call_external("PyErr_Occurred") != 0

        def take_step(row: Words) -> Value:
            parent, operand = values[row[_PARENT]], row[_OPERAND]

            def or_missing(x: Value) -> Value:
                return choose(
                    x != 0, lambda: x, lambda: choose(has_failed(), lambda: x, lambda: _owned(missing))
                )

            def item(items: Words) -> Value:
                index = select(operand < 0, operand + length(parent), operand)
                is_inside = (index >= 0) & (index < length(parent))
                return _owned(choose(is_inside, lambda: items[index], lambda: missing))

            steps: dict[int, Callable[[], Value]] = {
                Step.ENTRY: lambda: or_missing(
                    _owned(call_external("PyDict_GetItemWithError", parent, operand))
                ),
                Step.TUPLE_ITEM: lambda: item(tuple_items(parent)),
                Step.LIST_ITEM: lambda: item(Words(Words(parent + object.__basicsize__)[1])),
                Step.NAMESPACE: lambda: call_external("PyObject_GenericGetDict", parent, 0),
                Step.FIELD: lambda: or_missing(call_external("PyObject_GenericGetAttr", parent, operand)),
                Step.GIVEN: lambda: _owned(given[operand + 1]),
                Step.CONSTANT: lambda: _owned(operand),
                Step.CALL: lambda: call_external("PyObject_CallOneArg", operand, parent),
                Step.CODE: lambda: _owned(call_external("PyFunction_GetCode", parent)),
                Step.GLOBALS: lambda: _owned(call_external("PyFunction_GetGlobals", parent)),
            }
            return _one_of(row[_STEP], steps)

        def is_new(x: Value) -> Value:
            bucket = Variable((((x >> 4) * 0x9E3779B1) >> 20) & (buckets - 1))
            with repeat_while(lambda: (met[bucket.value] != 0) & (met[bucket.value] != x)):
                bucket.value = (bucket.value + 1) & (buckets - 1)
            was_empty = met[bucket.value] == 0
            met[bucket.value] = x
            return was_empty

        def passes(row: Words, x: Value) -> Value:
            expected = row[_EXPECTED]
            checks: dict[int, Callable[[], Value]] = {
                Check.NOTHING: lambda: constant(1, BOOL),
                Check.LENGTH: lambda: length(x) == expected,  # a dict keeps its length where a list does
                Check.IS: lambda: x == expected,
                Check.EQUALS: lambda: _status("PyObject_RichCompareBool", x, expected, _PY_EQ) == 1,
                Check.IS_AT: lambda: x == values[expected],
            }
            holds = _one_of(row[_CHECK], checks)
            return choose(holds & (row[_IS_DISTINCT] != 0), lambda: is_new(x), lambda: holds)

        done, is_same = Variable(0), Variable(values.address != 0)
        with repeat_while(lambda: is_same.value & (done.value < places)):
            row = Words(rows + done.value * (len(_ROW) * WORD))
            x = take_step(row)
            values[done.value] = x
            done.value += 1
            is_same.value = type_of(select(x != 0, x, told)) == select(x != 0, row[_KIND], 0)
            with when(is_same.value):
                is_same.value = passes(row, x)

        def leaves() -> Value:
            found, numbers = (
                call_external("PyTuple_New", table[_LEAVES]),
                Words(rows + places * len(_ROW) * WORD),
            )
            for index in loop(0, select(found != 0, table[_LEAVES], 0)):
                tuple_items(found)[index] = _owned(values[numbers[index]])
            return found

        result = choose(
            is_same.value, leaves, lambda: choose(has_failed(), lambda: constant(0), lambda: _owned(none))
        )
        for index in loop(0, done.value):
            call_external("Py_DecRef", values[index])
        call_external("PyMem_Free", values.address)
        return result


@functools.cache
def _interpreter(is_private: bool) -> Callable[..., Any]:
    return builtin(ReadPlaces(PORTABLE, is_private), _TOLD)


def reader_of(record: Record, is_private: bool) -> Reader:
    objects = []

    def address(x: Any) -> int:
        objects.append(x)
        return id(x)

    def row(place: Place) -> tuple[int, ...]:
        has_number = place.step in (Step.TUPLE_ITEM, Step.LIST_ITEM, Step.GIVEN)
        if place.check is Check.IS_AT:
            expected = place.expected.index
        else:
            expected = place.expected if place.check is Check.LENGTH else address(place.expected)
        parent = place.parent.index if place.parent else 0
        operand = place.operand if has_number else address(place.operand)
        return place.step, parent, operand, address(place.kind), place.check, expected, place.is_distinct

    buckets = 2 << sum(place.is_distinct for place in record.places).bit_length()
    table = array("q", (len(record.places), len(record.leaves), buckets))
    for place in record.places:
        table.extend(row(place))
    table.extend(place.index for place in record.leaves)
    return types.MethodType(_interpreter(is_private), (table.tobytes(), tuple(objects)))
