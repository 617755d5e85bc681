"""The full path of `top_k`: matmul's arguments, and how many of each row to keep."""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.calls.call import Call
from numgemm.calls.post_ops import Accumulate
from numgemm.core.strides import as_index
from numgemm.lowering import selection
from numgemm.ops import matmul


def split(*arguments: Any) -> tuple[tuple[Any, ...], int, bool]:
    """The arguments of matmul's `gather`; and `k` and `largest`, which follow them by value."""
    *of_matmul, post_ops, out_dtype, device, a_quantize, k, largest = arguments
    kept, direction = as_index("k", k and k[0], least=1), largest and largest[0]
    if not isinstance(direction, bool | np.bool_):
        raise TypeError(f"largest must be True or False, not {direction!r}")
    for place, op in enumerate(post_ops if isinstance(post_ops, list | tuple) else ()):
        if isinstance(op, Accumulate):
            raise ValueError(f"post_ops[{place}] is Accumulate, but top_k has no out to add to: use Binary")
    return (*of_matmul, post_ops, out_dtype, device, a_quantize), kept, bool(direction)


def gather(*arguments: Any) -> Call:
    of_matmul, kept, largest = split(*arguments)
    call = matmul.gather(*of_matmul)
    call.wrap = _pair
    return call.ask(selection.lower, selection.Request(call.request, kept, largest))


def _pair(values: Any, indices: Any) -> tuple[Any, Any]:
    return values, indices
