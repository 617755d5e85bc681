"""Where IR is being emitted. Kernel code passes no builder around, so that it reads as plain arithmetic."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from llvmlite import ir

active: ContextVar[Any] = ContextVar("target")  # a `Target`


def builder() -> ir.IRBuilder:
    return active.get().builder
