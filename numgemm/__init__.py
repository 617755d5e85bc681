"""Fast, exact, fused matrix products and elementwise operations on CPUs and GPUs."""

from numgemm import jitted  # noqa: F401 (it teaches Numba matmul)
from numgemm.api import njit_refusals as _njit_refusals
from numgemm.api.contractions import einsum, tensordot, transpose
from numgemm.api.functions import attention, binary, matmul, quantize, sum, top_k
from numgemm.api.fused import fuse
from numgemm.api.gemm import gemm
from numgemm.api.normalise import layer_norm, rms_norm, softmax
from numgemm.api.plan import MatmulPlan
from numgemm.api.products import conv, indexed_matmul
from numgemm.calls.placement import devices
from numgemm.calls.post_ops import Accumulate, Binary, Eltwise, Prelu
from numgemm.containers.blocked import BlockedArray, reorder
from numgemm.containers.descriptors import RUNTIME, TensorDesc
from numgemm.containers.gguf_blocks import from_gguf
from numgemm.containers.packed import PackedMatrix, pack
from numgemm.containers.quantized import Quantized
from numgemm.core import opencl as _opencl
from numgemm.core.errors import DeviceError
from numgemm.core.names import _reopen  # noqa: F401 (pickles name it)
from numgemm.core.strides import get_strides
from numgemm.cpu.runtime.thread_count import get_num_threads, set_num_threads

__version__ = "0.3.0"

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
    "attention",
    "binary",
    "conv",
    "devices",
    "einsum",
    "from_gguf",
    "fuse",
    "gemm",
    "get_num_threads",
    "get_strides",
    "indexed_matmul",
    "layer_norm",
    "matmul",
    "pack",
    "quantize",
    "reorder",
    "rms_norm",
    "set_num_threads",
    "softmax",
    "sum",
    "tensordot",
    "top_k",
    "transpose",
]

_opencl.announce_cpu_device()  # now, since dpnp may look for devices before numgemm does
_njit_refusals.refuse(__name__, [globals()[name] for name in __all__ if name != "matmul"])
