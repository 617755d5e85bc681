"""Intel's compiler builds the kernels that each generation of its GPUs would get."""

import pytest

from tests.gpu.devices import INTEL_GPUS
from tests.gpu.families import FAMILIES, kernels_of
from tests.gpu.intel.ocloc import build


@pytest.mark.parametrize("device", INTEL_GPUS)
def test_kernels_stay_in_registers(device):
    for kernel in kernels_of(FAMILIES["large"], INTEL_GPUS[device]):
        built = build(kernel, device)
        assert built.sub_group == INTEL_GPUS[device].sub_group and not built.spilled, built.log
