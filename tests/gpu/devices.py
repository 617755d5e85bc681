"""Opens the devices of these tests, and steers the choice of kernels."""

import contextlib
import types
from unittest import mock

import pytest

from numgemm.core import cache
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.common.repack import after_copies
from numgemm.gpu.portable import routes
from numgemm.gpu.site import GpuSite
from numgemm.gpu.sycl.generations import limits_of
from numgemm.gpu.tiles import padding
from tests import backends

H100 = DeviceLimits(units=132, threads=1024, local_bytes=227 * 1024)


def reported(engines, threads, local_kb, sub_groups, is_gpu=True):
    """The limits of a device of which dpctl says this."""
    sizes = {
        "max_work_group_size": threads,
        "max_work_item_sizes1d": (threads,),
        "sub_group_sizes": sub_groups,
    }
    return limits_of(
        types.SimpleNamespace(
            max_compute_units=engines, local_mem_size=local_kb << 10, is_gpu=is_gpu, **sizes
        )
    )


# By ocloc's names: Iris Xe, Arc A770, Max 1100, Arc B580, and the GPUs of Lunar Lake and Panther Lake.
INTEL_GPUS = {
    "tgllp": reported(96, 512, 64, [8, 16, 32]),
    "acm-g10": reported(512, 1024, 64, [8, 16, 32]),
    "pvc": reported(448, 1024, 128, [16, 32]),
    "bmg": reported(160, 1024, 128, [16, 32]),
    "lnl-m": reported(64, 1024, 128, [16, 32]),
    "ptl-h": reported(96, 1024, 128, [16, 32]),
}
INTEL_GPU = INTEL_GPUS["tgllp"]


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
def always_padding():
    """Gathered rows that are not aligned are copied, however few."""
    with choosing_again() as patch:
        patch.setattr(padding, "_LEAST_TERMS", 0)
        patch.setattr(padding, "_LEAST_PICKED_PRODUCTS", 0)
        patch.setattr("numgemm.gpu.site.after_copies", spy := mock.Mock(wraps=after_copies))
        yield
    assert any(call.args[1] for call in spy.call_args_list)


@contextlib.contextmanager
def on_route(route):
    """Every product takes this route of the portable kernels, on Hopper too."""
    with choosing_again() as patch:
        patch.setattr(routes, "choose", lambda problem, limits: route)
        patch.setattr("numgemm.gpu.cuda.sites.CudaSite.families", GpuSite.families)
        yield
