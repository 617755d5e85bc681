"""Compiles a kernel to a cubin. This needs no GPU and no driver."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import ir

from numgemm.core import cache
from numgemm.core.errors import DeviceError
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.binaries import installed_version
from numgemm.gpu.common.kernel import WORD, Kernel
from numgemm.gpu.cuda.toolchain.target import CudaTarget

Capability = tuple[int, int]

INSTALL = (
    "NVIDIA GPUs need NVIDIA's driver, and numgemm's `cuda` extra (pip install '.[cuda]') "
    "or, for CUDA 12, its `cuda12` extra"
)

_PACKAGES = (
    "cuda-bindings", "nvidia-nvvm", "nvidia-nvjitlink",
    "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12",
)  # fmt: skip
# NVVM, libdevice and nvJitLink, in a toolkit or a conda environment.
_FILES = ("nvvm/lib*/*", "nvvm/bin/**/*.dll", "lib*/libnvJitLink.so*", "bin/**/nvJitLink*.dll")
_LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"

# NVVM's specification fixes both.
_TRIPLE = "nvptx64-nvidia-cuda"
_DATA_LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-"
    "v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)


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
    """Describes every compiler that the bindings could find: in wheels, and in the places it searches."""
    named = [os.environ.get(name) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH")]
    roots = [sys.prefix, os.path.join(sys.prefix, "Library"), *filter(None, named), "/usr/local/cuda"]
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    places = [(root, pattern) for root in roots for pattern in _FILES]
    places += [(folder, pattern) for folder in searched for pattern in ("libnvvm.so*", "libnvJitLink.so*")]
    found = [file for root, pattern in places for file in sorted(Path(root).glob(pattern)) if file.is_file()]
    # Sizes, not paths or times, so that machines with the same toolkit can share a cache.
    files = tuple((file.resolve().name, file.stat().st_size) for file in found)
    return tuple(map(installed_version, _PACKAGES)), files


def bindings(name: str) -> Any:
    """A module of `cuda.bindings`. Importing one is slow, so none is imported before it is needed."""
    try:
        return cache.exclusively(lambda: importlib.import_module(f"cuda.bindings.{name}"))
    except ImportError as error:
        raise DeviceError(f"{INSTALL}: {error}") from error


@functools.cache
def _libdevice() -> bytes:
    """NVIDIA's maths library, from the toolkit or the wheel whose NVVM the bindings use."""
    load = cache.imported("cuda.pathfinder").load_nvidia_dynamic_lib
    try:
        nvvm, _ = Path(load("nvvm").abs_path).resolve(), load("nvJitLink")
    except RuntimeError as error:
        raise DeviceError(f"{INSTALL}: {error}") from error
    for folder in nvvm.parents:
        if (folder / _LIBDEVICE).is_file():
            return (folder / _LIBDEVICE).read_bytes()
    raise DeviceError(f"{INSTALL}: no folder above {nvvm} holds {_LIBDEVICE}")


def compile_kernel(kernel: Kernel, capability: Capability, runs_on: Capability | None = None) -> Compiled:
    """The code is that of `capability`. `runs_on` assembles it for a later GPU."""
    suffix = "a" if kernel.needs.exact_architecture else ""
    # Through LTO-IR, since PTX is linked as relocatable code, for which `setmaxnreg` is ignored.
    code = _to_lto_ir(_write_module(kernel, capability), "compute_{}{}{}".format(*capability, suffix))
    return _link(code, "sm_{}{}{}".format(*(runs_on or capability), suffix))


def _write_module(kernel: Kernel, capability: Capability) -> ir.Module:
    module, needs, integer = ir.Module(), kernel.needs, ir.IntType(32)
    module.triple, module.data_layout = _TRIPLE, _DATA_LAYOUT
    words = ir.ArrayType(ir.IntType(8 * WORD), ceil_div(needs.parameter_bytes, WORD))
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [words.as_pointer()]), kernel.name)
    # The block is passed by value, as CUDA C++'s `const __grid_constant__` passes one. NVVM reads
    # LLVM 7's dialect, which llvmlite no longer writes, and a newer one from Blackwell on.
    (block,), by_value = entry.args, f"byval({words})" if capability >= (10, 0) else "byval"
    block.attributes._to_list = lambda _: [by_value, "align 64"]
    annotations = {
        "grid_constant": module.add_metadata([integer(1)]),
        "kernel": integer(1),
        "maxntidx": integer(needs.threads),
        "minctasm": integer(needs.resident),
    }
    for name, value in annotations.items():
        module.add_named_metadata("nvvm.annotations", [entry, name, value])
    # The linker would drop a kernel that nothing refers to.
    references = ir.Constant.literal_array([entry.bitcast(ir.IntType(8).as_pointer())])
    used = ir.GlobalVariable(module, references.type, "llvm.used")
    used.linkage, used.section, used.initializer = "appending", "llvm.metadata", references

    variables, body = entry.append_basic_block(), entry.append_basic_block()
    ir.IRBuilder(variables).branch(body)
    target = CudaTarget(ir.IRBuilder(body), block, capability)
    with target.emitting():
        kernel.emit(target)
    target.builder.ret_void()
    return module


def _to_lto_ir(module: ir.Module, architecture: str) -> bytes:
    nvvm, libdevice = bindings("nvvm"), _libdevice()
    module.add_named_metadata("nvvmir.version", [*map(ir.IntType(32), nvvm.ir_version())])
    text, options = str(module).encode(), ["-opt=3", "-gen-lto", f"-arch={architecture}"]
    program = nvvm.create_program()
    try:
        with _explained(nvvm.nvvmError, architecture, nvvm, program, "program_log"):
            nvvm.add_module_to_program(program, text, len(text), "numgemm")
            nvvm.verify_program(program, len(options), options)
            nvvm.lazy_add_module_to_program(program, libdevice, len(libdevice), "libdevice")
            nvvm.compile_program(program, len(options), options)
        return _fetch(nvvm, program, "compiled_result")
    finally:
        nvvm.destroy_program(program)


def _link(code: bytes, architecture: str) -> Compiled:
    nvjitlink = bindings("nvjitlink")
    # Only what a formula fuses is fused, so that an element's bits do not depend on the path that made it.
    options = [f"-arch={architecture}", "-lto", "-fma=0", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        with _explained(nvjitlink.nvJitLinkError, architecture, nvjitlink, linker, "error_log"):
            nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, code, len(code), "numgemm")
            nvjitlink.complete(linker)
        return Compiled(_fetch(nvjitlink, linker, "linked_cubin"), _log(nvjitlink, linker, "info_log"))
    finally:
        nvjitlink.destroy(linker)


def _fetch(compiler: Any, handle: int, what: str) -> bytes:
    content = bytearray(getattr(compiler, f"get_{what}_size")(handle))
    getattr(compiler, f"get_{what}")(handle, content)
    return bytes(content)


def _log(compiler: Any, handle: int, what: str) -> str:
    return _fetch(compiler, handle, what).decode().rstrip("\0")


@contextlib.contextmanager
def _explained(failure: Any, architecture: str, compiler: Any, handle: int, log: str) -> Iterator[None]:
    try:
        yield
    except failure as error:
        reason = _log(compiler, handle, log)
        raise DeviceError(f"a kernel could not be built for {architecture}: {reason}") from error
