"""What only a function's instructions tell."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator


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


@functools.lru_cache(maxsize=1024)
def habits_of(code: types.CodeType) -> frozenset[str]:
    """How it might tell a symbol from a value: by "identity", with anything but None, or by "type"."""
    found = {"type" for name in code.co_names if name in ("type", "isinstance", "hasattr", "__class__")}
    for last, this in itertools.pairwise(dis.get_instructions(code)):
        follows_none = (last.opname, last.argval, this.is_jump_target) == ("LOAD_CONST", None, False)
        if this.opname == "MATCH_CLASS" or (this.opname == "IS_OP" and not follows_none):
            found.add("identity" if this.opname == "IS_OP" else "type")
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
