"""NVIDIA's `mma.sync` instructions, which every GPU from compute capability 7.5 has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from numgemm.codegen.convert import cast
from numgemm.codegen.values import Value, llvm_type
from numgemm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32
from numgemm.gpu.common.kernel import GpuTarget
from numgemm.gpu.cuda.toolchain.assembly import emit
from numgemm.gpu.cuda.toolchain.compiler import Capability
from numgemm.gpu.matrix.family import MatrixProducts
from numgemm.gpu.matrix.instructions import Instruction

_TURING, _AMPERE = (7, 5), (8, 0)
_NAMES = {FLOAT32: "f32", INT32: "s32", FLOAT16: "f16", BFLOAT16: "bf16", INT8: "s8", UINT8: "u8"}
_BYTES = [(INT32, a, b) for a in (INT8, UINT8) for b in (INT8, UINT8)]

# The blocks in a fragment's registers, as the PTX manual's "Matrix Fragments" sections give them.
_ONE, _TALL, _DEEP = ((0, 0),), ((0, 0), (1, 0)), ((0, 0), (0, 1))
_SQUARE = ((0, 0), (1, 0), (0, 1), (1, 1))

# The least capability, the shape, the types, and the fragments of `a`, `b` and the sums. The best is first.
_TABLE = (
    (_AMPERE, "m16n8k16", [(FLOAT32, x, x) for x in (FLOAT16, BFLOAT16)], (_SQUARE, _DEEP, _TALL)),
    (_AMPERE, "m16n8k32", _BYTES, (_SQUARE, _DEEP, _TALL)),
    (_TURING, "m16n8k8", [(FLOAT32, FLOAT16, FLOAT16)], (_TALL, _ONE, _TALL)),
    (_TURING, "m8n8k16", _BYTES, (_ONE, _ONE, _ONE)),
)


def _shared(gpu: GpuTarget, offset: Value) -> Value:
    return Value(gpu.builder.ptrtoint(gpu.local_memory, llvm_type(INT32)), INT32) + offset


@dataclass(frozen=True)
class Mma(Instruction):
    shape: str

    def multiply(self, sums: Sequence[Value], a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        names = (f"${index}" for index in itertools.count())
        total, left, right = ("{" + ", ".join(itertools.islice(names, len(x))) + "}" for x in (sums, a, b))
        types = ".".join(_NAMES[dtype] for dtype in (*self.types, self.types[0]))
        text = f"mma.sync.aligned.{self.shape}.row.col.{types} {total}, {left}, {right}, {total};"
        return emit(text, *a, *b, updated=sums)

    def place_of_sums(self, lane: Value) -> tuple[Value, Value]:
        return lane // 4, lane % 4 * 2

    def load_blocks(self, gpu: GpuTarget, offset: Value, transposes: bool) -> list[Value]:
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16"
        return emit(name + " {$0, $1, $2, $3}, [{0}];", _shared(gpu, offset), results=[UINT32] * 4)

    def start_copy(self, gpu: GpuTarget, offset: Value, source: Value, size: Value, wanted: Value) -> None:
        text = (
            "{ .reg .pred wanted; setp.ne.u32 wanted, {3}, 0; "
            "@wanted cp.async.cg.shared.global [{0}], [{1}], 16, {2}; }"
        )
        emit(text, _shared(gpu, offset), source, size, cast(wanted, INT32))

    def await_copies(self, pending: int) -> None:
        emit(f"cp.async.commit_group; cp.async.wait_group {pending};")


@functools.cache
def family(capability: Capability) -> MatrixProducts:
    instructions = [
        Mma(types, a, b, sums, capability >= _AMPERE, shape)
        for least, shape, all_types, (a, b, sums) in _TABLE
        for types in all_types
        if capability >= least
    ]
    return MatrixProducts("sm_{}{} mma".format(*capability), tuple(instructions))
