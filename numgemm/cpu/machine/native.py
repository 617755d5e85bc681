"""Compiles pieces of kernel with Numba's code generator, and keeps them in memory and on disk.

A piece is one machine function of 64-bit integers. Pieces call each other by address, so each is
compiled once however many types, shapes and post-ops it is combined with.
"""

from __future__ import annotations

import inspect
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from llvmlite import binding, ir
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.registry import cpu_target

from numgemm.codegen.control import pointer
from numgemm.codegen.target import Target, builder, current
from numgemm.codegen.values import Value, ValueLike, as_value, llvm_type, shuffle
from numgemm.core import cache
from numgemm.core.dtypes import BFLOAT16, INT64
from numgemm.core.formula import Formula, is_private
from numgemm.cpu.machine.isa import VectorUnit
from numgemm.cpu.machine.processor import processor

_WORD = ir.IntType(64)

_AVX512_FLOAT_PARTS = {
    "fraction": ("reduce", 0b1001),
    "scale": ("scalef",),
    "exponent": ("getexp",),
    "mantissa": ("getmant", 0b1111),
}

# By the feature that has it, and the bytes of its vectors.
_LOOK_UPS = {
    ("avx2", 16): "llvm.x86.ssse3.pshuf.b.128",
    ("avx2", 32): "llvm.x86.avx2.pshuf.b",
    ("avx512bw", 64): "llvm.x86.avx512.pshuf.b.512",
    ("neon", 16): "llvm.aarch64.neon.tbl1.v16i8",
}


@dataclass(frozen=True)
class Piece(ABC):
    """One compiled function. Its fields are all that its code depends on, and are never run-time sizes."""

    unit: VectorUnit

    @property
    def formula(self) -> Formula:
        return ()

    @property
    def is_private(self) -> bool:
        """Whether it is kept off the disk."""
        return is_private(self.formula)

    @property
    def extensions(self) -> tuple[str, ...]:
        return ()

    @property
    def attributes(self) -> tuple[str, ...]:
        """The attributes that LLVM gives the function."""
        return ()

    @property
    @abstractmethod
    def emit(self) -> Callable[..., Value | None]:
        """A method that writes the body, given a `Value` for each argument. It may return a word."""


class CpuTarget(Target):
    def __init__(self, builder: ir.IRBuilder, context: Any, piece: Piece) -> None:
        super().__init__(builder, context)
        self.unit, self._extensions = piece.unit, piece.extensions
        self.converts_float16 = "f16c" in self.unit.features or "neon" in self.unit.features

    def fast(self, name: str, x: Value, *others: Value) -> Value | None:
        if name == "look_up":
            found = [_LOOK_UPS.get((feature, x.lanes)) for feature in self.unit.features]
            callee = next(filter(None, found), None)
            return x.like(self.call(callee, x.ir.type, others[0].ir, x.ir)) if callee else None
        if name not in _AVX512_FLOAT_PARTS or "avx512f" not in self.unit.features or not x.lanes:
            return None
        instruction, *modes = _AVX512_FLOAT_PARTS[name]
        lanes, word = self.unit.bytes // x.dtype.itemsize, ir.IntType(32)
        callee = f"llvm.x86.avx512.mask.{instruction}.{'ps' if lanes == 16 else 'pd'}.512"
        result = x
        for start in range(0, x.lanes, lanes):
            chosen = [min(start + lane, x.lanes - 1) for lane in range(lanes)]
            parts = [shuffle(value, chosen).ir for value in (x, *others)]
            unmasked = parts[0], ir.IntType(lanes)(-1), word(4)  # in the current rounding mode
            done = x.like(self.call(callee, parts[0].type, *parts, *map(word, modes), *unmasked))
            merged = [lane + x.lanes * (lane >= start) for lane in range(x.lanes)]
            result = shuffle(result, merged, shuffle(done, [lane % lanes for lane in range(x.lanes)]))
        return result

    def round_to_bfloat16(self, x: Value) -> Value | None:
        if "avx512bf16" not in self._extensions or x.lanes not in (16, 32):
            return None
        halves = (shuffle(x, range(start, start + 16)).ir for start in (x.lanes - 16, 0))
        rounded = self.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", llvm_type(BFLOAT16, 32), *halves)
        return shuffle(Value(rounded, BFLOAT16), range(x.lanes))

    def assembly(self, text: str, *arguments: Value) -> None:
        """Inline assembly that reads integer registers, as $0 and so on, and may touch any memory."""
        binding.initialize_native_asmparser()  # without it, LLVM aborts the process
        signature = ir.FunctionType(ir.VoidType(), [_WORD] * len(arguments))
        self.builder.asm(
            signature, text, "r," * len(arguments) + "~{memory}", [x.ir for x in arguments], True
        )

    def update(self, x: Value, text: str, *operands: Value) -> Value:
        """Inline assembly that changes the vector in $0. With `operands`, from $3, it has $1 to spare."""
        binding.initialize_native_asmparser()
        register, inputs = self.unit.constraint, [value.ir for value in (x, *operands)]
        outputs = [f"={register}", f"=&{register}"][: len(inputs)]
        signature = ir.FunctionType(
            ir.LiteralStructType([x.ir.type] * 2) if operands else x.ir.type, [value.type for value in inputs]
        )
        constraints = ",".join([*outputs, "0", *[register] * len(operands)])
        result = self.builder.asm(signature, text, constraints, inputs, True)
        return x.like(self.builder.extract_value(result, 0) if operands else result)


def target() -> CpuTarget:
    return cast(CpuTarget, current())


def pinned(x: Value) -> Value:
    """The same vector. LLVM can neither regroup arithmetic across it, nor change the order of two such."""
    return target().update(x, "") if target().unit.constraint else x


def call(address: Value, *arguments: ValueLike) -> Value:
    """Call the piece, or the function of words, at a run-time address."""
    signature = ir.FunctionType(_WORD, [_WORD] * len(arguments))
    return Value(builder().call(pointer(address, signature), [as_value(x).ir for x in arguments]), INT64)


def call_external(name: str, *arguments: ValueLike) -> Value:
    """Call a function of C, or of Python's C API, whose arguments and result fit in words."""
    return Value(target().call(name, _WORD, *(as_value(argument).ir for argument in arguments)), INT64)


def stack(size: int) -> Value:
    """The address of `size` bytes in this function's frame, at the start of a cache line."""
    with builder().goto_entry_block():
        memory = builder().alloca(ir.ArrayType(ir.IntType(8), size))
        memory.align = 64
        return Value(builder().ptrtoint(memory, _WORD), INT64)


def write_function(piece: Piece, module: ir.Module, name: str, processor_features: str) -> None:
    arity = len(inspect.signature(piece.emit).parameters)
    function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * arity), name)
    unit = piece.unit
    off = [f"-{feature}" for feature in unit.without if f"+{feature}" in processor_features]
    on = [f"+{feature}" for feature in (*unit.features, *piece.extensions)]
    if features := ",".join(filter(None, [processor_features, *off, *on])):
        set.add(function.attributes, f'"target-features"="{features}"')  # llvmlite's `add` knows no such name
    for attribute in ("nounwind", *piece.attributes):
        function.attributes.add(attribute)
    entry, body = function.append_basic_block("entry"), function.append_basic_block("body")
    ir.IRBuilder(entry).branch(body)
    with CpuTarget(ir.IRBuilder(body), cpu_target.target_context, piece).emitting():
        result = piece.emit(*(Value(argument, INT64) for argument in function.args))
        builder().ret(_WORD(0) if result is None else result.ir)


class _Library(JITCodeLibrary):
    """Runs LLVM's optimiser once. Numba's three runs serve to prune reference counts, which pieces lack."""

    if hasattr(JITCPUCodegen, "_pass_builder"):  # in older releases the first two runs are short

        def _optimize_functions(self, module: binding.ModuleRef) -> None:
            pass

        def _optimize_final_module(self) -> None:
            passes = self.codegen._pass_builder()
            passes.getModulePassManager().run(self._final_module, passes)


def address(piece: Piece) -> int:
    return cache.once(piece, lambda: _load(piece))[0]


def _load(piece: Piece) -> tuple[int, Any]:
    """The piece's address, and the library that keeps its code alive."""
    context = cpu_target.target_context
    name = f"numgemm_{type(piece).__name__}_{cache.digest((piece, processor()))}"
    libraries = []

    def compile_() -> bytes:
        library = _Library(context.codegen(), name)
        library.enable_object_caching()
        module = library.create_ir_module(name)
        with context.push_code_library(library):  # Numba's `math` functions link themselves into it
            write_function(piece, module, name, processor()[2])
        library.add_ir_module(module)
        library.finalize()
        libraries.append(library)
        return b"" if piece.is_private else pickle.dumps(library.serialize_using_object_code())

    code = compile_() if piece.is_private else cache.stored(name, compile_)
    library = libraries[0] if libraries else context.codegen().unserialize_library(pickle.loads(code))
    return library.get_pointer_to_function(name), library
