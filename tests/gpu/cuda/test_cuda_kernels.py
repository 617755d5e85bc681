"""The portable kernels on an NVIDIA GPU."""

import pytest

from tests.gpu import devices
from tests.gpu.kernel_checks import *  # noqa: F403
from tests.gpu.row_checks import *  # noqa: F403


@pytest.fixture
def gpu(request):
    return devices.opened(request, "cuda")
