"""Keeps `torch.compile` out of the package. Its tracer would rewrite NumPy's calls and lose addresses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def is_on() -> bool:
    """Whether this code is being traced, or the functions that it calls would be. Dynamo must be loaded."""
    torch = sys.modules["torch"]
    try:
        return (
            torch.compiler.is_dynamo_compiling()
            or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
        )
    except AttributeError:  # PyTorch 2.5 shows its callback only to the code that replaces it
        replace = torch._C._dynamo.eval_frame.set_eval_frame
        replace(callback := replace(None))
        return callback is not None


def call_outside(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """It ends the graph, and runs as plain Python."""
    return sys.modules["torch"].compiler.disable(function)(*arguments, **keywords)


def untraced(function: Function) -> Function:
    """For each public function that does not go through `Repeats`."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" in sys.modules and is_on():
            return call_outside(function, *arguments, **keywords)
        return function(*arguments, **keywords)

    return cast("Function", guarded)
