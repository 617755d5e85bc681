"""XMX's built-in functions for a device that lacks them.

They follow the text of `cl_intel_subgroup_matrix_multiply_accumulate` 1.1.0: its list of functions, and its
coding sample. They get a function's name and arguments, and know nothing of the kernel's table.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from llvmlite import ir

from numgemm.codegen.control import Variable, loop
from numgemm.codegen.convert import cast
from numgemm.codegen.target import builder, current
from numgemm.codegen.values import Value, constant
from numgemm.core.dtypes import BY_NAME, INT32, UINT32
from numgemm.gpu.sycl.xmx import Xmx

COMPONENTS = {"i8": "int8", "u8": "uint8", "f16": "float16", "bf16": "bfloat16"}

# The text's functions with M = 8: the types of `a` at sub-group sizes 8 and 16, of `b` and of `acc`.
FUNCTIONS = {
    "i8_i8_matrix_mad_k32": ({8: "int", 16: "short"}, "int", "int"),
    "i8_u8_matrix_mad_k32": ({8: "int", 16: "short"}, "uint", "int"),
    "u8_i8_matrix_mad_k32": ({8: "uint", 16: "ushort"}, "int", "int"),
    "u8_u8_matrix_mad_k32": ({8: "uint", 16: "ushort"}, "uint", "int"),
    "bf16_bf16_matrix_mad_k16": ({8: "int", 16: "short"}, "int", "float"),
    "f16_f16_matrix_mad_k16": ({8: "int", 16: "short"}, "int", "float"),
}
LETTERS = {"s": "short", "t": "ushort", "i": "int", "j": "uint", "f": "float"}
LLVM = {"short": "i16", "ushort": "i16", "int": "i32", "uint": "i32", "float": "float"}


def _demangled(codes):
    seen, types = [], []
    for letter, earlier in re.findall(r"Dv8_(.)|S(\d?)_", codes):
        seen += [LETTERS[letter]] if letter else []
        types.append(seen[-1] if letter else seen[int(earlier or -1) + 1])
    return types


def _element(vector, index):
    return vector.like(builder().extract_element(vector.ir, index.ir))


def _component(word, index, dtype, wanted):
    """As `as_char4(word)[index]` does: the first is in the lowest bits."""
    bits = cast(word >> cast(index * (8 * dtype.itemsize), UINT32), BY_NAME[f"uint{8 * dtype.itemsize}"])
    return cast(bits.view(dtype), wanted)


def _broadcast(word, item):
    call = current().built_in(
        "sub_group_broadcast", "jj", word.ir.type, word.ir, item.ir, effect="convergent"
    )
    return word.like(call)


def matrix_mad(name, codes, a, b, acc, sub_group):
    name = name.removeprefix("intel_sub_group_")
    by_size, *others = FUNCTIONS[name]
    declared = [by_size[sub_group], *others]
    assert _demangled(codes) == declared
    assert [str(x.ir.type) for x in (a, b, acc)] == [f"<8 x {LLVM[x]}>" for x in declared]
    a_type, b_type = (BY_NAME[COMPONENTS[x]] for x in name.split("_")[:2])
    depth = int(name.rpartition("k")[2])

    # A work item gives K / size neighbouring elements of each row of `a`, and all of one column of `b`.
    in_item, in_word, result = depth // sub_group, 4 // b_type.itemsize, Variable(acc)
    for row in loop(constant(0, INT32), 8):
        own, total = _element(a, row), Variable(_element(acc, row))
        own = cast(own.view(BY_NAME[f"uint{8 * own.dtype.itemsize}"]), UINT32)
        for k in loop(constant(0, INT32), depth):
            x = _component(_broadcast(own, k // in_item), k % in_item, a_type, acc.dtype)
            total.value += x * _component(_element(b, k // in_word), k % in_word, b_type, acc.dtype)
        result.value = Value(builder().insert_element(result.value.ir, total.value.ir, row.ir), acc.dtype)
    return result.value


@dataclass(frozen=True)
class Emulated(Xmx):
    # Kernels on disk are named by their fields, and by the package's sources only.
    source: str = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    def call(self, name, codes, a, b, sums):
        """One function for all calls, which takes the driver a fraction of the time to build."""
        caller, operands = builder(), (a, b, sums)
        if not (function := caller.module.globals.get("emulated")):
            signature = ir.FunctionType(sums.ir.type, [x.ir.type for x in operands])
            function = ir.Function(caller.module, signature, "emulated")
            function.calling_convention, function.linkage = "spir_func", "internal"
            function.attributes.add("noinline")
            function.attributes.add("convergent")
            variables, body = function.append_basic_block(), function.append_basic_block()
            ir.IRBuilder(variables).branch(body)
            current().builder = ir.IRBuilder(body)
            arguments = map(Value.like, operands, function.args)
            builder().ret(matrix_mad(name, codes, *arguments, self.warp).ir)
            current().builder = caller
        return sums.like(caller.call(function, [x.ir for x in operands]))


@dataclass(frozen=True)
class Wrong(Emulated):
    def call(self, name, codes, a, b, sums):
        return super().call(name, codes, a, b >> 8, sums)
