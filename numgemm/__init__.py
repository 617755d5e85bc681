"""Fast, exact, fused matrix products and elementwise operations on CPUs and GPUs."""

from numgemm import jitted  # noqa: F401 (it registers the @njit overload)
from numgemm.api import binary, matmul, sum
from numgemm.blas import gemm
from numgemm.blocked import BlockedArray, reorder
from numgemm.cpu.thread_count import get_num_threads, set_num_threads
from numgemm.descriptors import RUNTIME, TensorDesc
from numgemm.errors import DeviceError
from numgemm.packed import PackedMatrix, pack
from numgemm.placement import devices
from numgemm.plans import MatmulPlan
from numgemm.post_ops import Accumulate, Binary, Eltwise, Prelu
from numgemm.quantized import Quantized
from numgemm.quantizing import quantize
from numgemm.strides import get_strides

__all__ = [
    "RUNTIME",
    "Accumulate",
    "Binary",
    "BlockedArray",
    "DeviceError",
    "Eltwise",
    "MatmulPlan",
    "PackedMatrix",
    "Prelu",
    "Quantized",
    "TensorDesc",
    "binary",
    "devices",
    "gemm",
    "get_num_threads",
    "get_strides",
    "matmul",
    "pack",
    "quantize",
    "reorder",
    "set_num_threads",
    "sum",
]

# Pickles name these by their public home, so that the modules behind it can move.
for _stored in (
    Accumulate,
    Binary,
    BlockedArray,
    Eltwise,
    MatmulPlan,
    PackedMatrix,
    Prelu,
    Quantized,
    TensorDesc,
):
    _stored.__module__ = __name__
type(RUNTIME).__module__ = __name__
