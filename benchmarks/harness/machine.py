"""The processor and the peers: what is here, and equal conditions for all."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import threadpoolctl

import numgemm as ng
from numgemm.cpu.machine import isa
from numgemm.cpu.runtime.cores import usable_cores
from peers import onednn


def features() -> set[str]:
    """LLVM's names for the features of the instruction set in use."""
    return {*isa.current().unit.features, *isa.current().extensions}


def has_vnni() -> bool:
    return bool(features() & {"avx512vnni", "avxvnni", "dotprod"})


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    return f"{model} ({llvm.get_host_cpu_name()}, {usable_cores()} threads)"


def load_peers(wanted: list[str]) -> dict[str, str]:
    """Loads those of the wanted peers that are installed, and describes each."""
    peers = {}
    if "numpy" in wanted:
        libraries = [library for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"]
        kernels = [
            f"{blas['internal_api']} {blas['version']} {blas.get('architecture')}" for blas in libraries
        ]
        peers["numpy"] = f"NumPy {np.__version__} ({', '.join(kernels)})"
    if "onednn" in wanted and onednn.LIBRARY_VARIABLE in os.environ:
        peers["onednn"] = f"oneDNN {onednn.version()} ({os.environ.get('ONEDNN_MAX_CPU_ISA', 'any ISA')})"
    if "torch" in wanted and importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        peers["torch"] = f"PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"
    if "numba" in wanted and importlib.util.find_spec("scipy"):
        # Numba's products call SciPy's BLAS, whose threads can be limited only once it is loaded.
        importlib.import_module("scipy.linalg.cython_blas")
        peers["numba"] = f"Numba {importlib.metadata.version('numba')}"
    if "jax" in wanted and importlib.util.find_spec("jax"):
        peers["jax"] = f"JAX {importlib.metadata.version('jax')}"
    return peers


def use_threads(count: int, peers: frozenset[str]) -> None:
    ng.set_num_threads(count)
    if "torch" in peers:
        importlib.import_module("torch").set_num_threads(count)
    threadpoolctl.threadpool_limits(count)
