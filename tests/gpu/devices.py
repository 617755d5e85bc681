"""Opens the devices of these tests, and steers the choice of kernels."""

import contextlib

import pytest

from numgemm.core import cache
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.portable import routes
from numgemm.gpu.site import GpuSite
from tests import backends

H100 = DeviceLimits(units=132, threads=1024, local_bytes=227 * 1024)
INTEL_GPU = DeviceLimits(units=12, threads=256, local_bytes=64 * 1024, registers=128)


def opened(request, name):
    """The back end, for tests that need its hardware: they run only where --backend names it."""
    if name not in (request.config.getoption("backend") or ()):
        pytest.skip(f"needs --backend {name}")
    with backends.opened(name) as backend:
        return backend


@contextlib.contextmanager
def choosing_again():
    """A monkeypatch whose changes reach calls that have already chosen their kernels."""

    def forget():
        for forgetter in cache.forgetters:
            forgetter()

    try:
        with pytest.MonkeyPatch.context() as patch:
            forget()
            yield patch
    finally:
        forget()


@contextlib.contextmanager
def on_route(route):
    """Every product takes this route of the portable kernels, on Hopper too."""
    with choosing_again() as patch:
        patch.setattr(routes, "choose", lambda problem, limits: route)
        patch.setattr("numgemm.gpu.cuda.sites.CudaSite.families", GpuSite.families)
        yield
