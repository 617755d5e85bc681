"""Inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, ValueLike, constant, llvm_type
from numgemm.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT16, UINT32, DType
from numgemm.gpu.common.kernel import GpuTarget

PTX_TYPES = {
    "float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int32": "s32", "int8": "s8", "uint8": "u8", "bool": "u8",
}  # fmt: skip
_CONSTRAINTS = {UINT16: "h", INT32: "r", UINT32: "r", INT64: "l", FLOAT32: "f", FLOAT64: "d"}


def shared_start(gpu: GpuTarget) -> Value:
    """The address that instructions on shared memory know its first byte by."""
    return Value(gpu.builder.ptrtoint(gpu.local_memory, llvm_type(INT32)), INT32)


def emit(
    text: str,
    *operands: ValueLike,
    results: Sequence[DType] = (),
    updated: Sequence[Value] = (),
    pure: bool = False,
) -> list[Value]:
    """In `text`, `{0}`... are the operands and `$0`... the results, or the values updated in place.

    Unless it is pure, it stays in order with all other accesses to memory.
    """
    dtypes = [*results, *(value.dtype for value in updated)]
    inputs = [x if isinstance(x, Value) else constant(x, INT32) for x in operands]
    constraints = [
        *(f"={_CONSTRAINTS[dtype]}" for dtype in dtypes),
        *(_CONSTRAINTS[value.dtype] for value in inputs),
        *map(str, range(len(updated))),
        *([] if pure else ["~{memory}"]),
    ]
    for index in range(len(inputs)):
        text = text.replace(f"{{{index}}}", f"${len(dtypes) + index}")
    types = [llvm_type(dtype) for dtype in dtypes]
    returned = ir.LiteralStructType(types) if len(types) > 1 else types[0] if types else ir.VoidType()
    arguments = [value.ir for value in (*inputs, *updated)]
    signature = ir.FunctionType(returned, [argument.type for argument in arguments])
    assembly = ir.InlineAsm(signature, text, ",".join(constraints), side_effect=not pure)
    call = builder().call(assembly, arguments, attrs=("readnone",) if pure else ("convergent",))
    if len(dtypes) == 1:
        return [Value(call, dtypes[0])]
    return [Value(builder().extract_value(call, index), dtype) for index, dtype in enumerate(dtypes)]
