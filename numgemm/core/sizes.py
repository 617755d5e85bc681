"""Sizes that record what is done to them, so that one run of a planner serves other sizes too.

Lowering and the planners are pure functions of integers. Given `Size`s in their place, they run as usual and
leave a `Tape`: their arithmetic, and a guard for each comparison that steered them. Wherever those guards
hold, the tape computes just what the planner would have, so no result depends on which sizes came before.

Code that may meet a `Size` follows two rules. `int(size)` pins it, so that the tape holds for that value
alone, and so does any use that a tape cannot follow, such as a float's arithmetic. A size has no hash, so a
cache's key needs that `int`.
"""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

_LIMIT = 2**63  # No value on a tape reaches it, either way.


class Op(IntEnum):
    """Of `(op, x, y, result)`. `x` and `result` are registers, and so is `y` unless `op` has `LITERAL`."""

    SET, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, LEAST, GREATEST = range(10)
    LOOK_UP = 10  # entry `x` of the table at `y`. It fails where that is 0
    IS_LESS, IS_NOT_LESS, IS_EQUAL, IS_UNEQUAL = range(11, 15)  # The guards fail where they are false.
    END = 15


LITERAL = len(Op)

Instruction = tuple[int, int, int]


class Tape:
    """The first registers hold the inputs. Each instruction then has the next one for its result."""

    def __init__(self, values: Sequence[int]) -> None:
        self.inputs: list[Any] = [Size(self, register, value) for register, value in enumerate(values)]
        self.instructions: list[Instruction] = []
        self.tables: list[Table] = []  # which it reads, and so keeps alive
        self._made: dict[Instruction, Size] = {}

    def pin(self, places: Sequence[int]) -> None:
        """Those inputs become plain integers."""
        for place in places:
            self.inputs[place] = int(self.inputs[place])

    def note(self, op: int, x: int, y: Size | int, value: int) -> Size:
        instruction = (op, x, y.register) if isinstance(y, Size) else (op + LITERAL, x, int(y))
        if (made := self._made.get(instruction)) is None:
            made = self._made[instruction] = Size(self, len(self.inputs) + len(self.instructions), value)
            self.instructions.append(instruction)
        return made


def _known(x: Any) -> Any:
    return x.value if type(x) is Size and x.is_pinned else x


def value_of(x: Any) -> Any:
    return x.value if type(x) is Size else x


def _is_held(x: Any) -> bool:
    return type(x) is Size or (isinstance(x, int) and -_LIMIT < x < _LIMIT)


def pinned(x: Any) -> Any:
    """Any number, as a plain one."""
    return int(x) if type(x) is Size else x


def _arithmetic(op: Op, function: Callable[[Any, Any], Any], neutral: int | None = None) -> Any:
    commutes = op not in (Op.SUBTRACT, Op.DIVIDE, Op.REMAINDER)

    def apply(x: Any, y: Any) -> Any:
        x, y = _known(x), _known(y)
        if type(x) is not Size:
            if type(y) is not Size:
                return function(x, y)
            if commutes and isinstance(x, int):
                x, y = y, x
        if not (
            _is_held(x) and _is_held(y) and -_LIMIT < (value := function(value_of(x), value_of(y))) < _LIMIT
        ):
            return function(pinned(x), pinned(y))
        if type(x) is not Size:
            x = y.tape.note(Op.SET, 0, x, x)
        elif type(y) is not Size:
            if y == neutral:
                return x
            if y == 0 and op is Op.MULTIPLY:
                return 0
        return x.tape.note(op, x.register, y, value)

    return apply


def _is_less(x: Any, y: Any) -> bool:
    x, y = _known(x), _known(y)
    holds = value_of(x) < value_of(y)
    if type(x) is not Size and type(y) is not Size:
        return holds
    if type(x) is not Size:  # `x < y` is `not y < x + 1`
        return not _is_less(y, math.floor(x) + 1) if abs(x) < _LIMIT else holds
    if type(y) is not Size:
        if not abs(y) < _LIMIT:
            return holds
        y = math.ceil(y)
    x.tape.note(Op.IS_LESS if holds else Op.IS_NOT_LESS, x.register, y, 0)
    return holds


def _swapped(function: Callable[[Any, Any], Any]) -> Any:
    return lambda x, y: function(y, x)


class Size:
    """It behaves as the integer `value`."""

    __slots__ = ("is_pinned", "register", "tape", "value")
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class.

    def __init__(self, tape: Tape, register: int, value: int) -> None:
        self.tape, self.register, self.value, self.is_pinned = tape, register, value, False

    def __eq__(self, other: object) -> bool:
        x, y = _known(self), _known(other)
        if type(x) is not Size:
            x, y = y, x
        if type(x) is not Size or x is y or y is None:
            return bool(value_of(x) == value_of(y))
        if not _is_held(y):
            return bool(int(x) == y)
        holds = x.value == value_of(y)
        x.tape.note(Op.IS_EQUAL if holds else Op.IS_UNEQUAL, x.register, y, 0)
        x.is_pinned = holds and type(y) is not Size
        return bool(holds)

    def __index__(self) -> int:
        self.__eq__(self.value)
        return self.value

    def __bool__(self) -> bool:
        return not self == 0

    def __repr__(self) -> str:
        return repr(self.value)

    __add__ = __radd__ = _arithmetic(Op.ADD, operator.add, 0)
    __mul__ = __rmul__ = _arithmetic(Op.MULTIPLY, operator.mul, 1)
    __and__ = __rand__ = _arithmetic(Op.AND, operator.and_, -1)
    __or__ = __ror__ = _arithmetic(Op.OR, operator.or_, 0)
    __sub__ = _arithmetic(Op.SUBTRACT, operator.sub, 0)
    __floordiv__ = _arithmetic(Op.DIVIDE, operator.floordiv, 1)
    __mod__ = _arithmetic(Op.REMAINDER, operator.mod)
    __rsub__, __rfloordiv__, __rmod__ = map(_swapped, (__sub__, __floordiv__, __mod__))
    __lt__, __gt__ = _is_less, _swapped(_is_less)

    def __ge__(self, other: Any) -> bool:
        return not _is_less(self, other)

    def __le__(self, other: Any) -> bool:
        return not _is_less(other, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __lshift__(self, count: Any) -> Any:
        return self * (1 << count)

    def __rshift__(self, count: Any) -> Any:
        return self // (1 << count)

    def __rlshift__(self, x: int) -> int:
        return x << int(self)

    def __truediv__(self, other: Any) -> float:
        return int(self) / pinned(other)

    def __rtruediv__(self, other: Any) -> float:
        return other / int(self)

    def bit_length(self) -> int:
        """The tape then holds for all sizes of that length."""
        length, magnitude = self.value.bit_length(), abs(self)
        _is_less(magnitude, 1 << length), _is_less(magnitude, 1 << length >> 1)
        return length


# Python's `min` and `max` work too. Each of those is a guard, however, so a tape holds for fewer sizes.
_least, _greatest = _arithmetic(Op.LEAST, min), _arithmetic(Op.GREATEST, max)


def least(x: int, y: int) -> int:
    return _least(x, y) if type(x) is Size or type(y) is Size else x if x < y else y  # type: ignore[comparison-overlap]


def greatest(x: int, y: int) -> int:
    return _greatest(x, y) if type(x) is Size or type(y) is Size else x if x > y else y  # type: ignore[comparison-overlap]


def size_class(size: int, bits: int) -> int:
    """Rounded up to so many leading bits. It pins only that class, and may be a cache's key."""
    shift = size.bit_length() - bits
    return int(size if shift <= 0 else -(-size >> shift) << shift)


class Table:
    """Addresses that are found when first needed. One tape serves every index whose address has been."""

    def __init__(self, length: int, find: Callable[[int], int]) -> None:
        self._entries, self._find = (ctypes.c_int64 * length)(), find
        self.address = ctypes.addressof(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self._entries):
            raise IndexError(index)
        place = value_of(index := _known(index))
        if not (entry := self._entries[place]):
            entry = self._entries[place] = self._find(place)
        if type(index) is not Size:
            return entry
        index.tape.tables.append(self)
        return index.tape.note(Op.LOOK_UP, index.register, self.address, entry)
