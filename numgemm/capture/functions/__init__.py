"""The fused forms of NumPy's functions, by kind. Importing a module registers its own."""

from numgemm.capture.functions import (
    creation,
    elementwise,
    indexing,
    joins,
    products,
    reductions,
    shapes,
    weights,
)

__all__ = ["creation", "elementwise", "indexing", "joins", "products", "reductions", "shapes", "weights"]
