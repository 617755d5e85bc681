"""Each family of kernels compiles to a cubin, which needs no GPU."""

import re

import pytest

import numgemm as ng
from numgemm.gpu.cuda.compiler import compile_kernel
from tests.gpu.devices import H100
from tests.gpu.families import FAMILIES, kernels_of

pytest.importorskip("numba_cuda")

WIDE = {
    "float64": lambda site: ng.matmul(*[site.array((512, 512), "float64")] * 2, post_ops=["gelu"]),
    "int64": lambda site: ng.matmul(site.array((2, 512), "int64"), site.array((512, 512), "int64")),
}


def _bytes_of(what, report):
    return max(map(int, re.findall(rf"(\d+) bytes {what}", report)))


@pytest.mark.parametrize("family", FAMILIES | WIDE)
def test_each_family_compiles(family):
    for kernel in kernels_of((FAMILIES | WIDE)[family], H100):
        assert compile_kernel(kernel, (9, 0)).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("family", ["large", "small", "direct", "split", "sum"])
def test_sums_and_parameters_stay_out_of_local_memory(family):
    # An array there is on the stack, although the assembler reports no spill.
    for kernel in kernels_of(FAMILIES[family], H100):
        assert _bytes_of("stack frame", compile_kernel(kernel, (9, 0)).report) == 0


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (12, 0)], ids=str)
def test_other_generations(capability):
    (kernel,) = kernels_of(FAMILIES["small"], H100)
    assert _bytes_of("stack frame", compile_kernel(kernel, capability).report) == 0
