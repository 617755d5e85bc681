"""Each family of kernels compiles to a cubin, which needs no GPU."""

import re

import numpy as np
import pytest

import numgemm as ng
from numgemm.core.formula import MAXIMUM
from numgemm.gpu.cuda.toolchain.compiler import compile_kernel
from numgemm.lowering.scans import cumulate
from tests.codegen.formulas import problem_for
from tests.codegen.test_float_operations import EXACT, ROUNDED, terms
from tests.codegen.test_integer_operations import NAMES, bit_count
from tests.gpu.devices import H100
from tests.gpu.families import FAMILIES, kernels_of, lowered

pytest.importorskip("cuda.bindings")

WIDE = {
    "cummax": lowered(lambda program, *operands: cumulate(program, *operands, 0, MAXIMUM), "int64", "int64"),
    "float64": lambda site: ng.matmul(*[site.array((4096, 4096), "float64")] * 2, post_ops=["gelu"]),
    "int64": lambda site: ng.matmul(site.array((2, 512), "int64"), site.array((512, 512), "int64")),
}


# These spill a few words on some generation. "thin" and "layer_norm" were slower on an H100 without.
# "experts" takes the same tile as "thin".
SPILLING = {"small", "thin", "layer_norm", "quantize", "prefill", "windows", "experts"}


def _assert_in_registers(kernel, capability, may_spill=False):
    """An array in local memory shows as stack that no spill accounts for."""
    report = compile_kernel(kernel, capability).report
    stack, spilled = map(
        int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report).groups()
    )
    assert stack <= -(-spilled // 8) * 8 <= 64 * may_spill, report


@pytest.mark.parametrize("family", FAMILIES | WIDE)
def test_each_family_compiles(family):
    for kernel in kernels_of((FAMILIES | WIDE)[family], H100):
        assert compile_kernel(kernel, (9, 0)).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "family",
    ["large", "small", "thin", "direct", "split", "sum", "layer_norm", "quantize", "look_up", "cumsum"]
    + ["windows", "experts", "turning", "long_lists", "column_sums"],
)
def test_sums_and_parameters_stay_out_of_local_memory(family):
    for kernel in kernels_of(FAMILIES[family], H100):
        _assert_in_registers(kernel, (9, 0), family in SPILLING)


@pytest.mark.parametrize("family", ["small", "softmax", "prefill", "decoding", "top_k"])
@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 0)], ids=str)
def test_each_generation(capability, family):
    for kernel in kernels_of(FAMILIES[family], H100):
        _assert_in_registers(kernel, capability, family in SPILLING)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64"])
def test_elementwise_operations_compile(dtype):
    x = np.zeros(1, dtype)
    if x.dtype.kind == "f":
        rounded = [name for group in ROUNDED.values() for name in group]
        steps = [*terms([*rounded, *EXACT.split(), "ndtr", "gammaln"]), ("exp_of_negative", 1)]
    else:
        steps = [*terms([*NAMES.split(), "numpy_power"]), bit_count]
    (kernel,) = kernels_of(lambda site: site.prepare(problem_for(steps, (x, x), x.dtype)), H100)
    _assert_in_registers(kernel, (9, 0))
