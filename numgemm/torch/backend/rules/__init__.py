"""Each of PyTorch's operators that a program can hold, written on symbols."""

from numgemm.torch.backend.rules import (  # noqa: F401 (They fill the table.)
    attention,
    creation,
    elementwise,
    encoders,
    gathers,
    products,
    reductions,
    shapes,
    windows,
)
from numgemm.torch.backend.rules.table import TYPES, Wanted, rule_for

__all__ = ["TYPES", "Wanted", "rule_for"]
