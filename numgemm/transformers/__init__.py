"""Importing this registers numgemm's quantiser, attention and experts with `transformers`."""

import transformers as _transformers
from packaging.version import Version as _Version

if _Version(_transformers.__version__).release < (5, 17):
    raise ImportError(
        f"numgemm.transformers needs transformers 5.17 or later, not {_transformers.__version__}: upgrade it"
    )

from numgemm.api import njit_refusals as _njit_refusals
from numgemm.transformers import interfaces as _interfaces  # noqa: F401 (it registers them)
from numgemm.transformers.config import NumgemmConfig
from numgemm.transformers.loading import _Quantizer  # noqa: F401 (pickles name it)

__all__ = ["NumgemmConfig"]

_njit_refusals.refuse(__name__, [NumgemmConfig])
