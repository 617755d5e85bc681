"""What Dask's workers run on each block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numgemm.api.repeats import Repeats
from numgemm.calls import chain
from numgemm.calls.call import Call
from numgemm.calls.chain import MAX_POST_OPS, CheckedPostOp
from numgemm.core.dtypes import DType, working_float
from numgemm.cpu.runtime import thread_count
from numgemm.cpu.sites import NUMPY
from numgemm.ops import binary, matmul
from numgemm.ops import sum as sum_op
from numgemm.ops.matmul import Terms

_matmul, _binary, _sum = (Repeats(op.gather).run for op in (matmul, binary, sum_op))


def _with_operands(post_ops: Sequence[CheckedPostOp], operands: Sequence[Any]) -> list[CheckedPostOp]:
    def with_operand(op: CheckedPostOp, operand: Any) -> CheckedPostOp:
        return chain.map_operand(op, lambda _: operand)

    return list(map(with_operand, post_ops, operands))


def on_one_thread(function: Callable[..., Any], *blocks: Any) -> Any:
    """Dask gives each core a task already."""
    with thread_count.one_thread():
        return function(*blocks)


def unstacked(function: Callable[..., Any], scalars: list[Any], places: list[list[int]], *stacks: Any) -> Any:
    blocks = {place: x for pair in zip(places, stacks, strict=True) for place, x in zip(*pair, strict=True)}
    return function(*(blocks.get(place, x) for place, x in enumerate(scalars)))


def boxed(b: Any) -> Any:
    box = np.empty((), object)
    box[()] = b
    return box


def with_arguments(
    function: Callable[..., Any], others: int, options: tuple[Any, ...], a: Any, b: Any, *rest: Any
) -> Any:
    """The rest are so many other blocks, and then those of matmul's terms and of the post-ops' operands."""
    end = others + len(Terms._fields)
    b = b[()] if isinstance(b, np.ndarray) else b  # out of its box, if it has one
    post_ops = _with_operands(options[0], rest[end:])
    return function((None, a, b, *rest[others:end], post_ops, *options[1:]), *rest[:others])


def product(arguments: tuple[Any, ...]) -> Any:
    return _matmul(*arguments)[None]


def add(blocks: Any, **_: Any) -> Any:
    return functools.reduce(np.add, map(add, blocks)) if isinstance(blocks, list) else blocks


def exact_epilogue(dtype: DType, device: Any, total: Any, *terms: Any) -> Any:
    """As a column times 1, since only a product's terms never wrap."""
    bias, shift = (np.broadcast_to(x, total.shape).reshape(-1, 1) if np.shape(x) else x for x in terms)
    column, one = total.reshape(-1, 1), np.ones((1, 1), total.dtype)
    return _matmul(None, column, one, *Terms(bias, out_zero_point=shift), (), dtype, device).reshape(
        total.shape
    )


def float_epilogue(
    steps: list[CheckedPostOp], usual: DType, dtype: DType, device: Any, total: Any, *operands: Any
) -> Any:
    if not steps:
        return _sum(None, [total], None, dtype, device)
    working = working_float(usual, dtype, Call(NUMPY, device).site.has_float64)
    x, steps = total.astype(working, copy=False), _with_operands(steps, operands)
    if len(steps) > MAX_POST_OPS:
        x, steps = (
            _binary(None, "mul", x, 1, None, None, steps[:MAX_POST_OPS], None, device),
            steps[MAX_POST_OPS:],
        )
    return _binary(None, "mul", x, 1, None, None, steps, dtype, device)


def pairs(op: str, post_ops: list[CheckedPostOp], *blocks: Any, out_dtype: Any, device: Any = None) -> Any:
    """The blocks are x, y, their scales and the post-ops' operands."""
    return _binary(None, op, *blocks[:4], _with_operands(post_ops, blocks[4:]), out_dtype, device)


def total(count: int, scaled: bool, *blocks: Any, out_dtype: Any, device: Any = None) -> Any:
    return _sum(None, blocks[:count], blocks[count:] if scaled else None, out_dtype, device)
