"""Runs tapes natively: from sizes to the words that a planner would have written for them.

The tapes of one planner agree up to the first guard that went another way. So they form a tree: a guard that
fails leads on into the tape that was recorded when it did, and no arithmetic is done twice.
"""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from numgemm.codegen.control import Variable, branch, choose, loop, repeat_while, when
from numgemm.codegen.target import builder
from numgemm.codegen.values import Value, constant, maximum, minimum, select
from numgemm.core.dtypes import BOOL
from numgemm.core.sizes import LITERAL, Instruction, Op, Size, Table, Tape, value_of
from numgemm.cpu.machine.isa import PORTABLE
from numgemm.cpu.machine.native import Piece, call_external
from numgemm.cpu.runtime.entry import builtin, content, length
from numgemm.cpu.runtime.job import WORD, Words

# An instruction's words. The last is the address of the one to go on with if it fails, or 0.
_OP, _X, _Y, _RESULT, _DETOUR, _INSTRUCTION_WORDS = range(6)

_LOWEST = -(2**63)


def _interpret(first: Value, registers: Words) -> Value:
    """Gives the address of the `END` that it reaches, or of the instruction that fails with no detour."""
    place, goes_on = Variable(first), Variable(constant(1, BOOL))
    with repeat_while(lambda: goes_on.value):
        words = Words(place.value)
        is_literal = words[_OP] >= LITERAL
        x, y = (
            registers[words[_X]],
            select(is_literal, words[_Y], registers[select(is_literal, 0, words[_Y])]),
        )
        result, fails = _apply(words[_OP] % LITERAL, x, y)
        registers[words[_RESULT]] = result
        place.value += _INSTRUCTION_WORDS * WORD
        with when(fails, likely=False):
            goes_on.value = words[_DETOUR] != 0
            place.value = select(goes_on.value, words[_DETOUR], words.address)
    return place.value


def _apply(op: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """The result, and whether the instruction fails. Arithmetic fails where Python's would leave 64 bits."""
    never = constant(0, BOOL)

    def checked(name: str) -> tuple[Value, Value]:
        pair = getattr(builder(), f"s{name}_with_overflow")(x.ir, y.ir)
        result = x.like(builder().extract_value(pair, 0))
        return result, Value(builder().extract_value(pair, 1), BOOL) | (result == _LOWEST)

    def divided() -> tuple[Value, Value]:
        """The quotient and remainder, rounded down as in Python."""
        divisor = select(y == 0, 1, y)
        quotient = x.like(builder().sdiv(x.ir, divisor.ir))
        quotient -= select((quotient * divisor != x) & ((x ^ divisor) < 0), 1, 0)
        return quotient, x - quotient * divisor

    cases: dict[Op, Callable[[], tuple[Value, Value]]] = {
        Op.SET: lambda: (y, never),
        Op.ADD: lambda: checked("add"),
        Op.SUBTRACT: lambda: checked("sub"),
        Op.MULTIPLY: lambda: checked("mul"),
        Op.DIVIDE: lambda: (divided()[0], y == 0),
        Op.REMAINDER: lambda: (divided()[1], y == 0),
        Op.AND: lambda: (x & y, x & y == _LOWEST),
        Op.OR: lambda: (x | y, never),
        Op.LEAST: lambda: (minimum(x, y), never),
        Op.GREATEST: lambda: (maximum(x, y), never),
        Op.LOOK_UP: lambda: (entry := Words(y).read(x), entry == 0),
        Op.IS_LESS: lambda: (x, x >= y),
        Op.IS_NOT_LESS: lambda: (x, x < y),
        Op.IS_EQUAL: lambda: (x, x != y),
        Op.IS_UNEQUAL: lambda: (x, x == y),
    }
    result, fails = Variable(x), Variable(~never)  # as `END` leaves them
    switch = builder().switch(op.ir, done := builder().append_basic_block("applied"))
    for code, emit in cases.items():
        switch.add_case(ir.IntType(64)(int(code)), block := builder().append_basic_block(code.name))
        builder().position_at_end(block)
        result.value, fails.value = emit()
        builder().branch(done)
    builder().position_at_end(done)
    return result.value, fails.value


class Evaluation:
    """Emits a run of the tree that starts at `root`, on `count` inputs."""

    def __init__(self, root: Value, inputs: Words, count: Value, registers: Words) -> None:
        is_held = Variable(constant(1, BOOL))
        for index in loop(0, count):
            registers[index] = inputs[index]
            is_held.value &= inputs[index] != _LOWEST
        self._registers = registers
        self.stop = choose(is_held.value, lambda: _interpret(root, registers), lambda: root)
        self.has_ended = is_held.value & (Words(self.stop)[_OP] == Op.END + LITERAL)

    # An `END` has the address of its output: the count of words and of patches, and then those.

    @property
    def words(self) -> Value:
        return Words(Words(self.stop)[_Y])[0]

    def write(self, target: Words) -> None:
        output, count = Words(Words(self.stop)[_Y]), self.words
        call_external("memcpy", target.address, output.address + 2 * WORD, count * WORD)
        for patch in loop(count + 2, count + 2 + 2 * output[1], 2):
            target[output[patch]] = self._registers[output[patch + 1]]


@dataclass(frozen=True)
class EvaluateTapes(Piece):
    """A built-in function of `(header, inputs)`. It gives the output's bytes, or the address of a failure.

    The header is the address of the tree's root and of its count of registers. The inputs are bytes.
    """

    def emit(self, none: Value, arguments: Value, count: Value) -> Value:
        header, inputs = Words(call_external("PyLong_AsVoidPtr", Words(arguments)[0])), Words(arguments)[1]
        registers, result = Words(call_external("PyMem_Malloc", header[1] * WORD)), Variable(0)

        def evaluate() -> None:
            run = Evaluation(header[0], Words(content(inputs)), length(inputs) // WORD, registers)
            result.value = choose(
                run.has_ended,
                lambda: call_external("PyBytes_FromStringAndSize", 0, run.words * WORD),
                lambda: call_external("PyLong_FromSsize_t", run.stop),
            )
            with when(run.has_ended & (result.value != 0)):
                run.write(Words(content(result.value)))
            call_external("PyMem_Free", registers.address)

        branch(registers.address != 0, evaluate, lambda: call_external("PyErr_NoMemory"))
        return result.value


@functools.cache
def evaluator() -> Callable[[int, bytes], bytes | int]:
    return builtin(EvaluateTapes(PORTABLE), None)


def _address(words: array.array[int]) -> int:
    return words.buffer_info()[0]


class TapeTree:
    """Native code may run it while a tape is added, since nothing moves."""

    def __init__(self, inputs: int) -> None:
        self._tapes: list[tuple[array.array[int], array.array[int]]] = []  # the instructions and the output
        self._tables: list[Table] = []
        self._inputs, self._evaluate = inputs, evaluator()
        self._keep([(Op.IS_UNEQUAL, 0, 0)], array.array("q"))  # An empty tree fails at once.
        self.root = _address(self._tapes[0][0])
        self._header = array.array("q", [self.root, inputs + 1])

    def evaluate(self, inputs: bytes) -> bytes | None:
        output = self._evaluate(_address(self._header), inputs)
        return output if isinstance(output, bytes) else None

    def add(self, tape: Tape, words: Sequence[Any]) -> None:
        """Has the tree give `words`, some of which are the tape's sizes. Only one thread may, at a time."""
        stop = self._evaluate(_address(self._header), array.array("q", map(value_of, tape.inputs)).tobytes())
        if isinstance(stop, bytes):
            return
        values = [*map(value_of, words)]
        patches = [n for place, x in enumerate(words) if type(x) is Size for n in (place, x.register)]
        output = array.array("q", [len(values), len(patches) // 2, *values, *patches])
        new = self._keep([*tape.instructions, (Op.END + LITERAL, 0, _address(output))], output)
        self._header[1] = max(self._header[1], self._inputs + len(new) // _INSTRUCTION_WORDS)
        self._tables += tape.tables
        old = next(code for code, _ in self._tapes if 0 <= stop - _address(code) < len(code) * WORD)
        failed, shared = (stop - _address(old)) // WORD, 0
        while shared < failed and old[shared : shared + _DETOUR] == new[shared : shared + _DETOUR]:
            shared += _INSTRUCTION_WORDS
        old[failed + _DETOUR] = _address(new) + shared * WORD

    def _keep(self, instructions: Sequence[Instruction], output: array.array[int]) -> array.array[int]:
        numbered = enumerate(instructions, self._inputs)
        code = array.array("q", [word for result, (op, x, y) in numbered for word in (op, x, y, result, 0)])
        self._tapes.append((code, output))
        return code
