"""Says whether a fused function is being traced, without loading the tracer."""

from contextvars import ContextVar
from typing import Any

# The tracer's recorder, while there is one.
tracing: ContextVar[Any] = ContextVar("tracing", default=None)
