"""A call's chain of post-ops: its shorthands, and the gathering of its arrays and numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numgemm.calls.call import Call
from numgemm.calls.post_ops import Accumulate, Beta, Binary, Eltwise, Prelu
from numgemm.core.cache import imported
from numgemm.core.formula import Formula
from numgemm.lowering.operands import Argument
from numgemm.lowering.stages import Stage

MAX_POST_OPS = 32


@dataclass(frozen=True, slots=True)
class TracedPostOp:
    """A user's function, as it was when it was traced. Its float steps are float64 until a call retypes them.

    Its constants are run-time numbers, so that a closure over a new value compiles nothing.
    """

    blank: Formula  # without the constants' values
    label: str  # of that, for a call's key
    constants: tuple[Any, ...]

    @staticmethod
    def of(steps: Formula, constants: Iterable[Any] | None = None) -> TracedPostOp:
        """Without `constants`, the steps hold them, as `formula` writes them."""
        if constants is None:
            stored: list[Any] = [step.detail for step in steps if step.op == "constant"]
            constants = [x if type(x) is int else float.fromhex(str(x)) for x in stored]
        blank = tuple(step._replace(detail=None) if step.op == "constant" else step for step in steps)
        return TracedPostOp(blank, repr(blank), tuple(constants))

    @property
    def formula(self) -> Formula:
        stored = (x if type(x) is int else x.hex() for x in self.constants)
        return tuple(x._replace(detail=next(stored)) if x.op == "constant" else x for x in self.blank)


# A name stands for an `Eltwise` with its defaults.
CheckedPostOp = str | Eltwise | Binary | Accumulate | Prelu | TracedPostOp


def normalise(post_ops: Any) -> list[CheckedPostOp]:
    if not isinstance(post_ops, list | tuple):
        raise TypeError(f"post_ops must be a list of post-ops, such as ['relu'], not {post_ops!r}")
    if len(post_ops) > MAX_POST_OPS and (count := len(post_ops) - (type(post_ops[0]) is Beta)) > MAX_POST_OPS:
        raise ValueError(f"post_ops holds {count} post-ops: at most {MAX_POST_OPS} are allowed")
    return [_checked(op) for op in post_ops]


def _checked(op: Any) -> CheckedPostOp:
    if isinstance(op, str):
        named_stage(op)
    if isinstance(op, CheckedPostOp):
        return op
    if callable(op) and not isinstance(op, type):
        return imported("numgemm.capture.post_ops").trace(op)
    raise TypeError(f"post_ops must hold names, Eltwise, Binary, Accumulate, Prelu or functions, not {op!r}")


@functools.cache
def named_stage(name: str) -> Stage:
    """Its numbers are compiled in, which leaves one instruction of a ReLU's five."""
    op = Eltwise(name)  # type: ignore[arg-type]
    return Stage("named", (op._function, *op._numbers), ())


def operand_of(op: CheckedPostOp) -> Any:
    return op.operand if isinstance(op, Binary) else op.slope if isinstance(op, Prelu) else None


def map_operand(op: CheckedPostOp, function: Callable[[Any], Any]) -> CheckedPostOp:
    if isinstance(op, Binary):
        return Binary(op.op, function(op.operand))
    return Prelu(function(op.slope)) if isinstance(op, Prelu) else op


def gather(
    call: Call, post_ops: Sequence[Any], argument: Callable[[str, Any], Argument]
) -> tuple[Stage, ...]:
    stages = []
    for place, op in enumerate(normalise(post_ops)):
        if isinstance(op, str):
            stage = named_stage(op)
        elif isinstance(op, Eltwise):
            stage = Stage("eltwise", op._function, tuple(map(call.number, op._numbers)))
        elif isinstance(op, Binary):
            stage = Stage("binary", op.op, (argument(f"post_ops[{place}]'s operand", op.operand),))
        elif isinstance(op, Prelu):
            stage = Stage("prelu", None, (argument(f"post_ops[{place}]'s slope", op.slope),))
        elif isinstance(op, TracedPostOp):
            stage = Stage("function", op.blank, tuple([call.argument("a constant", x) for x in op.constants]))
        elif (old := call.old_out()) is None:
            raise ValueError(f"post_ops[{place}] is Accumulate, which adds to out: pass out=")
        else:
            scale, zero_point = op._numbers
            arguments = old, call.number(scale), call.argument("zero_point", zero_point)
            stage = Stage("accumulate", type(scale) is int, arguments)
        stages.append(stage)
    return tuple(stages)
