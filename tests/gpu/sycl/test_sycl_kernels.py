"""The kernels that an Intel GPU gets, on whichever SYCL device runs the tests."""

import pytest

from numgemm.gpu.sycl import sites
from tests.gpu import devices
from tests.gpu.kernel_checks import *  # noqa: F403
from tests.gpu.row_checks import *  # noqa: F403


@pytest.fixture
def gpu(request):
    backend = devices.opened(request, "sycl")
    with devices.choosing_again() as patch:
        patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPU)
        yield backend
