"""The choice of a portable kernel, which needs no device."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import numgemm as ng
from numgemm.gpu.common.kernel import DeviceLimits
from numgemm.gpu.cuda.hopper.routes import has_kernel
from tests.cpu.problems import problem_for
from tests.gpu.devices import H100, INTEL_GPU, reported
from tests.gpu.recording import RecordingSite

SIZES = st.sampled_from([1, 2, 7, 9, 24, 25, 64, 100, 1000, 4096, 70001])
LIMITS = st.sampled_from(
    [
        H100,
        INTEL_GPU,
        DeviceLimits(4, 64, 16384),
        DeviceLimits(1, 48, 1024),
        DeviceLimits(2, 8192, 32768, is_gpu=False),
    ]
)
TYPES = st.sampled_from(["float32", "float64", "int8"])


def _problem(site, batch, m, k, n, dtype="float32"):
    a, b = site.array((batch, m, k), dtype), site.array((batch, k, n), dtype)
    return problem_for(a, b)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 4096, 4096, 4096), "tiled 128x128"),
        ((2048, 40, 64, 40), "tiled 64x64"),
        ((1, 30, 14336, 4096), "tiled 32x128"),
        ((1, 49, 4608, 512), "parts"),
        ((1, 1, 4096, 4096), "direct"),
        ((1, 2048, 256, 1), "direct"),
        ((100_000, 4, 4, 4), "direct"),
        ((1, 1, 10**8, 1), "parts"),
    ],
)
def test_routes_of_typical_shapes(shape, expected):
    site = RecordingSite(H100)
    assert expected in site.prepare(_problem(site, *shape)).implementation


@hypothesis.given(LIMITS, TYPES, SIZES, SIZES, SIZES, SIZES)
def test_kernels_fit_the_device(limits, dtype, batch, m, k, n):
    site = RecordingSite(limits)
    ng.binary("add", ng.matmul(site.array((batch, m, k), dtype), site.array((k, n), dtype)), 1)
    for kernel in site.kernels:
        assert kernel.needs.threads <= limits.threads and kernel.needs.local_bytes <= limits.local_bytes


@hypothesis.given(LIMITS, TYPES, SIZES, SIZES, SIZES, SIZES)
def test_prepare_all_covers_every_shape(limits, dtype, batch, m, k, n):
    site = RecordingSite(limits)
    site.prepare_all(_problem(site, 1, 8, 8, 8, dtype))
    compiled = set(site.kernels)
    site.prepare(_problem(site, batch, m, k, n, dtype))
    assert set(site.kernels) == compiled


def test_tensor_cores_leave_sums_in_float64():
    """einsum asks for them where a third operand is float64."""
    problem = problem_for(*np.ones((2, 256, 256), np.float32))
    assert has_kernel(problem) and not has_kernel(problem._replace(accumulator=np.dtype("float64")))


@pytest.mark.parametrize(
    ("described", "expected"),
    [
        ((96, 512, 64, [8, 16, 32]), (6, 256, 8)),  # Iris Xe
        ((160, 1024, 128, [16, 32]), (20, 512, 16)),  # Arc B580
        ((40, 1024, 64, [32, 64]), (40, 1024, 0)),  # of no known width
        ((2, 8192, 32, [8, 16], False), (2, 8192, 0)),  # a processor
    ],
)
def test_a_sycl_device_is_known_by_its_narrowest_sub_group(described, expected):
    limits = reported(*described)
    assert (limits.units, limits.threads, limits.sub_group) == expected
