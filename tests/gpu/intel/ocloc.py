"""Builds kernels with Intel's GPU compiler, which needs no GPU. `make test-intel-compile` fetches it."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from numgemm.gpu.common.binaries import installed_version
from numgemm.gpu.sycl import compiler, runtime, spirv
from numgemm.gpu.sycl.launcher import BUILD_OPTIONS
from numgemm.gpu.sycl.sub_groups import fitted, with_sub_group
from tests.gpu.devices import INTEL_GPUS

ROOT = Path(os.environ.get("OCLOC_ROOT", ".venv/ocloc")).absolute()
LIBRARIES = ROOT / "usr/lib/x86_64-linux-gnu"


class Built(NamedTuple):
    module: bytes  # SPIR-V
    log: str
    assembly: str

    @property
    def sub_group(self):
        return int(re.search(r"simd(\d+)", self.assembly)[1])

    @property
    def spilled(self):
        """The bytes of a hardware thread that live in memory: spills, and private arrays."""
        return sum(map(int, re.findall(r"//\.(?:spill size|private memory size) (\d+)", self.assembly)))

    def inner_loop(self, operation):
        """The instructions of the loop that is richest in an operation, among those that hold no other."""
        lines = [line.partition("//")[0].strip() for line in self.assembly.splitlines()]
        labels, loops = {}, []
        for at, line in enumerate(lines):
            if line.endswith(":"):
                labels[line[:-1]] = at
            elif back := [labels[word] for word in line.split() if word in labels]:
                loops.append((back[0], at))
        holding = [(a, b) for a, b in loops if any(re.search(operation, x) for x in lines[a:b])]
        inner = [(a, b) for a, b in holding if not any(a < c and d < b for c, d in holding)]
        bodies = [[x for x in lines[a : b + 1] if x and not x.endswith(":")] for a, b in inner]
        return max(bodies, key=lambda body: sum(bool(re.search(operation, x)) for x in body))


def _spir_v(kernel):
    """By the compiler that this environment's users get."""
    if installed_version("numba-dpex"):
        return compiler.compile_kernel(kernel, runtime.dpctl().SyclQueue()).code
    return spirv.compile_kernel(kernel).code


def build(kernel, device):
    """As the driver of a device in `INTEL_GPUS` would."""
    kernel = fitted(kernel, INTEL_GPUS[device])
    return assemble(with_sub_group(_spir_v(kernel), kernel.needs), device)


def assemble(module, device):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(module)
        settings = {
            "LD_LIBRARY_PATH": str(LIBRARIES),
            "IGC_ShaderDumpEnable": "1",
            "IGC_DumpToCustomDir": folder,
        }
        arguments = ["-spirv_input", "-file", "kernel.spv", "-device", device, "-options", BUILD_OPTIONS]
        # It needs a newer C library than the system may have, so that library's own loader starts it.
        run = subprocess.run(
            [LIBRARIES / "ld-linux-x86-64.so.2", next(ROOT.glob("usr/bin/ocloc*")), "compile", *arguments],
            cwd=folder,
            env=settings,
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run
        # A kernel that spills much is built a second time.
        last = max(Path(folder).glob("*.asm"), key=lambda path: path.stat().st_mtime_ns)
        return Built(module, run.stdout + run.stderr, f"// {last.name}\n{last.read_text()}")
