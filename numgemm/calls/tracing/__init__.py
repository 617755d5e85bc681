"""Turns a user's function of one float into a formula, by running it on a symbol.

A formula vectorises, runs on every device and keeps float32 work in float32, none of which holds
for a compiled scalar function. Each branch is taken both ways, and the outcomes join in a `select`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numgemm.calls.tracing.paths import Path, Tracer
from numgemm.calls.tracing.scope import Scope
from numgemm.calls.tracing.symbols import Symbol, argument, operand
from numgemm.core.formula import Formula


def trace(function: Callable[[Any], Any]) -> Formula:
    """Its float steps are typed float64, to be retyped by whoever uses it."""
    try:
        with np.errstate(all="ignore"):
            return _trace(function, eager=False)
    except Exception as error:
        name = getattr(function, "__qualname__", repr(function))
        raise TypeError(
            f"post_ops: the function {name} cannot be fused ({type(error).__name__}: {error}). It must "
            f"map one float to one float, using arithmetic, branches and math.*"
        ) from error


def _trace(function: Callable[[Any], Any], eager: bool) -> Formula:
    tracer = Tracer(eager)
    scope = Scope(tracer)
    substitute = scope.entry(function)
    predictions: dict[float, Any] = {}

    def run(path: Path) -> Any:
        result = operand(substitute(argument(path)), path)
        for place, probe in path.probes.items():
            predictions[probe] = result.samples[place] if type(result) is Symbol else result
        return result.term if type(result) is Symbol else result

    formula = tracer.explore(run)
    if formula is None:
        return _trace(function, eager=True)
    # Calling a jitted function would compile it.
    _confirm(substitute if scope.met_jitted else function, predictions)
    tracer.raise_refusal()
    return formula


def _confirm(function: Callable[[Any], Any], predictions: dict[float, Any]) -> None:
    """Real floats expose what no symbol can notice: changing state, or a test of type in foreign code."""
    for probe, prediction in predictions.items():
        try:
            value = function(probe)
        except Exception:
            continue  # there is no true value to contradict
        true, traced = float(value), float(prediction)
        if not (
            math.isclose(true, traced, rel_tol=1e-6, abs_tol=1e-9) or (true != true and traced != traced)
        ):
            raise ValueError(
                f"at {probe} it gives {true}, but gave {traced} when traced: it depends on changing state, "
                f"or on its argument's type or identity"
            )
