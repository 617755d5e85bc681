"""Intel's compiler builds the kernels that each generation of its GPUs would get."""

import re
from dataclasses import dataclass

import pytest
from llvmlite import ir

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import INT64
from numgemm.gpu.common.kernel import Kernel, Needs
from numgemm.gpu.common.runs import load_element, store_element
from numgemm.gpu.sycl.sub_groups import InSubGroups
from tests.gpu.devices import INTEL_GPUS
from tests.gpu.families import kernels_of
from tests.gpu.intel.calls import CALLS, RARE_CALLS
from tests.gpu.intel.ocloc import build
from tests.gpu.spir_v import declares_float64

FAMILY_KERNELS = {
    "Tiled",
    "Direct",
    "Elementwise",
    "Sweep",
    "Attention",
    "Survey",
    "Join",
    "Shortlist",
    "Merge",
    "Gather",
    "Scan",
    "Channel",
    "Sorting",
    "Turning",
    "LongList",
}
HAS_FLOAT64 = {"pvc"}
FLOAT32_MAD = r"\bmad .*:f\b"


def _cases():
    """Each kernel once for each device, under the name of the first call that needs it."""
    cases = {}
    for name, call in (CALLS | RARE_CALLS).items():
        for device in HAS_FLOAT64 if "float64" in name else INTEL_GPUS:
            for index, kernel in enumerate(kernels_of(call, INTEL_GPUS[device])):
                marks = [pytest.mark.exhaustive] * (name not in CALLS)
                label = f"{name}-{index}-{type(kernel).__name__}-{device}"
                case = pytest.param(kernel, device, "float64" in name, id=label, marks=marks)
                cases.setdefault((kernel, device), case)
    return list(cases.values())


CASES = _cases()


@pytest.mark.parametrize("device", INTEL_GPUS)
def test_every_family_is_built(device):
    kernels = [case.values[0] for case in CASES if case.values[1] == device and not case.marks]
    assert {type(kernel).__name__.removesuffix("Kernel") for kernel in kernels} == FAMILY_KERNELS


@pytest.mark.parametrize(("kernel", "device", "is_wide"), CASES)
def test_kernels_stay_in_registers_and_in_their_types(kernel, device, is_wide):
    built = build(kernel, device)
    assert built.sub_group == INTEL_GPUS[device].sub_group
    assert not built.spilled, built.log
    assert is_wide or not declares_float64(built.module)


@pytest.mark.parametrize("device", INTEL_GPUS)
@pytest.mark.parametrize("name", ["large", "small", "thin"])
def test_the_inner_loop_is_mostly_multiply_adds(name, device):
    kernel = kernels_of(CALLS[name], INTEL_GPUS[device])[0]
    tile, loop = kernel.tile, build(kernel, device).inner_loop(FLOAT32_MAD)
    count = sum(bool(re.search(FLOAT32_MAD, instruction)) for instruction in loop)
    print(f"{device}, {tile.rows}x{tile.columns}: {count} of {len(loop)} multiply, {count / len(loop):.0%}")
    assert count == tile.rows * tile.columns // tile.threads * tile.unroll
    assert count >= 0.7 * len(loop)


@dataclass(frozen=True)
class _IndexesAnArray(Kernel):
    needs = Needs(threads=64, parameter_bytes=8)

    def emit(self, gpu):
        address, emit = gpu.parameter(0), gpu.builder
        index = load_element(address + cast(gpu.thread(), INT64) * 8, INT64)
        with emit.goto_entry_block():
            array = emit.alloca(ir.ArrayType(index.ir.type, 1000))
        written, read = (emit.gep(array, [index.ir.type(0), at.ir]) for at in (index, index >> 1))
        emit.store(index.ir, written)
        store_element(address, Value(emit.load(read), INT64))


def test_spills_private_arrays_and_float64_are_noticed():
    (narrow,), (wide,) = (kernels_of(CALLS[name], INTEL_GPUS["pvc"]) for name in ("large", "large float64"))
    assert build(InSubGroups(narrow, 32), "pvc").spilled
    assert build(_IndexesAnArray(), "pvc").spilled
    assert declares_float64(build(wide, "pvc").module)
