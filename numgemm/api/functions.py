"""`matmul`, `binary` and `sum`: the doors to the shared path."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from numgemm.api.repeat_keys import listed
from numgemm.api.repeats import Shortcuts
from numgemm.calls import chain
from numgemm.core import cache
from numgemm.ops import binary as pairwise
from numgemm.ops import matmul as gathering
from numgemm.ops import sum as summing
from numgemm.ops.matmul import Terms

_products, _binaries, _sums = Shortcuts(), Shortcuts(), Shortcuts()
cache.forgetters += [_products.forget, _binaries.forget, _sums.forget]


def _lazy(*operands: Any) -> Any:
    """The module for Dask operands, if there is one among these."""
    dask_array = getattr(sys.modules.get("dask.array"), "Array", None)
    if dask_array is not None and any(isinstance(x, dask_array) for x in operands):
        return importlib.import_module("numgemm.api.dask_arrays")
    return None


def matmul(
    a: Any,
    b: Any,
    /,
    *,
    bias: Any = None,
    a_scale: Any = None,
    b_scale: Any = None,
    out_scale: Any = None,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    out_zero_point: Any = None,
    post_ops: Sequence[Any] = (),
    out_dtype: Any = None,
    out: Any = None,
    device: Any = None,
) -> Any:
    """The matrix product, with `np.matmul`'s shapes, for every real dtype.

    1. `acc = sum over k of (a - a_zero_point) * (b - b_zero_point)`
    2. `x = acc * a_scale * b_scale + bias`
    3. each of `post_ops`, in order
    4. `x = x / out_scale + out_zero_point`
    5. store; to an integer type, round half to even, saturate, and store NaN as 0

    Either operand may be a `Quantized`, and `b` a `PackedMatrix`. Products of 8-bit integers are
    exact. The result is in `a`'s library and on its device, wherever `device` has the work run.
    """
    if (
        type(a) is ndarray
        and bias is a_scale is b_scale is out_scale is a_zero_point is b_zero_point is out_zero_point is None
        and out_dtype is device is None
        and type(post_ops) is tuple
        and not post_ops
        and (result := _products.repeat_plain(out, a, b)) is not None
    ):
        return result
    arguments = (
        out, a, b, bias, a_scale, b_scale, out_scale, a_zero_point, b_zero_point, out_zero_point,
        out_dtype, device, *listed(post_ops),
    )  # fmt: skip
    if (result := _products.repeat(arguments)) is not None:
        return result
    terms = Terms(bias, a_scale, b_scale, out_scale, a_zero_point, b_zero_point, out_zero_point)
    if lazy := _lazy(a, b, *terms):
        return lazy.matmul(
            a, b, **terms._asdict(), post_ops=post_ops, out_dtype=out_dtype, out=out, device=device
        )
    call, request = gathering.gather(a, b, terms, chain.normalise(post_ops), out, device, out_dtype)
    result = call.finish(request, out_dtype, out)
    _products.learn(arguments, call)
    return result


def binary(
    op: str,
    x: Any,
    y: Any,
    /,
    *,
    x_scale: Any = None,
    y_scale: Any = None,
    post_ops: Sequence[Any] = (),
    out_dtype: Any = None,
    out: Any = None,
    device: Any = None,
) -> Any:
    """`post_ops(op(x_scale * x, y_scale * y))`, broadcast as in NumPy and stored as in `matmul`.

    `op` is one of add, sub, mul, div, min, max, ge, gt, le, lt, eq and ne.
    """
    arguments = (out, op, x, y, x_scale, y_scale, out_dtype, device, *listed(post_ops))
    if (result := _binaries.repeat(arguments)) is not None:
        return result
    if lazy := _lazy(x, y):
        return lazy.binary(
            op,
            x,
            y,
            x_scale=x_scale,
            y_scale=y_scale,
            post_ops=post_ops,
            out_dtype=out_dtype,
            out=out,
            device=device,
        )
    call, result = pairwise.run(op, x, y, x_scale, y_scale, post_ops, out_dtype, out, device)
    _binaries.learn(arguments, call)
    return result


def sum(
    arrays: Sequence[Any],
    /,
    scales: Any = None,
    *,
    out_dtype: Any = None,
    out: Any = None,
    device: Any = None,
) -> Any:
    """`scales[0] * arrays[0] + scales[1] * arrays[1] + ...`, added in order and converted once."""
    terms, factors = listed(arrays), () if scales is None else listed(scales)
    arguments = (out, out_dtype, device, scales is None, len(terms), *terms, *factors)
    if (result := _sums.repeat(arguments)) is not None:
        return result
    if isinstance(arrays, list | tuple) and (lazy := _lazy(*arrays)):
        return lazy.sum(arrays, scales, out_dtype=out_dtype, out=out, device=device)
    call, result = summing.run(arrays, scales, out_dtype, out, device)
    _sums.learn(arguments, call)
    return result
