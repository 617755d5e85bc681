"""The real oneDNN 3.x through ctypes: a peer for the benchmarks and an oracle for the tests.

``ONEDNN_LIBRARY`` holds the path of ``libdnnl.so``, built for OpenMP.
"""

from .library import LIBRARY_VARIABLE, Unimplemented, version
from .primitives import (
    Accumulate,
    Binary,
    Blocked,
    Eltwise,
    Prelu,
    Primitive,
    binary,
    conv,
    matmul,
    reorder,
    sum,
)

__all__ = [
    "LIBRARY_VARIABLE",
    "Accumulate",
    "Binary",
    "Blocked",
    "Eltwise",
    "Prelu",
    "Primitive",
    "Unimplemented",
    "binary",
    "conv",
    "matmul",
    "reorder",
    "sum",
    "version",
]
