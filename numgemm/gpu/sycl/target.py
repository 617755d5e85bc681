"""How SPIR-V spells the operations of a GPU kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir

from numgemm.codegen.control import pointer
from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value
from numgemm.core.dtypes import FLOAT32, INT32, INT64, UINT32
from numgemm.core.strides import ceil_div
from numgemm.gpu.common.kernel import GLOBAL, LOCAL, GpuTarget, c_name

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_LOCAL_FENCE, _GLOBAL_FENCE = 1, 2


class SyclTarget(GpuTarget):
    """Calls OpenCL C's built-in functions by their mangled names, which the SPIR-V translator knows."""

    def __init__(
        self, builder: ir.IRBuilder, entry: str, block: ir.Value, first_group: ir.Value, local_bytes: int
    ) -> None:
        super().__init__(builder, None)
        self.parameters = builder.bitcast(block, _BYTE.as_pointer(GLOBAL))
        self._first_group = Value(first_group, INT64)
        # No group is negative. The block comes first, so that what it uses holds no register afterwards.
        with builder.if_then(builder.icmp_signed("<", first_group, _LONG(0))):
            self._never_run = builder.block
        if local_bytes:
            words = ir.ArrayType(_LONG, ceil_div(local_bytes, 8))
            # PoCL gives each group its own copy only of a variable that is named after the entry.
            shared = ir.GlobalVariable(builder.module, words, f"{entry}.local_memory", LOCAL)
            shared.linkage, shared.align, shared.initializer = (
                "internal",
                16,
                ir.Constant(words, ir.Undefined),
            )
            self.local_memory = builder.bitcast(shared, _BYTE.as_pointer(LOCAL))

    def use(self, pointers: Iterable[ir.Value]) -> None:
        """Keeps a compiler from dropping these arguments."""
        with self.builder.goto_block(self._never_run):
            for argument in pointers:
                self.builder.store(_BYTE(0), argument)

    def built_in(self, name: str, codes: str, result: ir.Type, *arguments: ir.Value, effect: str = "") -> Any:
        call = self.call(f"_Z{len(name)}{name}{codes}", result, *arguments)
        call.cconv = call.callee.calling_convention = "spir_func"
        for attribute in ("nounwind", effect or "readnone"):
            call.callee.attributes.add(attribute)
        return call

    def thread(self) -> Value:
        return cast(Value(self.built_in("get_local_id", "j", _LONG, _INT(0)), INT64), INT32)

    def group(self) -> Value:
        return self._first_group + Value(self.built_in("get_group_id", "j", _LONG, _INT(0)), INT64)

    def barrier(self) -> None:
        self.built_in("barrier", "j", ir.VoidType(), _INT(_LOCAL_FENCE), effect="noduplicate")

    def global_barrier(self) -> None:
        self.built_in("barrier", "j", ir.VoidType(), _INT(_LOCAL_FENCE | _GLOBAL_FENCE), effect="noduplicate")

    def count_up(self, address: Value, amount: Value) -> Value:
        return self._atomic_add(pointer(address, _INT, GLOBAL), GLOBAL, amount.ir)

    def count_up_locally(self, offset: Value) -> Value:
        return self._atomic_add(self._pointer(self.local_memory, offset, _INT), LOCAL, _INT(1))

    def _atomic_add(self, place: ir.Value, space: int, amount: ir.Value) -> Value:
        codes = f"PU3AS{space}Vii"
        return Value(self.built_in("atomic_add", codes, _INT, place, amount, effect="nounwind"), INT32)

    def exchange(self, word: Value, distance: Value) -> Value:
        arguments = word.ir, distance.ir
        return word.like(self.built_in("sub_group_shuffle_xor", "jj", _INT, *arguments, effect="convergent"))

    def any_in_warp(self, condition: Value) -> Value:
        return self._of_sub_group("any", cast(condition, INT32)) != 0

    def ballot(self, condition: Value) -> Value:
        return self._of_sub_group("reduce_add", cast(condition, INT32) << self.thread() % self.warp).view(
            UINT32
        )

    def _of_sub_group(self, name: str, x: Value) -> Value:
        return x.like(self.built_in(f"sub_group_{name}", "i", _INT, x.ir, effect="convergent"))

    def anew(self, x: Value, counter: Value) -> Value:
        """Intel's compiler hoists all that it can. It cannot tell that this adds 0."""
        return x + cast(counter >> 63, x.dtype)

    def intrinsic(self, name: str, x: Value, *others: Value) -> Value:
        return self._maths("fma" if name == "fmuladd" else name, x, *others)

    def library(self, function: Callable[..., float], x: Value, *others: Value) -> Value:
        return self._maths(c_name(function), x, *others)

    def _maths(self, name: str, x: Value, *others: Value) -> Value:
        codes = ("f" if x.dtype == FLOAT32 else "d") * (1 + len(others))
        return x.like(self.built_in(name, codes, x.ir.type, x.ir, *(other.ir for other in others)))
