"""Work that a graph holds whole. Each is lowered as a program of its own, which then joins the graph's."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from numgemm.core.dtypes import DType
from numgemm.core.errors import Stale
from numgemm.core.sizes import Size
from numgemm.core.strides import Shape, Strides
from numgemm.graph import nodes
from numgemm.lowering import product
from numgemm.lowering.operands import Number, NumberPacker, Operand
from numgemm.lowering.product_request import Factor, Request, Sequel
from numgemm.lowering.program import Inputs, Overlap, Program, Work
from numgemm.lowering.results import Lowering, lower


class Routine(nodes.Routine):
    key: Hashable  # Routines with equal keys ask for the same work, whatever their numbers.

    def ask(
        self, operands: Sequence[Operand], shapes: list[Shape], strides: list[Strides], has_float64: bool
    ) -> tuple[Lowering, Any]:
        """The operands have the first places, and the routine's numbers do too. It may describe them anew."""
        raise NotImplementedError


class Lowered(Routine):
    """`function(program, *operands, *options)` adds the work, and its results."""

    def __init__(self, name: str, function: Any, *options: Hashable, numbers: Sequence[Any] = ()) -> None:
        self.name, self.key, self.numbers = name, (function, options), numbers

    def ask(self, operands: Sequence[Operand], *_: Any) -> tuple[Lowering, Any]:
        function, options = self.key  # type: ignore[misc]
        return lambda program, _: function(program, *operands, *options), None  # type: ignore[has-type]


class MatrixProduct(Routine):
    name, takes_epilogue, is_matrix_product = "matmul", True, True

    def __init__(self, dtype: DType, is_symmetric: bool = False) -> None:
        self.key = self._dtype, self._is_symmetric = dtype, is_symmetric

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatrixProduct) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    def ask(self, operands: Sequence[Operand], *_: Any) -> tuple[Lowering, Any]:
        a, b = map(Factor, operands)
        return product.lower, Request(a, b, dtype=self._dtype, symmetric=self._is_symmetric)


def _hashable(sizes: Sequence[Sequence[Any]]) -> Hashable:
    """A tape's sizes have no hash, but equal arithmetic on them gives one object."""
    return tuple([tuple([(x.register,) if type(x) is Size else x for x in own]) for own in sizes])


class Splicer:
    """The layers of a model ask for the same work, which is lowered once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._lowered: dict[Any, Program] = {}

    def add(
        self,
        routine: Routine,
        arrays: Sequence[Operand],
        numbers: Sequence[Number],
        results: Sequence[Operand | None] = (),
        overlaps: Sequence[tuple[int, bool]] = (),
        sequel: Sequel | None = None,
    ) -> None:
        """With a `sequel`, the last of the arrays is the target, after those that the sequel reads.

        Each overlap is the place of an array that may meet the first, and whether both start together.
        """
        program = self._program
        shapes, strides = ([own[x.place] for x in arrays] for own in (program.shapes, program.strides))
        operands = [Operand(place, x.dtype) for place, x in enumerate(arrays)]
        key = (
            type(routine),
            routine.key,
            tuple(operands),
            _hashable(shapes + strides),
            tuple(overlaps),
            sequel,
        )
        if (own := self._lowered.get(key)) is None:
            meeting = tuple([Overlap(operands[place], operands[0], together) for place, together in overlaps])
            given, has_float64 = (
                operands[: -1 - len(sequel.arrays)] if sequel else operands,
                program.inputs.has_float64,
            )
            lowering, request = routine.ask(given, shapes, strides, has_float64)
            inputs = Inputs(tuple(shapes), tuple(strides), meeting, has_float64)
            if sequel:
                request = request._replace(out=operands[-1], sequel=sequel if sequel.formula[1:] else None)
            own = self._lowered[key] = lower(lowering, request, inputs)
        self._splice(own, arrays, numbers, results)

    def _splice(
        self,
        own: Program,
        arrays: Sequence[Operand],
        numbers: Sequence[Number],
        results: Sequence[Operand | None],
    ) -> None:
        program, homes = self._program, dict(enumerate(arrays))
        for x, target in zip(own.results, results, strict=False):
            if target and x.dtype != target.dtype:  # An integer product's type follows its depth.
                raise Stale
            homes.update({x.place: target} if target else {})
        for place, (shape, dtype) in own.new_arrays.items():
            if place not in homes:
                homes[place] = program.new((math.prod(shape),), dtype)

        def moved(x: Operand) -> Operand:
            if x.place not in own.views:
                return homes[x.place]
            base, offset = own.views[x.place]
            return program.view(homes[base], (), (), offset)

        for problem, operands, packer in own.work:
            if packer.constant is None:
                packer = NumberPacker([(_renumbered(x, numbers), dtype) for x, dtype in packer.pairs])
            program.work.append(Work(problem, [*map(moved, operands)], packer))


def _renumbered(x: Number, numbers: Sequence[Number]) -> Number:
    return x if x.fixed is not None else numbers[x.place]._replace(convert=x.convert)
