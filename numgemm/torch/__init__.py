"""PyTorch layers that multiply by packed weights."""

import torch as _torch

if _torch.__version__ < "2.9.0.dev0":  # a string that compares as a version
    raise ImportError(f"numgemm.torch needs PyTorch 2.9 or later, not {_torch.__version__}: upgrade it")

from numgemm.api import njit_refusals as _njit_refusals
from numgemm.torch import derivatives as _derivatives  # noqa: F401 (it registers the operators' rules)
from numgemm.torch.layer import _blank  # noqa: F401 (pickles name it)
from numgemm.torch.linear import Linear
from numgemm.torch.meta_buffers import _require_buffers  # noqa: F401 (pickles name it)
from numgemm.torch.packed_weight import _reopen  # noqa: F401 (pickles name it)
from numgemm.torch.reporting import report
from numgemm.torch.swapping import accelerate

__all__ = ["Linear", "accelerate", "report"]

_njit_refusals.refuse(__name__, [Linear, accelerate, report])
