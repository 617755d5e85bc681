"""The kernels that an Intel GPU gets, on whichever SYCL device runs the tests."""

import pytest

from numgemm.gpu.sycl import sites
from tests.gpu import devices, row_checks
from tests.gpu.kernel_checks import *  # noqa: F403
from tests.gpu.row_checks import *  # noqa: F403


@pytest.fixture
def gpu(request):
    backend = devices.opened(request, "sycl")
    with devices.choosing_again() as patch:
        patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPU)
        yield backend


def test_sub_groups_of_sixteen(gpu):
    with devices.choosing_again() as patch:
        patch.setattr(sites.SyclSite, "limits", devices.INTEL_GPUS["pvc"])
        row_checks.test_rows_for_teams_of_every_size(gpu, "float32")
        row_checks.test_padding_reaches_no_tile(gpu)
