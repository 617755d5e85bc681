"""What a packed or quantised matrix can do in a trace, beside being a factor."""

from __future__ import annotations

from typing import Any

from numgemm.capture.dispatch import as_array
from numgemm.capture.leaves import Format, Weights
from numgemm.capture.recorder import current
from numgemm.capture.symbols import Array, Number, holding, term_of
from numgemm.containers.packed import refuse_stack
from numgemm.core.dtypes import FLOAT32, FLOAT64
from numgemm.graph.nodes import Node
from numgemm.graph.terms import hint
from numgemm.graph.views import Sizes
from numgemm.lowering import gathers, groups, operands
from numgemm.lowering.fused.routines import Lowered
from numgemm.lowering.operands import Argument, Operand
from numgemm.lowering.program import Program


def _terms(arrays: tuple[Operand, ...], forms: str) -> tuple[Argument | None, ...]:
    """`forms` has a letter for each term: an array, a number, or none."""
    found, numbers = iter(arrays), iter(range(len(forms)))
    return tuple(
        [
            next(found) if x == "a" else operands.Number(next(numbers), FLOAT64, None) if x == "n" else None
            for x in forms
        ]
    )


def _take(program: Program, values: Operand, indices: Operand, *rest: Any) -> None:
    *arrays, forms, found = rest
    program.results.append(rows := program.new((*program.shape(indices), program.shape(values)[0]), FLOAT32))
    gathers.take_columns(
        program, rows, values, found.layout, _terms(tuple(arrays), forms), found.group_size, indices
    )


def _dequantize(program: Program, values: Operand, *rest: Any) -> None:
    *arrays, forms, found = rest
    program.results.append(result := program.new(program.shape(values), FLOAT32))
    groups.dequantize(program, result, values, _terms(tuple(arrays), forms), found.group_size)


def _with_terms(weights: Weights, name: str, lowering: Any, shape: Sizes, *others: Node) -> Array:
    values, _, *terms = weights._parts
    found: Format = weights._leaf.format
    forms = "".join(["-" if x is None else "n" if type(x) is Number else "a" for x in terms])
    routine = Lowered(name, lowering, forms, found, numbers=[term_of(x) for x in terms if type(x) is Number])
    arrays = [x._node for x in terms if isinstance(x, Array)]
    return holding(current().call(routine, FLOAT32, shape, values._node, *others, *arrays), FLOAT32)


def take(weights: Weights, indices: Any) -> Array:
    refuse_stack("this", tuple(map(hint, weights._parts[0]._shape)))
    if (places := as_array(indices))._dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {places._dtype}")
    return _with_terms(weights, "take", _take, (*places._shape, weights._parts[0]._shape[0]), places._node)


def dequantize(weights: Weights) -> Array:
    return _with_terms(weights, "dequantize", _dequantize, weights._parts[0]._shape)
