"""The full path of `binary`."""

from __future__ import annotations

from typing import Any, NamedTuple

from numgemm.calls import chain
from numgemm.calls.call import Call, describe_result
from numgemm.calls.chain import Stage
from numgemm.calls.post_ops import COMPARISONS, check_binary_op
from numgemm.core.cache import memoized
from numgemm.core.dtypes import BOOL, DType
from numgemm.core.site import Site
from numgemm.core.strides import broadcast
from numgemm.lowering import elementwise as engine
from numgemm.lowering.layout import Layout
from numgemm.lowering.operands import Argument, Operand, Prepared, Recipe
from numgemm.ops import comparisons as comparing
from numgemm.ops.elementwise import ElementwiseCall, binary_types, check_python_integers, read_scaled


class _Binary(NamedTuple):
    op: str
    operands: tuple[Argument, Argument]
    scales: tuple[Argument | None, Argument | None]
    stages: tuple[Stage, ...]
    layout: Layout | None

    @property
    def is_plain_comparison(self) -> bool:
        return self.op in COMPARISONS and self.scales == (None, None) and not self.stages


def run(
    op: str, x: Any, y: Any, x_scale: Any, y_scale: Any, post_ops: Any, out_dtype: Any, out: Any, device: Any
) -> tuple[Call, Any]:
    check_binary_op(op)
    call = ElementwiseCall((x, y), out, device)
    operands = call.operand("x", x), call.operand("y", y)
    scales = call.scale("x_scale", x_scale), call.scale("y_scale", y_scale)
    stages = chain.gather(call, chain.normalise(post_ops), out, call.operand)
    if call.leader is not None:
        call.shape = _binary_shape(operands)
        if len(call.shape) != len(call.leader.shape):
            raise ValueError(f"a result of shape {call.shape} cannot have the layout {call.leader.layout}")
    request = _Binary(op, operands, scales, stages, call.layout)
    if request.is_plain_comparison:
        op, operands = comparing.settle_scalars(call, op, *operands)
        request = request._replace(op=op, operands=operands)
    else:
        check_python_integers(call, {"x": operands[0], "y": operands[1]}, op)
    return call, call.finish(_prepare_binary, request, out_dtype)


def _binary_shape(operands: tuple[Argument, Argument]) -> tuple[int, ...]:
    x, y = (operand.shape for operand in operands)
    shape = broadcast(x, y)
    if shape is None:
        raise ValueError(f"x of shape {x} and y of shape {y} do not broadcast together")
    return shape


@memoized
def _prepare_binary(site: Site, request: _Binary, out: Operand | None, dtype: DType | None) -> Prepared:
    op, operands, scales, stages, layout = request
    recipe = Recipe()
    if request.is_plain_comparison:
        result = describe_result(_binary_shape(operands), BOOL, out, dtype, layout)
        return engine.prepare(site, result, recipe, comparing.compare(recipe, op, operands))
    wanted = dtype if out is None else out.dtype
    working, default = binary_types(
        op, operands, scales != (None, None), bool(stages), wanted, site.has_float64
    )
    result = describe_result(_binary_shape(operands), default, out, dtype, layout)
    x, y = (read_scaled(recipe, *pair, working) for pair in zip(operands, scales, strict=True))
    z = chain.combine(recipe, op, x, y)
    z = chain.apply(recipe, recipe.cast(z, working), stages, result.shape) if stages else z
    return engine.prepare(site, result, recipe, z)
