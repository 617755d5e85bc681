"""Which blocks a graph's routines need, such as numgemm's own functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da

from numgemm.api.lazy import any_is_lazy
from numgemm.capture.primitives import Gathered
from numgemm.core.errors import Stale
from numgemm.core.strides import Shape, dense
from numgemm.dask import arrays, contractions, normalise, top_k
from numgemm.dask.fused.steps import (
    Follows,
    Step,
    broadcasting,
    needs_several_blocks,
    refuse,
    require_usual_mode,
)
from numgemm.graph.nodes import Node, Routine
from numgemm.graph.terms import Values
from numgemm.lowering.operands import Operand
from numgemm.lowering.program import Inputs
from numgemm.lowering.results import lower

_NORMS = ("softmax", "layer_norm", "rms_norm")
_LAZY_FORMS: dict[str, Callable[..., Any]] = {
    "matmul": arrays.matmul,
    "top_k": top_k.top_k,
    "einsum": contractions.einsum,
    "tensordot": contractions.tensordot,
    **{name: getattr(normalise, name) for name in _NORMS},
}
_SCANS = {"add": da.cumsum, "mul": da.cumprod}


def rule(node: Node, arguments: Sequence[Step], sizes: Shape) -> tuple[list[Follows], set[int]]:
    """What each argument's axes follow, and the axes of the result that a block must have all of."""
    routine, rank = node.detail, len(sizes)
    request, name = _checked_request(node, arguments), routine.name
    follows, whole = [broadcasting(x.sizes, sizes) for x in arguments], set[int]()
    if name in _NORMS:
        whole = {request.axis % rank}
    elif name == "scan":
        whole = {routine.key[1][0]}
    elif name == "take":  # The indices' axes come first. So do those of a plain source.
        follows = [
            ((None, None) if x.op == "weights" else (*range(rank), None))[: len(x.shape)] for x in arguments
        ]
        whole = {rank - 1} if arguments[0].op == "weights" else whole
    elif _is_written_attention(routine):
        follows[1:3] = [(*own[:-2], None, None) for own in follows[1:3]]
        follows, whole = [(*own[:-1], None)[: len(own)] for own in follows], {rank - 1}
    elif name == "matmul" and min([len(arguments[x.values.place].shape) for x in request[:2]]) > 1:
        (m, n), outer = range(rank - 2, rank), sizes[:-2]
        for factor, last in zip(request[:2], ((m, None), (None, n)), strict=True):
            shape = arguments[factor.values.place].sizes
            follows[factor.values.place] = (*broadcasting(shape[:-2], outer), *last)
    elif name not in ("binary", "sum"):
        kept = max(rank - 3, 0) if name == "attention" else 0
        follows = [tuple([None if i is None or i >= kept else i for i in own]) for own in follows]
        whole = {*range(kept, rank)}
    for x, own in zip(arguments, follows, strict=True):
        whole.update([axis for axis in own if axis is not None and x.op == "weights"])
    return follows, whole


def _is_written_attention(routine: Routine) -> bool:
    """The function has it in NumPy's words. It is not causal, so its queries may be split."""
    return routine.name == "attention" and not isinstance(routine, Gathered)


def _checked_request(node: Node, arguments: Sequence[Step]) -> Any:
    """Lowering the whole of it finds the shapes that do not fit."""
    operands = [Operand(place, x.dtype) for place, x in enumerate(arguments)]
    shapes, strides = [x.sizes for x in arguments], [dense(x.sizes, x.dtype.itemsize) for x in arguments]
    lowering, request = node.detail.ask(operands, shapes, strides, True)
    program = lower(lowering, request, Inputs(tuple(shapes), tuple(strides), (), True))
    if program.results[0].dtype != node.dtype:
        raise Stale  # An integer product's type follows its depth.
    return request


def move(node: Node, step: Step, values: Values) -> Callable[..., Any] | None:
    """None if each block's program can run the routine."""
    routine, which, _ = step.detail
    has_lazy_weights = any_is_lazy([x.detail[0].value for x in step.arguments if x.op == "weights"])
    is_local = not needs_several_blocks(step.arguments, step.follows)
    if routine.name in _LAZY_FORMS and (has_lazy_weights or not is_local):
        return functools.partial(_as_outside, routine, which, [values[x] for x in routine.numbers])
    if is_local or _is_written_attention(routine):
        return None
    if routine.name == "scan" and (scan := _SCANS.get(routine.key[1][1].combine)):
        require_usual_mode(node, "running sum or product")
        return functools.partial(scan, axis=routine.key[1][0], dtype=step.dtype)
    refuse(node, f"its {routine.name} needs all of an axis that has several chunks", "rechunk that to -1")


def _as_outside(routine: Gathered, which: int, numbers: list[Any], *operands: Any) -> da.Array:
    results = _LAZY_FORMS[routine.name](*routine.arguments(operands, numbers))
    return results[which] if type(results) is tuple else results
