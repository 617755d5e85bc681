"""The matrix kernel's routes and cubins for each generation, which need no GPU."""

import pytest

import numgemm as ng
from numgemm.gpu.cuda import mma
from numgemm.gpu.cuda.toolchain.compiler import compile_kernel
from numgemm.gpu.cuda.toolchain.generations import SHARED_BYTES, VARIABLE, held_capability
from numgemm.gpu.matrix.kernel import MatrixKernel
from tests.gpu.devices import H100
from tests.gpu.recording import RecordingSite

LARGE, SMALL = (4096, 4096, 4096), (300, 64, 300)


class Generation(RecordingSite):
    def __init__(self, capability):
        super().__init__(H100._replace(local_bytes=SHARED_BYTES[capability]))
        self.capability = capability

    @property
    def families(self):
        return mma.family(self.capability), *super().families

    def prepare(self, problem):
        self.problem = problem
        return super().prepare(problem)


def kernel_for(capability, shape, dtype, **options):
    site, (m, k, n) = Generation(capability), shape
    ng.matmul(site.array((m, k), dtype), site.array((k, n), dtype), **options)
    return site.kernels[0]


@pytest.mark.parametrize(
    ("capability", "shape", "dtype", "runs_on"),
    [
        ((7, 5), LARGE, "float16", None),
        ((7, 5), SMALL, "int8", (9, 0)),
        ((8, 0), LARGE, "bfloat16", None),
        ((8, 9), LARGE, "uint8", None),
        ((12, 0), SMALL, "float16", None),
    ],
    ids=str,
)
def test_each_generation_compiles_without_spills(capability, shape, dtype, runs_on):
    pytest.importorskip("numba_cuda")
    kernel = kernel_for(capability, shape, dtype, post_ops=["gelu"])
    assert isinstance(kernel, MatrixKernel) and kernel.needs.local_bytes <= SHARED_BYTES[capability]
    assert " 0 bytes stack frame, 0 bytes spill stores" in compile_kernel(kernel, capability, runs_on).report


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        ((7, 5), LARGE, "bfloat16"),
        ((8, 0), LARGE, "float32"),
        ((8, 0), LARGE, "bool"),
        ((8, 0), (1, 4096, 4096), "float16"),
        ((8, 0), (64, 8192, 64), "float16"),
        ((8, 0), (64, 2**31, 2**14), "int8"),
    ],
    ids=str,
)
def test_what_is_left_to_the_portable_kernels(capability, shape, dtype):
    assert not isinstance(kernel_for(capability, shape, dtype), MatrixKernel)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_a_plan_loads_the_kernels_of_other_shapes(dtype):
    site = Generation((8, 0))
    ng.matmul(site.array((2, 2), dtype), site.array((2, 2), dtype))
    site.prepare_all(site.problem)
    assert {kernel_for((8, 0), shape, dtype) for shape in (LARGE, SMALL)} <= set(site.kernels)


@pytest.mark.parametrize(("value", "held"), [("", (8, 7)), ("8.7", (8, 7)), ("7.5", (7, 5))])
def test_holding_a_gpu_to_a_generation(monkeypatch, value, held):
    monkeypatch.setenv(VARIABLE, value)
    assert held_capability((8, 7)) == held


@pytest.mark.parametrize("value", ["9.0", "7.0", "8.1", "80", "ampere"])
def test_a_generation_that_the_gpu_cannot_be_held_to(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=rf"{VARIABLE}.*\(7.5, 8.0, 8.6\), not '{value}'"):
        held_capability((8, 6))
