"""SPIR-V from llvmlite, which needs none of Intel's software."""

import numpy as np

from numgemm.gpu.common.arguments import USUAL_AXES, Block
from numgemm.gpu.portable.gather import GatherKernel, Spacing
from numgemm.gpu.sycl.spirv import compile_kernel


def test_a_module_owes_nothing_to_earlier_ones():
    block = Block(3, 3 + len(Spacing._fields), USUAL_AXES)
    kernel = GatherKernel(block, np.dtype("uint32"), np.dtype("int64"), lanes=4, threads=128)
    assert len({compile_kernel(kernel).code for _ in range(12)}) == 1
