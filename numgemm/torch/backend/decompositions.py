"""The operators that PyTorch writes in terms of those in the table."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._decomp import get_decompositions

# None of them is random, since a decomposition would draw other numbers.
_NAMES = """addcdiv addcmul baddbmm celu channel_shuffle cudnn_batch_norm deg2rad diagonal_copy dot
    expand_copy eye frac glu hardshrink heaviside im2col isneginf isposinf lerp linalg_vector_norm
    log_sigmoid_forward logit logsumexp mv nan_to_num _native_batch_norm_legit
    _native_batch_norm_legit_functional permute_copy pixel_shuffle pixel_unshuffle _prelu_kernel rad2deg
    softshrink squeeze_copy stack std std_mean t_copy threshold transpose_copy unsqueeze_copy view_copy
    _weight_norm_interface"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    return get_decompositions([getattr(torch.ops.aten, name) for name in _NAMES.split()])
