"""How NVVM spells the operations of a GPU kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numgemm.codegen.control import pointer
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import FLOAT32, INT32, INT64, UINT32
from numgemm.gpu.common.kernel import GLOBAL, LOCAL, GpuTarget, c_name

_BYTE, _INT = ir.IntType(8), ir.IntType(32)


class CudaTarget(GpuTarget):
    converts_float16 = True

    def __init__(self, builder: ir.IRBuilder, context: Any, block: ir.Value) -> None:
        super().__init__(builder, context)
        self.parameters = builder.bitcast(block, _BYTE.as_pointer())
        # An external array of no length is the dynamic shared memory, which may pass 48 KB.
        shared = ir.GlobalVariable(builder.module, ir.ArrayType(_BYTE, 0), "local_memory", LOCAL)
        shared.linkage, shared.align = "external", 1024
        self.local_memory = builder.bitcast(shared, _BYTE.as_pointer(LOCAL))

    def register(self, name: str) -> Value:
        """One of PTX's 32-bit special registers, such as `nctaid.x`."""
        return Value(self.call(f"llvm.nvvm.read.ptx.sreg.{name}", _INT), INT32)

    def thread(self) -> Value:
        return self.register("tid.x")

    def group(self) -> Value:
        return cast(self.register("ctaid.x").view(UINT32), INT64)

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier0", ir.VoidType())

    def atomic_maximum(self, address: Value, value: Value) -> None:
        self.builder.atomic_rmw("umax", pointer(address, _INT, GLOBAL), value.ir, "monotonic")

    def intrinsic(self, name: str, x: Value, *others: Value) -> Value:
        if name in ("fma", "fmuladd"):
            return super().intrinsic("fma", x, *others)
        return self._libdevice(name, x, *others)

    def library(self, function: Callable[..., float], x: Value, *others: Value) -> Value:
        return self._libdevice(c_name(function), x, *others)

    def fast(self, name: str, x: Value, *others: Value) -> Value | None:
        if x.dtype != FLOAT32 or name not in ("exp2", "reciprocal"):
            return None
        if name == "exp2":
            return x.like(self.call("llvm.nvvm.ex2.approx.ftz.f", x.ir.type, x.ir))
        # NVVM has no intrinsic for the reciprocal, but the assembler makes this division one.
        return x.like(self.call("llvm.nvvm.div.approx.ftz.f", x.ir.type, x.ir.type(1.0), x.ir))

    def _libdevice(self, name: str, x: Value, *others: Value) -> Value:
        suffix = "f" if x.dtype == FLOAT32 else ""
        return x.like(self.call(f"__nv_{name}{suffix}", x.ir.type, x.ir, *(other.ir for other in others)))
