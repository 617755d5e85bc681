"""PyTorch layers that multiply by packed weights. Only this package imports PyTorch."""

from numgemm.torch.linear import Linear
from numgemm.torch.packed_weight import _reopen  # noqa: F401 (pickles name it)
from numgemm.torch.swapping import accelerate

__all__ = ["Linear", "accelerate"]
