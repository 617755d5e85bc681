"""What only a function's instructions tell."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Literal


@functools.lru_cache(maxsize=1024)
def _callee_offsets(code: types.CodeType) -> frozenset[int]:
    """Each call has a NULL on the stack: under its callee before Python 3.13, and over it since."""
    offsets: set[int] = set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        has_flag = bool((step.arg or 0) & 1)
        if step.opname == "LOAD_METHOD" or (
            step.opname == "LOAD_ATTR" and has_flag and sys.version_info >= (3, 12)
        ):
            callee = index
        elif step.opname == "LOAD_GLOBAL" and has_flag:
            callee = index
        elif step.opname == "PUSH_NULL":
            callee = index - 1 if sys.version_info >= (3, 13) else index + 1
        else:
            continue
        while sys.version_info < (3, 13) and steps[callee + 1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            callee += 1
        offsets.update(range(steps[callee].offset, steps[callee + 1].offset))
    return frozenset(offsets)


def is_loading_callee(frame: types.FrameType) -> bool:
    """Whether the name or attribute that the frame is loading is there to be called."""
    return frame.f_lasti in _callee_offsets(frame.f_code)


def is_only_called(code: types.CodeType, variable: str) -> bool:
    return all(
        step.offset in _callee_offsets(code)
        for step in dis.get_instructions(code)
        if step.opcode in (*dis.haslocal, *dis.hasfree)
        and variable in (step.argval if type(step.argval) is tuple else (step.argval,))
    )


_LOGGERS = frozenset("print pprint pp warn warning debug info error exception critical log".split())
_ENDS_EXPRESSION = ("POP_", "STORE_", "RETURN_", "RAISE_", "YIELD_", "JUMP_IF", "JUMP_BACKWARD")


def fate_of_value(frame: types.FrameType) -> Literal["logged", "raised", "returned", "kept"]:
    """What becomes of the expression that the frame is working out."""
    steps = list(dis.get_instructions(frame.f_code))
    index = next(
        (
            i
            for i, x in enumerate(steps)
            if x.offset > frame.f_lasti and x.opname.startswith(_ENDS_EXPRESSION)
        ),
        0,
    )
    call, end = steps[index - 1], steps[index].opname
    if end in ("RAISE_VARARGS", "RETURN_VALUE"):
        return "raised" if end == "RAISE_VARARGS" else "returned"
    if end != "POP_TOP" or not call.opname.startswith("CALL"):
        return "kept"
    # A call starts where the name of its callee does.
    names = [x.argval for x in steps[:index] if x.opcode in dis.hasname and _start(x) == _start(call)]
    return "logged" if names and names[-1] in _LOGGERS else "kept"


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


@functools.lru_cache(maxsize=1024)
def habits_of(code: types.CodeType) -> frozenset[str]:
    """How it might tell a symbol from a value: by "identity", with anything but None, or by "type".

    If it can do the latter without `isinstance` or `hasattr`, it also looks at a "class".
    """
    found = {"type" for name in code.co_names if name in ("type", "isinstance", "hasattr", "__class__")}
    found |= {"class" for name in code.co_names if name in ("type", "__class__")}
    for last, this in itertools.pairwise(dis.get_instructions(code)):
        follows_none = (last.opname, last.argval, this.is_jump_target) == ("LOAD_CONST", None, False)
        if this.opname == "MATCH_CLASS" or (this.opname == "IS_OP" and not follows_none):
            found.update(["identity"] if this.opname == "IS_OP" else ["type", "class"])
    return frozenset(found).union(*[habits_of(x) for x in code.co_consts if isinstance(x, types.CodeType)])


def uses(code: types.CodeType, *opnames: str) -> Iterator[tuple[str, str]]:
    """The name and the source line of each such instruction, in nested functions too."""
    opcodes = {dis.opmap[opname] for opname in opnames}
    if opcodes.intersection(code.co_code[::2]):
        for step in dis.get_instructions(code):
            if step.opcode in opcodes:
                yield step.argval, f"{code.co_filename}, line {step.positions and step.positions.lineno}"
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from uses(constant, *opnames)
