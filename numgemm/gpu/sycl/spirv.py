"""Compiles a kernel to SPIR-V with llvmlite. This needs no device and none of Intel's packages.

The parameter block reaches a kernel in two parts. Addresses and numbers change from call to call, so they
are the kernel's arguments, one for each word that it reads. Sizes and strides do not, and they are indexed
at run time, for which an Intel GPU would copy an argument to each thread's private memory. They are read
from a table on the device, which all launches with those sizes share.

A driver knows only of the memory that pointer arguments name, and Level Zero may leave any other stale. So a
kernel also takes a pointer for each word that could be an address.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Sized
from pathlib import Path
from typing import NamedTuple

import llvmlite
from llvmlite import ir

from numgemm.codegen.values import Value, ValueLike, llvm_type
from numgemm.core.dtypes import BOOL, INT64, DType
from numgemm.core.errors import DeviceError
from numgemm.gpu.common.kernel import GLOBAL, WORD, Kernel, Needs
from numgemm.gpu.sycl.target import SyclTarget

_TRIPLE = "spirv64-unknown-unknown"
_LONG = ir.IntType(64)
_POINTER = ir.IntType(8).as_pointer(GLOBAL)
# Every OpenCL device takes 1024 bytes of arguments. The table and the first group take up to six words.
MOST_WORDS = 1024 // WORD - 6

# Each module gets a new process. LLVM's SPIR-V back end remembers the labels of earlier modules by their
# addresses, even in a new target machine. Where one recurs, it writes invalid code, which crashes the driver.
_TRANSLATOR = """
import sys
sys.path.append(sys.argv[1])
from llvmlite import binding
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
module = binding.parse_assembly(sys.stdin.read())
module.verify()
machine = binding.Target.from_triple(module.triple).create_target_machine(opt=0, codemodel="default")
sys.stdout.buffer.write(machine.emit_object(module))
"""


class Module(NamedTuple):
    """A compiled kernel. Its entry takes the table, the first group's index, `words`, and then `pointers`."""

    code: bytes
    entry: str
    words: tuple[int, ...]  # indices into the block
    table: tuple[int, int]  # the bytes of the block that the table must hold, in their places: start and stop
    addresses: tuple[int, ...]  # the words that it reads and that could be one, also as indices

    @property
    def pointers(self) -> int:
        return count_pointers(self.addresses)


def count_pointers(addresses: Sized) -> int:
    return min(len(addresses), MOST_WORDS)


class _Builder(ir.IRBuilder):
    def trunc(self, value: ir.Value, type_: ir.Type, name: str = "") -> ir.Value:
        """LLVM's back end folds a widening of this into an `and` of unlike widths, which is invalid."""
        return self.or_(super().trunc(value, type_), ir.Constant(type_, None), name)


class _Target(SyclTarget):
    def __init__(self, builder: ir.IRBuilder, needs: Needs, most_words: int) -> None:
        table, first_group = builder.function.args
        super().__init__(builder, builder.function.name, table, first_group, needs.local_bytes)
        self._most_words = most_words
        self.addresses: set[int] = set()
        self.words: dict[int, ir.Argument] = {}
        self.parts: set[range] = set()
        self._whole = range(needs.parameter_bytes)

    def add_argument(self, type_: ir.Type) -> ir.Argument:
        argument = ir.Argument(self.builder.function, type_)
        self.builder.function.args += (argument,)
        return argument

    def parameter(self, offset: ValueLike, dtype: DType = INT64) -> Value:
        if dtype == BOOL:
            return super().parameter(offset, dtype)
        if isinstance(offset, int) and dtype == INT64:
            self.addresses.add(offset // WORD)
        if not isinstance(offset, int) or (
            offset // WORD not in self.words and len(self.words) >= self._most_words
        ):
            return self.fixed_parameter(self._whole, offset, dtype)
        builder, (word, byte) = self.builder, divmod(offset, WORD)
        if word not in self.words:
            self.words[word] = self.add_argument(_LONG)
        bits = builder.lshr(self.words[word], _LONG(8 * byte)) if byte else self.words[word]
        return Value(
            builder.bitcast(builder.trunc(bits, ir.IntType(8 * dtype.itemsize)), llvm_type(dtype)), dtype
        )

    def fixed_parameter(self, part: range, offset: ValueLike, dtype: DType) -> Value:
        self.parts.add(part)
        return super().parameter(offset, dtype)


def addresses_of(kernel: Kernel) -> tuple[int, ...]:
    return tuple(_emit(kernel, 0).addresses)


def compile_kernel(kernel: Kernel) -> Module:
    target = _emit(kernel, MOST_WORDS)
    room = MOST_WORDS - count_pointers(target.addresses)
    if len(target.words) > room:  # words can go to the table, and pointers cannot
        target = _emit(kernel, room)
    parts, entry = target.parts or {range(0)}, target.builder.function
    table = min(part.start for part in parts), max(part.stop for part in parts)
    return Module(_assemble(entry.module), entry.name, tuple(target.words), table, tuple(target.addresses))


def _emit(kernel: Kernel, most_words: int) -> _Target:
    module = ir.Module()
    module.triple = _TRIPLE
    signature = ir.FunctionType(ir.VoidType(), [_POINTER, _LONG])
    entry = ir.Function(module, signature, kernel.name)
    entry.calling_convention = "spir_kernel"
    entry.args[0].add_attribute("noalias")
    variables, body = entry.append_basic_block(), entry.append_basic_block()
    ir.IRBuilder(variables).branch(body)
    target = _Target(_Builder(body), kernel.needs, most_words)
    with target.emitting():
        kernel.emit(target)
    target.use([target.add_argument(_POINTER) for _ in range(count_pointers(target.addresses))])
    target.builder.ret_void()
    return target


def _assemble(module: ir.Module) -> bytes:
    """Translates to SPIR-V without optimising, since every driver optimises for its own device."""
    command = [sys.executable, "-P", "-c", _TRANSLATOR, str(Path(llvmlite.__file__).parents[1])]
    run = subprocess.run(command, input=str(module).encode(), capture_output=True)
    if run.returncode:
        raise DeviceError(
            f"a kernel could not be translated to SPIR-V: {run.stderr.decode(errors='replace')}"
        )
    return run.stdout
