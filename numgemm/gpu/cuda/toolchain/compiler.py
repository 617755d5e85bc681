"""Compiles a kernel to a cubin. This needs no GPU and no driver."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from numgemm.core.errors import DeviceError
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.binaries import installed_version
from numgemm.gpu.common.kernel import WORD, Kernel
from numgemm.gpu.cuda.toolchain.target import CudaTarget

Capability = tuple[int, int]

INSTALL = "NVIDIA GPUs need numgemm's `cuda` extra (pip install '.[cuda]') and NVIDIA's driver"

_PACKAGES = (
    "numba-cuda", "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink",
    "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12",
)  # fmt: skip
# NVVM, libdevice and nvJitLink, in a toolkit or a conda environment.
_FILES = ("nvvm/lib*/*", "nvvm/bin/**/*.dll", "lib*/libnvJitLink.so*", "bin/**/nvJitLink*.dll")


class Compiled(NamedTuple):
    cubin: bytes
    report: str  # the assembler's, on registers, stack and spills


def cuda_release() -> int:
    """The major version of CUDA that kernels are built with. The bindings load no other's libraries."""
    version = installed_version("cuda-bindings")
    if version is None:
        raise DeviceError(f"{INSTALL}: cuda-bindings is not installed")
    return int(version.partition(".")[0])


@functools.cache
def toolchain() -> Hashable:
    """Describes every compiler that numba-cuda could find: in wheels, and in the places it searches."""
    named = [os.environ.get(name) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    roots = [sys.prefix, os.path.join(sys.prefix, "Library"), *filter(None, named), "/usr/local/cuda"]
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    places = [(root, pattern) for root in roots for pattern in _FILES]
    places += [(folder, pattern) for folder in searched for pattern in ("libnvvm.so*", "libnvJitLink.so*")]
    found = [file for root, pattern in places for file in sorted(Path(root).glob(pattern)) if file.is_file()]
    # Sizes, not paths or times, so that machines with the same toolkit can share a cache.
    files = tuple((file.resolve().name, file.stat().st_size) for file in found)
    return tuple(map(installed_version, _PACKAGES)), files


@functools.cache
def numba_cuda() -> Any:
    """The module `numba.cuda`."""
    # numba-cuda 0.30 overloads `np.row_stack`, which NumPy 2.5 removed, when it loads its registries.
    lent = not hasattr(np, "row_stack")
    if lent:
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba_cuda")
        importlib.import_module("numba.cuda.descriptor").cuda_target.target_context.refresh()
        return importlib.import_module("numba.cuda")
    except ImportError as error:
        raise DeviceError(f"{INSTALL}: {error}") from error
    finally:
        if lent:
            del vars(np)["row_stack"]


def compile_kernel(kernel: Kernel, capability: Capability, runs_on: Capability | None = None) -> Compiled:
    """The code is that of `capability`. `runs_on` assembles it for a later GPU."""
    cuda, needs = numba_cuda(), kernel.needs
    suffix = ("a",) if needs.exact_architecture else ()

    @importlib.import_module("numba.cuda.extending").intrinsic
    def body(typing_context: Any, block: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            _annotate(builder.function, capability)
            target = CudaTarget(builder, context, arguments[0], capability)
            with target.emitting():
                kernel.emit(target)
            return context.get_dummy_value()

        return types.void(block), generate

    def entry(block: Any) -> None:
        body(block)

    entry.__qualname__ = f"numgemm_{type(kernel).__name__}"  # what profilers show
    block_type = types.CPointer(types.UniTuple(types.uint64, ceil_div(needs.parameter_bytes, WORD)))
    # Through LTO-IR, since PTX is linked as relocatable code, for which `setmaxnreg` is ignored.
    code, _ = cuda.compile(
        entry,
        types.void(block_type),
        device=False,
        abi="numba",
        output="ltoir",
        cc=capability + suffix,
        launch_bounds=(needs.threads, needs.resident),
    )
    return _link(code, "sm_" + "".join(map(str, (runs_on or capability) + suffix)))


def _annotate(entry: ir.Function, capability: Capability) -> None:
    """Pass the block by value, as CUDA C++'s `const __grid_constant__` does. Numba cannot spell that."""
    module, integer = entry.module, ir.IntType(32)
    block = entry.args[1]  # after Numba's return slot, which it drops later
    # NVVM reads LLVM 7's dialect, which llvmlite no longer writes, and a newer one from Blackwell on.
    by_value = f"byval({block.type.pointee})" if capability >= (10, 0) else "byval"
    block.attributes._to_list = lambda _: [by_value, "align 64"]
    marked = [entry, "grid_constant", module.add_metadata([integer(1)])]
    module.add_named_metadata("nvvm.annotations", marked)


def _link(code: bytes, architecture: str) -> Compiled:
    nvjitlink = importlib.import_module("cuda.bindings.nvjitlink")
    # Only what a formula fuses is fused, so that an element's bits do not depend on the path that made it.
    options = [f"-arch={architecture}", "-lto", "-fma=0", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)

    def fetch(what: str) -> bytes:
        content = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, content)
        return bytes(content)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, code, len(code), "numgemm")
        nvjitlink.complete(linker)
        return Compiled(fetch("linked_cubin"), fetch("info_log").decode().rstrip("\0"))
    except nvjitlink.nvJitLinkError as error:
        log = fetch("error_log").decode().rstrip("\0")
        raise DeviceError(f"a kernel could not be built for {architecture}: {log}") from error
    finally:
        nvjitlink.destroy(linker)
