"""What a step of transformers' `generate` needs besides: numgemm's attention, and a static cache's update."""

from __future__ import annotations

from typing import Any

import numpy as np

from numgemm.api.functions import attention
from numgemm.capture.dispatch import axis_of, call
from numgemm.capture.recorder import Unsupported
from numgemm.torch.backend.rules.gathers import index_select
from numgemm.torch.backend.rules.table import Wanted, rule
from numgemm.torch.backend.values import resolved


@rule("numgemm::attention")
def own_attention(
    wanted: Wanted, q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any, softcap: Any, sinks: Any
) -> Any:
    y = call("empty", wanted.shape, wanted.dtype)
    attention(
        q, k, v, mask=mask, causal=causal, scale=scale, softcap=softcap, sinks=sinks, out=y.swapaxes(1, 2)
    )
    return y


@rule("index_copy.default")
def index_copy(wanted: Wanted, x: Any, dim: int, index: Any, source: Any) -> Any:
    """Each place takes its old value or the new one. The look-up of the place checks the index."""
    if index._shape != (1,):
        raise Unsupported("it copies to several places")
    axis = axis_of(dim, x.ndim)
    places = call("arange", x.shape[axis])
    place = resolved(index_select(wanted._replace(shape=(1,)), places, 0, index))
    return np.where((places == place)[(..., *[None] * (x.ndim - 1 - axis))], source, x)
