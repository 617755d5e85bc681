"""PyTorch layers that multiply by packed weights. Only this package imports PyTorch."""

from numgemm.api import njit_refusals as _njit_refusals
from numgemm.torch.linear import Linear
from numgemm.torch.packed_weight import _reopen  # noqa: F401 (pickles name it)
from numgemm.torch.swapping import accelerate

__all__ = ["Linear", "accelerate"]

_njit_refusals.refuse(__name__, [Linear, accelerate])
