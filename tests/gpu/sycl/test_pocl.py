"""A second driver, which shares no code with Intel's. `make test-pocl` installs it."""

import pytest

from numgemm.gpu.sycl import sites
from tests.gpu import devices
from tests.gpu.sycl.sample import SAMPLE


@pytest.mark.parametrize("check", SAMPLE)
@pytest.mark.parametrize("kernels", ["own", "gpu"])
def test_every_primitive(request, kernels, check):
    backend = devices.opened(request, "pocl")
    with devices.choosing_again() as patch:
        if kernels == "gpu":  # PoCL chooses its own sub-groups
            patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPU._replace(sub_group=0))
        check(backend)
