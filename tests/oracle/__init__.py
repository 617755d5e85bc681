"""What numgemm must compute, worked out in float64 and Python integers with NumPy alone.

It shares no code and no table with numgemm, so that a mistake there cannot cancel out here.
"""

from .attention import attention
from .bounds import Expected
from .primitives import binary, blocked_data, dequantize, matmul, quantization, quantized_values, sum
from .products import conv, indexed_matmul
from .rows import layer_norm, rms_norm, softmax
from .selection import best_columns, check_best

__all__ = [
    "Expected",
    "attention",
    "best_columns",
    "binary",
    "blocked_data",
    "check_best",
    "conv",
    "dequantize",
    "indexed_matmul",
    "layer_norm",
    "matmul",
    "quantization",
    "quantized_values",
    "rms_norm",
    "softmax",
    "sum",
]
