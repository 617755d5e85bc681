"""The processor and the peers: what is here, and equal conditions for all."""

import importlib
import importlib.metadata
import importlib.util
import os

import llvmlite.binding as llvm
import numpy as np
import threadpoolctl

import numgemm as ng
from peers import onednn


def has_vnni(names: tuple[str, ...] = ("avx512vnni", "avxvnni", "dotprod")) -> bool:
    """Whether the peers may use it."""
    is_withheld = os.environ.get("ONEDNN_MAX_CPU_ISA") in ("AVX2", "AVX512_CORE")
    return not is_withheld and any(map(llvm.get_host_cpu_features().get, names))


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
