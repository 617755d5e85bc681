"""What a user's NumPy function did, as plain data, and the shapes and scalars that follow for one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numgemm.core.dtypes import FLOAT64, DType
from numgemm.core.formula import SUM, Formula
from numgemm.core.strides import MAX_DIMENSIONS, Shape, broadcast
from numgemm.core.sweeps import Sweeps
from numgemm.lowering.operands import Argument, Number, NumberPacker, fixed_number


class Result(NamedTuple):
    term: int
    dtype: DType  # NumPy's. The term has float32 in place of a narrower float
    is_reduced: bool  # it lacks the rows' axis


class Trace(NamedTuple):
    """The steps of a formula whose `load` names an argument, and some that no kernel sees.

    `drop` takes away a last axis of size 1, and `into` is its first argument, stored in its second.
    Python's scalars are worked out on the host, by Python's rules: `python_argument`, `python_constant`
    (`detail` ends in the value), `python_length` (of its argument's last axis) and `python` (`detail` is a
    function). A `number` hands one to the kernel.
    """

    steps: Formula
    results: tuple[Result, ...]

    def live(self) -> list[int]:
        return Sweeps(self.steps).needed(result.term for result in self.results)


def shapes_of(trace: Trace, arguments: Sequence[Shape]) -> dict[int, Shape]:
    """Of each live term. It raises where NumPy would."""
    shapes: dict[int, Shape] = {}
    for term in trace.live():
        op, _, operands, detail = trace.steps[term]
        given = [shapes[x] for x in operands]
        if op == "load":
            assert isinstance(detail, int)
            if len(shape := arguments[detail]) > MAX_DIMENSIONS:
                raise ValueError(f"an argument has the shape {shape}: at most {MAX_DIMENSIONS} dimensions")
        elif op == "reduce":
            if not given[0][-1] and detail != SUM:
                raise ValueError(f"the rows of shape {given[0]} are empty, so they have no max or min")
            shape = (*given[0][:-1], 1)
        elif op == "drop":
            shape = given[0][:-1]
        elif op == "into" and given[0] != given[1]:
            raise ValueError(f"an in-place operator cannot store the shape {given[0]} in {given[1]}")
        elif op == "python_length":
            shape = ()
        elif (common := common_shape(given)) is None:
            listed = " and ".join(str(x) for x in given if x)
            raise ValueError(f"operands of shapes {listed} do not broadcast together")
        else:
            shape = common
        shapes[term] = shape
    return shapes


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    common: Shape | None = ()
    for shape in shapes:
        common = None if common is None else broadcast(common, shape)
    return common


class Scalars:
    """The Python scalars of a program. `numbers` has them by term. Constants are worked out once."""

    def __init__(self, trace: Trace, shapes: dict[int, Shape], arguments: Sequence[Argument | None]) -> None:
        self._work: list[tuple[Callable[..., Any], list[int]]] = []
        self._fixed: list[Any] = []  # they follow the call's numbers and the results of the work
        count = sum(isinstance(x, Number) for x in arguments)
        measured = [term for term in shapes if trace.steps[term].op == "python_length"]
        self.lengths = [shapes[trace.steps[term].arguments[0]][-1] for term in measured]
        self.numbers = {term: Number(place, FLOAT64, None) for place, term in enumerate(measured, count)}
        count += len(measured)
        for term in shapes:
            op, _, operands, detail = step = trace.steps[term]
            if op == "python_argument":
                self.numbers[term] = arguments[detail]  # type: ignore[call-overload]
            elif op == "python_constant":
                self.numbers[term] = fixed_number(detail[-1])  # type: ignore[index]
            elif op == "python":
                assert callable(step.detail)
                given = [self.numbers[x] for x in operands]
                if all(x.fixed is not None for x in given):
                    self.numbers[term] = fixed_number(step.detail(*[x.fixed for x in given]))
                else:
                    self.numbers[term] = Number(count + len(self._work), FLOAT64, None)
                    self._work.append((step.detail, [*map(self._place, given)]))

    def _place(self, number: Number) -> int:
        if number.fixed is None:
            return number.place
        self._fixed.insert(0, number.fixed)
        return -len(self._fixed)

    def extend(self, numbers: list[Any]) -> list[Any]:
        """A call's numbers and the `lengths`, and then all that is computed from them."""
        values = numbers + [None] * len(self._work) + self._fixed
        for place, (function, operands) in enumerate(self._work, len(numbers)):
            values[place] = function(*[values[i] for i in operands])
        return values

    def packer(self, numbers: Sequence[tuple[Number, DType]]) -> NumberPacker:
        return _ComputingPacker(numbers, self.extend) if self._work else NumberPacker(numbers)


class _ComputingPacker(NumberPacker):
    """Each launch works out every scalar, so that a bad one raises before anything is written."""

    def __init__(self, numbers: Sequence[tuple[Number, DType]], extend: Callable[..., list[Any]]) -> None:
        self._extend: Callable[..., list[Any]] = list
        super().__init__(numbers)
        self._extend, self.constant = extend, None

    def __call__(self, numbers: list[Any]) -> bytes:
        return NumberPacker.__call__(self, self._extend(numbers))
