"""The kernels that `scaled_dot_product_attention` chooses among."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from numgemm.capture.dispatch import call, sizes_of
from numgemm.capture.recorder import Unsupported, current
from numgemm.capture.symbols import holding, term_of
from numgemm.core.dtypes import BOOL, FLOAT64
from numgemm.graph.nodes import Node
from numgemm.lowering.fused.routines import Lowered
from numgemm.lowering.operands import Number
from numgemm.lowering.program import Program
from numgemm.ops import attention
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import Reshape, resolved


def _lower(program: Program, *given: Any) -> None:
    """Each position's heads lie side by side in the result, as the next layer reads them."""
    *inputs, is_causal, has_cap, has_sinks, dtype = given
    (count, heads, m, _), e = program.shape(inputs[0]), program.shape(inputs[2])[-1]
    program.results.append(result := program.new((count, m, heads, e), dtype))
    item, row, head, element = program.strides[result.place]
    out = program.view(result, (count, heads, m, e), (item, head, row, element))
    scale, cap = (Number(place, FLOAT64, float) for place in range(2))
    sinks = inputs.pop() if has_sinks else None
    request = attention.Request(
        tuple(inputs), is_causal, scale, out, dtype, (), cap if has_cap else None, sinks
    )
    attention.lower(program, request)


def _shared_heads(x: Any) -> Any:
    """Keys or values before each head was repeated for its group of queries."""
    if type(x) is Reshape and (source := x.source).ndim == 5 and len(x.shape) == 4:
        is_repeated = all(axis != 2 for index in source._access for axis, _ in index.steps)
        if is_repeated and (source.shape[0], *source.shape[3:]) == (x.shape[0], *x.shape[2:]):
            return source[:, :, 0]
    return resolved(x)


def _uncast(x: Node) -> Node:
    return _uncast(x.arguments[0].base) if x.op == "cast" and not x.shape else x


def _as_given(mask: Any) -> Node:
    """PyTorch turns a mask of booleans into 0 and -inf, which take longer to read, and hide no block."""
    node = mask._node
    if node.base.op == "select" and node.base.arguments[0].shape == node.base.shape:
        flags, *sides = node.base.arguments
        if [(x.op, x.detail) for x in map(_uncast, sides)] == [("constant", 0), ("number", -math.inf)]:
            return current().view(flags, node.shape, node.detail) if node.op == "view" else flags
    return mask._stored


@rule("numgemm::attention", takes_reshapes=True, attends=True)
def own_attention(
    wanted: Wanted, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any, softcap: Any, sinks: Any
) -> Any:
    q, keys, values = resolved(q), _shared_heads(k), _shared_heads(v)
    if keys.shape[1] != values.shape[1]:
        keys, values = resolved(k), resolved(v)
    if not q.ndim == keys.ndim == values.ndim == 4 or not q.shape[0] == keys.shape[0] == values.shape[0]:
        raise Unsupported("its operands broadcast")
    count, heads, m, d = q.shape
    numbers = [d**-0.5 if scale is None else scale, *([] if softcap is None else [softcap])]
    options = is_causal, softcap is not None, sinks is not None, wanted.dtype
    operands = [x._stored for x in (q, keys, values)]
    operands += [] if mask is None else [_as_given(resolved(mask))]
    operands += [] if sinks is None else [resolved(sinks)._stored]
    routine = Lowered("attention", _lower, *options, numbers=[*map(term_of, numbers)])
    shape = sizes_of((count, m, heads, values.shape[3]))
    return holding(current().call(routine, wanted.dtype, shape, *operands), wanted.dtype)


def attend(
    wanted: Wanted, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, dropout: float, scale: Any
) -> Any:
    """As `scaled_dot_product_attention`, whose causal mask starts from the first key, and not the last."""
    if dropout:
        raise Unsupported("it has dropout")
    if is_causal and (m := q.shape[-2]) != (n := k.shape[-2]):
        seen, is_causal = call("tri", m, n, dtype=BOOL), False
        mask = seen if mask is None else np.where(seen, resolved(mask), -math.inf)
    return (own_attention(wanted, q, k, v, mask, is_causal, scale, None, None).swapaxes(1, 2),)


@rule("_scaled_dot_product_flash_attention_for_cpu", takes_reshapes=True, attends=True)
def on_cpu(
    wanted: Wanted, q: Any, k: Any, v: Any, dropout: float, is_causal: bool, *, attn_mask: Any, scale: Any
) -> Any:
    return attend(wanted, q, k, v, attn_mask, is_causal, dropout, scale)


@rule("_scaled_dot_product_flash_attention.default", takes_reshapes=True, attends=True)
def flash(
    wanted: Wanted, q: Any, k: Any, v: Any, dropout: float, is_causal: bool, *_: Any, scale: Any
) -> Any:
    if is_causal and q.shape[2] != k.shape[2]:
        raise Unsupported("it is causal, with other counts of queries and keys")
    return attend(wanted, q, k, v, None, is_causal, dropout, scale)


@rule(
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    takes_reshapes=True,
    attends=True,
)
def with_bias(wanted: Wanted, q: Any, k: Any, v: Any, bias: Any, *options: Any, scale: Any) -> Any:
    _, dropout, is_causal = options[:3]
    return attend(wanted, q, k, v, bias, is_causal, dropout, scale)
