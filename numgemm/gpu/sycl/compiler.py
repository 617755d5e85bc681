"""Compiles a kernel to SPIR-V with numba-dpex."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Hashable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numgemm.core.errors import DeviceError
from numgemm.gpu.common.binaries import installed_version
from numgemm.gpu.common.kernel import GLOBAL, Kernel
from numgemm.gpu.sycl import runtime, spirv
from numgemm.gpu.sycl.target import SyclTarget

# The settings that reach the code: each one's name in numba-dpex, its variable and its default.
_SETTINGS = (
    ("DPEX_OPT", "NUMBA_DPEX_OPT", 2),
    ("INLINE_THRESHOLD", "NUMBA_DPEX_INLINE_THRESHOLD", 2),
    ("DEBUG", "NUMBA_DPEX_DEBUG", 0),
    ("DEBUGINFO_DEFAULT", "NUMBA_DPEX_DEBUGINFO", 0),
)


def toolchain() -> Hashable:
    """Describes numba-dpex and the SPIR-V translator, whether or not they have been imported."""
    config = sys.modules.get("numba_dpex.core.config")
    settings = tuple(
        str(getattr(config, name, os.environ.get(variable, default))) for name, variable, default in _SETTINGS
    )
    return installed_version("numba-dpex"), installed_version("dpcpp-llvm-spirv"), settings


def compile_kernel(kernel: Kernel, queue: Any) -> spirv.Module:
    """Compiles with numba-dpex, which passes the table as an array. So the table holds the whole block."""
    runtime.dpctl()
    try:
        dpex = importlib.import_module("numba_dpex")
    except ImportError as error:
        raise DeviceError(f"{runtime.INSTALL}: {error}") from error

    @intrinsic(target="spirv")
    def body(typing_context: Any, block: Any, first_group: Any, pointers: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            data = context.make_array(block)(context, builder, arguments[0]).data
            name = f"{builder.function.name}dpex_kernel"  # of the entry that numba-dpex wraps this in
            unpacked = cgutils.unpack_tuple(builder, arguments[2])
            target = SyclTarget(builder, name, data, arguments[1], kernel.needs.local_bytes)
            with target.emitting():
                kernel.emit(target)
            target.use(unpacked)
            return context.get_dummy_value()

        return types.void(block, first_group, pointers), generate

    def entry(block: Any, first_group: Any, pointers: Any) -> None:
        body(block, first_group, pointers)  # type: ignore[call-arg]

    entry.__qualname__ = kernel.name  # numba-dpex's own name for it starts with this.
    block_type = dpex.USMNdArray(1, "C", types.uint8, queue=dpex.DpctlSyclQueue(queue))
    addresses = spirv.addresses_of(kernel)
    pointers = types.UniTuple(types.CPointer(types.uint8, addrspace=GLOBAL), spirv.count_pointers(addresses))
    dispatcher = dpex.kernel(types.void(block_type, types.int64, pointers), error_model="numpy")(entry)
    (compiled,) = dispatcher.overloads.values()
    name, code = compiled.kernel_device_ir_module
    return spirv.Module(code, name, (), (0, kernel.needs.parameter_bytes), addresses)
