"""The full path of `binary`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from numgemm.calls import chain
from numgemm.calls.call import Call
from numgemm.calls.post_ops import check_binary_op
from numgemm.containers.blocked import in_layout
from numgemm.core.cache import memoized
from numgemm.core.dtypes import BOOL, INT32, INT64, DType
from numgemm.core.formula import COMPARISONS
from numgemm.core.strides import Shape, broadcast
from numgemm.lowering import elementwise, stages
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Argument, BoundFormula, Operand, Recipe
from numgemm.lowering.program import Program
from numgemm.lowering.results import destination
from numgemm.lowering.stages import Stage
from numgemm.ops import comparisons
from numgemm.ops.elementwise import ElementwiseCall, binary_types, check_python_integers, read_scaled


class _Request(NamedTuple):
    op: str
    operands: tuple[Argument, Argument]
    scales: tuple[Argument | None, Argument | None]
    stages: tuple[Stage, ...]
    out: Operand | None
    dtype: DType | None
    layout: Layout | None

    @property
    def is_plain_comparison(self) -> bool:
        return self.op in COMPARISONS and self.scales == (None, None) and not self.stages


def gather(
    out: Any, op: str, x: Any, y: Any, x_scale: Any, y_scale: Any, post_ops: Any, out_dtype: Any, device: Any
) -> Call:
    check_binary_op(op)
    call = ElementwiseCall((x, y), out, out_dtype, device)
    operands = call.operand("x", x), call.operand("y", y)
    scales = call.scale("x_scale", x_scale), call.scale("y_scale", y_scale)
    chained = chain.gather(call, post_ops, call.operand)
    if call.leader is not None:
        call.wrap_as_leader(result_shape(*map(call.shape, operands)))
    request = _Request(op, operands, scales, chained, call.out, call.dtype, call.layout)
    if request.is_plain_comparison:
        op, operands = comparisons.settle_scalars(call, op, *operands)
        request = request._replace(op=op, operands=operands)
    else:
        check_python_integers(call, {"x": operands[0], "y": operands[1]}, op)
    return call.ask(_lower, request)


def result_shape(x: Shape, y: Shape) -> Shape:
    shape = broadcast(x, y)
    if shape is None:
        raise ValueError(f"x of shape {x} and y of shape {y} do not broadcast together")
    return shape


def _lower(program: Program, request: _Request) -> None:
    x, y = request.operands
    shape, out = result_shape(program.shape(x), program.shape(y)), request.out
    stages.check_shapes(program, request.stages, shape)
    fused, dtype = _formula(request, program.inputs.has_float64)
    result = destination(program, out, shape, dtype, request.layout if out is None else out.layout)
    operands = tuple([in_layout(program, x, request.layout) for x in fused.operands])
    elementwise.store(program, result, BoundFormula(fused.formula, operands, fused.packer))


@memoized
def _formula(request: _Request, has_float64: bool) -> tuple[BoundFormula, DType]:
    op, operands, scales, chained, _, wanted, _ = request
    recipe = Recipe()
    if request.is_plain_comparison:
        z, default = comparisons.compare(recipe, op, operands), BOOL
    else:
        working, default = binary_types(
            op, operands, scales != (None, None), bool(chained), wanted, has_float64
        )
        is_narrowed = working == INT64 and (default if wanted is None else wanted) == INT32
        if op == "mul" and is_narrowed and all([np.can_cast(x.dtype, INT32) for x in operands]):
            op, working = "saturating_mul", INT32
        x, y = (read_scaled(recipe, *pair, working) for pair in zip(operands, scales, strict=True))
        z = stages.combine(recipe, op, x, y)
        z = stages.apply(recipe, recipe.cast(z, working), chained) if chained else z
    dtype = default if wanted is None else wanted
    return recipe.fused(z, dtype), dtype
