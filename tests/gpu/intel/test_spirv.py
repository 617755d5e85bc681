"""SPIR-V from llvmlite, which needs none of Intel's software."""

import numpy as np

from numgemm.gpu.portable.gather import GatherKernel
from numgemm.gpu.sycl.spirv import compile_kernel


def test_a_module_owes_nothing_to_earlier_ones():
    assert len({compile_kernel(GatherKernel(np.dtype("uint32"), 128)).code for _ in range(12)}) == 1
