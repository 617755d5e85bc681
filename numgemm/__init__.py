"""Fast, exact, fused matrix products and elementwise operations on CPUs and GPUs."""

from numgemm import jitted  # noqa: F401 (it registers the @njit overload)
from numgemm.api.functions import binary, matmul, sum
from numgemm.api.gemm import gemm
from numgemm.api.plan import MatmulPlan
from numgemm.calls.placement import devices
from numgemm.calls.post_ops import Accumulate, Binary, Eltwise, Prelu
from numgemm.containers.blocked import BlockedArray, reorder
from numgemm.containers.descriptors import RUNTIME, TensorDesc
from numgemm.containers.packed import PackedMatrix, pack
from numgemm.containers.quantized import Quantized
from numgemm.core.errors import DeviceError
from numgemm.core.strides import get_strides
from numgemm.cpu.runtime.thread_count import get_num_threads, set_num_threads
from numgemm.ops.quantize import quantize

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
