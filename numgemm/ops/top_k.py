"""The full path of `top_k`: matmul's arguments, and how many of each row to keep."""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.calls.call import Call
from numgemm.calls.post_ops import Accumulate
from numgemm.core.arrays import Label
from numgemm.core.strides import as_index
from numgemm.lowering import selection
from numgemm.ops import matmul


def gather(
    out: None,
    a: Any,
    b: Any,
    bias: Any,
    a_scale: Any,
    b_scale: Any,
    a_zero_point: Any,
    b_zero_point: Any,
    post_ops: Any,
    out_dtype: Any,
    device: Any,
    a_quantize: Any,
    k: Label | None,
    largest: Label | None,
) -> Call:
    kept, direction = as_index("k", k and k[0], least=1), largest and largest[0]
    if not isinstance(direction, bool | np.bool_):
        raise TypeError(f"largest must be True or False, not {direction!r}")
    for place, op in enumerate(post_ops if isinstance(post_ops, list | tuple) else ()):
        if isinstance(op, Accumulate):
            raise ValueError(f"post_ops[{place}] is Accumulate, but top_k has no out to add to: use Binary")
    terms = matmul.Terms(bias, a_scale, b_scale, None, a_zero_point, b_zero_point)
    call = matmul.gather(out, a, b, *terms, post_ops, out_dtype, device, a_quantize)
    call.wrap = _pair
    return call.ask(selection.lower, selection.Request(call.request, kept, bool(direction)))


def _pair(values: Any, indices: Any) -> tuple[Any, Any]:
    return values, indices
