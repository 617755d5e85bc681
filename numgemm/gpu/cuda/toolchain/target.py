"""How NVVM spells the operations of a GPU kernel."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import BFLOAT16, FLOAT32, INT32, INT64, UINT16, UINT32, DType
from numgemm.gpu.common.kernel import LOCAL, GpuTarget, c_name
from numgemm.gpu.cuda.toolchain.assembly import PTX_TYPES, emit

_BYTE, _INT = ir.IntType(8), ir.IntType(32)
_AMPERE = (8, 0)
STARTS_EARLY = (9, 0)  # the first capability whose kernels can


class CudaTarget(GpuTarget):
    converts_float16 = True
    warp = 32

    def __init__(self, builder: ir.IRBuilder, block: ir.Value, capability: tuple[int, int]) -> None:
        super().__init__(builder, None)
        self._capability = capability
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

    def count_up(self, address: Value, amount: Value) -> Value:
        return emit("atom.global.add.u32 $0, [{0}], {1};", address, amount, results=[INT32])[0]

    def count_up_locally(self, offset: Value) -> Value:
        place = self._pointer(self.local_memory, offset, _INT)
        return Value(self.builder.atomic_rmw("add", place, _INT(1), "monotonic"), INT32)

    def exchange(self, word: Value, distance: Value) -> Value:
        return emit("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", word, distance, results=[UINT32])[0]

    def any_in_warp(self, condition: Value) -> Value:
        return condition.like(self.call("llvm.nvvm.vote.any.sync", condition.ir.type, _INT(-1), condition.ir))

    def ballot(self, condition: Value) -> Value:
        return Value(self.call("llvm.nvvm.vote.ballot.sync", _INT, _INT(-1), condition.ir), UINT32)

    def await_earlier_kernels(self) -> None:
        if self._capability >= STARTS_EARLY:
            emit("griddepcontrol.wait;")

    def let_next_kernel_start(self) -> None:
        if self._capability >= STARTS_EARLY:
            emit("griddepcontrol.launch_dependents;")

    def combine(self, op: str, x: Value, y: Value) -> Value:
        if op in ("max", "min") and x.dtype == FLOAT32 and self._capability >= _AMPERE:
            return emit(f"{op}.NaN.f32 $0, $1, $2;", x, y, results=[FLOAT32], pure=True)[0]
        return super().combine(op, x, y)

    def round_to_bfloat16(self, x: Value) -> Value | None:
        if x.lanes or self._capability < _AMPERE:
            return None
        # The conversion of a single value would wait for the unit that takes powers and roots.
        (pair,) = emit("cvt.rn.bf16x2.f32 $0, $1, $1;", x, results=[UINT32], pure=True)
        return cast(pair, UINT16).view(BFLOAT16)

    def round_pair(self, low: Value, high: Value, dtype: DType) -> Value | None:
        if self._capability < _AMPERE:
            return None
        text = f"cvt.rn.{PTX_TYPES[dtype.name]}x2.f32 $0, $2, $1;"
        return emit(text, low, high, results=[UINT32], pure=True)[0]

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
