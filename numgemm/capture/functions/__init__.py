"""The fused forms of NumPy's functions, by kind. Importing a module registers its own."""

from numgemm.capture.functions import (  # noqa: F401
    calculus,
    complex_arithmetic,
    complex_arrays,
    creation,
    elementwise,
    grids,
    indexing,
    joins,
    linear_algebra,
    numerics,
    products,
    reductions,
    selections,
    shapes,
    special,
    statistics,
    tables,
    weights,
)
