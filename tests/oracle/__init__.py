"""What numgemm must compute, worked out in float64 and Python integers with NumPy alone.

It shares no code and no table with numgemm, so that a mistake there cannot cancel out here.
"""

from .bounds import Expected
from .primitives import binary, blocked_data, dequantize, matmul, quantization, quantized_values, sum

__all__ = [
    "Expected",
    "binary",
    "blocked_data",
    "dequantize",
    "matmul",
    "quantization",
    "quantized_values",
    "sum",
]
