"""What numgemm must compute, worked out in float64 and Python integers with NumPy alone.

It shares no code and no table with numgemm, so that a mistake there cannot cancel out here.
"""

from .bounds import Expected
from .primitives import binary, blocked_data, dequantize, matmul, quantization, quantized_values, sum
from .rows import layer_norm, rms_norm, softmax

__all__ = [
    "Expected",
    "binary",
    "blocked_data",
    "dequantize",
    "layer_norm",
    "matmul",
    "quantization",
    "quantized_values",
    "rms_norm",
    "softmax",
    "sum",
]
